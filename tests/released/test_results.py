"""Exact results, and the files that hold them, are what a release wrote."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import infometric as im
from tests.released import cases

pytestmark = pytest.mark.parametrize("fixture", **cases.recorded("results/*.safetensors"))
ADDED_LATER = ("positions", "fingerprint", "kernels")  # keys that some releases did not write


def contents(path):
    with safe_open(path, "pt") as file:
        tensors, metadata = load_file(path), file.metadata()
    metadata["crc32"] = metadata["crc32"].isdecimal()  # its value depends on rounding
    for key, tensor in tensors.items():
        if metadata["structure"] == "ekfac" and key.startswith(("inputs/", "outputs/")):
            tensors[key] = tensor * tensor[:, :1].sign()  # an eigenvector's sign is arbitrary
    return tensors, metadata


def check_writes(info, fixture, path, recomputed=False):
    info.save(path)
    (tensors, metadata), (released, released_metadata) = contents(path), contents(fixture)
    if recomputed and "trace_errors" in released_metadata:
        # Like the tensors, these round differently on another processor, and the checksum covers their text.
        errors = json.loads(released_metadata.pop("trace_errors"))
        assert json.loads(metadata["trace_errors"]) == pytest.approx(errors, rel=1e-9, abs=1e-12)
        del released_metadata["checksum"]
        im.load(path)  # which verifies the new one
    assert {key: metadata.get(key) for key in released_metadata} == released_metadata
    torch.testing.assert_close({key: tensors[key] for key in released}, released, rtol=1e-9, atol=1e-12)


def test_todays_code_writes_what_the_release_wrote(fixture, tmp_path):
    info, released = copy.copy(cases.result(fixture.stem)), im.load(fixture).provenance
    info.provenance = replace(info.provenance, **{name: getattr(released, name) for name in ADDED_LATER})
    check_writes(info, fixture, tmp_path / "info.safetensors", recomputed=True)


def test_a_released_file_loses_nothing_when_it_is_loaded(fixture, tmp_path):
    check_writes(im.load(fixture), fixture, tmp_path / "info.safetensors")

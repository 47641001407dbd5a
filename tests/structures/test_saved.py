import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import infometric as im
from infometric.core import files
from tests import oracle
from tests.structures.cases import STORED, compute

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "info.safetensors"


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("structure", STORED)
def test_a_round_trip_keeps_everything(structure, path):
    info = 2 * compute(structure, estimator=im.Probe(1))
    info.save(path)
    loaded = im.load(str(path))
    assert torch.equal(loaded.to_dense(), info.to_dense())
    assert (loaded.provenance, loaded.layout, str(loaded)) == (info.provenance, info.layout, str(info))
    assert (loaded.relative_error, loaded.unfactored) == (info.relative_error, info.unfactored)
    assert list(path.parent.iterdir()) == [path]


def test_other_tools_can_read_a_diagonal(path):
    info = compute("diagonal", error=None)
    info.save(path)
    torch.testing.assert_close(load_file(path), info.diagonal())
    expected = {"infometric_format": "1", "family": "Categorical(dim=-1)", "estimator": "Probe(passes=2)"}
    assert metadata_of(path).items() >= (expected | {"seed": "0", "examples": "12"}).items()


@pytest.mark.parametrize("structure", STORED)
def test_version_1_files_stay_readable(structure):
    """These files are never regenerated. Each holds the Fisher of the model and inputs stored beside it."""
    stored = load_file(FIXTURES / "version1" / "model.safetensors")
    inputs = stored.pop("inputs")
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.LayerNorm(3), torch.nn.Linear(3, 2)).double()
    model.load_state_dict(stored)
    loaded = im.load(FIXTURES / "version1" / f"{structure}.safetensors")
    fresh = im.fisher(model, inputs, "categorical", structure=structure, error="population")
    assert (loaded.structure, loaded.examples) == (structure, 8)
    assert oracle.distance(loaded.to_dense(), fresh.to_dense()) < 1e-8
    assert loaded.relative_error == pytest.approx(fresh.relative_error)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes((FIXTURES / "version1" / "kfac.safetensors").read_bytes()[:kept])
    with pytest.raises(im.FileError, match="truncated"):
        im.load(path)


def test_missing_and_foreign_files_are_refused(path):
    with pytest.raises(im.FileError, match="no file"):
        im.load(path)
    torch.save({"weight": torch.ones(2)}, path)
    with pytest.raises(im.FileError, match="not a safetensors file"):
        im.load(path)
    with pytest.raises(im.FileError, match="not a metric"):
        im.load(FIXTURES / "version1" / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, metadata: metadata.update(infometric_format="2"), "version 2"),
        (lambda tensors, metadata: metadata.update(blocks="[{"), "damaged"),
        (lambda tensors, metadata: metadata.update(examples='"many"'), "damaged"),
        (lambda tensors, metadata: metadata.update(structure="dense"), "damaged"),
        (lambda tensors, metadata: metadata.update(parameters=json.dumps([["w", [2]]])), "damaged"),
        (lambda tensors, metadata: metadata.pop("seed"), "damaged"),
        (lambda tensors, metadata: tensors.pop("inputs/0.weight"), "inputs/0.weight"),
        (lambda tensors, metadata: tensors.update({"inputs/0.weight": torch.ones(1, 2, 2)}), "0.weight"),
        (lambda tensors, metadata: tensors["1.bias"].fill_(torch.nan), "NaN"),
    ],
)
def test_newer_and_damaged_files_are_refused(path, change, message):
    source = FIXTURES / "version1" / "kfac.safetensors"
    tensors, metadata = {key: part.clone() for key, part in load_file(source).items()}, metadata_of(source)
    change(tensors, metadata)
    save_file(tensors, path, metadata)
    with pytest.raises(im.FileError, match=message):
        im.load(path)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def fail(tensors, partial, metadata):
        partial.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    shutil.copy(FIXTURES / "version1" / "dense.safetensors", path)
    info = compute("diagonal")
    for unusable in (path.parent, path.parent / "missing" / path.name):
        with pytest.raises(im.FileError):
            info.save(unusable)
    monkeypatch.setattr(files, "save_file", fail)
    with pytest.raises(im.FileError, match="No space"):
        info.save(path)
    assert im.load(path).structure == "dense"
    assert list(path.parent.iterdir()) == [path]


def test_a_metric_from_scores_is_saved_too(path):
    scores = torch.arange(12.0).view(3, 4).double()
    (info := im.from_scores(scores)).save(path)
    for loaded in (im.load(path), im.load(FIXTURES / "version1" / "sampled.safetensors")):
        torch.testing.assert_close((loaded + loaded).to_dense(), 2 * info.to_dense())

"""A run that a release began goes on from where it stopped."""

import json
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

import infometric as im
from tests.released import cases


def watched(name, checkpoint):
    """The result of a case, and the inputs of each forward pass."""
    seen = []
    with cases.watching(seen.append):
        info = cases.run(name, checkpoint)
    return info, seen


@cache
def unbroken_run(name):
    with tempfile.TemporaryDirectory() as folder:
        return watched(name, Path(folder, "empty"))


def has_the_released_eigenvectors(info, fixture, tmp_path):
    info.save(tmp_path / "today.safetensors")
    today, released = load_file(tmp_path / "today.safetensors"), load_file(f"{fixture}.safetensors")
    return all(torch.equal(today[key], released[key]) for key in released if key.startswith(("in", "out")))


def require_its_environment(fixture):
    for program, names in cases.TIED_TO.items():
        if fixture.name in names:
            recorded = cases.read_json(fixture.parents[1] / "environment.json")[program]
            if cases.environment()[program] != recorded:
                pytest.skip(f"this checkpoint resumes only under {program} {recorded}")


def check_resumes(fixture, checkpoint):
    require_its_environment(fixture)
    name, scratch = fixture.name, checkpoint.parent
    unbroken, whole = unbroken_run(name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is from infometric 0.2 or earlier")
        info, seen = watched(name, checkpoint)
    assert not checkpoint.exists()
    if name.startswith("adaptive"):  # which may start again if it says so, and is free to draw otherwise
        resumed = not (torch.cat(seen) == cases.INPUTS[0]).all(1).any()
        assert resumed or set(info.notes) - set(unbroken.notes), "It started again without a note."
        assert info.examples == len(cases.INPUTS)
        assert info.trace() == pytest.approx(cases.result("diagonal").trace(), rel=0.1)
        return
    spared = cases.CHECKPOINTS[name][0]
    if name == "ekfac-second-sweep" and not has_the_released_eigenvectors(info, fixture, scratch):
        spared = len(cases.BATCHES)  # sums in another machine's eigenbasis are of no use
    assert sum(map(len, whole)) - sum(map(len, seen)) >= spared * cases.BATCH_SIZE, "It started again."
    today = cases.summary(info, "replicates" in name)
    released = cases.read_json(fixture.with_suffix(".json"))
    assert today["provenance"].pop("settings").items() >= released["provenance"].pop("settings").items()
    assert today["provenance"] == released["provenance"]
    for key, numbers in released["numbers"].items():
        assert today["numbers"][key] == pytest.approx(numbers, rel=1e-9, abs=1e-13), key


@pytest.mark.parametrize("fixture", **cases.recorded("checkpoints/*/"))
def test_a_released_checkpoint_resumes(fixture, tmp_path):
    check_resumes(fixture, shutil.copytree(fixture, tmp_path / "checkpoint"))


@pytest.mark.parametrize("fixture", **cases.recorded("checkpoints/*/"))
def test_a_checkpoint_resumes_although_the_version_differs(fixture, tmp_path):
    (checkpoint := tmp_path / "checkpoint").mkdir()
    for path in fixture.iterdir():
        record = cases.read_record(path)
        record["identity"]["version of infometric"] = "0.0.1"
        (checkpoint / path.name).write_bytes(save(load_file(path), {"checkpoint": json.dumps(record)}))
    check_resumes(fixture, checkpoint)


@pytest.mark.parametrize("name", ["diagonal", "adaptive", "command"])
def test_the_check_notices_a_silent_restart(name, tmp_path):
    with pytest.raises(AssertionError, match="It started again"):
        check_resumes(cases.FIXTURES / "version1" / "checkpoints" / name, tmp_path / "checkpoint")


def test_a_checkpoint_of_a_later_format_is_refused_and_kept(tmp_path):
    path = next(shutil.copytree(cases.FIXTURES / "version1/checkpoints/diagonal", tmp_path / "run").iterdir())
    record = cases.read_record(path) | {"format": 1000}
    path.write_bytes(written := save(load_file(path), {"checkpoint": json.dumps(record)}))
    with pytest.raises(im.CheckpointError, match="from a later release"):
        cases.run("diagonal", path.parent)
    assert path.read_bytes() == written

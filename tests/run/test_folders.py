"""Replacing a model in a folder, which takes several steps, and may be cut short at any of them."""

import errno
import os
import shutil

import pytest

from infometric.core.file_kinds import MODEL_FOLDER
from infometric.core.files import FileError
from infometric.core.outputs import Output, Outputs

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
LAYOUTS = {
    "single": ["config.json", "model.safetensors", "generation_config.json"],
    "sharded": ["config.json", *SHARDS, "model.safetensors.index.json", "tokenizer.json"],
    "adapter": ["adapter_config.json", "adapter_model.safetensors"],
}


def fill(folder, layout, text):
    folder.mkdir(exist_ok=True)
    for name in LAYOUTS[layout]:
        (folder / name).write_text(text)
    return model_in(folder)


def model_in(folder):
    files = [folder / name for names in LAYOUTS.values() for name in names]
    return {file.name: file.read_text() for file in files if file.is_file()}


def write(folder, layout):
    outputs = Outputs([Output(folder, MODEL_FOLDER)], overwrite=True)
    with outputs.claim(), outputs.write(folder) as temporary:
        return fill(temporary, layout, "new")


def no_links(*arguments):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize(
    ("before", "after", "link"),
    [
        ("sharded", "sharded", os.link),
        ("single", "sharded", os.link),
        ("sharded", "single", no_links),
        ("adapter", "single", os.link),
        ("single", "adapter", os.link),
    ],
)
def test_a_kill_at_any_step_leaves_a_whole_model_and_no_mixture(tmp_path, monkeypatch, before, after, link):
    old = fill(folder := tmp_path / "out", before, "old")
    (folder / "notes.md").write_text("mine")
    states = []

    def watched(step):
        def run(*arguments, **keywords):
            step(*arguments, **keywords)
            # What a kill would leave, once the next run has cleared the hidden files.
            states.append((model_in(folder), model_in(folder / "new.1"), (folder / "notes.md").read_text()))

        return run

    with monkeypatch.context() as patch:
        patch.setattr(os, "link", link)
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        new = write(folder, after)

    assert len(states) > len(new)
    for model, spare, notes in states:
        loads = not {"config.json", "adapter_config.json"}.isdisjoint(model)
        assert model in (old, new) or (spare == new and not loads)
        assert notes == "mine"
    assert model_in(folder) == new
    assert sorted(os.listdir(folder)) == sorted([*new, "notes.md"])


def test_a_file_that_cannot_be_replaced_leaves_the_whole_output_in_a_named_place(tmp_path):
    fill(folder := tmp_path / "out", "sharded", "old")
    (folder / SHARDS[1]).unlink()
    (folder / SHARDS[1]).mkdir()
    with pytest.raises(FileError, match=r"out is incomplete: .* The whole output is in .*new\.1"):
        write(folder, "sharded")
    assert model_in(folder / "new.1") == dict.fromkeys(LAYOUTS["sharded"], "new")
    assert "config.json" not in model_in(folder)


def test_without_room_for_the_spare_the_old_model_stays(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    old = fill(folder := tmp_path / "out", "single", "old")
    monkeypatch.setattr(os, "link", no_links)
    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(FileError, match="No space left"):
        write(folder, "single")
    assert model_in(folder) == old
    assert sorted(os.listdir(folder)) == sorted(old)

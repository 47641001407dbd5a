"""What an output may replace, and what happens to the work if it cannot be written."""

import errno
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file

import infometric as im
from infometric.core.file_kinds import MODEL_FOLDER
from infometric.core.outputs import Output, Outputs
from tests.hf.tiny import save

FISHER = "fisher net.py:build x.npy --family categorical"
IS_INPUT = "among this run's inputs"


def contents():
    files = [path for path in Path().rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {str(path): path.read_bytes() for path in files}


def add_to_script(code):
    with Path("net.py").open("a") as file:
        file.write(f"\n{code}\n")


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # Python would cache the first bytes of a module that is imported meanwhile, and fail on them later.
        with patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_only_a_named_output_of_the_same_kind_is_replaced_unasked(command, script):
    command.name_default_output = False
    command(f"{FISHER} --seed 1 -o other.st --report fisher.html")
    command(FISHER)
    save_file({"weight": torch.ones(2)}, "weights.safetensors")
    Path("notes.html").write_text("<p>infometric</p>")
    Path("infometric-demo.html").write_text("mine")
    before = contents()

    refused = [
        FISHER,
        f"{FISHER} -o weights.safetensors",
        f"{FISHER} -o fisher.html",
        f"{FISHER} -o new --report fisher.safetensors",
        "report fisher.safetensors",
        "report fisher.safetensors -o notes.html",
        "demo",
    ]
    for line in refused:
        assert "pass --overwrite" in command.error(line), line
    assert contents() == before

    Path("empty").touch()
    command(f"{FISHER} --max-examples 3 -o fisher.safetensors --report fisher.html")
    command(f"{FISHER} --max-examples 4 -o weights.safetensors --overwrite")
    command("report weights.safetensors -o empty")
    assert [im.load(f"{name}.safetensors").examples for name in ("fisher", "weights")] == [3, 4]
    assert "these 3 examples" in Path("fisher.html").read_text()
    assert "these 4 examples" in Path("empty").read_text()
    assert IS_INPUT in command.error("report fisher.safetensors -o fisher.safetensors --overwrite")


def test_no_file_of_a_model_or_its_data_is_replaced_by_any_name(command, monkeypatch):
    save("base", "GPT2LMHeadModel")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True)).save_pretrained("lora")
    Path("soft").symlink_to("base/model.safetensors")
    os.link("base/tokenizer_config.json", "hard")
    os.link("texts.txt", "hard.txt")
    Path("hub/blobs").mkdir(parents=True)
    Path("hub/blobs/0a1b").write_text("weights")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    before = contents()

    inputs = [
        "base/model.safetensors",
        "lora/adapter_config.json",
        "soft",
        "hard",
        "hard.txt",
        "hub/blobs/0a1b",
    ]
    for path in [*inputs, "lora/model.safetensors"]:  # a new one would hide the adapter
        assert IS_INPUT in command.error(f"fisher lora texts.txt --overwrite -o {path}"), path
        assert IS_INPUT in command.error(f"fisher lora texts.txt --overwrite --report {path}"), path
    for folder in ("base", "lora", "."):
        assert IS_INPUT in command.error(f"merge lora a.st lora b.st --overwrite -o {folder}")
    assert contents() == before

    for _ in range(2):
        command("fisher base texts.txt --max-examples 2 -o base/fisher.safetensors")


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("import layers_of_net", "layers_of_net.py"),
        ("torch.load('weights.pt')", "weights.pt"),
        ("import safetensors.torch; safetensors.torch.load_file('weights.st')", "weights.st"),
        ("import infometric; infometric.load('old.st')", "old.st"),
    ],
)
def test_no_file_that_a_script_reads_is_replaced(command, script, code, path):
    Path("layers_of_net.py").write_text("WIDTH = 4")
    torch.save(script[0].state_dict(), "weights.pt")
    save_file(script[0].state_dict(), "weights.st")
    im.fisher(*script, "categorical").save("old.st")
    add_to_script(code)
    if path == "weights.st":
        os.utime(path, ns=(1, 2))
        Path(path).read_bytes()
        if os.stat(path).st_atime_ns == 1:
            pytest.skip("this file system records no access times")

    before = contents()
    assert IS_INPUT in command.error(f"{FISHER} -o {path} --overwrite")
    assert contents() == before


def test_a_file_that_appears_during_the_run_and_the_result_are_both_kept(command, script):
    add_to_script("def meddle():\n    model = build()")
    add_to_script("    model.register_forward_hook(lambda *_: torch.save(1, 'out.st'))\n    return model")
    message = command.error("fisher net.py:meddle x.npy --family categorical -o out.st --report r.html")
    assert "It was kept, and the output is in" in message
    assert "out.1.st" in message
    assert torch.load("out.st") == 1
    assert im.load("out.1.st").examples == 83
    assert sorted(contents()) == ["net.py", "out.1.st", "out.st", "r.html", "x.npy"]


def test_a_file_that_a_script_first_reads_during_the_run_is_kept(command, script):
    torch.save(2.0, "scale")
    add_to_script("def late():")
    add_to_script("    return build(), lambda rows: torch.load('scale') * torch.ones(len(rows), 4).double()")
    assert IS_INPUT in command.error("fisher net.py:late x.npy --family categorical -o scale --overwrite")
    assert (torch.load("scale"), im.load("scale.1").examples) == (2.0, 83)


def test_a_folder_loses_an_older_models_files_and_no_others(tmp_path):
    others = ["notes.md", "model.safetensors.bak", "tokenizer.py", "my_chat_template.txt", "vocab.xlsx"]
    for name in ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "config.json", *others):
        (tmp_path / name).write_text("old")
    outputs = Outputs([Output(tmp_path, MODEL_FOLDER)], overwrite=True)
    with outputs.claim(), outputs.write(tmp_path) as folder:
        (folder / "model.safetensors").write_text("new")
        (folder / "config.json").write_text("new")
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written == {"model.safetensors": "new", "config.json": "new"} | dict.fromkeys(others, "old")


def test_a_file_in_the_way_of_a_side_file_gets_another_name(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for _ in range(2):
        outputs = Outputs([Output(tmp_path, MODEL_FOLDER)], overwrite=True)
        with outputs.claim(), outputs.write(tmp_path) as folder:
            (folder / "README.md").write_text("card")
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written == {"README.md": "card", "README.1.md": "mine"}


def test_a_metric_is_saved_only_over_another(tmp_path, script):
    info = im.fisher(*script, "categorical")
    save_file(script[0].state_dict(), path := tmp_path / "model.safetensors")
    weights = path.read_bytes()
    with pytest.raises(im.ArgumentError, match="is not a result that infometric wrote"):
        info.save(path)
    assert path.read_bytes() == weights
    info.save(path, overwrite=True)
    (2 * info).save(path)
    assert im.load(path).trace() == 2 * info.trace()


def test_a_report_from_python_replaces_only_a_report(tmp_path, script):
    info = im.fisher(*script, "categorical")
    with pytest.raises(im.ArgumentError, match=r"is not a report .*\n.* overwrite=True"):
        im.plot.report(info, tmp_path / "net.py")
    im.plot.report(info, tmp_path / "net.py", overwrite=True)
    im.plot.report(info, tmp_path / "net.py", title="Again")
    assert "Again" in (tmp_path / "net.py").read_text()


def test_clearing_a_checkpoint_removes_only_what_a_run_made(tmp_path, script):
    (folder := tmp_path / "mine").mkdir()
    im.fisher(*script, "categorical", checkpoint=folder)
    assert folder.is_dir()

    names = [
        ".download.partial",
        ".infometric-notes.lock",
        "sweep-lr-rank8.safetensors",
        "sweep3-rank8.safetensors",
    ]
    for name in names:
        save_file({"lora": torch.ones(1)}, folder / name, {"checkpoint": "step 500"})
    im.fisher(*script, "categorical", checkpoint=folder)
    assert sorted(os.listdir(folder)) == names


def test_a_result_and_its_report_hold_no_absolute_path(command, tmp_path):
    save("base", "GPT2LMHeadModel")
    command(f"fisher {tmp_path}/base ../{tmp_path.name}/texts.txt --max-examples 2 --report r.html")
    settings = im.load("fisher.safetensors").provenance.settings
    assert (settings["model"], settings["data"]) == ("base", "texts.txt")
    for path in ("fisher.safetensors", "r.html"):
        assert tmp_path.name.encode() not in Path(path).read_bytes()


@pytest.mark.filterwarnings("ignore:No checkpoint could be written")
def test_a_full_disk_is_named_as_the_cause(command, script):
    save("a", "GPT2LMHeadModel")
    command("fisher a texts.txt --max-examples 2 -o a.st")
    before = contents()
    for size in (0, 1000):
        for line in (f"{FISHER} -o out", "report a.st -o out", "merge a a.st a a.st -o out"):
            with files_limited_to(size):
                message = command.error(line)
            assert f"be written: {os.strerror(errno.EFBIG)}. Make room" in message, line
    assert contents() == before


def test_a_writer_that_gives_no_cause_gets_one_if_the_disk_is_full(tmp_path, monkeypatch):
    outputs = Outputs([Output(tmp_path / "out", MODEL_FOLDER)])
    with pytest.raises(RuntimeError), outputs.write(tmp_path / "out"):
        raise RuntimeError("iostream error")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(im.FileError, match="No space left"), outputs.write(tmp_path / "out"):
        raise RuntimeError("iostream error")


def test_a_preview_writes_nothing_and_minds_no_output(command):
    save("base", "GPT2LMHeadModel")
    Path("fisher.safetensors").write_text("mine")
    before = contents()
    assert "Scored tokens are between" in command("fisher base texts.txt --preview").stdout
    assert contents() == before

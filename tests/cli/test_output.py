"""Names and notes on their way to the terminal, and two commands with one output."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import infometric as im
from infometric.cli import main
from infometric.core.files import lock_output
from tests.hf.tiny import save

ESCAPES = "\x1b[2J\x9b1m\x07\r\u202e"
WRITTEN_OUT = r"\x1b[2J\x9b1m\x07\r\u202e"
HARMLESS = ["[bold]a[/red]:smile:", "{probe}max_passes", "a─b\u3000c\u200cd\xa0e", "long-" * 100]


def named(text):
    model = torch.nn.ModuleDict({text: torch.nn.Linear(3, 9), "quiet": torch.nn.Linear(3, 1)})
    info = im.fisher(model, torch.randn(4, 3), "categorical", forward=lambda m, x: m[text](x))
    info = copy.copy(info)
    info.provenance = replace(
        info.provenance.noting(f"On {text} here."), family=text, settings={"model": text}
    )
    return info


@pytest.mark.parametrize(("text", "shown"), [(ESCAPES, WRITTEN_OUT), *((text, text) for text in HARMLESS)])
def test_names_and_notes_are_shown_as_they_are(command, text, shown):
    (info := named(text)).save("f.safetensors")
    with pytest.raises(im.ShapeError) as error:
        info @ {}
    reported = CliRunner().invoke(main, ["report", "f.safetensors"], color=True).output
    for output in (str(info), reported):
        assert f"{shown}.weight" in output
        assert f"of {shown} over" in output
        assert output.count(shown) >= 4
    assert not set(ESCAPES) & set(str(info) + reported + str(error.value)) - set("[2J1m")


@pytest.mark.parametrize(
    ("text", "shown"), [(ESCAPES, WRITTEN_OUT), *((text, text) for text in HARMLESS[1:3])]
)
@pytest.mark.parametrize("line", ["report {}x", "fisher model {}x.csv", "report a {}x"])
def test_errors_quote_names_as_they_are(command, line, text, shown):
    arguments = [word.replace("{}", text) for word in line.split()]
    assert f"{shown}x" in CliRunner().invoke(main, arguments, color=True).output


def test_the_librarys_errors_carry_no_escape_sequence():
    with pytest.raises(im.FileError) as error:
        im.load(ESCAPES)
    assert str(error.value) == f"There is no file {WRITTEN_OUT}.\nCheck the path."


def test_a_warning_takes_one_line(command, script):
    with Path("net.py").open("a") as file:
        file.write(f"import warnings\nwarnings.simplefilter('always')\nwarnings.warn({ESCAPES!r})")
    assert f"Warning: {WRITTEN_OUT}\n" in command("fisher net.py:build x.npy --family categorical").stderr


@pytest.mark.parametrize("options", ["", "--restart", "--checkpoint elsewhere"])
def test_a_second_command_on_one_output_is_refused_and_harms_nothing(command, script, options):
    (saved := Path("fisher.safetensors.checkpoint/sweep1-rank0.safetensors")).parent.mkdir()
    saved.touch()
    with lock_output("fisher.safetensors"):
        message = command.error(f"fisher net.py:build x.npy --family categorical {options}")
    assert "Another run is writing fisher.safetensors" in message
    assert saved.exists()


def test_repeated_blocks_share_a_row_unless_all_are_asked_for(command):
    save("gpt", "GPT2LMHeadModel", n_layer=2)
    grouped = command("fisher gpt texts.txt -o f.st").stdout
    assert "transformer.h.*.mlp.c_fc.weight" in grouped
    for line in ("report f.st --all-rows", "fisher gpt texts.txt --all-rows"):
        assert "transformer.h.1.mlp.c_fc.weight" in command(line).stdout
    printed, info = json.loads(command("report f.st --json").stdout), im.load("f.st")
    assert printed["typical_error"] == info.typical_error
    traces = {name: (row["trace"], row["trace_stderr"]) for name, row in printed["parameters"].items()}
    assert traces == info.traces()


def test_the_notes_in_json_name_flags(command, script):
    np.savez("labelled.npz", x=np.load("x.npy"), y=np.zeros(len(np.load("x.npy")), int))
    result = command("fisher net.py:build labelled.npz --family categorical --estimator empirical --json")
    assert "Use --estimator probe for the Fisher itself." in json.loads(result.stdout)["notes"][0]

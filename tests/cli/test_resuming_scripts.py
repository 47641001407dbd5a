"""``--resume`` goes by what a script's model does, wherever its code lies."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import infometric as im
from infometric.cli import main
from tests.oracle import flat

FISHER = "fisher net.py:build x.npy --family categorical --checkpoint-every 0"
LAYERS = """
import os
from torch import nn

class {name}(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.Linear(6, 5))

    def forward(self, inputs):
        if os.path.exists("stop") and (inputs == 7).any():
            raise KeyboardInterrupt
        hidden = self[0](inputs)
        return self[1]({activation})

def build():
    return {name}()
"""


@pytest.fixture
def interrupted(command, monkeypatch):
    """A run of a script that imports its layers, stopped in its fourth batch."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    inputs = torch.randn(48, 4)
    inputs[28] = 7
    np.save("x.npy", inputs.numpy())
    Path("net.py").write_text("from edited_layers import build")
    Path("edited_layers.py").write_text(LAYERS.format(name="Net", activation="hidden.tanh()"))
    Path("stop").touch()
    assert CliRunner().invoke(main, FISHER.split()).exit_code == 130
    Path("stop").unlink()
    del sys.modules["edited_layers"]
    yield
    sys.modules.pop("edited_layers", None)


@pytest.mark.parametrize(
    ("activation", "cause"),
    [("hidden.relu()", "outputs"), ("hidden + (hidden.tanh() - hidden).detach()", "gradients")],
)
def test_an_edit_to_an_imported_module_is_refused(command, interrupted, activation, cause):
    Path("edited_layers.py").write_text(LAYERS.format(name="Net", activation=activation))
    assert f"What differs: {cause}" in command.error(f"{FISHER} --resume")


@pytest.mark.filterwarnings("default:The run resumes")
def test_the_refusal_names_flags_that_accept_the_difference(command, interrupted):
    Path("edited_layers.py").write_text(LAYERS.format(name="Net", activation="hidden.relu()"))
    message = command.error(f"{FISHER} --resume")
    flags = "--ignore outputs --ignore gradients"
    assert flags in message
    assert "pass --restart" in message
    assert "The result mixes both runs" in command(f"{FISHER} --resume {flags}").stderr


def test_code_may_be_documented_renamed_and_moved(command, interrupted):
    Path("net.py").write_text('"""A network."""' + LAYERS.format(name="Network", activation="hidden.tanh()"))
    assert "Resuming" in command(f"{FISHER} --resume").stderr
    command(f"{FISHER} -o unbroken.safetensors")
    resumed, unbroken = im.load("fisher.safetensors"), im.load("unbroken.safetensors")
    assert torch.equal(flat(resumed.diagonal()), flat(unbroken.diagonal()))

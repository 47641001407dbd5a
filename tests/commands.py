"""Fixtures that run the command in this process."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from infometric.cli import main

SCRIPT = """
import os
import torch
from torch import nn

class Net(nn.Sequential):
    batches = 0

    def forward(self, inputs):
        Net.batches += len(inputs) == 8
        if Net.batches == 5 and (order := os.environ.get("SIGNAL_" + os.environ.get("RANK", "0"))):
            os.kill(os.getpid(), int(order))
        return super().forward(inputs)

def build():
    print("chatter")
    torch.manual_seed(1)
    return Net(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5)).double()

def with_tokenizer():
    return build(), lambda texts: torch.tensor([[text.count(c) for c in "abcd"] for text in texts]).double()

def with_a_root():
    model = build()
    model.register_forward_hook(lambda module, inputs, output: output + (inputs[0][:, :1] + 50).sqrt())
    return model

def with_hidden_state():
    return nn.GRU(4, 2)

def for_images():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
"""


class Command:
    """Runs ``infometric`` in this process. It names fisher's default output, for the sake of reruns."""

    name_default_output = True

    def arguments(self, line):
        words = line.split()
        if self.name_default_output and words[0] == "fisher":
            return ["fisher", "-o", "fisher.safetensors", *words[1:]]  # a later -o wins
        return words

    def __call__(self, line):
        result = CliRunner().invoke(main, ["--traceback", *self.arguments(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    def json(self, line):
        return json.loads(self(f"{line} --json").stdout)

    def error(self, line):
        """The message of a command that must fail in one line."""
        result = CliRunner().invoke(main, self.arguments(line), catch_exceptions=False)
        assert result.exit_code in (1, 2)
        assert not result.stdout
        assert result.stderr.splitlines()[-1].startswith("Error: ")
        return result.stderr.splitlines()[-1]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Command()


@pytest.fixture
def script(tmp_path):
    """Writes net.py and x.npy, and gives their model and inputs."""
    (tmp_path / "net.py").write_text(SCRIPT)
    inputs = torch.randn(83, 4, dtype=torch.float64)
    np.save(tmp_path / "x.npy", inputs.numpy())
    return runpy.run_path(tmp_path / "net.py")["build"](), inputs

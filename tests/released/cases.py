"""The runs whose files a release leaves behind. The recording and the tests share them.

A checkpoint holds digests of the model and the data, so add cases but never change one. For the same reason
the numbers are exact in binary, and the model has only modules that all versions of torch describe alike.
"""

import json
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from torch import nn

import infometric as im
from infometric.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = sorted(path.parent for path in FIXTURES.glob("*/interface.json"))


def recorded(pattern):
    """The matching files of all releases, for `pytest.mark.parametrize`."""
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    assert paths, f"No release has {pattern}."
    return {"argvalues": paths, "ids": [f"{path.parents[1].name}-{path.stem}" for path in paths]}


def numbers(*shape, start):
    """Irregular multiples of 1/256 between -1 and 1."""
    index = start + torch.arange(torch.Size(shape).numel())
    return ((index**3 % 509 - 254).double() / 256).view(shape)


class Net(nn.Module):
    """Two linear layers, and a gain for which KFAC has no factors."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(3))
        self.hidden, self.head = nn.Linear(2, 3), nn.Linear(3, 4)
        for index, parameter in enumerate(self.parameters()):
            parameter.data = numbers(*parameter.shape, start=20 * index + 20)

    def forward(self, inputs):
        return self.head(self.gain * self.hidden(inputs).tanh())


INPUTS = 2 * numbers(48, 2, start=200)
LABELS = torch.arange(48) ** 2 % 7 % 4
BATCH_SIZE = 8
BATCHES = INPUTS.split(BATCH_SIZE)


def compute(model, data, **settings):
    return (im.energetic if "distance" in settings else im.fisher)(model, data, "categorical", **settings)


@contextmanager
def watching(hook):
    """Call ``hook(inputs)`` before each forward pass of any `Net`, even one that the command builds."""
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: hook(inputs[0]) if isinstance(module, Net) else None
    ):
        yield


# Saved results

RESULTS = {
    **{structure: {"structure": structure} for structure in ("diagonal", "dense", "block", "kfac", "ekfac")},
    "population": {"error": "population"},
    "energetic": {"distance": im.distances.Ordinal()},
    "sampled": None,
}


def result(name):
    if name == "sampled":
        return im.from_scores(numbers(5, 7, start=50))
    return compute(Net(), BATCHES, estimator=im.Exact(), **RESULTS[name])


# Checkpoints: how many batches were read before the interruption, over all sweeps, and the settings

CHECKPOINTS = {
    "diagonal": (3, {"seed": 7}),
    "population": (3, {"error": "population"}),
    "no-error-bars": (3, {"error": None, "estimator": im.Exact()}),
    "dense": (3, {"structure": "dense", "params": ["gain", "hidden.*"]}),
    "block": (3, {"structure": "block"}),
    "kfac": (3, {"structure": "kfac"}),
    "ekfac-first-sweep": (3, {"structure": "ekfac"}),
    "ekfac-second-sweep": (9, {"structure": "ekfac"}),
    "implicit": (3, {"structure": "implicit"}),
    "score": (3, {"estimator": im.Score(32)}),
    "energetic": (3, {"distance": im.distances.Ordinal()}),
    "adaptive": (4, {"estimator": im.Adaptive(0.1)}),
    "adaptive-population": (3, {"estimator": im.Adaptive(0.1), "error": "population"}),
    "command": (3, None),
}
# Adaptive holds back batches of one form, and saves none of them. A change of form makes it finish those.
TWO_FORMS = [*BATCHES[:3], *((batch,) for batch in BATCHES[3:])]


def run(name, checkpoint, data=TWO_FORMS):
    """Run a case, from its checkpoint if there is one in that folder."""
    if name == "command":
        return run_command(checkpoint)
    return compute(Net(), data, checkpoint=im.Checkpoint(checkpoint, every=0), **CHECKPOINTS[name][1])


def run_command(checkpoint):
    """Its other files go beside the checkpoint."""
    with chdir(checkpoint.parent):
        Path("net.py").write_bytes(b"from tests.released.cases import Net\n")
        np.save("inputs.npy", INPUTS.numpy())
        arguments = (
            "fisher net.py:Net inputs.npy --family categorical --device cpu --checkpoint-every 0 --resume"
        )
        outcome = CliRunner().invoke(main, [*arguments.split(), "--checkpoint", checkpoint.name])
        if outcome.exit_code:
            raise RuntimeError(outcome.output)
        return im.load("fisher.safetensors")


def summary(info):
    """A result as plain values. One product stands for the entries off the diagonal."""
    facts = ("kind", "family", "estimator", "seed", "error", "examples", "passes", "paths", "settings")
    stderr = info.stderr()
    return {
        "provenance": {name: getattr(info.provenance, name) for name in facts},
        "numbers": {
            "diagonal": info.layout.flatten(info.diagonal()).tolist(),
            "stderr": info.layout.flatten(stderr).tolist() if stderr else [],
            "product": (info @ numbers(info.layout.size, start=400)).tolist(),
        },
    }


def read_json(path):
    return json.loads(path.read_text("utf-8"))


# Optimizer states: whether the steps have a closure, and the settings. All are well conditioned: with little
# damping, conjugate gradients would turn one machine's rounding into another step.

OPTIMIZERS = {
    "dense": (False, {"structure": "dense", "params": ["gain", "hidden.*"]}),
    "kfac": (False, {"structure": "kfac", "seed": 7}),
    "diagonal": (False, {"structure": "diagonal", "weight_decay": 0.01}),
    "implicit": (False, {"structure": "implicit", "estimator": im.Probe(1), "relative_damping": 1.0}),
    "energetic": (False, {"structure": "kfac", "distance": im.distances.Ordinal()}),
    "closure": (True, {"structure": "dense", "params": ["gain", "hidden.*"]}),
}


def new_optimizer(name, model):
    return im.optim.NaturalGradient(model, "categorical", **OPTIMIZERS[name][1])


def train(name, model, optimizer, steps):
    """Take the steps with these numbers, and return the parameters after each."""
    searches, trail = OPTIMIZERS[name][0], []
    for step in steps:
        rows = slice(None) if searches else slice(step % 3, None, 3)

        def closure(rows=rows):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(INPUTS[rows]), LABELS[rows])
            loss.backward()
            return loss

        closure()
        optimizer.observe(INPUTS[rows])
        optimizer.step(closure if searches else None)
        trail.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    return torch.stack(trail)


STEPS_BEFORE, STEPS_AFTER = range(2), range(2, 6)

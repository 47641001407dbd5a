"""The runs whose files a release leaves behind. The recording and the tests share them.

A checkpoint holds digests of the model and the data, so add cases but never change one. For the same reason
the numbers are exact in binary, and the model has only modules that all versions of torch describe alike.
"""

import json
import shutil
import sys
from contextlib import chdir, contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from safetensors import safe_open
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


def compute(model, data, family="categorical", **settings):
    return (im.energetic if "distance" in settings else im.fisher)(model, data, family, **settings)


def inputs_of(batch):
    return batch[0] if isinstance(batch, tuple) else batch


def tempered(model, batch):
    return model(inputs_of(batch)) / 2


def two_heads(model, batch):
    output = model(inputs_of(batch))
    return {"class": output[:, :3], "size": output[:, 3]}


def positive_numbers(batch):
    return 0.5 + inputs_of(batch)[:, 0].abs()


def student(output):
    return torch.distributions.StudentT(4.0, output[:, 0], output[:, 1].exp())


def scaled_zero_one(probs):
    return (1 + probs[0]) * (1 - torch.eye(4, dtype=probs.dtype))


class Binomial(im.families.ExponentialFamily):
    def __init__(self, trials):
        self.trials = trials

    def log_partition(self, natural):
        return self.trials * nn.functional.softplus(natural)

    def statistic(self, outcome):
        return outcome

    def sample(self, natural):
        return torch.distributions.Binomial(self.trials, logits=natural).sample()


@contextmanager
def watching(hook):
    """Call ``hook(inputs)`` before each forward pass of the cases' models, even those of the command."""

    def watch(module, inputs):
        embeds_words = isinstance(module, nn.Embedding) and module.num_embeddings == len(WORDS)
        if embeds_words or isinstance(module, Net):
            hook(inputs[0])

    with nn.modules.module.register_module_forward_pre_hook(watch):
        yield


# Saved results

RESULTS = {
    **{structure: {"structure": structure} for structure in ("diagonal", "dense", "block", "kfac", "ekfac")},
    "population": {"error": "population"},
    "energetic": {"distance": im.distances.Ordinal()},
    "sampled": None,
    "margins": {"structure": "margins"},
    "margins-replicates": {"structure": "margins", "replicates": 4},
    "diagonal-replicates": {"replicates": 4},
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
    "margins": (3, {"structure": "margins"}),
    "replicates": (3, {"replicates": 4}),
    "margins-replicates": (3, {"structure": "margins", "replicates": 4}),
    "forward": (3, {"forward": tempered}),
    "weights": (3, {"weights": positive_numbers}),
    "gaussian": (3, {"family": im.families.Gaussian(std=0.5)}),
    "known-spread": (3, {"family": im.families.Gaussian(std=positive_numbers)}),
    "distribution": (3, {"family": im.families.Distribution(student)}),
    "subclass": (3, {"family": Binomial(3)}),
    "heads": (3, {"family": {"class": "categorical", "size": "gaussian"}, "forward": two_heads}),
    "distance-matrix": (
        3,
        {"distance": im.distances.Ordinal().matrix(torch.ones(4)), "estimator": im.Exact()},
    ),
    "distance-function": (3, {"distance": scaled_zero_one, "estimator": im.Exact()}),
    "distance-embedding": (
        3,
        {"distance": im.distances.Euclidean(numbers(4, 2, start=70)), "estimator": im.Exact()},
    ),
    "energetic-gaussian": (3, {"family": "gaussian", "distance": im.distances.Euclidean()}),
    "offloaded": (3, {}),
    "command": (3, None),
    "command-causal": (3, None),
    "command-answers": (3, None),
}
COMMANDS = {
    "command": "net.py:Net inputs.npy --family categorical",
    "command-causal": "models/causal texts.txt --dtype float64",
    "command-answers": "models/answers questions.json --dtype float64",
}
# A release resumes these only under the Python, transformers or torch that wrote them, as it compares the
# bytecode of their functions, a config that holds the version, or the text that describes a LayerNorm.
TIED_TO = {
    "python": {"forward", "weights", "known-spread", "distribution", "heads", "distance-function"},
    "transformers": {"command-causal", "command-answers"},
    "torch": {"command-causal", "command-answers"},
}
MODELS = FIXTURES / "version2" / "models"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[END]", "a", "b", "c"]
TEXTS = [" ".join("abc"[(row // 3**place) % 3] for place in range(2 + row % 3)) for row in range(48)]
# Adaptive holds back batches of one form, and saves none of them. A change of form makes it finish those.
TWO_FORMS = [*BATCHES[:3], *((batch,) for batch in BATCHES[3:])]


def environment():
    """The versions that `TIED_TO` refers to."""
    return {
        "python": "{}.{}".format(*sys.version_info),
        "transformers": version("transformers"),
        "torch": ".".join(torch.__version__.split(".")[:2]),
    }


def run(name, checkpoint, data=TWO_FORMS, **changes):
    """Run a case, from its checkpoint if there is one in that folder."""
    if name in COMMANDS:
        return run_command(name, checkpoint)
    model = Net()
    if name == "offloaded":
        import accelerate

        model = accelerate.cpu_offload(model, torch.device("cpu"))
    settings = {"model": model, "checkpoint": im.Checkpoint(checkpoint, every=0), **CHECKPOINTS[name][1]}
    return compute(data=data, **settings | changes)


def run_command(name, checkpoint, script=b"from tests.released.cases import Net\n"):
    """The command's other files go beside the checkpoint."""
    with chdir(checkpoint.parent):
        Path("net.py").write_bytes(script)
        np.save("inputs.npy", INPUTS.numpy())
        shutil.copytree(MODELS, "models", dirs_exist_ok=True)
        Path("texts.txt").write_bytes("\n".join(TEXTS).encode())
        questions = [{"question": "a b", "context": text} for text in TEXTS]
        Path("questions.json").write_bytes(json.dumps(questions).encode())
        arguments = f"fisher {COMMANDS[name]} -o fisher.safetensors"
        arguments += " --device cpu --checkpoint-every 0 --resume"
        outcome = CliRunner().invoke(main, [*arguments.split(), "--checkpoint", checkpoint.name])
        if outcome.exit_code:
            raise RuntimeError(outcome.output)
        return im.load("fisher.safetensors")


def read_record(path):
    """All that a checkpoint's file holds besides the sums."""
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["checkpoint"])


def summary(info, replicated=False):
    """A result as plain values. One product stands for the entries off the diagonal."""
    facts = ("kind", "family", "estimator", "seed", "error", "examples", "passes", "paths", "settings")
    stderr = None if info.structure == "margins" else info.stderr()
    values = {
        "diagonal": info.layout.flatten(info.diagonal()).tolist(),
        "stderr": info.layout.flatten(stderr).tolist() if stderr else [],
        "product": (info @ numbers(info.layout.size, start=400)).tolist(),
    }
    if replicated:
        values["resampled"] = info.layout.flatten(info.resample(0).diagonal()).tolist()
    return {"provenance": {name: getattr(info.provenance, name) for name in facts}, "numbers": values}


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

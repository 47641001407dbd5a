"""A checkpoint is refused if the user's code behaves differently, and only then."""

import argparse
import copy
import enum
import functools
import io
import logging
import operator
import random
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from tqdm import tqdm

import infometric as im
from tests.oracle import flat
from tests.processes import ENVIRONMENT

TEMPERATURE = 1.0
with torch.random.fork_rng([]):
    torch.manual_seed(0)  # so that another process has the same
    MODEL = nn.Linear(3, 4)
    DATA = [(torch.randn(6, 3), torch.arange(6) % 4, torch.arange(6) % 3) for _ in range(2)]


def run(folder, model=MODEL, family="categorical", ignore=(), data=DATA, **settings):
    compute = im.energetic if "distance" in settings else im.fisher
    checkpoint = im.Checkpoint(folder, every=0, keep=True, ignore=ignore)
    return compute(model, data, family, checkpoint=checkpoint, **settings)


class Tempered:
    def __init__(self, temperature):
        self.temperature, self.lock = temperature, threading.Lock()

    def step(self, model, batch):
        return self.cool(model(batch[0]))

    def cool(self, logits):
        return logits / self.temperature


class Callable(Tempered):
    __call__ = Tempered.step


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(3, 4)
        self.load_state_dict(MODEL.state_dict())
        self.scale, self.cache = scale, None

    def forward(self, inputs):
        if self.cache is None:
            self.cache = torch.ones(4)
        return super().forward(inputs) * self.scale * self.cache


def binomial(trials, drawn_trials=None, shift=0):
    class Binomial(im.families.ExponentialFamily):
        def log_partition(self, natural):
            return trials * nn.functional.softplus(natural)

        def statistic(self, outcome):
            return outcome + shift

        def sample(self, natural):
            return torch.distributions.Binomial(drawn_trials or trials, logits=natural).sample()

    return Binomial()


def closing_over(value, read=lambda value: value):
    return {"forward": lambda model, batch: model(batch[0]) / read(value)}


def by_a_global(n):
    globals()["TEMPERATURE"] = n
    return {"forward": lambda model, batch: model(batch[0]) / TEMPERATURE}


def by_setting(heat):
    def forward(model, batch):
        model.heat = heat
        return model(batch[0]) / model.heat

    return {"forward": forward}


def head(n):
    layer = nn.Linear(4, 4, bias=False)
    nn.init.constant_(layer.weight, n)
    return {"forward": lambda model, batch: layer(model(batch[0]))}


def by_a_table(n):
    classes = {0: n, "other": 3}
    return {
        "estimator": im.Empirical(
            lambda b: torch.tensor([classes.get(k, classes["other"]) for k in b[1].tolist()])
        )
    }


def hooked(n):
    model = Scaled(1)
    model.register_forward_hook(lambda module, inputs, output: output / n)
    return {"model": model}


class Activated(Scaled):
    def __init__(self, activation):
        super().__init__(1)
        self.activation = activation

    def forward(self, inputs):
        return self.activation(super().forward(inputs))


SETTINGS = {
    "table with one named entry": by_a_table,
    "vocabulary": lambda n: closing_over({"forward": 1, "x": n}, lambda words: sum(words.values())),
    "hook": hooked,
    "enum": lambda n: closing_over(enum.Enum("Heat", "LOW HIGH")(n), lambda heat: heat.value),
    "nested tensor": lambda n: closing_over(
        torch.nested.nested_tensor([torch.full((4,), n)], layout=torch.jagged), lambda x: x.unbind()[0]
    ),
    "activation": lambda n: {"model": Activated([nn.functional.silu, nn.functional.relu][n - 1])},
    "code of the labels": lambda n: {"estimator": im.Empirical([lambda b: b[1], lambda b: b[2]][n - 1])},
    "column of the labels": lambda n: {"estimator": im.Empirical(lambda batch: batch[n])},
    "itemgetter": lambda n: {"estimator": im.Empirical(operator.itemgetter(n))},
    "usual labels": lambda n: {"estimator": im.Empirical([None, lambda b: b[2]][n - 1])},
    "number": closing_over,
    "tensor": lambda n: closing_over(torch.full((4,), n)),
    "sparse tensor": lambda n: closing_over(torch.full((4,), n).to_sparse(), lambda x: x.to_dense()),
    "array": lambda n: closing_over(np.full(4, n, "f"), torch.as_tensor),
    "set": lambda n: closing_over({n, "a"} - {"a"}, max),
    "dict": lambda n: closing_over({"heat": n}, lambda settings: settings["heat"]),
    "namespace": lambda n: closing_over(argparse.Namespace(heat=n), lambda args: args.heat),
    "library object": lambda n: closing_over(torch.distributions.Exponential(n / 1), lambda law: law.mean),
    "decorated": lambda n: closing_over(0, torch.no_grad()(lambda _: n)),
    "cached": lambda n: closing_over(0, functools.cache(lambda _: n)),
    "partial": lambda n: closing_over(1, functools.partial(lambda a, b: a * b * n, 2)),
    "keyword": lambda n: {"forward": lambda model, batch, *, heat=n: model(batch[0]) / heat},
    "global": by_a_global,
    "set on the model": by_setting,
    "numpy function": lambda n: closing_over([np.exp, np.exp2][n - 1], lambda function: float(function(1))),
    "method": lambda n: {"forward": Tempered(n).step},
    "callable object": lambda n: {"forward": Callable(n)},
    "another module": head,
    "attribute of the model": lambda n: {"model": Scaled(n)},
    "weights": lambda n: {"weights": lambda batch: batch[n]},
    "any weights": lambda n: {"weights": [None, lambda batch: batch[1]][n - 1]},
    "family": lambda n: {"family": binomial(n)},
    "distance": lambda n: {"distance": lambda probs: n * (1 - torch.eye(4))},
    "sampler of a family": lambda n: {"family": binomial(1, drawn_trials=n), "estimator": im.Score(256)},
    "statistic of a family": lambda n: {
        "family": binomial(1, shift=n),
        "estimator": im.Empirical(lambda batch: torch.ones(len(batch[0]), 4)),
    },
    "class of a distribution": lambda n: {
        "family": im.families.Distribution(
            lambda output: [torch.distributions.Normal, torch.distributions.Cauchy][n - 1](output, 1.0)
        )
    },
    "class of a returned distribution": lambda n: {
        "family": "distribution",
        "forward": lambda model, batch: [torch.distributions.Normal, torch.distributions.Cauchy][n - 1](
            model(batch[0]), 1.0
        ),
    },
    "spreads": lambda n: {"family": im.families.Gaussian(std=lambda batch: 1 + batch[n])},
    "small change of scale": lambda n: closing_over(1 + n / 1000),
    "mask": lambda n: {"forward": lambda model, batch: (model(batch[0]), batch[1] != n)},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_an_equal_callable_resumes_and_another_is_refused(name, tmp_path):
    first = run(tmp_path, **SETTINGS[name](1))
    assert run(tmp_path, **SETTINGS[name](1)).trace() == first.trace()
    with pytest.raises(im.CheckpointError, match="What differs"):
        run(tmp_path, **SETTINGS[name](2))


def test_what_the_code_does_not_read_or_changes_itself_may_differ(tmp_path):
    args, settings, seen = argparse.Namespace(heat=2, resume=False), {"shift": 1, "job": 7}, []
    log, bar, model = logging.getLogger(__name__), tqdm(file=io.StringIO()), Scaled(1)
    model(DATA[0][0])  # which fills its cache

    def forward(model, batch):
        seen.append(batch)
        log.debug("a batch")
        bar.update()
        return model(batch[0]) / args.heat + settings["shift"]

    first = run(tmp_path, model, forward=forward)
    args.resume = True
    settings["job"] = 8
    seen.clear()
    bar = tqdm(file=io.StringIO())
    assert run(tmp_path, Scaled(1), forward=forward).trace() == first.trace()
    assert len(seen) == 2  # the first batch and the last, once each


SOURCE = """
class {name}(nn.Linear):
    {docstring!r}
    def forward(self, inputs):
        {docstring!r}
        return super().forward(inputs).tanh()

from dataclasses import dataclass

@dataclass
class {name}Batch:
    inputs: torch.Tensor

class {name}Family(im.families.Bernoulli):
    {docstring!r}

def call_{name}(model, batch):
    {docstring!r}
    return model(batch.inputs)
"""


def test_code_may_be_renamed_reworded_and_moved(tmp_path):
    def arguments(name, docstring, module):
        scope = {"__name__": module, "im": im, "nn": nn, "torch": torch}
        exec(SOURCE.format(name=name, docstring=docstring), scope)
        model = scope[name](3, 4)
        model.load_state_dict(MODEL.state_dict())
        data = [scope[f"{name}Batch"](batch[0]) for batch in DATA]
        return {
            "model": model,
            "data": data,
            "forward": scope[f"call_{name}"],
            "family": scope[f"{name}Family"](),
        }

    first = run(tmp_path, **arguments("Old", "Before.", "here"))
    assert run(tmp_path, **arguments("New", "After.", "elsewhere")).trace() == first.trace()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.branch, self.head = nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 4)
        self.edit = lambda hidden: hidden

    def forward(self, inputs):
        hidden = self.first(inputs)
        return self.head(hidden + self.branch(self.edit(hidden)).tanh())


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model, "edit", torch.Tensor.detach),
        lambda model: setattr(model, "edit", lambda hidden: hidden.lerp(hidden.detach(), 0.2)),
        lambda model: model.branch.register_forward_hook(lambda module, inputs, output: output.detach()),
        lambda model: model.head.weight.register_hook(lambda gradient: 1.1 * gradient),
    ],
    ids=["detached input", "damped gradient", "detached branch", "parameter hook"],
)
def test_an_edit_to_the_backward_pass_alone_is_refused(tmp_path, edit):
    model = Residual()
    first = run(tmp_path, model)
    edit(model)
    assert im.fisher(model, DATA, "categorical").trace() != first.trace()
    with pytest.raises(im.CheckpointError, match=r"What differs: gradients\."):
        run(tmp_path, model)


INDEXED = list(zip(torch.randn(40, 3).split(4), torch.arange(40).split(4), strict=True))


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("weights of the examples", lambda look_up: {"weights": look_up}),
        ("labels", lambda look_up: {"estimator": im.Empirical(lambda batch: look_up(batch).long())}),
        ("spreads", lambda look_up: {"family": im.families.Gaussian(std=look_up)}),
        (
            "spreads or distances",
            lambda look_up: {
                "distance": im.distances.Ordinal(lambda b: look_up(b)[:, None] * torch.arange(4))
            },
        ),
    ],
)
def test_one_changed_value_in_a_batch_that_is_not_repeated_is_refused(tmp_path, cause, settings):
    table = torch.ones(40)
    arguments = {"data": INDEXED, **settings(lambda batch: table[batch[1]])}
    first = run(tmp_path, **arguments)
    table += 1e-7  # as rounding might
    assert run(tmp_path, **arguments).trace() == first.trace()
    table[21] = 2
    with pytest.raises(im.CheckpointError, match=f"What differs: {cause}"):
        run(tmp_path, ignore="*", **arguments)


def test_the_latest_batch_is_repeated_beside_the_first(tmp_path):
    def heating_late(temperature):
        return lambda model, batch: model(batch[0]) / torch.where(batch[1] < 20, 1, temperature)[:, None]

    run(tmp_path, data=INDEXED, forward=heating_late(1.0))
    with pytest.raises(im.CheckpointError, match="What differs: outputs"):
        run(tmp_path, data=INDEXED, forward=heating_late(2.0))


def test_empty_and_masked_batches_are_passed_over_for_the_sketch(tmp_path):
    def resume(temperature):
        def forward(model, batch):
            return model(batch[0]) / temperature, batch[1] >= 4

        data = [(torch.zeros(0, 3), torch.arange(0)), *INDEXED]
        im.fisher(MODEL, data, "categorical", forward=forward, checkpoint=im.Checkpoint(tmp_path, keep=True))

    resume(1)
    with pytest.raises(im.CheckpointError, match="What differs: outputs"):
        resume(2)


@pytest.mark.parametrize("family", ["categorical", "bernoulli", {"class": "categorical"}], ids=str)
def test_masked_classes_do_not_hide_an_edit(tmp_path, family):
    def masking(shift):
        offsets = torch.tensor([shift, 0, -1e9, -1e4 if family == "bernoulli" else -torch.inf])

        def forward(model, batch):
            logits = model(batch[0]) + offsets
            return {"class": logits} if isinstance(family, dict) else logits

        return {"family": family, "forward": forward}

    first = run(tmp_path, **masking(0))
    assert run(tmp_path, **masking(0)).trace() == first.trace()
    with pytest.raises(im.CheckpointError, match="What differs: outputs"):
        run(tmp_path, **masking(0.01))


@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities"), reason="torch does not describe the CPU")
def test_an_offset_of_all_logits_hides_no_edit_and_may_round_differently(tmp_path):
    offset = torch.tensor([-1000, -1000, -1000, -torch.inf])
    first = run(tmp_path, forward=lambda model, batch: model(batch[0]) + offset)
    reordered = run(tmp_path, forward=lambda model, batch: (3 * model(batch[0]) + 3 * offset) / 3)
    assert reordered.trace() == first.trace()

    edit = torch.tensor([0.02, 0, 0, 0])
    with pytest.raises(im.CheckpointError, match="What differs: outputs"):
        run(tmp_path, forward=lambda model, batch: model(batch[0]) + offset + edit)


class SplitLinear(nn.Linear):
    """Adds up its products in ``pieces`` parts, and so rounds as another kernel or thread count would."""

    pieces = 1

    def forward(self, inputs):
        pairs = zip(inputs.chunk(self.pieces, -1), self.weight.chunk(self.pieces, -1), strict=True)
        return sum(nn.functional.linear(x, weight) for x, weight in pairs) + self.bias


def deep_network(dtype):
    layers = [module for _ in range(4) for module in (SplitLinear(32, 32), nn.LayerNorm(32), nn.ReLU())]
    return nn.Sequential(*layers, SplitLinear(32, 20)).to(dtype)


@pytest.mark.parametrize("family", ["categorical", binomial(3)], ids=["ours", "the user's"])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float64, 1.00001), (torch.float32, 1.0002), (torch.float16, 1.005), (torch.bfloat16, 1.03)],
    ids=str,
)
def test_other_rounding_resumes_and_a_small_edit_does_not(tmp_path, monkeypatch, dtype, scale, family):
    model = deep_network(dtype)
    inputs = torch.randn(16, 32).to(dtype)
    arguments = {"model": model, "family": family, "data": [inputs], "estimator": im.Probe(1)}
    first = run(tmp_path, **arguments)

    outputs = model(inputs)
    monkeypatch.setattr(SplitLinear, "pieces", 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
    assert not torch.equal(model(inputs), outputs)
    assert run(tmp_path, **arguments).trace() == first.trace()
    with pytest.raises(im.CheckpointError, match="What differs: outputs"):
        run(tmp_path, forward=lambda model, batch: scale * model(batch), **arguments)


@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities"), reason="torch does not describe the CPU")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_on_one_platform_half_precision_shows_an_edit_as_small_as_its_rounding(tmp_path, dtype, device):
    model = deep_network(dtype).to(device)
    arguments = {"model": model, "data": [torch.randn(16, 32).to(dtype)], "estimator": im.Probe(1)}
    first = run(tmp_path, **arguments)
    assert run(tmp_path, **arguments).trace() == first.trace()

    model[1].eps += torch.finfo(dtype).eps / 10
    with pytest.raises(im.CheckpointError, match=r"What differs: outputs\."):
        run(tmp_path, **arguments)


def test_another_version_of_the_models_library_may_round_differently(tmp_path, monkeypatch):
    library = types.SimpleNamespace(__version__="1.0")
    monkeypatch.setitem(sys.modules, "library", library)
    monkeypatch.setattr(SplitLinear, "__module__", "library.layers")
    arguments = {"model": deep_network(torch.bfloat16), "data": [torch.randn(16, 32).bfloat16()]}
    first = run(tmp_path, **arguments)

    monkeypatch.setattr(SplitLinear, "pieces", 2)
    library.__version__ = "2.0"
    assert run(tmp_path, **arguments).trace() == first.trace()


def test_a_model_that_rounds_differently_on_every_call_resumes(tmp_path, monkeypatch):
    def forward(model, batch):
        monkeypatch.setattr(SplitLinear, "pieces", SplitLinear.pieces % 32 + 1 if varying else 1)
        return model(batch)

    varying = False
    arguments = {"model": deep_network(torch.bfloat16), "data": [torch.randn(16, 32).bfloat16()]}
    first = run(tmp_path, forward=forward, **arguments)
    varying = True
    assert run(tmp_path, forward=forward, **arguments).trace() == first.trace()


def test_other_eigenvectors_of_the_same_distance_resume(tmp_path, monkeypatch):
    arguments = {"distance": lambda probs: 1 - torch.eye(4)}
    first = run(tmp_path, **arguments)
    eigh = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda *args: (eigh(*args)[0], -eigh(*args)[1]))
    assert run(tmp_path, **arguments).trace() == first.trace()


def test_a_named_result_can_be_excused_with_a_warning(tmp_path):
    first = run(tmp_path, **closing_over(1))
    with pytest.raises(im.CheckpointError, match=r"ignore=\['outputs', 'gradients'\]"):
        run(tmp_path, **closing_over(2))
    with pytest.raises(im.CheckpointError, match=r"What differs: gradients\."):
        run(tmp_path, ignore="outputs", **closing_over(2))
    with pytest.warns(RuntimeWarning, match="these differ: outputs; gradients"):
        assert run(tmp_path, ignore=["outputs", "gradients"], **closing_over(2)).trace() == first.trace()


@pytest.mark.parametrize("ignore", ["*", ["forward.started"], ["model", "data", "seed"]], ids=str)
def test_any_other_ignore_is_accepted_and_excuses_nothing(tmp_path, ignore):
    def logged(started):
        return lambda model, batch: (str(started), model(batch[0]))[1]

    first = run(tmp_path, ignore=ignore, forward=logged(1))
    assert run(tmp_path, ignore=ignore, forward=logged(2)).trace() == first.trace()
    other_model = copy.deepcopy(MODEL)
    other_model.bias.data += 1
    for change in [{"model": other_model}, {"data": DATA[::-1]}, {"seed": 1}, closing_over(2)]:
        with pytest.raises(im.CheckpointError, match="What differs"):
            run(tmp_path, ignore=ignore, **change)


def test_a_sketch_costs_one_backward_pass_and_no_forward_pass(tmp_path):
    def passes(**settings):
        model, counts = copy.deepcopy(MODEL), {"forward": 0, "backward": 0}

        def count(direction):
            counts[direction] += 1

        def forward(model, batch):
            count("forward")
            output = model(batch[0]).tanh()
            if output.requires_grad:
                output.grad_fn.register_prehook(lambda gradients: count("backward"))
            return output

        im.fisher(model, INDEXED, "categorical", forward=forward, **settings)
        return counts

    plain = passes()
    assert passes(checkpoint=tmp_path) == {"forward": plain["forward"], "backward": plain["backward"] + 1}


@pytest.mark.parametrize("estimator", [im.Probe(1), im.Adaptive(0.2)], ids=repr)
def test_saving_changes_no_draw(tmp_path, estimator):
    def weights(batch):
        return torch.rand(len(batch[0])) + np.random.rand() + random.random()

    family = im.families.Distribution(lambda output: torch.distributions.Weibull(output.exp(), 2.0), draws=64)
    settings = {"estimator": estimator, "weights": weights}
    plain = im.fisher(MODEL, INDEXED, family, **settings)
    saving = run(tmp_path, data=INDEXED, family=family, **settings)
    assert torch.equal(flat(saving.diagonal()), flat(plain.diagonal()))
    assert saving.provenance == plain.provenance


def traces(folder):
    names = ["set", "hook", "weights", "family", "distance", "spreads", "table with one named entry"]
    return [run(f"{folder}/{name}", **SETTINGS[name](1)).trace() for name in names]


def test_a_checkpoint_resumes_in_another_process_with_more_threads(tmp_path):
    first = traces(tmp_path)
    script = (
        "import sys, torch; torch.set_num_threads(2)\n"
        "from tests.run.test_checkpoint_behaviour import traces\n"
        "print(traces(sys.argv[1]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=ENVIRONMENT, text=True)
    assert printed.strip() == str(first)

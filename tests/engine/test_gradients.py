"""The quicker ways that large layers take, against their gradients written out in float64."""

import numpy as np
import pytest
import torch
from torch import nn

import infometric as im
from infometric.core.sums import FlatSum
from infometric.engine import plan, powers
from infometric.engine.absmax import AbsMaxima
from infometric.engine.gradients import LinearGradient, RoutedGradient
from tests import oracle
from tests.zoo import around, lin

KEYS = np.array([7, 0, 0, 2, -1, 8, 2, 6, 8])  # of three experts and three examples; some never meet


def product(directions, transposed, places=2, height=601):
    backward, forward = torch.randn(directions, 3, 1, places, height), torch.randn(1, 3, 1, places, 500)
    each = torch.einsum("kbgto,bgti->kbgoi", backward.double(), forward[0].double())
    return LinearGradient(backward, forward, transposed), each.mT if transposed else each


def routed(directions, transposed):
    backward, forward = torch.randn(directions, len(KEYS), 300), torch.randn(len(KEYS), 250)
    each = torch.zeros(directions, 3, 3, 300, 250, dtype=torch.float64)
    for row in np.flatnonzero(KEYS >= 0):
        each[:, KEYS[row] % 3, KEYS[row] // 3] += backward[:, row, :, None].double() * forward[row]
    return RoutedGradient.of(backward, forward, transposed, KEYS, 3, 3), each.mT if transposed else each


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("noise", [None, (0.5,), (0.0, 0.5, torch.tensor([1.0, 0.0, 2.0]), 0.25)])
@pytest.mark.parametrize("form", [product, routed, lambda *both: product(*both, places=400, height=60)])
def test_powers_and_margins(form, noise, transposed):
    gradient, each = form(len(noise) if noise else 2, transposed)
    peaks, squares = AbsMaxima({"": gradient}), each.square()
    sums = [FlatSum([each[0, 0].numel()], torch.float32, each.device) for _ in range(2)]
    totals = gradient.add_powers(powers.PowerSums(noise, peaks), *sums)
    parts = squares.flatten(2) if noise else squares.flatten(2).sum(0, keepdim=True)
    factors = torch.stack([torch.ones(3) * own for own in noise or [1.0]])
    assert oracle.distance(sums[0].head, parts.sum((0, 1))) < 1e-5
    assert oracle.distance(sums[1].head, (factors[..., None] * parts.square()).sum((0, 1))) < 1e-5
    assert oracle.distance(totals, parts.sum(2)[factors.any(1)]) < 1e-5
    rows, columns = gradient.margins(tuple(each.shape[2:]), 0, peaks)
    assert oracle.distance(rows, squares.sum(4)) < 1e-5
    assert oracle.distance(columns, squares.sum(3)) < 1e-5


@pytest.mark.parametrize("error", ["dataset", "population"])
def test_only_an_estimators_error_bars_are_rounded_and_keep_two_digits(error, monkeypatch):
    model, inputs = nn.Linear(40, 30), torch.randn(64, 40) * torch.logspace(-8, 0, 40)
    found = []
    for hardware in (False, True):
        monkeypatch.setattr(powers, "_multiplies_bfloat16", lambda device, answer=hardware: answer)
        found.append(im.fisher(model, [inputs], "categorical", estimator=im.Probe(1), error=error))
    assert torch.equal(*(oracle.flat(info.diagonal()) for info in found))
    gap = (oracle.flat(found[1].stderr()) / oracle.flat(found[0].stderr()) - 1).abs().max()
    assert gap == 0 if error == "population" else 0 < gap < 0.01


@pytest.mark.parametrize("estimator", [im.Exact(), im.Probe(1)])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_convolutions_with_many_channels(kind, estimator):
    layer = kind(32, 4, 2, stride=2, padding=1, dilation=2, groups=2)
    inputs = torch.randn(3, 32, *[3] * len(layer.kernel_size))
    model = nn.Sequential(layer, nn.Tanh(), nn.Flatten(), lin(layer(inputs)[0].numel(), 3))
    if isinstance(estimator, im.Probe):  # which is exact for two classes, in one direction
        model.append(lin(3, 2))
    info = im.fisher(model, [inputs], "categorical", estimator=estimator)
    assert info.paths["0.weight"] == "convolution"
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-5


def test_a_plan_serves_again_only_for_the_same_graph(monkeypatch):
    """The two graphs have the same nodes and shapes, and the examples on different axes."""
    model = around(lambda m, h: m.mid(h.permute(m.order)).permute(m.order), mid=lin()).double()
    inputs, derived, derive = torch.randn(4, 4, 4).double(), [], plan._Planner._derive
    monkeypatch.setattr(plan._Planner, "_derive", lambda *both: derived.append(1) or derive(*both))
    plan._kept_for.cache_clear()
    for model.order in ((0, 1, 2), (1, 0, 2)):
        derived.clear()
        info = im.fisher(model, [inputs] * 5, "categorical", estimator=im.Exact())
        assert len(derived) == 2  # for the batch, and for the two examples on which the model is checked
        assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9

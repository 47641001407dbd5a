"""The faster code paths of large layers, against their gradients materialised in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import infometric as im
from infometric.core.sums import FlatSum
from infometric.engine import plan, plan_cache, powers
from infometric.engine.absmax import AbsMaxima
from infometric.engine.gradients import LinearGradient, RoutedGradient
from tests import oracle
from tests.zoo import around, lin

KEYS = np.array([7, 0, 0, 2, -1, 8, 2, 6, 8])  # of three experts and three examples; some never meet


def product(directions, transposed, positions=2, height=601):
    grad_output = torch.randn(directions, 3, 1, positions, height)
    input = torch.randn(1, 3, 1, positions, 500)
    dense = torch.einsum("kbgto,bgti->kbgoi", grad_output.double(), input[0].double())
    return LinearGradient(grad_output, input, transposed), dense.mT if transposed else dense


def padded(directions, transposed, in_use):
    """Each example has gradients at a range of its positions, and only in its last features."""
    gradient, _ = product(directions, transposed, positions=5)
    mask = torch.tensor([[position in own for position in range(5)] for own in in_use])
    gradient.grad_output.mul_(mask[:, None, :, None])[..., :100] = 0
    dense = torch.einsum("kbgto,bgti->kbgoi", gradient.grad_output.double(), gradient.input[0].double())
    return gradient.trimmed(), dense.mT if transposed else dense


def test_positions_without_a_gradient_are_dropped():
    assert padded(2, False, [[1], [], [1]])[0].is_outer_product
    assert padded(2, False, [[1, 2], [], [3]])[0].input.shape[3] == 3


@pytest.mark.parametrize("value", [1e-30, -1.0, torch.nan])
@pytest.mark.parametrize(("position", "kept"), [(0, 4), (1, 3), (2, 2), (4, 3), (5, 4)])
def test_a_position_is_kept_for_a_gradient_in_its_last_feature(position, kept, value):
    gradient, _ = product(2, False, positions=6)
    gradient.grad_output[..., [0, 1, 4, 5], :] = 0
    gradient.grad_output[1, 2, 0, position, -1] = value
    assert gradient.trimmed().input.shape[3] == kept


def routed(directions, transposed):
    grad_output = torch.randn(directions, len(KEYS), 300)
    input = torch.randn(len(KEYS), 250)
    dense = torch.zeros(directions, 3, 3, 300, 250, dtype=torch.float64)
    for row in np.flatnonzero(KEYS >= 0):
        dense[:, KEYS[row] % 3, KEYS[row] // 3] += grad_output[:, row, :, None].double() * input[row]
    return RoutedGradient.from_rows(
        grad_output, input, transposed, KEYS, 3, 3
    ), dense.mT if transposed else dense


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("noise", [None, (0.5,), (0.0, 0.5, torch.tensor([1.0, 0.0, 2.0]), 0.25)])
@pytest.mark.parametrize(
    "form",
    [
        product,
        routed,
        partial(product, positions=400, height=60),
        partial(padded, in_use=[[0, 1], [], [2, 4]]),
        partial(padded, in_use=[[3], [3], [3]]),
    ],
)
def test_powers_and_margins(form, noise, transposed):
    gradient, dense = form(len(noise) if noise else 2, transposed)
    absmax = AbsMaxima({"": gradient})
    squares = dense.square()
    sums = [FlatSum([dense[0, 0].numel()], torch.float32, dense.device) for _ in range(2)]
    traces = gradient.add_powers(powers.PowerSums(noise, absmax), *sums)
    parts = squares.flatten(2) if noise else squares.flatten(2).sum(0, keepdim=True)
    factors = torch.stack([torch.ones(3) * factor for factor in noise or [1.0]])
    assert oracle.distance(sums[0].buffer, parts.sum((0, 1))) < 1e-5
    assert oracle.distance(sums[1].buffer, (factors[..., None] * parts.square()).sum((0, 1))) < 1e-5
    assert oracle.distance(traces, parts.sum(2)[factors.any(1)]) < 1e-5
    rows, columns = gradient.margins(tuple(dense.shape[2:]), absmax)
    assert oracle.distance(rows, squares.sum(4)) < 1e-5
    assert oracle.distance(columns, squares.sum(3)) < 1e-5


@pytest.mark.parametrize("error", ["dataset", "population"])
def test_only_an_estimators_error_bars_are_rounded_and_keep_two_digits(error, monkeypatch):
    model, inputs = nn.Linear(40, 30), torch.randn(64, 40) * torch.logspace(-8, 0, 40)
    results = []
    for hardware in (False, True):
        monkeypatch.setattr(powers, "has_bfloat16_hardware", lambda device, answer=hardware: answer)
        results.append(im.fisher(model, [inputs], "categorical", estimator=im.Probe(1), error=error))
    assert torch.equal(*(oracle.flat(info.diagonal()) for info in results))
    gap = (oracle.flat(results[1].stderr()) / oracle.flat(results[0].stderr()) - 1).abs().max()
    assert gap == 0 if error == "population" else 0 < gap < 0.01


@pytest.mark.parametrize("estimator", [im.Exact(), im.Probe(1)])
@pytest.mark.parametrize("conv_class", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
@pytest.mark.parametrize("pixels", [2, 64])
def test_convolutions_with_many_channels(pixels, conv_class, estimator):
    layer = conv_class(32, 4, 2, stride=2, padding=1, dilation=2, groups=2)
    dims = len(layer.kernel_size)
    inputs = torch.randn(3, 32, *[2 * round(pixels ** (1 / dims)) - 1] * dims)
    model = nn.Sequential(layer, nn.Tanh(), nn.Flatten(), lin(layer(inputs)[0].numel(), 3))
    if isinstance(estimator, im.Probe):  # which is exact for two classes, in one direction
        model.append(lin(3, 2))
    info = im.fisher(model, [inputs], "categorical", estimator=estimator)
    assert info.paths["0.weight"] == "convolution"
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-5


def test_a_plan_is_reused_only_for_the_same_graph(monkeypatch):
    """The two graphs have the same nodes and shapes, and the examples on different axes."""
    model = around(lambda m, h: m.mid(h.permute(m.order)).permute(m.order), mid=lin()).double()
    inputs = torch.randn(4, 4, 4).double()
    derived = []
    run = plan.Planner.run
    monkeypatch.setattr(plan.Planner, "run", lambda planner: derived.append(1) or run(planner))
    plan_cache._cache_entry.cache_clear()
    for model.order in ((0, 1, 2), (1, 0, 2)):
        derived.clear()
        info = im.fisher(model, [inputs] * 5, "categorical", estimator=im.Exact())
        assert len(derived) == 2  # for the batch, and for the two examples on which the model is checked
        assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9

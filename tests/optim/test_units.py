"""By default, targets in other units are fitted about as well as standardised ones."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import huber_loss, mse_loss

import infometric as im
from infometric.optim import NaturalGradient
from tests.optim.steps import flat, step

HETEROSCEDASTIC = im.families.HeteroscedasticGaussian()


def gaussian_loss(outputs, targets):
    mean, log_std = outputs.split(1, 1)
    return (((targets - mean) / log_std.exp()).square() / 2 + log_std).mean()


def unexplained(scale, offset, outputs=1, family="gaussian", loss=mse_loss, middle=nn.Identity):
    torch.manual_seed(0)
    inputs = torch.randn(512, 6)
    targets = scale * (inputs @ torch.randn(6, outputs)).tanh() + offset
    width = 2 if family is HETEROSCEDASTIC else outputs
    model = nn.Sequential(nn.Linear(6, 16), middle(16), nn.Tanh(), nn.Linear(16, width))
    optimizer = NaturalGradient(model, family)
    for rows in torch.randint(512, (90, 64)):
        step(optimizer, inputs[rows], lambda rows=rows: loss(model(inputs[rows]), targets[rows]))
    return (mse_loss(model.eval()(inputs)[:, :outputs], targets) / targets.var()).item()


CASES = {
    "standard": (1, 0, {}),
    "large": (1e4, 0, {}),
    "small": (1e-3, 0, {}),
    "offset": (10, 3000, {}),
    "a mean of four": (1000, 2000, {"outputs": 4}),
    "a small std": (
        1,
        0,
        {"family": im.families.Gaussian(0.01), "loss": lambda *pair: 5e3 * mse_loss(*pair)},
    ),
    "a bounded gradient": (1, 1000, {"loss": huber_loss}),
    "batch norm": (1, 1000, {"middle": nn.BatchNorm1d}),
    "a predicted std": (1000, 5000, {"family": HETEROSCEDASTIC, "loss": gaussian_loss}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_variance_is_explained_in_any_units(name):
    scale, offset, options = CASES[name]
    assert unexplained(scale, offset, **options) < 0.02


def test_a_run_resumes_while_it_looks_for_the_units():
    model, inputs = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(32, 3)

    def train(model, optimizer, steps):
        for _ in range(steps):
            step(optimizer, inputs, lambda: mse_loss(model(inputs), 500 + inputs[:, :1].expand(-1, 4)))
        return flat(model)

    hidden = flat(model[0])
    train(model, optimizer := NaturalGradient(model, "gaussian"), 1)
    assert flat(model[0]).equal(hidden)
    resumed = NaturalGradient(twin := copy.deepcopy(model), "gaussian")
    resumed.load_state_dict(optimizer.state_dict())
    assert train(twin, resumed, 12).equal(train(model, optimizer, 12))
    assert not flat(model[0]).equal(hidden)

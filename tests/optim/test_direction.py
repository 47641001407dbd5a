"""`natural_direction`, and the preconditioners with which the optimizer approximates it."""

import pytest
import torch
from torch import nn

import infometric as im
from infometric.core.structures import structures_with
from infometric.optim import natural_direction
from infometric.optim.exact.preconditioners import preconditioner
from tests import oracle


@pytest.mark.parametrize("structure", structures_with())
def test_the_damped_direction_and_the_pseudo_inverse(structure):
    model, inputs = nn.Linear(4, 3).double(), torch.randn(2, 4).double()
    if structure == "sampled":
        info = im.from_scores(im.per_sample_scores(model(inputs).log_softmax(1)[:, 0], model))
    else:
        info = im.fisher(model, inputs, "categorical", structure=structure)
    matrix, gradient = info.to_dense(), {name: torch.randn_like(p) for name, p in model.named_parameters()}
    damped = matrix + 0.1 * matrix.diag().mean() * torch.eye(15).double()
    for damping, inverse in ((0.1, damped.inverse()), (0, torch.linalg.pinv(matrix, rtol=1e-12))):
        direction = natural_direction(info, gradient, relative_damping=damping)
        assert oracle.distance(oracle.flat(direction), inverse @ oracle.flat(gradient)) < 1e-8


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_pseudo_inverse_leaves_out_the_rounding_of_a_long_sum(dtype):
    model, distinct = nn.Linear(4, 3).to(dtype), torch.randn(8, 4).to(dtype)
    options = {"structure": "dense", "estimator": im.Exact(), "error": None, "progress": False}
    info, gradient = im.fisher(model, [distinct.repeat(20_000, 1)], "categorical", **options), torch.randn(15)
    direction = natural_direction(info, gradient.to(dtype), relative_damping=0)
    inverse = torch.linalg.pinv(oracle.fisher(model.double(), distinct.double()), rtol=1e-10)
    assert oracle.distance(direction.double(), inverse @ gradient.double()) < 1e-2


@pytest.mark.parametrize(
    ("features", "examples", "damping", "tolerance"),
    [(5, 20, 0.1, 1e-10), (300, 20, 1.0, 1e-2), (300, 200, 1e-6, 1e-8)],
    ids=["whole", "sketched", "too little damping for a sketch"],
)
def test_kronecker_factors_share_the_damping(features, examples, damping, tolerance):
    model, inputs = nn.Linear(features, 3, bias=False).double(), torch.randn(examples, features).double()
    info = im.fisher(model, inputs, im.families.Gaussian(0.5), structure="kfac", estimator=im.Exact())
    covariance, gradient = inputs.T @ inputs / examples, torch.randn(3, features).double()
    balance = (4 / covariance.diag().mean()).sqrt()
    shifted = covariance + damping**0.5 / balance * torch.eye(features).double()
    expected = gradient @ shifted.inverse() / (4 + damping**0.5 * balance)
    assert (
        oracle.distance(preconditioner(info, damping)(gradient.view(1, -1)), expected.view(1, -1)) < tolerance
    )


def test_refusals():
    with pytest.raises(im.ArgumentError, match="metric is a Tensor"):
        natural_direction(torch.eye(2), torch.ones(2))
    with pytest.raises(im.InfometricError, match="nothing for the damping"):
        natural_direction(im.from_scores(torch.eye(2), torch.zeros(2, 2)), torch.ones(2))
    with pytest.raises(im.NonFiniteError):
        natural_direction(im.from_scores(torch.eye(2)), torch.tensor([1, torch.nan]), relative_damping=0)

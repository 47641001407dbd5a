"""Distances and standard deviations from the batch follow their examples when it is split or pooled."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import infometric as im
from infometric.distances import Euclidean, Matrix, Ordinal
from tests import oracle


class Cumulative(nn.Module):
    """Its ``gain`` has no fast rule, so every example is run again alone."""

    def __init__(self, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs))
        self.gain = nn.Parameter(torch.rand(outputs) + 1)

    def forward(self, x):
        return torch.atan2(self.body(x), self.gain) * 3


def problem(outputs, examples=11):
    torch.manual_seed(0)
    return Cumulative(outputs).double(), torch.randn(examples, 3, dtype=torch.float64)


def pulled_back(model, x, matrix_of):
    """The mean of ``J^T M J``, where ``matrix_of(example, output)`` gives ``M``."""
    total = 0
    for example, row in enumerate(x):
        output = model(row[None]).flatten()
        jacobian = oracle.jacobian(output, list(model.parameters()))
        total = total + jacobian.T @ matrix_of(example, output.detach()) @ jacobian
    return total / len(x)


def energetic_matrix(logits, distances):
    probs = logits.softmax(0)
    slopes = probs.diag() - probs.outer(probs)
    return -slopes @ distances @ slopes


def gaps(values):
    return (values[..., None] - values[..., None, :]).abs()


def lengths(points):
    return (points[..., None, :] - points[..., None, :, :]).norm(dim=-1)


KINDS = {
    "ordinal": (Ordinal, lambda points: points[..., 0], gaps),
    "euclidean": (Euclidean, lambda points: points, lengths),
    "matrix": (Matrix, lengths, lambda table: table),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_example_has_its_own_distance(kind):
    (model, x), (make, given, table) = problem(4), KINDS[kind]
    values = given(torch.randn(len(x), 4, 2, dtype=torch.float64))
    expected = pulled_back(model, x, lambda n, logits: energetic_matrix(logits, table(values[n])))
    settings = {"distance": make(lambda batch: batch["q"]), "structure": "dense", "estimator": im.Exact()}
    info = im.energetic(model, {"x": x, "q": values}, "categorical", batch_size=5, **settings)
    assert info.paths["gain"] == "general"
    assert oracle.distance(info.to_dense(), expected) < 1e-12


def test_a_bernoulli_has_two_values_at_each_position():
    model, x = problem(3)
    values = torch.randn(len(x), 3, 2, dtype=torch.float64)

    def matrix(n, logits):
        return (2 * gaps(values[n])[:, 0, 1] * (logits.sigmoid() * (-logits).sigmoid()) ** 2).diag()

    settings = {"distance": Ordinal(lambda batch: batch[1]), "structure": "dense", "estimator": im.Exact()}
    info = im.energetic(model, TensorDataset(x, values), "bernoulli", **settings)
    assert oracle.distance(info.to_dense(), pulled_back(model, x, matrix)) < 1e-12


def test_the_losses_take_the_batch():
    torch.manual_seed(0)
    logits, values, labels = torch.randn(5, 4), torch.randn(5, 4), torch.randint(4, (5,))
    per_example = Ordinal(lambda batch: batch["q"])
    found = im.losses.energy_score(logits, labels, per_example, reduction="none", batch={"q": values})
    alone = [im.losses.energy_score(h, y, Ordinal(q)) for h, y, q in zip(logits, labels, values, strict=True)]
    torch.testing.assert_close(found, torch.stack(alone))
    with pytest.raises(im.DistanceError, match="batch=batch"):
        im.losses.energy_score(logits, labels, per_example)


@pytest.mark.parametrize(
    ("make", "values", "error", "message"),
    [
        (Ordinal, torch.ones(11, 3), im.DistanceError, "over 3 outcomes"),
        (Ordinal, torch.ones(7, 4), im.ShapeError, "one entry per example"),
        (Ordinal, torch.full((11, 4), math.nan), im.NonFiniteError, "NaN or infinite"),
        (Ordinal, None, im.DataError, "tensor of numbers"),
        (Matrix, torch.ones(11, 4, 4).triu(1), im.DistanceError, "not symmetric"),
        (Matrix, torch.eye(4).expand(11, 4, 4) - 1, im.DistanceError, "not conditionally negative"),
    ],
)
def test_a_faulty_distance_is_refused(make, values, error, message):
    model, x = problem(4)
    with pytest.raises(error, match=message):
        im.energetic(model, x, "categorical", distance=make(lambda batch: values))


@pytest.mark.parametrize("shape", [(11,), (11, 1), (11, 2)])
def test_a_std_for_each_observation(shape):
    model, x = problem(2)
    std = torch.rand(shape, dtype=torch.float64) + 0.2
    full, family = std.reshape(11, -1).expand(11, 2), im.families.Gaussian(std=lambda batch: batch[2])
    y = torch.randn(11, 2, dtype=torch.float64)
    data, settings = TensorDataset(x, y, std), {"structure": "dense", "batch_size": 5}

    info = im.fisher(model, data, family, **settings)
    assert info.relative_error == 0
    assert (
        oracle.distance(info.to_dense(), pulled_back(model, x, lambda n, _: (full[n] ** -2).diag())) < 1e-12
    )

    def squared_score(n, mean):
        score = (y[n] - mean) / full[n] ** 2
        return score.outer(score)

    empirical = im.fisher(model, data, family, estimator=im.Empirical(), **settings)
    assert oracle.distance(empirical.to_dense(), pulled_back(model, x, squared_score)) < 1e-12

    expected = pulled_back(model, x, lambda n, _: (1 / (full[n] * math.sqrt(math.pi))).diag())
    energetic = im.energetic(model, data, family, distance=Euclidean(), **settings)
    assert oracle.distance(energetic.to_dense(), expected) < 1e-12


def test_a_std_from_the_batch_matches_a_constant_one():
    model, x = problem(3)
    known, common = im.families.Gaussian(std=lambda batch: 0.5), im.families.Gaussian(std=0.5)
    joint = {"distance": Euclidean(joint=True), "estimator": im.Exact()}
    for compute in (
        lambda family: im.energetic(model, x, family, **joint).diagonal(),
        lambda family: im.fisher(model, x, family, estimator=im.NegativeHessian(2), error=None).diagonal(),
        lambda family: im.variance(model, x, family, im.Score()),
    ):
        assert oracle.distance(oracle.flat(compute(known)), oracle.flat(compute(common))) < 1e-6


def test_a_std_must_be_positive():
    model, x = problem(1)
    with pytest.raises(im.NonFiniteError, match="std is zero"):
        im.fisher(model, x, im.families.Gaussian(std=lambda batch: batch[:, 0]))

"""The pilot pass's statistics of each form of gradient, against the materialised gradients."""

import numpy as np
import pytest
import torch

from infometric.engine.absmax import AbsMaxima
from infometric.engine.gradients import (
    ConvGradient,
    DenseGradient,
    EmbeddingGradient,
    GradientSum,
    LinearGradient,
    RoutedGradient,
)
from infometric.engine.norms import NormMeter

ROUTES = np.array([0, 0, 1, 2, 2, -1, 6, 6, 6, 7, 8, 1])  # the second of three experts gets no token


def sparse(*shape):
    return torch.randn(1, 3, *shape).relu() * 1e-9


def lookup():
    return EmbeddingGradient(sparse(5, 4), torch.randint(7, (3, 5)), 9)


FORMS = {
    "explicit": lambda: DenseGradient(sparse(6)),
    "outer product": lambda: LinearGradient(sparse(1, 1, 5), sparse(1, 1, 4), False),
    "large, transposed": lambda: LinearGradient(sparse(1, 1, 300), sparse(1, 1, 400), True),
    "sequence": lambda: LinearGradient(sparse(1, 2, 5), sparse(1, 2, 4), False),
    "several tiles": lambda: LinearGradient(sparse(1, 2, 1100), sparse(1, 2, 1000), False),
    "groups": lambda: LinearGradient(sparse(2, 2, 5), sparse(2, 2, 4), False),
    "convolution": lambda: ConvGradient(sparse(1, 3, 4), sparse(1, 2, 5), False, (2,), (1,), (0,), (1,), 1),
    "lookup": lookup,
    "routed": lambda: RoutedGradient.from_rows(
        sparse(4, 5).flatten(1, 2), sparse(4, 4).flatten(0, 2), False, ROUTES, 3, 3
    ),
    "tied": lambda: GradientSum((lookup(), LinearGradient(sparse(1, 2, 9) * 1e9, sparse(1, 2, 4), False))),
}


def materialised(rank_one):
    rows, columns = rank_one
    return (
        columns.double()
        if rows is None
        else torch.outer(rows.double() / rows.sum(), columns.double()).flatten()
    )


@pytest.mark.parametrize("form", FORMS)
def test_norms_and_rank_one_sums(form):
    gradient, weights = FORMS[form](), torch.rand(3)
    squares = gradient.dense()[0].double().square()
    norms = NormMeter(weights, AbsMaxima({"": gradient}))(gradient, squares.shape[1])
    unit = 4.0**norms.exponent
    assert torch.allclose(norms.fourths.double() * unit**2, squares.square().sum(1), 1e-4, 0)

    total = weights.double() @ squares
    assert float(materialised(norms.squares).sum() * unit / total.sum()) == pytest.approx(1, 1e-4)
    assert 0.5 < materialised(norms.squares).norm() * unit / total.norm() < 1.2

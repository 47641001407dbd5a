"""The default step's factors and its direction, against dense matrices."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from infometric.optim import NaturalGradient
from infometric.optim.minibatch.factors import new_factor
from tests import oracle
from tests.optim.steps import flat, step


def rotated(method, matrix):
    return method(matrix.clone(), torch.empty_like(matrix))


@pytest.mark.parametrize("rank", [0, 3, 20])
def test_a_basis_is_orthonormal_and_holds_the_leading_eigenvectors(rank):
    spectrum = torch.tensor([30.0, 20, 10] + [1] * 17).double()
    rows = spectrum[:, None] * torch.linalg.qr(torch.randn(20, 20).double()).Q
    rows = torch.linalg.qr(torch.randn(40, 20).double()).Q @ rows
    matrix, identity = rows.T @ rows, torch.eye(20).double()
    factor = new_factor(rows, 20, rank)
    for weight in (1.0, 0.5, 0.5):
        factor.update(rows, weight, torch.ones(2, 20).double())

    basis = rotated(factor.rotate, identity)
    torch.testing.assert_close(basis.T @ basis, identity)
    torch.testing.assert_close(rotated(factor.unrotate, basis), identity)
    expected = matrix.diag().diag() if rank == 0 else matrix
    assert oracle.distance(factor.to_dense(), expected) < 1e-3


def test_a_faint_input_of_a_wide_layer_has_less_reach_but_a_rare_one_has_not():
    rows = torch.ones(100, 40)
    rows[:, 10] = 0.25
    rows[1:, 20] = 0
    rows[:, 30] = 0
    factor = new_factor(rows, 40, rank=1)
    factor.update(rows, 1.0, torch.ones(2, 40))
    reach = factor.relative_reach()
    expected = torch.tensor([0.25, 1, 1])
    torch.testing.assert_close(reach[[10, 20, 30]] / reach[5], expected, rtol=0.01, atol=0)


def test_the_metric_of_a_linear_regression_is_its_fisher():
    model, inputs = nn.Linear(5, 1).double(), torch.randn(40, 5).double() + 1
    optimizer = NaturalGradient(model, "gaussian")
    while optimizer.metric is None:  # the first steps move only the head
        step(optimizer, inputs, lambda: mse_loss(model(inputs), inputs[:, :1]))
    rows = torch.cat([inputs, torch.ones(40, 1)], 1)
    torch.testing.assert_close(optimizer.metric.to_dense(), rows.T @ rows / 40)


def test_the_first_step_follows_the_formula_of_the_manual():
    model, inputs = nn.Linear(4, 3, bias=False).double(), torch.randn(50, 4).double() * torch.arange(1, 5)
    labels, before = torch.randint(3, (50,)), flat(model)
    optimizer = NaturalGradient(model, "categorical", lr=1e-3)
    step(optimizer, inputs, lambda: cross_entropy(model(inputs), labels))

    (block,) = optimizer.metric.blocks
    (rows, left), (columns, right) = (torch.linalg.eigh(side[0]) for side in (block.outputs, block.inputs))
    eigenvalues, basis = (
        torch.kron(rows, columns).clamp_min(0),
        torch.kron(left.contiguous(), right.contiguous()),
    )
    gradient = basis.T @ model.weight.grad.flatten()
    spread = (gradient.square() + 1e-3 * gradient.square().mean()).sqrt()
    direction = basis @ (gradient / spread / (1 + (eigenvalues / (30 * eigenvalues.mean())).sqrt()))
    moved = before - flat(model)
    assert oracle.distance(moved / moved.norm(), direction / direction.norm()) < 1e-4

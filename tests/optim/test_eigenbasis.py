"""The default step's factors and its direction, against dense matrices."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import infometric as im
from infometric.engine.engine import Engine
from infometric.optim import NaturalGradient
from infometric.optim.minibatch.factors import new_factor
from infometric.optim.minibatch.sampling import take_sample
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


def test_the_metric_of_a_linear_regression_is_its_fisher():
    model, inputs = nn.Linear(5, 1).double(), torch.randn(40, 5).double() + 1
    optimizer = NaturalGradient(model, "gaussian")
    while optimizer.metric is None:  # the first steps move only the head
        step(optimizer, inputs, lambda: mse_loss(model(inputs), inputs[:, :1]))
    rows = torch.cat([inputs, torch.ones(40, 1)], 1)
    torch.testing.assert_close(optimizer.metric.to_dense(), rows.T @ rows / 40)


def normalised_gradient(block, gradient):
    """A first gradient over its spread in a block's eigenbasis, with the eigenvalues and that basis."""
    (rows, left), (columns, right) = (torch.linalg.eigh(side[0]) for side in (block.outputs, block.inputs))
    basis = torch.kron(left.contiguous(), right.contiguous())
    gradient = basis.T @ gradient.flatten()
    spread = (gradient.square() + 1e-3 * gradient.square().mean()).sqrt()
    return gradient / spread, torch.kron(rows, columns).clamp_min(0), basis


def test_the_first_step_follows_the_formula_of_the_manual():
    model, inputs = nn.Linear(4, 3, bias=False).double(), torch.randn(50, 4).double() * torch.arange(1, 5)
    labels, before = torch.randint(3, (50,)), flat(model)
    optimizer = NaturalGradient(model, "categorical", lr=1e-3)
    step(optimizer, inputs, lambda: cross_entropy(model(inputs), labels))

    (block,) = optimizer.metric.blocks
    normalised, eigenvalues, basis = normalised_gradient(block, model.weight.grad)
    direction = basis @ (normalised / (1 + (eigenvalues / (30 * eigenvalues.mean())).sqrt()))
    moved = before - flat(model)
    assert oracle.distance(moved / moved.norm(), direction / direction.norm()) < 1e-4


def test_the_last_layer_of_a_classifier_reaches_twice_as_far():
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 3, bias=False)).double()
    inputs, labels, before = torch.randn(50, 4).double(), torch.randint(3, (50,)), flat(model)
    optimizer = NaturalGradient(model, "categorical", lr=1e-3)
    step(optimizer, inputs, lambda: cross_entropy(model(inputs), labels))

    blocks = {block.names[0]: block for block in optimizer.metric.blocks}
    parts = [normalised_gradient(blocks[name], weight.grad) for name, weight in model.named_parameters()]
    normalised, eigenvalues, bases = zip(*parts, strict=True)
    reach = torch.tensor([1.0] * 20 + [2.0] * 15)
    eigenvalues = torch.cat(eigenvalues) * reach**2  # for a move by the reach
    limits = reach / (1 + (eigenvalues / (30 * eigenvalues.mean())).sqrt())
    direction = torch.block_diag(*bases) @ (torch.cat(normalised) * limits)
    moved = before - flat(model)
    assert oracle.distance(moved / moved.norm(), direction / direction.norm()) < 1e-4


class Branches(nn.Module):
    """A table and a residual block, beside a shortcut from the data. A gain follows the head."""

    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Embedding(6, 4), nn.Parameter(torch.ones(6))
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)
        self.head, self.shortcut = nn.Linear(4, 6), nn.Linear(6, 6)

    def forward(self, tokens):
        hidden = self.table(tokens)
        hidden = hidden + self.down(self.up(hidden).tanh())
        return self.gain * self.head(hidden) + self.shortcut(torch.eye(6)[tokens])


@pytest.mark.parametrize(
    ("change", "first", "last"),
    [
        (lambda model: None, {"shortcut"}, {"head", "shortcut"}),
        (lambda model: model.table.requires_grad_(False), {"up", "shortcut"}, {"head", "shortcut"}),
        (lambda model: model.head.requires_grad_(False), {"shortcut"}, {"down", "shortcut"}),
        (lambda model: setattr(model.head, "weight", model.table.weight), {"shortcut"}, {"shortcut"}),
    ],
    ids=["all trained", "a frozen table", "a frozen head", "a tied head"],
)
def test_first_and_last_maps_have_no_trained_matrix_before_or_after_them(change, first, last):
    change(model := Branches())
    family = im.families.Categorical()
    sample = take_sample(Engine(model, family), family, torch.arange(6), key=(0,), known=None)
    assert {linear.names[0].removesuffix(".weight") for linear in sample.first_maps} == first
    assert {linear.names[0].removesuffix(".weight") for linear in sample.last_maps} == last

"""With too little damping, float32 algebra is refused. Whatever is returned agrees with float64."""

import copy
from contextlib import suppress
from functools import cache

import pytest
import torch
from torch import nn

import infometric as im


@cache
def metrics(structure):
    """A singular metric in float32, and its matrix in float64. One input is always zero."""
    torch.manual_seed(1)
    model, inputs = nn.Linear(4, 3), torch.randn(40, 4) * torch.tensor([1, 0, 1, 3])
    if structure == "sampled":
        scores = torch.randn(5, 15, dtype=torch.float64)
        return im.from_scores(scores.float()), scores.T @ scores / 5

    options = {"structure": structure, "estimator": im.Exact()}
    wide = im.fisher(copy.deepcopy(model).double(), [inputs.double()], "categorical", **options)
    return im.fisher(model, [inputs], "categorical", **options), wide.to_dense()


def damped(matrix, damping):
    return matrix + damping * torch.eye(len(matrix), dtype=torch.float64)


def assert_solves(info, matrix, vector, damping):
    expected = torch.linalg.solve(damped(matrix, damping), vector)
    found = info.solve(vector.to(info.layout.dtype), damping=damping)
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("structure", ["dense", "block", "kfac", "ekfac", "sampled", "implicit"])
def test_a_solve_is_right_or_refused(structure):
    info, matrix = metrics(structure)
    gradient = matrix @ torch.randn(15, dtype=torch.float64)
    assert_solves(info, matrix, gradient, damping=1e-3)
    for damping in (1e-6, 1e-12) if structure == "implicit" else (1e-5, 1e-6, 1e-7, 1e-8, 1e-12):
        with suppress(im.SolveError):
            assert_solves(info, matrix, gradient, damping)
    with pytest.raises(im.SolveError, match="more damping"):
        info.solve_with_report(gradient.float(), damping=1e-10)


@pytest.mark.parametrize("structure", ["dense", "kfac", "implicit"])
def test_samples_and_determinants_are_right_or_refused(structure):
    info, matrix = metrics(structure)
    assert info.logdet(damping=1e-4) == pytest.approx(float(damped(matrix, 1e-4).logdet()), abs=0.02)
    with pytest.raises(im.SolveError):
        info.logdet(damping=1e-20)
    with pytest.raises(im.SolveError):
        info.sample(2, damping=1e-12)


@pytest.mark.parametrize("structure", ["dense", "kfac", "ekfac"])
def test_converting_to_float64_is_no_remedy(structure, tmp_path):
    info, matrix = metrics(structure)
    info.to(torch.float64).save(tmp_path / "wide.safetensors")
    for wide in (0.3 * info.to(torch.float64), im.load(tmp_path / "wide.safetensors")):
        with pytest.raises(im.SolveError, match="from a model in float64"):
            wide.solve(matrix[0], damping=1e-11)


def test_the_damping_that_the_error_suggests_is_enough():
    info, matrix = metrics("kfac")
    with pytest.raises(im.SolveError, match="such as") as caught:
        info.solve(matrix[0].float(), damping=1e-9)
    assert_solves(info, matrix, matrix[0], float(str(caught.value).split("such as ")[1].split(". ")[0]))


@pytest.mark.parametrize("structure", ["diagonal", "dense", "kfac"])
def test_zeros_and_units_alone_ruin_nothing(structure):
    model, inputs = nn.Linear(4, 1), torch.randn(40, 4) * torch.tensor([1e3, 0, 1, 1e-2])
    info = im.fisher(model, inputs, "gaussian", structure=structure)
    design = nn.functional.pad(inputs.double(), (0, 1), value=1)
    matrix = design.T @ design / 40
    if structure == "diagonal":
        matrix = matrix.diagonal().diag()
    assert_solves(info, matrix, matrix.sum(0), damping=1e-6)
    assert info.logdet(damping=1e-6) == pytest.approx(float(damped(matrix, 1e-6).logdet()), abs=0.01)


def test_a_preconditioner_may_be_inaccurate():
    torch.manual_seed(1)
    model, inputs = nn.Linear(4, 3).double(), torch.randn(40, 4, dtype=torch.float64)
    info = im.fisher(model, [inputs], "categorical", structure="implicit", estimator=im.Exact())
    narrow = im.fisher(model, [inputs], "categorical", structure="ekfac").to(torch.float32)
    vector = info @ torch.randn(15, dtype=torch.float64)
    assert info.solve_with_report(vector, damping=1e-8, preconditioner=narrow, rtol=1e-3).residual < 1e-3


def test_a_gradient_is_solved_for_although_a_few_eigenvalues_are_noise():
    """It has nothing along a softmax's null space, and much along small eigenvalues that are accurate."""
    model, inputs = nn.Linear(6, 3), torch.randn(60, 6) * torch.logspace(0, -4, 6)
    options = {"structure": "kfac", "estimator": im.Exact()}
    matrix = im.fisher(copy.deepcopy(model).double(), inputs.double(), "categorical", **options).to_dense()
    info = im.fisher(model, inputs, "categorical", **options)

    nn.functional.cross_entropy(model(inputs), torch.randint(3, (60,))).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert_solves(info, matrix, gradient.double(), damping=2e-8)
    with pytest.raises(im.SolveError):
        info.logdet(damping=2e-8)


def test_a_posterior_is_not_refused_for_a_few_uncertain_eigenvalues():
    """Large activations make the last layer's null space noisy, but that is a small part of the model."""
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(100, 8), nn.ReLU(), nn.Linear(8, 10)), torch.randn(200, 100)
    model[0].bias.data += 20
    model[2].weight.data /= 20
    options = {"structure": "kfac", "estimator": im.Exact()}
    info = 60_000 * im.fisher(model, inputs, "categorical", **options)
    wide = 60_000 * im.fisher(model.double(), inputs.double(), "categorical", **options)

    assert info.logdet(damping=10) == pytest.approx(wide.logdet(damping=10), rel=1e-3)
    draws = info.sample(50, damping=10).double()
    assert (draws.T * (wide @ draws.T + 10 * draws.T)).mean() == pytest.approx(1, abs=0.02)
    with pytest.raises(im.SolveError):  # one eigenvalue is then all noise, among many that are exact
        info.sample(1, damping=1e-2)

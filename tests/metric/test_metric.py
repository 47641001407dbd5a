"""Each operation on each structure, against the same operation on its dense matrix."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch

import infometric as im
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import DenseBlock
from tests import oracle
from tests.cases import STRUCTURES, compute, network

DAMPING = 0.05


@pytest.fixture(scope="module", params=STRUCTURES)
def info(request):
    return compute(request.param, estimator=im.Probe(1))


@pytest.fixture(scope="module")
def matrix(info):
    return info.to_dense()


@pytest.fixture(scope="module")
def damped(matrix):
    return matrix + DAMPING * torch.eye(len(matrix), dtype=matrix.dtype)


@pytest.fixture
def vector(matrix):
    return torch.randn(len(matrix), dtype=matrix.dtype)


def same(found, expected):
    return found.shape == expected.shape and oracle.distance(found, expected) < 1e-8


def test_the_dense_matrix_is_symmetric_with_the_right_diagonal_and_trace(info, matrix):
    assert same(matrix.T, matrix)
    assert same(oracle.flat(info.diagonal()), matrix.diagonal())
    assert info.trace() == pytest.approx(float(matrix.trace()), rel=1e-10)
    assert info.structure in str(info)
    assert info.structure in info._repr_html_()
    assert (info.stderr() is None) == (info.relative_error is None) == info.structure.endswith("kfac")


def test_products_come_back_in_the_form_given(info, matrix, vector):
    assert same(info @ vector, matrix @ vector)
    columns = torch.randn(len(matrix), 3, dtype=matrix.dtype)
    assert same(info @ columns, matrix @ columns)
    backwards = dict(reversed(info.layout.unflatten(vector).items()))
    found = info @ backwards
    assert [(k, v.shape) for k, v in found.items()] == [(k, v.shape) for k, v in backwards.items()]
    assert same(info.layout.flatten(found), matrix @ vector)
    assert (info @ vector.float()).dtype == torch.float32
    assert same(info.quadratic(columns), (columns.T @ matrix @ columns).diagonal())


def test_quadratic_and_solve_are_differentiable(info, matrix, damped, vector):
    value = info.quadratic(vector.requires_grad_())
    assert same(value.detach(), (vector @ matrix @ vector).detach())
    assert same(torch.autograd.grad(value, vector)[0], 2 * matrix @ vector.detach())
    (gradient,) = torch.autograd.grad(info.solve(vector, damping=DAMPING).sum(), vector)
    assert same(gradient, torch.linalg.solve(damped, torch.ones_like(gradient)))


def test_solve_reports_its_residual(info, damped, vector):
    columns = torch.stack([vector, 1e-200 * vector, 0 * vector], 1)
    found = info.solve_with_report(columns, damping=DAMPING)
    assert same(found.value[:, 0], torch.linalg.solve(damped, vector))
    assert same(1e200 * found.value[:, 1], found.value[:, 0])
    assert not found.value[:, 2].any()
    assert 0 < found.residual < 1e-10
    assert (found.iterations > 0) == (info.structure == "implicit")


def test_logdet(info, damped):
    assert info.logdet(damping=DAMPING) == pytest.approx(float(damped.logdet()), rel=1e-10)


@pytest.mark.parametrize("k", [3, 53])
def test_eigh(info, matrix, k):
    values, vectors = info.eigh(k)
    assert same(values, torch.linalg.eigvalsh(matrix).flip(0)[:k])
    assert same(matrix @ vectors, vectors * values)
    assert same(vectors.T @ vectors, torch.eye(k, dtype=matrix.dtype))


def test_samples_have_the_inverse_as_their_covariance(info, damped):
    count = 24 if info.structure == "implicit" else 4000
    draws = info.sample(count, damping=DAMPING, seed=1)
    values, vectors = torch.linalg.eigh(damped)

    def scores(values):  # of the variance along the ten stiffest directions, and along the others
        squares = (draws @ vectors).square() * values
        return [float((part.mean() - 1).abs() / (2 / part.numel()) ** 0.5) for part in squares.split(43, 1)]

    assert max(scores(values)) < 4
    assert min(scores(2 * values)) > 4
    if info.structure != "implicit":
        assert torch.equal(info.sample(2, damping=DAMPING), info.sample(2, damping=DAMPING, seed=0))
        assert not torch.equal(info.sample(2, damping=DAMPING), info.sample(2, damping=DAMPING, seed=1))


@pytest.mark.parametrize("factor", [2.5, np.float64(2.5), torch.tensor(2.5)])
def test_scaling(info, matrix, vector, factor):
    largest, scaled = info.eigh(1)[0], factor * info
    assert same(scaled @ vector, 2.5 * matrix @ vector)
    assert same(scaled.eigh(1)[0], 2.5 * largest)
    assert same((scaled / 2.5).to_dense(), matrix)
    assert scaled.trace() == pytest.approx(2.5 * info.trace())
    assert scaled.relative_error == pytest.approx(info.relative_error)
    assert "Multiplied by 2.5" in str(scaled)


def test_scipy_can_use_it(info, matrix, damped, vector):
    operator = info.to_scipy()
    shift = scipy.sparse.linalg.aslinearoperator(DAMPING * np.eye(len(matrix)))
    solution, status = scipy.sparse.linalg.cg(operator + shift, vector.numpy(), rtol=1e-11)
    assert status == 0
    assert same(torch.from_numpy(solution), torch.linalg.solve(damped, vector))
    largest = scipy.sparse.linalg.eigsh(operator, 1, v0=vector.numpy(), return_eigenvectors=False)
    assert same(torch.from_numpy(largest), torch.linalg.eigvalsh(matrix)[-1:])
    assert same(torch.from_numpy(operator.T @ np.eye(len(matrix))[:, :2]), matrix[:, :2])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_to(info, damped, vector, device):
    moved = info.to(device, torch.float32)
    assert {(part.dtype, part.device.type) for part in moved.diagonal().values()} == {(torch.float32, device)}
    assert oracle.distance(moved.solve(vector, damping=DAMPING), torch.linalg.solve(damped, vector)) < 1e-3
    assert info.layout.dtype == moved.to(torch.float64).to_dense().dtype == torch.float64


@pytest.mark.cuda
@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_gpu_gives_what_the_cpu_does(structure):
    model, inputs = network()
    found = im.fisher(model.cuda(), inputs, "categorical", structure=structure)
    expected, vector = compute(structure), torch.randn(53, dtype=torch.float64)
    assert same(found.solve(vector, damping=DAMPING), expected.solve(vector, damping=DAMPING))
    assert same(found.eigh(2)[0].cpu(), expected.eigh(2)[0])
    assert found.sample(2, damping=DAMPING).is_cuda


def test_mismatches_are_named(info, vector):
    named = info.layout.unflatten(vector)
    named["extra"], named["3.weight"] = named.pop("0.bias"), torch.zeros(2, 8)
    with pytest.raises(
        im.ShapeError, match=r"lacks '0.bias'.*'extra'.*'3.weight' of shape \(2, 8\).*\(4, 4\)"
    ):
        info @ named
    with pytest.raises(im.ShapeError, match=r"NoneType for '0\.bias'"):
        info.solve(info.layout.unflatten(vector) | {"0.bias": None}, damping=1)
    with pytest.raises(im.ShapeError, match=r"\(52,\).*53"):
        info.quadratic(vector[1:])


def test_bad_arguments_are_refused(info, vector):
    for call in [
        lambda: info @ vector.numpy(),
        lambda: info.solve(vector, damping=-1),
        lambda: info.solve(vector, damping=1, rtol=2),
        lambda: info.logdet(damping=float("nan")),
        lambda: info.eigh(54),
        lambda: info.sample(0, damping=1),
        lambda: -1 * info,
        lambda: info.to(torch.float16),
    ]:
        with pytest.raises(im.ArgumentError):
            call()
    with pytest.raises(im.NonFiniteError, match="right-hand side"):
        info.solve(vector / 0, damping=1)
    with pytest.raises(im.TooLargeError):
        info.sample(10**12, damping=1)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_singular_matrix_is_refused_and_a_regular_one_needs_no_damping(structure):
    model, inputs = torch.nn.Linear(3, 2).double(), torch.randn(9, 3, dtype=torch.float64)
    info, vector = im.fisher(model, inputs, "gaussian", structure=structure), torch.randn(8).double()
    assert same(info.solve(vector), torch.linalg.solve(info.to_dense(), vector))
    inputs[:, 0] = 0
    info = im.fisher(model, inputs, "gaussian", structure=structure)
    for call in (lambda: info.solve(vector), info.logdet, lambda: info.sample(1)):
        with pytest.raises(im.SolveError, match="damping"):
            call()


def test_negative_curvature_is_refused_with_the_damping_that_would_do():
    like = compute("dense")
    block = DenseBlock(tuple(like.layout.shapes), like.to_dense() - torch.eye(53))
    info = BlockDiagonal("dense", [block], like.layout, like.provenance)
    with pytest.raises(im.SolveError, match=r"(?s)negative curvature.*above 1\b"):
        info.solve(torch.ones(53), damping=0.5)
    assert same(
        info.solve(torch.ones(53).double(), damping=2), like.solve(torch.ones(53).double(), damping=1)
    )


def test_blocks_need_not_be_contiguous():
    model, inputs = torch.nn.RNN(2, 3, batch_first=True).double(), torch.randn(5, 4, 2).double()
    info = im.fisher(model, inputs, "gaussian", structure="kfac", forward=lambda m, x: m(x)[0][:, -1])
    assert info.blocks[0].names == ("weight_ih_l0", "bias_ih_l0")
    vector, matrix = torch.randn(21).double(), info.to_dense()
    assert same(info.solve(vector, damping=1), torch.linalg.solve(matrix + torch.eye(21), vector))
    values, vectors = info.eigh(5)
    assert same(matrix @ vectors, vectors * values)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_inference_mode_and_autocast_leave_no_mark(structure):
    model, inputs, vector = torch.nn.Linear(3, 3), torch.randn(5, 3), torch.randn(12, requires_grad=True)
    with torch.inference_mode():
        info = im.fisher(model, inputs, "categorical", structure=structure)
    with torch.autocast("cpu"):
        value = info.quadratic(vector)
    torch.testing.assert_close(torch.autograd.grad(value, vector)[0], 2 * info.to_dense() @ vector)


def test_a_block_without_entries_is_not_singular():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    model.empty = torch.nn.Parameter(torch.zeros(0))
    info = im.fisher(model, 2 * torch.ones(3, 1), "gaussian", structure="block")
    assert info.solve(torch.ones(1)).item() == pytest.approx(0.25)


@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_use_in_inference_mode_leaves_it_differentiable(structure, tmp_path):
    compute(structure).save(tmp_path / "info.safetensors")
    with torch.inference_mode():
        info = im.load(tmp_path / "info.safetensors")
        info.logdet(damping=1)
    vector = torch.ones(53, dtype=torch.float64, requires_grad=True)
    (info.solve(vector, damping=1) + info @ vector).sum().backward()
    matrix = info.to_dense()
    torch.testing.assert_close(vector.grad, (torch.linalg.inv(matrix + torch.eye(53)) + matrix).sum(0))


@pytest.mark.parametrize("structure", ["kfac", "ekfac", "implicit"])
def test_the_callers_autocast_changes_no_operation(structure):
    model, inputs = network()
    info = im.fisher(model.float(), inputs.float(), "categorical", structure=structure)

    def results():
        return info.diagonal(), info.to_dense(), info @ torch.ones(53), info.eigh(3)[0]

    with torch.autocast("cpu"):
        found = results()
    torch.testing.assert_close(found, results())


def test_an_error_far_below_its_value_can_be_printed():
    like, one = compute("diagonal"), torch.ones(2, dtype=torch.float64)
    info = BlockDiagonal.of_diagonal({"weight": one}, like.provenance, {"weight": 1e-160 * one})
    assert info.relative_error == pytest.approx(1e-160, abs=1e-150)
    assert "weight" in str(info)


def test_the_margins_of_a_single_row_have_the_errors_of_its_elements():
    model, inputs = torch.nn.Linear(4, 1), torch.randn(20, 4)
    margins, diagonal = (
        im.fisher(model, inputs, "bernoulli", structure=structure, error="population").stderr()["weight"]
        for structure in ("margins", "diagonal")
    )
    torch.testing.assert_close(margins, diagonal)

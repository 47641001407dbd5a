"""On a GPU, a half-precision model's Kronecker factors use tensor cores, and solves stay accurate."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import infometric as im
from infometric.accumulate import grams
from tests import oracle
from tests.simulated_cuda.tf32 import Rounding
from tests.zoo import Net

pytestmark = pytest.mark.cuda

DAMPINGS = (1e-1, 1e-2, 1e-3, 1e-4)  # as shares of the mean eigenvalue
TOLERANCES = {"kfac": 1e-3, "ekfac": 3e-3}
PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")


@pytest.fixture(autouse=True)
def _several_panels(monkeypatch):
    monkeypatch.setattr(grams, "_ACCELERATOR_PANEL_ROWS", 8)


def correlated(rows, features, decades):
    """Random rows whose Gram matrix has eigenvalues over twice that many decades, in no special basis."""
    basis, _ = torch.linalg.qr(torch.randn(features, features))
    return torch.randn(rows, features) * torch.logspace(0, -decades, features) @ basis


class Problem:
    """A linear map and then a fixed one. Their Gaussian Fisher is a Kronecker product of exact numbers."""

    def __init__(self, dtype, input_scale=1.0, std=1.0, bias=False):
        self.model = Net(lambda m, x: m.layer(x) @ m.mix.mT, layer=nn.Linear(12, 6, bias=bias))
        self.model.register_buffer("mix", correlated(8, 6, decades=1))
        self.model.to("cuda", dtype)
        self.inputs = (input_scale * correlated(300, 12, decades=2)).to(dtype).view(100, 3, 12)
        self.std = std

        rows = nn.functional.pad(self.inputs.double(), (0, int(bias)), value=1).flatten(0, 1)
        gradients = self.model.mix.cpu().double() / std
        self.factors = (gradients.T @ gradients, rows.T @ rows / len(self.inputs))
        places = torch.arange(6 * rows.shape[1]).view(6, -1)
        self.order = torch.cat([places[:, :12].flatten(), places[:, 12:].flatten()])

    def compute(self, structure):
        batches = self.inputs.split([2, 50, 3, 45])  # the short ones wait for more rows
        family = im.families.Gaussian(self.std)
        with Rounding():
            return im.fisher(self.model, batches, family, structure=structure, estimator=im.Exact())

    def matrix(self, factors):
        return torch.kron(*factors)[self.order][:, self.order]

    def errors(self, solve):
        """For each damping, the relative error of ``solve(vectors, damping)``."""
        matrix = self.matrix(self.factors)
        vectors = torch.randn(len(matrix), 5, generator=torch.Generator().manual_seed(0))
        errors = []
        for share in DAMPINGS:
            damping = share * float(matrix.diagonal().mean())
            errors.append(
                oracle.distance(solve(vectors, damping).cpu(), dense_solve(matrix, vectors, damping))
            )
        return torch.tensor(errors)


def dense_solve(matrix, vectors, damping):
    return torch.linalg.solve(matrix + damping * torch.eye(len(matrix)).double(), vectors.double())


CASES = {
    "bfloat16": (torch.bfloat16, {}),
    "bfloat16 with a bias": (torch.bfloat16, {"bias": True}),
    "float16": (torch.float16, {"std": 0.7, "bias": True}),
    "squares above float16": (torch.float16, {"input_scale": 3e3, "std": 1e-6}),
    "squares below float16": (torch.float16, {"input_scale": 1e-4, "std": 1e9}),
    "float32": (torch.float32, {}),
}


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
@pytest.mark.parametrize("case", CASES)
def test_solves_agree_with_float64(case, structure):
    dtype, options = CASES[case]
    problem = Problem(dtype, **options)
    info = problem.compute(structure)
    errors = problem.errors(lambda vectors, damping: info.solve(vectors, damping=damping))
    assert errors.max() < TOLERANCES[structure]
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_factors_that_were_rounded_to_half_precision_would_fail_that(dtype):
    problem = Problem(dtype)
    rounded = problem.matrix([factor.to(dtype).double() for factor in problem.factors])
    errors = problem.errors(lambda vectors, damping: dense_solve(rounded, vectors, damping))
    assert errors.min() > max(TOLERANCES.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("positions", [20, 40], ids=["factors are rotated", "products are rotated"])
def test_ekfac_finds_eigenvalues_far_below_the_largest(dtype, positions):
    """Every token has the same large mean, so a rounded basis would leak it into each small eigenvalue."""
    model = Net(lambda m, x: m.layer(x).sum(1), layer=nn.Linear(12, 6, bias=False)).to("cuda", dtype)
    inputs = (torch.randn(12) + 1e-3 * torch.randn(30, positions, 12)).to(dtype)
    with Rounding():
        info = im.fisher(model, [inputs], "gaussian", structure="ekfac", estimator=im.Exact())

    (block,) = info.blocks
    expected = (inputs.double().sum(1) @ block.inputs[0].cpu().double()).square().mean(0)
    assert expected.min() < 1e-7 * expected.max()
    torch.testing.assert_close(block.values[0].cpu().double(), expected.expand(6, -1), rtol=0.1, atol=0)


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_routed_experts_agree_with_the_cpu(structure):
    """The numbers are small integers, so that the model's own arithmetic is exact."""

    def forward(model, x):
        rows = x.flatten(0, 1)
        outputs = rows.new_zeros(len(rows), 3)
        for expert in range(2):
            (chosen,) = ((rows[:, 0] > 0) == expert).nonzero(as_tuple=True)
            outputs = outputs.index_add(0, chosen, rows[chosen] @ model.experts[expert])
        return outputs.view(len(x), -1, 3).sum(1)

    model, inputs = Net(forward, experts=(2, 4, 3)), torch.randint(-4, 5, (12, 5, 4))
    found, expected = (
        im.fisher(
            model.to(*place),
            inputs.to(*place).split(6),
            "gaussian",
            structure=structure,
            estimator=im.Exact(),
        )
        for place in (("cuda", torch.bfloat16), ("cpu", torch.float64))
    )
    assert not found.unfactored
    assert oracle.distance(found.to_dense().cpu(), expected.to_dense()) < TOLERANCES[structure]


class Products(TorchDispatchMode):
    """Records the precision of each matrix product. It can refuse what torch 2.9 refuses."""

    def __init__(self, as_in_2_9=False):
        super().__init__()
        self.as_in_2_9 = as_in_2_9
        self.precisions = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name in PRODUCTS:
            dtype = args[1].dtype
            if self.as_in_2_9 and args[0].dtype != dtype:
                raise RuntimeError("self and mat2 must have the same dtype")
            is_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
            self.precisions.add("tf32" if is_tf32 else dtype)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
@pytest.mark.parametrize(
    ("dtype", "as_in_2_9", "expected"),
    [
        (torch.bfloat16, False, {torch.bfloat16}),
        (torch.bfloat16, True, {torch.bfloat16, "tf32"}),
        (torch.float16, False, {torch.float16, "tf32"}),
        (torch.float32, False, {torch.float32}),
    ],
    ids=["bfloat16", "bfloat16 as in torch 2.9", "float16", "float32"],
)
def test_only_a_float32_model_multiplies_in_float32(dtype, as_in_2_9, expected, structure, request):
    request.addfinalizer(grams._sums_in_wider_dtype.cache_clear)
    problem, products = Problem(dtype), Products(as_in_2_9)

    class Loader:
        def __iter__(self):
            yield problem.inputs[:50]  # on which the model is checked
            grams._sums_in_wider_dtype.cache_clear()
            with products:
                yield problem.inputs[50:]

    info = im.fisher(problem.model, Loader(), "gaussian", structure=structure, estimator=im.Exact())
    assert products.precisions == expected
    assert oracle.distance(info.to_dense().cpu(), problem.matrix(problem.factors)) < TOLERANCES[structure]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("bias", [0, 1])
def test_a_gram_sum_of_bfloat16_is_exact_for_small_integers(groups, bias):
    """Their products' sums fit float32, and no narrower type. Some rows are waiting when the sum is saved."""
    rows = torch.randint(-128, 128, (groups, 90, 20))
    total = grams.GramSum((groups, 20 + bias, 20 + bias), torch.float32, torch.device("cuda"))
    for part in rows.to("cuda", torch.bfloat16).split([50, 5, 30, 5], 1):
        total.add(part)
        total = grams.GramSum.from_state(total.state_dict(), total.buffer.device)
    rows = nn.functional.pad(rows, (0, bias), value=1)
    assert torch.equal(total.total().cpu(), (rows.mT @ rows).float())

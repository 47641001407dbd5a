"""Whole runs through the kernels give the results of PyTorch's, and say what ran."""

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import infometric as im
from infometric.core import sums
from infometric.core.dispatch import Dispatcher
from infometric.engine.kernels import fused
from infometric.metric.base import uncertainty_of
from tests import oracle
from tests.zoo import Net

WIDTH = 32


def dense():
    model = nn.Sequential(nn.Linear(WIDTH, 40), nn.Tanh(), nn.Linear(40, 3))
    return model, torch.randn(3, 33, WIDTH)


def tied_head():
    """Two look-ups with repeated rows, and a head over enough classes for the probe's kernel."""

    def forward(m, ids):
        return linear((m.table(ids) + m.table(ids.flip(1) // 2)).tanh() / 4, m.table.weight)

    return Net(forward, table=nn.Embedding(1030, 4, padding_idx=147)), 147 * torch.randint(8, (2, 6))


def tied_autoencoder():
    def forward(m, x):
        return (m.encode(x).tanh() @ m.encode.weight)[..., :3]

    return Net(forward, encode=nn.Linear(WIDTH, 40)), torch.randn(2, 5, WIDTH)


def heads():
    def forward(m, x):
        by_head = x.permute(2, 0, 1, 3).flatten(1, 2)
        return torch.bmm(by_head, m.weight).tanh().sum(0).view(*x.shape[:2], -1)[..., :3]

    return Net(forward, weight=(2, WIDTH, WIDTH)), torch.randn(2, 3, 2, WIDTH) / 6


def experts():
    """Three experts in one tensor, of which the last gets no token."""

    def forward(m, x):
        rows = x.flatten(0, 1)
        output = torch.zeros_like(rows)
        for expert in range(2):
            (chosen,) = torch.where((rows[:, 0] > 0) == expert)
            output = output.index_add(0, chosen, linear(rows[chosen], m.experts[expert]).tanh())
        return output.view_as(x)[..., :3]

    return Net(forward, experts=(3, WIDTH, WIDTH)), torch.randn(3, 4, WIDTH) / 6


@pytest.fixture
def compare(triton_device, monkeypatch):
    """Run with and without the kernels, compare the results, and return the variants that ran."""
    variants = set()
    run = Dispatcher.run

    def recording(self, name, variant, *arguments, **keywords):
        variants.add(f"{name}: {variant}")
        return run(self, name, variant, *arguments, **keywords)

    monkeypatch.setattr(Dispatcher, "run", recording)

    def compare(build, dtype=torch.float32, tolerance=1e-5, gives_way=False, batches=1, on=None, **options):
        model, inputs = build()
        model.to(on or triton_device, dtype)
        data = [inputs.to(dtype) if inputs.is_floating_point() else inputs] * batches
        found = im.fisher(model, data, "categorical", **options)
        with monkeypatch.context() as patch:
            patch.setenv("INFOMETRIC_TRITON", "0")
            expected = im.fisher(model, data, "categorical", **options)

        assert expected.provenance.kernels == {}
        assert found.provenance.kernels.keys() == {variant.partition(":")[0] for variant in variants}
        assert ("reference" in found.provenance.kernels.values()) == gives_way, found.notes
        assert len(found.notes) == len(expected.notes) + gives_way
        for actual, wanted in zip(numbers(found), numbers(expected), strict=True):
            assert (actual - wanted).norm() <= tolerance * wanted.norm()
        return variants

    return compare


def numbers(info):
    yield from info.diagonal().values()
    if info.provenance.error:
        yield from info.stderr().values()
        yield torch.tensor(list(uncertainty_of(info).trace_stderr.values()))


@pytest.mark.parametrize(
    ("build", "options", "variants"),
    [
        (dense, {}, {"powers: float32, dataset error bars"}),
        (dense, {"error": "population"}, {"powers: float32, population error bars"}),
        (dense, {"structure": "margins"}, {"margins: float32"}),
        (heads, {"error": None}, {"powers: float32, no error bars"}),
        (tied_autoencoder, {}, {"powers: float32, dataset error bars"}),
        (tied_autoencoder, {"structure": "margins"}, {"margins: float32"}),
        (experts, {"structure": "margins"}, {"margins: float32, routed"}),
        (
            experts,
            {"replicates": 2},
            {"powers: float32, routed, dataset error bars", "powers: float32, routed, no error bars"},
        ),
        (
            tied_head,
            {"structure": "margins", "estimator": im.Probe(1)},
            {"margins: float32, tied", "probe: 1,030 classes, 10 sorted"},
        ),
    ],
)
def test_each_form_takes_its_kernel(compare, build, options, variants):
    assert compare(build, **options) == variants


@pytest.mark.parametrize(
    ("dtype", "variant", "tolerance"),
    [(torch.bfloat16, "bfloat16", 2e-2), (torch.float16, "float16, scaled", 3e-3)],
)
def test_half_precision_is_multiplied_in_half_precision(compare, dtype, variant, tolerance):
    assert compare(dense, dtype, tolerance) == {f"powers: {variant}, dataset error bars"}


@pytest.mark.parametrize("build", [tied_head, experts])
def test_a_large_weight_is_summed_span_by_span(compare, monkeypatch, build):
    monkeypatch.setattr(fused, "tile_size", lambda device: 2048)
    assert compare(build, estimator=im.Probe(1))


@pytest.mark.cuda
def test_sums_on_the_host_get_a_tied_weights_terms_from_the_device(compare, monkeypatch):
    monkeypatch.setattr(sums, "_UNDITHERED_TERMS", 2)
    variants = compare(tied_head, on="cuda:0", batches=2, estimator=im.Probe(1), sums_device="cpu")
    assert "powers: float32, tied, dataset error bars" in variants


def test_an_exact_direction_adds_no_noise(compare):
    def classifier():
        model = Net(lambda m, x: m.layer(x).tanh().mean(1), layer=nn.Linear(WIDTH, WIDTH))
        return model, torch.randn(2, 3, WIDTH)

    assert compare(classifier, estimator=im.Probe(3))


def test_zeros_without_memory_are_not_read_at_their_null_address(compare):
    def behind_a_sign():
        layers = {"first": nn.Linear(WIDTH, WIDTH), "last": nn.Linear(WIDTH, WIDTH)}
        return Net(lambda m, x: m.last(x + m.first(x).sgn())[..., :3], **layers), torch.randn(2, 33, WIDTH)

    assert compare(behind_a_sign, structure="margins", estimator=im.Probe(1))


def test_float64_and_single_positions_are_left_to_pytorch(compare):
    assert not compare(dense, torch.float64)
    assert not compare(lambda: (nn.Linear(WIDTH, WIDTH), torch.randn(3, WIDTH)))


@pytest.mark.parametrize("kernel", ["add_powers", "margins"])
def test_a_wrong_kernel_gives_way_and_leaves_the_result_right(compare, monkeypatch, kernel):
    from infometric.engine.kernels import products

    right = getattr(products, kernel)

    def without_the_last_position(operands, *arguments):
        return right(type(operands)(operands.rows[..., :-1, :], operands.columns[..., :-1, :]), *arguments)

    monkeypatch.setattr(products, kernel, without_the_last_position)
    monkeypatch.setattr(sums, "_UNDITHERED_TERMS", 2)
    compare(dense, gives_way=True, batches=3, structure="margins" if kernel == "margins" else "diagonal")


def test_the_exact_diagonal_is_the_oracles_and_has_the_same_bits_each_time(triton_device):
    model = Net(lambda m, x: m.layer(x).tanh()[..., :2], layer=nn.Linear(WIDTH, WIDTH))
    inputs = torch.randn(2, 2, WIDTH)
    truth = oracle.fisher(model, inputs).diagonal()

    model.to(triton_device)
    first, second = (im.fisher(model, inputs, "categorical", estimator=im.Exact()) for _ in range(2))
    assert first.provenance.kernels["powers"] in ("triton", "interpreter")
    assert oracle.distance(oracle.flat(first.diagonal()).cpu(), truth) < 1e-5
    assert torch.equal(oracle.flat(first.diagonal()), oracle.flat(second.diagonal()))

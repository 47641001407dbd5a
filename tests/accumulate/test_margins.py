"""Margins are the sums of the true diagonal, and behave as the diagonal of rank one that has them."""

import pytest
import torch
from torch import nn

import infometric as im
from infometric.accumulate.margins import MarginsAccumulator
from infometric.core.layout import Layout
from infometric.engine.gradients.products import LinearGradient
from infometric.metric import block_diagonal
from tests import oracle
from tests.cases import compute, network
from tests.zoo import ZOO, contributions

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def sums(name, diagonals):
    """The rows and columns of ``(examples, *shape)``, side by side."""
    stacked = diagonals.ndim == 4 and "expert" in name.rpartition(".")[0]
    shape = diagonals.shape[1:] if stacked else (1, *(diagonals.shape[1:2] or [1]), -1)
    table = diagonals.reshape(len(diagonals), *shape)
    return torch.cat([table.sum(3).flatten(1), table.sum(2).flatten(1)], 1)


def true_margins(model, matrices):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    parts = matrices.diagonal(dim1=1, dim2=2).split([p.numel() for p in named.values()], 1)
    return torch.cat(
        [
            sums(name, part.view(len(part), *named[name].shape))
            for name, part in zip(named, parts, strict=True)
        ],
        1,
    )


def flat(margins):
    return torch.cat([side.flatten() for pair in margins.values() for side in pair]).cpu()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ZOO)
def test_margins_are_the_sums_of_the_oracles_diagonal(name, device):
    model, inputs = ZOO[name].make()
    each = true_margins(model, contributions(name))
    options = {"structure": "margins", "estimator": im.Exact(), "error": "population"}
    info = im.fisher(model.to(device), inputs.split(4), "categorical", **options)
    assert oracle.distance(flat(info.margins()), each.mean(0)) < 1e-9
    assert oracle.distance(flat(info.margin_stderr()), each.std(0) / len(each) ** 0.5) < 1e-7


class Wide(nn.Module):
    """Few places and many features, as in a large language model, with its head tied."""

    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(5, 16), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, tokens):
        return self.down(self.up(self.table(tokens)).tanh().cumsum(1)) @ self.table.weight.T / 4


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 0.03), (torch.float16, 0.004)],
)
@pytest.mark.parametrize("structure", ["margins", "diagonal"])
def test_wide_layers_over_few_places(structure, dtype, tolerance):
    torch.manual_seed(0)
    model, tokens = Wide().to(dtype), torch.randint(5, (6, 3))
    info = im.fisher(model, tokens, "categorical", structure=structure, estimator=im.Exact())
    expected = true_margins(model, oracle.contributions(model, tokens)).mean(0)
    assert oracle.distance(flat(info.margins()).double(), expected) < tolerance


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_mean_of_the_inputs_cancels_in_bfloat16(transposed):
    torch.manual_seed(0)
    backward, forward = torch.randn(1, 2, 1, 12, 64), 40 + torch.randn(1, 2, 1, 12, 80)
    backward, forward = (backward - backward.mean(3, keepdim=True)).bfloat16(), forward.bfloat16()
    squares = (backward.double().mT @ forward.double()).square()
    squares = squares.mT if transposed else squares
    found = LinearGradient(backward, forward, transposed).margins(squares.shape[2:], lambda side: 64.0)
    for margin, true in zip(found, (squares.sum(4), squares.sum(3)), strict=True):
        torch.testing.assert_close(margin.double(), true, rtol=0.02, atol=0)


@pytest.mark.parametrize("scale", [1e-15, 1e15])
@pytest.mark.parametrize("positions", [1, 2, 9])
def test_the_two_sides_may_be_of_any_size(scale, positions):
    torch.manual_seed(0)
    model, inputs = (
        nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 3)),
        torch.randn(4, positions, 16),
    )
    options = {"structure": "margins", "estimator": im.Exact(), "params": "0.*"}
    expected = flat(im.fisher(model, inputs, "categorical", **options).margins())
    forward = lambda model, x: model[1](model[0](x * scale**2) / scale**2)  # noqa: E731
    found = im.fisher(model, inputs, "categorical", forward=forward, **options)
    torch.testing.assert_close(flat(found.margins()), expected, rtol=1e-4, atol=0)


def test_stacked_experts_each_have_their_own():
    torch.manual_seed(0)
    model = nn.ModuleDict({"experts": nn.ParameterDict({"up": torch.randn(2, 3, 4)})}).double()
    forward, inputs = lambda m, x: (m.experts.up @ x.T).tanh().sum(0).T, torch.randn(5, 4).double()
    whole = im.fisher(model, inputs, "categorical", forward=forward).diagonal()["experts.up"]
    info = im.fisher(model, inputs, "categorical", forward=forward, structure="margins")
    torch.testing.assert_close(info.margins()["experts.up"], (whole.sum(2), whole.sum(1)))
    expected = whole.sum(2, True) * whole.sum(1, True) / whole.sum((1, 2), True)
    torch.testing.assert_close(info.diagonal()["experts.up"], expected)


@pytest.mark.parametrize("divided", [False, True])
def test_the_algebra_is_that_of_the_rank_one_diagonal(monkeypatch, divided):
    if divided:
        monkeypatch.setattr(block_diagonal, "_MAX_FLAT_SIZE", 0)
    info, whole = compute("margins"), compute("diagonal")
    for name, part in whole.diagonal().items():
        table = part.reshape(len(part), -1)
        expected = torch.outer(table.sum(1), table.sum(0)) / table.sum()
        torch.testing.assert_close(info.diagonal()[name], expected.view_as(part))
    values = oracle.flat(info.diagonal())
    vector = {name: torch.randn_like(part) for name, part in reversed(whole.diagonal().items())}
    along = info.layout.flatten(vector)
    assert list(info @ vector) == list(vector)
    torch.testing.assert_close(info.layout.flatten(info @ vector), values * along)
    torch.testing.assert_close(info.layout.flatten(info.solve(vector, damping=0.1)), along / (values + 0.1))
    torch.testing.assert_close(info.quadratic(vector), values @ along.square())
    torch.testing.assert_close(info.eigh(2)[0], values.topk(2).values)
    assert info.logdet(damping=0.1) == pytest.approx(float((values + 0.1).log().sum()))
    assert info.trace() == pytest.approx(whole.trace())
    torch.testing.assert_close(flat((2 * info + info).margins()), 3 * flat(whole.margins()))


def test_a_large_models_margins_are_never_written_out(tmp_path, monkeypatch):
    info = im.fisher(nn.Linear(3000, 2000), torch.randn(2, 3000), "categorical", structure="margins")
    monkeypatch.setattr(
        type(info.blocks[0]), "eigenvalues", property(lambda self: pytest.fail("written out"))
    )
    info.save(tmp_path / "margins.safetensors")
    assert (tmp_path / "margins.safetensors").stat().st_size < 100_000
    again = im.combine([im.load(tmp_path / "margins.safetensors"), info])
    assert "2,000 x 3,000" in str(again)
    assert "weight" in again.diagonal()
    assert again.typical_error > 0
    torch.testing.assert_close(flat(again.margins()), flat(info.margins()))


def test_pooled_parts_are_the_whole():
    model, inputs = network()
    options = {"structure": "margins", "estimator": im.Exact(), "error": "population"}
    whole = im.fisher(model, inputs, "categorical", **options)
    pooled = im.combine(im.fisher(model, part, "categorical", **options) for part in inputs.split(7))
    torch.testing.assert_close(flat(pooled.margins()), flat(whole.margins()))
    torch.testing.assert_close(flat(pooled.margin_stderr()), flat(whole.margin_stderr()))
    torch.testing.assert_close(pooled.traces(), whole.traces())


@pytest.mark.parametrize(("passes", "widest"), [(1, 2.0), (3, 1.2)])
def test_the_bars_of_rows_and_columns_match_their_spread_over_seeds(passes, widest):
    torch.manual_seed(0)
    model, tokens = Wide(), torch.randint(5, (16, 6))
    options = {"structure": "margins", "estimator": im.Probe(passes)}
    runs = [im.fisher(model, tokens, "categorical", seed=seed, **options) for seed in range(60)]
    real = torch.stack([flat(run.margins()) for run in runs]).std(0)
    claimed = torch.stack([flat(run.margin_stderr()) for run in runs]).square().mean(0).sqrt()
    assert 0.85 < (claimed / real).median() < widest
    assert (claimed / real).quantile(0.05) > 0.7


@pytest.mark.parametrize("structure", ["margins", "diagonal"])
def test_a_gradient_that_is_not_finite_is_refused_by_name(structure):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3))
    forward = lambda model, x: model[1]((0 * model[0](x)).sqrt())  # noqa: E731
    with pytest.raises(im.NonFiniteError, match=r"gradient of 0\.(weight|bias) is NaN or infinite"):
        im.fisher(model, torch.randn(5, 3), "categorical", structure=structure, forward=forward)


def test_margins_beyond_the_range_of_float32_are_refused():
    model = nn.Linear(3, 4)
    with pytest.raises(im.NonFiniteError, match="beyond the range"):
        im.fisher(model, 1e25 * torch.randn(5, 2, 3), "gaussian", structure="margins")


def test_a_populations_sums_by_parameter_are_converted():
    """Version 0.2 kept each parameter's sums apart, scaled by a power of two."""
    each = torch.rand(9, 5)  # the margins of nine examples, for a weight of 2 x 3
    state = {
        "weight": torch.tensor(9.0),
        "squares/w/0": each.sum(0) * 2.0**70,
        "squares/w/counts": torch.tensor([-70, 3]),
        "fourths/w/0": each.square().sum(0) * 2.0**100,
        "fourths/w/counts": torch.tensor([-100, 3]),
    }
    accumulator = MarginsAccumulator(Layout.of({"w": torch.zeros(2, 3)}), "population")
    accumulator.load_state_dict(state)
    info = accumulator.finalize(compute("margins", error="population").provenance)
    torch.testing.assert_close(flat(info.margins()), each.mean(0))
    torch.testing.assert_close(flat(info.margin_stderr()), each.std(0) / 3)

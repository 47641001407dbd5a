import pytest
import torch
from torch import nn
from torch.nn import functional as F

import infometric as im
from infometric.accumulate import grams, kfac
from infometric.engine import linear_maps
from infometric.run import pullback
from tests import oracle
from tests.zoo import ZOO, Net


def matrix(model, data, structure="kfac", family="categorical", **options):
    return im.fisher(model, data, family, structure=structure, estimator=im.Exact(), **options).to_dense()


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_it_is_exact_for_a_linear_gaussian_model(structure):
    model, inputs = nn.Linear(5, 3).double(), torch.randn(20, 5).double() + 1
    found = matrix(model, inputs.split(7), structure, "gaussian")
    assert oracle.distance(found, oracle.fisher(model, inputs, oracle.gaussian)) < 1e-12
    assert oracle.distance(found, matrix(model, inputs, "block", "gaussian")) < 1e-12


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_it_is_the_block_for_one_example_through_an_mlp_but_not_for_two(structure):
    model, inputs = ZOO["mlp"].make()
    assert oracle.distance(matrix(model, inputs[:1], structure), matrix(model, inputs[:1], "block")) < 1e-12
    assert oracle.distance(matrix(model, inputs[:2], structure), matrix(model, inputs[:2], "block")) > 1e-2


@pytest.mark.parametrize("panel", [256, 4])
def test_a_convolution_follows_the_expand_convention(panel, monkeypatch):
    monkeypatch.setattr(grams, "_PANEL_ROWS", panel)
    monkeypatch.setattr(linear_maps, "tile_size", lambda device: panel)
    model = nn.Sequential(nn.Conv2d(2, 3, 2, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()).double()
    inputs = torch.randn(5, 2, 3, 3).double()
    patches = F.pad(F.unfold(inputs, 2, padding=1).mT.flatten(0, 1), (0, 1), value=1)
    hidden = model[0](inputs)
    pulled = oracle.jacobian(model[1:](hidden), [hidden]).view(-1, 3, 16).mT.flatten(0, 1)
    expected = torch.kron(pulled.T @ pulled / 5, patches.T @ patches / len(patches))
    places = torch.arange(27).view(3, 9)
    order = torch.cat([places[:, :-1].flatten(), places[:, -1]])
    assert (
        oracle.distance(matrix(model, inputs.split(3), family="gaussian"), expected[order][:, order]) < 1e-12
    )


def test_a_sequence_follows_the_expand_convention_over_the_tokens_that_count():
    model, inputs = nn.Linear(3, 2, bias=False).double(), torch.randn(4, 5, 3).double()
    mask = torch.arange(5) < torch.tensor([[5], [2], [0], [1]])
    found = matrix(model, [(inputs, mask)], family="gaussian", forward=lambda m, b: (m(b[0]), b[1]))
    tokens = inputs[mask]
    assert oracle.distance(found, torch.kron(torch.eye(2), tokens.T @ tokens / 4)) < 1e-12


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_padding_and_the_grouping_of_directions_change_nothing(pooled, grouped, monkeypatch):
    def forward(model, batch):
        inputs, mask = batch
        outputs = model.head(model.conv(F.pad(model.stem(inputs).tanh().mT, (1, 0))).mT.tanh())
        return (outputs * mask[..., None]).sum(1) if pooled else (outputs, mask)

    model = Net(None, stem=nn.Linear(3, 2), conv=nn.Conv1d(2, 2, 2), head=nn.Linear(2, 3)).double()
    inputs, lengths = torch.randn(4, 5, 3).double(), [5, 2, 3, 1]
    mask = torch.arange(5) < torch.tensor(lengths)[:, None]
    alone = [(inputs[n, None, :length], mask[n, None, :length]) for n, length in enumerate(lengths)]
    expected = matrix(model, alone, forward=forward)
    if grouped:  # one direction to a term
        monkeypatch.setattr(pullback, "tile_size", lambda device: 0)
    assert oracle.distance(matrix(model, [(inputs, mask)], forward=forward), expected) < 1e-12


@pytest.mark.parametrize(
    ("name", "unfactored"),
    [
        ("mlp", ()),
        ("functional", ()),
        ("called_twice", ()),
        ("convolution_twice", ()),
        ("conv_grouped", ()),
        ("lstm", ()),
        ("tied", ("embed.weight", "head.bias")),
        ("batch_norm", ("1.weight", "1.bias")),
        ("partly_covered", ("stem.bias",)),
        ("conv_transposed", ("0.bias", "1.bias")),
    ],
)
def test_what_has_no_factor_is_listed(name, unfactored):
    model, inputs = ZOO[name].make()
    info = im.fisher(model, inputs, "categorical", structure="kfac")
    assert info.unfactored == unfactored
    assert all(key in " ".join(info.notes) for key in unfactored)


def test_a_bias_is_known_by_its_use_and_not_by_its_name():
    model = Net(lambda m, x: (x + m.bias) @ m.weight, weight=(3, 3), bias=(3,))
    assert im.fisher(model, torch.randn(5, 3), "gaussian", structure="kfac").unfactored == ("bias",)


def test_a_factor_that_is_too_large_gives_way_to_the_diagonal(monkeypatch):
    monkeypatch.setattr(kfac, "LARGEST_FACTOR", 5)
    model, inputs = ZOO["mlp"].make()
    info = im.fisher(model, inputs, "categorical", structure="kfac")
    assert info.unfactored == ("2.weight", "2.bias")
    expected = im.fisher(model, inputs, "categorical").diagonal()["2.weight"]
    torch.testing.assert_close(info.diagonal()["2.weight"], expected)


def test_a_layer_that_only_some_batches_can_factor_gets_its_exact_diagonal():
    model, inputs = ZOO["sorted_convolution"].make()
    batches = inputs.split([1, 8])  # one example alone is not moved by sorting
    info = im.fisher(model, batches, "categorical", structure="kfac")
    assert "mid.weight" in info.unfactored
    assert oracle.distance(info.to_dense(), matrix(model, inputs)) < 1e-12
    once = im.fisher(model, iter(batches), "categorical", structure="kfac")
    assert "in part that of a Kronecker product" in once.notes[-1]
    assert oracle.distance(once.to_dense(), info.to_dense()) < 1e-12  # which is exact for one example


@pytest.mark.parametrize("estimator", [im.Probe(1), im.Score()])
def test_ekfac_is_closer_than_kfac_to_the_block_from_the_same_draws(estimator):
    model, inputs = ZOO["sequences"].make()
    block, factored, corrected = (
        im.fisher(
            model, inputs.split(4), "categorical", structure=s, estimator=estimator, error=None
        ).to_dense()
        for s in ("block", "kfac", "ekfac")
    )
    assert oracle.distance(corrected, block) < oracle.distance(factored, block)
    assert float(corrected.trace()) == pytest.approx(float(block.trace()), rel=1e-10)


@pytest.mark.parametrize("structure", ["ekfac", "implicit"])
def test_one_shot_data_is_refused_unread(structure):
    batches = iter([torch.randn(3, 2)])
    with pytest.raises(im.DataError, match="more than once"):
        im.fisher(nn.Linear(2, 2), batches, "categorical", structure=structure)
    assert len(list(batches)) == 1


def test_blocks_that_cannot_fit_are_refused():
    with pytest.raises(im.TooLargeError, match="kfac"):
        im.fisher(nn.Linear(2000, 2000), torch.randn(1, 2000), "gaussian", structure="block")


@pytest.mark.parametrize("function", [nn.functional.linear, nn.functional.conv1d])
def test_a_gain_is_no_bias_though_the_first_examples_have_no_gradient(function):
    space = () if function is nn.functional.linear else (1,)
    model = nn.ParameterDict({"weight": torch.ones(3, 2, *space), "gain": 2 * torch.ones(3, *space)})
    inputs = torch.rand(8, 2, *space)
    inputs[:2] = 0

    def forward(model, batch):
        return (function(batch, model["weight"]) * model["gain"]).relu()

    info = im.fisher(model, [inputs], "gaussian", structure="kfac", estimator=im.Exact(), forward=forward)
    assert info.unfactored == ("gain",)
    torch.testing.assert_close(info.diagonal()["gain"].flatten(), inputs.sum(1).square().mean().expand(3))


@pytest.mark.parametrize("depth", [1, 7, 1024])
def test_rows_that_wait_for_others_are_neither_lost_nor_changed(depth, monkeypatch):
    """The loader fills one tensor again and again, and the sum is saved, decayed and merged midway."""
    monkeypatch.setattr(grams, "_BUFFERED_ROWS", depth)
    tables, reused = torch.randn(9, 2, 3, 20).double(), torch.empty(2, 3, 20).double()
    first, second = (grams.GramSum((2, 21, 21), torch.float64, reused.device) for _ in range(2))
    for number, table in enumerate(tables):
        (first if number % 3 else second).add(reused.copy_(table))
        if number == 4:
            first = grams.GramSum.from_state(first.state_dict(), reused.device)
    first.decay(0.25)
    first.merge(second)
    rows = F.pad(tables, (0, 1), value=1) * torch.tensor([1, 0.5, 0.5] * 3).view(-1, 1, 1, 1)
    assert oracle.distance(first.total(), torch.einsum("ngri,ngrj->gij", rows, rows)) < 1e-14


@pytest.mark.parametrize("residue", [0.0, 1e-16])
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("left", [False, True])
def test_a_first_token_counts_whether_its_gradient_is_zero_or_rounding(residue, pooled, left):
    """As that of its query is under causal attention, by one kernel or another."""
    model, inputs = nn.Linear(3, 1, bias=False).double(), torch.randn(3, 5, 3).double()
    mask = torch.arange(5) < torch.tensor([[5], [2], [3]])
    mask = mask.flip(1) if left else mask
    gains = mask.double().masked_fill(mask & (mask.cumsum(1) == 1), residue)[..., None]

    def forward(model, batch):
        outputs = model(batch["inputs"]) * batch["gains"]
        return outputs.sum(1) if pooled else (outputs, batch["attention_mask"])

    batch, tokens = {"inputs": inputs, "gains": gains, "attention_mask": mask}, inputs[mask]
    expected = gains.square().sum() / 3 * tokens.T @ tokens / len(tokens)
    assert oracle.distance(matrix(model, [batch], family="gaussian", forward=forward), expected) < 1e-12

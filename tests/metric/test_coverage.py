"""Metrics that are cut down, and sums of metrics over different parameters."""

import pytest
import torch
from torch import nn

import infometric as im
from tests import oracle
from tests.cases import STRUCTURES, compute


def index(info, names):
    places = info.layout.unflatten(torch.arange(info.layout.size))
    return torch.cat([places[name].flatten() for name in names])


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("params", [["5.*", "0.*"], "*.weight", "*.bias"])
def test_a_selection_is_a_part_of_the_matrix(structure, params, tmp_path):
    info = 2 * compute(structure, error="population")
    if structure == "ekfac" and isinstance(params, str):
        with pytest.raises(im.ArgumentError, match=r"cannot separate 0\.weight from 0\.bias"):
            info.select(params)
        return
    info.trace(), info.logdet(damping=1)  # which fill its caches
    part = info.select(params)
    names = list(compute("diagonal", params=params).layout.shapes)
    assert list(part.layout.shapes) == list(part.paths) == names
    selected = index(info, names)
    expected = info.to_dense()[selected][:, selected]
    assert oracle.distance(part.to_dense(), expected) < 1e-12
    assert part.trace() == pytest.approx(float(expected.trace()))
    vector = torch.randn(len(selected)).double()
    solved = torch.linalg.solve(expected + torch.eye(len(selected)), vector)
    assert oracle.distance(part.solve(vector, damping=1), solved) < 1e-8
    assert part.sample(2, damping=1).shape == (2, len(selected))
    if info.stderr():
        torch.testing.assert_close(part.stderr(), {name: info.stderr()[name] for name in names})
    if structure != "implicit":
        part.save(tmp_path / "part")
        assert torch.equal(im.load(tmp_path / "part").to_dense(), part.to_dense())


def test_a_selection_must_match_and_inherits_no_tolerance():
    info = compute("diagonal", estimator=im.Adaptive(0.3))
    assert (info.select("*").converged, info.select("0.*", "5.bias").converged) == (True, None)
    for params, message in [("5.wieght", "nearest names: '5.weight'"), ([], "No parameter"), (3, "holds")]:
        with pytest.raises(im.ArgumentError, match=message):
            info.select(params)


def embedded(part, whole):
    """A part's matrix among the entries of a larger layout."""
    places = whole.layout.unflatten(torch.arange(whole.layout.size))
    selected = torch.cat([places[name][: shape[0]].flatten() for name, shape in part.layout.shapes.items()])
    matrix = torch.zeros(whole.layout.size, whole.layout.size).double()
    matrix[selected[:, None], selected] = part.to_dense()
    return matrix


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("diagonal", "diagonal"),
        ("block", "block"),
        ("dense", "dense"),
        ("kfac", "dense"),
        ("dense", "implicit"),
    ],
)
@pytest.mark.parametrize("params", [("0.*", "5.*"), ("*.weight", "*"), ("*.bias", ["0.weight", "5.*"])])
def test_each_part_of_a_sum_is_zero_where_it_has_no_parameter(first, second, params, tmp_path):
    parts = [0.9 * compute(first, params=params[0]), compute(second, 1, params=params[1])]
    (total := parts[0] + parts[1]).save(tmp_path / "sum")
    assert total.layout.shapes == parts[0].layout.shapes | parts[1].layout.shapes
    expected = sum(embedded(part, total) for part in parts)
    assert oracle.distance(im.load(tmp_path / "sum").to_dense(), expected) < 1e-12
    assert any("counts as zero" in note for note in total.notes)


@pytest.mark.parametrize("structure", ["diagonal", "block", "dense"])
def test_a_head_may_have_grown_between_the_parts(structure):
    settings = {"structure": structure, "error": "population"}
    models = [nn.Sequential(nn.Linear(2, 3), nn.Linear(3, classes)).double() for classes in (2, 5)]
    old, new = (im.fisher(model, torch.randn(6, 2).double(), "categorical", **settings) for model in models)
    for total in (old + new, new + old):
        assert oracle.distance(total.to_dense(), embedded(old, new) + new.to_dense()) < 1e-12
        expected = new.stderr()["1.bias"] + torch.cat([old.stderr()["1.bias"], torch.zeros(3)])
        torch.testing.assert_close(total.stderr()["1.bias"], expected)


def test_other_shapes_do_not_add_and_pooling_stays_strict():
    narrow, wide = (im.fisher(nn.Linear(size, 2), torch.ones(1, size), "gaussian") for size in (2, 3))
    with pytest.raises(im.ShapeError, match="more than added rows"):
        narrow + wide
    with pytest.raises(im.ShapeError, match="lacks 'bias'"):
        im.combine([narrow, narrow.select("weight")])


def test_scores_over_different_parameters_add_and_select():
    scores = {"a": torch.randn(5, 2).double(), "b": torch.randn(5, 3).double()}
    both, second = im.from_scores(scores), im.from_scores({"b": scores["b"]})
    torch.testing.assert_close(both.select("b").to_dense(), second.to_dense())
    torch.testing.assert_close((second + both).to_dense(), both.to_dense() + embedded(second, both))


def test_margins_add_and_select_as_the_diagonals_that_they_sum():
    models = [nn.Sequential(nn.Linear(2, 3), nn.Linear(3, classes)).double() for classes in (2, 5)]
    inputs, settings = torch.randn(6, 2).double(), {"estimator": im.Exact(), "error": "population"}
    totals = []
    for structure in ("diagonal", "margins"):
        old, new = (im.fisher(m, inputs, "categorical", structure=structure, **settings) for m in models)
        totals.append(old.select("*.weight") + new.select("1.*"))
    torch.testing.assert_close(totals[1].margins(), totals[0].margins())
    (rows, columns), (new_rows, new_columns) = (info.margin_stderr()["1.weight"] for info in (old, new))
    expected = new_rows + torch.cat([rows, torch.zeros(3)]), columns + new_columns
    torch.testing.assert_close(totals[1].margin_stderr()["1.weight"], expected)
    torch.testing.assert_close(totals[1].margin_stderr()["0.weight"], old.margin_stderr()["0.weight"])

"""Error bars on decisions: traces, the typical entry, and resampling."""

import pytest
import torch
from torch import nn

import infometric as im
from infometric.metric import uncertainty
from infometric.metric.base import measured_values, uncertainty_of
from tests import oracle
from tests.cases import compute, network

REPLICABLE = ["diagonal", "margins"]


def sequences(seed, count=48):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 9))
    return model, torch.randint(9, (count, 5), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("structure", ["diagonal", "margins", "block", "dense", "implicit"])
def test_a_traces_population_error_is_that_of_the_examples_own_totals(structure):
    model, inputs = network()
    each = oracle.contributions(model, inputs).diagonal(dim1=1, dim2=2)
    info = compute(structure, estimator=im.Exact(), error="population")
    for name, found in info.traces().items():
        totals = each[:, info.layout.spans[name]].sum(1)
        assert found == pytest.approx((float(totals.mean()), float(totals.std()) / len(totals) ** 0.5))


@pytest.mark.parametrize("structure", REPLICABLE)
@pytest.mark.parametrize(("passes", "widest"), [(1, 2.0), (2, 1.25)])
def test_a_traces_dataset_error_matches_its_spread_over_seeds(structure, passes, widest):
    model, tokens = sequences(0)
    options = {"structure": structure, "estimator": im.Probe(passes), "batch_size": 48}
    runs = [im.fisher(model, tokens, "categorical", seed=seed, **options).traces() for seed in range(80)]
    values, errors = torch.tensor([list(run.values()) for run in runs]).unbind(2)
    ratios = errors.square().mean(0).sqrt() / values.std(0)
    assert ratios.min() > 0.75
    assert ratios.max() < widest


def test_errors_that_are_zero_or_unknown():
    assert {error for _, error in compute("diagonal", estimator=im.Exact()).traces().values()} == {0}
    for info in (compute("diagonal", error=None), compute("kfac")):
        assert {error for _, error in info.traces().values()} == {None}
        assert info.typical_error is None


@pytest.mark.parametrize("sampled", [False, True])
def test_the_typical_error_is_the_median_over_the_nonzero_entries(monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr(uncertainty, "_MAX_MEDIAN_SIZE", 5000)
    torch.manual_seed(0)
    info = im.fisher(
        nn.Sequential(nn.Embedding(300, 40), nn.Linear(40, 50)), torch.randint(150, (64,)), "categorical"
    )
    values, errors = oracle.flat(info.diagonal()), oracle.flat(info.stderr())
    expected = float((errors / values)[values > 0].median())
    assert info.typical_error == pytest.approx(expected, rel=0.05 if sampled else 1e-6)


@pytest.mark.parametrize("structure", REPLICABLE)
@pytest.mark.parametrize("batch_size", [1, 5, 12])
def test_a_resample_is_a_mean_of_whole_examples(structure, batch_size):
    model, inputs = network()
    options = {"structure": structure, "estimator": im.Exact()}
    info = im.fisher(model, inputs, "categorical", batch_size=batch_size, replicates=64, **options)
    each = torch.stack(
        [im.fisher(model, x, "categorical", **options).margins()["3.weight"][0] for x in inputs.split(1)]
    )
    groups = uncertainty_of(info).group_means["3.weight"]
    counts = torch.tensor(uncertainty_of(info).group_sizes, dtype=torch.float64)
    assert counts.sum() == 12
    torch.testing.assert_close(torch.tensordot(counts / 12, groups, 1), measured_values(info)["3.weight"])
    drawn = torch.stack([info.resample(seed).margins()["3.weight"][0] for seed in range(300)])
    assert oracle.distance(drawn.mean(0), each.mean(0)) < 0.06
    assert oracle.distance(drawn.std(0), each.std(0, correction=0) / 12**0.5) < 0.3


@pytest.mark.parametrize("structure", REPLICABLE)
def test_claims_match_the_spread_over_fresh_data(structure):
    def ratio(info):
        return info.traces()["1.weight"][0] / info.traces()["3.weight"][0]

    options = {"structure": structure, "estimator": im.Probe(1), "error": "population", "replicates": 16}
    runs = [im.fisher(*sequences(seed), "categorical", seed=seed, **options) for seed in range(40)]
    values, errors = torch.tensor([run.traces()["1.weight"] for run in runs]).T
    assert 0.7 < errors.mean() / values.std() < 1.5
    claims = torch.tensor([[ratio(run.resample(seed)) for seed in range(20)] for run in runs[:10]]).std(1)
    assert 0.7 < claims.mean() * (16 / 15) ** 0.5 / torch.tensor(list(map(ratio, runs))).std() < 1.5


@pytest.mark.parametrize("structure", REPLICABLE)
def test_they_survive_saving_scaling_selecting_and_pooling(structure, tmp_path):
    info = compute(structure, estimator=im.Probe(1), replicates=4)
    info.save(tmp_path / "info.safetensors")
    found = (3 * im.load(tmp_path / "info.safetensors")).select("3.*")
    assert list(found.traces()) == ["3.weight", "3.bias"]
    assert found.traces()["3.bias"] == pytest.approx([3 * figure for figure in info.traces()["3.bias"]])
    torch.testing.assert_close(
        found.resample(1).diagonal()["3.bias"], 3 * info.resample(1).diagonal()["3.bias"]
    )
    torch.testing.assert_close(im.combine([info, info]).resample(1).margins(), info.resample(1).margins())
    assert info.resample(1).relative_error is None


@pytest.mark.parametrize(
    ("structure", "options"),
    [
        ("kfac", {}),
        ("diagonal", {"estimator": im.Adaptive()}),
        ("diagonal", {"estimator": im.NegativeHessian()}),
    ],
)
def test_replicates_are_refused_where_they_cannot_be_kept(structure, options):
    with pytest.raises(im.ArgumentError, match="Replicates cannot be kept"):
        compute(structure, replicates=4, **options)
    with pytest.raises(im.ArgumentError, match="replicates=16"):
        compute(structure, **options).resample()

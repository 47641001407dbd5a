import pytest
import torch

import infometric as im
from tests import oracle
from tests.cases import compute, network


def parts(seeds, **options):
    model, inputs = network()
    pairs = zip(inputs.split([2, 7, 3]), seeds, strict=True)
    return [im.fisher(model, part, "categorical", seed=seed, **options) for part, seed in pairs]


@pytest.mark.parametrize("structure", ["diagonal", "block", "dense"])
def test_combining_gives_the_run_over_all_the_data(structure):
    pooled = im.combine(parts([1, 2, 3], structure=structure, error="population"))
    diagonals = oracle.contributions(*network()).diagonal(dim1=1, dim2=2)
    assert oracle.distance(pooled.to_dense(), compute(structure).to_dense()) < 1e-12
    assert oracle.distance(oracle.flat(pooled.stderr()), diagonals.std(0) / 12**0.5) < 1e-10
    assert (pooled.examples, pooled.structure) == (12, structure)


@pytest.mark.parametrize(("seeds", "power"), [([1, 2, 3], 2), ([1, 1, 1], 1)])
def test_noise_adds_in_quadrature_unless_the_draws_are_shared(seeds, power):
    infos = parts(seeds, estimator=im.Probe(1))
    bars = torch.stack([oracle.flat(info.stderr()) * info.examples / 12 for info in infos])
    pooled = im.combine(infos)
    assert oracle.distance(oracle.flat(pooled.stderr()), bars.norm(power, dim=0)) < 1e-12
    assert ("share a seed" in str(pooled)) == (power == 1)


def test_a_part_without_error_bars_leaves_the_whole_without():
    pooled = im.combine([compute("diagonal"), compute("diagonal", error=None)])
    assert pooled.stderr() is None
    assert "has none" in pooled.notes[0]


@pytest.mark.parametrize(
    "pair", [("dense", "dense"), ("diagonal", "diagonal"), ("block", "block"), ("kfac", "dense")]
)
def test_sums(pair):
    first, second = compute(pair[0]), compute(pair[1], seed=1)
    expected = first.to_dense() + 3 * second.to_dense()
    assert oracle.distance(sum([first, 3 * second]).to_dense(), expected) < 1e-12


def test_the_errors_of_a_sum_allow_for_shared_draws():
    info = compute("dense", estimator=im.Probe(1))
    assert (info + info).relative_error == pytest.approx(info.relative_error)


def test_what_cannot_be_pooled_is_refused():
    model, inputs = network()
    distances = im.distances.Ordinal(), im.distances.ZeroOne()
    for infos, message in [
        ([im.energetic(model, inputs, "categorical", distance=d) for d in distances], "Ordinal.*ZeroOne"),
        ([], "at least one"),
        (compute("diagonal"), "no list"),
        ([compute("kfac")] * 2, "no structure"),
        ([compute("diagonal"), compute("block")], "no structure"),
        ([compute("diagonal"), im.fisher(model, inputs, "gaussian")], "family"),
        ([compute("diagonal"), compute("diagonal", params="5.*")], "Metric 1 .* lacks '0.weight'"),
    ]:
        with pytest.raises(im.InfometricError, match=message):
            im.combine(infos)


def test_exact_parts_have_no_draws_to_share():
    pooled = im.combine(parts([0, 0, 0], estimator=im.Exact(), error="population"))
    whole = compute("diagonal", estimator=im.Exact(), error="population")
    torch.testing.assert_close(pooled.stderr(), whole.stderr())
    assert not pooled.notes


def test_population_bars_allow_for_shared_draws():
    """Copies of a part with its seed have its very noise, so pooling them must not shrink its bars."""
    model, inputs = network()
    same = inputs[:1].expand(64, -1, -1)
    part = im.fisher(model, same, "categorical", estimator=im.Probe(1), error="population")
    pooled = im.combine([part] * 9)
    assert oracle.distance(oracle.flat(pooled.stderr()), oracle.flat(part.stderr())) < 0.01
    assert "share a seed" in str(pooled)


def test_a_pooled_result_remembers_all_its_seeds(tmp_path):
    first, second, third = parts([1, 2, 2], estimator=im.Probe(1))
    im.combine([first, second]).save(tmp_path / "early.safetensors")
    stepwise = im.combine([im.load(tmp_path / "early.safetensors"), third])
    assert (oracle.flat(stepwise.stderr()) >= oracle.flat(im.combine([first, second, third]).stderr())).all()
    assert "share a seed" in str(stepwise)


def test_exactness_survives_files_and_pooling(tmp_path):
    exact, drawn = (compute("diagonal", estimator=estimator) for estimator in (im.Exact(), im.Probe(1)))
    for parts, expected in (([exact, exact], True), ([exact, drawn], False)):
        im.combine(parts).save(tmp_path / "pooled")
        assert im.combine(parts).provenance.exact is im.load(tmp_path / "pooled").provenance.exact is expected

import subprocess
import sys

import pytest
import torch

import infometric as im
from tests import oracle
from tests.processes import ENVIRONMENT
from tests.run.ranked import job, single_examples


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def outcomes(folder):
    """For each scenario of ``ranked``, what came of it on each rank that took part and lived."""
    command = [sys.executable, "-m", "tests.run.ranked"]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=ENVIRONMENT) for rank in range(3)]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0, 9]
    finally:
        for rank in ranks:
            rank.kill()
    found = [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(3)]
    return {name: [outcome[name] for outcome in found if name in outcome] for name in found[0]}


@pytest.mark.parametrize("name", ["pair uneven", "pair empty", "pair empty first", "three", "wrapped"])
def test_ranks_together_give_the_exact_fisher(outcomes, name):
    model, data = job()
    assert oracle.distance(outcomes[name][0]["matrix"], oracle.fisher(model, torch.cat(data))) < 1e-12
    for outcome in outcomes[name]:
        assert torch.equal(outcome["matrix"], outcomes[name][0]["matrix"])
        assert outcome["provenance"] == im.fisher(model, data, "categorical", estimator=im.Exact()).provenance


@pytest.mark.parametrize("structure", ["block", "kfac", "ekfac", "implicit"])
def test_every_structure_equals_that_of_one_process(outcomes, structure):
    alone = im.fisher(*job(), "categorical", structure=structure, estimator=im.Exact()).to_dense()
    for outcome in outcomes[structure]:
        assert oracle.distance(outcome["matrix"], alone) < 1e-9


def test_answers_about_single_examples_equal_those_of_one_process(outcomes):
    _, data = job()
    alone = single_examples(data[::-1], data)
    for outcome in outcomes["single examples"]:
        torch.testing.assert_close(outcome, alone)


def test_population_error_bars_cover_all_shards(outcomes):
    model, data = job()
    expected = oracle.contributions(model, torch.cat(data)).diagonal(dim1=1, dim2=2).std(0) / 23**0.5
    for outcome in outcomes["population"]:
        assert oracle.distance(oracle.flat(outcome["stderr"]), expected) < 1e-9


def test_ranks_draw_independent_probes(outcomes):
    """With the same data on both, equal draws would give just the result of one process."""
    model, data = job()
    alone = im.fisher(model, data, "categorical", estimator=im.Probe(1))
    assert oracle.distance(outcomes["same data"][0]["matrix"], alone.to_dense()) > 0.01


def test_data_that_was_not_sharded_is_noticed(outcomes):
    assert "counted more than once" in outcomes["same data"][0]["provenance"].notes[0]
    assert all(outcome.startswith("DataError: Several ranks") for outcome in outcomes["same population"])


def test_all_ranks_refuse_no_data_and_different_models(outcomes):
    assert all(outcome.startswith("DataError: The data has no examples") for outcome in outcomes["no data"])
    assert all(
        "RankError" in outcome and "What differs: model." in outcome for outcome in outcomes["other model"]
    )
    assert all("What differs: forward function." in outcome for outcome in outcomes["other forward"])
    assert all("What differs: eigenbases or vectors." in outcome for outcome in outcomes["other vector"])


def test_a_failure_reaches_a_rank_that_waits_and_one_that_would_never_finish(outcomes):
    told = "RankError: Rank 1 failed with ZeroDivisionError: division by zero"
    assert outcomes["failure"] == [told, "ZeroDivisionError: division by zero", told]


def test_a_death_is_an_error_on_the_other_ranks(outcomes):
    assert [outcome[:30] for outcome in outcomes["death"]] == [
        f"RankError: Rank {r} lost contact" for r in (0, 1)
    ]


def test_ranks_resume(outcomes):
    assert "ZeroDivisionError" in outcomes["broken"][0]
    assert torch.equal(outcomes["resumed"][1]["matrix"], outcomes["unbroken"][1]["matrix"])


def test_a_signalled_rank_saves_though_another_has_stopped_first(outcomes, folder):
    assert outcomes["stopped"][0].startswith("RankError: Rank 1 failed")
    assert (folder / "stopped/sweep1-rank0.safetensors").exists()


def test_a_group_must_be_one():
    with pytest.raises(im.ArgumentError, match="process group"):
        im.fisher(*job(), "categorical", group=2)

import subprocess
import sys

import pytest
import torch

from tests import oracle
from tests.large.models import assert_same, fisher
from tests.large.sharded import EXACT, Towers, data, small
from tests.processes import ENVIRONMENT


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each scenario of ``sharded``, what came of it on each rank."""
    folder, command = tmp_path_factory.mktemp("shards"), [sys.executable, "-m", "tests.large.sharded"]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=ENVIRONMENT) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    found = [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]
    return {name: [by_name[name] for by_name in found] for name in found[0]}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uneven", {"error": "population"}),
        ("empty", {}),
        ("margins", {"structure": "margins"}),
        ("kfac", {"structure": "kfac"}),
    ],
)
def test_two_ranks_give_what_one_process_does(outcomes, name, options):
    expected = fisher(small(), data(), **options, **EXACT)
    for found in outcomes[name]:
        assert_same(found, expected)
        assert found.examples == expected.examples


@pytest.mark.parametrize(
    "name", ["probed", "probed saving", "probed resumed", "probed checkpointed", "probed hybrid"]
)
def test_probes_give_what_they_do_on_whole_models(outcomes, name):
    for found, expected in zip(outcomes[name], outcomes["probed whole"], strict=True):
        assert_same(found, expected)
        torch.testing.assert_close(found.traces(), expected.traces(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["wrapped", "composable"])
def test_checkpoints_within_a_unit_have_its_weights(outcomes, kind):
    found, expected = (oracle.flat(outcomes[name][0].diagonal()) for name in (kind, "probed whole"))
    assert oracle.distance(found, expected) < 1e-6


def test_registered_forward_methods_have_their_weights(outcomes):
    model = Towers()
    expected = oracle.fisher(model, model.inputs, call=Towers.classify).diagonal()
    for found in outcomes["methods"]:
        assert oracle.distance(oracle.flat(found.diagonal()), expected) < 1e-5


def test_mixed_precision_is_kept(outcomes):
    assert_same(outcomes["mixed"][0], fisher(small().float(), data(), **EXACT), rtol=1e-4)


def test_each_rank_keeps_half_of_the_sums(outcomes):
    whole = 2 * sum(p.numel() for p in small().parameters())
    assert outcomes["sizes"] == [whole / 2] * 2


def test_a_failure_reaches_all_and_the_model_still_trains(outcomes):
    assert "Rank 1 failed with ZeroDivisionError" in outcomes["failure"][0]
    (model := small())(data()[0]).logits.square().sum().backward()
    torch.testing.assert_close(outcomes["trains"][0], model.model.norm.weight.grad)

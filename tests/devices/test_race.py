"""The GPU benchmark runs, in miniature, and its contenders do the same work."""

import time

import pytest
import torch

from benchmarks import race, workloads

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("structure", ["margins", "diagonal"])
def test_the_contenders_find_the_same_trace(structure):
    timings = race.race("tiny", workloads.use_device("cuda"), structure, rounds=1)
    assert timings["plain"].trace is None
    for rival in ("by hand", "vmap"):
        assert timings[rival].trace == pytest.approx(timings["infometric"].trace, rel=0.25)


def test_a_time_has_all_of_its_own_queued_work_and_no_other(monkeypatch):
    clock, queue = [0], [100]

    def synchronize():
        clock[0] += sum(queue)
        queue.clear()

    torch.cuda.init()
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    contenders = {"quick": lambda: queue.append(1), "slow": lambda: queue.append(7)}
    assert workloads.median_times(contenders, rounds=1) == {"quick": 1, "slow": 7}

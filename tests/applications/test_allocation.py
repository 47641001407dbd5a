import itertools
import math
import os

import numpy as np
import pytest
import torch
from scipy.optimize import milp

import infometric as im
from infometric.applications import allocation


def total(table, choice):
    return math.fsum(table[name][option] for name, option in choice.items())


def problem(seed, names, cost_unit=1.0, size_unit=1):
    random = np.random.default_rng(seed)
    costs, sizes = {}, {}
    for name in range(names):
        weight, count = random.lognormal(0, 3) * cost_unit, int(random.integers(1, 6)) * size_unit
        widths = random.choice([2, 3, 4, 5, 6, 8], random.integers(1, 5), replace=False).tolist()
        costs[name] = {bits: weight * 4.0**-bits * random.lognormal(0, 1) for bits in widths}
        sizes[name] = {bits: bits * count for bits in widths}
    return costs, sizes


@pytest.mark.parametrize(("cost_unit", "size_unit"), [(1, 1), (1e-14, 10**9), (1e12, 2**-30)])
def test_it_finds_what_trying_every_choice_finds_in_any_units(cost_unit, size_unit):
    for seed in range(12):
        costs, sizes = problem(seed, 6, cost_unit, size_unit)
        choices = [dict(enumerate(options)) for options in itertools.product(*costs.values())]
        totals = sorted({total(sizes, choice) for choice in choices})
        middle = totals[len(totals) // 2]
        for budget in {totals[0], middle, max(totals[0], middle * (1 - 1e-10)), totals[-1], math.inf}:
            least = min(total(costs, choice) for choice in choices if total(sizes, choice) <= budget)
            choice = im.allocate(costs, sizes, budget)
            assert total(sizes, choice) <= budget
            assert total(costs, choice) <= least * (1 + 1e-4)


def test_hundreds_of_layers_agree_with_dynamic_programming_and_nothing_is_printed(capfd):
    costs, sizes = problem(0, 300)
    budget = sum(min(options.values()) for options in sizes.values()) + 700
    least = np.zeros(budget + 1)
    for name, options in costs.items():
        shifted = [np.r_[np.full(size, np.inf), least[:-size]] for size in sizes[name].values()]
        least = np.min(np.array(shifted) + np.array(list(options.values()))[:, None], 0)
    choice = im.allocate(costs, sizes, budget)
    assert total(sizes, choice) <= budget
    assert total(costs, choice) == pytest.approx(least[-1], rel=1e-4)
    assert capfd.readouterr() == ("", "")


def test_the_solvers_debugging_is_held_back_and_other_output_is_not(capfd, monkeypatch):
    def talkative(*arguments, **options):
        os.write(1, b"HighsMipSolverData::transformNewIntegerFeasibleSolution tmpSolver.run();\na thread's\n")
        return milp(*arguments, **options)

    monkeypatch.setattr(allocation, "milp", talkative)
    assert im.allocate({0: {4: 2, 8: 1}}, {0: {4: 4, 8: 8}}, 5) == {0: 4}
    assert capfd.readouterr().out == "a thread's\n"


def test_tensors_negative_costs_ties_and_options_that_are_ruled_out():
    costs = {"a": {"x": torch.tensor(-1.0, requires_grad=True), "y": -2, "z": math.inf}, "b": {8: 0, 4: 0}}
    sizes = {"b": {4: 4, 8: 8}, "a": {"z": 0, "y": 5, "x": 1}}
    assert im.allocate(costs, sizes, 100) == {"a": "y", "b": 4}
    assert im.allocate(costs, sizes, 8) == {"a": "x", "b": 4}
    assert im.allocate({}, {}, 0) == {}
    with pytest.raises(im.ArgumentError, match="add up to 5, and the budget is 4"):
        im.allocate(costs, sizes, 4)


@pytest.mark.parametrize(
    ("costs", "sizes", "budget", "message"),
    [
        ({"a": 1}, {"a": 1}, 1, "not of the form"),
        ({"a": {4: 1}}, {"b": {4: 1}}, 1, "only one of"),
        ({"a": {4: 1}}, {"a": {4: 1, 8: 2}}, 1, "option 8 of 'a' lacks"),
        ({"a": {}}, {"a": {}}, 1, "no option"),
        ({"a": {4: math.nan}}, {"a": {4: 1}}, 1, "has cost nan"),
        ({"a": {4: 1}}, {"a": {4: math.inf}}, 1, "size inf"),
        ({"a": {4: torch.ones(2)}}, {"a": {4: 1}}, 1, "single number"),
        ({"a": {4: 1}}, {"a": {4: 1}}, math.nan, "budget is NaN"),
        ({"a": {4: 1}}, {"a": {4: 1}}, "95MB", "budget is a str"),
    ],
)
def test_bad_input_is_refused(costs, sizes, budget, message):
    with pytest.raises(im.ArgumentError, match=message):
        im.allocate(costs, sizes, budget)

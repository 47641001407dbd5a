"""Choose one option for each layer, such as a bit width, at the least total cost within a size budget."""

import math
import os
import re
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import Any, SupportsFloat, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

from infometric.core.errors import ArgumentError

Name = TypeVar("Name", bound=Hashable)
OptionKey = TypeVar("OptionKey", bound=Hashable)
_OptionMatrix = NDArray[np.float64]  # a row for each name, and a column for each of its options
_Choices = NDArray[np.intp]  # the chosen column of each row

_RELATIVE_GAP = 1e-4  # the search ends within this fraction of the least possible cost
_MAX_NODES = 2000  # of the solver's branch and bound, which can take hours to prove that a choice is the best
_STDOUT_LOCK = threading.Lock()


def allocate(
    costs: Mapping[Name, Mapping[OptionKey, SupportsFloat]],
    sizes: Mapping[Name, Mapping[OptionKey, SupportsFloat]],
    budget: float,
) -> dict[Name, OptionKey]:
    """Choose an option for each name, such as a layer's bit width or rank, of least total cost.

    This is a multiple-choice knapsack problem, solved by ``scipy.optimize.milp``. The sizes never add up to
    more than ``budget``. The search ends within 0.01% of the least cost, or with the best choice that it
    has found after 2,000 branches.

    Args:
        costs: ``{name: {option: cost}}``. With the Fisher ``info``, ``info.quadratic(d) / 2`` approximates
            the KL divergence that a change ``d`` of the weights causes. An infinite cost rules an option out.
        sizes: The same names and options, each with what it takes of the budget.
        budget: The limit of the total size.

    Example:
        >>> import infometric as im
        >>> costs = {"first": {4: 9.0, 8: 0.1}, "second": {4: 0.5, 8: 0.0}}
        >>> sizes = {"first": {4: 400, 8: 800}, "second": {4: 400, 8: 800}}
        >>> im.allocate(costs, sizes, budget=1200)
        {'first': 8, 'second': 4}
    """
    cost, size = _to_matrices(costs, sizes)
    budget = _as_float(budget, "The budget")
    if math.isnan(budget):
        raise ArgumentError("The budget is NaN.\nGive a number.")

    smallest_total = math.fsum(_allowed_sizes(cost, size).min(1))
    if smallest_total > budget:
        raise ArgumentError(
            f"The smallest options add up to {smallest_total:,.12g}, and the budget is {budget:,.12g}.\n"
            "Raise the budget, or add smaller options."
        )

    with _without_solver_output():
        choices = _solve(cost - cost.min(1, keepdims=True), size, budget)
    return {name: list(costs[name])[column] for name, column in zip(costs, choices, strict=True)}


def _to_matrices(costs: Any, sizes: Any) -> tuple[_OptionMatrix, _OptionMatrix]:
    """Validate the costs and sizes, and convert them. Short rows are padded with options of infinite cost."""
    for argument, table in (("costs", costs), ("sizes", sizes)):
        if not isinstance(table, Mapping) or not all(isinstance(row, Mapping) for row in table.values()):
            raise ArgumentError(f"{argument} is not of the form {{name: {{option: number}}}}.")
    if unmatched := costs.keys() ^ sizes.keys():
        raise ArgumentError(
            f"{unmatched.pop()!r} is in only one of costs and sizes.\nGive both the same names."
        )

    most_options = max(map(len, costs.values()), default=0)
    shape = (len(costs), max(most_options, 1))
    cost = np.full(shape, np.inf)
    size = np.zeros(shape)
    for row, name in enumerate(costs):
        if unmatched := costs[name].keys() ^ sizes[name].keys():
            raise ArgumentError(
                f"The option {unmatched.pop()!r} of {name!r} lacks a cost or a size.\nGive it both."
            )
        for column, option in enumerate(costs[name]):
            subject = f"{name!r} with the option {option!r}"
            cost[row, column], size[row, column] = _validate(
                subject, costs[name][option], sizes[name][option]
            )
        if not np.isfinite(cost[row]).any():
            raise ArgumentError(f"{name!r} has no option of finite cost.\nGive it one, or leave it out.")
    return cost, size


def _validate(subject: str, cost: Any, size: Any) -> tuple[float, float]:
    """One option's cost, which may be positive infinity, and its size."""
    cost = _as_float(cost, f"The cost of {subject}")
    size = _as_float(size, f"The size of {subject}")
    if not (cost > -math.inf and math.isfinite(size)):
        raise ArgumentError(f"{subject} has cost {cost} and size {size}.\nGive finite numbers.")
    return cost, size


def _as_float(value: Any, subject: str) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentError(f"{subject} is a {type(value).__name__}.\nGive a single number.") from None


def _allowed_sizes(cost: _OptionMatrix, size: _OptionMatrix) -> _OptionMatrix:
    """The sizes, with infinity for the options that an infinite cost rules out."""
    return np.where(np.isfinite(cost), size, np.inf)


@contextmanager
def _without_solver_output() -> Iterator[None]:
    """Drop the debugging line that SciPy 1.17's solver sometimes prints from C++, and pass all else on."""
    with _STDOUT_LOCK, TemporaryFile() as captured, open(os.dup(1), "wb") as stdout:
        os.dup2(captured.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)
            captured.seek(0)
            stdout.write(re.sub(rb"HighsMipSolverData::.*\n", b"", captured.read()))


def _chosen(matrix: _OptionMatrix, choices: _Choices) -> NDArray[np.float64]:
    return matrix[np.arange(len(matrix)), choices]


def _total(matrix: _OptionMatrix, choices: _Choices) -> float:
    return math.fsum(_chosen(matrix, choices))


def _solve(cost: _OptionMatrix, size: _OptionMatrix, budget: float) -> _Choices:
    """The best choices. The least cost in each row must be zero.

    A Lagrangian relaxation gives a first solution and a lower bound, which rule most options out. The solver
    then searches among the others.
    """
    cheapest: _Choices = np.lexsort((size, cost))[:, 0]  # each row's least cost; ties go to the smaller size
    if _total(size, cheapest) <= budget:
        return cheapest

    price, initial = _lagrangian_solution(cost, size, budget)
    initial_cost = _total(cost, initial)

    # Any choice that fits costs at least lower_bound plus the reduced costs of its options. So an option
    # whose reduced cost exceeds the slack cannot be part of a choice that beats the initial one.
    priced = cost + price * size
    reduced_cost = priced - priced.min(1, keepdims=True)
    lower_bound = math.fsum(priced.min(1)) - price * budget
    slack = initial_cost - lower_bound + _RELATIVE_GAP * initial_cost
    is_candidate = (reduced_cost <= slack) & (cost <= initial_cost)
    is_candidate[np.arange(len(cost)), initial] = True

    improved = _branch_and_bound(cost, size, budget, initial, is_candidate)
    if improved is not None and _total(cost, improved) < initial_cost:
        return improved
    return initial


def _branch_and_bound(
    cost: _OptionMatrix,
    size: _OptionMatrix,
    budget: float,
    initial: _Choices,
    is_candidate: NDArray[np.bool_],
) -> _Choices | None:
    """The solver's choice among the candidates; None if it finds none that fits.

    The solver's tolerances are absolute, so costs are scaled to make ``initial`` cost 1,000. Sizes are taken
    as differences from those of ``initial``, scaled to at most 1.
    """
    rows, columns = is_candidate.nonzero()
    candidate_count = len(rows)  # each is a variable of the solver: 1 if it is chosen, and otherwise 0
    is_in_row = csr_array((np.ones(candidate_count), (rows, np.arange(candidate_count))))
    one_per_row = LinearConstraint(is_in_row, lb=1, ub=1)

    extra_size = (size - _chosen(size, initial)[:, None])[is_candidate]
    size_unit = float(np.abs(extra_size).max()) or 1.0
    unused_budget = (budget - _total(size, initial)) / size_unit

    for margin in (0, 1e-6, 1e-5, 1e-4):  # the solver may accept a solution that is slightly too large
        within_budget = LinearConstraint(extra_size / size_unit, ub=unused_budget - margin)
        result = milp(
            cost[is_candidate] / _total(cost, initial) * 1e3,
            integrality=np.ones(candidate_count, int),
            bounds=Bounds(0, 1),
            constraints=[one_per_row, within_budget],
            options={"mip_rel_gap": _RELATIVE_GAP, "node_limit": _MAX_NODES, "presolve": False},
        )
        if result.x is None:
            continue
        choices = columns[result.x > 0.5]
        if _total(size, choices) <= budget:
            return choices
    return None


def _lagrangian_solution(cost: _OptionMatrix, size: _OptionMatrix, budget: float) -> tuple[float, _Choices]:
    """The lowest price at which minimising ``cost + price * size`` fits the budget, and those choices."""
    # Start from each row's smallest option, which is known to fit.
    fitting: _Choices = np.lexsort((cost, _allowed_sizes(cost, size)))[:, 0]
    extra_size = size - size.min(1, keepdims=True)

    # Bisect on the logarithm of the price, over most of the range of float64.
    low = -600.0
    high = 600.0
    for _ in range(50):
        middle = (low + high) / 2
        choices = (cost + math.exp(middle) * extra_size).argmin(1)
        if _total(size, choices) <= budget:
            high = middle
            fitting = choices
        else:
            low = middle
    return math.exp(high), fitting

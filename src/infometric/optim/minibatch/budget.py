"""What the default step may spend beyond the training passes, counted in multiplications.

Nothing here reads a clock, so the same run always makes the same choices. The constants are rough ratios of
times on a CPU. They need only be right to within a factor of two.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from infometric.engine.linear_maps import LinearMap
from infometric.optim.minibatch.sampling import Rows, Sample

_CALL = 1e6  # about what it takes Python and torch to launch an operation and its backward pass
_PRODUCT_CALL = _CALL / 5
_ELEMENT = 8  # reading and writing one element, in multiplications of a matrix product
_PARAMETER = 220  # a step's passes over one parameter, whose buffers seldom fit a cache
_EIGH = 12  # times the cube of the size

# Shares of the training passes' work.
_SHARE = 1 / 3  # for samples, eigenvectors and checks
_TOTAL_SHARE = 0.42  # for those and the step itself
_ROTATION_SHARE = 0.21
_MIN_SHARE = 0.06  # for either, whatever the rest costs
_FOR_SAMPLES = 0.7  # of the budget; checks get the rest

_MAX_UPDATE = 6  # one update of all factors, in training passes
_WIDTHS = (2048, 1024, 512, 320, 200, 136, 100, 68, 34, 17)  # usual widths, with room for a bias
_VERY_WIDE = 600  # features of the data, which make a wide layer unless all eigenvectors are affordable
_LEADING = 32  # directions of a wide layer's inputs


class Plan(NamedTuple):
    """How much of a map's metric is kept.

    Attributes:
        output_rank: How many eigenvectors the output factor keeps.
        input_rank: The same for the input factor.
        leading: The number of directions that stand for the inputs of a wide layer; 0 for other layers.
    """

    output_rank: int
    input_rank: int
    leading: int = 0

    def columns(self, layer: LinearMap) -> int:
        """The number of features of the input factor."""
        return self.leading + layer.has_bias if self.leading else layer.inputs

    def sides(self, layer: LinearMap) -> tuple[tuple[int, int], ...]:
        """The number of features and the rank of each factor."""
        return (layer.outputs, self.output_rank), (self.columns(layer), self.input_rank)


Plans = dict[LinearMap, Plan]


@dataclass
class Account:
    """What one kind of work may still spend.

    Attributes:
        credit: How far it may go into debt, which lets it work early, when the metric changes fastest.
            Urgent work may go twice as far.
        price: The cost of doing the work once.
        debt: How often the work has been done beyond what the income has paid for.
    """

    credit: int
    price: float = math.inf
    debt: float = 0.0

    def allows(self, is_urgent: bool = False) -> bool:
        """Whether the work can be done now."""
        return self.debt + 1 <= (2 if is_urgent else 1) * self.credit

    def spend(self, times: float = 1.0) -> None:
        """Pay for the work. What could not wait for the budget does not hold up later work for ever."""
        self.debt = min(self.debt + times, 2 * self.credit)

    def earn(self, income: float) -> None:
        """Pay in so many multiplications."""
        self.debt = max(self.debt - income / self.price, 0.0)


@dataclass
class Budget:
    """The income of each step, and the two accounts that share it, so that neither can starve the other.

    Attributes:
        samples: Pays for samples of the metric, with their eigenvectors.
        checks: Pays for checks of the real divergence.
        training: The cost of one batch's forward and backward pass.
        stepping: The cost of a step without a sample or a check.
    """

    samples: Account = field(default_factory=lambda: Account(credit=4))
    checks: Account = field(default_factory=lambda: Account(credit=6))
    training: float = 0.0
    stepping: float = 0.0

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Budget":
        """Restore the result of ``asdict``."""
        accounts = Account(**state["samples"]), Account(**state["checks"])
        return cls(*accounts, state["training"], state["stepping"])

    def set_prices(self, sample: Sample, plans: Plans, parameters: int) -> None:
        """Price everything for batches like that of the ``sample``."""
        arithmetic = _arithmetic(sample)
        self.training = _training_cost(sample)
        self.stepping = _elementwise_cost(sample, parameters)
        self.checks.price = (60 + 1.2 * sample.operations) * _CALL + 0.7 * arithmetic
        self.samples.price = (100 + 2.5 * sample.operations) * _CALL + arithmetic
        self.samples.price += sample.reruns * self.training
        for layer, rows in sample.rows.items():
            self.stepping += _rotation_cost(layer, plans[layer])
            self.samples.price += _update_cost(layer, rows, plans[layer])

    def earn(self, batches: float) -> None:
        """Pay in the share of a step on so many batches."""
        training = batches * self.training
        left = _TOTAL_SHARE * training - self.stepping
        income = min(max(left, _MIN_SHARE * training), _SHARE * training)
        self.samples.earn(_FOR_SAMPLES * income)
        self.checks.earn((1 - _FOR_SAMPLES) * income)


def choose_plans(sample: Sample, parameters: int, heads: Container[LinearMap] = ()) -> Plans:
    """The richest factors that fit the budget. What the smaller maps leave of theirs goes to the larger."""
    training = _training_cost(sample)
    left = _TOTAL_SHARE * training - _elementwise_cost(sample, parameters)
    for_rotations = min(max(left, 2 * _MIN_SHARE * training), _ROTATION_SHARE * training)
    for_updates = _MAX_UPDATE * training

    plans: Plans = {}
    for layer in sorted(sample.maps, key=lambda layer: (layer.outputs * layer.inputs, layer.names)):
        waiting = len(sample.maps) - len(plans)
        # A head's rows may have different units, which a rotation would mix.
        candidates = _candidates(
            layer, rotates_outputs=layer not in heads, reads_data=layer in sample.first_maps
        )
        costs = {
            plan: (_rotation_cost(layer, plan), _update_cost(layer, sample.rows[layer], plan))
            for plan in candidates
        }
        affordable = (
            plan
            for plan, (rotation, update) in costs.items()
            if rotation <= for_rotations / waiting and update <= for_updates / waiting
        )
        # On a narrow side, all eigenvectors cost less than a few.
        plans[layer] = next(affordable, min(costs, key=costs.__getitem__))
        rotation, update = costs[plans[layer]]
        for_rotations -= rotation
        for_updates -= update
    return plans


def _candidates(layer: LinearMap, rotates_outputs: bool, reads_data: bool) -> Iterator[Plan]:
    """A map's possible plans, from rich to poor. The output side gives way first, as it matters less."""
    for widest in _WIDTHS:
        is_wide = reads_data and layer.inputs > max(widest, _VERY_WIDE)
        for widest_output in (widest, widest // 2, widest // 4, 0) if rotates_outputs else (0,):
            output_rank = _rank(layer.outputs, widest_output)
            if is_wide:
                yield Plan(output_rank, 0, _LEADING)  # those directions are about its eigenvectors
            else:
                yield Plan(output_rank, _rank(layer.inputs, widest))


def _rank(features: int, widest: int) -> int:
    """How many eigenvectors a side keeps, if only sides up to ``widest`` can keep them all."""
    if features == 1:
        return 0  # there is nothing to rotate
    if features <= widest:
        return features
    return widest // 16 * 4 if widest >= _WIDTHS[-1] else 0


def _arithmetic(sample: Sample) -> float:
    """The products of the training passes, and the work on their activations."""
    return sum(
        places * layer.outputs * (3 * layer.inputs + 8 * _ELEMENT) for layer, places in sample.maps.items()
    )


def _training_cost(sample: Sample) -> float:
    return (12 + 0.7 * sample.operations) * _CALL + _arithmetic(sample)


def _elementwise_cost(sample: Sample, parameters: int) -> float:
    """The cost of a step's calls and of its passes over the parameters, beyond those of any optimizer."""
    return (3 + len(sample.maps) / 5) * _CALL + _PARAMETER * parameters


def _rotation_cost(layer: LinearMap, plan: Plan) -> float:
    """The cost of rotating a map's gradient into its basis and back."""
    per_element = calls = 0
    for features, rank in plan.sides(layer):
        if rank == features:
            per_element += features
            calls += 2
        elif rank:
            per_element += 2 * (rank + _ELEMENT)
            calls += 9
    return 2 * layer.outputs * plan.columns(layer) * per_element + calls * _PRODUCT_CALL


def _update_cost(layer: LinearMap, rows: Rows, plan: Plan) -> float:
    """The cost of adding rows to a map's factors, and of their new eigenvectors."""
    total = 0.0
    count = len(rows.inputs)
    for features, rank in plan.sides(layer):
        if rank == features:
            total += (4 + features / 8) * _CALL + count * features**2 + _EIGH * features**3
        elif rank:
            total += 20 * _CALL + features * rank * (8 * count + 40 * rank)
    return total

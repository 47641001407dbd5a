"""What the default step may spend beyond the training passes, counted in multiplications.

Nothing here reads a clock, so the same run always makes the same choices. The constants are rough ratios of
times on a CPU. They need only be right to within a factor of two.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from infometric.engine.linear_maps import LinearMap
from infometric.optim.minibatch.sampling import Rows, Sample

_CALL = 1e6  # about what it takes Python and torch to launch an operation and its backward pass
_ELEMENT = 8  # reading and writing one element, in multiplications of a matrix product
_EIGH = 12  # times the cube of the size

# Shares of the training passes' work.
_SHARE = 1 / 3  # for samples, eigenvectors and checks
_TOTAL_SHARE = 0.48  # for those and the step itself
_ROTATION_SHARE = 0.25
_MIN_SHARE = 0.06  # for either, whatever the rest costs

_MAX_UPDATE = 6  # one update of all factors, in training passes
_WIDTHS = (2048, 1024, 512, 320, 200, 136, 100, 68, 34, 17)

#: For each map, how many eigenvectors its output factor and its input factor keep.
Ranks = dict[LinearMap, tuple[int, int]]


@dataclass
class Budget:
    """An account that each step pays into, and that samples and checks draw on.

    Attributes:
        balance: What is left. It is negative while an urgent check or the first steps are being paid off.
        training: The cost of one batch's forward and backward pass.
        stepping: The cost of a step without a sample or a check.
        sample: The cost of a sample of the metric, with its eigenvectors.
        check: The cost of one check of the real divergence.
    """

    balance: float = 0.0
    training: float = 0.0
    stepping: float = 0.0
    sample: float = 0.0
    check: float = 0.0

    def set_prices(self, sample: Sample, ranks: Ranks, parameters: int) -> None:
        """Price everything for batches like that of the ``sample``."""
        arithmetic = _arithmetic(sample)
        self.training = _training_cost(sample)
        self.stepping = _elementwise_cost(sample, parameters)
        self.check = (70 + 1.2 * sample.operations) * _CALL + 0.7 * arithmetic
        self.sample = (110 + 2.5 * sample.operations) * _CALL + arithmetic
        self.sample += sample.reruns * self.training
        for layer, rows in sample.rows.items():
            self.stepping += _rotation_cost(layer, ranks[layer])
            self.sample += _update_cost(rows, ranks[layer])

    def earn(self, batches: int) -> None:
        """Pay in the share of a step on so many batches."""
        training = batches * self.training
        left = _TOTAL_SHARE * training - self.stepping
        self.balance += min(max(left, _MIN_SHARE * training), _SHARE * training)
        self.balance = min(self.balance, self.savings)

    @property
    def savings(self) -> float:
        """The balance at the start, where the metric changes fastest, and the most that it can be."""
        return 3 * self.sample + 6 * self.check


def choose_ranks(sample: Sample, parameters: int) -> Ranks:
    """The richest factors that fit the budget. What the smaller maps leave of theirs goes to the larger."""
    training = _training_cost(sample)
    left = (_TOTAL_SHARE - _MIN_SHARE) * training - _elementwise_cost(sample, parameters)
    for_rotations = min(max(left, 2 * _MIN_SHARE * training), _ROTATION_SHARE * training)
    for_updates = _MAX_UPDATE * training

    ranks: Ranks = {}
    for layer in sorted(sample.maps, key=lambda layer: (layer.outputs * layer.inputs, layer.names)):
        waiting = len(sample.maps) - len(ranks)
        for pair in _candidates(layer):
            rotation = _rotation_cost(layer, pair)
            update = _update_cost(sample.rows[layer], pair)
            if rotation <= for_rotations / waiting and update <= for_updates / waiting:
                break
        ranks[layer] = pair
        for_rotations -= rotation
        for_updates -= update
    return ranks


def _candidates(layer: LinearMap) -> Iterator[tuple[int, int]]:
    """A map's possible ranks, from rich to poor. The output side gives way first, as it matters less."""
    for widest in _WIDTHS:
        for widest_output in (widest, widest // 2, widest // 4):
            yield _rank(layer.outputs, widest_output), _rank(layer.inputs, widest)


def _rank(features: int, widest: int) -> int:
    """How many eigenvectors a side keeps, if only sides up to ``widest`` can keep them all."""
    if features <= widest:
        return features
    return widest // 4 if widest >= _WIDTHS[-1] else 0


def _arithmetic(sample: Sample) -> float:
    """The products of the training passes, and the work on their activations."""
    return sum(
        places * layer.outputs * (3 * layer.inputs + 8 * _ELEMENT) for layer, places in sample.maps.items()
    )


def _training_cost(sample: Sample) -> float:
    return (12 + 0.7 * sample.operations) * _CALL + _arithmetic(sample)


def _elementwise_cost(sample: Sample, parameters: int) -> float:
    """The cost of a step's calls and of its passes over the parameters, beyond those of any optimizer."""
    return (3 + len(sample.maps)) * _CALL + 11 * _ELEMENT * parameters


def _rotation_cost(layer: LinearMap, ranks: tuple[int, int]) -> float:
    """The cost of rotating a map's gradient into its basis and back."""
    per_element = 0
    for features, rank in zip((layer.outputs, layer.inputs), ranks, strict=True):
        if rank == features:
            per_element += features
        elif rank:
            per_element += 2 * (rank + _ELEMENT)
    return 2 * layer.outputs * layer.inputs * per_element


def _update_cost(rows: Rows, ranks: tuple[int, int]) -> float:
    """The cost of adding rows to a map's factors, and of their new eigenvectors."""
    total = 0.0
    for side, rank in zip(rows, ranks, strict=True):
        count, features = side.shape
        if rank == features:
            total += (4 + features / 8) * _CALL + count * features**2 + _EIGH * features**3
        elif rank:
            total += 20 * _CALL + features * rank * (8 * count + 40 * rank)
    return total

"""The public family for any ``torch.distributions`` object."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core.errors import ArgumentError, DataError, ShapeError, check_count
from infometric.core.numerics import cast_like, to_float64, upcast
from infometric.geometry.batch_values import function_name
from infometric.geometry.factors import Factor
from infometric.geometry.families.base import Family
from infometric.geometry.families.distributions.flat_families import FlatFamily, flat_family_for
from infometric.geometry.families.distributions.flatten import SharedTensors, flatten_distribution
from infometric.geometry.families.distributions.outcomes import sample, scores_at
from infometric.geometry.families.distributions.support import support_of
from infometric.geometry.families.distributions.validation import check_rebuilt, check_score_mean

_DEFAULT_DRAWS = 512


@dataclass(frozen=True, repr=False)
class Distribution(Family):
    """Any ``torch.distributions`` object as the likelihood, including your own subclasses.

    The object's ``batch_shape`` must be ``(examples, *positions)``: the examples, then any axes along which
    one example has several independent outcomes, such as its tokens.

    Its Fisher information is exact if there is a closed form, as for most of torch's classes, or if it is a
    sum over at most 2,048 outcomes. Otherwise it is a Monte Carlo estimate from sampled outcomes. Those take
    no backward passes through the model, and the error bars include their noise.

    A distribution whose support depends on the model, such as a ``Uniform`` with predicted bounds, has no
    Fisher information, and raises `ModelError`.

    Args:
        function: Builds the distribution from whatever the model returns. If the model returns the
            distribution itself, leave this out, or give the family as ``"distribution"``.
        draws: The number of outcomes to sample at each position, where sampling is needed. At least 64.

    Example:
        Robust regression. The information about the location of a Student's t is ``(df + 1) / (df + 3)``:

        >>> import torch, infometric as im
        >>> family = im.families.Distribution(lambda out: torch.distributions.StudentT(3.0, out[:, 0], 1.0))
        >>> im.fisher(torch.nn.Linear(2, 1), torch.ones(5, 2), family).diagonal()["bias"]
        tensor([0.6667])
    """

    function: Callable[[Any], td.Distribution] | None = None
    _: KW_ONLY
    draws: int = _DEFAULT_DRAWS

    # What one run has learnt from its batches. The methods after `read` see only rows of parameters, so
    # they find their batch's layout, and the checks that it has passed, by the width of a row.
    _flat_families: dict[int, FlatFamily] = field(default_factory=dict, init=False, compare=False)
    _rebuild_checked: set[int] = field(default_factory=set, init=False, compare=False)
    _scores_checked: set[int] = field(default_factory=set, init=False, compare=False)
    _shared: SharedTensors = field(default_factory=set, init=False, compare=False)
    event_ndim = 1

    def __post_init__(self) -> None:
        if not (self.function is None or callable(self.function)):
            raise ArgumentError(
                f"{self.function!r:.60} is not a function.\nGive one from the model's output to the "
                "distribution, such as lambda out: torch.distributions.Laplace(out, 1.0)."
            )
        check_count("draws", self.draws, least=64)

    def distribution_of(self, result: Any) -> td.Distribution:
        """The ``torch.distributions`` object for what the model returned."""
        if self.function is not None:
            if isinstance(result, Tensor):
                result = upcast(result)
            result = self.function(result)
        if not isinstance(result, td.Distribution):
            source = "The model" if self.function is None else "The function"
            raise ShapeError(
                f"{source} returned a {type(result).__name__}, not a torch.distributions object.\nMake one "
                "of the model's output, as im.families.Distribution(lambda out: Laplace(out, 1.0)) does."
            )
        return result

    def read(self, result: Any, batch: Any) -> Tensor:
        """Flatten the distribution's parameters into one row for each position, ``(*batch_shape, width)``."""
        distribution = self.distribution_of(result)
        flattened = flatten_distribution(distribution, self._shared)
        width = flattened.spec.width
        if not width:
            raise ShapeError(
                f"This {type(distribution).__name__} has no tensors along its batch_shape, "
                f"{tuple(distribution.batch_shape)}.\nGive it the examples as the first axis of that."
            )

        free = flattened.free
        if not torch.is_grad_enabled() and width in self._flat_families:
            free = self._flat_families[width].free  # under no_grad, every parameter looks like a constant
        self._flat_families[width] = flat_family_for(flattened.spec, free, self.draws)

        if width not in self._rebuild_checked and check_rebuilt(distribution, flattened):
            self._rebuild_checked.add(width)
        return flattened.rows

    def flat_family(self, event: torch.Size) -> FlatFamily:
        """The family that `read` last chose for rows of the shape ``event``, which is ``(width,)``."""
        return self._flat_families[event[0]]

    def arrange(self, output: Tensor) -> Tensor:
        if output.ndim < 2:
            raise ShapeError(
                "The distribution's batch_shape is empty, so it has no examples.\nGive it the examples as "
                "the first axis of that. Independent(base, n) takes the last n axes away."
            )
        return output

    def check(self, output: Tensor) -> None:
        event = output.shape[1:]
        family = self.flat_family(event)
        family.check(output)

        width = event[0]
        if width not in self._scores_checked and family.free.any() and family.is_sampled(event):
            check_score_mean(family, output)
            self._scores_checked.add(width)

    def rank(self, event: torch.Size) -> int:
        return self.flat_family(event).rank(event)

    def is_sampled(self, event: torch.Size) -> bool:
        return self.flat_family(event).is_sampled(event)

    def factor(self, output: Tensor) -> Factor:
        return self.flat_family(output.shape[1:]).factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        # Which formula applies depends on the parameters that differ, and not on those that require grad.
        changed = (before != after).any(0).cpu()
        spec = self.flat_family(before.shape[1:]).spec
        return flat_family_for(spec, changed, self.draws).divergence(before, after)

    def draw(self, output: Tensor) -> Tensor:
        return sample(self.flat_family(output.shape[1:]).spec, to_float64(output))

    def score(self, output: Tensor, outcome: Tensor) -> Tensor:
        family = self.flat_family(output.shape[1:])
        rows = to_float64(output)
        distribution = family.spec.build(rows)
        outcome_shape = tuple(distribution.event_shape)
        if outcome.numel() != len(output) * math.prod(outcome_shape):
            raise ShapeError(
                f"There are {outcome.numel()} numbers in the labels of {len(output)} positions of {family!r}."
                f"\nGive one outcome of the shape {outcome_shape} per position."
            )

        outcome = cast_like(outcome, rows).reshape(len(output), *outcome_shape)
        if support_of(distribution).check(outcome).all():
            scores = scores_at(family.spec, output, outcome).to(output)
            scores = scores.where(family.free.to(output.device), 0)
            if scores.isfinite().all():
                return scores
        raise DataError(
            f"A label is NaN, or outside or at the edge of the support of {family!r}.\nCorrect it."
        )

    def __repr__(self) -> str:
        arguments = []
        if self.function is not None:
            arguments.append(function_name(self.function))
        if self.draws != _DEFAULT_DRAWS:
            arguments.append(f"draws={self.draws}")
        return f"Distribution({', '.join(arguments)})"

"""The family of any ``torch.distributions`` object."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core.errors import ArgumentError, DataError, ShapeError, check_count
from infometric.core.numerics import cast_like, to_float64, upcast
from infometric.geometry.factors import Factor
from infometric.geometry.families.base import Family
from infometric.geometry.families.distributions.audit import check_rebuilt, check_scores
from infometric.geometry.families.distributions.laws import Law, law_of
from infometric.geometry.families.distributions.outcomes import sample, scores_at
from infometric.geometry.families.distributions.recipes import Shared, take_apart
from infometric.geometry.families.distributions.support import support_of
from infometric.geometry.given import name_of

_DRAWS = 512


@dataclass(frozen=True, repr=False)
class Distribution(Family):
    """Any ``torch.distributions`` object. Its ``batch_shape`` is the examples, and then any positions.

    The information is exact where there is a closed form, or a sum over at most 2,048 outcomes. Otherwise
    outcomes are drawn, which takes no backward pass through the model, and the error bars count that noise.

    Args:
        function: Makes the distribution of whatever the model returns. Leave it out, or give the family as
            ``"distribution"``, if the model returns the distribution itself.
        draws: Outcomes per position, where they have to be drawn.

    Example:
        >>> import torch, infometric as im
        >>> family = im.families.Distribution(lambda out: torch.distributions.StudentT(3.0, out[:, 0], 1.0))
        >>> im.fisher(torch.nn.Linear(2, 1), torch.ones(5, 2), family).diagonal()["bias"]
        tensor([0.6667])
    """

    function: Callable[[Any], td.Distribution] | None = None
    _: KW_ONLY
    draws: int = _DRAWS
    # By the width of their rows: how the last batch was laid out, and which checks have been passed.
    _laws: dict[int, Law] = field(default_factory=dict, init=False, compare=False)
    _passed: set[tuple[str, int]] = field(default_factory=set, init=False, compare=False)
    _shared: Shared = field(default_factory=set, init=False, compare=False)
    event_ndim = 1

    def __post_init__(self) -> None:
        if not (self.function is None or callable(self.function)):
            raise ArgumentError(
                f"{self.function!r:.60} is not a function.\nGive one from the model's output to the "
                "distribution, such as lambda out: torch.distributions.Laplace(out, 1.0)."
            )
        check_count("draws", self.draws, least=64)

    def read(self, result: Any, batch: Any) -> Tensor:
        packed = take_apart(distribution := self._of(result), self._shared)
        width, live = packed.recipe.width, packed.live
        if not width:
            raise ShapeError(
                f"This {type(distribution).__name__} has no tensors along its batch_shape, "
                f"{tuple(distribution.batch_shape)}.\nGive it the examples as the first axis of that."
            )
        if not torch.is_grad_enabled() and width in self._laws:  # all would look like constants
            live = self._laws[width].live
        self._laws[width] = law_of(packed.recipe, live, self.draws)
        if ("rebuilt", width) not in self._passed and check_rebuilt(distribution, packed):
            self._passed.add(("rebuilt", width))
        return packed.rows

    def arrange(self, output: Tensor) -> Tensor:
        if output.ndim < 2:
            raise ShapeError(
                "The distribution's batch_shape is empty, so it has no examples.\nGive it the examples as "
                "the first axis of that. Independent(base, n) takes the last n axes away."
            )
        return output

    def check(self, output: Tensor) -> None:
        law = self._laws[width := output.shape[1]]
        law.check(output)
        if ("scores", width) not in self._passed and law.live.any() and law.sampled(output.shape[1:]):
            check_scores(law, output)
            self._passed.add(("scores", width))

    def rank(self, event: torch.Size) -> int:
        return self._laws[event[0]].rank(event)

    def sampled(self, event: torch.Size) -> bool:
        return self._laws[event[0]].sampled(event)

    def factor(self, output: Tensor) -> Factor:
        return self._laws[output.shape[1]].factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        law = self._laws[before.shape[1]]
        return law_of(law.recipe, (before != after).any(0).cpu(), law.draws).divergence(before, after)

    def draw(self, output: Tensor) -> Tensor:
        return sample(self._laws[output.shape[1]].recipe, to_float64(output))

    def score(self, output: Tensor, outcome: Tensor) -> Tensor:
        law = self._laws[output.shape[1]]
        distribution = law.recipe.build(to_float64(output))
        shape = (len(output), *distribution.event_shape)
        if outcome.numel() != torch.Size(shape).numel():
            raise ShapeError(
                f"There are {outcome.numel()} numbers in the labels of {len(output)} positions of {law!r}.\n"
                f"Give one outcome of the shape {shape[1:]} per position."
            )
        outcome = cast_like(outcome, to_float64(output)).reshape(shape)
        if support_of(distribution).check(outcome).all():
            scores = scores_at(law.recipe, output, outcome).to(output).where(law.live.to(output.device), 0)
            if scores.isfinite().all():
                return scores
        raise DataError(f"A label is NaN, or outside or at the edge of the support of {law!r}.\nCorrect it.")

    def __repr__(self) -> str:
        function = [] if self.function is None else [name_of(self.function)]
        return f"Distribution({', '.join(function + [f'draws={self.draws}'] * (self.draws != _DRAWS))})"

    def _of(self, result: Any) -> td.Distribution:
        """The distribution for what the model returned."""
        if self.function is not None:
            result = self.function(upcast(result) if isinstance(result, Tensor) else result)
        if not isinstance(result, td.Distribution):
            raise ShapeError(
                f"{'The model' if self.function is None else 'The function'} returned a "
                f"{type(result).__name__}, not a torch.distributions object.\nMake one of the model's "
                "output, as im.families.Distribution(lambda out: Laplace(out, 1.0)) does."
            )
        return result

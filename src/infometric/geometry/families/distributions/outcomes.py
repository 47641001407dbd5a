"""Expectations over a distribution's outcomes: by a sum over all that matter, and otherwise by draws."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core.errors import ModelError
from infometric.core.graph import float64_variable
from infometric.core.memory import tile_size
from infometric.core.numerics import to_float64
from infometric.geometry.families.distributions.recipes import Recipe
from infometric.geometry.families.distributions.support import finite_support, support_of

_COUNTS = (32, 128, 512, 2048)  # how many to sum over; the last is also the limit for a finite support
_MISSED = 1e-9  # the probability that a sum may leave out


@dataclass(frozen=True)
class Outcomes:
    """``S`` outcomes for each of ``n`` rows, so that an expectation is a sum with the ``weights``.

    Attributes:
        index: Which of all the rows these are.
        rows: Their numbers in float64, ``(n, width)``.
        values: ``(S, n, *event)``.
        weights: ``(S, n)``.
        drawn: Whether they are independent draws, so that the sum is an estimate.
    """

    recipe: Recipe
    index: Tensor
    rows: Tensor
    values: Tensor
    weights: Tensor
    drawn: bool

    def log_probs(self, rows: Tensor) -> Tensor:
        """``(S, n)`` under the distributions of ``rows``, these or others."""
        return log_probs_of(self.recipe, rows, self.values)

    def scores(self, live: Tensor) -> Tensor:
        """``(n, S, live numbers)``."""
        flat = scores_at(self.recipe, self.rows.repeat(len(self.values), 1), self.values.flatten(0, 1))
        scores = flat[:, live.to(flat.device)].reshape(*self.weights.shape, -1)
        return scores.where(self.weights[..., None] != 0, 0).transpose(0, 1)


def outcomes_of(recipe: Recipe, rows: Tensor, draws: int) -> Iterator[Outcomes]:
    """Outcomes for all ``rows``, a few at a time. Draws use torch's global random state."""
    rows = to_float64(rows)
    left = torch.arange(len(rows), device=rows.device)

    def chunks(count: int) -> tuple[Tensor, ...]:
        return left.split(max(1, tile_size(rows.device) // (count * rows.shape[1]))) if len(left) else ()

    for support in _candidates(recipe.build(rows), rows):
        short = [left[:0]]
        for index in chunks(len(support)):
            values, probs = _probabilities(recipe, rows[index], support)
            if (whole := (probs.sum(0) - 1).abs() < _MISSED).any():
                yield Outcomes(
                    recipe, index[whole], rows[index[whole]], values[:, whole], probs[:, whole], False
                )
            short.append(index[~whole])
        left = torch.cat(short)
    for index in chunks(draws):
        yield Outcomes(recipe, index, rows[index], *_draw(recipe, rows[index], draws), True)


def scores_at(recipe: Recipe, rows: Tensor, outcomes: Tensor) -> Tensor:
    """The gradient of each outcome's log-probability by its row, in float64."""
    with float64_variable(rows) as point, _requiring_methods(recipe):
        log_probs = recipe.build(point).log_prob(outcomes.clone())  # a copy is no inference tensor
        return (
            torch.autograd.grad(log_probs.sum(), point)[0] if log_probs.requires_grad else 0 * point.detach()
        )


def sample(recipe: Recipe, rows: Tensor) -> Tensor:
    """One outcome for each row."""
    with _requiring_methods(recipe):
        outcomes: Tensor = recipe.build(rows).sample()
    return outcomes


def _candidates(distribution: td.Distribution, like: Tensor) -> list[Tensor]:
    """Sets of outcomes that may hold all of the probability, the smallest first."""
    if (outcomes := finite_support(distribution, _COUNTS[-1])) is not None:
        return [outcomes]
    if not (support := support_of(distribution)).is_discrete or distribution.event_shape:
        return []
    least = torch.as_tensor(getattr(support, "lower_bound", 0), device=like.device).min()
    return [least + torch.arange(size, dtype=like.dtype, device=like.device) for size in _COUNTS]


def _probabilities(recipe: Recipe, rows: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Outcomes ``(S, n, *event)`` and their probabilities.

    A user's ``log_prob`` may raise outside its support, so there a valid outcome stands in, with no weight.
    """
    values = candidates[:, None].expand(-1, len(rows), *candidates.shape[1:])
    inside = torch.ones(values.shape[:2], dtype=torch.bool, device=rows.device)
    if any(part.copied for part in recipe.within()) and candidates.ndim == 1:
        inside &= support_of(recipe.build(rows)).check(values)
        values = values.where(inside, candidates[inside.int().argmax(0)])
    return values, log_probs_of(recipe, rows, values).exp().nan_to_num(0).where(inside, 0)


def _draw(recipe: Recipe, rows: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """Outcomes and weights. A mixture's rare components are drawn more often, and weigh that much less."""
    source = rows
    if recipe.kind is td.MixtureSameFamily:
        components = recipe.parts["mixture_distribution"].width
        evened = (rows[:, :components].softmax(1) + 1 / components).log()
        source = torch.cat([evened, rows[:, components:]], 1)
    values = sample(recipe, source.repeat(draws, 1)).unflatten(0, (draws, len(rows)))
    if source is rows:
        return values, rows.new_full((draws, len(rows)), 1 / draws)
    return values, (log_probs_of(recipe, rows, values) - log_probs_of(recipe, source, values)).exp() / draws


def log_probs_of(recipe: Recipe, rows: Tensor, values: Tensor) -> Tensor:
    """Of outcomes ``(S, n, *event)``. They get one batch axis, as a user's class is likeliest to expect."""
    with _requiring_methods(recipe):
        flat: Tensor = recipe.build(rows.repeat(len(values), 1)).log_prob(values.flatten(0, 1))
    return flat.view(values.shape[:2])


@contextmanager
def _requiring_methods(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise ModelError(
            f"This {recipe.kind.__name__} cannot be sampled, or has no log_prob with a gradient.\nGive it "
            "both. A transform needs an inverse and its log_abs_det_jacobian."
        ) from error

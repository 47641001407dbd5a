"""Check once a run what is taken on trust of a distribution: that it was rebuilt, and is what it samples."""

import inspect

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core.errors import InfometricError, ModelError
from infometric.core.graph import float64_variable
from infometric.core.numerics import cast_like, to_float64
from infometric.core.random import as_global_rng, keyed_generator
from infometric.geometry.families.distributions.laws import Law
from infometric.geometry.families.distributions.outcomes import log_probs_of, outcomes_of, sample
from infometric.geometry.families.distributions.recipes import Packed, Recipe, unreadable

_ROUNDING = 0.02  # of a log-probability in half precision
_ROWS, _DRAWS = 8, 2048
_SURE = 7  # standard errors


def check_rebuilt(original: td.Distribution, packed: Packed) -> bool:
    """Refuse a recipe with copied parts that does not give the original. False if the rows cannot tell."""
    if not any(part.copied for part in packed.recipe.within()):
        return True
    rows = to_float64(packed.rows.detach()).reshape(-1, packed.recipe.width)
    if not len(rows) or rows.isnan().any():
        return False
    try:
        with as_global_rng(keyed_generator(packed.rows.device, 0)):
            outcomes = sample(packed.recipe, rows)
        found = log_probs_of(packed.recipe, rows, outcomes[None])[0]
        mixes = _mixes_rows(packed.recipe, rows[:_ROWS], outcomes[:_ROWS])
        own = cast_like(outcomes, packed.rows) if outcomes.is_floating_point() else outcomes
        own = own.to(packed.rows.device).reshape(original.batch_shape + original.event_shape)
        expected = to_float64(original.log_prob(own).detach()).reshape(found.shape)
    except InfometricError:
        raise
    except Exception as error:
        raise unreadable(original, f"a copy in float64 raised {error!r:.200}") from error
    if found.requires_grad:
        raise unreadable(original, "it has learnt parameters of its own")
    if mixes:
        raise unreadable(original, "one position's log_prob depends on the numbers of another")
    # Some outcomes may have rounded to the edge of their range, as a tanh's do.
    if 2 * (torch.isclose(found, expected, _ROUNDING, _ROUNDING) | ~expected.isfinite()).sum() < len(rows):
        raise unreadable(original, "a copy gives other log-probabilities")
    return True


def check_scores(law: Law, rows: Tensor) -> None:
    """Refuse a distribution whose score does not have the mean zero, as every regular one's does."""
    if not all(map(_keeps_its_arguments, law.recipe.within())):
        return
    total, variance = torch.zeros(2, int(law.live.sum()), dtype=torch.float64, device="cpu")
    with as_global_rng(keyed_generator(rows.device, 0)):
        for some in outcomes_of(law.recipe, rows[:_ROWS], _DRAWS):
            if some.drawn:
                terms = (some.scores(law.live) * some.weights.T[..., None]).flatten(0, 1).cpu()
                total, variance = total + terms.sum(0), variance + terms.square().sum(0)
    if (total.abs() > _SURE * variance.sqrt() + 1e-9).any():
        raise ModelError(
            f"The score of {law!r} does not average to zero over its own draws. Its support moves with the "
            "output, so that it has no Fisher information; or log_prob is not the density of sample; or the "
            "draws miss rare outcomes.\nCheck those, and bound parameters that are extreme."
        )


def _mixes_rows(recipe: Recipe, rows: Tensor, outcomes: Tensor) -> bool:
    """As a mean over all entries of a shared tensor does, once each row has its own copy of that."""
    with float64_variable(rows.repeat(2, 1)) as point:
        first = recipe.build(point).log_prob(torch.cat([outcomes, outcomes]))[: len(rows)].sum()
        slopes = torch.autograd.grad(first, point)[0] if first.requires_grad else torch.zeros_like(point)
    return bool(slopes[len(rows) :].nan_to_num(0).any())


def _keeps_its_arguments(recipe: Recipe) -> bool:
    """Whether its tensors can be taken for free. A class may also keep some that it has normalised."""
    own = recipe.copied and issubclass(recipe.kind, td.Distribution)
    return not own or recipe.parts.keys() <= inspect.signature(recipe.kind).parameters.keys()

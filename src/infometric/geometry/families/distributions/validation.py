"""Two checks, made once in a run, of what the library has to assume about a user's distribution.

The library flattens a batch of distributions into a *row* of parameters for each, and a *spec* that builds
them again. Transforms, and classes with their own density or sampler, are *cloned*: rebuilt from their
attributes, without the constructor.

`check_rebuilt` tests that this has lost nothing. `check_score_mean` tests that the ``log_prob`` is the
density of the ``sample``, on a support that is fixed.
"""

import inspect

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core.errors import InfometricError, ModelError
from infometric.core.graph import float64_variable
from infometric.core.numerics import cast_like, to_float64
from infometric.core.random import as_global_rng, keyed_generator
from infometric.geometry.families.distributions.flat_families import FlatFamily
from infometric.geometry.families.distributions.flatten import Flattened, rebuild_error
from infometric.geometry.families.distributions.outcomes import log_probs_of, sample, weighted_outcomes
from infometric.geometry.families.distributions.spec import ConstructorSpec

_LOG_PROB_TOLERANCE = 0.02  # allows for an original in half precision
_CHECKED_ROWS = 8
_SCORE_DRAWS = 2048
_MAX_Z_SCORE = 7  # how many standard errors the mean score may be from zero


def check_rebuilt(original: td.Distribution, flattened: Flattened) -> bool:
    """Raise `ModelError` unless a distribution with cloned parts behaves as the original does.

    Returns:
        False if the rows are empty or have NaN, so that the check must be repeated on another batch.
    """
    spec = flattened.spec
    if not spec.has_clones:
        return True
    rows = to_float64(flattened.rows.detach()).reshape(-1, spec.width)
    if len(rows) == 0 or rows.isnan().any():
        return False

    try:
        with as_global_rng(keyed_generator(flattened.rows.device, 0)):
            outcomes = sample(spec, rows)
        log_probs = log_probs_of(spec, rows, outcomes[None])[0]
        mixes_rows = _mixes_rows(spec, rows[:_CHECKED_ROWS], outcomes[:_CHECKED_ROWS])
        expected = _original_log_probs(original, outcomes, flattened.rows).reshape(log_probs.shape)
    except InfometricError:
        raise
    except Exception as error:
        raise rebuild_error(original, f"a copy in float64 raised {error!r:.200}") from error

    if log_probs.requires_grad:  # though the rows were detached
        raise rebuild_error(original, "it has learnt parameters of its own")
    if mixes_rows:
        raise rebuild_error(original, "one position's log_prob depends on the numbers of another")

    # Only half need to agree: in the original's dtype, some outcomes may round to the edge of their range,
    # as those of a tanh do.
    close = torch.isclose(log_probs, expected, rtol=_LOG_PROB_TOLERANCE, atol=_LOG_PROB_TOLERANCE)
    agreeing_count = (close | ~expected.isfinite()).sum()
    if 2 * agreeing_count < len(rows):
        raise rebuild_error(original, "a copy gives other log-probabilities")
    return True


def check_score_mean(family: FlatFamily, rows: Tensor) -> None:
    """Raise `ModelError` if the scores of sampled outcomes fail a z-test for the mean zero.

    A score is the gradient of an outcome's log-probability with respect to the parameters.
    """
    if not all(_stores_only_arguments(spec) for spec in family.spec.walk()):
        return

    total = torch.zeros(int(family.free.sum()), dtype=torch.float64, device="cpu")
    variance = torch.zeros_like(total)
    with as_global_rng(keyed_generator(rows.device, 0)):
        for outcomes in weighted_outcomes(family.spec, rows[:_CHECKED_ROWS], _SCORE_DRAWS):
            if outcomes.sampled:
                terms = (outcomes.scores(family.free) * outcomes.weights.T[..., None]).flatten(0, 1).cpu()
                total = total + terms.sum(0)
                variance = variance + terms.square().sum(0)

    if (total.abs() > _MAX_Z_SCORE * variance.sqrt() + 1e-9).any():
        raise ModelError(
            f"The score of {family!r} does not average to zero over its own draws. Its support moves with "
            "the output, so that it has no Fisher information; or log_prob is not the density of sample; or "
            "the draws miss rare outcomes.\nCheck those, and bound parameters that are extreme."
        )


def _original_log_probs(original: td.Distribution, outcomes: Tensor, like: Tensor) -> Tensor:
    """Evaluate the user's object in the dtype and on the device of ``like``, and return float64."""
    outcomes = cast_like(outcomes, like) if outcomes.is_floating_point() else outcomes.to(like.device)
    outcomes = outcomes.reshape(original.batch_shape + original.event_shape)
    return to_float64(original.log_prob(outcomes).detach())


def _mixes_rows(spec: ConstructorSpec, rows: Tensor, outcomes: Tensor) -> bool:
    """Whether one row's log-probability depends on the parameters of another.

    A learnt tensor that all examples share is copied into every row. A class that reduces over the whole of
    that tensor, as ``.mean()`` does, then mixes the rows.
    """
    row_count = len(rows)
    # With every row present twice, the first half's log-probabilities must have no gradient in the second.
    with float64_variable(rows.repeat(2, 1)) as point:
        first_half = spec.build(point).log_prob(torch.cat([outcomes, outcomes]))[:row_count].sum()
        if not first_half.requires_grad:
            return False
        (gradient,) = torch.autograd.grad(first_half, point)
    return bool(gradient[row_count:].nan_to_num(0).any())


def _stores_only_arguments(spec: ConstructorSpec) -> bool:
    """Whether all of an object's tensors are arguments of its constructor, and so can vary independently.

    A class may also store derived tensors, such as ``p`` and ``1 - p``. The score with respect to one of
    those alone need not have the mean zero.
    """
    if not spec.cloned or not issubclass(spec.cls, td.Distribution):
        return True
    return spec.children.keys() <= inspect.signature(spec.cls).parameters.keys()

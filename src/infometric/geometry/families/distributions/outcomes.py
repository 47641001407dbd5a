"""Expectations over a distribution's outcomes: an exact sum where they are few, and otherwise Monte Carlo.

A *row* holds the ``width`` parameters of one distribution, which a `ConstructorSpec` builds from it. An
outcome's *score* is the gradient of its log-probability with respect to the row.

Shapes here: ``n`` rows, and ``S`` outcomes of the shape ``event`` for each.
"""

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
from infometric.geometry.families.distributions.spec import ConstructorSpec
from infometric.geometry.families.distributions.support import finite_support, support_of

_MAX_SUMMED = 2048  # the most outcomes that are summed over
_TRUNCATIONS = (32, 128, 512, _MAX_SUMMED)  # how many values of an unbounded count to try, in turn
_MAX_MISSED_MASS = 1e-9  # the probability that a truncated sum may leave out


@dataclass(frozen=True)
class WeightedOutcomes:
    """Outcomes for some rows, such that ``E f(y)`` is the sum of ``weights * f(values)`` over axis 0.

    Attributes:
        spec: Builds the distribution from rows.
        index: The indices of these rows among all rows, ``(n,)``.
        rows: Their parameters in float64, ``(n, width)``.
        values: The outcomes, ``(S, n, *event)``.
        weights: Probabilities, or Monte Carlo weights, ``(S, n)``.
        sampled: Whether the outcomes are independent samples, so that the sum is only an estimate.
    """

    spec: ConstructorSpec
    index: Tensor
    rows: Tensor
    values: Tensor
    weights: Tensor
    sampled: bool

    def log_probs(self, rows: Tensor) -> Tensor:
        """The outcomes' log-probabilities ``(S, n)`` under any parameters ``(n, width)``."""
        return log_probs_of(self.spec, rows, self.values)

    def scores(self, free: Tensor) -> Tensor:
        """The outcomes' scores ``(n, S, r)``, for the r parameters where the mask ``free`` is True."""
        scores = scores_at(self.spec, self.rows.repeat(len(self.values), 1), self.values.flatten(0, 1))
        scores = scores[:, free.to(scores.device)].reshape(*self.weights.shape, -1)
        # An impossible outcome may have a NaN score.
        return scores.where(self.weights[..., None] != 0, 0).transpose(0, 1)


def weighted_outcomes(spec: ConstructorSpec, rows: Tensor, draws: int) -> Iterator[WeightedOutcomes]:
    """Yield outcomes for all the ``rows``, a group of rows at a time.

    Each row gets the smallest set of outcomes that holds all of its probability. A row that has no such set
    gets ``draws`` samples, from torch's global random state.
    """
    rows = to_float64(rows)
    remaining = torch.arange(len(rows), device=rows.device)

    for candidates in _candidate_supports(spec.build(rows), rows):
        uncovered = [remaining[:0]]
        for index in _tiles(remaining, rows, len(candidates)):
            values, probs = _enumerate_outcomes(spec, rows[index], candidates)
            covered = (probs.sum(0) - 1).abs() < _MAX_MISSED_MASS
            if covered.any():
                done = index[covered]
                yield WeightedOutcomes(
                    spec, done, rows[done], values[:, covered], probs[:, covered], sampled=False
                )
            uncovered.append(index[~covered])
        remaining = torch.cat(uncovered)

    for index in _tiles(remaining, rows, draws):
        values, weights = _sample_outcomes(spec, rows[index], draws)
        yield WeightedOutcomes(spec, index, rows[index], values, weights, sampled=True)


def scores_at(spec: ConstructorSpec, rows: Tensor, outcomes: Tensor) -> Tensor:
    """The gradient of each outcome's log-probability with respect to its row: float64 ``(n, width)``."""
    with float64_variable(rows) as point, _explain_missing_methods(spec):
        # The outcomes may have been made under inference_mode. Autograd can save only a clone of those.
        log_probs = spec.build(point).log_prob(outcomes.clone())
        if not log_probs.requires_grad:
            return 0 * point.detach()
        return torch.autograd.grad(log_probs.sum(), point)[0]


def log_probs_of(spec: ConstructorSpec, rows: Tensor, values: Tensor) -> Tensor:
    """The log-probabilities ``(S, n)`` of outcomes ``(S, n, *event)``."""
    # With a single batch axis, a user's log_prob needs no broadcasting.
    with _explain_missing_methods(spec):
        log_probs: Tensor = spec.build(rows.repeat(len(values), 1)).log_prob(values.flatten(0, 1))
    return log_probs.view(values.shape[:2])


def sample(spec: ConstructorSpec, rows: Tensor) -> Tensor:
    """Sample one outcome for each row, from torch's global random state."""
    with _explain_missing_methods(spec):
        outcomes: Tensor = spec.build(rows).sample()
    return outcomes


def _tiles(index: Tensor, rows: Tensor, outcome_count: int) -> tuple[Tensor, ...]:
    """Split indices of ``rows`` into groups whose scores, at ``outcome_count`` a row, fit in `tile_size`."""
    if len(index) == 0:
        return ()
    rows_per_tile = tile_size(rows.device) // (outcome_count * rows.shape[1])
    return torch.split(index, max(1, rows_per_tile))


def _candidate_supports(distribution: td.Distribution, like: Tensor) -> list[Tensor]:
    """Sets of outcomes ``(S, *event)`` that may hold all of the probability, the smallest first."""
    outcomes = finite_support(distribution, _MAX_SUMMED)
    if outcomes is not None:
        return [outcomes]

    support = support_of(distribution)
    if not support.is_discrete or distribution.event_shape:
        return []
    lowest = torch.as_tensor(getattr(support, "lower_bound", 0), device=like.device).min()
    return [lowest + torch.arange(size, dtype=like.dtype, device=like.device) for size in _TRUNCATIONS]


def _enumerate_outcomes(spec: ConstructorSpec, rows: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """The candidates for each row, ``(S, n, *event)``, and their probabilities ``(S, n)``."""
    values = candidates[:, None].expand(-1, len(rows), *candidates.shape[1:])
    in_support = torch.ones(values.shape[:2], dtype=torch.bool, device=rows.device)
    if spec.has_clones and candidates.ndim == 1:
        # A user's log_prob may raise outside its support. Evaluate a valid outcome there, with no weight.
        in_support &= support_of(spec.build(rows)).check(values)
        first_valid = candidates[in_support.int().argmax(0)]
        values = values.where(in_support, first_valid)
    probs = log_probs_of(spec, rows, values).exp().nan_to_num(0)
    return values, probs.where(in_support, 0)


def _sample_outcomes(spec: ConstructorSpec, rows: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """Sampled outcomes ``(draws, n, *event)`` and their Monte Carlo weights ``(draws, n)``."""
    if spec.cls is not td.MixtureSameFamily:
        return _sample_repeatedly(spec, rows, draws), rows.new_full((draws, len(rows)), 1 / draws)

    # Importance sampling, so that a mixture's rare components are seen. The proposal averages the mixture's
    # weights, whose logits begin the row, with uniform ones.
    component_count = spec.children["mixture_distribution"].width
    proposal_logits = (rows[:, :component_count].softmax(1) + 1 / component_count).log()
    proposal = torch.cat([proposal_logits, rows[:, component_count:]], 1)
    values = _sample_repeatedly(spec, proposal, draws)
    log_ratios = log_probs_of(spec, rows, values) - log_probs_of(spec, proposal, values)
    return values, log_ratios.exp() / draws


def _sample_repeatedly(spec: ConstructorSpec, rows: Tensor, draws: int) -> Tensor:
    outcomes = sample(spec, rows.repeat(draws, 1))
    return torch.unflatten(outcomes, 0, (draws, len(rows)))


@contextmanager
def _explain_missing_methods(spec: ConstructorSpec) -> Iterator[None]:
    """Turn a distribution's ``NotImplementedError`` into an error that says what it needs."""
    try:
        yield
    except NotImplementedError as error:
        raise ModelError(
            f"This {spec.cls.__name__} cannot be sampled, or has no log_prob with a gradient.\nGive it "
            "both. A transform needs an inverse and its log_abs_det_jacobian."
        ) from error

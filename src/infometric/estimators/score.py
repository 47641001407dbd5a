"""`Score`: the Monte Carlo estimate of the Fisher, from labels that are drawn from the model.

A label's *score* is the gradient of its log-likelihood with respect to the model's output. A *row* is one
prediction, such as a token's, and ``event`` is the shape of its output (see `positions`). The *family* is the
kind of distribution that the output describes, such as categorical for logits.

A *surprise* is a draw that goes against the odds: of an unlikely class, or not of a likely one. Those carry
most of a classifier's information, so the error bars need enough of them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from infometric.core.errors import check_count
from infometric.core.numerics import to_float64
from infometric.core.random import as_global_rng
from infometric.core.wording import Phrase
from infometric.estimators.base import Assessment, Direction, Directions, Estimator, Step
from infometric.estimators.positions import RowVectors
from infometric.estimators.tally import Tally
from infometric.geometry.families.discrete import Categorical

_MAX_DEVIATIONS = 4  # standard deviations, by which the squared scores may miss their expected sum
_MIN_EFFECTIVE_DRAWS = 50
_MIN_SURPRISES = 10  # for each class, or the error bars of that class's weights would be too small
_MONITORED_CLASSES = 64


@dataclass(frozen=True)
class Score(Estimator):
    """The usual estimate, and Soen and Sun's first: squared gradients at labels drawn from the model.

    It is unbiased, but a confident model rarely draws the labels that carry its information. If too few of
    the draws were informative, the result has no error bars, and its notes say why.

    Args:
        samples: The number of labels to draw for each position. Each takes a backward pass.
    """

    samples: int = 1

    def __post_init__(self) -> None:
        check_count("samples", self.samples)

    def directions(self, step: Step) -> Directions:
        return Directions(self.samples, (self._direction(step) for _ in range(self.samples)))

    def assess(self, tally: Tally) -> Assessment:
        reason = _why_uninformative(tally)
        if reason is None:
            return Assessment()
        note = Phrase(
            "Too few of Score's draws were informative to support error bars: {reason}. The estimate may be "
            "far off. Use {probe}, or more {samples}.",
            reason=reason,
        )
        return Assessment(has_error=False, notes=(note,), warn=True)

    def _direction(self, step: Step) -> Direction:
        scores = (self._draw_scores(step, rows) for rows in step.positions.chunks())
        # Var(g^2) <= E g^4. The sample variance would be tighter, but is too low just when it matters.
        return Direction(step.positions.assemble(scores, keep_bfloat16=True), noise=1.0)

    def _draw_scores(self, step: Step, rows: Tensor) -> RowVectors:
        """Draw a label at each row, and return the log-likelihood's gradient with respect to the output."""
        outputs = step.positions.at(rows)
        with as_global_rng(step.generator):
            scores = step.family.score(outputs, step.family.draw(outputs))
            traces = step.positions.apply_weights(rows, step.family.trace(outputs), power=1)

        record_scores(step.tally, step.positions.apply_weights(rows, scores), traces)
        if isinstance(step.family, Categorical):
            _record_surprises(step.tally, scores)
        return rows, scores / math.sqrt(self.samples)


def record_scores(tally: Tally, scores: Tensor, traces: Tensor) -> None:
    """Add to the tally what `Score.assess` judges by.

    Args:
        tally: The run's counts.
        scores: The drawn scores in output space, ``(N, *event)``.
        traces: Their expected squared norms, ``(N,)``.
    """
    squared_norms = to_float64(scores.reshape(len(scores), -1).square().sum(1))
    powers = torch.stack([to_float64(traces), squared_norms, squared_norms**2, squared_norms**4])
    expected, squared, fourth, eighth = powers.sum(1).tolist()
    tally.expected_score_squared += expected
    tally.score_squared += squared
    tally.score_fourth += fourth
    tally.score_eighth += eighth


def _record_surprises(tally: Tally, scores: Tensor) -> None:
    """Count the surprising draws of each class, or of evenly spaced classes if there are very many.

    A class's score is its indicator less its probability. So a magnitude of a half or more means that an
    unlikely class was drawn, or that a likely one was not.
    """
    stride = math.ceil(scores.shape[1] / _MONITORED_CLASSES)
    is_surprise = scores[:, ::stride].abs() >= 0.5
    for index, count in enumerate(is_surprise.sum(0).tolist()):
        tally.surprises[str(index)] += count


def _why_uninformative(tally: Tally) -> str | None:
    """The reason why a run's draws cannot support error bars; None if they can."""
    # Draws that all hit the likeliest label agree with each other, but not with the closed form.
    deviation = abs(tally.score_squared - tally.expected_score_squared)
    if not deviation <= _MAX_DEVIATIONS * math.sqrt(tally.score_fourth):
        return "they missed the rare labels that carry most of the information"

    # Kish's effective sample size, for the sum of fourth powers that the variance is estimated from.
    effective_draws = 0.0
    if tally.score_eighth:
        effective_draws = tally.score_fourth / tally.score_eighth * tally.score_fourth
    if effective_draws < _MIN_EFFECTIVE_DRAWS:
        return f"the variance rests on about {effective_draws:.0f} of them"

    unsurprising_classes = sum(count < _MIN_SURPRISES for count in tally.surprises.values())
    if 10 * unsurprising_classes > len(tally.surprises):  # more than a tenth of the monitored classes
        return "for some classes, next to none went against the odds"
    return None

"""Estimators that square the gradient of the log-likelihood at a label, drawn or observed."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, DataError, ShapeError, check_count
from infometric.core.numerics import to_float64
from infometric.core.random import as_global_rng
from infometric.core.wording import Phrase
from infometric.estimators.base import Assessment, Direction, Directions, Estimator, Step, Tally
from infometric.estimators.positions import Piece
from infometric.geometry.families.discrete import Categorical
from infometric.geometry.families.heads import Heads
from infometric.model.roles import IGNORED

_ENOUGH_DRAWS = 50
_ENOUGH_SURPRISES = 10  # for each class, or its own weights' bars would be too small
_WATCHED_CLASSES = 64


@dataclass(frozen=True)
class Score(Estimator):
    """The usual estimate, and Soen and Sun's first: squared gradients at labels drawn from the model.

    It is unbiased, but a confident model rarely draws the labels that carry its information. When too
    few draws did, the result has no error bars and says why.

    Args:
        samples: Labels per position, each of which takes a backward pass.
    """

    samples: int = 1

    def __post_init__(self) -> None:
        check_count("samples", self.samples)

    def directions(self, step: Step) -> Directions:
        def draw(rows: Tensor) -> Piece:
            outputs = step.positions.at(rows)
            with as_global_rng(step.generator):
                scores = step.family.score(outputs, step.family.draw(outputs))
                traces = step.positions.weigh(rows, step.family.trace(outputs), 1)
            record_draws(step.tally, step.positions.weigh(rows, scores), traces)
            if isinstance(step.family, Categorical):
                _record_surprises(step.tally, scores)
            return rows, scores / math.sqrt(self.samples)

        # Var(g^2) <= E g^4. The sample variance would be tighter, but errs low when it matters.
        directions = (
            Direction(step.positions.assemble(map(draw, step.positions.chunks()), seed=True), noise=1.0)
            for _ in range(self.samples)
        )
        return Directions(self.samples, directions)

    def assess(self, tally: Tally) -> Assessment:
        second, fourth = tally["score^4"], tally["score^8"]
        effective = second / fourth * second if fourth else 0.0
        # Draws that all hit the likeliest label agree with each other, but not with the closed form.
        representative = abs(tally["score^2"] - tally["expected score^2"]) <= 4 * math.sqrt(second)
        scarce = [count < _ENOUGH_SURPRISES for key, count in tally.items() if key.startswith("surprises/")]
        if not representative:
            reason = "they missed the rare labels that carry most of the information"
        elif effective < _ENOUGH_DRAWS:
            reason = f"the variance rests on about {effective:.0f} of them"
        elif 10 * sum(scarce) > len(scarce):
            reason = "for some classes, next to none went against the odds"
        else:
            return Assessment()
        note = Phrase(
            "Too few of Score's draws were informative to support error bars: {reason}. The estimate may be "
            "far off. Use {probe}, or more {samples}.",
            reason=reason,
        )
        return Assessment(has_error=False, notes=(note,), warn=True)


def record_draws(tally: Tally, scores: Tensor, traces: Tensor) -> None:
    """Count what `Score.assess` judges by: drawn scores ``(N, *event)``, and their expected squares."""
    sizes = to_float64(scores.reshape(len(scores), -1).square().sum(1))
    sums = torch.stack([to_float64(traces), sizes, sizes**2, sizes**4]).sum(1).tolist()
    for key, value in zip(["expected score^2", "score^2", "score^4", "score^8"], sums, strict=True):
        tally[key] += value


def _record_surprises(tally: Tally, scores: Tensor) -> None:
    """Count for each class, or for some of very many, the draws that went against its odds."""
    watched = scores[:, :: math.ceil(scores.shape[1] / _WATCHED_CLASSES)]
    for number, count in enumerate((watched.abs() >= 0.5).sum(0).tolist()):
        tally[f"surprises/{number}"] += count


@dataclass(frozen=True, repr=False)
class Empirical(Estimator):
    """The "empirical Fisher": squared gradients at the data's own labels. It is biased.

    Args:
        labels: A function from a batch to its labels. By default they are a mapping's ``labels`` or a
            tuple's second item. For a causal language model they are shifted as its loss would. For several
            heads, the function returns a mapping.
    """

    labels: Callable[[Any], Tensor | Mapping[Any, Tensor]] | None = None

    def __post_init__(self) -> None:
        if not (self.labels is None or callable(self.labels)):
            raise ArgumentError(
                "labels must be a function of the batch.\nPut the labels in the batches, as (inputs, labels)."
            )

    def directions(self, step: Step) -> Directions:
        labels = self._find(step)

        def score(rows: Tensor) -> Iterator[Piece]:
            if isinstance(labels, dict):
                own: Any = {key: head[rows] for key, head in labels.items()}
            else:
                indices = step.family.event_ndim and labels.ndim == 1 and not labels.is_floating_point()
                rows = rows[labels[rows].long() != IGNORED] if indices else rows
                own = labels[rows]
            if len(rows):
                yield rows, step.family.score(step.positions.at(rows), own)

        vector = step.positions.assemble(piece for rows in step.positions.chunks() for piece in score(rows))
        return Directions(1, iter([Direction(vector)]))

    def assess(self, tally: Tally) -> Assessment:
        note = Phrase(
            "The empirical Fisher is a biased estimate of the Fisher, and more data does not remove the "
            "bias, so it has no error bars. Use {probe} for the Fisher itself."
        )
        return Assessment(has_error=False, notes=(note,))

    def __repr__(self) -> str:
        return "Empirical()"

    def _find(self, step: Step) -> Tensor | dict[Any, Tensor]:
        found = (self.labels or step.output.labelling.find)(step.batch)
        if found is None:
            raise DataError(
                "Empirical needs labels, and the batch has none.", remedy=Phrase("{give_labels}.")
            )
        if isinstance(found, Mapping) and isinstance(step.family, Heads):
            return {key: _by_position(step, labels) for key, labels in found.items()}
        return _by_position(step, found)


def _by_position(step: Step, found: Any) -> Tensor:
    """Labels on the CPU, with one row per position."""
    shape = step.positions.mask.shape
    labels = step.output.labelling.line_up(
        torch.as_tensor(found, device="cpu"), step.batch, shape[1]
    ).detach()
    if labels.shape[:1] != shape[:1] or labels.numel() % shape.numel():
        raise ShapeError(
            f"The labels have the shape {tuple(labels.shape)}, but the output has {shape[0]} examples of "
            f"{shape[1]} positions.\nGive one label per position."
        )
    if labels.numel() > shape.numel() and labels.ndim > step.family.event_ndim > 0:
        labels = step.family.arrange(labels)  # probabilities, laid out like the output
    return labels.reshape(shape.numel(), -1).squeeze(1)

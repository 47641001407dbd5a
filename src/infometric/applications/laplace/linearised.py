"""The covariance of a linearised model's outputs, for any number of priors at once.

The shapes have B examples, K outputs (a backward pass each), and D priors.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from infometric.applications.inverse import inverse_grams
from infometric.core.numerics import upcast
from infometric.engine.engine import Engine
from infometric.geometry.families.discrete import Categorical
from infometric.geometry.predictive import leading_classes
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.schedules.base import StepWithGraph

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LinearisedModel:
    """A model, linearised in the parameters of its Fisher.

    Attributes:
        engine: Runs the model.
        metric: The Fisher.
        max_classes: How many of a position's likeliest classes a covariance covers.
        notes: What the user must know about the covariances so far.
    """

    engine: Engine
    metric: BlockDiagonal
    max_classes: int
    notes: list[str] = field(default_factory=list)

    def moments(self, step: StepWithGraph, prior: float) -> tuple[Tensor, Tensor]:
        """A batch's outputs ``(B, *positions, C)``, and their covariances ``(B, *positions, K, K)``."""
        shape = step.output.position_shape
        mean = upcast(step.output.values.detach()).reshape(*shape, *step.positions.event)
        if not step.family.event_ndim:  # the last axis of the positions takes the place of the classes
            shape = shape[: max(1, len(shape) - 1)]

        table = mean.reshape(step.examples, shape[1:].numel(), -1)
        covered = self._covered(table)
        covariances = [
            self._covariances(step, position * table.shape[2] + covered[:, position], [prior])[0]
            for position in range(table.shape[1])
        ]
        return mean, torch.stack(covariances, 1).reshape(*shape, *covariances[0].shape[1:]).to(mean)

    def covariances_at(self, step: StepWithGraph, rows: Tensor, priors: Sequence[float]) -> Tensor:
        """The covariances ``(D, N, K, K)`` at N ``rows`` of `Positions`, at most one of each example."""
        mean = step.positions.at(rows).reshape(len(rows), -1)
        length = step.output.values.shape[1]
        rows = rows.to(mean.device)

        covered = self._covered(mean)
        outputs = covered.new_zeros(step.examples, covered.shape[1])
        outputs[rows // length] = (rows % length)[:, None] * mean.shape[1] + covered
        return self._covariances(step, outputs, priors).to(mean)[:, rows // length]

    def _covered(self, outputs: Tensor) -> Tensor:
        """The indices ``(..., K)`` of those ``outputs (..., C)`` that a covariance covers."""
        count = outputs.shape[-1]
        if not isinstance(self.engine.runner.family, Categorical) or count <= self.max_classes:
            return leading_classes(outputs, count)

        note = (
            f"The covariance covers the {self.max_classes:,} likeliest of {count:,} classes; max_classes "
            "sets that. The others keep the probabilities that the model gives them."
        )
        if note not in self.notes:
            self.notes.append(note)
            logger.warning(note)
        return leading_classes(outputs, self.max_classes)

    def _covariances(self, step: StepWithGraph, outputs: Tensor, priors: Sequence[float]) -> Tensor:
        """The covariances ``(D, B, K, K)`` of some ``outputs (B, K)``, as indices into each example's."""
        values = step.output.values

        def unit_vector(number: int) -> Tensor:
            flat = values.new_zeros(len(values), values[0].numel())
            return flat.scatter_(1, outputs[:, number, None], 1).view(values.shape)

        examples = self.metric.examples
        dampings = [prior / examples for prior in priors]
        return inverse_grams(step.evaluation, unit_vector, outputs.shape[1], self.metric, dampings) / examples

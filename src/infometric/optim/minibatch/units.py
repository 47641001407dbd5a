"""Train a regression as if its targets were standardised.

To standardise the targets is to shift and scale the *heads*: the linear maps that give the model's outputs.
``opening.py`` does that in the first steps, and finds each row's *unit*. From then on, the unit multiplies
the row's reach, and scales the KL divergence that a step may cause.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from infometric.engine.engine import Engine
from infometric.engine.linear_maps import LinearMap
from infometric.geometry.families.continuous import KnownStdGaussian
from infometric.optim.minibatch.heads import Role, has_classes, has_fixed_std, matrix_of
from infometric.optim.minibatch.layer import Layer
from infometric.optim.minibatch.opening import Opening, information_of
from infometric.optim.minibatch.sampling import Sample
from infometric.optim.replicas import Replicas

_HEAD_REACH = 0.6  # a location does better with shorter steps than other layers
_LOGIT_UNIT = 2.0  # a classifier's last weights must grow further than the others
_SHAPE_REACH = 1 / 6  # of a large softplus's least values, so that it stays positive
_STANDARD_INFORMATION = 4.0  # up to which a shape, such as a small rate, counts as standard

_PLAUSIBLE_SPREAD = (0.05, 8.0)  # of a mean's outputs, in the opening's unit
_EARLY_STEPS = (40, 100)  # from when the lower limit holds, and until when both do


class Units:
    """The units of all heads. A classifier's are fixed, and need no opening."""

    def __init__(self, engine: Engine, replicas: Replicas, state: Mapping[str, Any]) -> None:
        self._engine = engine
        self._replicas = replicas
        self._family = engine.runner.family
        self._opening = (
            Opening.from_state_dict(state) if state else Opening(is_over=has_classes(self._family))
        )

    @property
    def heads(self) -> list[LinearMap]:
        """The maps whose rows have units."""
        searches = self._opening.searches
        return [head for head, search in searches.items() if (search.roles != Role.UNITLESS).any()]

    def state_dict(self) -> dict[str, Any]:
        """What the constructor takes as ``state``."""
        return self._opening.state_dict()

    def open(self, moving: Iterable[str], batches: Sequence[Any]) -> bool:
        """Take a step of the opening, unless that is over. Returns whether the step is used up.

        Args:
            moving: The names of the parameters that may move.
            batches: The observed batches.
        """
        if self._opening.is_over:
            return False
        return self._opening.step(self._engine, self._replicas, list(moving), batches)

    def before_scaled_step(self) -> None:
        """Let the opening see a gradient whose step ``GradScaler`` may skip."""
        if not self._opening.is_over:
            self._opening.before_scaled_step(self._engine)

    def follow(self, layers: Iterable[Layer], sample: Sample, step: int) -> tuple[float, float]:
        """Give the heads among some layers their units of today.

        Returns:
            The largest unit, and the factor by which the units scale the KL divergence.
        """
        if has_classes(self._family):
            for layer in layers:
                if layer.map in sample.last_maps:
                    layer.units.fill_(_LOGIT_UNIT)
            return 1.0, 1.0

        heads = sample.rows.keys() & self.heads
        rows = [self._follow(layer, sample) for layer in layers if layer.map in heads]
        if not rows:
            return 1.0, self._divergence_without_heads(sample)

        units, divergences, spreads = (torch.cat(each) for each in zip(*rows, strict=True))
        searches = self._opening.searches.values()
        has_logits = any(search.information[search.roles == Role.UNITLESS].any() for search in searches)
        least = float(has_logits or self._opening.spread_lags)  # small targets must not stall the rest
        if not self._opening.is_repeat and _belies_units(spreads, step):
            self._opening = Opening(is_repeat=True)
        return float(units.max()), max(float(divergences.mean()), least)

    def _follow(self, layer: Layer, sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
        """`follow` for one head. Returns the rows' units and factors, and the means' spreads in units."""
        head = layer.map
        search = self._opening.searches[head]
        inputs = sample.rows[head].inputs
        outputs = inputs @ matrix_of(self._engine.parameters, head).to(inputs).T
        ones = inputs[:, -1] * head.has_bias
        offset = ones @ outputs
        spread = (outputs - ones.outer(offset)).norm(dim=0)

        roles = search.roles.to(inputs.device)
        is_location = roles <= Role.LOCATION
        shape_units = ((offset - 2 * spread) * _SHAPE_REACH).clamp_min(1).where(roles == Role.SHAPE, 1)
        units = spread.maximum(search.unit.to(spread)).where(is_location, shape_units)
        layer.units.copy_(units.where(~is_location, _HEAD_REACH * units))

        # Where a predicted spread follows the residuals, the divergence is already free of their units.
        information = search.information.to(spread)
        if self._opening.spread_lags:
            information = information_of(sample, head)
        divergences = (information / _STANDARD_INFORMATION).clamp_min(1).where(roles == Role.SHAPE, 1)
        divergences = divergences.where(roles != Role.MEAN, units.square() * information)
        varies = (search.roles == Role.MEAN) & ~search.is_constant
        spreads = (spread / search.unit.to(spread))[varies.to(spread.device)]
        has_unit = roles != Role.UNITLESS
        return units[has_unit], divergences[has_unit], spreads

    def _divergence_without_heads(self, sample: Sample) -> float:
        """The factor for a model whose last layer is frozen or not linear, from the outputs alone."""
        if not has_fixed_std(self._family):
            return 1.0
        means = sample.outputs[..., 0] if isinstance(self._family, KnownStdGaussian) else sample.outputs
        return max(1.0, float(means.var(correction=0))) * float(self._family.trace(sample.outputs).mean())


def _belies_units(spreads: Tensor, step: int) -> bool:
    """Whether early training shows that chance has misled the opening, which must then be repeated."""
    if step >= _EARLY_STEPS[1] or not len(spreads):
        return False
    has_collapsed = step >= _EARLY_STEPS[0] and spreads.median() < _PLAUSIBLE_SPREAD[0]
    return bool(has_collapsed or spreads.max() > _PLAUSIBLE_SPREAD[1])

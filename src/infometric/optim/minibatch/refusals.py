"""Refuse the targets that no change to the heads can make as easy as standardised ones."""

from collections.abc import Mapping
from typing import NamedTuple

from infometric.core.errors import ArgumentError
from infometric.engine.linear_maps import LinearMap
from infometric.optim.minibatch.heads import Role
from infometric.optim.minibatch.search import Search

_DROWNING = 1e4  # the ratio of two pulls, as for a squared error whose targets differ a hundredfold
_LEAST_FACTOR = 30.0  # in both unit and gradient; one alone may be an error, or a weight that is meant
FEW_OUTPUTS = 16  # among more, such as pixels, some may be all but constant
_LARGE_SHAPE = 14.0  # the unit of a standard deviation of 20


class _Output(NamedTuple):
    pull: float
    unit: float
    name: str
    trunk: set[str]


def refuse_drowned_outputs(searches: Mapping[LinearMap, Search]) -> None:
    """Raise if outputs in large units leave others next to no part in the gradient of the layers they share.

    That gradient arrives as one sum, which no optimizer can take apart again.
    """
    outputs = []
    for head, search in searches.items():
        trunk = set(search.trunk)
        varies = search.is_found & ~search.is_constant & (search.pull > 0)
        for row in (varies & (search.roles == Role.MEAN)).nonzero()[:, 0]:
            name = f"row {int(row)} of {head.names[0]}"
            outputs.append(_Output(float(search.pull[row]), float(search.unit[row]), name, trunk))
        if pull := float(search.pull[search.roles == Role.UNITLESS].sum()):
            outputs.append(_Output(pull, 1.0, f"the logits of {head.names[0]}", trunk))
    if not outputs:
        return

    outputs.sort()
    weak, strong = outputs[0], outputs[-1]
    if len(outputs) > FEW_OUTPUTS:  # a few must drown most, which a picture on a dark ground does not do
        weak = outputs[max(len(outputs) // 2, len(outputs) - FEW_OUTPUTS)]
    by_units = strong.unit / weak.unit
    by_gradients = strong.pull / weak.pull / by_units
    is_drowned = by_units * by_gradients > _DROWNING and min(by_units, by_gradients) > _LEAST_FACTOR
    if is_drowned and weak.trunk & strong.trunk:
        raise ArgumentError(
            f"The shared layers would learn nothing for {weak.name}: {strong.name} has units about "
            f"{by_units:,.0f} times as large, and so dominates the loss.\nStandardise the "
            "targets, or divide each output's error by the standard deviation of its targets."
        )


def refuse_large_shapes(searches: Mapping[LinearMap, Search]) -> None:
    """Raise if a positive parameter has had to grow far into the linear part of its softplus.

    A small step can then take it to zero for some input, where the loss is infinite.
    """
    for head, search in searches.items():
        is_large = (search.roles == Role.SHAPE) & (search.unit > _LARGE_SHAPE)
        if len(rows := (is_large & search.has_shifted).nonzero()):
            raise ArgumentError(
                f"Row {int(rows[0])} of {head.names[0]} predicts a scale or a rate that is so large that its "
                "softplus is linear, and a step could take it to zero.\nUse exp instead, multiply the "
                "softplus by the parameter's typical size, or standardise the targets."
            )

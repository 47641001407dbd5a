"""Tell a new model, whose weights are still random draws, from one that has learnt something."""

import math
from collections.abc import Iterable

from torch import Tensor

_CORNER = (128, 1024)  # the part of a matrix that is examined
_MAX_DEVIATIONS = 5.0


def is_new(parameters: Iterable[Tensor]) -> bool:
    """Whether all matrices look random. A little training may not show."""
    return all(looks_random(parameter) for parameter in parameters if parameter.ndim > 1)


def looks_random(weight: Tensor) -> bool:
    """Whether a matrix's rows are no more aligned with each other than independent draws would be."""
    matrix = weight.detach().flatten(1)
    rows = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    rows = rows[: _CORNER[0], : _CORNER[1]].float().cpu()
    rows = rows[rows.any(1)]
    pairs = len(rows) * (len(rows) - 1) / 2

    # For such draws, this has about the chi-squared distribution with one degree for each pair.
    directions = rows / rows.norm(dim=1, keepdim=True)
    statistic = rows.shape[1] * float((directions @ directions.T).triu(1).square().sum())
    return statistic <= pairs + _MAX_DEVIATIONS * math.sqrt(2 * pairs)

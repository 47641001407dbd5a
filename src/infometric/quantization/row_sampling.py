"""Sample the rows of a matrix, to estimate a sum over all rows from a few of them."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


class RowSample(NamedTuple):
    """The sampled rows of each matrix in a stack. Both fields are ``(matrices, count)``.

    A sum over all rows is estimated by the sum over ``indices``, each term times its entry of ``weights``.
    """

    indices: NDArray[np.intp]
    weights: Tensor


def sample_rows(sizes: Tensor, count: int, rng: np.random.Generator) -> RowSample:
    """Draw ``count`` rows of each matrix, with probabilities that grow with ``sizes``, ``(matrices, rows)``.

    A row's size is a guess, up to a common factor, at its term in the sum that is to be estimated.

    This is priority sampling (Duffield, Lund and Thorup, 2007). A row's priority is its size divided by a
    uniform random number. The ``count`` highest priorities are drawn, and the next is the threshold. A row
    whose size reaches the threshold is certain to be drawn, and has weight 1. The other drawn rows share the
    remaining size equally, so the estimate is exact for any quantity that is proportional to ``sizes``.
    """
    uniform = torch.from_numpy(1 - rng.random(tuple(sizes.shape)))  # in (0, 1]
    priorities = F.pad(sizes / uniform, (0, 1))  # the zero is the threshold if all rows are drawn
    ranked, order = priorities.sort(dim=1, descending=True, stable=True)
    indices = order[:, :count].sort(1).values
    threshold = ranked[:, count, None]

    drawn_sizes = sizes.gather(1, indices)
    by_chance = (drawn_sizes > 0) & (drawn_sizes < threshold)
    remaining_size = sizes.sum(1) - drawn_sizes.where(~by_chance, 0).sum(1)
    size_per_row = remaining_size / by_chance.sum(1)
    weights = torch.where(by_chance, size_per_row[:, None] / drawn_sizes, 1)
    return RowSample(indices.numpy(), weights)

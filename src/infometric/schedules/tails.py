"""Predict from an example's output how much is left to probe after its leading columns are made exact.

An example's information takes one backward pass for each *column* of its factor, or one noisy *probe* for
many columns at once (see `geometry.factors`). A confident classifier has nearly all of it in one or two
columns, so those are worth more than further probes. The prediction needs no backward pass.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infometric.estimators.base import Step
from infometric.geometry.factors import Factor
from infometric.geometry.softmax import SoftmaxFactor
from infometric.schedules.allocation import FloatArray

_MAX_COLUMNS = 32


def tail_shares(step: Step, wanted: NDArray[np.bool_]) -> FloatArray:
    """The share of each example's size that is left after 0, 1, ..., L exact columns: ``(examples, L + 1)``.

    The size is the norm of the example's diagonal. The share stays at one for the examples that are not
    ``wanted``, and for those with several positions (such as tokens), which cannot mix columns and probes.
    """
    positions = step.positions
    rank = step.rank
    eligible = wanted & (positions.counts.numpy() == 1)
    columns = min(rank, _MAX_COLUMNS) if eligible.any() else 0

    # What is left lies in fewer dimensions, so the same weight makes a noisier diagonal in the last layer.
    concentration = np.sqrt((rank + 1) / (rank + 1 - np.arange(columns + 1)))

    shares = np.ones((step.examples, columns + 1))
    for rows in positions.chunks(torch.from_numpy(eligible)):
        weights = _tail_weights(step.factor(rows), columns, rank, step.generator).cpu().double().numpy()
        examples = rows.numpy() // positions.mask.shape[1]
        shares[examples] = weights / np.maximum(weights[:, :1], 1e-300) * concentration
    return np.maximum(shares, 1e-9)  # never zero, so that enough effort makes every example exact


def traces(step: Step) -> FloatArray:
    """The trace of each example's matrix over the outputs, or an estimate of it. None has two positions."""
    positions = step.positions
    totals = np.zeros(step.examples)
    for rows in positions.chunks():
        values = _tail_weights(step.factor(rows), 0, step.rank, step.generator)
        weighted = positions.apply_weights(rows, values, power=1)
        totals[rows.numpy() // positions.mask.shape[1]] = weighted[:, 0].cpu().numpy()
    return totals


def _tail_weights(factor: Factor, columns: int, rank: int, generator: torch.Generator) -> Tensor:
    """The summed squared norms of a factor's columns from the k-th on, for k from 0 to ``columns``."""
    if isinstance(factor, SoftmaxFactor):
        return factor.remaining_traces(columns)

    vectors = list(factor.columns(columns))
    if columns < rank:
        vectors.append(factor.probe(columns, generator))  # estimates the weight of all the others
    else:
        vectors.append(torch.zeros_like(vectors[0]))

    last_to_first = torch.stack(vectors[::-1], 1)
    squared_norms = last_to_first.reshape(len(last_to_first), columns + 1, -1).square().sum(-1)
    return squared_norms.cumsum(1).flip(1)

"""How much each example weighs: foreseen from a forward pass, and seen after a backward one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from infometric.accumulate.terms import Squares
from infometric.estimators.base import Step
from infometric.geometry.factors import Factor
from infometric.geometry.softmax import SoftmaxFactor
from infometric.schedules.demand import Floats

_KNOWN_COLUMNS = 32


def tail_weights(step: Step) -> Floats:
    """Each example's weight that is left after 0, 1, ... exact columns, as a guide to a probe's noise."""
    positions, rank = step.positions, step.rank
    single = positions.counts == 1
    known = min(rank, _KNOWN_COLUMNS) if single.any() else 0
    tails = torch.zeros(len(single), known + 1, dtype=torch.float64)
    for examples, count in ((single, known), (~single, 0)):
        for rows in positions.chunks(examples):
            found = _tails_of(step.geometry.factor(positions.at(rows)), count, rank, step.generator)
            owners = rows // positions.mask.shape[1]
            tails.index_add_(0, owners, found.cpu().double().expand(-1, known + 1))
    # What is left lies in fewer directions, so the same weight makes a noisier diagonal in the last layer.
    crowding = ((rank + 1) / (rank + 1 - torch.arange(known + 1))).sqrt()
    return (tails * crowding).numpy()


def _tails_of(factor: Factor, count: int, rank: int, generator: torch.Generator) -> Tensor:
    if isinstance(factor, SoftmaxFactor):
        return factor.tails(max(count, 1))[:, : count + 1]
    vectors = list(factor.columns(count)) if count else []
    # A probe that is thrown away weighs what the columns leave.
    vectors.append(factor.probe(count, generator) if count < rank else 0 * vectors[0])
    weights = torch.stack(vectors[::-1], 1).reshape(len(vectors[0]), count + 1, -1).square().sum(-1)
    return weights.cumsum(1).flip(1)


def leverage_of(input_peaks: Tensor) -> Floats:
    """What to multiply each example's weight by: an outsize input to a layer makes outsize gradients."""
    leverage = np.ones(input_peaks.shape[1])
    for peaks in input_peaks.cpu().double().numpy():
        if peaks.any():
            leverage = np.maximum(leverage, peaks / np.median(peaks[peaks > 0]))
    return leverage**2


def gradient_sizes(term: Squares, device: torch.device) -> Floats:
    """Roughly each example's squared gradient: `Gradient.bound` from its own peaks, over all parameters."""

    def peaks(tensor: Tensor) -> Any:
        return tensor.abs().transpose(0, 1).flatten(1).amax(1).double().to(device) if tensor.numel() else 0.0

    total = sum(gradient.bound(peaks) ** 2 for gradient in term.gradients.values())
    return torch.as_tensor(total).cpu().numpy()

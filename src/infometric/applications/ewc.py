"""Elastic weight consolidation (Kirkpatrick et al., 2017)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from infometric.applications.anchoring import AnchoredWeights
from infometric.core.errors import ArgumentError
from infometric.core.layout import Layout
from infometric.core.precision import full_float32
from infometric.metric.base import Metric, require_same_parameters
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block, DiagonalBlock
from infometric.metric.margins import MarginsBlock

_DIAGONAL_BLOCKS = (DiagonalBlock, MarginsBlock)


def ewc_penalty(model: nn.Module, anchor: Mapping[str, Tensor] | nn.Module, info: Metric) -> Tensor:
    """Half the quadratic form of the change in the parameters, to add to a loss.

        penalty = (theta - anchor)^T G (theta - anchor) / 2

    For the Fisher this is, to second order, the mean KL divergence from the anchor's predictions.

    The update of a PEFT adapter, such as LoRA or DoRA, is priced as a change of the weights that it adapts.
    So ``info`` and ``anchor`` can be the base model's, and the gradient reaches the adapter.

    Args:
        model: The model that is being trained. Parameters that ``info`` does not cover are free, and
            so are the new last rows of one that has grown, such as a head with more classes.
        anchor: A copy of the earlier model, or of its ``state_dict()``.
        info: The metric at the anchor, in any structure. An implicit one must be of that copy.

    Example:
        >>> import copy, torch, infometric as im
        >>> model = torch.nn.Linear(1, 1)
        >>> anchor, info = copy.deepcopy(model), im.fisher(model, torch.ones(4, 1), "gaussian")
        >>> _ = model.bias.data.add_(2)
        >>> round(im.ewc_penalty(model, anchor, info).item(), 4)
        2.0
    """
    layout = require_same_parameters(info, info, "info").layout  # only checks that info is a Metric
    if not isinstance(anchor, Mapping | nn.Module):
        raise ArgumentError(f"The anchor is a {type(anchor).__name__}.\nGive a model or its state_dict().")
    weights = AnchoredWeights(model, anchor, layout)

    # Under vmap and jvp, which `_BlockPenalty` has no rules for, no parameter requires a gradient.
    if isinstance(info, BlockDiagonal) and weights.is_trainable:
        penalty = torch.stack([_block_penalty(block, layout, weights) for block in info.blocks]).sum()
    else:
        pairs = {name: weights.pair(name) for name in layout.shapes}
        change = {name: layout.cast(now) - layout.cast(before) for name, (now, before) in pairs.items()}
        penalty = info.quadratic(change) / 2
    return penalty.to(weights.device)


def _block_penalty(block: Block, layout: Layout, weights: AnchoredWeights) -> Tensor:
    def compute() -> Tensor:
        current, anchors = zip(*map(weights.pair, block.names), strict=True)
        penalty: Tensor = _BlockPenalty.apply(block, layout, *current, *anchors)  # type: ignore[no-untyped-call]
        return penalty

    if not weights.needs_folding(block.names):
        return compute()
    # Folded weights would add up to a copy of the model, so the backward pass folds them again.
    penalty: Tensor = checkpoint(compute, use_reentrant=False, preserve_rng_state=False)
    return penalty


class _BlockPenalty(torch.autograd.Function):
    """The penalty of one block. Its ``tensors`` are the block's parameters, followed by their anchors.

    Plain autograd would keep each change and its product with the metric until the backward pass, which is
    two more copies of the model. This function keeps neither, and computes them again.
    """

    @staticmethod
    def forward(block: Block, layout: Layout, *tensors: Tensor) -> Tensor:
        change = _flat_change(layout, tensors)
        if isinstance(block, _DIAGONAL_BLOCKS):
            return _multiply(block, change.square_()).sum() / 2
        return change.mul_(_multiply(block, change)).sum() / 2

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.block, ctx.layout, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        names = ctx.block.names
        tensors = ctx.saved_tensors
        flat_gradient = _multiply(ctx.block, _flat_change(ctx.layout, tensors).mul_(grad_output))
        gradients = ctx.layout.only(names).unflatten(flat_gradient)

        parameter_gradients = [gradients[name].to(tensors[index]) for index, name in enumerate(names)]
        anchor_gradients = [None] * len(names)
        return None, None, *parameter_gradients, *anchor_gradients


def _flat_change(layout: Layout, tensors: Sequence[Tensor]) -> Tensor:
    """The parameters less their anchors, as a new flat vector. The anchors are the second half."""
    count = len(tensors) // 2
    changes = []
    for parameter, anchor in zip(tensors[:count], tensors[count:], strict=True):
        change = parameter.to(layout.device, layout.dtype, copy=True).sub_(anchor.to(layout.device))
        changes.append(change.reshape(-1))
    return changes[0] if count == 1 else torch.cat(changes)


def _multiply(block: Block, vector: Tensor) -> Tensor:
    """The block times a vector. If the block is diagonal, the result overwrites the vector."""
    if isinstance(block, _DIAGONAL_BLOCKS):
        return vector.mul_(block.diagonal())
    with torch.autocast(vector.device.type, enabled=False), full_float32(convolutions=False):
        return block.apply(vector[None])[0]

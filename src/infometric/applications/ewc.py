"""Elastic weight consolidation (Kirkpatrick et al., 2017)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from infometric.core.errors import ArgumentError
from infometric.core.layout import Layout
from infometric.core.precision import full_float32
from infometric.metric.base import Metric, aligned
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block, DiagonalBlock
from infometric.metric.coverage import has_grown
from infometric.metric.margins import MarginsBlock
from infometric.model.eval_context import unwrap, unwrapped

_ENTRYWISE = (DiagonalBlock, MarginsBlock)


def ewc_penalty(model: nn.Module, anchor: Mapping[str, Tensor] | nn.Module, info: Metric) -> Tensor:
    """Half the quadratic form of the change in the parameters, to add to a loss.

        penalty = (theta - anchor)^T G (theta - anchor) / 2

    For the Fisher this is, to second order, the mean KL divergence from the anchor's predictions.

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
    layout = aligned(info, info, "info").layout
    if not isinstance(anchor, Mapping | nn.Module):
        raise ArgumentError(f"The anchor is a {type(anchor).__name__}.\nGive a model or its state_dict().")
    state = unwrapped(anchor, layout)[0] if isinstance(anchor, Mapping) else _parameters(anchor)
    now, then = _covered(_parameters(model), layout, "The model"), _covered(state, layout, "The anchor")
    for name, parameter in now.items():
        if parameter.requires_grad and parameter.numel() and parameter.data_ptr() == then[name].data_ptr():
            raise ArgumentError(
                f"The anchor's {name} shares its memory with the model, so it would follow the training and "
                "the penalty would stay zero.\nTake the anchor with copy.deepcopy(model.state_dict())."
            )
    then = {name: part.detach() for name, part in then.items()}
    # Under vmap and jvp, which `_HalfQuadratic` has no rules for, no parameter requires a gradient.
    if isinstance(info, BlockDiagonal) and any(part.requires_grad for part in now.values()):
        terms = [
            _HalfQuadratic.apply(block, layout, *(side[name] for side in (now, then) for name in block.names))  # type: ignore[no-untyped-call]
            for block in info.blocks
        ]
        penalty = torch.stack(terms).sum()
    else:
        penalty = info.quadratic({name: layout.cast(now[name]) - layout.cast(then[name]) for name in now}) / 2
    return penalty.to(next(iter(now.values())).device)


class _HalfQuadratic(torch.autograd.Function):
    """One block's penalty, from its parameters followed by their anchors.

    Autograd would keep every change, and its product with the metric, until the backward pass. This keeps
    nothing, and forms them again.
    """

    @staticmethod
    def forward(block: Block, layout: Layout, *tensors: Tensor) -> Tensor:
        change = _change(layout, tensors)
        if isinstance(block, _ENTRYWISE):
            return _product(block, change.square_()).sum() / 2
        return change.mul_(_product(block, change)).sum() / 2

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.block, ctx.layout, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        names, tensors = ctx.block.names, ctx.saved_tensors
        flat = _product(ctx.block, _change(ctx.layout, tensors).mul_(weight))
        parts = ctx.layout.only(names).unflatten(flat).values()
        return (
            None,
            None,
            *(part.to(own) for part, own in zip(parts, tensors, strict=False)),
            *[None] * len(names),
        )


def _change(layout: Layout, tensors: Sequence[Tensor]) -> Tensor:
    count = len(tensors) // 2
    parts = [
        now.to(layout.device, layout.dtype, copy=True).sub_(then.to(layout.device)).reshape(-1)
        for now, then in zip(tensors[:count], tensors[count:], strict=True)
    ]
    return parts[0] if count == 1 else torch.cat(parts)


def _product(block: Block, change: Tensor) -> Tensor:
    """In place, if the block is diagonal."""
    if isinstance(block, _ENTRYWISE):
        return change.mul_(block.diagonal())
    with torch.autocast(change.device.type, enabled=False), full_float32(convolutions=False):
        return block.apply(change[None])[0]


def _covered(tensors: Mapping[str, Tensor], layout: Layout, what: str) -> dict[str, Tensor]:
    """The parameters of a layout, without any rows that they have gained since."""
    old_rows = {
        name: tensors[name][: shape[0]]
        for name, shape in layout.shapes.items()
        if has_grown(shape, getattr(tensors.get(name), "shape", shape))
    }
    return layout.pick({**tensors, **old_rows}, what, others=True)


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return dict(unwrap(model).named_parameters(remove_duplicate=False))

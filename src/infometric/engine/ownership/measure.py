"""Find by experiment which example owns each element of an operand, when `axes` and `moves` cannot tell.

A backward step is linear in ``grad_output``. So run the step on random noise, and again with each example's
noise multiplied by a *tag*, say 1, -1 and 2 for three examples. An element of ``grad_input`` that changes by
the factor -1 belongs to example 1. An element that changes by none of the tags has no single owner.

Tags are signed powers of two, which floating point multiplies exactly. There are 16, so a larger batch takes
one *round* for each base-16 digit of the examples' numbers. Round 0 has no tags, and is the baseline.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from infometric.core.graph import Edge, Node, empty_like, operands, shape_of
from infometric.core.numerics import absmax, upcast
from infometric.engine.ownership.owners import (
    NO_OWNER,
    BatchAxis,
    IrregularAxis,
    NoAxis,
    Ownership,
    RegularAxis,
    to_owner_map,
)

_BASE = 16  # the digits 0, 1, 2, 3, ..., 15 have the tags 1, -1, 2, -2, ..., -128
_FLOAT32_EPS = 2**-23


def measure(
    node: Node, inputs: Mapping[int, Edge], output_axes: Mapping[int, BatchAxis], batch_size: int
) -> dict[int, Ownership]:
    """The ownership of each of a node's ``inputs``, by slot, given the batch axis of each output."""
    noise = {output_nr: empty_like((node, output_nr)) for output_nr in output_axes}
    for tensor in noise.values():
        tensor.normal_(generator=torch.Generator(tensor.device).manual_seed(0))
    rounds = _tags_by_round(batch_size, tensor.device)

    ownerships: dict[int, Ownership] = dict.fromkeys(inputs, NoAxis.MIXED)
    try:
        results = [_tagged_backward(node, noise, output_axes, tags) for tags in rounds]
    except RuntimeError:  # not every grad_output is allowed: that of a complex SVD must ignore the phase
        return ownerships

    grad_inputs = {}  # for each slot, its gradient in each round
    for slot in inputs:
        gradients = [gradient for result in results if (gradient := result[slot]) is not None]
        if len(gradients) == len(rounds) and not gradients[0].is_sparse:
            grad_inputs[slot] = gradients

    # Try the likely axes of all the operands together, which costs one host synchronisation.
    candidates = [
        (slot, axis)
        for slot in grad_inputs
        for axis in _likely_axes(shape_of(inputs[slot]), output_axes, batch_size)
    ]
    ownerships.update(_first_confirmed(candidates, grad_inputs, rounds))

    # Where none of those fits, read the owners off the tags.
    for slot, gradients in grad_inputs.items():
        if ownerships[slot] is NoAxis.MIXED:
            candidates = [(slot, axis) for axis in _decode_axes(gradients, batch_size)]
            if confirmed := _first_confirmed(candidates, grad_inputs, rounds):
                ownerships[slot] = to_owner_map(confirmed[slot], gradients[0].shape, batch_size)
    return ownerships


def _tags_by_round(batch_size: int, device: torch.device) -> list[Tensor]:
    """The examples' tags ``(B,)`` in each round. Any two examples have different tags in some round."""
    examples = torch.arange(batch_size, device=device)
    rounds = [torch.ones_like(examples)]
    place_value = 1
    while place_value < batch_size:
        digits = examples // place_value % _BASE
        signs = 1 - digits % 2 * 2
        rounds.append(signs * 2 ** (digits // 2))
        place_value *= _BASE
    return rounds


def _apply_tags(tensor: Tensor, axis: BatchAxis, tags: Tensor) -> Tensor:
    return tensor * axis.per_row(tags.to(tensor), tensor.shape)


def _tagged_backward(
    node: Node, noise: Mapping[int, Tensor], output_axes: Mapping[int, BatchAxis], tags: Tensor
) -> list[Tensor | None]:
    """Run one node's backward step on tagged noise, and return its ``grad_input`` for each slot.

    The result comes from a hook. What ``autograd.grad`` returns would include other nodes' contributions.
    """
    grad_outputs = [_apply_tags(noise[output_nr], axis, tags) for output_nr, axis in output_axes.items()]
    grad_inputs: list[Tensor | None] = []

    def record(gradients: Sequence[Tensor | None], _: object) -> None:
        grad_inputs.extend(None if gradient is None else gradient.clone() for gradient in gradients)

    with node.register_hook(record):
        torch.autograd.grad(
            [GradientEdge(node, output_nr) for output_nr in output_axes],
            [GradientEdge(*edge) for edge in operands(node).values()],
            grad_outputs,
            retain_graph=True,
            allow_unused=True,
        )
    return grad_inputs


def _likely_axes(
    shape: torch.Size, output_axes: Mapping[int, BatchAxis], batch_size: int
) -> Iterator[BatchAxis]:
    """Candidates for an operand of this ``shape``: the outputs' irregular axes, then every regular axis."""
    for dim, size in enumerate(shape):
        for axis in output_axes.values():
            if isinstance(axis, IrregularAxis) and len(axis.owners) == size:
                yield axis.with_dim(dim)

    for dim, size in enumerate(shape):
        if size % batch_size == 0:
            rows_per_example = size // batch_size
            for run_length in range(rows_per_example, 0, -1):
                if rows_per_example % run_length == 0:
                    yield RegularAxis(dim, run_length)


def _decode_axes(gradients: Sequence[Tensor], batch_size: int) -> Iterator[IrregularAxis]:
    """A candidate for each dimension, from an operand's gradient in each round.

    The owner of each row is decoded from the tags on the row's largest element.
    """
    baseline, *tagged = map(_as_real, gradients)
    for dim, size in enumerate(gradients[0].shape):
        largest = baseline.abs().movedim(dim, 0).reshape(size, -1).argmax(1, keepdim=True)
        before, *after = (
            gradient.movedim(dim, 0).reshape(size, -1).gather(1, largest)[:, 0]
            for gradient in (baseline, *tagged)
        )
        tags = torch.stack(after) / before
        digits = (2 * tags.abs().log2().round() + (tags < 0)).nan_to_num(nan=0, posinf=0, neginf=0).long()

        examples = digits[0]
        for power in range(1, len(digits)):
            examples = examples + digits[power] * _BASE**power
        owners = examples.clamp(0, batch_size - 1).where(before != 0, NO_OWNER).cpu().numpy()
        if np.any(owners != NO_OWNER):
            yield IrregularAxis(dim, owners)


def _as_real(gradient: Tensor) -> Tensor:
    return upcast(torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient)


def _first_confirmed(
    candidates: Sequence[tuple[int, BatchAxis]],
    grad_inputs: Mapping[int, Sequence[Tensor]],
    rounds: Sequence[Tensor],
) -> dict[int, BatchAxis]:
    """For each slot, its first candidate axis that predicts every round from the baseline, if one does.

    All the candidates are checked in one host synchronisation.
    """
    if not candidates:
        return {}

    matches = []
    for slot, axis in candidates:
        baseline, *tagged = grad_inputs[slot]
        for tags, actual in zip(rounds[1:], tagged, strict=True):
            matches.append(_is_close(_apply_tags(baseline, axis, tags), actual).to(tags.device))
    is_confirmed = torch.stack(matches).view(len(candidates), -1).all(1).tolist()

    confirmed: dict[int, BatchAxis] = {}
    for slot, axis in compress(candidates, is_confirmed):
        confirmed.setdefault(slot, axis)
    return confirmed


def _is_close(expected: Tensor, actual: Tensor) -> Tensor:
    """Whether two tensors are equal, but for subnormals and an accelerator's order of summation."""
    limits = torch.finfo(actual.dtype)
    atol = 8 * min(limits.eps, _FLOAT32_EPS) * absmax(actual.abs()) + limits.tiny
    return torch.le((expected - actual).abs(), 4 * limits.eps * actual.abs() + atol).all()

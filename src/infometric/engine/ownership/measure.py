"""Find the example axis through an operation that we know nothing about, by experiment.

A backward step is linear. So if each example's incoming gradient is multiplied by a tag, every entry
of the outgoing one changes by the tag of the one example that it belongs to, or it has no one owner.
Tags are signed powers of two, which floating point carries exactly.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from infometric.core.graph import Edge, Node, empty_like, operands, shape_of
from infometric.core.numerics import absmax, upcast
from infometric.engine.ownership.owners import NOBODY, Axis, Claim, Owners, Place, Reach, table_of

_TAGS = 16  # 1, -1, 2, -2, ..., -128: one for each digit of an example's number


def measure(
    node: Node, inputs: Mapping[int, Edge], axes: Mapping[int, Place], examples: int
) -> dict[int, Claim]:
    """Where each of a node's ``inputs`` has the examples, given where each output has them."""
    noise = {output: empty_like((node, output)) for output in axes}
    for tensor in noise.values():
        tensor.normal_(generator=torch.Generator(tensor.device).manual_seed(0))
    rounds = _tag_rounds(examples, tensor.device)
    found: dict[int, Claim] = dict.fromkeys(inputs, Reach.TANGLED)
    try:
        results = [_backward(node, {n: _tag(noise[n], axes[n], tags) for n in axes}) for tags in rounds]
    except RuntimeError:  # not every gradient is allowed: that of a complex SVD must ignore the phase
        return found
    seen = {slot: [g for result in results if (g := result[slot]) is not None] for slot in inputs}
    seen = {slot: own for slot, own in seen.items() if len(own) == len(rounds) and not own[0].is_sparse}
    likely = [(slot, axis) for slot in seen for axis in _likely(shape_of(inputs[slot]), axes, examples)]
    for slot, axis in reversed(list(compress(likely, _fit(likely, seen, rounds)))):
        found[slot] = axis
    for slot in seen:
        if found[slot] is Reach.TANGLED:
            read = [(slot, owners) for owners in _read_owners(seen[slot], examples)]
            for _, owners in reversed(list(compress(read, _fit(read, seen, rounds)))):
                found[slot] = table_of(owners, seen[slot][0].shape, examples)
    return found


def _backward(node: Node, gradients: Mapping[int, Tensor]) -> list[Tensor | None]:
    """This node's own contribution to each operand's gradient."""
    result: list[Tensor | None] = []
    with node.register_hook(
        lambda outgoing, _: result.extend(g if g is None else g.clone() for g in outgoing)
    ):
        torch.autograd.grad(
            [GradientEdge(node, output) for output in gradients],
            [GradientEdge(*edge) for edge in operands(node).values()],
            list(gradients.values()),
            retain_graph=True,
            allow_unused=True,
        )
    return result


def _likely(shape: torch.Size, axes: Mapping[int, Place], examples: int) -> Iterator[Place]:
    """The owners that the outputs have, and every regular pattern."""
    for index, size in enumerate(shape):
        yield from (o.moved(index) for o in axes.values() if isinstance(o, Owners) and len(o.rows) == size)
    for index, size in enumerate(shape):
        if size % examples == 0:
            rest = size // examples
            yield from (Axis(index, inner) for inner in range(rest, 0, -1) if rest % inner == 0)


def _read_owners(gradients: Sequence[Tensor], examples: int) -> Iterator[Owners]:
    """For each axis, whose tags the largest entry of each row has."""
    plain, *tagged = (
        upcast(torch.view_as_real(g.resolve_conj()) if g.is_complex() else g) for g in gradients
    )
    for index, size in enumerate(gradients[0].shape):
        largest = plain.abs().movedim(index, 0).reshape(size, -1).argmax(1, keepdim=True)
        before, *after = (
            g.movedim(index, 0).reshape(size, -1).gather(1, largest)[:, 0] for g in (plain, *tagged)
        )
        ratios = torch.stack(after) / before
        digits = (2 * ratios.abs().log2().round() + (ratios < 0)).nan_to_num(0, 0, 0).long()
        owners = sum((digit * _TAGS**place for place, digit in enumerate(digits[1:], 1)), digits[0])
        rows = owners.clamp(0, examples - 1).where(before != 0, NOBODY).cpu().numpy()
        if np.any(rows != NOBODY):
            yield Owners(index, rows)


def _fit(
    claims: Sequence[tuple[int, Place]], seen: Mapping[int, Sequence[Tensor]], rounds: Sequence[Tensor]
) -> list[bool]:
    """Whether each claim about an operand explains all its gradients, in one trip to the host."""
    agreed = [
        _agree(_tag(seen[slot][0], axis, tags), after).to(tags.device)
        for slot, axis in claims
        for tags, after in zip(rounds[1:], seen[slot][1:], strict=True)
    ]
    return torch.stack(agreed).view(len(claims), -1).all(1).tolist() if claims else []


def _tag_rounds(examples: int, device: torch.device) -> list[Tensor]:
    """Ones, and then tags from the digits of each example's number, so that any two differ in some round."""
    numbers, place = torch.arange(examples, device=device), 1
    rounds = [torch.ones_like(numbers)]
    while place < examples:
        digits = numbers // place % _TAGS
        rounds.append((1 - digits % 2 * 2) * 2 ** (digits // 2))
        place *= _TAGS
    return rounds


def _tag(tensor: Tensor, axis: Place, tags: Tensor) -> Tensor:
    return tensor * axis.spread(tags.to(tensor), tensor.shape)


def _agree(expected: Tensor, found: Tensor) -> Tensor:
    """Equal, but for subnormals and for sums that an accelerator adds in no fixed order."""
    limits = torch.finfo(found.dtype)
    floor = 8 * min(limits.eps, 2**-23) * absmax(found.abs()) + limits.tiny
    return torch.le((expected - found).abs(), 4 * limits.eps * found.abs() + floor).all()

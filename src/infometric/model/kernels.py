"""Steer around a kernel of torch whose gradient is silently wrong.

In torch 2.13, the CPU's batch norm of a single image can take a contiguous input and a channels-last
gradient, or the reverse, for two of a kind. ``x.flatten(2).transpose(1, 2)`` is enough to cause it. Instance
norm runs that kernel, with a whole batch as one image.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from infometric.core.graph import from_output, operation, shape_of


def mend_batch_norms(output: Tensor) -> bool:
    """Give each such batch norm behind ``output`` a gradient that it reads correctly. Say if there is one."""
    graph = from_output(output.grad_fn) if output.grad_fn and output.is_cpu else ()
    shapes = {node: shape_of((node, 0)) for node, _ in graph if operation(node) == "NativeBatchNorm"}
    nodes = [node for node, shape in shapes.items() if shape[0] == 1 and len(shape) in (4, 5)]
    for node in nodes:
        node.register_prehook(_plainly_channels_last)
    return bool(nodes)


def _plainly_channels_last(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Only a copy sets the stride of an axis of size one, by which the kernel tells the layout."""
    first, *others = gradients
    if first is not None:
        first = first.clone(memory_format=torch.channels_last if first.ndim == 4 else torch.channels_last_3d)
    return first, *others

"""A workaround for a wrong gradient of batch norm on the CPU.

In torch 2.13, the backward kernel for a batch of one image can mistake a contiguous input and a channels-last
gradient, or the reverse, for tensors of the same layout. ``x.flatten(2).transpose(1, 2)`` after the layer is
enough to cause it. Instance norm is affected too: it runs that kernel with the whole batch as one image.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from infometric.core.graph import op_name, reverse_topological, shape_of


def fix_batch_norm_gradients(output: Tensor) -> bool:
    """Hook each affected batch norm in the graph of ``output``, and return whether there was any."""
    if output.grad_fn is None or not output.is_cpu:
        return False

    hooked = False
    for node, _ in reverse_topological(output.grad_fn):
        if op_name(node) != "NativeBatchNorm":
            continue
        shape = shape_of((node, 0))
        if shape[0] == 1 and len(shape) in (4, 5):
            node.register_prehook(_copy_to_channels_last)
            hooked = True
    return hooked


def _copy_to_channels_last(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Give the output's gradient strides that the kernel reads correctly.

    The kernel tells the layout by the stride of the axis of size one, and only a copy sets that stride.
    """
    gradient, *others = gradients
    if gradient is not None:
        memory_format = torch.channels_last if gradient.ndim == 4 else torch.channels_last_3d
        gradient = gradient.clone(memory_format=memory_format)
    return gradient, *others

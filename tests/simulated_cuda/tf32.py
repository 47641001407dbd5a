"""The rounding of TF32, which the CPU's kernels lack."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

# For each operator that may use TF32: its settings, and the places of the operands that are rounded.
KERNELS = {
    aten.convolution: (torch.backends.cudnn.conv, (0, 1)),
    aten.convolution_backward: (torch.backends.cudnn.conv, (0, 1, 2)),
    **dict.fromkeys([aten.mm, aten.bmm], (torch.backends.cuda.matmul, (0, 1))),
    **dict.fromkeys(
        [aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_], (torch.backends.cuda.matmul, (1, 2))
    ),
}


class Rounding(TorchDispatchMode):
    """Keeps ten bits of the operands of the kernels for which TF32 is allowed, as a GPU does."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        backend, operands = KERNELS.get(op.overloadpacket, (None, ()))
        if backend and backend.fp32_precision == "tf32":
            args = [ten_bits(arg) if place in operands else arg for place, arg in enumerate(args)]
        return op(*args, **kwargs or {})


def ten_bits(tensor):
    if tensor.dtype != torch.float32 or not tensor.is_cuda or tensor._is_zerotensor():
        return tensor
    return (tensor.view(torch.int32) + 2**12 & -(2**13)).view(tensor.dtype)

"""Steer around kernels whose gradient is silently wrong or missing."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from infometric.core.attributes import set_temporarily
from infometric.core.errors import ModelError
from infometric.core.graph import op_name, reverse_topological, shape_of
from infometric.model.batches import tensors_in

_TORCHS_OWN = ("aten.", "prim.", "prims.", "profiler.")


def disable_hub_kernels(undo: ExitStack, model: nn.Module) -> None:
    """Until ``undo`` closes, have layers run their own code instead of kernels from Hugging Face's Hub.

    Such a kernel may have no backward, and hides its parameters from the fast path if it has one.
    """
    for module in model.modules():
        if vars(module).get("_use_kernels"):  # or train() and eval() would each fetch others
            set_temporarily(undo, module, "_use_kernels", False)
        for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
            name = "_old_forward" if "_old_forward" in vars(layer) else "forward"  # under accelerate's hook
            if "_kernel_repo" in vars(layer) and isinstance(vars(layer).get(name), MethodType):
                set_temporarily(undo, layer, name, MethodType(type(layer).forward, layer))
            elif name in vars(layer) and hasattr(type(layer), "kernel_layer_name"):  # it may be the user's
                undo.enter_context(layer.register_forward_hook(_refuse_cut))


def disable_inference_kernels(undo: ExitStack, model: nn.Module) -> None:
    """Keep bitsandbytes from repacking 4-bit weights for good, as it does in eval mode on some CPUs.

    Its backward pass cannot read that layout.
    """
    for name, module in model.named_modules():
        if vars(module).get("support_avx512bf16_for_cpu"):
            set_temporarily(undo, module, "support_avx512bf16_for_cpu", False)
            if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
                raise ModelError(
                    f"bitsandbytes has repacked the weight of {name} for inference, which has no backward "
                    "pass.\nLoad the model again, and do not run it in eval mode before this."
                )


def _refuse_cut(layer: nn.Module, inputs: Any, output: Any) -> None:
    if _cuts_graph([*tensors_in(inputs), *layer.parameters()], output):
        raise _no_backward(f"The kernel of {type(layer).__name__}")


class RequireBackward(TorchFunctionMode):
    """Refuses an extension's operation that has no backward, past which autograd would give zeros."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        foreign = isinstance(func, OpOverload | OpOverloadPacket) and not str(func).startswith(_TORCHS_OWN)
        if foreign and _cuts_graph(tensors_in([args, kwargs]), result):
            raise _no_backward(f"The operation {func}")
        return result


def _cuts_graph(inputs: Sequence[Tensor], output: Any) -> bool:
    """Whether gradients stop at a call. One that returns nothing has written its result to an argument."""
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in inputs):
        return False
    results = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    return output is None or (bool(results) and not any(map(_has_backward, results)))


def _has_backward(tensor: Tensor) -> bool:
    return tensor.requires_grad and not (tensor.grad_fn and tensor.grad_fn.name().endswith("NotImplemented"))


def _no_backward(subject: str) -> ModelError:
    return ModelError(
        f"{subject} has no backward pass, so the gradients of all that comes before it would be wrong.\n"
        "Use the model's plain PyTorch code: for Hugging Face's, load it with use_kernels=False and "
        'attn_implementation="sdpa".'
    )


def mend_batch_norms(output: Tensor) -> bool:
    """Give each batch norm of one image a gradient that it reads correctly. Say if ``output`` has one.

    In torch 2.13, the CPU's batch norm of a single image can take a contiguous input and a channels-last
    gradient, or the reverse, for two of a kind. ``x.flatten(2).transpose(1, 2)`` is enough to cause it.
    Instance norm runs that kernel, with a whole batch as one image.
    """
    graph = reverse_topological(output.grad_fn) if output.grad_fn and output.is_cpu else ()
    shapes = {node: shape_of((node, 0)) for node, _ in graph if op_name(node) == "NativeBatchNorm"}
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

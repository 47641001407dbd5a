"""Avoid or refuse custom kernels that have no backward pass.

Autograd does not always complain about such a kernel: it may give zero gradients to all that precedes it.
Kernels that have a plain PyTorch equivalent are disabled during the run, and any others raise an error.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from infometric.core import compat
from infometric.core.attributes import set_temporarily
from infometric.core.errors import ModelError
from infometric.model.batches import tensors_in

# Every operator in torch.ops has one of these two types: a set of overloads, or a single one.
_OPERATOR_TYPES = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))
_BUILT_IN_NAMESPACES = ("aten.", "prim.", "prims.", "profiler.")


def disable_hub_kernels(undo: ExitStack, model: nn.Module) -> None:
    """Until ``undo`` closes, have layers run their PyTorch code instead of kernels from Hugging Face's Hub.

    Such a kernel may have no backward pass. Even if it has one, this library has no fast rule for it, and
    would have to compute its parameters' gradients slowly, one example at a time.
    """
    for module in model.modules():
        compat.disable_kernel_fetching(undo, module)
        for layer in (module, *compat.kernel_function_layers(module)):
            _disable_hub_kernel(undo, layer)


def _disable_hub_kernel(undo: ExitStack, layer: nn.Module) -> None:
    name = compat.inner_forward_name(layer)  # "forward", unless accelerate has wrapped it
    if name not in vars(layer):  # the layer runs its class's own forward
        return

    if compat.has_hub_kernel(layer) and isinstance(vars(layer)[name], MethodType):
        set_temporarily(undo, layer, name, MethodType(type(layer).forward, layer))
    elif hasattr(type(layer), "kernel_layer_name"):
        # The class accepts Hub kernels, but this forward may be the user's own. So it stays, and is checked.
        undo.enter_context(layer.register_forward_hook(_require_layer_backward))


def disable_inference_kernels(undo: ExitStack, model: nn.Module) -> None:
    """Keep bitsandbytes from permanently repacking 4-bit weights, as it does in eval mode on some CPUs.

    Its backward pass cannot read the repacked layout.
    """
    for name, module in model.named_modules():
        if not vars(module).get("support_avx512bf16_for_cpu"):
            continue

        set_temporarily(undo, module, "support_avx512bf16_for_cpu", False)
        quant_state = getattr(module.weight, "quant_state", None)
        if getattr(quant_state, "packing_format_for_cpu", False):
            raise ModelError(
                f"bitsandbytes has repacked the weight of {name} for inference, which has no backward "
                "pass.\nLoad the model again, and do not run it in eval mode before this."
            )


class RequireBackward(TorchFunctionMode):
    """Raises an error when an extension's operator in ``torch.ops`` has no backward pass."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_extension = isinstance(func, _OPERATOR_TYPES) and not str(func).startswith(_BUILT_IN_NAMESPACES)
        if is_extension and _stops_gradients(tensors_in([args, kwargs]), result):
            raise _no_backward_error(f"The operation {func}")
        return result


def _require_layer_backward(layer: nn.Module, inputs: Any, output: Any) -> None:
    """A forward hook that raises an error if gradients cannot flow through the layer."""
    if _stops_gradients([*tensors_in(inputs), *layer.parameters()], output):
        raise _no_backward_error(f"The kernel of {type(layer).__name__}")


def _stops_gradients(inputs: Sequence[Tensor], output: Any) -> bool:
    """Whether a call had inputs that require a gradient, and gave no output that can propagate one."""
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in inputs):
        return False
    if output is None:  # the call wrote its result to one of its arguments
        return True

    results = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    return bool(results) and not any(map(_has_backward, results))


def _has_backward(tensor: Tensor) -> bool:
    if not tensor.requires_grad:
        return False
    # An operator without a derivative gets a stand-in node, such as NotImplemented or WarnNotImplemented.
    return tensor.grad_fn is None or not tensor.grad_fn.name().endswith("NotImplemented")


def _no_backward_error(subject: str) -> ModelError:
    return ModelError(
        f"{subject} has no backward pass, so the gradients of all that comes before it would be wrong.\n"
        "Use the model's plain PyTorch code: for Hugging Face's, load it with use_kernels=False and "
        'attn_implementation="sdpa".'
    )

"""Prepare a model for computing per-example gradients, and restore it afterwards.

`eval_context` is the one place that changes the user's model, and it undoes every change. The file also
removes the wrappers that would hide a model's autograd graph.
"""

import random
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from infometric.core import compat
from infometric.core.attributes import restore_attributes_on_exit, set_temporarily
from infometric.core.errors import ArgumentError
from infometric.core.layout import Layout
from infometric.core.random import global_states, with_global_states
from infometric.model.checkpointing import ActivationCheckpointing
from infometric.model.missing_backward import disable_hub_kernels, disable_inference_kernels
from infometric.model.writes import WriteTracker

T = TypeVar("T")

_MAX_COPIED_BUFFER = 2**16  # elements; larger buffers are weights of some kind, such as quantised ones
_WRAPPER_PREFIXES = rf"(?:module\.|{compat.COMPILED_CHILD}\.)*"


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any ``torch.compile`` and data-parallel wrappers, which would hide its graph."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"The model must be a torch.nn.Module, not a {type(model).__name__}.\n"
            "To call it in a special way, pass forward=lambda model, batch: ..."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)

    compiled = dict(model.named_children()).get(compat.COMPILED_CHILD)
    return model if compiled is None else unwrap(compiled)


def strip_wrapper_prefix(state: Mapping[str, Any], layout: Layout) -> tuple[dict[str, Any], str]:
    """Remove the prefix, such as ``"module."``, that wrappers add to the names in a state dict.

    Returns:
        The state dict under the names that ``layout`` uses, and the prefix that was removed.
    """
    first_name = next(iter(layout.shapes))
    pattern = re.compile(_WRAPPER_PREFIXES + re.escape(first_name))
    shortest_match = min(filter(pattern.fullmatch, state), key=len, default=first_name)

    prefix = shortest_match.removesuffix(first_name)
    if not all(name.startswith(prefix) for name in state):
        prefix = ""
    return {name.removeprefix(prefix): value for name, value in state.items()}, prefix


class ForwardHelpers(NamedTuple):
    """What each forward pass within `eval_context` needs.

    Attributes:
        writes: To be entered around the pass, so that the model's writes to its weights can be undone.
        checkpointing: Its ``intercept`` is to be called if the pass calls ``torch.utils.checkpoint``.
    """

    writes: WriteTracker
    checkpointing: ActivationCheckpointing


@contextmanager
def eval_context(model: nn.Module, selected: Collection[Tensor]) -> Iterator[ForwardHelpers]:
    """Put ``model`` in eval mode, with autograd on for the ``selected`` parameters alone.

    On exit, even by an exception, this restores the model's modes, buffers, gradients and flags, and the
    global random states. It restores the weights too, if the model was run within `ForwardHelpers.writes`.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(preserve_random_states({tensor.device for tensor in selected}))
        _disable_fusion(undo)
        writes = _restore_model_on_exit(undo, model)

        disable_hub_kernels(undo, model)
        disable_inference_kernels(undo, model)
        with writes:
            _enter_eval_mode(model)
        checkpointing = ActivationCheckpointing(undo, model)

        selected_ids = {id(tensor) for tensor in selected}
        for parameter in model.parameters():
            parameter.requires_grad = id(parameter) in selected_ids
        yield ForwardHelpers(writes, checkpointing)


def without_graph(run_model: Callable[[], T]) -> T:
    """Call a function with autograd off, and again with it on if the model takes derivatives itself."""
    with suppress(RuntimeError), torch.no_grad():
        return run_model()
    return run_model()


@contextmanager
def unfused_recurrence() -> Iterator[None]:
    """Run RNNs step by step: fused kernels hide the weights, and cuDNN's has no backward in eval mode."""
    with ExitStack() as undo:
        set_temporarily(undo, torch.backends.cudnn, "enabled", False)
        set_temporarily(undo, torch.backends.mkldnn, "enabled", False)
        yield


@contextmanager
def preserve_random_states(devices: Iterable[torch.device]) -> Iterator[None]:
    """On exit, restore the global random states of Python, NumPy, and torch's CPU and ``devices``."""
    with with_global_states(global_states(devices)), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


def _disable_fusion(undo: ExitStack) -> None:
    """Disable attention's fast path and ``torch.compile``.

    They would hide parameters from the autograd graph, or make outputs depend on whether there is a graph.
    """
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    if compat.is_compiler_loaded():
        undo.enter_context(torch.compiler.set_stance("force_eager"))


def _restore_model_on_exit(undo: ExitStack, model: nn.Module) -> WriteTracker:
    """Arrange for the model's attributes, tensors and gradients to be restored when ``undo`` closes."""
    for module in model.modules():
        restore_attributes_on_exit(undo, module)

    writes = WriteTracker([*model.parameters(), *model.buffers()])
    undo.callback(writes.restore)
    for buffer in model.buffers():
        if not nn.parameter.is_lazy(buffer) and buffer.numel() <= _MAX_COPIED_BUFFER:
            writes.save_copy(buffer)  # batch norm updates its statistics inside its kernel

    for parameter in model.parameters():
        undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        set_temporarily(undo, parameter, "grad", None)
    return writes


def _enter_eval_mode(model: nn.Module) -> None:
    """Switch to eval mode, honouring overrides of ``train``.

    If an override changes weights, as when a LoRA layer merges its adapter in eval mode, that is undone.
    """
    overriding = [module for module in model.modules() if type(module).train is not nn.Module.train]
    if overriding:
        attributes_before = [(module, dict(vars(module))) for module in overriding]
        writes = WriteTracker(model.parameters())
        with writes, suppress(NotImplementedError):  # an exported model has no modes
            # Training mode drops what a model such as LeViT caches in eval mode: functions of its
            # parameters, often without their graph.
            model.train()
            model.eval()

        for module, attributes in attributes_before:
            if any(map(writes.has_changed, _layer_parameters(module))):
                vars(module).update(attributes)
        writes.restore()

    for module in model.modules():
        module.training = False


def _layer_parameters(module: nn.Module) -> Iterator[Tensor]:
    """The parameters of a layer and of the layers that it wraps. For a whole network, its direct ones."""
    has_grandchildren = any(list(child.children()) for child in module.children())
    return module.parameters(recurse=not has_grandchildren)

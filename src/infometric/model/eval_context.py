"""Borrow a model, and give it back as it was."""

import random
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infometric.core.attributes import keep_attributes, set_temporarily
from infometric.core.errors import ArgumentError
from infometric.core.layout import Layout
from infometric.core.random import drawing_from, global_states
from infometric.model.checkpointing import keep_checkpointing
from infometric.model.kernels import disable_hub_kernels, disable_inference_kernels
from infometric.model.writes import Writes

_SMALL_BUFFER = 2**16  # numbers; larger ones are weights of some kind, such as quantised ones


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside ``torch.compile`` and data-parallel wrappers, which hide its graph."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"The model must be a torch.nn.Module, not a {type(model).__name__}.\n"
            "To call it in a special way, pass forward=lambda model, batch: ..."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod") if "_orig_mod" in model._modules else None
    return model if inner is None else unwrap(inner)


def unwrapped(state: Mapping[str, Any], layout: Layout) -> tuple[dict[str, Any], str]:
    """A state dict under the names that a metric has, and the prefix that such wrappers put before those."""
    first = next(iter(layout.shapes))
    names = filter(re.compile(r"(?:module\.|_orig_mod\.)*" + re.escape(first)).fullmatch, state)
    prefix = min(names, key=len, default=first).removesuffix(first)
    if not all(name.startswith(prefix) for name in state):
        prefix = ""
    return {name.removeprefix(prefix): value for name, value in state.items()}, prefix


@contextmanager
def eval_context(model: nn.Module, selected: Collection[Tensor]) -> Iterator[Writes]:
    """Put ``model`` in eval mode, with autograd on for the ``selected`` parameters alone.

    On leaving, by an exception too, its modes, buffers, gradients and flags and the global random
    states are as before. So are its weights, if it is run within the `Writes` that this gives.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        _keep_random_states(undo, {tensor.device for tensor in selected})
        _keep_graph_plain(undo)
        for module in model.modules():
            keep_attributes(undo, module)
        writes = Writes([*model.parameters(), *model.buffers()])
        undo.callback(writes.undo)
        for buffer in model.buffers():
            if not nn.parameter.is_lazy(buffer) and buffer.numel() <= _SMALL_BUFFER:
                writes.keep(buffer)  # batch norm's kernel writes to its statistics
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            set_temporarily(undo, parameter, "grad", None)
        disable_hub_kernels(undo, model)
        disable_inference_kernels(undo, model)
        with writes:
            _enter_eval_mode(model)
        keep_checkpointing(undo, model)
        wanted = {id(tensor) for tensor in selected}
        for parameter in model.parameters():
            parameter.requires_grad = id(parameter) in wanted
        yield writes


@contextmanager
def unfused_recurrence() -> Iterator[None]:
    """Run RNNs step by step: fused kernels hide the weights, and cuDNN's has no backward in eval mode."""
    with ExitStack() as undo:
        set_temporarily(undo, torch.backends.cudnn, "enabled", False)
        set_temporarily(undo, torch.backends.mkldnn, "enabled", False)
        yield


def _enter_eval_mode(model: nn.Module) -> None:
    """Honour overrides of ``train``, but for those that change weights, as LoRA layers do when they merge.

    The way leads through training mode, which drops what a model such as LeViT caches in eval mode:
    functions of its parameters, often without their graph.
    """
    overriding = [module for module in model.modules() if type(module).train is not nn.Module.train]
    if overriding:
        before = [(module, dict(vars(module))) for module in overriding]
        with Writes(model.parameters()) as writes, suppress(NotImplementedError):  # an export has no modes
            model.train()
            model.eval()
        for module, attributes in before:
            if any(map(writes.changed, _weights_of(module))):
                vars(module).update(attributes)
        writes.undo()
    for module in model.modules():
        module.training = False


def _weights_of(module: nn.Module) -> Iterator[Tensor]:
    """Those of a layer and of the layers that it wraps, but not all of a network's."""
    return module.parameters(recurse=not any(child._modules for child in module.children()))


def _keep_random_states(undo: ExitStack, devices: set[torch.device]) -> None:
    undo.enter_context(drawing_from(global_states(devices)))
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())


def _keep_graph_plain(undo: ExitStack) -> None:
    """Switch off what would hide parameters from the autograd graph, or make outputs depend on it."""
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    if "torch._dynamo" in sys.modules:  # slow to import, and nothing can be compiled without it
        undo.enter_context(torch.compiler.set_stance("force_eager"))

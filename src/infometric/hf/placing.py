"""Fit a model into the memory that there is: where its weights go, and whether activations are kept."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import nn

from infometric.cli.messages import say
from infometric.cli.options import Inputs
from infometric.core.errors import ArgumentError
from infometric.core.extras import require
from infometric.core.layout import select_parameters
from infometric.core.memory import format_bytes, free_host_memory, free_memory
from infometric.hf.subject import Subject, float_type

_USABLE = 0.8  # of a GPU's free memory, for weights and sums
_SAVED = 35  # numbers that a transformer keeps for each token, layer and unit of its width
_PATCHES = 256  # of an image, roughly


def place(subject: Subject, inputs: Inputs, device: torch.device, ranks: int, batches: Iterable[Any]) -> str:
    """Move the model, and return where it is in words."""
    model, free = subject.model, free_memory(device)
    if any(hasattr(module, "_hf_hook") for module in model.modules()):  # by accelerate, for want of room
        _choose_checkpointing(subject, inputs, batches, 0)
        return "as the model was placed"
    selected = select_parameters(model, inputs.params or None).values()
    sums = inputs.sum_bytes(ranks) * sum(parameter.numel() for parameter in selected)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    free += sum(own.nbytes for own in model.parameters() if own.is_cuda and own.device == device)
    need, where = weights + sums, device.type if ranks == 1 else f"{device.type}, {ranks} ranks"
    if inputs.shard and ranks > 1:
        _shard(model, device, ranks)
        room, where = free - weights / ranks - sums, f"{where}, sharded"
    elif inputs.device == "auto" and device.type == "cuda" and ranks == 1 and need > _USABLE * free:
        room, where = (1 - _USABLE) * free, _spread(model, _USABLE * weights / need)
        say(f"The model{' with its sums' * bool(sums)} needs {format_bytes(need)}, so it goes to {where}.")
    else:
        model.to(device)
        room = free - need
    _choose_checkpointing(subject, inputs, batches, room / 2)  # the rest is for logits and gradients
    return where


def _spread(model: nn.Module, share: float) -> str:
    """Give the weights that ``share`` of each GPU. The rest wait on the CPU until they are used."""
    accelerate = require("accelerate", "hf", "A model that does not fit one GPU")
    gpus = range(torch.cuda.device_count())
    limits: dict[int | str, int] = {n: int(share * free_memory(torch.device("cuda", n))) for n in gpus}
    limits["cpu"] = free_host_memory() + sum(parameter.nbytes for parameter in model.parameters())
    whole = list({type(block).__name__ for block in _blocks(model)})
    places = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=whole)
    if set(places.values()) == {"cpu"}:
        accelerate.cpu_offload(model, torch.device("cuda", 0))
    else:
        accelerate.dispatch_model(model, places, force_hooks=True)
    return ", ".join(sorted({own if own == "cpu" else f"cuda:{own}" for own in places.values()}))


def _shard(model: nn.Module, device: torch.device, ranks: int) -> None:
    """A block reaches the device whole only while it is cut up. Tied weights must stay with the root."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    mesh, everywhere = init_device_mesh(device.type, (ranks,)), uses(model)
    for block in _blocks(model):
        if (own := uses(block)) and all(count == everywhere[parameter] for parameter, count in own.items()):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def _blocks(module: nn.Module, declared: Iterable[str] = ()) -> Iterator[nn.Module]:
    """The layers that a Hugging Face model declares, or else the members of the outermost lists."""
    declared = declared or getattr(module, "_no_split_modules", None) or ()
    listed = not declared and isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if type(child).__name__ in declared or (listed and type(child).forward is not nn.Module.forward):
            yield child
        else:
            yield from _blocks(child, declared)


def _choose_checkpointing(subject: Subject, inputs: Inputs, batches: Iterable[Any], room: float) -> None:
    kind: Any = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())
    layers: list[Any] = [module for module in subject.model.modules() if isinstance(module, kind)]
    if inputs.checkpointing == "on" and not layers:
        cause = f"{inputs.model} has no switch for activation checkpointing."
        raise ArgumentError(f"{cause}\nLeave out --checkpointing, and use a smaller --batch-size.")
    if inputs.checkpointing == "auto":
        sizes = _activations(subject, batches, len(layers)) if "head" in subject.settings else ()
        if not (need := next((size for size in sizes if size > room), 0)):
            return
        say(f"A batch's activations may need {format_bytes(need)}, so activation checkpointing is on.")
    for layer in layers:
        layer.gradient_checkpointing = inputs.checkpointing != "off"


def _activations(subject: Subject, batches: Iterable[Any], layers: int) -> Iterator[int]:
    """An estimate in bytes for each batch of a Hugging Face model. Images and arrays are all of one size."""
    model: Any = subject.model
    width = getattr(model.config.get_text_config(), "hidden_size", 0)
    for batch in islice(batches, None if "max length" in subject.settings else 1):
        tokens = (len(own) * _PATCHES if own.is_floating_point() else own.numel() for own in batch.values())
        yield _SAVED * layers * width * max(tokens) * float_type(model).itemsize

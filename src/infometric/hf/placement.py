"""Fit a model into the available memory: choose devices for its weights, and activation checkpointing.

"The sums" are the running totals over examples from which the result is made. They need memory too.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from infometric.core import compat
from infometric.core.errors import ArgumentError
from infometric.core.extras import require
from infometric.core.layout import select_parameters
from infometric.core.memory import format_bytes, free_host_memory, free_memory
from infometric.core.wording import Option, Phrase
from infometric.hf.arrays import input_dtype
from infometric.hf.workload import Workload
from infometric.model.uncut_texts import SAVED_ACTIVATIONS, UncutTexts

logger = logging.getLogger(__name__)

_WEIGHTS_SHARE = 0.8  # of a GPU's free memory, for the weights and the sums
_ACTIVATIONS_SHARE = 0.5  # of what those leave; the rest is for logits and gradients
_PATCHES_PER_IMAGE = 256  # roughly


def choose_device(name: str) -> torch.device:
    """The device that a name means for this process. Under torchrun, "cuda" is the GPU of its local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"

    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        available.append("mps")
    if name not in available:
        raise ArgumentError(
            f"There is no device {name!r} here.",
            remedy=Phrase(
                "Use {option} with {devices}.", option=Option("device"), devices=", ".join(available)
            ),
        )
    return torch.device(name)


def place(
    workload: Workload, batches: Iterable[Any], device: torch.device, *, ranks: int = 1, sum_bytes: float = 0
) -> str:
    """Move the model, set its activation checkpointing, and return where it is, in words.

    A model that the caller has loaded is left as it is. Batches of long texts that cannot fit are refused.

    Args:
        workload: Holds the model, and the options on its placement.
        batches: The batches that it will get, to estimate the size of its activations.
        device: What `choose_device` gave.
        ranks: The number of processes that share the work.
        sum_bytes: The bytes that the sums take on the device, for each element of the selected parameters.
    """
    model = workload.model
    options = workload.model_options
    texts = None if workload.data.preprocessing.max_length is None else UncutTexts.of(batches)

    placement = "as the model was placed"
    sums = 0.0
    if not options.is_loaded:
        budget = 0.0  # if Accelerate has spread or offloaded the model, memory is short
        if not any(compat.accelerate_hooks(module) for module in model.modules()):
            selected = select_parameters(model, options.params or None).values()
            sums = sum_bytes * sum(parameter.numel() for parameter in selected)
            placement, budget = _move(workload, device, ranks, sums)
        batch_tokens = texts.batch_tokens if texts else _tokens_of_arrays(workload, batches)
        _set_checkpointing(workload, batch_tokens, budget)

    if texts and workload.data_options.max_length is None:
        texts.check_memory(model, reserved=sums / ranks if options.shard else sums)
    return placement


def _move(workload: Workload, device: torch.device, ranks: int, sums: float) -> tuple[str, float]:
    """Move the model. Returns where it is, and the bytes that its activations may take."""
    model = workload.model
    options = workload.model_options
    weights = sum(parameter.nbytes for parameter in model.parameters())
    needed = weights + sums
    free = free_memory(device)
    if device.type == "cuda":  # weights that are there already are counted in `needed`
        free += sum(parameter.nbytes for parameter in model.parameters() if parameter.device == device)

    placement = device.type if ranks == 1 else f"{device.type}, {ranks} ranks"
    may_spread = options.device == "auto" and device.type == "cuda" and ranks == 1
    if options.shard and ranks > 1:
        _shard(model, device, ranks)
        placement += ", sharded"
        remaining = free - weights / ranks - sums
    elif may_spread and needed > _WEIGHTS_SHARE * free:
        placement = _spread_over_gpus(model, share=_WEIGHTS_SHARE * weights / needed)
        remaining = (1 - _WEIGHTS_SHARE) * free
        subject = "The model with its sums" if sums else "The model"
        logger.info(f"{subject} needs {format_bytes(needed)}, so it goes to {placement}.")
    else:
        model.to(device)
        remaining = free - needed

    return placement, _ACTIVATIONS_SHARE * remaining


def _spread_over_gpus(model: nn.Module, share: float) -> str:
    """Fill ``share`` of each GPU with weights, offload the rest to the CPU, and return the devices' names."""
    accelerate = require("accelerate", "hf", "A model that does not fit one GPU")
    limits: dict[int | str, int] = {}
    for index in range(torch.cuda.device_count()):
        limits[index] = int(share * free_memory(torch.device("cuda", index)))
    limits["cpu"] = free_host_memory() + sum(parameter.nbytes for parameter in model.parameters())

    block_classes = list({type(block).__name__ for block in _blocks(model)})
    device_map = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=block_classes)
    devices = set(device_map.values())
    if devices == {"cpu"}:
        accelerate.cpu_offload(model, torch.device("cuda", 0))
    else:
        accelerate.dispatch_model(model, device_map, force_hooks=True)
    return ", ".join(sorted("cpu" if device == "cpu" else f"cuda:{device}" for device in devices))


def _shard(model: nn.Module, device: torch.device, ranks: int) -> None:
    """Shard with FSDP2 a block at a time, so that only one block is ever whole on the device."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks,))
    uses_in_model = _count_uses(model)
    for block in _blocks(model):
        uses = _count_uses(block)
        # A weight that is tied to one outside the block must stay with the root.
        self_contained = all(count == uses_in_model[parameter] for parameter, count in uses.items())
        if uses and self_contained:
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def _count_uses(module: nn.Module) -> Counter[nn.Parameter]:
    """Under how many names a module holds each of its parameters."""
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module, block_classes: Iterable[str] = ()) -> Iterator[nn.Module]:
    """The layers that a Hugging Face model declares as unsplittable, or else those of the outermost lists."""
    block_classes = block_classes or compat.no_split_class_names(module)
    children_are_blocks = not block_classes and isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        has_forward = type(child).forward is not nn.Module.forward  # unlike a container
        if type(child).__name__ in block_classes or (children_are_blocks and has_forward):
            yield child
        else:
            yield from _blocks(child, block_classes)


def _set_checkpointing(workload: Workload, batch_tokens: int, budget: float) -> None:
    """Switch activation checkpointing as asked; for "auto", on if a batch would exceed ``budget`` bytes."""
    mode = workload.model_options.checkpointing
    layers: list[Any] = [
        module for module in workload.model.modules() if compat.is_checkpointing_layer(module)
    ]
    if mode == "on" and not layers:
        raise ArgumentError(
            f"{workload.model_options.name} has no switch for activation checkpointing.",
            remedy=Phrase(
                "Leave out {checkpointing}, and use a smaller {batch_size}.",
                checkpointing=Option("checkpointing"),
                batch_size=Option("batch_size"),
            ),
        )

    if mode == "auto":
        size = _activation_bytes(workload, batch_tokens, layers=len(layers))
        if not size or size <= budget:
            return
        logger.info(
            f"A batch's activations may need {format_bytes(size)}, so activation checkpointing is on."
        )

    for layer in layers:
        layer.gradient_checkpointing = mode != "off"


def _activation_bytes(workload: Workload, batch_tokens: int, layers: int) -> int:
    """Estimate the saved activations of a batch. Only a Hugging Face model's config allows that."""
    if not batch_tokens:
        return 0
    model: Any = workload.model
    hidden_size: int = getattr(model.config.get_text_config(), "hidden_size", 0)
    return batch_tokens * SAVED_ACTIVATIONS * layers * hidden_size * input_dtype(model).itemsize


def _tokens_of_arrays(workload: Workload, batches: Iterable[Any]) -> int:
    """The tokens of a batch of arrays, or the patches of its images. All such batches are of one size."""
    if workload.data.preprocessing.head is None:  # a script's batches may be anything
        return 0
    batch: dict[str, torch.Tensor] = next(iter(batches), {})
    tensors = batch.values()
    counts = (
        len(array) * _PATCHES_PER_IMAGE if array.is_floating_point() else array.numel() for array in tensors
    )
    return max(counts, default=0)

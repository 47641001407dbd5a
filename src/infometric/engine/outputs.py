"""Call the model on a batch, and bring its output into one form."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from infometric.core.errors import ShapeError
from infometric.engine.batches import copy_to, tensors_in
from infometric.engine.state import unfused_recurrence
from infometric.engine.tokens import LABEL_KEYS, is_causal, scored_positions
from infometric.geometry.exponential import ExponentialFamily

Forward = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Output:
    """A batch's output.

    Attributes:
        values: ``(examples, positions, *event)``, attached to the autograd graph.
        mask: Which positions count, ``(examples, positions)``; None if all do.
    """

    values: Tensor
    mask: Tensor | None


@dataclass(frozen=True)
class Caller:
    """A model, with the way to call it and the family that reads its output."""

    model: nn.Module
    forward: Forward | None
    family: ExponentialFamily

    def __call__(self, batch: Any) -> Output:
        batch = copy_to(batch, self._device)
        with unfused_recurrence() if self._recurrent else nullcontext():
            result = self._call(batch) if self.forward is None else self.forward(self.model, batch)
        mask = None
        if self.forward is not None and type(result) in (tuple, list) and len(result) == 2:
            result, mask = result
        values = self.family.arrange(_tensor_of(result))
        split = values.ndim - self.family.event_ndim
        places, event = values.shape[:split], values.shape[split:]
        if self.forward is None:
            _check_examples(len(values), batch)
        if mask is None:
            mask = scored_positions(self.model, batch, values, places, self.causal, self.forward is None)
        flat = (len(values), math.prod(places[1:]))
        if mask is not None:
            mask = _spread(mask, places).to(values.device).reshape(flat)
        return Output(values.reshape(flat + event), mask)

    @cached_property
    def causal(self) -> bool:
        """Whether position t predicts token t + 1."""
        return is_causal(self.model)

    @cached_property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def _recurrent(self) -> bool:
        return any(isinstance(module, nn.RNNBase) for module in self.model.modules())

    def _call(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
            if "labels" in batch and hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
                teacher_force: Any = self.model.prepare_decoder_input_ids_from_labels
                inputs.setdefault("decoder_input_ids", teacher_force(labels=batch["labels"]))
            return self.model(**inputs)
        packed = isinstance(batch, nn.utils.rnn.PackedSequence)
        return self.model(batch[0] if isinstance(batch, tuple | list) and not packed else batch)


def _tensor_of(result: Any) -> Tensor:
    values = (
        result.get("logits", result) if isinstance(result, Mapping) else getattr(result, "logits", result)
    )
    if not isinstance(values, Tensor) or not values.is_floating_point():
        found = f"a tensor of {values.dtype}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise ShapeError(
            f"The model returned {found}, not a floating-point tensor or an object with .logits.\n"
            "Pick the output with forward=lambda model, batch: ..."
        )
    return values


def _check_examples(examples: int, batch: Any) -> None:
    """Catch outputs such as ``(examples * tokens, classes)``, which would change the scale."""
    inputs = batch[0] if type(batch) in (tuple, list) else batch
    shapes = [tuple(tensor.shape) for tensor in tensors_in(inputs)]
    if isinstance(inputs, Tensor | Mapping) and shapes and not any(examples in s[:2] for s in shapes):
        raise ShapeError(
            f"Axis 0 of the output must be the examples, but it has size {examples} for an input of "
            f"shape {shapes[0]}.\nPass forward=..., returning an output with one row per example."
        )


def _spread(mask: Any, places: torch.Size) -> Tensor:
    """A mask over the leading axes of ``places``, as booleans over all of them."""
    fits = isinstance(mask, Tensor) and mask.ndim > 0 and mask.shape == places[: mask.ndim]
    if not fits or not (mask.dtype == torch.bool or ((mask == 0) | (mask == 1)).all()):
        found = f"a {mask.dtype} tensor of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else "none"
        raise ShapeError(
            f"forward returned a pair, whose second item must be a mask of zeros and ones of shape "
            f"{tuple(places)}, but is {found}.\nReturn the output alone, or (output, mask)."
        )
    spread: Tensor = mask.bool().reshape(mask.shape + (1,) * (len(places) - mask.ndim)).expand(places)
    return spread

"""Batches of NumPy arrays, which reach the model without any preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infometric.data.records import Record
from infometric.hf.batches import ExampleCounts


@dataclass(frozen=True)
class ArrayCollator:
    """Passes several arrays by their names, or a single array as the model's main input.

    Attributes:
        main_input: The name of that input, such as ``"input_ids"``.
        dtype: The dtype for floating-point arrays.
    """

    main_input: str
    dtype: torch.dtype

    def __call__(self, records: Sequence[Record], counts: ExampleCounts) -> dict[str, Tensor]:
        # Every collator is given `counts`. Arrays are never truncated, so this one has nothing to add.
        batch, labels = stack_arrays(records, self.dtype)
        if len(batch) == 1:
            (only_input,) = batch.values()
            batch = {self.main_input: only_input}
        if labels is not None:
            batch["labels"] = labels
        return batch


def stack_arrays(records: Sequence[Record], dtype: torch.dtype) -> tuple[dict[str, Tensor], Tensor | None]:
    """Stack the records' inputs by name, and their labels if they have any.

    Floating-point arrays are cast to ``dtype`` and integers to int64. Booleans stay booleans.
    """
    inputs = {}
    for name in records[0].value:
        inputs[name] = _stack([record.value[name] for record in records], dtype)

    if records[0].label is None:
        return inputs, None
    return inputs, _stack([record.label for record in records], dtype)


def input_dtype(model: nn.Module) -> torch.dtype:
    """The dtype that a model's floating-point inputs need: that of its first floating-point parameter."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            return parameter.dtype
    return torch.float32


def _stack(rows: list[Any], dtype: torch.dtype) -> Tensor:
    array = np.stack(rows)
    if array.dtype.kind == "f":
        # Torch has no longdouble. It takes float64, which holds the smaller floats exactly.
        return torch.from_numpy(array.astype(np.float64)).to(dtype)
    if array.dtype.kind == "b":
        return torch.from_numpy(array)
    return torch.from_numpy(array.astype(np.int64))

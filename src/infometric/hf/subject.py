"""What every loader of MODEL gives, and what their batches have in common."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infometric.data.opening import Data
from infometric.data.records import Record
from infometric.model.outputs import Forward

#: Turns records into a batch, and counts in its second argument what it did to them, such as truncation.
Collate = Callable[[Sequence[Record], Counter[str]], Any]


@dataclass(frozen=True)
class Subject:
    """A model with all that is needed to run it on records.

    Attributes:
        family: What the model's output means.
        data: The records as it takes them, such as windows of tokens in place of a file's texts.
        definition: What defines the model besides its weights, for a checkpoint to compare.
        settings: How it treats the data, for the report.
        forward: How to call it on a batch, if not in the usual way.
    """

    model: nn.Module
    family: str
    data: Data
    collate: Collate
    definition: str
    settings: dict[str, str] = field(default_factory=dict)
    forward: Forward | None = None


def stack_arrays(records: Sequence[Record], dtype: torch.dtype) -> tuple[dict[str, Tensor], Tensor | None]:
    """Inputs by name, and labels if there are any: fractions in the model's type, whole numbers in int64."""

    def stack(rows: list[Any]) -> Tensor:
        array = np.stack(rows)
        if array.dtype.kind == "f":
            return torch.from_numpy(array.astype(np.float64)).to(dtype)
        return torch.from_numpy(array if array.dtype.kind == "b" else array.astype(np.int64))

    inputs = {name: stack([record.value[name] for record in records]) for name in records[0].value}
    return inputs, None if records[0].label is None else stack([record.label for record in records])


def float_type(model: nn.Module) -> torch.dtype:
    """The type that the model's inputs need."""
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)

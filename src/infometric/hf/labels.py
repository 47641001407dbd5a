"""Read a classifier's labels from records. The empirical Fisher takes its gradients at those labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infometric.core.wording import Option, Phrase
from infometric.data.records import Origin, Record, data_error

_NO_LABEL = Phrase("there is no label. Name their column with {option}.", option=Option("label_column"))


@dataclass(frozen=True)
class LabelReader:
    """Turns the records' labels into a vector. Each is a class's name or index, or a regression target.

    Attributes:
        path: Where the records are from, for messages.
        config: The model's config, whose ``id2label`` names the classes.
        family: The output distribution. Only ``"categorical"`` has classes.
    """

    path: Origin
    config: Any
    family: str

    def __call__(self, records: Sequence[Record]) -> Tensor:
        return torch.tensor([self._read(record) for record in records], device="cpu")

    def _read(self, record: Record) -> int | float:
        if record.label is None:
            raise data_error(self.path, record.row, _NO_LABEL)

        label = str(record.label).strip().casefold()
        if self.family == "categorical":
            if label in self._class_indices:
                return self._class_indices[label]
            expected = f"one of the model's classes, such as {self.config.id2label[0]!r} or 0"
        else:
            try:
                return float(label)
            except ValueError:
                expected = "a number"

        cause = f"the label {record.label!r} is not {expected}."
        if isinstance(record.value, Path):  # an image: name its file, since its row is only a running number
            raise data_error(record.value, None, cause)
        raise data_error(self.path, record.row, cause)

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        """The index for each way to write a class, such as "1", "1.0" or "good". Names take precedence."""
        indices = {}
        for index in self.config.id2label:
            indices[str(index)] = int(index)
            indices[f"{index}.0"] = int(index)
        for index, name in self.config.id2label.items():
            indices[str(name).casefold()] = int(index)
        return indices

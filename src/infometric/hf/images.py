"""Batches for an image classifier, from image files or from the rows of an array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infometric.data.opening import Data
from infometric.data.pixels import NEARLY_BLACK, image_from_array, infer_white_level, open_image
from infometric.data.records import Record
from infometric.hf.batches import ExampleCounts
from infometric.hf.labels import LabelReader

_MAX_CHANNELS = 4


@dataclass(frozen=True)
class ImageCollator:
    """Resizes and normalises images with the model's image processor.

    Attributes:
        read_labels: Reads the labels, if they are wanted.
        white: The pixel value of white, if the images are the rows of an array; None if they are files.
    """

    processor: Any
    dtype: torch.dtype
    read_labels: LabelReader | None
    white: float | None = None

    def __call__(self, records: Sequence[Record], counts: ExampleCounts) -> dict[str, Tensor]:
        # Photographs are large, so only one at a time is held at its full size.
        pixels = torch.cat([self._process(record) for record in records])
        batch = {"pixel_values": pixels.to(self.dtype)}
        if self.read_labels is not None:
            batch["labels"] = self.read_labels(records)
        return batch

    def _process(self, record: Record) -> Any:
        if self.white is None:
            image = open_image(record.value)
        else:
            (array,) = record.value.values()
            image = image_from_array(array, self.white)
        return self.processor(image, return_tensors="pt")["pixel_values"]


def white_of_raw_images(data: Data, config: Any) -> float | None:
    """The value of white if an array's rows are raw images; None if they may be a processor's output."""
    first_arrays = list(next(iter(data)).value.values())
    if len(first_arrays) > 1 or not _has_image_shape(first_arrays[0]):
        return None

    rows = (row for record in data for row in record.value.values())
    extremes = np.concatenate([(row.min(), row.max()) for row in rows])

    # A processor gives floats with the channels first, which are negative in places or far below 255.
    first = first_arrays[0]
    channels_first = first.ndim == 3 and len(first) == getattr(config, "num_channels", 3)
    if first.dtype.kind == "f" and channels_first and (extremes.min() < 0 or extremes.max() < NEARLY_BLACK):
        return None
    return infer_white_level(data.reader.path, extremes)


def _has_image_shape(array: Any) -> bool:
    """Whether an array is greyscale ``(H, W)``, or has a few channels on its first or last axis."""
    if array.ndim == 3:
        return bool(min(array.shape[0], array.shape[2]) <= _MAX_CHANNELS)
    return bool(array.ndim == 2)

"""Numbers that come with the examples: weights, known spreads and distances."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, DataError, ShapeError
from infometric.core.numerics import accumulation_dtype, float64_device

BatchFunction = Callable[[Any], Any]


@dataclass(frozen=True, repr=False)
class BatchValue:
    """A user's ``function`` of the batch, for the argument ``name``."""

    name: str
    function: BatchFunction

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ArgumentError(
                f"{self.name} must be a function of the batch, so that each example keeps its own.\n"
                "Put the numbers in the data, and pick them with a function such as lambda batch: batch[2]."
            )

    def __call__(self, batch: Any, places: torch.Size, device: torch.device, ndim: int = 0) -> Tensor:
        """Its result as ``(*places, *item)``, where an item has ``ndim`` axes.

        The result may stop short of the last axes of ``places``, and then holds for all positions there.
        It keeps its type, as far as ``device`` has that.
        """
        values = self._tensor(batch)
        split = max(values.ndim - ndim, 0)
        leading, item = list(values.shape[:split]), values.shape[split:]
        while len(leading) > len(places) and 1 in (leading[-1], leading[0]):  # a column, or a squeezed output
            leading.pop(-1 if leading[-1] == 1 else 0)
        fits = all(own in (1, size) for own, size in zip(leading, places, strict=False))
        if len(item) < ndim or len(leading) > len(places) or not fits:
            raise ShapeError(
                f"{self.name} gave the shape {tuple(values.shape)}, but the output's examples and positions "
                f"have the shape {tuple(places)}.\nGive one entry per example or per position"
                + (f", on the axes before the last {ndim}." if ndim else ".")
            )
        if float64_device(device).type != device.type:
            values = values.float()
        padded = values.to(device).reshape((*leading, *[1] * (len(places) - len(leading)), *item))
        return padded.expand((*places, *item))

    def __repr__(self) -> str:
        return name_of(self.function)

    def _tensor(self, batch: Any) -> Tensor:
        found = self.function(batch)
        try:
            values = found if isinstance(found, Tensor) else torch.tensor(np.array(found), device="cpu")
        except (TypeError, ValueError) as error:
            raise DataError(f"{self.name} gave {found!r:.60}.\nReturn a tensor of numbers.") from error
        return values.detach()


def name_of(function: Any) -> str:
    """What to call a user's function in a ``repr``, which must be the same in every process."""
    return str(getattr(function, "__name__", type(function).__name__))


def weights_at(
    given: BatchValue, batch: Any, places: torch.Size, like: Tensor, mask: Tensor | None
) -> Tensor:
    """Checked weights ``(examples, positions)``, which are zero outside a ``mask`` of that shape."""
    weights = (
        given(batch, places, like.device)
        .to(accumulation_dtype(like.dtype))
        .reshape(places[0], places[1:].numel())
    )
    weights = weights if mask is None else weights.where(mask, 0)
    if not ((weights >= 0) & (weights < torch.inf)).all():
        raise DataError("A weight is negative, NaN or infinite.\nGive finite weights of zero or more.")
    return weights

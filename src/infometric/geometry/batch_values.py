"""Values that come with the examples: their weights, known standard deviations, and distances.

Users supply each as a function of the batch, such as ``weights=lambda batch: batch[2]``, so that a value
stays with its example however the data is shuffled or split. This module calls such a function and
broadcasts its result over the *positions* of the model's output, such as each example's tokens.
"""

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
    """A value for each example or position, which a user's function picks from the batch.

    Attributes:
        name: The argument that the function was passed as, for error messages.
        function: Takes a batch, and returns a tensor or an array.
    """

    name: str
    function: BatchFunction

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ArgumentError(
                f"{self.name} must be a function of the batch, so that each example keeps its own.\n"
                "Put the numbers in the data, and pick them with a function such as lambda batch: batch[2]."
            )

    def __call__(
        self, batch: Any, batch_shape: torch.Size, device: torch.device, item_ndim: int = 0
    ) -> Tensor:
        """Call the function, and broadcast its result to ``(*batch_shape, *item)``.

        Unlike in torch's broadcasting, axes are matched from the left: one value per example applies to
        all of that example's positions. The dtype is kept, except on a device without float64.

        Args:
            batch: The batch as the user's data yielded it.
            batch_shape: ``(examples, *positions)`` of the model's output.
            device: Where the result goes.
            item_ndim: The number of axes of one position's value: 0 for a weight, 2 for a distance matrix.
        """
        values = self._evaluate(batch)
        leading_ndim = max(values.ndim - item_ndim, 0)
        leading = list(values.shape[:leading_ndim])
        item_shape = values.shape[leading_ndim:]

        # Drop surplus axes of size 1: the values may be a column, or the output may have been squeezed.
        while len(leading) > len(batch_shape):
            if leading[-1] == 1:
                leading.pop()
            elif leading[0] == 1:
                leading.pop(0)
            else:
                break

        broadcasts = all(size in (1, wanted) for size, wanted in zip(leading, batch_shape, strict=False))
        if len(item_shape) < item_ndim or len(leading) > len(batch_shape) or not broadcasts:
            where = f", on the axes before the last {item_ndim}" if item_ndim else ""
            raise ShapeError(
                f"{self.name} gave the shape {tuple(values.shape)}, but the output's examples and positions "
                f"have the shape {tuple(batch_shape)}.\nGive one entry per example or per position{where}."
            )

        if float64_device(device).type != device.type:
            values = values.float()
        missing_axes = [1] * (len(batch_shape) - len(leading))
        values = values.to(device).reshape((*leading, *missing_axes, *item_shape))
        return values.expand((*batch_shape, *item_shape))

    def __repr__(self) -> str:
        return function_name(self.function)

    def _evaluate(self, batch: Any) -> Tensor:
        result = self.function(batch)
        if isinstance(result, Tensor):
            return result.detach()
        try:
            return torch.tensor(np.array(result), device="cpu")
        except (TypeError, ValueError) as error:
            raise DataError(f"{self.name} gave {result!r:.60}.\nReturn a tensor of numbers.") from error


def function_name(function: Any) -> str:
    """A callable's name for a ``repr``. Its own ``repr`` has an address, which differs between processes."""
    return str(getattr(function, "__name__", type(function).__name__))


def read_weights(
    source: BatchValue, batch: Any, batch_shape: torch.Size, like: Tensor, mask: Tensor | None
) -> Tensor:
    """The validated weights of a batch, ``(B, T)`` for B examples of T positions.

    Args:
        source: The user's ``weights`` function.
        batch: What that function is called with.
        batch_shape: ``(examples, *positions)`` of the model's output.
        like: The weights get this tensor's device and accumulation dtype.
        mask: ``(B, T)``. Where it is False the weight is zero, whatever the function gave.
    """
    weights = source(batch, batch_shape, like.device).to(accumulation_dtype(like.dtype))
    weights = weights.reshape(batch_shape[0], batch_shape[1:].numel())
    if mask is not None:
        weights = weights.where(mask, 0)
    if not ((weights >= 0) & (weights < torch.inf)).all():
        raise DataError("A weight is negative, NaN or infinite.\nGive finite weights of zero or more.")
    return weights

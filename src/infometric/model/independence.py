"""Check that a model treats the examples of a batch separately, and find how to run it on a few."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import MixingError, ModelError, ShapeError
from infometric.core.numerics import widen
from infometric.core.wording import Phrase
from infometric.model.batches import inputs_of, take
from infometric.model.outputs import Caller, Output

_COMPARED = 2**12  # numbers per example: enough to see any difference, and cheap on a vocabulary


def mixing_error() -> MixingError:
    """The error for a model whose examples interact."""
    return MixingError(
        "One example's output depends on the others in its batch, so it has no gradient of its own. Likely "
        "causes: batch norm without running statistics, a mean or softmax over axis 0, a sequence-first "
        "layer fed batch-first data, or an output whose axis 0 is not the examples.",
        remedy=Phrase("Correct the model or pass {forward}; if it is meant so, use batches of one example."),
    )


@dataclass(frozen=True)
class Splitter:
    """Runs the model on some examples of a batch, and holds them to its ``output`` on all of it.

    The ``tolerance`` is the relative difference that rounding can explain.
    """

    call: Caller
    batch: Any
    output: Output
    tolerance: float

    def part(self, picks: Sequence[int], axis: int | None) -> Tensor | None:
        """The outputs of the examples ``picks`` run by themselves, if differentiable and as in the batch.

        Without an ``axis`` to split along, the picks are all the examples.
        """
        values = self._run(picks, axis)
        return (
            values if values is not None and values.requires_grad and self._matches(values, picks) else None
        )

    def check(self) -> tuple[int, Tensor] | None:
        """Refuse a model that is random or mixes examples.

        Returns:
            An axis along which the batch can be split, and the outputs of at most two examples run that
            way. None if there is no such axis, as for a graph or a model with a fixed batch size.
        """
        examples = len(self.output.values)
        last = examples - 1
        picks = [last, 1] if examples > 2 else [last] * examples
        suspects = []
        for axis in (0, 1):
            if (values := self._run(picks, axis)) is not None:
                if self._matches(values, picks):
                    return axis, values
                # Two examples run as two show nothing of the split: a graph's list of edges has two rows too.
                if examples != 2 or self._run([0, 1, 1], axis) is not None:
                    suspects.append(axis)
        if not self._matches(self.call.again(self.batch), range(examples)):
            raise ModelError(
                "The model gives different outputs for the same batch, even in eval mode.\nSwitch off its "
                "sampling, functional dropout or quantisation observers, or draw its noise beforehand and "
                "pass it in the batch."
            )
        if suspects and not any(all(self._ignores_others(e, axis) for e in {0, last}) for axis in suspects):
            raise mixing_error()
        inputs = inputs_of(self.batch)
        if not suspects and self.call.forward is None and getattr(inputs, "shape", None) == (examples,):
            raise ShapeError(
                f"A batch has the shape ({examples},), but the model cannot take a part of it, so it seems "
                "to be one example.\nPass the whole tensor as data, or give each batch an axis of examples."
            )
        return None

    def _ignores_others(self, example: int, axis: int) -> bool:
        """Replace the others by copies. The kernels stay the same, so rounding is no excuse."""
        values = self._run([example] * len(self.output.values), axis)
        return values is None or self._matches(values[example : example + 1], [example])

    def _run(self, picks: Sequence[int], axis: int | None) -> Tensor | None:
        whole = self.output.values
        try:
            values = self.call.again(
                self.batch if axis is None else take(self.batch, picks, len(whole), axis)
            )
        except Exception:  # the whole batch ran, so the split is at fault, and there is a way without it
            return None
        return values if values.shape == (len(picks), *whole.shape[1:]) else None

    def _matches(self, values: Tensor, picks: Sequence[int]) -> bool:
        whole, mask = self.output.values.detach(), self.output.mask
        width = whole[0].numel()
        entries = torch.arange(0, width, -(-width // _COMPARED) | 1, device=whole.device)
        rows = torch.tensor(picks, device=whole.device)[:, None]
        expected, found = (
            widen(whole.flatten(1)[rows, entries]),
            widen(values.detach().flatten(1)[:, entries]),
        )
        if mask is not None:
            counted = mask[rows, entries // whole[0, 0].numel()]
            expected, found = expected.where(counted, 0), found.where(counted, 0)
        typical = float(expected.abs().where(expected.abs() < 1e4, 0).mean())  # not of masked logits
        return torch.allclose(found, expected, self.tolerance, self.tolerance * typical, equal_nan=True)

"""Hold batches back after their forward pass, so that examples from any of them can be run together."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infometric.engine.engine import Engine, Evaluation
from infometric.model.batches import batch_signature, concatenate_batches, select_examples, tensors_in
from infometric.model.independence import BatchSplitter
from infometric.model.outputs import Output

Rows = NDArray[np.int64]  # of examples, numbered through the whole pool

_MOST_BATCHES = 32
_MOST_NUMBERS = 2**24  # of inputs and outputs


class _Held:
    """What is kept of an evaluation, whose examples begin at row ``start``: no part of its graph."""

    def __init__(self, evaluation: Evaluation, start: int) -> None:
        self.batch, self.form = evaluation.batch, _form(evaluation)
        self.output = replace(evaluation.output, values=_compact(evaluation.output.values))
        self.rows = np.arange(start, start + evaluation.examples)
        self.numbers = sum(tensor.numel() for tensor in [*tensors_in(self.batch), self.output.values])


class Pool:
    """Consecutive batches of one form. A lone one stays ``live``, so that its graph can be used as it is."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._held: list[_Held] = []
        self._tolerance = 0.0
        self._output: Output | None = None
        self.live: Evaluation | None = None

    def __len__(self) -> int:
        return len(self._held)

    @property
    def batch_size(self) -> int:
        """The most examples to run at once: as many as in the largest batch."""
        return max(len(held.rows) for held in self._held)

    @property
    def full(self) -> bool:
        """Whether it can take no more."""
        if self._held and (self._held[0].form is None or self._engine.split_axis != 0):
            return True
        return len(self) >= _MOST_BATCHES or sum(held.numbers for held in self._held) >= _MOST_NUMBERS

    def expects(self, batch: Any) -> bool:
        """Whether a batch has the form of those here."""
        form = self._held[0].form if self._held else None
        return form is None or batch_signature(batch) == form[0]

    def accepts(self, evaluation: Evaluation) -> bool:
        """Whether its output has too."""
        return not self._held or _form(evaluation) == self._held[0].form

    def add(self, evaluation: Evaluation) -> None:
        """Hold a batch. `live` must have been let go of, if there is an earlier one."""
        if not self._held:
            self.live, self._tolerance = evaluation, evaluation.tolerance
        self._held.append(_Held(evaluation, sum(len(held.rows) for held in self._held)))
        self._output = None

    def clear(self) -> None:
        """Let go of all batches."""
        self._held, self._output, self.live = [], None, None

    def whole(self) -> Evaluation:
        """All the examples as one batch. Unless that is `live`, it has only outputs."""
        return self.live or Evaluation(self._engine, None, self._outputs())

    def rerun(self, picks: Rows) -> Iterator[tuple[Evaluation, Rows]]:
        """Evaluations that cover ``picks``, each with its rows.

        That is one of just those examples if they give the outputs that they had, or else their batches.
        """
        if self.live and len(picks) == self.live.examples:
            yield self.live, self._held[0].rows
            return
        picks = np.sort(picks)
        ends = np.searchsorted(picks, [held.rows[-1] for held in self._held], side="right")
        parts = zip(self._held, np.split(picks, ends[:-1]), strict=True)
        places = [(held, rows - held.rows[0]) for held, rows in parts if len(rows)]
        if together := self._together(picks, places):
            yield together, picks
        else:
            for held, _ in places:
                yield self.live or Evaluation(self._engine, held.batch), held.rows

    def _outputs(self) -> Output:
        self._output = self._output or _joined([held.output for held in self._held])
        return self._output

    def _together(self, picks: Rows, places: list[tuple[_Held, Rows]]) -> Evaluation | None:
        if (axis := self._engine.split_axis) is None:
            return None
        batch = concatenate_batches(
            [select_examples(held.batch, own, len(held.rows), axis) for held, own in places]
        )
        expected = select_examples(self._outputs(), picks, len(self._outputs().values), 0)
        splitter = BatchSplitter(self._engine.runner, batch, expected, self._tolerance)
        values = splitter.part(range(len(picks)), None)
        return None if values is None else Evaluation(self._engine, batch, replace(expected, values=values))


def _form(evaluation: Evaluation) -> tuple[str, torch.Size] | None:
    """What the batches of a pool have in common; None for one without a row for each example."""
    form = batch_signature(evaluation.batch)
    if form is None or len(tensors_in(evaluation.batch)[0]) != evaluation.examples:
        return None
    return form, evaluation.output.values.shape[1:]


def _compact(values: Tensor) -> Tensor:
    """Detached, and copied if it is part of something larger, as a last token's logits are."""
    values = values.detach()
    return values.clone() if values.untyped_storage().nbytes() > values.nbytes else values


def _joined(outputs: list[Output]) -> Output:
    values, weights = concatenate_batches([(output.values, output.weights) for output in outputs])
    if all(output.mask is None for output in outputs):
        return replace(outputs[0], values=values, weights=weights)
    masks = [
        values.new_ones(output.values.shape[:2], dtype=torch.bool) if output.mask is None else output.mask
        for output in outputs
    ]
    return replace(outputs[0], values=values, mask=torch.cat(masks), weights=weights)

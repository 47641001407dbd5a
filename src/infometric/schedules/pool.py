"""Hold batches back after their forward pass, so that examples from any of them can be run together.

The batches that are held are a *pool*. `Adaptive` gives each of its examples as many backward passes as the
target for the error calls for.

Most examples of a batch need few backward passes, and a few need many. Regrouping the examples of several
batches by their need avoids running a whole batch for its hardest example.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from infometric.engine.engine import Engine, Evaluation
from infometric.model.batches import batch_signature, concatenate_batches, select_examples, tensors_in
from infometric.model.independence import BatchSplitter
from infometric.model.runner import Output
from infometric.schedules.allocation import IntArray

_MAX_BATCHES = 32
_MAX_ELEMENTS = 2**24  # in the inputs and outputs that are held


class _Signature(NamedTuple):
    """What the batches of one pool have in common."""

    inputs: str
    output_shape: torch.Size  # of one example


class _HeldBatch:
    """A batch and its output, without the autograd graph. Its examples have the pool's ``indices``."""

    def __init__(self, evaluation: Evaluation, first_index: int) -> None:
        self.batch = evaluation.batch
        self.signature = _signature_of(evaluation)
        self.output = replace(evaluation.output, values=_detach_compactly(evaluation.output.values))
        self.indices = np.arange(first_index, first_index + evaluation.examples)
        self.elements = self.output.values.numel() + sum(tensor.numel() for tensor in tensors_in(self.batch))


class Pool:
    """Consecutive batches that can be concatenated, with one running index over all their examples.

    Attributes:
        live: While the pool has just one batch, that batch's forward pass with its autograd graph, which
            saves running it again. Otherwise None.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._batches: list[_HeldBatch] = []
        self._tolerance = 0.0
        self._joined_output: Output | None = None
        self.live: Evaluation | None = None

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def batch_size(self) -> int:
        """The most examples to run at once, which is the size of the largest batch."""
        return max(len(held.indices) for held in self._batches)

    @property
    def full(self) -> bool:
        """Whether no further batch can be added."""
        if not self._batches:
            return False
        can_concatenate = self._batches[0].signature is not None and self._engine.split_axis == 0
        elements = sum(held.elements for held in self._batches)
        return not can_concatenate or len(self) >= _MAX_BATCHES or elements >= _MAX_ELEMENTS

    def accepts_input(self, batch: Any) -> bool:
        """Whether a batch could join the pool, as far as can be told before its forward pass."""
        signature = self._batches[0].signature if self._batches else None
        return signature is None or batch_signature(batch) == signature.inputs

    def accepts_output(self, evaluation: Evaluation) -> bool:
        """Whether a batch can join the pool, now that its output is known."""
        return not self._batches or _signature_of(evaluation) == self._batches[0].signature

    def add(self, evaluation: Evaluation) -> None:
        """Hold a batch. If it is not the first, the caller has set `live` to None."""
        if not self._batches:
            self.live = evaluation
            self._tolerance = evaluation.tolerance
        examples_before = sum(len(held.indices) for held in self._batches)
        self._batches.append(_HeldBatch(evaluation, examples_before))
        self._joined_output = None

    def clear(self) -> None:
        """Drop all batches."""
        self._batches = []
        self._joined_output = None
        self.live = None

    def as_one_batch(self) -> Evaluation:
        """All the examples as one evaluation. Unless that is `live`, it has outputs but no graph."""
        return self.live or Evaluation(self._engine, batch=None, output=self._output())

    def rerun(self, indices: IntArray) -> Iterator[tuple[Evaluation, IntArray]]:
        """Yield forward passes that cover the examples ``indices``, each with the indices of its examples.

        If a batch of just those examples reproduces their outputs, one forward pass does. Otherwise their
        original batches are run again, with all the other examples in them.
        """
        if self.live and len(indices) == self.live.examples:
            yield self.live, self._batches[0].indices
            return

        indices = np.sort(indices)
        selections = self._by_batch(indices)
        if evaluation := self._run_as_one_batch(indices, selections):
            yield evaluation, indices
            return
        for held, _ in selections:
            yield self.live or Evaluation(self._engine, held.batch), held.indices

    def _by_batch(self, indices: IntArray) -> list[tuple[_HeldBatch, IntArray]]:
        """The batches that have some of the ascending ``indices``, each with those examples' rows in it."""
        last_indices = [held.indices[-1] for held in self._batches]
        boundaries = np.searchsorted(indices, last_indices[:-1], side="right")
        return [
            (held, batch_indices - held.indices[0])
            for held, batch_indices in zip(self._batches, np.split(indices, boundaries), strict=True)
            if len(batch_indices)
        ]

    def _run_as_one_batch(
        self, indices: IntArray, selections: list[tuple[_HeldBatch, IntArray]]
    ) -> Evaluation | None:
        """Run the selected examples together; None if that fails, or changes their outputs."""
        axis = self._engine.split_axis
        if axis is None:
            return None

        pieces = [select_examples(held.batch, rows, len(held.indices), axis) for held, rows in selections]
        batch = concatenate_batches(pieces)
        del pieces
        output = self._output()
        expected = select_examples(output, indices, len(output.values), axis=0)

        splitter = BatchSplitter(self._engine.runner, batch, expected, self._tolerance)
        values = splitter.verified_outputs(range(len(indices)), axis=None)
        if values is None:
            return None
        return Evaluation(self._engine, batch, replace(expected, values=values))

    def _output(self) -> Output:
        """The outputs of all the examples."""
        if self._joined_output is None:
            self._joined_output = _concatenate_outputs([held.output for held in self._batches])
        return self._joined_output


def _signature_of(evaluation: Evaluation) -> _Signature | None:
    """A batch's signature; None unless it consists of tensors with a row for each example."""
    inputs = batch_signature(evaluation.batch)
    if inputs is None or len(tensors_in(evaluation.batch)[0]) != evaluation.examples:
        return None
    return _Signature(inputs, evaluation.output.values.shape[1:])


def _detach_compactly(values: Tensor) -> Tensor:
    """Detach a tensor, and copy it if it is a view of something larger, as a last token's logits are."""
    values = values.detach()
    return values.clone() if values.untyped_storage().nbytes() > values.nbytes else values


def _concatenate_outputs(outputs: list[Output]) -> Output:
    values, weights = concatenate_batches([(output.values, output.weights) for output in outputs])
    mask = None
    if any(output.mask is not None for output in outputs):
        mask = torch.cat([_mask_of(output) for output in outputs])
    return replace(outputs[0], values=values, mask=mask, weights=weights)


def _mask_of(output: Output) -> Tensor:
    if output.mask is None:
        return output.values.new_ones(output.values.shape[:2], dtype=torch.bool)
    return output.mask

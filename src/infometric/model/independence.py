"""Check that a model treats the examples of a batch independently, and find how to run it on a few of them.

A per-example gradient exists only if an example's output is a deterministic function of that example alone.
The check runs the model on parts of a batch, and compares the outputs with those for the whole batch.
"""

import pickle
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import MixingError, ModelError, ShapeError
from infometric.core.numerics import upcast
from infometric.core.random import global_states, keyed_generator, signs_like
from infometric.core.wording import Phrase
from infometric.geometry.families.discrete import Categorical
from infometric.model.agreement import outputs_agree
from infometric.model.batches import inputs_of, select_examples, tensors_in
from infometric.model.eval_context import preserve_random_states
from infometric.model.runner import ModelRunner, Output

_STRICT_TOLERANCE = 1e2 * torch.finfo(torch.float32).eps  # a difference this small cannot hide a fault
_GRADIENT_SAMPLE_SIZE = 2**12  # elements of each parameter's gradient that are compared


def mixing_error() -> MixingError:
    """The error for a model whose examples interact."""
    return MixingError(
        "One example's output depends on the others in its batch, so it has no gradient of its own. Likely "
        "causes: batch norm without running statistics, a mean or softmax over axis 0, a sequence-first "
        "layer fed batch-first data, or an output whose axis 0 is not the examples.",
        remedy=Phrase("Correct the model or pass {forward}; if it is meant so, use batches of one example."),
    )


def _randomness_error() -> ModelError:
    return ModelError(
        "The model gives different outputs or gradients for the same batch, even in eval mode.\n"
        "Switch off its sampling, functional dropout, quantisation observers or updates of its own "
        "weights, or draw its noise beforehand and pass it in the batch."
    )


class BatchSplit(NamedTuple):
    """A way to split a batch that reproduces its outputs.

    Attributes:
        axis: The axis of the inputs that holds the examples.
        examples: At most two of the examples.
        values: Their outputs, when they are run that way. They have a graph if the batch has more.
    """

    axis: int
    examples: Sequence[int]
    values: Tensor


@dataclass(frozen=True)
class BatchSplitter:
    """Runs the model on some examples of a batch, and compares the result with its output on all of them.

    Attributes:
        runner: Runs the model.
        batch: The whole batch.
        output: The model's output on the whole batch.
        tolerance: The relative difference that rounding can explain.
    """

    runner: ModelRunner
    batch: Any
    output: Output
    tolerance: float

    def verified_outputs(self, indices: Sequence[int], axis: int | None) -> Tensor | None:
        """The outputs of some examples run by themselves; None unless differentiable and as in the batch.

        If ``axis`` is None the batch is not split, and ``indices`` must be all the examples.
        """
        values = self._run(indices, axis, with_graph=True)
        if values is None or not values.requires_grad:
            return None
        return values if self._matches(values, indices, self.tolerance) else None

    def check(self) -> BatchSplit | None:
        """Raise an error for a model that is random or mixes examples.

        Returns:
            How the batch can be split. None if it cannot be, as for a batch of graphs or a model with a fixed
            batch size.
        """
        random_states = self._random_states()
        indices = self._test_examples()
        split, mismatched_axes = self._find_split(indices)
        if split is not None:
            drew_nothing = self._random_states() == random_states
            if drew_nothing and self._matches(split.values, indices, self._strict_tolerance):
                return split

        # Kernels are chosen by shape, so only runs with the batch's own shape can tell rounding from a fault.
        split_axis = None if split is None else split.axis
        if self._is_random(random_states, indices, split_axis):
            raise _randomness_error()

        axes_to_test = mismatched_axes if split is None else [split.axis]
        if axes_to_test:
            self._require_independence(axes_to_test, split_axis)
        else:
            self._refuse_unbatched_input()
        return split

    def run_alone(self, example: int, axis: int) -> Tensor | None:
        """Run one example by itself, and raise an error if the rest of the batch has changed its output.

        The global random states stay as they are, so data that is shuffled or augmented by them does too.

        Returns:
            The output with its graph, twice over if the model needs two examples. None if that is not to be
            had, as when the kernels of a small batch round too differently.
        """
        with preserve_random_states([self.output.values.device]):
            values = self._run([example], axis, with_graph=True)
            if values is None:
                values = self._run([example, example], axis, with_graph=True)
            if values is None:
                return None

            if not self._matches(values[:1], [example], self.tolerance / 2):
                self._explain_mismatch(example, axis)
                if not self._matches(values[:1], [example], self.tolerance):
                    return None
        return values if values.requires_grad else None

    def scored_examples(self, turn: int) -> list[int]:
        """The examples that have a position that counts. Each ``turn`` starts at another of them."""
        mask = self.output.mask
        examples = list(range(self._batch_size)) if mask is None else mask.any(1).nonzero()[:, 0].tolist()
        step = len(examples) // 3 + 1
        start = turn * step % max(len(examples), 1)
        return examples[start:] + examples[:start]

    @property
    def batch_axes(self) -> list[list[bool]]:
        """For each tensor of the batch, which of its first two axes are as long as the batch."""
        return [[size == self._batch_size for size in tensor.shape[:2]] for tensor in tensors_in(self.batch)]

    def is_ambiguous(self, earlier_batch_axes: list[list[bool]]) -> bool:
        """Whether a tensor that an earlier batch's examples shared now happens to have the batch's size."""
        return len(self.batch_axes) == len(earlier_batch_axes) and any(
            any(axes) and not any(earlier_axes)
            for axes, earlier_axes in zip(self.batch_axes, earlier_batch_axes, strict=True)
        )

    def _explain_mismatch(self, example: int, axis: int) -> None:
        """Raise an error, unless it is only by rounding that an example's output differs in the batch."""
        random_states = self._random_states()
        most_padded = self.runner.most_padded(self.batch) if axis == 0 else None
        if not self._ignores_others(example, axis, most_padded):
            raise _randomness_error() if self._is_random(random_states, [example], axis) else mixing_error()

    @property
    def _batch_size(self) -> int:
        return len(self.output.values)

    @property
    def _strict_tolerance(self) -> float:
        return min(self.tolerance, _STRICT_TOLERANCE)

    def _test_examples(self) -> list[int]:
        """At most two examples to run as a batch, with other indices or neighbours than in the whole one."""
        last = self._batch_size - 1
        if self._batch_size > 2:
            return [last, 1]
        return [last] * self._batch_size

    def _find_split(self, indices: Sequence[int]) -> tuple[BatchSplit | None, list[int]]:
        """Try to split the batch along axis 0, and then along axis 1.

        Returns:
            The first split that reproduces the outputs, if any, and the axes tried before it along which the
            model ran but gave other outputs.
        """
        mismatched_axes: list[int] = []
        for axis in (0, 1):
            values = self._run_preferring_no_graph(indices, axis, with_graph=self._batch_size > 2)
            if values is None:
                continue
            if self._matches(values, indices, self.tolerance):
                return BatchSplit(axis, indices, values), mismatched_axes

            # In a batch of two, an axis of size two may be something else, such as the rows of a graph's edge
            # list. So the mismatch counts only if three examples run along that axis too.
            if self._batch_size != 2 or self._run([0, 1, 1], axis, with_graph=False) is not None:
                mismatched_axes.append(axis)
        return None, mismatched_axes

    def _require_independence(self, axes: Sequence[int], split_axis: int | None) -> None:
        """Raise an error unless, along one of the axes, the first and last examples ignore the others."""
        most_padded = self.runner.most_padded(self.batch) if split_axis == 0 else None
        if self._batch_size == 1:
            return

        first_and_last = (0, self._batch_size - 1)
        for axis in axes:
            if all(self._ignores_others(example, axis, most_padded) for example in first_and_last):
                return
        raise mixing_error()

    def _refuse_unbatched_input(self) -> None:
        """Raise an error if a batch that cannot be split is a single vector, and so probably one example."""
        input_shape = getattr(inputs_of(self.batch), "shape", None)
        if self.runner.forward is None and input_shape == (self._batch_size,):
            raise ShapeError(
                f"A batch has the shape ({self._batch_size},), but the model cannot take a part of it, so it "
                "seems to be one example.\nPass the whole tensor as data, or give each batch an axis of "
                "examples."
            )

    def _is_random(self, earlier_random_states: object, indices: Sequence[int], axis: int | None) -> bool:
        """Whether the same batch gives other outputs or gradients when it is run again."""
        repeated = self.runner.forward_no_grad(self.batch)
        draws_random_numbers = self._random_states() != earlier_random_states

        # An accelerator may sum in an order that varies from run to run, so its rounding varies too.
        exactly_repeatable = draws_random_numbers or repeated.is_cpu
        tolerance = self._strict_tolerance if exactly_repeatable else self.tolerance / 2
        if not self._outputs_repeat(repeated, tolerance):
            return True
        if not draws_random_numbers:
            return False

        # The noise may show only in the gradients, if an offset rounds it away or a layer of zeros follows.
        if axis is None:
            indices = range(self._batch_size)
        first = self._gradient_sample(indices, axis)
        second = self._gradient_sample(indices, axis)
        return first.shape != second.shape or bool((first - second).norm() > self.tolerance * first.norm())

    def _outputs_repeat(self, repeated: Tensor, tolerance: float) -> bool:
        """Whether the batch's outputs are reproducible. ``repeated`` are those of a rerun without a graph."""
        all_examples = range(self._batch_size)
        if self._matches(repeated, all_examples, tolerance):
            return True

        # Kernels may also depend on whether there is a graph, so compare two runs without, then two with.
        if self._matches(repeated, all_examples, self.tolerance):
            again = self.runner.forward_no_grad(self.batch)
            if outputs_agree(again, repeated, self.output.mask, tolerance, self._shift_invariant):
                return True
            del again
        return self._matches(self.runner.rerun(self.batch), all_examples, tolerance)

    def _gradient_sample(self, indices: Sequence[int], axis: int | None) -> Tensor:
        """Some elements of the gradient of a fixed, randomly signed sum of the outputs, on the CPU."""
        values = self._run(indices, axis, with_graph=True)
        parameters = [parameter for parameter in self.runner.model.parameters() if parameter.requires_grad]

        samples = [torch.zeros(1, device="cpu")]
        if values is not None and values.requires_grad and parameters:
            signs = signs_like(values, keyed_generator(values.device, 0))
            for gradient in torch.autograd.grad(values, parameters, signs, allow_unused=True):
                if gradient is not None:
                    flat = gradient.to_dense().flatten()
                    step = (len(flat) // _GRADIENT_SAMPLE_SIZE) | 1  # odd, and so at least 1
                    samples.append(upcast(flat[::step].cpu()).clone())
        return torch.cat(samples)

    def _ignores_others(self, example: int, axis: int, kept_example: int | None) -> bool:
        """Whether an example's output stays the same when the other examples are replaced by copies of it.

        ``kept_example`` is not replaced. It keeps the batch padded, since kernels depend on padding too.
        """
        copies = [row if row == kept_example else example for row in range(self._batch_size)]
        for with_graph in (False, True):
            values = self._run(copies, axis, with_graph)
            if values is None or self._matches(values[example : example + 1], [example], self.tolerance / 2):
                return True
        return False

    def _run_preferring_no_graph(self, indices: Sequence[int], axis: int, with_graph: bool) -> Tensor | None:
        """Like `_run`, but falls back to a run with a graph if the model gives other outputs without one."""
        values = self._run(indices, axis, with_graph)
        if with_graph or values is None or self._matches(values, indices, self.tolerance):
            return values
        return self._run(indices, axis, with_graph=True)

    def _run(self, indices: Sequence[int], axis: int | None, with_graph: bool) -> Tensor | None:
        """The outputs of some examples; None if the model fails on them or gives an unexpected shape."""
        run = self.runner.rerun if with_graph else self.runner.forward_no_grad
        try:
            batch = self.batch
            if axis is not None:
                batch = select_examples(batch, indices, self._batch_size, axis)
            values = run(batch)
        except Exception:  # the whole batch ran, so the split is at fault, and the engine can do without it
            return None

        expected_shape = (len(indices), *self.output.values.shape[1:])
        return values if values.shape == expected_shape else None

    def _matches(self, values: Tensor, indices: Sequence[int], tolerance: float) -> bool:
        """Whether ``values`` are the batch's outputs for the examples ``indices``."""
        reference = self.output.values
        return outputs_agree(values, reference, self.output.mask, tolerance, self._shift_invariant, indices)

    @property
    def _shift_invariant(self) -> bool:
        """Whether the outputs are a softmax's logits, to which adding a constant makes no difference."""
        return isinstance(self.runner.family, Categorical)

    def _random_states(self) -> object:
        """The global random states of torch, Python and NumPy, in a form that can be compared."""
        devices = [parameter.device for parameter in self.runner.model.parameters() if not parameter.is_meta]
        torch_states = [bytes(state.numpy()) for state in global_states(devices).values()]
        return torch_states, random.getstate(), pickle.dumps(np.random.get_state())

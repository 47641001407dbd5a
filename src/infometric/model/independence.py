"""Check that a model treats the examples of a batch separately, and find how to run it on a few."""

import pickle
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import MixingError, ModelError, ShapeError
from infometric.core.numerics import upcast
from infometric.core.random import global_states, keyed_generator, signs_like
from infometric.core.wording import Phrase
from infometric.geometry.families.discrete import Categorical
from infometric.model.agreement import agree
from infometric.model.batches import inputs_of, select_examples
from infometric.model.outputs import ModelRunner, Output

_FINE = 1e2 * torch.finfo(torch.float32).eps  # a difference that is too small to hide a fault
_COMPARED = 2**12  # numbers of each parameter's gradient


def mixing_error() -> MixingError:
    """The error for a model whose examples interact."""
    return MixingError(
        "One example's output depends on the others in its batch, so it has no gradient of its own. Likely "
        "causes: batch norm without running statistics, a mean or softmax over axis 0, a sequence-first "
        "layer fed batch-first data, or an output whose axis 0 is not the examples.",
        remedy=Phrase("Correct the model or pass {forward}; if it is meant so, use batches of one example."),
    )


@dataclass(frozen=True)
class BatchSplitter:
    """Runs the model on some examples of a batch, and holds them to its ``output`` on all of it.

    The ``tolerance`` is the relative difference that rounding can explain.
    """

    runner: ModelRunner
    batch: Any
    output: Output
    tolerance: float

    def part(self, picks: Sequence[int], axis: int | None) -> Tensor | None:
        """The outputs of the examples ``picks`` run by themselves, if differentiable and as in the batch.

        Without an ``axis`` to split along, the picks are all the examples.
        """
        values = self._run(picks, axis, graph=True)
        sound = values is not None and values.requires_grad and self._matches(values, picks, self.tolerance)
        return values if sound else None

    def check(self) -> tuple[int, Tensor] | None:
        """Refuse a model that is random or mixes examples.

        Returns:
            An axis along which the batch can be split, and the outputs of at most two examples run that
            way, with a graph if the batch has more. None if there is no such axis, as for a graph or a model
            with a fixed batch size.
        """
        examples, before = len(self.output.values), self._random_states()
        last = examples - 1
        picks = [last, 1] if examples > 2 else [last] * examples
        found, suspects = None, []
        for axis in (0, 1):
            if (values := self._rerun(picks, axis, examples > 2)) is not None:
                if self._matches(values, picks, self.tolerance):
                    if self._random_states() == before and self._matches(values, picks, self._fine):
                        return axis, values
                    found, suspects = (axis, values), [axis]
                    break
                # Two examples run as two show nothing of the split: a graph's list of edges has two rows too.
                if examples != 2 or self._run([0, 1, 1], axis, graph=False) is not None:
                    suspects.append(axis)
        # Kernels are chosen by shape, so only runs of the batch's own shape tell rounding from a fault.
        if self._is_random(before, picks, found and found[0]):
            raise ModelError(
                "The model gives different outputs or gradients for the same batch, even in eval mode.\n"
                "Switch off its sampling, functional dropout, quantisation observers or updates of its own "
                "weights, or draw its noise beforehand and pass it in the batch."
            )
        spared = self.runner.most_padded(self.batch) if found and found[0] == 0 else None
        cleared = (all(self._ignores_others(e, axis, spared) for e in (0, last)) for axis in suspects)
        if suspects and last and not any(cleared):
            raise mixing_error()
        inputs = inputs_of(self.batch)
        if not suspects and self.runner.forward is None and getattr(inputs, "shape", None) == (examples,):
            raise ShapeError(
                f"A batch has the shape ({examples},), but the model cannot take a part of it, so it seems "
                "to be one example.\nPass the whole tensor as data, or give each batch an axis of examples."
            )
        return found

    @property
    def _fine(self) -> float:
        return min(self.tolerance, _FINE)

    def _is_random(self, before: object, picks: Sequence[int], axis: int | None) -> bool:
        """Whether the same batch gives something else. ``before`` is what the random states were."""
        everything, first = range(len(self.output.values)), self.runner.forward_no_grad(self.batch)
        draws = self._random_states() != before
        # On an accelerator, sums in an order that varies are rounded in ways that vary.
        strict = self._fine if draws or first.is_cpu else self.tolerance / 2
        repeats = (
            self._matches(first, everything, strict)
            or (  # kernels may also depend on whether there is a graph
                self._matches(first, everything, self.tolerance)
                and agree(
                    self.runner.forward_no_grad(self.batch), first, self.output.mask, strict, self._centred
                )
            )
            or self._matches(self.runner.rerun(self.batch), everything, strict)
        )
        if not (repeats and draws):
            return not repeats
        # An offset that rounds the noise away, or a layer of zeros, hides it from the outputs alone.
        one, other = (self._gradient(everything if axis is None else picks, axis) for _ in range(2))
        return one.shape != other.shape or bool((one - other).norm() > self.tolerance * one.norm())

    def _gradient(self, picks: Sequence[int], axis: int | None) -> Tensor:
        """Some entries of the gradient of a fixed sum of the outputs."""
        values, parts = self._run(picks, axis, graph=True), [torch.zeros(1, device="cpu")]
        parameters = [parameter for parameter in self.runner.model.parameters() if parameter.requires_grad]
        if values is not None and values.requires_grad and parameters:
            seed = signs_like(values, keyed_generator(values.device, 0))
            for gradient in torch.autograd.grad(values, parameters, seed, allow_unused=True):
                if gradient is not None:
                    flat = gradient.to_dense().flatten()
                    parts.append(upcast(flat[:: len(flat) // _COMPARED | 1].cpu()).clone())
        return torch.cat(parts)

    def _ignores_others(self, example: int, axis: int, spared: int | None) -> bool:
        """Replace the others by copies, but for one that is ``spared``: kernels depend on padding too."""
        copies = [row if row == spared else example for row in range(len(self.output.values))]
        runs = (self._run(copies, axis, graph) for graph in (False, True))
        return any(
            values is None or self._matches(values[example : example + 1], [example], self.tolerance / 2)
            for values in runs
        )

    def _rerun(self, picks: Sequence[int], axis: int, graph: bool) -> Tensor | None:
        """With a graph only if it is wanted, or if the model computes something else without one."""
        values = self._run(picks, axis, graph)
        if graph or values is None or self._matches(values, picks, self.tolerance):
            return values
        return self._run(picks, axis, graph=True)

    def _run(self, picks: Sequence[int], axis: int | None, graph: bool) -> Tensor | None:
        whole, run = self.output.values, self.runner.rerun if graph else self.runner.forward_no_grad
        try:
            values = run(self.batch if axis is None else select_examples(self.batch, picks, len(whole), axis))
        except Exception:  # the whole batch ran, so the split is at fault, and there is a way without it
            return None
        return values if values.shape == (len(picks), *whole.shape[1:]) else None

    def _matches(self, values: Tensor, picks: Sequence[int], tolerance: float) -> bool:
        return agree(values, self.output.values, self.output.mask, tolerance, self._centred, picks)

    @property
    def _centred(self) -> bool:
        return isinstance(self.runner.family, Categorical)

    def _random_states(self) -> object:
        """Those of torch, Python and NumPy, in a form that can be compared."""
        states = global_states(p.device for p in self.runner.model.parameters() if not p.is_meta).values()
        return (
            [bytes(state.numpy()) for state in states],
            random.getstate(),
            pickle.dumps(np.random.get_state()),
        )

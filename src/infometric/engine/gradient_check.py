"""Check that an example's gradient does not depend on its batch.

Equal outputs do not show that. A hook or a straight-through estimator can scale the gradients by the size of
the batch, or by one of its statistics, and leave every output as it is.

A backward pass of the whole batch would be too dear for a check, so this one reads the run's own. It compares
one example's gradients in that pass with those of the example run alone, for a few small parameters that lie
at all depths of the model. Only a difference is followed up with further passes, which tell it from rounding.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from infometric.core.compat import has_gradient_hooks
from infometric.core.errors import MixingError
from infometric.core.layout import abridge
from infometric.core.numerics import accumulation_dtype, float64_device, to_float64
from infometric.core.wording import Phrase
from infometric.engine.gradients import Gradient
from infometric.engine.plan import Plan

_SMALL = 2**14  # elements of a parameter that is always compared, such as a bias
_MAX_LARGE_ELEMENTS = 2**21  # of the other parameters together
_HALF_PRECISION_TOLERANCE = 1e-3  # a larger tolerance is that of half precision or TF32
_EXAMPLES_TO_CONFIRM = 5
_TURN_SLACK = 10  # kinks may turn a gradient by this many times as much as they stretch it


def parameters_to_compare(plan: Plan, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some parameters of the fast path, whose gradients are cheap to form and show what affects the others'.

    They are all the small ones, and some large ones of operations that have no smaller. Of those, the nearest
    to the input are taken, since their gradients have passed through most of the model.
    """

    def size(name: str) -> int:
        return parameters[name].numel()

    names_by_node: dict[object, list[str]] = {}
    for site in reversed(plan.sites):
        for name in sorted(site.sources - plan.general):
            if not has_gradient_hooks(parameters[name]):  # which only plain autograd calls
                names_by_node.setdefault(site.use.node, []).append(name)

    names = [name for names in names_by_node.values() for name in names]
    chosen = [name for name in names if size(name) <= _SMALL]
    room = _MAX_LARGE_ELEMENTS
    for name in dict.fromkeys(min(names, key=size) for names in names_by_node.values()):
        if _SMALL < size(name) <= room:
            chosen.append(name)
            room -= size(name)

    # A bias may have no gradient but rounding error, so a weight is needed to set the scale.
    if weights := [name for name in names if parameters[name].ndim > 1]:
        chosen.append(min(weights, key=size))
    return {name: parameters[name] for name in chosen}


class GradientCheck:
    """The check of one batch. Call `expect` before its backward pass, `observe` during it, then `conclude`.

    Args:
        output: The batch's output, with its graph.
        examples: The examples that may be compared. The first always is.
        alone: The output of a batch of one or two that starts with that example.
        run_alone: Gives the same for any other example, or None if it cannot.
        parameters: Those whose gradients are compared.
        tolerance: The relative difference between two outputs that rounding can explain.
    """

    def __init__(
        self,
        output: Tensor,
        examples: Sequence[int],
        alone: Tensor,
        run_alone: Callable[[int], Tensor | None],
        parameters: Mapping[str, Tensor],
        tolerance: float,
    ) -> None:
        self._output = output
        self._device = float64_device(output.device)
        self._example, *self._other_examples = examples[:_EXAMPLES_TO_CONFIRM]
        self._alone = alone
        self._run_alone = run_alone
        self._parameters = parameters
        self._tolerance = tolerance
        self._observed: dict[str, Tensor] = {}

    def expect(self, vector: Tensor, scales: Tensor | None) -> None:
        """Backpropagate the pass's first ``vector`` through the example alone, and free that graph.

        ``scales (B,)`` are the factors by which the pass multiplies each example's gradients.
        """
        self._vector = vector
        self._scale = None if scales is None else scales[self._example]
        self._expected = self._autograd(self._alone, row=0, example=self._example)
        del self._alone

    def observe(self, examples: slice, gradients: Mapping[str, Gradient]) -> None:
        """Keep the example's part of the gradients of a range of ``examples``."""
        if not examples.start <= self._example < examples.stop:
            return
        row = self._example - examples.start
        for name in gradients.keys() & self._parameters.keys():
            values = gradients[name].select(slice(row, row + 1)).dense()[0, 0]
            self._observed[name] = values if self._scale is None else values / self._scale.to(values)

    def conclude(self) -> None:
        """Raise if the example's gradients in the batch are not its own."""
        observed = [self._observed[name] for name in self._parameters]
        if not self._differ(observed, self._expected).any():
            return

        # The same graph rounds in the same way, so a difference here comes from the others' vectors.
        in_batch = self._autograd(self._output, row=self._example, example=self._example)
        depends = self._differ(observed, in_batch)
        if not depends.any():
            depends = self._is_beyond_rounding(in_batch)
        if names := [name for name, flag in zip(self._parameters, depends.tolist(), strict=True) if flag]:
            raise MixingError(
                f"One example's gradient of {abridge(names)} depends on the batch that it is in, although "
                "its output does not. Likely causes: a gradient hook or a straight-through estimator that "
                "uses the size of the batch, or a statistic over it.",
                remedy=Phrase("Correct the model or pass {forward}, or use batches of one example."),
            )

    def _is_beyond_rounding(self, in_batch: list[Tensor]) -> Tensor:
        """For each parameter, whether the batch changes an example's gradient more than rounding can.

        Rounding can move an activation across the kink of a ReLU, so one example proves nothing. In full
        precision that is rare, and half of several examples must differ. In half precision it is common,
        but it turns a gradient more than it stretches it, so nearly all of them must stretch alike.
        """
        changes = [self._changes(in_batch, self._expected)]
        if not changes[0].any():
            return changes[0] != 0

        for example in self._other_examples:
            if (alone := self._run_alone(example)) is not None:
                expected = self._autograd(alone, row=0, example=example)
                changes.append(self._changes(self._autograd(self._output, example, example), expected))

        votes = torch.stack(changes).sum(0).abs()
        if self._tolerance < _HALF_PRECISION_TOLERANCE:
            return 2 * votes >= len(changes)
        return votes >= max(2, len(self._other_examples))

    def _autograd(self, output: Tensor, row: int, example: int) -> list[Tensor]:
        """The flat gradients for an ``example``'s vector, placed in one ``row`` of ``output``."""
        grad_output = torch.zeros_like(output)
        grad_output[row] = self._vector[example]
        gradients = torch.autograd.grad(
            output, list(self._parameters.values()), grad_output, retain_graph=True, materialize_grads=True
        )
        return [gradient.to_dense().reshape(-1) for gradient in gradients]

    def _differ(self, first: list[Tensor], second: list[Tensor], slack: float = 1) -> Tensor:
        """For each parameter, whether two gradients are further apart than rounding explains."""
        differences = [one - other for one, other in zip(first, second, strict=True)]
        distances, sizes = self._norms([*differences, *second]).chunk(2)
        return distances > slack * self._allowed(sizes)

    def _changes(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        """For each parameter, one if its gradient has changed; in half precision, the sign of its stretch."""
        before, after = self._norms([*first, *second]).chunk(2)
        is_stretched = (after - before).abs() > self._allowed(before.minimum(after))
        if self._tolerance < _HALF_PRECISION_TOLERANCE:
            return (is_stretched | self._differ(first, second, slack=_TURN_SLACK)).long()
        return (after - before).sign().where(is_stretched, 0)

    def _allowed(self, sizes: Tensor) -> Tensor:
        """The differences that rounding explains. A gradient that is truly zero is all rounding error."""
        floor = self._tolerance / 8 * sizes.nan_to_num(nan=0, posinf=0).max()
        underflow = 2**10 * torch.finfo(accumulation_dtype(self._output.dtype)).tiny
        return math.sqrt(self._tolerance) * sizes + floor + underflow

    def _norms(self, tensors: list[Tensor]) -> Tensor:
        """The tensors' norms, on the CPU."""
        return torch.stack([to_float64(tensor).norm().to(self._device) for tensor in tensors]).cpu()

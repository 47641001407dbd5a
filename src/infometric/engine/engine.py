"""From a batch and output-space vectors ``z`` to per-example gradients ``J^T z``."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from infometric.core.errors import ArgumentError, ModelError
from infometric.core.layout import Layout, select_parameters
from infometric.engine.audit import audit
from infometric.engine.backward import FastPath, Grouping, Stream, allocate, write_gradients
from infometric.engine.gradients import DenseGradient, Gradient
from infometric.engine.plan import Plan, make_plan
from infometric.engine.unreached import refuse_swapped
from infometric.geometry.families.base import Family
from infometric.geometry.given import BatchFunction, BatchValue
from infometric.model.eval_context import unwrap
from infometric.model.independence import BatchSplitter, mixing_error
from infometric.model.outputs import Forward, ModelRunner, Output

_WRITTEN_OUT = 2**24  # numbers of explicit per-example gradients held at once


class Engine:
    """A model and its selected parameters, with what has been learnt about it over a run.

    Attributes:
        runner: Runs the model on a batch.
        paths: The paths that each parameter has taken so far.
        checked: The largest batch size, up to 2, at which the model has passed its checks.
        split_axis: The axis along which batches can be split into examples, if any.
        distrusted: Parameters whose fast path disagreed with plain autograd.
        unused_seen: Whether a batch has left parameters unused, and they were found not to be swapped.
    """

    def __init__(
        self,
        model: nn.Module,
        family: Family,
        params: str | Sequence[str] | None = None,
        forward: Forward | None = None,
        batch_first: bool = False,
        weights: BatchFunction | None = None,
    ) -> None:
        if not (forward is None or callable(forward)):
            raise ArgumentError(f"forward must be a function of the model and a batch, not {forward!r}.")
        given = None if weights is None else BatchValue("weights", weights)
        self.runner = ModelRunner(unwrap(model), forward, family, batch_first, given)
        self.parameters = select_parameters(self.runner.model, params)
        self.layout = Layout.of(self.parameters)
        self.paths: dict[str, set[str]] = defaultdict(set)
        self.checked_batch_size = 0
        self.split_axis: int | None = None
        self.failed_audit: set[str] = set()
        self.unused_seen = False

    @property
    def notes(self) -> list[str]:
        """What could not be made sure of."""
        note = (
            "The batches could not be cut into examples, so only autograd's graph could show that the model "
            "keeps its examples apart. If they interact, this result depends on the batching."
        )
        return self.runner.notes + ([note] if self.checked_batch_size > 1 and self.split_axis is None else [])

    @contextmanager
    def eval_context(self) -> Iterator[None]:
        """The context that every `Evaluation` must be made and used in."""
        with self.runner.eval_context(self.parameters):
            yield

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """The floating-point types of all the model's parameters."""
        return {p.dtype for p in self.runner.model.parameters() if p.is_floating_point()}


class Evaluation:
    """One batch, run through the model and ready for any number of backward passes."""

    def __init__(self, engine: Engine, batch: Any, output: Output | None = None) -> None:
        self.engine, self.batch = engine, batch
        self.output = engine.runner(batch) if output is None else output
        self.examples = len(self.output.values)
        self._plan: Plan | None = None

    @property
    def footprint(self) -> int:
        """How many numbers each vector given to `pull` keeps alive."""
        return self._fast.footprint + self.output.values.numel() + self._written_out

    def pull(
        self,
        vectors: Sequence[Tensor],
        consume: Callable[[slice, dict[str, Gradient]], None],
        grouping: Grouping = "all",
    ) -> None:
        """Pull back K vectors of the output's shape.

        ``consume`` gets ranges of examples, each with the gradients of some of the parameters that are in
        use: those that it needs ``together``, or more. It must not keep them.
        """
        vectors, scales = self._fit_to_model(vectors)
        stream = Stream(partial(consume, slice(0, self.examples)), grouping)
        pulled = self._fast.pull(vectors, scales, stream)
        step = max(1, _WRITTEN_OUT // max(1, len(vectors) * self._written_out))
        for start in range(0, self.examples, step):
            examples = slice(start, min(start + step, self.examples))
            found = self._fast.collect(pulled, len(vectors), examples)
            for name, values in self._one_at_a_time(vectors, examples).items():
                found[name] = DenseGradient(values if scales is None else values * scales[:, examples, None])
            self._refuse_hidden_uses()
            consume(examples, found)

    def alone(self, example: int) -> Tensor | None:
        """One example's output from a run by itself; None if it is alone already, or cannot be split off."""
        axis = self.engine.split_axis if self.check_and_plan().used and self.examples > 1 else None
        return None if axis is None else self._splitter.part([example], axis)

    @cached_property
    def tolerance(self) -> float:
        """The relative difference that rounding can explain between two ways to the same number."""
        values = self.output.values
        dtypes = set(self._dtypes)
        if values.is_cuda and torch.float32 in dtypes:
            dtypes.add(torch.float16)  # TF32, the default for convolutions, has as few digits
        eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        return 8 * eps if eps > 1e-4 else max(1e3 * eps, 1e-10)

    def check_and_plan(self) -> Plan:
        """Decide each parameter's path on this batch, and record it in the engine.

        The first call of a run also checks that the model is deterministic and keeps its examples apart, and
        audits the fast path. Later calls on the same batch return the same plan.
        """
        if self._plan is None:
            self._plan = self._check_and_plan()
        return self._plan

    def _check_and_plan(self) -> Plan:
        engine, plan = self.engine, self._draft
        if engine.checked_batch_size < min(self.examples, 2) or plan.pooled:
            engine.split_axis, sample = self._splitter.check() or (None, self.output.values)
            if plan.pooled and engine.split_axis is None:
                raise mixing_error()
            sample = sample if sample.requires_grad else self.output.values
            engine.failed_audit |= audit(sample, engine.parameters, self.tolerance)
            engine.checked_batch_size = min(self.examples, 2)
        if len(plan.used) < len(engine.parameters) and not engine.unused_seen:
            unreached = {name: p for name, p in engine.parameters.items() if name not in plan.used}
            refuse_swapped(engine.runner, self.batch, self.output.values, unreached)
            engine.unused_seen = True
        # What is pooled but changes no output, such as a maximum taken off the logits, is harmless alone.
        plan.general |= plan.used if plan.pooled else plan.used & engine.failed_audit
        for name, paths in plan.paths().items():
            engine.paths[name] |= paths
        return plan

    @cached_property
    def _draft(self) -> Plan:
        return make_plan(self.output.values, self.engine.parameters)

    @cached_property
    def _dtypes(self) -> set[torch.dtype]:
        return self.engine.dtypes | self._draft.dtypes() | {self.output.values.dtype}

    @cached_property
    def _splitter(self) -> BatchSplitter:
        return BatchSplitter(self.engine.runner, self.batch, self.output, self.tolerance)

    @cached_property
    def _fast(self) -> FastPath:
        return FastPath(self.output.values, self.check_and_plan(), self.engine.parameters)

    @cached_property
    def _general(self) -> Mapping[str, Tensor]:
        return {
            name: p for name, p in self.engine.parameters.items() if name in self.check_and_plan().general
        }

    @cached_property
    def _written_out(self) -> int:
        return sum(p.numel() for p in [*self._general.values(), *self._fast.derived.values()])

    def _one_at_a_time(self, vectors: Sequence[Tensor], examples: slice) -> dict[str, Tensor]:
        """The general path: plain autograd on each example alone or, failing that, within its batch."""
        values = allocate(self._general, len(vectors), examples.stop - examples.start)
        for example in range(examples.start, examples.stop) if values else ():
            alone = self.alone(example)
            for k, vector in enumerate(vectors):
                if alone is not None:
                    output, seed = alone, vector[example, None]
                else:
                    output, seed = self.output.values, torch.zeros_like(vector)
                    seed[example] = vector[example]
                write_gradients(values, (k, example - examples.start), [output], [seed], self._general)
        return values

    def _fit_to_model(self, vectors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Cast to the output's type. For float16's narrow range, take each example's size out first."""
        dtype = self.output.values.dtype
        if torch.float16 not in self._dtypes:
            return [vector.to(dtype) for vector in vectors], None
        scales = torch.stack([vector.flatten(1).norm(torch.inf, 1) for vector in vectors]).clamp_min(1e-30)
        return [
            torch.div(
                vector, own.view(-1, *[1] * (vector.ndim - 1)), out=torch.empty_like(vector, dtype=dtype)
            )
            for vector, own in zip(vectors, scales, strict=True)
        ], scales

    def _refuse_hidden_uses(self) -> None:
        for name, parameter in self.engine.parameters.items():
            if parameter.grad is not None:
                raise ModelError(
                    f"The model calls backward() itself and so writes to {name}.grad, out of autograd's "
                    "sight, as reversible layers and some checkpointing do.\nSwitch that memory saving off."
                )

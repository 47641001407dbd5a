"""The engine's interface: `Engine` for a whole run, and `Evaluation` for one batch.

    engine = Engine(model, family)
    with engine.eval_context():
        evaluation = Evaluation(engine, batch)     # the forward pass
        evaluation.pull_back(vectors, consume)     # per-example gradients J^T z for each vector z

``J`` is the Jacobian of one example's output with respect to the parameters. The K vectors ``z`` have the
output's shape, and are also called *directions*.

An evaluation decides how to differentiate each parameter (see `plan`), and checks the model at the batches
1, 2, 4, 8 and so on. It then combines the *fast path* of `backward`, in which each backward pass serves all
the examples, with the *general path*, which is plain autograd on one example at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from infometric.core.dispatch import Dispatcher
from infometric.core.errors import ArgumentError, ModelError
from infometric.core.layout import Layout, select_parameters
from infometric.engine.audit import audit
from infometric.engine.backward import (
    FastPath,
    GradientConsumer,
    Grouping,
    allocate_gradients,
    write_gradients,
)
from infometric.engine.gradient_check import GradientCheck, parameters_to_compare
from infometric.engine.gradients import DenseGradient, Gradient
from infometric.engine.plan import Plan
from infometric.engine.plan_cache import get_plan
from infometric.engine.unreached import refuse_swapped
from infometric.geometry.batch_values import BatchFunction, BatchValue
from infometric.geometry.families.base import Family
from infometric.model.agreement import parameter_dtypes, rounding_tolerance
from infometric.model.checkpointing import verifying_recomputation
from infometric.model.eval_context import unwrap
from infometric.model.independence import BatchSplit, BatchSplitter, mixing_error
from infometric.model.runner import Forward, ModelRunner, Output

_MAX_MATERIALISED = 2**24  # elements of materialised per-example gradients that are held at once


class Engine:
    """A model and its selected parameters, with what the checks have found out about it during a run.

    The arguments are those of `fisher`.

    Attributes:
        runner: Runs the model on a batch.
        parameters: The selected parameters, by name.
        layout: Where each of them lies in a flat vector.
        paths: The paths that each parameter has taken so far.
        dispatcher: Chooses between the Triton kernels and their references, and records what ran.
        batches: How many batches have had their forward pass.
        next_recheck: The number of the next batch whose examples are checked for mixing.
        checked_batch_size: The largest batch size, up to 2, at which the model has passed its checks.
        split_axis: The dimension along which a batch's tensors can be split into examples, if any.
        batch_axes: Which axes had the batch's size when `split_axis` was found, in each of its tensors.
        failed_audit: The parameters whose fast path disagreed with plain autograd.
        checked_unused: Whether a batch has left parameters unused, and `refuse_swapped` has found that the
            model does not use other tensors in their place.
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
        batch_weights = None if weights is None else BatchValue("weights", weights)
        self.runner = ModelRunner(unwrap(model), forward, family, batch_first, batch_weights)
        self.parameters = select_parameters(self.runner.model, params)
        self.layout = Layout.of(self.parameters)

        self.paths: dict[str, set[str]] = defaultdict(set)
        self.dispatcher = Dispatcher()
        self.batches = 0
        self.next_recheck = 1
        self.checked_batch_size = 0
        self.split_axis: int | None = None
        self.batch_axes: list[list[bool]] = []
        self.failed_audit: set[str] = set()
        self.checked_unused = False

    @property
    def notes(self) -> list[str]:
        """Notes for the result about what could not be verified."""
        notes = [*self.runner.notes, *self.dispatcher.notes]
        if self.checked_batch_size > 1 and self.split_axis is None:
            notes.append(
                "The batches could not be cut into examples, so only autograd's graph could show that the "
                "model keeps its examples apart. If they interact, this result depends on the batching."
            )
        return notes

    @contextmanager
    def eval_context(self) -> Iterator[None]:
        """The context that every `Evaluation` must be made and used in."""
        with self.runner.eval_context(self.parameters), self.dispatcher.active():
            yield

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """The floating-point dtypes of all the model's parameters, selected or not."""
        return parameter_dtypes(self.runner.model)


class Evaluation:
    """One batch after its forward pass, ready for any number of backward passes.

    Attributes:
        engine: The run's engine.
        batch: The batch, as the data gave it.
        output: The model's output. It is computed here unless it is given.
        examples: The number of examples, B.
    """

    def __init__(self, engine: Engine, batch: Any, output: Output | None = None) -> None:
        self.engine = engine
        self.batch = batch
        self._number = 0  # among the run's batches, from 1; zero for one that has been run before
        if output is None:
            engine.batches += 1
            self._number = engine.batches
            with verifying_recomputation(self._number < 4 or self._number.bit_count() == 1):
                output = engine.runner(batch)
        self.output = output
        self.examples = len(self.output.values)
        self._plan: Plan | None = None
        self._gradient_check: GradientCheck | None = None

    @property
    def elements_per_direction(self) -> int:
        """How many elements of memory each vector that is given to `pull_back` keeps alive."""
        return self._fast_path.elements_per_direction + self.output.values.numel() + self._materialised_size

    @cached_property
    def tolerance(self) -> float:
        """The relative difference that rounding can explain between two ways to compute the same number."""
        return rounding_tolerance(self._dtypes, self.output.values.device)

    def pull_back(
        self,
        vectors: Sequence[Tensor],
        consume: Callable[[slice, dict[str, Gradient]], None],
        grouping: Grouping = "all",
    ) -> None:
        """Compute the per-example gradients ``J^T z`` for each vector ``z``, and pass them to ``consume``.

        Args:
            vectors: K vectors of the output's shape.
            consume: Is called several times, each with a range of examples and the gradients of some of the
                used parameters. It must not keep them.
            grouping: Which parameters ``consume`` needs in the same call. It may get more.
        """
        self.check_and_plan()
        vectors, scales = self._cast_vectors(vectors)
        check = self._gradient_check
        if check is None:
            self._pull_back(vectors, scales, consume, grouping)
            return

        def observe_and_consume(examples: slice, gradients: dict[str, Gradient]) -> None:
            check.observe(examples, gradients)
            consume(examples, gradients)

        self._gradient_check = None
        check.expect(vectors[0], None if scales is None else scales[0])
        self._pull_back(vectors, scales, observe_and_consume, grouping)
        check.conclude()

    def _pull_back(
        self,
        vectors: Sequence[Tensor],
        scales: Tensor | None,
        consume: Callable[[slice, dict[str, Gradient]], None],
        grouping: Grouping,
    ) -> None:
        consumer = GradientConsumer(partial(consume, slice(0, self.examples)), grouping)
        remaining = self._fast_path.pull_back(vectors, scales, consumer)

        examples_at_once = max(1, _MAX_MATERIALISED // max(1, len(vectors) * self._materialised_size))
        for start in range(0, self.examples, examples_at_once):
            examples = slice(start, min(start + examples_at_once, self.examples))
            gradients = self._fast_path.collect(remaining, len(vectors), examples)
            for name, values in self._general_path(vectors, examples).items():
                if scales is not None:
                    values = values * scales[:, examples, None]
                gradients[name] = DenseGradient(values)
            self._refuse_inner_backward()
            consume(examples, gradients)

    def rerun_example(self, example: int) -> Tensor | None:
        """Run one example by itself, and return its output with a graph of its own.

        Returns None if the batch has only that example or cannot be split, or if no parameter is used.
        """
        plan = self.check_and_plan()
        axis = self.engine.split_axis
        if not plan.used or self.examples <= 1 or axis is None:
            return None
        return self._splitter.verified_outputs([example], axis)

    def check_and_plan(self) -> Plan:
        """Decide each parameter's path on this batch, and record it in the engine.

        The first call of a run also checks that the model is deterministic and keeps its examples apart, and
        audits the fast path. The batches 2, 4, 8 and so on are checked for mixing again, which the data may
        bring about. Later calls on the same batch return the same plan.
        """
        if self._plan is not None:
            return self._plan

        engine = self.engine
        plan = self._unchecked_plan
        split = None
        if engine.checked_batch_size < min(self.examples, 2) or plan.reduces_over_batch:
            split = self._check_model(plan)
        if len(plan.used) < len(engine.parameters) and not engine.checked_unused:
            self._check_unused(plan)

        if plan.reduces_over_batch:
            # The checks found that the reduction changes no output, as with a maximum that is taken off the
            # logits. It is harmless if each example runs alone.
            plan.general |= plan.used
        else:
            plan.general |= plan.used & engine.failed_audit
            if self._number >= engine.next_recheck:
                self._recheck(plan, split)

        for name, paths in plan.paths().items():
            engine.paths[name] |= paths
        self._plan = plan
        return plan

    def _check_model(self, plan: Plan) -> BatchSplit | None:
        """Refuse a model that is random or mixes examples, and audit the fast path on up to two examples."""
        engine = self.engine
        split = self._splitter.check()
        engine.split_axis = None if split is None else split.axis
        if plan.reduces_over_batch and split is None:
            raise mixing_error()

        if engine.checked_batch_size < min(self.examples, 2):
            # A batch of one or two is rerun without a graph.
            sample = split.values if split and split.values.requires_grad else self.output.values
            engine.failed_audit |= audit(sample, engine.parameters, self.tolerance)
            engine.checked_batch_size = min(self.examples, 2)
            engine.batch_axes = self._splitter.batch_axes
        return split

    def _recheck(self, plan: Plan, split: BatchSplit | None) -> None:
        """Compare one example with itself run alone: its output now, and its gradient in `pull_back`.

        If this batch is unfit for that, the next one takes its place. A ``split`` of it saves the rerun.
        """
        engine = self.engine
        axis = engine.split_axis
        if self.examples < 2 or axis is None or self._splitter.is_ambiguous(engine.batch_axes):
            return
        turn = self._number.bit_length()
        examples = self._splitter.scored_examples(turn)
        if not examples:
            return

        engine.next_recheck = 2**turn
        run_alone = partial(self._splitter.run_alone, axis=axis)
        if split and split.values.requires_grad and split.examples[0] in examples:
            examples.sort(key=lambda example: example != split.examples[0])
            alone: Tensor | None = split.values
        else:
            alone = run_alone(examples[0])

        if alone is not None and (compared := parameters_to_compare(plan, engine.parameters)):
            self._gradient_check = GradientCheck(
                self.output.values, examples, alone, run_alone, compared, self.tolerance
            )

    def _check_unused(self, plan: Plan) -> None:
        engine = self.engine
        unreached = {name: tensor for name, tensor in engine.parameters.items() if name not in plan.used}
        refuse_swapped(engine.runner, self.batch, self.output.values, unreached)
        engine.checked_unused = True

    @cached_property
    def _unchecked_plan(self) -> Plan:
        return get_plan(self.output.values, self.engine.parameters)

    @cached_property
    def _dtypes(self) -> set[torch.dtype]:
        """The dtypes of the parameters, of the fast path's operations, and of the output."""
        return self.engine.dtypes | self._unchecked_plan.dtypes() | {self.output.values.dtype}

    @cached_property
    def _splitter(self) -> BatchSplitter:
        return BatchSplitter(self.engine.runner, self.batch, self.output, self.tolerance)

    @cached_property
    def _fast_path(self) -> FastPath:
        return FastPath(self.output.values, self.check_and_plan(), self.engine.parameters)

    @cached_property
    def _general_parameters(self) -> Mapping[str, Tensor]:
        general = self.check_and_plan().general
        return {name: parameter for name, parameter in self.engine.parameters.items() if name in general}

    @cached_property
    def _materialised_size(self) -> int:
        """The total size of the parameters whose gradients must be materialised."""
        parameters = [*self._general_parameters.values(), *self._fast_path.derived.values()]
        return sum(parameter.numel() for parameter in parameters)

    def _general_path(self, vectors: Sequence[Tensor], examples: slice) -> dict[str, Tensor]:
        """The gradients ``(K, b, P)`` of the parameters without a fast path, for a range of b examples.

        Each example runs by itself. If it cannot, the whole batch is differentiated with zeros for the
        others.
        """
        parameters = self._general_parameters
        if not parameters:
            return {}

        values = allocate_gradients(parameters, len(vectors), examples.stop - examples.start)
        for offset, example in enumerate(range(examples.start, examples.stop)):
            example_output = self.rerun_example(example)
            for direction, vector in enumerate(vectors):
                if example_output is not None:
                    output = example_output
                    grad_output = vector[example, None]
                else:
                    output = self.output.values
                    grad_output = torch.zeros_like(vector)
                    grad_output[example] = vector[example]
                write_gradients(values, (direction, offset), [output], [grad_output], parameters)
        return values

    def _cast_vectors(self, vectors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Cast the vectors to the output's dtype.

        float16 has a narrow range. If the model uses it, each example's vector is first divided by its
        largest magnitude. Those scales ``(K, B)`` are returned too, for the gradients to be multiplied by.
        """
        dtype = self.output.values.dtype
        if torch.float16 not in self._dtypes:
            return [vector.to(dtype) for vector in vectors], None

        scales = torch.stack([vector.flatten(1).norm(p=torch.inf, dim=1) for vector in vectors])
        scales = scales.clamp_min(1e-30)
        normalised = []
        for vector, example_scales in zip(vectors, scales, strict=True):
            divisor = example_scales.view(-1, *[1] * (vector.ndim - 1))
            normalised.append(torch.div(vector, divisor, out=torch.empty_like(vector, dtype=dtype)))
        return normalised, scales

    def _refuse_inner_backward(self) -> None:
        """Raise if a parameter has a ``.grad``. The engine writes none, so the graph must hide a use."""
        for name, parameter in self.engine.parameters.items():
            if parameter.grad is not None:
                raise ModelError(
                    f"The model calls backward() itself and so writes to {name}.grad, out of autograd's "
                    "sight, as reversible layers and some checkpointing do.\nSwitch that memory saving off."
                )

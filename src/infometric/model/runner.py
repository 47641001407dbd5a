"""Run the model on a batch, and bring its output into the one form that the engine works with.

`ModelRunner` is the library's interface to the user's model. It calls the model, validates the output, and
finds the positions that count. A *position* is one prediction within an example, such as a token or a pixel.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infometric.core import compat
from infometric.core.attributes import set_temporarily
from infometric.core.errors import ShapeError
from infometric.core.wording import Phrase
from infometric.geometry.batch_values import BatchValue, read_weights
from infometric.geometry.families.base import Family, output_tensor
from infometric.geometry.families.discrete import Categorical
from infometric.geometry.families.heads import Heads
from infometric.model.agreement import parameter_dtypes, rounding_tolerance
from infometric.model.batch_norm_fix import fix_batch_norm_gradients
from infometric.model.batches import copy_to, inputs_of, lengths_in, select_examples, tensors_in
from infometric.model.checkpoint_detection import CheckpointDetector, explaining_checkpoint_errors
from infometric.model.conventions import ModelConventions
from infometric.model.default_forward import DefaultForward
from infometric.model.eval_context import ForwardHelpers, eval_context, unfused_recurrence, without_graph
from infometric.model.label_checks import LabelChecks
from infometric.model.missing_backward import RequireBackward
from infometric.model.position_masks import MaskInference, expand_mask
from infometric.model.preparation import BatchPreparer, Trial
from infometric.model.roles import BatchRoles, LabelAlignment, tensor_at
from infometric.model.text_batch import TextBatch, max_positions, not_causal_error, sees_later_tokens
from infometric.model.validation import OutputValidator, validate_weights

Forward = Callable[[Any, Any], Any]  # the user's forward(model, batch)

# When to read the evidence that builds up, so that a long run with a fault ends early. It is also read last.
_BATCHES_BEFORE_VERIFYING = {8**power for power in range(1, 10)}


@dataclass(frozen=True)
class Output:
    """The model's output on a batch of B examples, with all T positions of an example on one axis.

    Attributes:
        values: The outputs ``(B, T, *event)``, attached to the autograd graph. ``event`` is the shape of one
            position's output, such as ``(classes,)``.
        mask: Which positions count, ``(B, T)``; None if all do.
        label_alignment: Where the batch has its labels, and how they are aligned with the positions.
        position_shape: ``(B, *positions)``, before the positions were flattened.
        weights: The factor on each position's information, ``(B, T)``; None if there are no weights.
    """

    values: Tensor
    mask: Tensor | None
    label_alignment: LabelAlignment
    position_shape: torch.Size
    weights: Tensor | None = None


class _Result(NamedTuple):
    """What the model returned, the tensor that the family takes from it, and any mask from ``forward``."""

    returned: Any
    output: Tensor
    mask: Any


@dataclass
class ModelRunner:
    """Runs a model on batches. Call it within its `eval_context`.

    Attributes:
        model: The model, without wrappers.
        forward: The user's way to call the model; None for `DefaultForward`.
        family: The output distribution, which reads the model's result.
        batch_first: Whether the batches are known to have their examples on axis 0.
        weights: The user's weights for the examples or positions.
        notes: What the result must say about the data.
    """

    model: nn.Module
    forward: Forward | None
    family: Family
    batch_first: bool = False
    weights: BatchValue | None = None
    notes: list[str] = field(default_factory=list, init=False)
    _batches_run: int = field(default=0, init=False)
    _label_checks: LabelChecks = field(default_factory=LabelChecks, init=False)
    _next_roles: tuple[Any, BatchRoles] | None = field(default=None, init=False)
    _has_position_weights: bool = field(default=False, init=False)
    _selected: Mapping[str, Tensor] = field(default_factory=dict, init=False)
    _weights_validated: bool = field(default=False, init=False)
    _helpers: ForwardHelpers | None = field(default=None, init=False)
    _autocast_dtype: torch.dtype | None = field(default=None, init=False)
    _may_need_batch_norm_fix: bool = field(default=True, init=False)
    _checkpoint_detector: CheckpointDetector = field(default_factory=CheckpointDetector, init=False)

    def prepare(self, batch: Any, in_order: bool = False) -> Iterator[Any]:
        """The batches to run in place of one of the user's, which may be packed or padded on the left."""
        return self._preparer(batch, self._remember_roles, in_order)

    def __call__(self, batch: Any) -> Output:
        """The output on a batch from `prepare`."""
        if isinstance(batch, TextBatch) and batch.uncut and not self._batches_run:
            batch.uncut.check_context(max_positions(self.model))
            batch.uncut.check_memory(self.model)
        output = self._evaluate(batch, self._label_checks, self.weights)
        if output.values.numel():
            self._batches_run += 1
        if self._batches_run in _BATCHES_BEFORE_VERIFYING:
            self._label_checks.synchronize()
            self._validate_weights()
        return output

    def rerun(self, batch: Any) -> Tensor:
        """The `Output.values` for another batch, computed so that the graph of an earlier call stays valid.

        Some models clamp or mask a weight in place on every call. Doing so again changes no value, but
        autograd then accepts only one of the two graphs. The earlier is kept, and the new output is detached.
        """
        versions_before = self._tensor_versions()
        with compat.preserve_versions(self._model_tensors):
            raw_output = self._run(batch).output
            arranged = self.family.arrange(self._ensure_batch_axis(raw_output, batch))
            values = self._fix_graph_and_flatten(arranged)
            return values if self._tensor_versions() == versions_before else values.detach()

    def forward_no_grad(self, batch: Any) -> Tensor:
        """Like `rerun`, but without a graph, unless the model needs one to take derivatives itself."""
        return without_graph(partial(self.rerun, batch)).detach()

    def is_empty(self, batch: Any) -> bool:
        """Whether a batch has no examples. Many models fail on such a batch."""
        if self.forward is None and isinstance(batch, Mapping | tuple) and not batch:
            return True
        lengths = lengths_in(batch if self.forward else inputs_of(batch))
        return bool(lengths) and not any(lengths)

    def most_padded(self, batch: Any) -> int | None:
        """The index of the example with the most padding; None if no example has any."""
        mask = self._conventions.roles(batch).attention_mask
        if mask is None or mask.ndim != 2 or mask.all():
            return None
        return int(mask.sum(1).argmin())

    @contextmanager
    def eval_context(self, selected: Mapping[str, Tensor]) -> Iterator[None]:
        """The context to call the model in, with autograd on for the ``selected`` parameters alone."""
        with ExitStack() as stack:
            helpers = stack.enter_context(eval_context(self.model, selected.values()))
            stack.enter_context(self.autocast_only_in_forward())
            helpers.writes.on_operation = self._checkpoint_detector.inspect_stack
            stack.enter_context(explaining_checkpoint_errors())
            set_temporarily(stack, self, "_helpers", helpers)
            set_temporarily(stack, self, "_selected", selected)
            for config in self._rescaling_configs:
                set_temporarily(stack, config, "rescale_every", 0)
            yield
            self._label_checks.finish()
            self._validate_weights()
            # From here on it is an optimizer that sets the weights, and a model may clamp its trial steps.
            self._weights_validated |= bool(selected) and self._batches_run > 0

    def autocast_only_in_forward(self) -> AbstractContextManager[None]:
        """Apply the caller's autocast to the model's forward passes only, and not to the package's sums."""
        device_type = self._input_device.type
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            return self._postponing_autocast(device_type)
        return nullcontext()

    @contextmanager
    def _postponing_autocast(self, device_type: str) -> Iterator[None]:
        with ExitStack() as stack:
            set_temporarily(stack, self, "_autocast_dtype", torch.get_autocast_dtype(device_type))
            stack.enter_context(torch.autocast(device_type, enabled=False))
            yield

    def _evaluate(self, batch: Any, label_checks: LabelChecks, weights: BatchValue | None) -> Output:
        conventions = self._conventions
        roles = self._take_roles(batch)
        result, raw_output, mask = self._run(batch, roles)
        if isinstance(batch, TextBatch):
            self._accept_text_batch(batch, has_user_mask=mask is not None)
            conventions = batch.conventions_for(conventions)
        raw_output = self._ensure_batch_axis(raw_output, batch)
        arranged = self.family.arrange(raw_output)  # (B, *positions, *event)
        position_shape = arranged.shape[: arranged.ndim - self.family.event_ndim]

        self._validator.validate(raw_output, self.family, tensor_at(batch, roles.labels_key))
        self._validate_heads(result)
        if roles.binary_items and self.forward is None:
            self._default_forward.refuse_withheld_mask(roles, raw_output)

        if weights is not None and len(position_shape) > 1 and not self._batches_run:
            self._has_position_weights = weights(batch, position_shape, arranged.device).stride(1) != 0
        if mask is None:
            inference = MaskInference(
                conventions, batch, roles, arranged, position_shape, self.family, label_checks
            )
            mask = inference.mask(self._has_position_weights)
        if isinstance(self.family, Heads) and (self._has_position_weights or getattr(mask, "ndim", 0) > 1):
            self._validator.validate_shared_positions(self.family, result, batch)

        values = self._fix_graph_and_flatten(arranged)
        if mask is not None:
            mask = expand_mask(mask, position_shape).to(arranged.device).reshape(values.shape[:2])
        position_weights = None
        if weights is not None:
            position_weights = read_weights(weights, batch, position_shape, values, mask)
            if not position_weights.all():
                mask = position_weights > 0
        alignment = conventions.label_alignment(roles, arranged)
        return Output(values, mask, alignment, position_shape, position_weights)

    def _validate_heads(self, result: Any) -> None:
        """Validate the outputs of the simple families inside a composite one."""
        for index, (family, head_result) in enumerate(self.family.subfamilies(result)):
            head = output_tensor(head_result)
            if head.ndim > family.event_ndim:
                self._validator.validate(head, family, labels=None, head=index)

    def _run_trial(self, batch: Any) -> Trial:
        """The output for a batch that was made as a test."""
        with ExitStack() as stack:
            if self._helpers is None:
                stack.enter_context(self.eval_context({}))
            stack.enter_context(compat.preserve_versions(self._model_tensors))
            set_temporarily(stack, self, "_has_position_weights", self.weights is not None)
            output = self._evaluate(batch, LabelChecks(), weights=None)
        values = output.values.detach()
        # Many float64 models have steps in float32.
        dtypes = {values.dtype, self._autocast_dtype or torch.float32, *parameter_dtypes(self.model)}
        return Trial(
            scored=values if output.mask is None else values[output.mask][None],
            positions=values.shape[1],
            tolerance=rounding_tolerance(dtypes, values.device, in_float32=1e-4),
            is_logits=isinstance(self.family, Categorical),
        )

    def _remember_roles(self, batch: Any) -> BatchRoles:
        """A batch's roles, kept for its forward pass. To find a tuple's may take a host synchronisation."""
        roles = self._conventions.roles(batch)
        self._next_roles = (batch, roles)
        return roles

    def _take_roles(self, batch: Any) -> BatchRoles:
        remembered, self._next_roles = self._next_roles, None
        return remembered[1] if remembered and remembered[0] is batch else self._conventions.roles(batch)

    def _validate_weights(self) -> None:
        if self._helpers is not None and not self._weights_validated:
            validate_weights(self._helpers.writes, self._selected)

    def _run(self, batch: Any, roles: BatchRoles | None = None) -> _Result:
        call_model = partial(self._call_model, batch, roles)
        if self._helpers is None:
            result = call_model()
        else:
            result = self._checkpoint_detector.run(call_model, self._helpers.checkpointing)

        mask = None
        is_pair = self.forward is not None and type(result) in (tuple, list) and len(result) == 2
        if is_pair and not self.family.reads_pair(result):
            result, mask = result

        return _Result(result, self.family.read(result, batch), mask)

    def _call_model(self, batch: Any, roles: BatchRoles | None) -> Any:
        """One forward pass, within the contexts that apply to the model's code alone."""
        device = self._input_device
        with ExitStack() as stack:
            # A run without a graph must round like those with one, if there are any.
            if self._is_recurrent and (self._selected or torch.is_grad_enabled()):
                stack.enter_context(unfused_recurrence())
            if self._autocast_dtype:  # autocast's cache may hold casts that were made without a graph
                stack.enter_context(torch.autocast(device.type, self._autocast_dtype, cache_enabled=False))
            if self._helpers is not None:
                stack.enter_context(self._helpers.writes)
            if not self._batches_run:
                stack.enter_context(RequireBackward())

            if self.forward is not None:
                return self.forward(self.model, copy_to(batch, device))
            has_extra_entries = bool(self.weights or self.family.reads_batch)
            return self._default_forward(batch, roles or self._conventions.roles(batch), has_extra_entries)

    def _accept_text_batch(self, batch: TextBatch, has_user_mask: bool) -> None:
        """Check that a batch from ``im.text_batches`` suits the model, and record the batch's notes."""
        # Its labels assume that each position predicts the next token, as in a causal language model.
        if not has_user_mask and (not self._conventions.is_causal or sees_later_tokens(self.model)):
            raise not_causal_error(self.model)

        for note in batch.notes:
            if note not in self.notes:
                self.notes.append(note)

    def _fix_graph_and_flatten(self, arranged: Tensor) -> Tensor:
        """Fix an output's graph where torch's gradient would be wrong, and flatten its position axes."""
        # A model that was unaffected on a larger batch may still be affected on a single example.
        if arranged.requires_grad and (self._may_need_batch_norm_fix or len(arranged) == 1):
            self._may_need_batch_norm_fix = fix_batch_norm_gradients(arranged)

        first_event_axis = arranged.ndim - self.family.event_ndim
        positions = math.prod(arranged.shape[1:first_event_axis])
        return arranged.reshape(len(arranged), positions, *arranged.shape[first_event_axis:])

    def _ensure_batch_axis(self, output: Tensor, batch: Any) -> Tensor:
        """Check that axis 0 of an output is the examples, and restore that axis if ``squeeze`` removed it."""
        inputs = inputs_of(batch)
        if not isinstance(inputs, Tensor | Mapping):
            return output
        input_shapes = [tuple(tensor.shape) for tensor in tensors_in(inputs)]
        input_lengths = {shape[0] for shape in input_shapes if shape}
        if not input_lengths or (output.ndim and len(output) in input_lengths):
            return output

        # The user's forward may define the examples as it likes. A sequence-first input has them on axis 1.
        if self.forward is not None:
            axis_0_may_be_examples = True
        else:
            matches_axis_1 = output.shape[:1] in {shape[1:2] for shape in input_shapes}
            axis_0_may_be_examples = not self.batch_first and matches_axis_1

        # With a single example, running two copies of it shows whether its axis was squeezed away.
        doubled = self._run_doubled(batch) if input_lengths == {1} else None
        if doubled is not None:
            if doubled.shape[:1] == (2,) and doubled.numel() == 2 * output.numel():
                return output.reshape(1, *doubled.shape[1:])
            if self.forward is None and doubled.shape[:1] != output.shape[:1]:
                axis_0_may_be_examples = False

        if output.ndim and not axis_0_may_be_examples:
            raise ShapeError(
                f"Axis 0 of the output must be the examples, but it has size {len(output)} for an input of "
                f"shape {input_shapes[0]}.",
                remedy=Phrase(
                    "Pass {forward}, returning an output with one row per example. "
                    "If it has that already, as for a batch of graphs, return it unchanged."
                ),
            )
        return output

    def _run_doubled(self, batch: Any) -> Tensor | None:
        """The output for two copies of a batch's only example; None if the model fails on that."""
        with compat.preserve_versions(self._model_tensors), suppress(Exception):
            return self._run(select_examples(batch, [0, 0], batch_size=1, axis=0)).output
        return None

    def _tensor_versions(self) -> list[int]:
        return list(map(compat.tensor_version, self._model_tensors))

    @cached_property
    def _model_tensors(self) -> tuple[Tensor, ...]:
        """The parameters and buffers that have version counters."""
        tensors = (*self.model.parameters(), *self.model.buffers())
        return tuple(tensor for tensor in tensors if not tensor.is_inference())

    @cached_property
    def _conventions(self) -> ModelConventions:
        return ModelConventions.of(self.model)

    @cached_property
    def _preparer(self) -> BatchPreparer:
        return BatchPreparer(self._conventions, has_forward=self.forward is not None, run=self._run_trial)

    @cached_property
    def _validator(self) -> OutputValidator:
        return OutputValidator(self._conventions.is_hugging_face)

    @cached_property
    def _default_forward(self) -> DefaultForward:
        return DefaultForward(self.model, self._conventions, self._input_device)

    @cached_property
    def _input_device(self) -> torch.device:
        """The device of the first weights, or the one on which accelerate runs them if they are offloaded."""
        device = next(self.model.parameters()).device
        if device.type == "meta":
            for module in self.model.modules():
                for hook in compat.accelerate_hooks(module):
                    if getattr(hook, "execution_device", None) is not None:
                        return torch.device(hook.execution_device)
        return device

    @cached_property
    def _rescaling_configs(self) -> list[Any]:
        """The configs of RWKV models that would divide their weights on their first call in eval mode."""
        return [
            module.config
            for module in self.model.modules()
            if vars(module).get("layers_are_rescaled") is False
        ]

    @cached_property
    def _is_recurrent(self) -> bool:
        return any(isinstance(module, nn.RNNBase) for module in self.model.modules())

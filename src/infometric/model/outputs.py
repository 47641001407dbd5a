"""Call the model on a batch, and bring its output into one form."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infometric.core.attributes import set_temporarily
from infometric.core.errors import ShapeError
from infometric.core.wording import Phrase
from infometric.geometry.families.base import Family, tensor_of
from infometric.geometry.given import BatchValue, weights_at
from infometric.model.batches import copy_to, inputs_of, lengths_in, select_examples, tensors_in
from infometric.model.eval_context import eval_context, unfused_recurrence
from infometric.model.kernels import RequireBackward, mend_batch_norms
from infometric.model.roles import Labelling, Roles, tensor_at
from infometric.model.tokens import Scoring
from infometric.model.validation import Notes, validate_output, validate_weights
from infometric.model.writes import Writes

Forward = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Output:
    """A batch's output.

    Attributes:
        values: ``(examples, positions, *event)``, attached to the autograd graph.
        mask: Which positions count, ``(examples, positions)``; None if all do.
        labelling: Where the batch has its labels, and how they go with the positions.
        weights: What multiplies each position's matrix, in the shape of the mask; None if nothing does.
    """

    values: Tensor
    mask: Tensor | None
    labelling: Labelling
    weights: Tensor | None = None


@dataclass
class ModelRunner:
    """A model, with the user's way to call it, if any, and the family that reads its output.

    ``batch_first`` says that the batches are known to have their examples on axis 0. ``notes`` says what may
    have been misread.
    """

    model: nn.Module
    forward: Forward | None
    family: Family
    batch_first: bool = False
    weights: BatchValue | None = None
    notes: Notes = field(default_factory=Notes, init=False)
    _questioned: bool = field(default=False, init=False)
    _writes: Writes | None = field(default=None, init=False)
    _autocast: torch.dtype | None = field(default=None, init=False)
    _needs_mending: bool = field(default=True, init=False)

    def __call__(self, batch: Any) -> Output:
        roles = self._scoring.roles(batch)
        raw, mask = self._run(batch, roles)
        raw = self._with_examples(raw, batch)
        values = self.family.arrange(raw)
        if not self._questioned and values.numel():
            validate_output(
                raw, self.family, tensor_at(batch, roles.labels_at), self._scoring.hugging_face, self.notes
            )
            self._questioned = True
        places = values.shape[: values.ndim - self.family.event_ndim]
        if mask is None:
            mask = self._scoring.mask(batch, roles, values, places, self.notes)
        table = self._flat(values)
        if mask is not None:
            mask = _spread(mask, places).to(values.device).reshape(table.shape[:2])
        weights = None if self.weights is None else weights_at(self.weights, batch, places, table, mask)
        mask = mask if weights is None or weights.all() else weights > 0
        return Output(table, mask, self._scoring.labelling(roles, values), weights)

    def is_empty(self, batch: Any) -> bool:
        """Whether a batch has no examples. Many models cannot be run on such a one."""
        if self.forward is None and isinstance(batch, Mapping | tuple) and not batch:
            return True
        lengths = lengths_in(batch if self.forward else inputs_of(batch))
        return bool(lengths) and not any(lengths)

    def most_padded(self, batch: Any) -> int | None:
        """The example with the most padding, if any has some."""
        mask = self._scoring.roles(batch).attention
        return None if mask is None or mask.ndim != 2 or mask.all() else int(mask.sum(1).argmin())

    @contextmanager
    def eval_context(self, selected: Mapping[str, Tensor]) -> Iterator[None]:
        """The context to call the model in, with autograd on for the ``selected`` parameters alone."""
        with (
            eval_context(self.model, selected.values()) as writes,
            self.confining_autocast(),
            ExitStack() as undo,
        ):
            set_temporarily(undo, self, "_writes", writes)
            yield
            validate_weights(writes, selected, self.notes)

    @contextmanager
    def confining_autocast(self) -> Iterator[None]:
        """Keep the caller's autocast for the model, and away from our own sums."""
        kind = self._device.type
        with ExitStack() as stack:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                set_temporarily(stack, self, "_autocast", torch.get_autocast_dtype(kind))
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def rerun(self, batch: Any) -> Tensor:
        """The output's values for another batch, leaving the graph of an earlier call valid.

        Some models clamp or mask a weight in place on every call. Doing so again changes nothing, but
        autograd accepts only one of the two graphs, so the new values then come without theirs.
        """
        versions = [tensor._version for tensor in self._state]
        with self._keeping_versions():
            values = self._flat(self.family.arrange(self._with_examples(self._run(batch)[0], batch)))
            return values if versions == [tensor._version for tensor in self._state] else values.detach()

    def forward_no_grad(self, batch: Any) -> Tensor:
        """As `rerun`, without building a graph, unless the model needs one for derivatives of its own."""
        with suppress(RuntimeError), torch.no_grad():
            return self.rerun(batch).detach()
        return self.rerun(batch).detach()

    def _flat(self, values: Tensor) -> Tensor:
        """With all the positions on axis 1, and a sound graph."""
        if values.requires_grad and (self._needs_mending or len(values) == 1):
            self._needs_mending = mend_batch_norms(values)
        split = values.ndim - self.family.event_ndim
        return values.reshape(len(values), math.prod(values.shape[1:split]), *values.shape[split:])

    def _keeping_versions(self) -> AbstractContextManager[Any]:
        return torch.autograd.grad_mode._unsafe_preserve_version_counter(self._state)

    @cached_property
    def _state(self) -> tuple[Tensor, ...]:
        return tuple(t for t in (*self.model.parameters(), *self.model.buffers()) if not t.is_inference())

    @cached_property
    def _scoring(self) -> Scoring:
        return Scoring.of(self.model)

    @cached_property
    def _device(self) -> torch.device:
        """Where inputs go: to the first weights, or to where accelerate runs them if they are offloaded."""
        first = next(self.model.parameters()).device
        hooks = (getattr(module, "_hf_hook", None) for module in self.model.modules() if first.type == "meta")
        chained = (link for hook in hooks for link in getattr(hook, "hooks", [hook]))
        places = (getattr(hook, "execution_device", None) for hook in chained)
        return torch.device(next((place for place in places if place is not None), first))

    @cached_property
    def _arguments(self) -> dict[str, inspect._ParameterKind]:
        with suppress(ValueError):  # a traced model has no signature
            return {name: p.kind for name, p in inspect.signature(self.model.forward).parameters.items()}
        return {}

    @cached_property
    def _recurrent(self) -> bool:
        return any(isinstance(module, nn.RNNBase) for module in self.model.modules())

    def _run(self, batch: Any, roles: Roles | None = None) -> tuple[Tensor, Any]:
        """The output as the family reads it, and the mask if ``forward`` gives one."""
        with ExitStack() as stack:
            if self._recurrent:
                stack.enter_context(unfused_recurrence())
            if self._autocast:  # not from its cache, whose casts may have been made without a graph
                stack.enter_context(torch.autocast(self._device.type, self._autocast, cache_enabled=False))
            if self._writes:
                stack.enter_context(self._writes)
            if not self._questioned:
                stack.enter_context(RequireBackward())
            forward = self.forward
            result = (
                self._call(batch, roles)
                if forward is None
                else forward(self.model, copy_to(batch, self._device))
            )
        paired = forward is not None and type(result) in (tuple, list) and len(result) == 2
        result, mask = result if paired and not self.family.reads_pair(result) else (result, None)
        values = self.family.read(result, batch)
        for family, part in () if self._questioned or not values.numel() else self.family.parts(result):
            validate_output(tensor_of(part), family, None, False, self.notes)
        return values, mask

    def _call(self, batch: Any, roles: Roles | None) -> Any:
        inputs = inputs_of(batch)
        inputs = torch.tensor(inputs, device="cpu") if isinstance(inputs, np.ndarray) else inputs
        positional = copy_to(() if isinstance(batch, Mapping) else (inputs,), self._device)
        named = self._scoring.keywords(batch, roles or self._scoring.roles(batch), self._takes)
        if self._arguments and not self._swallows and (self.weights or self.family.reads_batch):
            named = {key: value for key, value in named.items() if self._takes(key)}  # the rest is for those
        named = copy_to(named, self._device)
        try:
            return self.model(*positional, **named)
        except Exception as error:
            error.add_note(
                "infometric called the model on a batch, a tuple's first item, or a mapping's entries. "
                "For any other way, pass forward=lambda model, batch: ..."
            )
            raise

    def _takes(self, name: str) -> bool:
        """Whether the model has a use for an argument. Hugging Face's swallow any."""
        wanted = name == "attention_mask" or not self._scoring.hugging_face
        return name in self._arguments or (self._swallows and wanted)

    @property
    def _swallows(self) -> bool:
        return inspect.Parameter.VAR_KEYWORD in self._arguments.values()

    def _with_examples(self, values: Tensor, batch: Any) -> Tensor:
        """See that axis 0 is the examples: restore it where ``squeeze`` took it, and refuse what is not."""
        inputs = inputs_of(batch)
        shapes = [tuple(t.shape) for t in tensors_in(inputs)] if isinstance(inputs, Tensor | Mapping) else []
        leading = {shape[:1] for shape in shapes if shape}
        if not leading or values.shape[:1] in leading:
            return values
        fits = self.forward is not None or (
            not self.batch_first and values.shape[:1] in {s[1:2] for s in shapes}
        )
        if leading == {(1,)} and (pair := self._doubled(batch)) is not None:
            if pair.shape[:1] == (2,) and pair.numel() == 2 * values.numel():
                return values.reshape(1, *pair.shape[1:])
            fits = fits and (self.forward is not None or pair.shape[:1] == values.shape[:1])
        if values.ndim and not fits:
            raise ShapeError(
                f"Axis 0 of the output must be the examples, but it has size {len(values)} for an input of "
                f"shape {shapes[0]}.",
                remedy=Phrase(
                    "Pass {forward}, returning an output with one row per example. "
                    "If it has that already, as for a batch of graphs, return it unchanged."
                ),
            )
        return values

    def _doubled(self, batch: Any) -> Tensor | None:
        """The output for two copies of a batch's one example, if the model takes that."""
        with self._keeping_versions(), suppress(Exception):
            return self._run(select_examples(batch, [0, 0], 1, 0))[0]
        return None


def _spread(mask: Any, places: torch.Size) -> Tensor:
    """A mask over the leading axes of ``places``, as booleans over all of them."""
    fits = isinstance(mask, Tensor) and mask.ndim > 0 and mask.shape == places[: mask.ndim]
    if not fits or not (mask.dtype == torch.bool or ((mask == 0) | (mask == 1)).all()):
        found = f"a {mask.dtype} tensor of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else "none"
        raise ShapeError(
            f"forward returned a pair, whose second item must be a mask of zeros and ones of shape "
            f"{tuple(places)}, but is {found}.\nReturn the output alone, or (output, mask)."
        )
    spread: Tensor = mask.bool().reshape(mask.shape + (1,) * (len(places) - mask.ndim)).expand(places)
    return spread

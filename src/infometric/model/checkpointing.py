"""Activation checkpointing that supports per-example gradients.

The engine, which computes those gradients, can use none of the usual implementations. Torch's reentrant
checkpoints hide their parameters from the autograd graph. Its non-reentrant ones let a saved tensor be read
only once. Hugging Face's need training mode, and with it dropout. So each checkpointed call, or *block*, is
run by `_CheckpointedCall` instead, which keeps the whole graph, drops only the tensors saved for the backward
pass, and recomputes them on demand.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from enum import IntEnum
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import noop_context_fn

from infometric.core import compat
from infometric.core.attributes import set_context_variable, set_temporarily
from infometric.core.errors import ModelError
from infometric.core.memory import return_freed_memory
from infometric.core.numerics import upcast

ContextFactory = Callable[[], AbstractContextManager[object]]

_nesting_depth = ContextVar("nesting_depth", default=0)
_recompute_contexts = ContextVar[tuple[ContextFactory, ...]]("recompute_contexts", default=())
_is_verifying = ContextVar("is_verifying", default=True)

_SAMPLE_SIZE = 256  # elements of each saved tensor, which are compared when it is recomputed
_MAX_TOLERANCE = 1 / 16  # of that comparison, relative to the largest sampled magnitude

# After a block drops this many bytes on the CPU, the heap is trimmed, since the block's graph would keep the
# heap from shrinking by itself.
_TRIM_THRESHOLD = 2**25


class PatchScope(IntEnum):
    """The threads whose calls of ``torch.utils.checkpoint`` are taken over, from the fewest to the most."""

    NO_THREAD = 0
    CALLING_THREAD = 1
    ALL_THREADS = 2


def in_checkpointed_block() -> bool:
    """Whether a checkpointed block is running in this thread."""
    return _nesting_depth.get() > 0


def also_when_recomputing(make_context: ContextFactory) -> AbstractContextManager[None]:
    """Make the blocks that start within this context enter ``make_context()`` when they are recomputed."""
    return set_context_variable(_recompute_contexts, (*_recompute_contexts.get(), make_context))


def verifying_recomputation(enabled: bool) -> AbstractContextManager[None]:
    """Set whether the blocks that start within this context compare their values when they are recomputed.

    They do by default. It costs a few operations for each saved tensor, and a host synchronisation.
    """
    return set_context_variable(_is_verifying, enabled)


class ActivationCheckpointing:
    """Runs the checkpointed blocks of one model, with the memory savings that they have in training.

    Layers that are marked for checkpointing, by Hugging Face's flag or torch's composable API, are wrapped
    until ``undo`` closes. Calls of ``torch.utils.checkpoint`` are taken over only after `intercept`.

    Attributes:
        layers: The model's modules that have parameters of their own.
    """

    def __init__(self, undo: ExitStack, model: nn.Module) -> None:
        self.layers = [module for module in model.modules() if compat.parameter_table(module)]
        self._undo = undo
        self._scope = PatchScope.NO_THREAD
        self._parameters = [
            (module, name, parameter)
            for module in self.layers
            for name, parameter in compat.parameter_table(module).items()
        ]
        self._history = _RecomputeHistory()
        self._wrap_marked_layers(undo, model)

    def intercept(self, scope: PatchScope) -> None:
        """Take over the calls of ``torch.utils.checkpoint`` in those threads, until ``undo`` closes.

        That outlasts the forward pass, since a custom autograd function may checkpoint in its backward pass.
        """
        if scope <= self._scope:
            return
        patch = partial(compat.intercept_checkpoints, self._torch_checkpoint)
        self._undo.enter_context(patch(all_threads=scope == PatchScope.ALL_THREADS))
        self._undo.enter_context(also_when_recomputing(patch))  # a GPU's backward pass has its own thread
        self._scope = scope

    def _wrap_marked_layers(self, undo: ExitStack, model: nn.Module) -> None:
        layers = compat.disable_composable_checkpoints(undo, model)
        for module in model.modules():
            if compat.is_checkpointing_layer(module) and module.gradient_checkpointing:
                layers.add(module)
        if not layers:
            return

        for layer in layers:
            layer.forward = self._checkpointed(layer.forward)  # eval_context restores a module's attributes
        for module in model.modules():
            config = getattr(module, "config", None)
            if getattr(config, "use_cache", False):
                set_temporarily(undo, config, "use_cache", False)

    def _checkpointed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            call = partial(forward, *args, **kwargs)
            if any(compat.is_key_value_cache(value) for value in (*args, *kwargs.values())):
                return call()  # the layer appends to the cache, so it cannot be run twice
            with self._dropping_saved_tensors(call):
                return call()

        return checkpointed

    @contextmanager
    def _torch_checkpoint(self, call: partial[Any], context_fn: Callable[[], Any] | None) -> Iterator[None]:
        """The context for one call of ``torch.utils.checkpoint``, with that function's ``context_fn``."""
        with ExitStack() as stack:
            if context_fn is not None and context_fn is not noop_context_fn:
                forward_context, _ = context_fn()
                # A selective checkpoint's cache can be read only once, so its contexts are left out.
                if not compat.is_selective_checkpoint_context(forward_context):
                    stack.enter_context(forward_context)
                    stack.enter_context(also_when_recomputing(lambda: context_fn()[1]))
            stack.enter_context(self._dropping_saved_tensors(call))
            yield

    @contextmanager
    def _dropping_saved_tensors(self, call: partial[Any]) -> Iterator[None]:
        """The context to make ``call`` in, so that its saved tensors are recomputed instead of stored."""
        if not torch.is_grad_enabled() or self._parameters_are_swapped():
            yield
            return

        block = _CheckpointedCall(call, self._history)
        deeper = set_context_variable(_nesting_depth, _nesting_depth.get() + 1)
        with deeper, saved_tensors_hooks(block.pack, block.unpack):
            yield
        block.finish_forward()

    def _parameters_are_swapped(self) -> bool:
        """Whether ``functional_call`` is active, so that a recomputation would find other parameters."""
        return any(
            compat.parameter_table(module)[name] is not parameter
            for module, name, parameter in self._parameters
        )


class _RecomputeHistory:
    """Which blocks of one model were recomputed last, and whether they came out as before."""

    def __init__(self) -> None:
        self._latest_by_depth = weakref.WeakValueDictionary[int, "_CheckpointedCall"]()
        self._mismatches: list[Tensor] = []

    def note_recomputation(self, block: "_CheckpointedCall", depth: int) -> None:
        """Record that a block is about to be recomputed. Only one at each depth may hold its tensors."""
        if previous := self._latest_by_depth.get(depth):
            previous.release()
        self._latest_by_depth[depth] = block

    def refuse_later_if(self, mismatch: Tensor) -> None:
        """Raise at the end of the backward pass if a flag is set. All blocks share a host synchronisation."""
        self._mismatches.append(mismatch)
        compat.call_after_backward(self._refuse_mismatches)

    def _refuse_mismatches(self) -> None:
        flags, self._mismatches = self._mismatches, []
        if flags and torch.stack([flag.to(flags[0].device) for flag in flags]).any():
            raise _changed_block_error()


class _RecomputationComplete(Exception):
    """Stops a recomputation early, once it has made every tensor that the block saved."""


class _CheckpointedCall:
    """One checkpointed block: the saved-tensor hooks that drop its tensors and recompute them when read."""

    def __init__(self, call: partial[Any], history: _RecomputeHistory) -> None:
        self._call = call
        self._history = history
        self._should_verify = _is_verifying.get()

        # The settings of the forward pass, which a recomputation must repeat.
        self._depth = _nesting_depth.get()
        self._contexts = _recompute_contexts.get()
        self._cudnn_enabled = torch.backends.cudnn.enabled
        self._mkldnn_enabled = torch.backends.mkldnn.enabled
        self._autocast_dtypes = {
            device_type: torch.get_autocast_dtype(device_type)
            for device_type in ("cpu", "cuda", "mps", "xpu")
            if torch.is_autocast_enabled(device_type)
        }

        # What is known of the dropped tensors, by their index in the order in which they were saved.
        self._signatures: list[tuple[torch.Size, torch.dtype]] = []
        self._samples: dict[int, Tensor] = {}
        self._recomputed: list[Tensor] = []
        self._dropped_cpu_bytes = 0
        self._argument_versions: list[int] = []

    def pack(self, tensor: Tensor) -> Tensor | int:
        """Replace a saved tensor by its index, unless it is of a dtype that is always stored."""
        if _is_always_stored(tensor):
            return tensor

        index = len(self._signatures)
        self._signatures.append((tensor.shape, tensor.dtype))
        if self._should_verify and _can_be_sampled(tensor):
            self._samples[index] = _sample(tensor)
        if tensor.is_cpu:
            self._dropped_cpu_bytes += tensor.numel() * tensor.itemsize
        return index

    def unpack(self, packed: Tensor | int) -> Tensor:
        """The inverse of `pack`, which recomputes the block unless its tensors are still held."""
        if isinstance(packed, Tensor):
            return packed
        if packed >= len(self._recomputed):
            self._history.note_recomputation(self, self._depth)
            self._recomputed = self._recompute()
        return self._recomputed[packed]

    def finish_forward(self) -> None:
        """Record the state of the arguments after the block's first run."""
        self._argument_versions = _argument_versions(self._call)
        if self._dropped_cpu_bytes > _TRIM_THRESHOLD:
            return_freed_memory()

    def release(self) -> None:
        """Free the recomputed tensors."""
        self._recomputed = []

    def _recompute(self) -> list[Tensor]:
        """Run the block again, and return the tensors that it saves. Refuse a block that has changed."""
        if _argument_versions(self._call) != self._argument_versions:
            raise ModelError(
                "The input of a checkpointed part of the model is changed in place afterwards, so that "
                "part cannot be run again.\nWrite `h = h + update` in place of `h += update`, or switch "
                "activation checkpointing off."
            )

        tensors: list[Tensor] = []
        versions_when_saved: list[int] = []

        def collect(tensor: Tensor) -> Tensor:
            if not _is_always_stored(tensor):
                tensors.append(tensor.detach())
                versions_when_saved.append(compat.tensor_version(tensor))
                if len(tensors) == len(self._signatures):
                    raise _RecomputationComplete
            return tensor.detach()

        with self._forward_settings(), torch.enable_grad(), saved_tensors_hooks(collect, lambda kept: kept):
            try:
                self._call()
            except (_RecomputationComplete, RuntimeError):  # TorchScript turns the first into the second
                if len(tensors) < len(self._signatures):
                    raise
        # The block may start with an in-place activation, which has just written to its argument again.
        self._argument_versions = _argument_versions(self._call)

        same_signatures = [(tensor.shape, tensor.dtype) for tensor in tensors] == self._signatures
        unmodified = [compat.tensor_version(tensor) for tensor in tensors] == versions_when_saved
        if not (same_signatures and unmodified):
            raise _changed_block_error()
        if self._samples:
            self._history.refuse_later_if(self._differs_from_samples(tensors))
        return tensors

    @contextmanager
    def _forward_settings(self) -> Iterator[None]:
        """Restore the backends, autocast and contexts under which the block first ran."""
        with ExitStack() as stack:
            set_temporarily(stack, torch.backends.cudnn, "enabled", self._cudnn_enabled)
            set_temporarily(stack, torch.backends.mkldnn, "enabled", self._mkldnn_enabled)
            for device_type, dtype in self._autocast_dtypes.items():
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            for make_context in self._contexts:
                stack.enter_context(make_context())
            stack.enter_context(set_context_variable(_recompute_contexts, self._contexts))
            stack.enter_context(set_context_variable(_nesting_depth, self._depth + 1))
            stack.enter_context(verifying_recomputation(self._should_verify))
            yield

    def _differs_from_samples(self, tensors: list[Tensor]) -> Tensor:
        """Whether recomputed tensors differ from the samples of the first run, which are used up."""
        samples = self._samples
        self._samples = {}

        # A kernel may round differently each time, and the coarsest dtype's error reaches the other tensors.
        coarsest_eps = max(torch.finfo(sample.dtype).eps for sample in samples.values())
        tolerance = min(coarsest_eps**0.5, _MAX_TOLERANCE)

        # One table of all the samples takes a few operations, however many tensors there are.
        device = tensors[0].device
        rows = [*samples.values(), *(_sample(tensors[index]) for index in samples)]
        table = pad_sequence([upcast(row).to(device) for row in rows], batch_first=True)
        original, recomputed = table.nan_to_num_(nan=0, posinf=0, neginf=0).chunk(2)
        return ((recomputed - original).abs().amax(1) > tolerance * original.abs().amax(1)).any()


def _changed_block_error() -> ModelError:
    return ModelError(
        "A checkpointed part of the model does not compute the same when it is run again, so its gradients "
        "would be wrong. It may write to its input, or depend on a setting that has changed since, such as "
        "the active adapter.\nSwitch activation checkpointing off."
    )


def _is_always_stored(tensor: Tensor) -> bool:
    """Whether a tensor is an index or a mask. Those are small, and the engine reads them before backward."""
    return tensor.dtype in (torch.int32, torch.int64, torch.bool)


def _argument_versions(call: partial[Any]) -> list[int]:
    """The version counters of a call's tensor arguments, which count their in-place writes."""
    return [
        compat.tensor_version(argument)
        for argument in (*call.args, *call.keywords.values())
        if isinstance(argument, Tensor) and not argument.is_inference()
    ]


def _can_be_sampled(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and tensor.is_contiguous()
    return is_dense and tensor.is_floating_point() and tensor.numel() > 0


def _sample(tensor: Tensor) -> Tensor:
    """A copy of some evenly spaced elements. An odd step keeps them from all falling in one column."""
    step = max(1, tensor.numel() // _SAMPLE_SIZE) | 1
    return tensor.detach().reshape(-1)[::step].clone()

"""Activation checkpointing in a borrowed model: the user's own, and Hugging Face's.

Neither works for us as it is. Reentrant checkpoints hide their parameters from the graph, the other kind
lets a saved tensor be read only once, and Hugging Face's needs training mode, and with it dropout. So all
of them are run by `_Block`, which keeps the whole graph and drops only the tensors that it saves.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint as torch_checkpoint
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from infometric.core.attributes import set_temporarily
from infometric.core.errors import ModelError
from infometric.core.memory import return_freed_memory
from infometric.core.numerics import absmax

T = TypeVar("T")
Setting = Callable[[], AbstractContextManager[object]]

_DEPTH = ContextVar("depth", default=0)
_SETTINGS = ContextVar[tuple[Setting, ...]]("settings", default=())
_VERIFIED = 3  # forward passes of a run in which each block's second run is compared with its first
_COMPARED = 256  # numbers of each tensor that it saves
_LARGE = 2**25  # bytes that a block drops on the CPU. Its graph would keep the heap from shrinking.


def keep_checkpointing(undo: ExitStack, model: nn.Module) -> None:
    """Until ``undo`` closes, the model's checkpoints save what they save in training."""
    blocks = _Blocks(model)
    undo.callback(blocks.close)
    if "apply" not in vars(function := torch_checkpoint.CheckpointFunction):
        undo.callback(delattr, function, "apply")
        function.apply = staticmethod(lambda run, _rng, *args: blocks.run(partial(run, *args)))  # type: ignore[method-assign]
        older = torch_checkpoint._checkpoint_without_reentrant_generator  # than torch 2.14
        original = getattr(torch_checkpoint, f"{older.__name__}_impl", older)
        set_temporarily(undo, torch_checkpoint, original.__name__, partial(blocks.around, original))
    layer = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())
    flagged = {m for m in model.modules() if isinstance(m, layer) and m.gradient_checkpointing}
    if layers := flagged | _unhook_composable(undo, model):
        for module in layers:  # the borrower puts a module's attributes back
            module.forward = _unless_cached(blocks, module.forward)
        for config in {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}.values():
            if getattr(config, "use_cache", False):
                set_temporarily(undo, config, "use_cache", False)


def in_block() -> bool:
    """Whether a checkpointed block is running."""
    return _DEPTH.get() > 0


def repeated_in_blocks(setting: Setting) -> AbstractContextManager[None]:
    """Have the blocks that start within this enter ``setting()`` when they are run again."""
    return _setting(_SETTINGS, (*_SETTINGS.get(), setting))


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _unhook_composable(undo: ExitStack, model: nn.Module) -> set[nn.Module]:
    """Switch off the hooks by which torch's composable ``checkpoint`` works, and return their modules."""
    if (api := sys.modules.get("torch.distributed._composable.checkpoint_activation")) is None:
        return set()
    registry = sys.modules["torch.distributed._composable.contract"]._get_registry
    modules = {m for m in model.modules() if "checkpoint" in (registry(m) or ())}
    for module in modules:
        set_temporarily(undo, api.checkpoint.state(module), "enable_hook", False)
    return modules


def _unless_cached(blocks: "_Blocks", forward: Callable[..., Any]) -> Callable[..., Any]:
    """A layer that is given a cache of keys and values writes to it, so it cannot be run twice."""
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())

    @wraps(forward)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        call = partial(forward, *args, **kwargs)
        return call() if any(isinstance(v, cache) for v in (*args, *kwargs.values())) else blocks.run(call)

    return checkpointed


class _Blocks:
    """A model's checkpointed blocks. At each depth of nesting, only the latest one read holds its tensors.

    Attributes:
        passes: How many forward passes have been followed by a backward pass, and then by another.
        read: Whether a block has been read since the latest one was made.
    """

    def __init__(self, model: nn.Module) -> None:
        self._slots = [(m, name, p) for m in model.modules() for name, p in m._parameters.items()]
        self._open: weakref.WeakSet[Generator[None, None, None]] = weakref.WeakSet()
        self.latest: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()
        self.passes, self.read = 0, False

    def run(self, call: partial[Any]) -> Any:
        with self._dropping(call):
            return call()

    def around(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        """In place of the generator that torch advances before and after it calls the function."""
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        call = partial(given["fn"], *given.get("args", ()), **given.get("kwargs", {}))
        contexts = given.get("context_fn", torch_checkpoint.noop_context_fn)
        first, _ = contexts()
        # A selective checkpoint's cache can be read only once.
        if isinstance(first, torch_checkpoint._CachingTorchDispatchMode):
            first, contexts = nullcontext(), torch_checkpoint.noop_context_fn

        def steps() -> Generator[None, None, None]:
            with first, repeated_in_blocks(lambda: contexts()[1]), self._dropping(call):
                yield

        self._open.add(generator := steps())
        return generator

    def close(self) -> None:
        """Older releases of torch abandon the generator of a function that fails."""
        for generator in list(self._open):
            generator.close()

    @contextmanager
    def _dropping(self, call: partial[Any]) -> Iterator[None]:
        # Under functional_call, a second run would find other parameters in the model.
        if not torch.is_grad_enabled() or any(m._parameters[name] is not p for m, name, p in self._slots):
            yield
            return
        if self.read and not in_block():
            self.passes, self.read = self.passes + 1, False
        block = _Block(self, call)
        with _setting(_DEPTH, _DEPTH.get() + 1), saved_tensors_hooks(block.pack, block.unpack):
            yield
        block.stamp = _stamp(call)
        if block.dropped > _LARGE:
            return_freed_memory()


class _Complete(Exception):
    """All that a block saved has been made again, so the rest of it need not run."""


class _Block:
    """One call, whose saved tensors are made again when one of them is read.

    Attributes:
        dropped: How many bytes of those were on the CPU.
        stamp: The versions of its arguments when it last ran.
    """

    def __init__(self, blocks: _Blocks, call: partial[Any]) -> None:
        self._blocks, self._call, self._depth, self._settings = blocks, call, _DEPTH.get(), _SETTINGS.get()
        self._forms: list[tuple[torch.Size, torch.dtype]] = []
        self._tensors: list[Tensor] = []
        self._samples: dict[int, Tensor] = {}
        self.dropped, self.stamp = 0, list[int]()
        self._sampled = blocks.passes < _VERIFIED
        self._backends = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
        self._autocasts = {
            kind: torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda", "mps", "xpu")
            if torch.is_autocast_enabled(kind)
        }

    def pack(self, tensor: Tensor) -> Tensor | int:
        if _is_kept(tensor):
            return tensor
        if (
            self._sampled
            and tensor.is_floating_point()
            and tensor.layout == torch.strided
            and tensor.is_contiguous()
        ):
            self._samples[len(self._forms)] = _sample(tensor)
        self._forms.append((tensor.shape, tensor.dtype))
        self.dropped += tensor.numel() * tensor.itemsize if tensor.is_cpu else 0
        return len(self._forms) - 1

    def unpack(self, packed: Tensor | int) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        if packed >= len(self._tensors):
            if earlier := self._blocks.latest.get(self._depth):
                earlier._tensors = []
            self._blocks.latest[self._depth], self._blocks.read = self, True
            self._tensors = self._again()
        return self._tensors[packed]

    def _again(self) -> list[Tensor]:
        tensors, versions = list[Tensor](), list[int]()

        def collect(tensor: Tensor) -> Tensor:
            if not _is_kept(tensor):
                tensors.append(tensor.detach())
                versions.append(tensor._version)
                if len(tensors) == len(self._forms):
                    raise _Complete
            return tensor.detach()

        if _stamp(self._call) != self.stamp:
            raise ModelError(
                "The input of a checkpointed part of the model is changed in place afterwards, so that "
                "part cannot be run again.\nWrite `h = h + update` in place of `h += update`, or switch "
                "activation checkpointing off."
            )
        with ExitStack() as stack:
            for backend, enabled in zip(
                (torch.backends.cudnn, torch.backends.mkldnn), self._backends, strict=True
            ):
                set_temporarily(stack, backend, "enabled", enabled)
            for kind, dtype in self._autocasts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            for setting in self._settings:
                stack.enter_context(setting())
            stack.enter_context(_setting(_SETTINGS, self._settings))
            stack.enter_context(_setting(_DEPTH, self._depth + 1))
            with torch.enable_grad(), saved_tensors_hooks(collect, lambda kept: kept), suppress(_Complete):
                self._call()
        self.stamp = _stamp(self._call)  # it may start with an activation that works in place
        same = [(t.shape, t.dtype) for t in tensors] == self._forms and [
            t._version for t in tensors
        ] == versions
        if not same or not self._verify(tensors):
            raise ModelError(
                "A checkpointed part of the model does not compute the same when it is run again, so its "
                "gradients would be wrong. It may write to its input, or depend on a setting that has "
                "changed since, such as the active adapter.\nSwitch activation checkpointing off."
            )
        return tensors

    def _verify(self, tensors: list[Tensor]) -> bool:
        """Only at the start of a run, as it waits for the device."""
        samples, self._samples = self._samples, {}
        if not samples:
            return True
        # A kernel may round otherwise each time, and the coarsest type's rounding reaches the other tensors.
        tolerance = min(max(torch.finfo(before.dtype).eps for before in samples.values()) ** 0.5, 1 / 16)
        gaps = [
            (absmax(_sample(tensors[number]) - before) > tolerance * absmax(before)).to(tensors[0].device)
            for number, before in samples.items()
        ]
        return not torch.stack(gaps).any()


def _is_kept(tensor: Tensor) -> bool:
    """Indices and masks are small, and the engine reads them before the backward pass."""
    return tensor.dtype in (torch.int32, torch.int64, torch.bool)


def _stamp(call: partial[Any]) -> list[int]:
    arguments = (*call.args, *call.keywords.values())
    return [own._version for own in arguments if isinstance(own, Tensor) and not own.is_inference()]


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: max(1, tensor.numel() // _COMPARED) | 1].clone()

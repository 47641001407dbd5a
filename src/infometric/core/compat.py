"""The only file that touches private parts of torch, transformers, accelerate and their kin.

Each function here is a thin accessor or patch, and the logic stays with its caller. Importing this module
touches nothing private. So if a library renames something, only the models that need that feature are
affected: they get a safe fallback where there is one, and otherwise an error that names the feature.
"""

import inspect
import math
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from infometric.core.attributes import set_context_variable, set_temporarily
from infometric.core.errors import ModelError

Step = TypeVar("Step", bound=Callable[..., Any])

COMPILED_CHILD = "_orig_mod"  # the name under which torch.compile's wrapper holds the model
_REQUIRED: Any = object()


def _unsupported(feature: str, cause: Exception) -> ModelError:
    return ModelError(
        f"infometric's support for {feature} relies on a private part of torch that version "
        f"{torch.__version__} lacks ({cause}).\nUpgrade infometric, or install an older torch."
    )


@contextmanager
def _needed_for(feature: str) -> Iterator[None]:
    """Turn a missing private name into an error that names the feature. Too slow for a hot path."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise _unsupported(feature, error) from error


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """``isinstance`` without an import: nothing is an instance of a class that was never imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


# Nodes of the autograd graph


def saved(node: Any, name: str, default: Any = _REQUIRED) -> Any:
    """What an operation saved for its backward pass under ``name``, such as ``"dim"`` or ``"indices"``.

    Reading a tensor may recompute a checkpointed block. ``default`` is for operations that save no such name.
    """
    if default is not _REQUIRED:
        return getattr(node, f"_saved_{name}", default)
    try:
        return getattr(node, f"_saved_{name}")
    except AttributeError as error:
        raise _unsupported(f"the operation {type(node).__name__}", error) from error


def saves_tensor(node: Any, name: str) -> bool:
    """Whether an operation saves a tensor, or a list of tensors, under ``name``. It unpacks nothing."""
    return hasattr(node, f"_raw_saved_{name}")


def raw_saved(node: Any, name: str) -> Any:
    """The still packed ``SavedTensor`` under ``name``, or a tuple of them. It recomputes nothing."""
    try:
        return getattr(node, f"_raw_saved_{name}")
    except AttributeError as error:
        raise _unsupported(f"the operation {type(node).__name__}", error) from error


def saved_settings(node: Any) -> list[Any]:
    """Everything that an operation saved, except for tensors and its operands' shapes and strides."""
    node_type: type = type(node)
    return [getattr(node, name) for name in _setting_names(node_type)]


@cache
def _setting_names(node_type: type) -> list[str]:
    return [
        name
        for name in dir(node_type)
        if name.startswith("_saved_")
        and not hasattr(node_type, f"_raw{name}")
        and not name.endswith(("_sym_sizes", "_sym_strides"))
    ]


def output_metadata(node: Any) -> Any:
    """For each output of an operation, its ``shape``, ``dtype``, ``device`` and ``is_nested_tensor``."""
    try:
        return node._input_metadata  # the inputs of the backward pass are the outputs of the forward pass
    except AttributeError as error:
        raise _unsupported("reading shapes off the autograd graph", error) from error


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call a function when the running backward pass ends; at once if there is none, or torch cannot."""
    try:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    except (AttributeError, RuntimeError):
        callback()


# Tensors and kernels


def tensor_version(tensor: Tensor) -> int:
    """Autograd's count of the in-place writes to a tensor."""
    try:
        return tensor._version
    except AttributeError as error:
        raise _unsupported("noticing in-place writes", error) from error


def preserve_versions(tensors: tuple[Tensor, ...]) -> AbstractContextManager[Any]:
    """A context that resets the tensors' version counters on exit, so that earlier graphs stay valid.

    If torch lacks this feature, the context does nothing. A model that writes to its weights then gets
    autograd's own error, and others are unaffected.
    """
    preserve = getattr(torch.autograd.grad_mode, "_unsafe_preserve_version_counter", None)
    return nullcontext() if preserve is None else preserve(tensors)


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if any."""
    return getattr(tensor, "_base", None)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether ``register_hook`` was called on a tensor. Where torch does not tell, assume that it was."""
    return bool(getattr(tensor, "_backward_hooks", True))


def has_node_hooks(node: Any) -> bool:
    """Whether a hook may change an operation's gradients, as a module's ``register_backward_hook`` does."""
    with node.register_hook(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def cpu_has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 in hardware. Where torch does not tell, assume that it does not."""
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return is_supported is not None and bool(is_supported())


def foreach_absmax(tensors: list[Tensor]) -> list[Tensor]:
    """The largest magnitude in each tensor, or NaN. On CUDA, tensors of one dtype share their launches."""
    return list(torch._foreach_norm(tensors, math.inf))


def foreach_add_(targets: list[Tensor], terms: Sequence[Tensor], factor: float = 1) -> None:
    """Add each term, times ``factor``, to its target. On CUDA, that is one launch for about a hundred."""
    if targets:
        torch._foreach_add_(targets, list(terms), alpha=factor)


def foreach_mul(tensors: list[Tensor], factors: list[float]) -> list[Tensor]:
    """Each tensor times its own factor, with launches shared as in `foreach_add_`."""
    return list(torch._foreach_mul(tensors, factors))


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source to its target, with launches shared as in `foreach_add_`."""
    if targets:
        torch._foreach_copy_(targets, sources)


def foreach_lerp_(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Move each target towards its end by ``weight``, in place. The lists may be empty."""
    if targets:
        torch._foreach_lerp_(targets, ends, weight)


class NoticesGradScaler:
    """A base of an optimizer that must know of the steps which ``GradScaler`` skips without calling it."""

    def before_scaled_step(self) -> None:
        """Is called when ``GradScaler.step`` is about to take a step, or to skip it."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # The scaler asks this in each of its steps. True would leave the unscaling to the optimizer, and
        # Lightning could then no longer clip gradients, nor accelerate report a skipped step.
        self.before_scaled_step()
        return False


def hooked_on_demand(step: Step) -> Step:
    """Spare an optimizer's ``step`` torch's wrapper, unless a hook or a profiler is there to use it.

    The wrapper's record for the profiler takes a twentieth of a small network's training step.
    """
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def call(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        module = sys.modules[torch.optim.Optimizer.__module__]
        is_watched = (
            getattr(optimizer, "_optimizer_step_pre_hooks", True)
            or getattr(optimizer, "_optimizer_step_post_hooks", True)
            or getattr(module, "_global_optimizer_pre_hooks", True)
            or getattr(module, "_global_optimizer_post_hooks", True)
            or getattr(torch.autograd.profiler, "_is_profiler_enabled", True)
        )
        # torch has wrapped a subclass's own step, and the hooks must run only once.
        needs_wrapper = is_watched and inspect.unwrap(type(optimizer).step) is step
        return (hooked if needs_wrapper else step)(optimizer, *args, **kwargs)

    vars(call)["hooked"] = True  # or torch would wrap it again
    return cast(Step, call)


def is_fused_weight_norm(func: object) -> bool:
    """Whether a function that a ``TorchFunctionMode`` sees is the fused kernel of weight normalisation."""
    if "weight_norm" not in getattr(func, "__name__", ""):
        return False
    with _needed_for("second derivatives of weight normalisation"):
        return func is torch._weight_norm


# Modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The live dict of a module's direct parameters. TorchScript has a wrapper in place of a dict."""
    try:
        return module._parameters
    except AttributeError as error:
        raise _unsupported("swapping a module's parameters", error) from error


def replace_parameter_table(undo: ExitStack, module: nn.Module, table: dict[str, Any]) -> None:
    """Make ``table`` the module's `parameter_table` until ``undo`` closes."""
    attributes = vars(module)
    undo.callback(attributes.__setitem__, "_parameters", parameter_table(module))
    attributes["_parameters"] = table


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The live dict of a module's direct buffers."""
    with _needed_for("offloaded buffers"):
        return module._buffers


def is_compiler_loaded() -> bool:
    """Whether torch's compiler has been imported. That is slow, and nothing is compiled without it."""
    return "torch._dynamo" in sys.modules


# torch.distributions


def attributes_without_caches(value: object) -> dict[str, Any]:
    """The attributes of a distribution or transform, with its validation off and its caches empty.

    A transform may remember its inverse and its last call.
    """
    attributes = vars(value) | {"_validate_args": False, "_cache_size": 0, "_cached_x_y": (None, None)}
    inverse_type = type(torch.distributions.ExpTransform().inv)
    if not isinstance(value, inverse_type):  # an inverse holds the original transform here, and no cache
        attributes["_inv"] = None
    return attributes


def set_batch_shape(distribution: object, shape: torch.Size) -> None:
    """Set the ``batch_shape`` of a distribution that was made without its constructor."""
    vars(distribution)["_batch_shape"] = shape


# Activation checkpointing

# Takes a checkpointed call and its ``context_fn``, and returns the context to make that call in.
CheckpointHandler = Callable[[partial[Any], Callable[[], Any] | None], AbstractContextManager[object]]


class _Interception(NamedTuple):
    """One use of `intercept_checkpoints`: its handler, and the generators to close when it ends."""

    handler: CheckpointHandler
    generators: weakref.WeakSet[Generator[None, None, None]]


_interception = ContextVar[_Interception | None]("interception", default=None)
_interceptions_of_all_threads: list[_Interception] = []


def _current_interception() -> _Interception | None:
    """This thread's interception, or else the latest one that applies to all threads."""
    return _interception.get() or next(reversed(_interceptions_of_all_threads), None)


class _CheckpointPatch:
    """The patch of ``torch.utils.checkpoint``. It is in place for as long as any thread has entered it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._install()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _install(self) -> None:
        from torch.utils import checkpoint

        name = "_checkpoint_without_reentrant_generator"
        if hasattr(checkpoint, f"{name}_impl"):  # from torch 2.14 on
            name = f"{name}_impl"
        with _needed_for("activation checkpointing"):
            original = getattr(checkpoint, name)
        set_temporarily(self._undo, checkpoint, name, partial(_non_reentrant_checkpoint, original))

        function: Any = checkpoint.CheckpointFunction
        apply = inspect.getattr_static(function, "apply")
        if "apply" in vars(function):  # another library's patch
            self._undo.callback(setattr, function, "apply", apply)
        else:
            self._undo.callback(delattr, function, "apply")
        function.apply = classmethod(partial(_reentrant_checkpoint, apply))


_checkpoint_patch = _CheckpointPatch()


@contextmanager
def intercept_checkpoints(handler: CheckpointHandler, all_threads: bool = False) -> Iterator[None]:
    """Hand the calls of ``torch.utils.checkpoint`` to ``handler``: this thread's, or all threads'."""
    interception = _Interception(handler, weakref.WeakSet())
    with _checkpoint_patch, set_context_variable(_interception, interception):
        if all_threads:
            _interceptions_of_all_threads.append(interception)
        try:
            yield
        finally:
            if all_threads:
                _interceptions_of_all_threads.remove(interception)
            for generator in list(interception.generators):
                generator.close()  # older releases of torch abandon the generator of a function that fails


def _reentrant_checkpoint(original: Any, cls: type, *args: Any) -> Any:
    """The replacement for ``CheckpointFunction.apply``."""
    interception = _current_interception()
    if interception is None:
        return original.__get__(None, cls)(*args)

    function, _preserve_rng_state, *function_args = args
    call = partial(function, *function_args)
    with interception.handler(call, None):
        return call()


def _non_reentrant_checkpoint(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The replacement for the generator that torch advances before and after the checkpointed call."""
    interception = _current_interception()
    if interception is None:
        return original(*args, **kwargs)

    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    call = partial(arguments["fn"], *arguments.get("args", ()), **arguments.get("kwargs", {}))

    def around_call() -> Generator[None, None, None]:
        with interception.handler(call, arguments.get("context_fn")):
            yield

    generator = around_call()
    interception.generators.add(generator)
    return generator


def may_have_saved_tensors_hooks() -> bool:
    """Whether ``saved_tensors_hooks`` are active in this thread. Where torch does not tell, assume so."""
    try:
        return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    except (AttributeError, TypeError):
        return True


def is_selective_checkpoint_context(context: object) -> bool:
    """Whether a context is the first of the pair from ``create_selective_checkpoint_contexts``."""
    from torch.utils import checkpoint

    with _needed_for("activation checkpointing with a context_fn"):
        return isinstance(context, checkpoint._CachingTorchDispatchMode)


def disable_composable_checkpoints(undo: ExitStack, model: nn.Module) -> set[nn.Module]:
    """Switch off the hooks of torch's composable ``checkpoint`` until ``undo`` closes.

    Returns:
        The modules that have those hooks.
    """
    api = sys.modules.get("torch.distributed._composable.checkpoint_activation")
    if api is None:
        return set()

    with _needed_for("composable activation checkpointing"):
        from torch.distributed._composable.contract import _get_registry

        modules = {module for module in model.modules() if "checkpoint" in (_get_registry(module) or ())}
        for module in modules:
            set_temporarily(undo, api.checkpoint.state(module), "enable_hook", False)
    return modules


# FSDP


class FsdpSettings(NamedTuple):
    """Where an FSDP2 unit computes, and its ``MixedPrecisionPolicy``."""

    device: torch.device
    policy: Any


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether FSDP2's ``fully_shard`` was applied to a module."""
    return _is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_fsdp1_flat_parameter(tensor: Tensor) -> bool:
    """Whether a tensor is the one into which FSDP1 flattens a unit's parameters."""
    return bool(getattr(tensor, "_is_flat_param", False))


def fsdp_settings(unit: Any) -> FsdpSettings:
    """The settings that ``fully_shard`` gave a unit."""
    with _needed_for("FSDP2"):
        state = unit._get_fsdp_state()
        return FsdpSettings(state._device, state._mp_policy)


def remove_fsdp_hooks(undo: ExitStack, unit: Any) -> None:
    """Take FSDP2's forward hooks off a unit until ``undo`` closes. Any other hooks stay."""
    with _needed_for("FSDP2"):
        state = unit._get_fsdp_state()
        hook_ids: set[int] = set()
        for handle in (state._pre_forward_hook_handle, state._post_forward_hook_handle):
            hook_ids.update(member.id for member in getattr(handle, "handles", [handle]))

        for table in ("_forward_pre_hooks", "_forward_hooks"):
            kept = OrderedDict(item for item in getattr(unit, table).items() if item[0] not in hook_ids)
            set_temporarily(undo, unit, table, kept)


def fsdp_forward_methods(unit: nn.Module) -> dict[str, Callable[..., Any]]:
    """A unit's methods from ``register_fsdp_forward_method``, by name, each without FSDP2's wrapper."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    def is_wrapper(value: object) -> bool:
        namespace = getattr(value, "__globals__", None) if inspect.ismethod(value) else None
        return namespace is register_fsdp_forward_method.__globals__ and hasattr(value, "__wrapped__")

    return {
        name: inspect.unwrap(value, stop=lambda method: not is_wrapper(method))
        for name, value in vars(unit).items()
        if is_wrapper(value)
    }


def map_pytree_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply a function to each tensor in any container that is registered with torch, as FSDP2 does."""
    with _needed_for("FSDP2's mixed precision"):
        from torch.utils._pytree import tree_map_only

    return tree_map_only(Tensor, function, tree)


# accelerate


def accelerate_hooks(module: nn.Module) -> Sequence[Any]:
    """The hooks by which accelerate places or offloads a module. Most modules have none."""
    hook = vars(module).get("_hf_hook")
    if hook is None:
        return ()
    hooks: Sequence[Any] = getattr(hook, "hooks", [hook])  # a SequentialHook holds several
    return hooks


def inner_forward_name(module: object) -> str:
    """The attribute that holds a module's real forward function: accelerate's hook moves it aside."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


# transformers, and kernels from Hugging Face's Hub


def is_checkpointing_layer(module: nn.Module) -> bool:
    """Whether a module is a layer of transformers with the switch ``gradient_checkpointing``."""
    return _is_instance(module, "transformers.modeling_layers", "GradientCheckpointingLayer")


def is_key_value_cache(value: object) -> bool:
    """Whether a value is one of transformers' caches of attention keys and values."""
    return _is_instance(value, "transformers.cache_utils", "Cache")


def no_split_class_names(module: nn.Module) -> Sequence[str]:
    """The classes of the layers that a transformers model wants kept on one device each."""
    return tuple(getattr(module, "_no_split_modules", None) or ())


def disable_kernel_fetching(undo: ExitStack, module: nn.Module) -> None:
    """Until ``undo`` closes, keep a transformers model's ``train`` and ``eval`` from fetching Hub kernels."""
    if vars(module).get("_use_kernels"):
        set_temporarily(undo, module, "_use_kernels", False)


def kernel_function_layers(module: nn.Module) -> list[Any]:
    """The layers that wrap the functions, such as a rotary embedding, for which a module may use a kernel."""
    return list(vars(module).get("_kernel_funcs", {}).values())


def has_hub_kernel(layer: object) -> bool:
    """Whether the ``kernels`` package has replaced a layer's forward function."""
    return "_kernel_repo" in vars(layer)

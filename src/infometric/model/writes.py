"""Track and undo a model's in-place writes to its parameters and buffers.

Some models change their weights as they run, for example to clamp them. Copying every weight beforehand would
double the model's memory, so a tensor is copied only just before it is first written to (copy on write).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from infometric.core.compat import tensor_version

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")

# Functions that write without a trailing underscore in their name. NumPy arrays share the tensor's memory.
_OTHER_WRITERS = {"__setitem__", "numpy", "__array__", *(f"__i{name}__" for name in _OPERATORS)}


class _InitialState(NamedTuple):
    """A tracked tensor as it was when tracking began."""

    tensor: Tensor
    data: Tensor  # an alias that keeps its storage and shape, if ``.data`` is assigned or it is resized
    version: int


class WriteTracker(TorchFunctionMode):
    """While entered, copies each of the ``tensors`` just before the first write to its storage.

    Going by storage also catches writes through ``.data``, which autograd's version counters miss, and writes
    through views.

    Attributes:
        on_operation: Called before every torch operation. Other observers use it in place of a second mode,
            which would add its overhead to each operation.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.on_operation: Callable[[], None] | None = None

        # These three are keyed by a tensor's id.
        self._initial: dict[int, _InitialState] = {}
        self._copies: dict[int, Tensor] = {}
        self._expected_to_change: set[int] = set()
        for tensor in filter(_can_be_tracked, tensors):
            self._initial[id(tensor)] = _InitialState(tensor, tensor.data, tensor_version(tensor))

        self._uncopied_by_storage: dict[object, list[Tensor]] = defaultdict(list)
        for initial in self._initial.values():
            storage = _storage_of(initial.data)
            if storage is not None:
                self._uncopied_by_storage[storage].append(initial.tensor)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if self.on_operation is not None:
            self.on_operation()

        kwargs = kwargs or {}
        if _writes_in_place(getattr(func, "__name__", "")) or kwargs.get("inplace"):
            first_argument = args[0] if args else next(iter(kwargs.values()), None)
            self._before_write(first_argument)
        elif kwargs.get("out") is not None:
            self._before_write(kwargs["out"])
        elif kwargs.get("max_norm") is not None:  # an embedding renormalises the rows that it looks up
            self._expected_to_change.update(map(id, args))
            self._before_write(args)
        return func(*args, **kwargs)

    def save_copy(self, tensor: Tensor) -> None:
        """Copy a tracked tensor now, unless that is done. This also covers writes from inside a kernel."""
        initial = self._initial.get(id(tensor))
        if initial is None or id(tensor) in self._copies:
            return

        is_expanded = 0 in initial.data.stride()
        if _storage_of(initial.data) is not None and not is_expanded:
            self._copies[id(tensor)] = initial.data.clone()

    def has_changed(self, tensor: Tensor) -> bool:
        """Whether a tensor's values differ from its initial ones, other than by an embedding's max_norm."""
        initial = self._initial.get(id(tensor))
        if initial is None or id(tensor) in self._expected_to_change or _storage_of(initial.data) is None:
            return False
        if id(tensor) not in self._copies and _storage_of(tensor) is _storage_of(initial.data):
            return False

        original = self._copies.get(id(tensor), initial.data)
        return not torch.equal(tensor.detach().to(original).nan_to_num(), original.nan_to_num())

    def missed_write(self, tensor: Tensor) -> bool:
        """Whether a write that this mode did not see, as by TorchScript, has left a tensor unrestorable."""
        initial = self._initial.get(id(tensor))
        if initial is None or id(tensor) in self._copies:
            return False
        return tensor_version(tensor) != initial.version

    def restore(self) -> None:
        """Restore the tensors. This goes through ``.data``, so that a graph the caller holds stays valid."""
        for key, (tensor, data, _) in self._initial.items():
            if key in self._copies and _storage_of(data) is not None:
                data.copy_(self._copies[key])
            tensor.data = data

    def _before_write(self, targets: Any) -> None:
        """Copy the tracked tensors that share storage with ``targets``, one argument or a list of them."""
        if not isinstance(targets, list | tuple):
            targets = [targets]
        for target in targets:
            if isinstance(target, Tensor):
                for tensor in self._uncopied_by_storage.pop(_storage_of(target), ()):
                    self.save_copy(tensor)


@cache
def _writes_in_place(function_name: str) -> bool:
    """Whether a function writes to its first argument, by torch's convention: ``mul_``, ``mul_.Tensor``."""
    name = function_name.partition(".")[0]
    if name in _OTHER_WRITERS:
        return True
    if name in ("requires_grad_", "detach_"):  # these leave the values alone
        return False
    return name.endswith("_") and not name.endswith("__")


def _can_be_tracked(tensor: Tensor) -> bool:
    """Whether a tensor is an ordinary one. Sharded, quantised and offloaded ones are their libraries' job."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
        return False
    return type(tensor.data) is Tensor


def _storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """A tensor's storage; None if it has none, as a sparse tensor, or if its memory has been freed."""
    with suppress(RuntimeError):
        storage = tensor.untyped_storage()
        return storage if storage.nbytes() else None
    return None

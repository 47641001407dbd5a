"""Placeholders: one fixed tensor for each offloaded or sharded weight, with values only while it is in use.

Accelerate and FSDP put a new tensor in the model for every call, and the autograd graph then keeps all of
them alive. With placeholders the library sees an ordinary model, whose parameters never change identity. The
graph saves only a reference to each weight, and the backward pass fetches the values again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from infometric.core import compat
from infometric.core.errors import ModelError
from infometric.model.checkpointing import also_when_recomputing, in_checkpointed_block

_MAX_SAVED_WEIGHT = 2**16  # elements; the graph may keep a weight up to this size, rather than fetch it again

FetchWeights = Callable[[Sequence[int]], list[Tensor]]  # the values of some weights, by their indices


@dataclass(frozen=True)
class TensorSlot:
    """The attribute of a module that holds a parameter or a buffer."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        """The tensor that is in the slot now."""
        tensor: Tensor = self._table[self.name]
        return tensor

    def replace(self, undo: ExitStack, tensor: Tensor) -> None:
        """Put another tensor in the slot until ``undo`` closes, without calling any registration hooks."""
        undo.callback(self._table.__setitem__, self.name, self.tensor)
        self._table[self.name] = tensor

    @property
    def _table(self) -> dict[str, Any]:
        parameters = compat.parameter_table(self.module)
        return parameters if self.name in parameters else compat.buffer_table(self.module)


def slots_of(module: nn.Module, buffers: bool = False) -> list[TensorSlot]:
    """The slots of a module's direct parameters and, if asked, of its direct buffers."""
    tensors = dict(compat.parameter_table(module))
    if buffers:
        tensors.update(compat.buffer_table(module))
    return [TensorSlot(module, name) for name, tensor in tensors.items() if tensor is not None]


class _WeightView(NamedTuple):
    """What the graph saves in place of a view of a large weight."""

    weight_index: int
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _VersionedTensor(NamedTuple):
    """What the graph saves of any other tensor."""

    tensor: Tensor
    version: int


class Placeholders:
    """The placeholders of one model, which stay in it until ``undo`` closes.

    Weights are known by their index, which `add` returns and ``fetch`` takes.
    """

    def __init__(self, undo: ExitStack, fetch: FetchWeights) -> None:
        self._undo = undo
        self._fetch = fetch
        self._tensors: list[Tensor] = []
        self._loaded: set[int] = set()
        self._index_by_storage: dict[int, int] = {}  # of the large weights that are loaded temporarily

    def add(self, slots: Sequence[TensorSlot], device: torch.device, dtype: torch.dtype) -> int:
        """Put a new placeholder in all the ``slots`` that share one weight, and return its index."""
        original = slots[0].tensor
        placeholder = _unloaded(original.shape, device, dtype)
        if isinstance(original, nn.Parameter):
            placeholder = nn.Parameter(placeholder, original.requires_grad)

        for slot in slots:
            slot.replace(self._undo, placeholder)
        self._tensors.append(placeholder)
        return len(self._tensors) - 1

    def load(self, indices: Sequence[int]) -> None:
        """Load some weights, and leave them loaded."""
        if not indices:
            return
        for index, values in zip(indices, self._fetch(indices), strict=True):
            self._tensors[index].data = values
            self._loaded.add(index)

    def load_during_forward(self, module: nn.Module, indices: Sequence[int], name: str = "forward") -> None:
        """Have some weights loaded whenever the method ``name`` of ``module`` runs."""
        method = getattr(module, name)

        @wraps(method)
        def method_with_weights(*args: Any, **kwargs: Any) -> Any:
            with self.using(indices):
                return method(*args, **kwargs)

        replace_method(self._undo, module, name, method_with_weights)

    @contextmanager
    def using(self, indices: Sequence[int]) -> Iterator[None]:
        """Load some weights for a ``with`` block, and again whenever the graph built in it needs them."""
        # Only the innermost saved-tensor hooks apply, so these would displace those of an activation
        # checkpoint, which drop the weights anyway.
        hooks = nullcontext() if in_checkpointed_block() else saved_tensors_hooks(self._pack, self._unpack)
        load = partial(self._loaded_temporarily, indices)
        with load(), also_when_recomputing(load), hooks:
            yield

    @contextmanager
    def _loaded_temporarily(self, indices: Sequence[int]) -> Iterator[None]:
        """Load those of the weights that are not loaded yet, and unload them on exit."""
        missing = [index for index in indices if index not in self._loaded]
        self.load(missing)

        large = [index for index in missing if self._tensors[index].numel() > _MAX_SAVED_WEIGHT]
        index_by_storage = {self._tensors[index].untyped_storage().data_ptr(): index for index in large}
        self._index_by_storage |= index_by_storage
        try:
            yield
        finally:
            for storage in index_by_storage:
                del self._index_by_storage[storage]
            for index in missing:
                tensor = self._tensors[index]
                tensor.data = _unloaded(tensor.shape, tensor.device, tensor.dtype)
            self._loaded.difference_update(missing)

    def _pack(self, tensor: Tensor) -> _WeightView | _VersionedTensor:
        return self._as_weight_view(tensor) or _VersionedTensor(
            tensor.detach(), compat.tensor_version(tensor)
        )

    def _as_weight_view(self, tensor: Tensor) -> _WeightView | None:
        """Describe a tensor as a view of a large weight, if it is one."""
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return None
        index = self._index_by_storage.get(tensor.untyped_storage().data_ptr())
        if index is None:
            return None

        # The storage alone does not tell: several weights may be mapped from one file.
        weight = self._tensors[index]
        offset = int(tensor.storage_offset() - weight.storage_offset())
        if tensor.dtype != weight.dtype or not 0 <= offset < weight.numel():
            return None
        return _WeightView(index, tensor.shape, tensor.stride(), offset)

    def _unpack(self, packed: _WeightView | _VersionedTensor) -> Tensor:
        if isinstance(packed, _WeightView):
            (weight,) = self._fetch([packed.weight_index])
            return weight.as_strided(packed.size, packed.stride, weight.storage_offset() + packed.offset)

        if compat.tensor_version(packed.tensor) != packed.version:  # autograd skips this check under hooks
            raise ModelError(
                "The model changes a tensor in place that its backward pass needs.\n"
                "Make that operation return a new tensor."
            )
        return packed.tensor


def replace_method(undo: ExitStack, module: nn.Module, name: str, method: Callable[..., Any]) -> None:
    """Give a module another function under ``name`` until ``undo`` closes."""
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = method


def _unloaded(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The data of an unloaded placeholder: one expanded NaN, which takes no memory and shows if used."""
    fill = torch.nan if dtype.is_floating_point else 0
    return torch.full((), fill, device=device, dtype=dtype).expand(shape)

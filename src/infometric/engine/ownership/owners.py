"""The types that describe which example owns each element of a tensor.

An example *owns* an element if the element affects that example's output and no other's. Usually the owner
depends only on the index along one dimension, the tensor's *batch axis*. Each such index is a *row*. These
are the rows' owners for B = 2 examples of T = 3 tokens:

    0 1             RegularAxis(dim, run_length=1)    an ordinary batch dimension
    0 0 0 1 1 1     RegularAxis(dim, run_length=3)    (B, T) flattened
    0 1 0 1 0 1     RegularAxis(dim, run_length=1)    (T, B) flattened
    1 0 0 -1 1      IrregularAxis(dim, owners)        tokens that were routed, unpadded or packed

Each operation that reads a tensor says something about its owners: an `Ownership`. `common_axis` merges these
into one batch axis. The axis's ``split`` method then gives the examples a dimension of their own, which is
all that the per-example gradient formulas in `rules` need. Arrays of owners are NumPy arrays, so that working
with them never waits for an accelerator.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infometric.core.transfer import UploadCache

IndexArray = NDArray[np.int64]
OwnerMap = NDArray[np.int64]  # the owner of each element of a tensor, in a shape that broadcasts against it
NO_OWNER = -1  # the owner of an element that affects no example, such as padding that is cut out later


class NoAxis(Enum):
    """Why a tensor has no batch axis."""

    SHARED = auto()  # every example uses the whole tensor, as with a weight
    MIXED = auto()  # anything else: some elements affect several examples, or their owners cannot be found


@dataclass(frozen=True, slots=True)
class RegularAxis:
    """A batch axis on which index ``i`` of dimension ``dim`` belongs to example ``(i // run_length) % B``."""

    dim: int
    run_length: int

    def with_dim(self, dim: int) -> "RegularAxis":
        """The same pattern along another dimension."""
        return RegularAxis(dim, self.run_length)

    def owners_along(self, shape: Sequence[int], batch_size: int) -> IndexArray:
        """The owner of each index along ``dim``, in a tensor of this ``shape``."""
        return np.arange(shape[self.dim]) // self.run_length % batch_size

    def split(self, tensor: Tensor, batch_size: int, leading_dims: int = 0) -> Tensor:
        """Group a tensor's rows by example: ``(*before, N, *after)`` becomes ``(B, *before, N / B, *after)``.

        The first ``leading_dims`` dimensions stay in front, and ``dim`` does not count them.
        """
        dim = leading_dims + self.dim
        if self.dim == 0 and tensor.shape[dim] == batch_size * self.run_length:  # the usual case, in one step
            return torch.unflatten(tensor, dim, (batch_size, self.run_length))

        runs = torch.unflatten(tensor, dim, (-1, batch_size, self.run_length))
        return runs.movedim(dim + 1, leading_dims).flatten(dim + 1, dim + 2)

    def per_row(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """Give each row its owner's entry of ``values (..., B)``, to broadcast against ``(..., *shape)``."""
        owners = torch.arange(shape[self.dim], device=values.device) // self.run_length % values.shape[-1]
        return torch.unflatten(values[..., owners], -1, _shape_along(self.dim, len(shape)))


@dataclass(frozen=True, eq=False)
class IrregularAxis:
    """A batch axis on which index ``i`` of dimension ``dim`` belongs to example ``owners[i]``."""

    dim: int
    owners: IndexArray
    _uploads: UploadCache = field(default_factory=UploadCache)

    @property
    def only_owner(self) -> int | None:
        """The example that owns all the owned rows, or None if several examples own some."""
        last = int(self.owners.max())
        return last if _is_consistent(self.owners, np.array(last)) else None

    def with_dim(self, dim: int) -> "IrregularAxis":
        """The same owners along another dimension."""
        return self if dim == self.dim else IrregularAxis(dim, self.owners, self._uploads)

    def owners_along(self, shape: Sequence[int], batch_size: int) -> IndexArray:
        """See `RegularAxis.owners_along`."""
        return self.owners

    def split(self, tensor: Tensor, batch_size: int, leading_dims: int = 0) -> Tensor:
        """See `RegularAxis.split`. The result is a copy.

        An example with fewer rows than the longest is padded with arbitrary rows. `padding_mask` marks those.
        """
        order = np.argsort(self.owners, kind="stable")
        starts = np.searchsorted(self.owners[order], np.arange(batch_size + 1))
        longest = int(np.diff(starts).max())
        ranks = np.minimum(starts[:-1, None] + np.arange(longest), len(order) - 1)  # (B, longest)

        rows = self._uploads.upload(order[ranks].ravel(), tensor.device)
        padded = tensor.index_select(leading_dims + self.dim, rows)
        return RegularAxis(self.dim, longest).split(padded, batch_size, leading_dims)

    def padding_mask(self, batch_size: int, ndim: int, device: torch.device) -> Tensor:
        """True where `split` pads a tensor of ``ndim`` dimensions. It broadcasts against the split tensor."""
        counts = np.bincount(self.owners - NO_OWNER, minlength=batch_size + 1)[1:]  # bin 0 is NO_OWNER
        device_counts = self._uploads.upload(counts, device)
        is_padding = torch.arange(counts.max(), device=device) >= device_counts[:, None]
        return torch.unflatten(is_padding, 1, _shape_along(self.dim, ndim))

    def per_row(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """See `RegularAxis.per_row`. A row without an owner gets zero."""
        padded = torch.nn.functional.pad(values, (0, 1))  # as an index, NO_OWNER selects this last zero
        owners = self._uploads.upload(self.owners, values.device)
        return torch.unflatten(padded[..., owners], -1, _shape_along(self.dim, len(shape)))


BatchAxis = RegularAxis | IrregularAxis
Ownership = BatchAxis | OwnerMap | NoAxis  # what one operation that reads a tensor says about its owners


def to_owner_map(ownership: BatchAxis | OwnerMap, shape: Sequence[int], batch_size: int) -> OwnerMap:
    """The owner of each element of a tensor of this ``shape``."""
    if isinstance(ownership, np.ndarray):
        return ownership
    return ownership.owners_along(shape, batch_size).reshape(_shape_along(ownership.dim, len(shape)))


def scatter_owners(
    owners: OwnerMap, indices: tuple[IndexArray, ...], shape: Sequence[int]
) -> OwnerMap | None:
    """The owners of a tensor ``x`` of this ``shape``, given the ``owners`` of ``x[indices]``.

    Returns None if two examples take the same element.
    """
    owners, *broadcast_indices = np.broadcast_arrays(owners, *indices)
    is_owned = owners != NO_OWNER
    owners = owners[is_owned]
    targets = tuple(index[is_owned] for index in broadcast_indices)

    owner_map = np.full(shape, NO_OWNER)
    owner_map[targets] = owners
    nothing_overwritten = (owner_map[targets] == owners).all()
    return owner_map if nothing_overwritten else None


def common_axis(
    ownerships: Sequence[BatchAxis | OwnerMap], shape: Sequence[int], batch_size: int
) -> BatchAxis | None:
    """The one batch axis that agrees with all the ``ownerships`` of a tensor. A regular axis is preferred.

    Each expert of a mixture, for example, gives the owners of its tokens and `NO_OWNER` for the others.
    Together they give a regular axis again.

    Returns:
        None if two of them give an element different owners, or if the owners vary along several dimensions.
    """
    first = ownerships[0]
    all_equal = all(isinstance(other, BatchAxis) and other == first for other in ownerships)
    if all_equal and isinstance(first, BatchAxis):
        return first

    owner_maps = [to_owner_map(ownership, shape, batch_size) for ownership in ownerships]
    merged = reduce(np.maximum, owner_maps)  # any owner beats NO_OWNER
    if not shape or not all(_is_consistent(owner_map, merged) for owner_map in owner_maps):
        return None

    if merged.min() == merged.max():
        candidate_dims = [0]
    else:
        candidate_dims = [dim for dim, size in enumerate(merged.shape) if size > 1]

    axes = []
    for dim in candidate_dims:
        other_dims = tuple(other for other in range(len(shape)) if other != dim)
        owners = merged.max(other_dims, keepdims=True)
        if _is_consistent(merged, owners):
            axes.append(_axis_from_owners(dim, np.broadcast_to(owners.ravel(), shape[dim]), batch_size))
    return min(axes, key=lambda axis: isinstance(axis, IrregularAxis), default=None)


def _axis_from_owners(dim: int, owners: IndexArray, batch_size: int) -> BatchAxis:
    """A regular axis if the ``owners`` along ``dim`` follow its pattern, and otherwise an irregular one."""
    # An example in which no position counts owns nothing. The gap that it leaves here is harmless.
    if len(owners) == batch_size and _is_consistent(owners, np.arange(batch_size)):
        return RegularAxis(dim, 1)

    run_length = int((owners != 0).argmax())  # that of the first example
    if run_length and len(owners) % (run_length * batch_size) == 0:
        pattern = RegularAxis(0, run_length).owners_along(owners.shape, batch_size)
        if (owners == pattern).all():
            return RegularAxis(dim, run_length)
    return IrregularAxis(dim, owners)


def _is_consistent(partial: OwnerMap, full: OwnerMap) -> bool:
    """Whether ``partial`` equals ``full`` wherever it names an owner."""
    return bool(((partial == full) | (partial == NO_OWNER)).all())


def _shape_along(dim: int, ndim: int) -> list[int]:
    """The shape that lays a vector along ``dim``, such as ``[1, -1, 1]``."""
    return [-1 if other == dim else 1 for other in range(ndim)]

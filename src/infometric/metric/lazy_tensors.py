"""`LazyTensors`, a mapping from names to tensors that are too large to hold together."""

from collections.abc import Callable, Collection, Iterator, Mapping

from torch import Tensor


class LazyTensors(Mapping[str, Tensor]):
    """A mapping that computes a tensor at each look-up, and keeps none.

    Args:
        names: The keys.
        compute: Makes the tensor of a name. It must raise `KeyError` for one that is not among the keys.
    """

    def __init__(self, names: Collection[str], compute: Callable[[str], Tensor]) -> None:
        self._names = names
        self._compute = compute

    def __getitem__(self, name: str) -> Tensor:
        return self._compute(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names  # the default would compute the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self):,} tensors, each made when it is asked for>"

"""Several outputs of one model, each with its own family."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import DataError, ShapeError
from infometric.core.numerics import upcast
from infometric.geometry.factors import Factor
from infometric.geometry.families.base import Family, read_arranged
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.product import Part, Product


@dataclass(frozen=True, repr=False)
class Heads(Family):
    """Independent outcomes, by the key, attribute or index of their outputs in what the model returns.

    The positions are those that all heads share, and each has all the heads' outputs in one row.
    """

    families: Mapping[str | int, Family]
    _products: dict[int, Product[Family]] = field(default_factory=dict, init=False, compare=False)
    event_ndim = 1

    @property
    def reads_batch(self) -> bool:
        return any(family.reads_batch for family in self.families.values())

    def reads_pair(self, pair: Any) -> bool:
        return self.families.keys() == {0, 1} and not isinstance(pair[0], tuple | list | Mapping)

    def parts(self, result: Any) -> Iterator[tuple[Family, Any]]:
        for key, family in self.families.items():
            yield from family.parts(head := _pick(result, key))
            if isinstance(family, ExponentialFamily):
                yield family, head

    def read(self, result: Any, batch: Any) -> Tensor:
        families = self.families.values()
        outputs = [read_arranged(family, _pick(result, key), batch) for key, family in self.families.items()]
        places = [out.shape[: out.ndim - one.event_ndim] for out, one in zip(outputs, families, strict=True)]
        shared = len(list(takewhile(lambda sizes: len(set(sizes)) == 1, zip(*places, strict=False))))
        _check_places(dict(zip(self.families, places, strict=True)), shared, batch)
        rows = torch.cat([upcast(out)[..., None].flatten(shared) for out in outputs], -1)
        parts = zip(families, outputs, places, strict=True)
        self._products[rows.shape[-1]] = Product(
            [Part(family, out.shape[len(own) :], own[shared:].numel()) for family, out, own in parts]
        )
        return rows

    def product(self, event: torch.Size) -> Product[Family]:
        """The heads in a row of this shape, as they were last read."""
        return self._products[event[0]]

    def check(self, output: Tensor) -> None:
        for part, own in self._split(output):
            part.geometry.check(own)

    def rank(self, event: torch.Size) -> int:
        return self.product(event).rank(event)

    def sampled(self, event: torch.Size) -> bool:
        return self.product(event).sampled(event)

    def factor(self, output: Tensor) -> Factor:
        return self.product(output.shape[1:]).factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self.product(before.shape[1:]).divergence(before, after)

    def draw(self, output: Tensor) -> dict[str | int, Tensor]:
        heads = zip(self.families, self._split(output), strict=True)
        return {key: part.geometry.draw(own) for key, (part, own) in heads}

    def score(self, output: Tensor, outcome: Any) -> Tensor:
        if not isinstance(outcome, Mapping) or self.families.keys() - outcome.keys():
            raise DataError(
                f"Each of the heads {list(self.families)} needs its labels.\nGive a function from a batch to "
                "a mapping of them, as im.Empirical(labels=...)."
            )
        scores = []
        for key, (part, own) in zip(self.families, self._split(output), strict=True):
            if outcome[key].numel() % len(own):
                raise ShapeError(
                    f"The labels of {key!r} do not fit its output.\nGive one label per position."
                )
            labels = outcome[key].reshape(len(own), -1).squeeze(1)
            scores.append(part.geometry.score(own, labels).reshape(len(output), -1))
        return torch.cat(scores, 1)

    def __repr__(self) -> str:
        return repr(dict(self.families))

    def _split(self, output: Tensor) -> Iterator[tuple[Part[Family], Tensor]]:
        return self.product(output.shape[1:]).split(output)


def _pick(result: Any, key: str | int) -> Any:
    if isinstance(result, Mapping) and key in result:
        return result[key]
    if isinstance(key, int) and isinstance(result, tuple | list) and -len(result) <= key < len(result):
        return result[key]
    if isinstance(key, str) and not isinstance(result, Tensor | dict | list) and hasattr(result, key):
        return getattr(result, key)
    has = f" with {list(result)}" if isinstance(result, Mapping) else ""
    raise ShapeError(
        f"The model returned a {type(result).__name__}{has}, which has no head {key!r}.\nName the heads by "
        "the keys of a mapping, the attributes of an object or the indices of a tuple. A pair from forward= "
        "is (output, mask), unless the heads are 0 and 1."
    )


def _check_places(places: Mapping[str | int, torch.Size], shared: int, batch: Any) -> None:
    """Refuse heads with different examples, or with padding that only some of them have."""
    shapes = {key: tuple(shape) for key, shape in places.items()}
    if not shared:
        raise ShapeError(
            f"The heads' examples and positions are {shapes}.\nPut the examples on axis 0 of each."
        )
    for name, padding in (("attention_mask", 0), ("labels", -100)):
        marks = batch.get(name) if isinstance(batch, Mapping) and shared == 1 else None
        padded = isinstance(marks, Tensor) and marks.ndim == 2 and (marks == padding).any()
        if padded and any(shape[:2] == batch[name].shape for shape in places.values()):
            raise ShapeError(
                f"The batch is padded, but not all heads have its positions: theirs are {shapes}.\n"
                "Compute the heads over tokens and the others separately, and add the results."
            )

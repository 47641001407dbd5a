"""The output distribution of a model with several heads, given as a mapping from each head to its family.

A `Family` reads an output ``(examples, *positions, *event)`` as one distribution at each position, such as a
token. ``event`` is the shape of one distribution's parameters. The base class documents the methods.

The arithmetic is done by a `ProductGeometry`, which joins independent distributions. It has a `Marginal` for
each head, whose ``geometry`` is that head's family.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.errors import DataError, ShapeError
from infometric.core.numerics import upcast
from infometric.data.token_ids import IGNORE_INDEX
from infometric.geometry.factors import Factor
from infometric.geometry.families.base import Family, labels_by_position, read_arranged
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.families.product import Marginal, ProductGeometry

# The value that marks padding under each of these keys of a transformers batch.
_PADDING_MARKERS = {"attention_mask": 0, "completion_mask": 0, "assistant_masks": 0, "labels": IGNORE_INDEX}


@dataclass(frozen=True, repr=False)
class Heads(Family):
    """Several outputs of one model, each with its own family. Their outcomes are independent.

    `read` keeps the leading axes that all heads share, as the examples and positions. It flattens the other
    axes and concatenates the heads into one row for each position. For example, with B examples of T tokens
    over C classes, logits ``(B, T, C)`` and Gaussian means ``(B,)`` give ``(B, T * C + 1)``.

    Attributes:
        families: Each head's family, by its key, attribute or index in what the model returns.
    """

    families: Mapping[str | int, Family]
    # Where each head lies in a row, by the row's width. `read` records it for the other methods.
    _products: dict[int, ProductGeometry[Family]] = field(default_factory=dict, init=False, compare=False)
    event_ndim = 1

    @property
    def reads_batch(self) -> bool:
        return any(family.reads_batch for family in self.families.values())

    def reads_pair(self, pair: Any) -> bool:
        """Whether a pair that the user's ``forward`` returned is two heads, and not ``(heads, mask)``."""
        return self.families.keys() == {0, 1} and not isinstance(pair[0], tuple | list | Mapping)

    def subfamilies(self, result: Any) -> Iterator[tuple[Family, Any]]:
        """Yield the heads whose raw values the caller can validate, such as logits, each with its family."""
        for key, family in self.families.items():
            head = _select_head(result, key)
            yield from family.subfamilies(head)
            if isinstance(family, ExponentialFamily):
                yield family, head

    def read_each(self, result: Any, batch: Any) -> dict[str | int, Tensor]:
        """Each head's output, ``(examples, *positions, *event)``."""
        return {
            key: read_arranged(family, _select_head(result, key), batch)
            for key, family in self.families.items()
        }

    def read(self, result: Any, batch: Any) -> Tensor:
        outputs = self.read_each(result, batch)
        batch_shapes = {  # (examples, *positions)
            key: output.shape[: output.ndim - self.families[key].event_ndim]
            for key, output in outputs.items()
        }
        shared_ndim = _common_prefix_length(batch_shapes.values())
        _check_batch_shapes(batch_shapes, shared_ndim, batch)

        # The new axis gives flatten something to work on if a head has only the shared axes.
        flattened = [upcast(output)[..., None].flatten(shared_ndim) for output in outputs.values()]
        rows = torch.cat(flattened, -1)

        marginals = []
        for key, family in self.families.items():
            batch_shape = batch_shapes[key]
            event = outputs[key].shape[len(batch_shape) :]
            own_axes = batch_shape[shared_ndim:]
            marginals.append(Marginal(family, event, copies=own_axes.numel(), shape=own_axes))
        product = ProductGeometry(marginals)

        # Rows of earlier batches may still be in use, so another layout gets another width, by padding.
        width = rows.shape[-1]
        while self._products.setdefault(width, product) != product:
            width += 1
        return rows if width == rows.shape[-1] else pad(rows, (0, width - rows.shape[-1]))

    def product(self, event: torch.Size) -> ProductGeometry[Family]:
        """The layout of the heads in a row of the shape ``event``."""
        return self._products[event[0]]

    def check(self, output: Tensor) -> None:
        for _, family, head_output in self._split(output):
            family.check(head_output)

    def rank(self, event: torch.Size) -> int:
        return self.product(event).rank(event)

    def is_sampled(self, event: torch.Size) -> bool:
        """Whether some head's information may be a Monte Carlo estimate, for want of a closed form."""
        return self.product(event).is_sampled(event)

    def factor(self, output: Tensor) -> Factor:
        return self.product(output.shape[1:]).factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self.product(before.shape[1:]).divergence(before, after)

    def draw(self, output: Tensor) -> dict[str | int, Tensor]:
        return {key: family.draw(head_output) for key, family, head_output in self._split(output)}

    def score(self, output: Tensor, outcome: Any) -> Tensor:
        if not isinstance(outcome, Mapping) or self.families.keys() - outcome.keys():
            raise DataError(
                f"Each of the heads {list(self.families)} needs its labels.\nGive a function from a batch to "
                "a mapping of them, as im.Empirical(labels=...)."
            )

        scores = []
        for key, family, head_output in self._split(output):
            if outcome[key].numel() % len(head_output):
                raise ShapeError(
                    f"The labels of {key!r} do not fit its output.\nGive one label per position."
                )
            labels = labels_by_position(outcome[key], len(head_output), family)
            scores.append(family.score(head_output, labels).reshape(len(output), -1))
        joined = torch.cat(scores, 1)
        return pad(joined, (0, output.shape[1] - joined.shape[1]))

    def __repr__(self) -> str:
        return repr(dict(self.families))

    def _split(self, output: Tensor) -> Iterator[tuple[str | int, Family, Tensor]]:
        """Yield each head's key, its family, and its outputs ``(rows * distributions per row, *event)``."""
        marginals = self.product(output.shape[1:]).split(output)
        for key, (marginal, head_output) in zip(self.families, marginals, strict=True):
            yield key, marginal.geometry, head_output


def _select_head(result: Any, key: str | int) -> Any:
    """One head's output from what the model returned, by key, index or attribute."""
    if isinstance(result, Mapping) and key in result:
        return result[key]
    if isinstance(key, int) and isinstance(result, tuple | list) and -len(result) <= key < len(result):
        return result[key]
    # The attributes of a tensor, dict or list, such as `values`, are not heads.
    if isinstance(key, str) and not isinstance(result, Tensor | dict | list) and hasattr(result, key):
        return getattr(result, key)

    with_keys = f" with {list(result)}" if isinstance(result, Mapping) else ""
    raise ShapeError(
        f"The model returned a {type(result).__name__}{with_keys}, which has no head {key!r}.\nName the "
        "heads by the keys of a mapping, the attributes of an object or the indices of a tuple. A pair from "
        "forward= is (output, mask), unless the heads are 0 and 1."
    )


def _common_prefix_length(shapes: Iterable[torch.Size]) -> int:
    """The number of leading axes on which all the shapes agree."""
    length = 0
    for sizes in zip(*shapes, strict=False):
        if len(set(sizes)) > 1:
            break
        length += 1
    return length


def _check_batch_shapes(batch_shapes: Mapping[str | int, torch.Size], shared_ndim: int, batch: Any) -> None:
    """Raise if the heads have different examples, or if only some of them have the padded positions."""
    shapes = {key: tuple(shape) for key, shape in batch_shapes.items()}
    if shared_ndim == 0:
        raise ShapeError(
            f"The heads' examples and positions are {shapes}.\nPut the examples on axis 0 of each."
        )
    if isinstance(batch, tuple | list) and len(batch) > 1:
        batch = {"labels": batch[1]}
    if shared_ndim > 1 or not isinstance(batch, Mapping):
        return

    # The heads share only the examples, so a mask over the tokens could not be applied.
    for name, padding_value in _PADDING_MARKERS.items():
        values = batch.get(name)
        is_padded = isinstance(values, Tensor) and values.ndim == 2 and (values == padding_value).any()
        if is_padded and any(shape[:2] == batch[name].shape for shape in batch_shapes.values()):
            raise ShapeError(
                f"The batch is padded, but not all heads have its positions: theirs are {shapes}.\n"
                "Compute the heads over tokens and the others separately, and add the results."
            )

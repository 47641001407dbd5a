"""What the loop needs of an output distribution, whether or not it is an exponential family."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import NonFiniteError, ShapeError
from infometric.core.numerics import absmax
from infometric.core.wording import Phrase
from infometric.geometry.factors import Factor


class Family(ABC):
    """A way to read a model's output as one distribution at each position.

    All that describes a position goes into one tensor, constants from the batch included. So they stay
    with their example wherever a batch is split or joined.

    Attributes:
        event_ndim: How many trailing axes of that tensor describe one distribution.
    """

    event_ndim: int = 0

    def read(self, result: Any, batch: Any) -> Tensor:
        """That tensor, from what the model returned for a batch."""
        return tensor_of(result)

    @property
    def reads_batch(self) -> bool:
        """Whether it takes constants from the batch, which may then hold more than the model's arguments."""
        return False

    def reads_pair(self, pair: Any) -> bool:
        """Whether two things that ``forward`` has returned are both outputs, and not an output and a mask."""
        return False

    def parts(self, result: Any) -> Iterator[tuple["Family", Any]]:
        """The plain families within this one, each with its part of what the model returned."""
        return iter(())

    def arrange(self, output: Tensor) -> Tensor:
        """Check the shape of a batch's output, and return it as ``(examples, *positions, *event)``."""
        if output.ndim <= self.event_ndim:
            raise ShapeError(
                f"{self!r} needs an output with an axis of examples and {self.event_ndim} more, but its "
                f"shape is {tuple(output.shape)}.\nKeep the batch axis, or choose another family."
            )
        return output

    def check(self, output: Tensor) -> None:
        """Refuse outputs ``(N, *event)`` that describe no distribution."""
        if not absmax(output).isfinite():
            raise self._invalid("NaN or infinite values")

    def rank(self, event: torch.Size) -> int:
        """The number of columns in `factor`."""
        return event.numel()

    def sampled(self, event: torch.Size) -> bool:
        """Whether `factor` may draw outcomes, from torch's global random state."""
        return False

    @abstractmethod
    def factor(self, output: Tensor) -> Factor:
        """A factor of the Fisher information with respect to outputs ``(N, *event)``."""

    @abstractmethod
    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """``KL(before || after)`` in float64 for outputs ``(N, *event)``; not finite if one is invalid."""

    def trace(self, output: Tensor) -> Tensor:
        """The trace of the Fisher information at each of the outputs ``(N, *event)``."""
        columns = self.factor(output).columns(self.rank(output.shape[1:]))
        return sum((c.reshape(len(c), -1).square().sum(1) for c in columns), output.new_zeros(len(output)))

    def draw(self, output: Tensor) -> Any:
        """One outcome for each of the outputs ``(N, *event)``, from torch's global random state."""
        raise NotImplementedError

    def score(self, output: Tensor, outcome: Any) -> Tensor:
        """The gradient of ``log p(outcome)`` with respect to outputs ``(N, *event)``."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _invalid(self, what: str) -> NonFiniteError:
        return NonFiniteError(
            f"The model's output has {what}, which {self!r} cannot read.\n"
            "Check the inputs and the weights, and that the family matches the model's last layer."
        )


def tensor_of(result: Any) -> Tensor:
    """A model's output, or its logits."""
    values = (
        result.get("logits", result) if isinstance(result, Mapping) else getattr(result, "logits", result)
    )
    if not isinstance(values, Tensor) or not values.is_floating_point():
        found = f"a tensor of {values.dtype}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise ShapeError(
            f"The model returned {found}, not a floating-point tensor or an object with .logits.",
            remedy='Use the family "distribution".'
            if isinstance(result, torch.distributions.Distribution)
            else Phrase("Pick the output with {forward}"),
        )
    return values


def read_arranged(family: Family, result: Any, batch: Any) -> Tensor:
    """For a family within another: ``(examples, *positions, *event)``, even after a ``squeeze``."""
    output = family.read(result, batch)
    return family.arrange(output[None] if output.ndim == family.event_ndim else output)

"""The base class of all output distributions, whether or not they are exponential families."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import NonFiniteError, ShapeError
from infometric.core.numerics import absmax
from infometric.core.wording import Phrase
from infometric.geometry.factors import Factor


class Family(ABC):
    """A way to read a model's output as one distribution at each position.

    A *position* has one label: it is an example in classification, and a token in a language model.
    ``event`` is the shape of the output at one position, such as ``(classes,)`` for logits.

    Each batch goes through three steps. `read` turns whatever the model returned into one *output* tensor,
    `arrange` puts its axes in the order ``(examples, *positions, *event)``, and `check` validates it. The
    caller flattens the unmasked positions into ``N`` rows, so the other methods see ``(N, *event)``.

    The output tensor holds everything that describes a position, including constants from the batch such
    as a known standard deviation. These therefore stay with their example when batches are split or joined.

    Attributes:
        event_ndim: How many trailing axes of the output describe one distribution.
    """

    event_ndim: int = 0

    def read(self, result: Any, batch: Any) -> Tensor:
        """Build the output tensor from the ``result`` that the model returned for ``batch``."""
        return output_tensor(result)

    @property
    def reads_batch(self) -> bool:
        """Whether `read` uses the batch, which may then have keys that are not arguments of the model."""
        return False

    def reads_pair(self, pair: Any) -> bool:
        """Whether a pair that a user's ``forward`` returned is two outputs, and not ``(output, mask)``."""
        return False

    def subfamilies(self, result: Any) -> Iterator[tuple["Family", Any]]:
        """Yield the simple families inside a composite one, each with its share of the model's result.

        The caller validates each share, for example to refuse probabilities that were passed as logits.
        """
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
        """Raise `NonFiniteError` unless each of the outputs ``(N, *event)`` describes a distribution."""
        if not absmax(output).isfinite():
            raise self._invalid_output("NaN or infinite values")

    def rank(self, event: torch.Size) -> int:
        """The number of columns in `factor`, where one position's output has the shape ``event``."""
        return event.numel()

    def is_sampled(self, event: torch.Size) -> bool:
        """Whether `factor` may be a Monte Carlo estimate, which draws from torch's global random state."""
        return False

    @abstractmethod
    def factor(self, output: Tensor) -> Factor:
        """A factor of the Fisher information with respect to outputs ``(N, *event)``.

        That is a list of vectors, its *columns*, whose outer products sum to the matrix at each position.
        """

    @abstractmethod
    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """``KL(before || after)`` between outputs ``(N, *event)``, as float64 ``(N,)``.

        The result is NaN or infinite where an output describes no distribution.
        """

    def trace(self, output: Tensor) -> Tensor:
        """The trace of the Fisher information at each of the outputs ``(N, *event)``, ``(N,)``."""
        total = output.new_zeros(len(output))
        for column in self.factor(output).columns(self.rank(output.shape[1:])):
            total = total + column.reshape(len(column), -1).square().sum(1)
        return total

    def draw(self, output: Tensor) -> Any:
        """Sample an outcome for each of the outputs ``(N, *event)``, from torch's global random state."""
        raise NotImplementedError

    def score(self, output: Tensor, outcome: Any) -> Tensor:
        """The gradient of ``log p(outcome)`` with respect to outputs ``(N, *event)``."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _invalid_output(self, problem: str) -> NonFiniteError:
        return NonFiniteError(
            f"The model's output has {problem}, which {self!r} cannot read.\n"
            "Check the inputs and the weights, and that the family matches the model's last layer."
        )


@dataclass(frozen=True)
class ValidatedFamily:
    """A base of the families that refuse an output which seems to have been through its activation."""

    validate: bool = field(default=True, kw_only=True, repr=False, compare=False)


def output_tensor(result: Any) -> Tensor:
    """The tensor in a model's result: its ``logits`` key or attribute, or else the result itself."""
    if isinstance(result, Mapping):
        output = result.get("logits", result)
    else:
        output = getattr(result, "logits", result)
    if isinstance(output, Tensor) and output.is_floating_point():
        return output

    returned = f"a tensor of {output.dtype}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    problem = f"The model returned {returned}, not a floating-point tensor or an object with .logits."
    if isinstance(result, torch.distributions.Distribution):
        raise ShapeError(problem, remedy='Use the family "distribution".')
    raise ShapeError(problem, remedy=Phrase("Pick the output with {forward}"))


def labels_by_position(labels: Tensor, positions: int, family: Family) -> Tensor:
    """Labels with one row for each position. An outcome that is a matrix keeps its axes."""
    outcome_shape = labels.shape[labels.ndim - family.event_ndim :]
    if labels.ndim > family.event_ndim > 1 and positions * outcome_shape.numel() == labels.numel():
        return labels.reshape(positions, *outcome_shape)
    return labels.reshape(positions, -1).squeeze(1)


def read_arranged(family: Family, result: Any, batch: Any) -> Tensor:
    """Read and arrange the output of a family inside a composite one: ``(examples, *positions, *event)``."""
    output = family.read(result, batch)
    if output.ndim == family.event_ndim:  # the model squeezed away the batch axis of a single example
        output = output[None]
    return family.arrange(output)

"""The result of a run: a symmetric matrix over a model's parameters, in some structure."""

from abc import ABC, abstractmethod
from functools import cached_property

from torch import Tensor

from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.core.provenance import Provenance
from infometric.core.summary import Row, render, summarise, total


class Metric(ABC):
    """An information matrix: the mean over examples, with the positions of one example summed.

    Flat vectors follow the order of ``model.named_parameters()``, row-major. ``print`` shows a table
    with each parameter's trace, share and relative error.

    Attributes:
        structure: The name of its structure, such as ``"diagonal"``.
        layout: The names and shapes of its parameters.
        provenance: The settings and counts of the run that gave it.
    """

    structure: str

    def __init__(self, layout: Layout, provenance: Provenance, stderr: dict[str, Tensor] | None) -> None:
        self.layout, self.provenance, self._stderr = layout, provenance, stderr

    @abstractmethod
    def diagonal(self) -> dict[str, Tensor]:
        """The diagonal, as a tensor of each parameter's shape."""

    @abstractmethod
    def to_dense(self) -> Tensor:
        """The whole ``(P, P)`` matrix."""

    def stderr(self) -> dict[str, Tensor] | None:
        """The standard error of each entry of `diagonal`; None where there is no estimate of it."""
        return None if self._stderr is None else dict(self._stderr)

    @property
    def relative_error(self) -> float | None:
        """The root mean square of ``|estimate - truth| / |truth|`` over the diagonal, or None."""
        return None if self._stderr is None else total(self._rows).relative_error

    @property
    def examples(self) -> int:
        """How many examples the mean is over."""
        return self.provenance.examples

    @property
    def paths(self) -> dict[str, str]:
        """How each parameter's per-example gradients were found.

        The fast rules are ``linear``, ``convolution``, ``embedding``, ``normalisation`` and
        ``elementwise``. A ``derived`` parameter reaches one of them through other operations.
        ``general`` is one example at a time, and ``unused`` got zeros. Several are joined by ``+``.
        """
        return dict(self.provenance.paths)

    @property
    def notes(self) -> tuple[str, ...]:
        """What to know before relying on this result, such as that it is biased."""
        return self.provenance.notes

    def trace(self) -> float:
        """The sum of the diagonal."""
        return total(self._rows).trace

    def __str__(self) -> str:
        return render(self.structure, self.provenance, self._rows)

    def __repr__(self) -> str:
        return f"<Metric: {self.structure}, {self.layout.size:,} parameters, {self.examples:,} examples>"

    @cached_property
    def _rows(self) -> list[Row]:
        return summarise(self.diagonal(), self._stderr)


def require_dense(layout: Layout, copies: int = 1) -> None:
    """Refuse ``copies`` of a ``(P, P)`` matrix that would not fit."""
    smallest = min(layout.shapes, key=lambda name: layout.shapes[name].numel())
    require_memory(
        copies * layout.size**2 * layout.dtype.itemsize,
        layout.device,
        f"a dense matrix over {layout.size:,} parameters",
        f'Use structure="diagonal", or select fewer with params=["{smallest}"].',
    )

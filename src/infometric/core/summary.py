"""A result as a table: one row per parameter."""

import io
import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

from infometric.core.numerics import norm
from infometric.core.provenance import Provenance

_MEANING = {"dataset": "from the exact matrix of these inputs", "population": "from the population's matrix"}


@dataclass(frozen=True)
class Row:
    """One parameter's part of a result.

    Attributes:
        name: The parameter's name.
        shape: Its shape.
        trace: The sum of its diagonal.
        size: The Euclidean norm of its diagonal.
        noise: The Euclidean norm of its standard errors, if there are any.
    """

    name: str
    shape: tuple[int, ...]
    trace: float
    size: float
    noise: float | None

    @classmethod
    def of(cls, name: str, diagonal: Tensor, stderr: Tensor | None) -> Self:
        """Summarise one parameter's diagonal."""
        noise = None if stderr is None else norm(stderr)
        return cls(name, tuple(diagonal.shape), float(diagonal.sum()), norm(diagonal), noise)

    @property
    def relative_error(self) -> float | None:
        """The root-mean-square distance from the true diagonal, over the true diagonal's norm."""
        if not self.noise:
            return self.noise
        # Noise inflates the estimate's norm, so dividing by that would flatter the noisiest results.
        signal = (self.size / self.noise) ** 2 - 1
        return signal**-0.5 if signal > 0 else math.inf


def summarise(diagonal: Mapping[str, Tensor], stderr: Mapping[str, Tensor] | None) -> list[Row]:
    """A row for each parameter."""
    return [Row.of(name, part, None if stderr is None else stderr[name]) for name, part in diagonal.items()]


def total(rows: list[Row]) -> Row:
    """The row for all parameters together."""
    noises = [row.noise for row in rows if row.noise is not None]
    return Row(
        "total",
        (sum(math.prod(row.shape) for row in rows),),
        math.fsum(row.trace for row in rows),
        math.hypot(*(row.size for row in rows)),
        math.hypot(*noises) if noises else None,
    )


def format_percent(value: float | None) -> str:
    """Write a ratio for people.

    >>> [format_percent(value) for value in (None, 0, 2e-5, 0.0234, 2.25)]
    ['-', '0', '<0.1%', '2.3%', '225%']
    """
    if value is None:
        return "-"
    if value == 0:
        return "0"
    if value == math.inf:
        return "unbounded"
    return "<0.1%" if 0 < value < 1e-3 else f"{value:.1%}" if value < 0.9995 else f"{value:,.0%}"


def render(structure: str, provenance: Provenance, rows: list[Row]) -> str:
    """The text of ``print(info)``."""
    whole = total(rows)
    numbers = (Column(title, justify="right") for title in ("shape", "trace", "share", "rel. error"))
    table = Table("parameter", *numbers, "path", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in [*rows, whole]:
        table.add_row(
            Text(row.name),
            " x ".join(f"{size:,}" for size in row.shape) or "1",
            f"{row.trace:.4g}",
            format_percent(row.trace / whole.trace if whole.trace else None),
            format_percent(row.relative_error),
            "" if row is whole else provenance.paths.get(row.name, ""),
        )
    text = io.StringIO()
    Console(file=text, width=400, color_system=None, force_jupyter=False).print(table)
    lines = [
        f"{provenance.kind[0].upper()}{provenance.kind[1:]} information ({structure}) of "
        f"{provenance.family} over {provenance.examples:,} examples, by {provenance.estimator}",
        *(line.rstrip().replace("─", "-") for line in text.getvalue().splitlines()),
    ]
    if provenance.error and whole.noise is not None:
        lines.append(f"Errors are root-mean-square distances of the diagonal {_MEANING[provenance.error]}.")
    return "\n".join(lines + [textwrap.fill(f"Note: {note}", 100) for note in provenance.notes])

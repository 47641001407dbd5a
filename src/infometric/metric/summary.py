"""Summary statistics of each parameter's diagonal, and the table of them that ``print(info)`` shows.

The HTML report, the plots and the command's JSON are made from the same rows.
"""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from jinja2 import Template
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

from infometric.core.depth import locate_parameters
from infometric.core.numerics import norm
from infometric.core.provenance import Provenance
from infometric.core.wording import paragraph, printable

_COLUMNS = ("parameter", "shape", "trace", "+/-", "share", "rel. error", "path")
_LEFT_ALIGNED = ("parameter", "path")
_MAX_UNGROUPED_ROWS = 16  # a longer table is shortened by `by_role`
_ASCII_HEADER_RULE = box.Box(str(box.SIMPLE_HEAD).replace("─", "-"), ascii=True)
# What the errors are distances from, for each value of `Provenance.error`.
_ERROR_REFERENCE = {
    "dataset": "from the exact matrix of these inputs",
    "population": "from the population's matrix",
}
_HTML_TEMPLATE = """<div><p><b>{{ head }}</b></p><table>
<thead><tr>{% for title in columns %}<th>{{ title }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in cells %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}</tbody>
</table>{% for note in notes %}<p>{{ note }}</p>{% endfor %}</div>"""


@dataclass(frozen=True)
class Row:
    """The summary statistics of one parameter's diagonal, or of several parameters' together.

    Attributes:
        name: The name of the parameter, or of the group.
        shape: The parameter's shape; for a group, its number of elements.
        trace: The sum of the diagonal.
        diagonal_norm: The Euclidean norm of the diagonal.
        stderr_norm: The Euclidean norm of its standard errors, if there are any.
        trace_stderr: The standard error of the trace, where that is known. It does not follow from the
            elements' errors, which are correlated.
    """

    name: str
    shape: tuple[int, ...]
    trace: float
    diagonal_norm: float
    stderr_norm: float | None
    trace_stderr: float | None

    @classmethod
    def of(cls, name: str, diagonal: Tensor, stderr: Tensor | None) -> Self:
        """Summarise one parameter's diagonal. The trace's error is known only if every element is exact."""
        stderr_norm = None if stderr is None else norm(stderr)
        trace_stderr = 0.0 if stderr_norm == 0 else None
        trace = float(diagonal.sum())
        return cls(name, tuple(diagonal.shape), trace, norm(diagonal), stderr_norm, trace_stderr)

    @property
    def trace_rel_error(self) -> float | None:
        """The standard error of the trace, relative to the trace; None if it is unknown."""
        if not self.trace_stderr:
            return self.trace_stderr  # unknown or zero
        return self.trace_stderr / abs(self.trace) if self.trace else math.inf

    @property
    def relative_error(self) -> float | None:
        """The root-mean-square distance from the true diagonal, relative to the true diagonal's norm."""
        if not self.stderr_norm:
            return self.stderr_norm  # unknown or zero

        # Noise inflates the estimate's norm, so dividing by that would understate the error of the noisiest
        # results. The true squared norm is about the estimate's, less that of the standard errors.
        ratio = self.diagonal_norm / self.stderr_norm
        squared_signal_to_noise = ratio * ratio - 1  # ** would raise an error where this overflows
        return squared_signal_to_noise**-0.5 if squared_signal_to_noise > 0 else math.inf


#: The lines of a table, each with its label and the rows that it sums.
RowGroups = Mapping[str, list[Row]]


def summarise(
    diagonal: Mapping[str, Tensor],
    stderr: Mapping[str, Tensor] | None,
    trace_stderr: Mapping[str, float] | None = None,
) -> list[Row]:
    """A row for each parameter. ``trace_stderr`` has the standard errors of the traces that have one."""
    rows = []
    for name, values in diagonal.items():
        row = Row.of(name, values, None if stderr is None else stderr[name])
        if trace_stderr and name in trace_stderr:
            row = replace(row, trace_stderr=trace_stderr[name])
        rows.append(row)
    return rows


def sum_rows(rows: list[Row], name: str = "total") -> Row:
    """One row for several parameters. Their traces' errors are correlated, so those are added linearly."""
    stderr_norms = [row.stderr_norm for row in rows if row.stderr_norm is not None]
    trace_errors = [row.trace_stderr for row in rows if row.trace_stderr is not None]
    elements = sum(math.prod(row.shape) for row in rows)
    return Row(
        name=name,
        shape=(elements,),
        trace=math.fsum(row.trace for row in rows),
        diagonal_norm=math.hypot(*(row.diagonal_norm for row in rows)),
        stderr_norm=math.hypot(*stderr_norms) if stderr_norms else None,
        trace_stderr=math.fsum(trace_errors) if len(trace_errors) == len(rows) else None,
    )


def by_layer(rows: list[Row]) -> list[Row]:
    """One row for each module that holds parameters."""
    layers = defaultdict(list)
    for row in rows:
        layers[layer_of(row.name)].append(row)
    return [sum_rows(members, name) for name, members in layers.items()]


def layer_of(name: str) -> str:
    """The name of the module that holds a parameter; the parameter's own if the root module holds it."""
    return name.rpartition(".")[0] or name


def by_role(rows: list[Row]) -> dict[str, list[Row]]:
    """Group the parameters that play one role in repeated blocks, under a pattern such as ``h.*.fc.weight``.

    Any other parameter is a group by itself, under its name. So is every parameter of a short list.
    """
    if len(rows) <= _MAX_UNGROUPED_ROWS:
        return {row.name: [row] for row in rows}

    locations = locate_parameters([row.name for row in rows])
    rows_by_pattern = defaultdict(list)
    for row in rows:
        rows_by_pattern[locations[row.name].pattern].append(row)

    groups = {}
    for pattern, members in rows_by_pattern.items():
        label = pattern if len(members) > 1 else members[0].name
        groups[label] = members
    return groups


def format_percent(value: float | None) -> str:
    """Format a ratio as a percentage.

    >>> [format_percent(value) for value in (None, 0, 2e-5, 0.0234, 2.25)]
    ['-', '0', '<0.1%', '2.3%', '225%']
    """
    if value is None:
        return "-"
    if value == 0:
        return "0"
    if value == math.inf:
        return "unbounded"
    if 0 < value < 1e-3:
        return "<0.1%"
    if value < 0.9995:  # anything larger would round to 100.0% or more
        return f"{value:.1%}"
    return f"{value:,.0%}"


def headline(structure: str, provenance: Provenance) -> str:
    """One line that says what a result is, and how it was computed."""
    kind = provenance.kind[0].upper() + provenance.kind[1:]
    return (
        f"{kind} information ({structure}) of {provenance.family} over {provenance.examples:,} examples, "
        f"by {provenance.estimator}"
    )


def plain_table(columns: Sequence[Column], cells: Iterable[Sequence[str]]) -> str:
    """Format a table as plain text, without colours and without wrapping."""
    table = Table(*columns, box=_ASCII_HEADER_RULE, show_edge=False, pad_edge=False)
    for line in cells:
        table.add_row(*(Text(printable(cell)) for cell in line))

    text = io.StringIO()
    Console(file=text, width=10**6, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def render_text(structure: str, provenance: Provenance, rows: list[Row], all_rows: bool = False) -> str:
    """The text of ``print(info)``: a headline, the table and its footnotes."""
    groups = {row.name: [row] for row in rows} if all_rows else by_role(rows)
    columns = [Column(title, justify="left" if title in _LEFT_ALIGNED else "right") for title in _COLUMNS]
    table = plain_table(columns, _table_cells(provenance, groups))
    footnotes = [paragraph(note) for note in _footnotes(structure, provenance, groups)]
    return "\n".join([printable(headline(structure, provenance)), table, *footnotes])


def render_html(structure: str, provenance: Provenance, rows: list[Row]) -> str:
    """The summary of `render_text` as HTML, for a notebook."""
    groups = by_role(rows)
    template: Template = Template(_HTML_TEMPLATE, autoescape=True)
    return template.render(
        head=headline(structure, provenance),
        columns=_COLUMNS,
        cells=_table_cells(provenance, groups),
        notes=_footnotes(structure, provenance, groups),
    )


def _table_cells(provenance: Provenance, groups: RowGroups) -> Iterator[tuple[str, ...]]:
    """The cells of each line, in the order of `_COLUMNS`: a line for each group, and one for all."""
    overall = sum_rows(_all_rows(groups))

    def statistics(row: Row) -> tuple[str, ...]:
        share = row.trace / overall.trace if overall.trace else None
        percentages = [format_percent(ratio) for ratio in (row.trace_rel_error, share, row.relative_error)]
        return f"{row.trace:.4g}", *percentages

    for label, members in groups.items():
        paths: set[str] = set()
        for row in members:
            paths.update(provenance.paths.get(row.name, "").split("+"))
        yield label, _format_shapes(members), *statistics(sum_rows(members)), "+".join(sorted(paths))
    yield overall.name, _format_shapes([overall]), *statistics(overall), ""


def _format_shapes(members: list[Row]) -> str:
    """The shapes of a group, such as ``8 x 3``, ``12 of 8 x 3`` or, if they differ, ``12 tensors``."""
    shapes = {_format_shape(row.shape) for row in members}
    if len(shapes) > 1:
        return f"{len(members):,} tensors"
    (shape,) = shapes
    return f"{len(members):,} of {shape}" if len(members) > 1 else shape


def _format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(f"{length:,}" for length in shape) or "1"


def _footnotes(structure: str, provenance: Provenance, groups: RowGroups) -> Iterator[str]:
    rows = _all_rows(groups)
    if len(groups) < len(rows):
        yield f"A * sums repeated blocks. For all {len(rows):,} rows: table(all_rows=True), or --all-rows."

    if provenance.error and sum_rows(rows).stderr_norm is not None:
        measured = "margins" if structure == "margins" else "diagonal"
        yield (
            f"Errors are root-mean-square distances {_ERROR_REFERENCE[provenance.error]}: +/- of the trace, "
            f"and rel. error of the {measured}."
        )

    for note in provenance.notes:
        yield f"Note: {note}"


def _all_rows(groups: RowGroups) -> list[Row]:
    return [row for members in groups.values() for row in members]

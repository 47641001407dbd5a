"""Write the HTML report of a result: one file, with no script and no link to anything outside it.

This module gathers the figures, and the Jinja templates in ``templates/`` draw them as tables and inline SVG.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from jinja2 import Environment, PackageLoader, StrictUndefined

from infometric import __version__
from infometric.core.file_kinds import REPORT
from infometric.core.files import PathLike
from infometric.core.outputs import write_output
from infometric.core.short_names import short_name
from infometric.metric.base import Metric
from infometric.metric.summary import Row, format_percent, headline, sum_rows
from infometric.report.heatmap import Heatmap
from infometric.report.histogram import Histogram
from infometric.report.layers import error_bar_half_width, layer_rows, role_rows
from infometric.report.verdict import judge

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters.update(spec=format, percent=format_percent, error_bar_half_width=error_bar_half_width)

_FILE_SETTINGS = {"model", "base model", "data", "weights", "Fisher"}

_MAX_DECADES = 12  # on the axis of the traces
_MAX_TICK_INTERVALS = 8
_MAX_ERROR_BAR = 10  # times the trace; a longer bar does not stretch the axis
_MARGIN = 4  # percent of a chart's width, on each side of its axis


@dataclass(frozen=True)
class LogAxis:
    """A chart's horizontal axis from ``10**low`` to ``10**high``. Positions are SVG percentages."""

    low: int
    high: int

    @classmethod
    def for_traces(cls, layers: list[Row]) -> Self:
        """An axis that covers the positive traces and the upper ends of their error bars."""
        drawn = [layer for layer in layers if layer.trace > 0]
        if not drawn:
            return cls(low=0, high=1)

        smallest = min(layer.trace for layer in drawn)
        largest = max(
            layer.trace + min(error_bar_half_width(layer), _MAX_ERROR_BAR * layer.trace) for layer in drawn
        )
        high = math.floor(math.log10(largest)) + 1
        low = max(math.floor(math.log10(smallest)), high - _MAX_DECADES)
        return cls(low, high)

    @property
    def ticks(self) -> dict[int, str]:
        """The position of each labelled power of ten, by its exponent."""
        step = math.ceil((self.high - self.low) / _MAX_TICK_INTERVALS)
        exponents = range(self.high, self.low - 1, -step)
        return {exponent: self.exponent_position(exponent) for exponent in exponents}

    def exponent_position(self, exponent: float) -> str:
        """The position of ``10**exponent``, clamped to the axis."""
        fraction = (exponent - self.low) / (self.high - self.low)
        fraction = min(max(fraction, 0), 1)
        return f"{_MARGIN + (100 - 2 * _MARGIN) * fraction:.2f}%"

    def position(self, value: float) -> str:
        """The position of a value. One that is not positive is at the left end."""
        return self.exponent_position(math.log10(value) if value > 0 else self.low)


def report(info: Metric, path: PathLike, *, title: str | None = None, overwrite: bool = False) -> None:
    """Write a result as one HTML file that works offline.

    The page says in plain words how accurate the result is. It shows each layer's trace (the sum of its
    diagonal) with its error, the distribution of the diagonal's entries, and the settings. If the model has
    repeated blocks, it also has a heat map of the traces, by block and by layer within the block. ``title``
    is its heading.

    An earlier report at ``path`` is replaced. Any other file is refused, unless ``overwrite`` is set.
    """
    page = render_report(info, title)
    with write_output(path, REPORT, overwrite=overwrite) as temporary:
        temporary.write_bytes(page)


def render_report(info: Metric, title: str | None) -> bytes:
    """The page that `report` writes."""
    layers = layer_rows(info)
    return render_page(
        "page.html",
        title=title or "infometric report",
        headline=headline(info.structure, info.provenance),
        settings=_settings_table(info),
        info=info,
        verdict=judge(info, layers),
        heatmap=Heatmap.from_metric(info),
        layers=layers,
        roles=role_rows(info),
        total=sum_rows(layers),
        histogram=Histogram.from_metric(info),
    )


def render_page(
    template: str,
    *,
    title: str,
    headline: str,
    settings: Mapping[str, object],
    **variables: object,
) -> bytes:
    """Render a template as UTF-8, with all text escaped.

    Args:
        template: The name of a file in ``templates/`` that extends ``base.html``.
        title: The page's heading.
        headline: A line below the heading.
        settings: The table at the end of the page.
        **variables: Whatever else the template uses.
    """
    settings = {**settings, "report by": f"infometric {__version__}"}
    for key in settings.keys() & _FILE_SETTINGS:  # in which older results have absolute paths
        settings[key] = short_name(str(settings[key]))
    page = _TEMPLATES.get_template(template).render(
        variables, title=title, headline=headline, settings=settings, LogAxis=LogAxis
    )
    return page.encode(errors="replace")


def _settings_table(info: Metric) -> dict[str, object]:
    """How the result was computed, as labelled values."""
    provenance = info.provenance
    # A parameter's "path" names the way that its per-example gradients were computed; see `Metric.paths`.
    path_counts = Counter(provenance.paths.values()).most_common()
    gradient_paths = ", ".join(f"{path} ({count})" for path, count in path_counts)

    table: dict[str, object] = dict(provenance.settings)
    if provenance.scale != 1:
        table["multiplied by"] = f"{provenance.scale:.6g}"
    return table | {
        "structure": info.structure,
        "family": provenance.family,
        "estimator": provenance.estimator,
        "examples": f"{provenance.examples:,}",
        "backward passes per example": f"{provenance.passes:,.4g}",
        "error bars": provenance.error or "none",
        "seed": provenance.seed,
        "gradient paths": gradient_paths or "not recorded",
    }

"""The report's charts, as inline SVG that needs no script and no plotting library."""

import math
from dataclasses import dataclass
from html import escape

from infometric.metric.summary import Row, format_percent, total
from infometric.report.series import Histogram, whisker

_MOST_TICKS = 8
_HEIGHT = 170  # pixels, of the histogram's tallest bar


@dataclass(frozen=True)
class _LogAxis:
    """A horizontal axis from ``10**low`` to ``10**high``, in percent of the chart's width."""

    low: int
    high: int

    def at(self, exponent: float) -> str:
        return f"{4 + 92 * min(max((exponent - self.low) / (self.high - self.low), 0), 1):.2f}%"

    def of(self, value: float) -> str:
        return self.at(math.log10(value) if value > 0 else self.low)

    def grid(self, bottom: str) -> str:
        places = map(self.at, self._ticks())
        return "".join(f'<line class="grid" x1="{x}" x2="{x}" y1="0" y2="{bottom}"/>' for x in places)

    def labels(self, y: int) -> str:
        return "".join(
            f'<text x="{self.at(tick)}" y="{y}">10<tspan dy="-5" font-size="9">{tick}</tspan></text>'
            for tick in self._ticks()
        )

    def _ticks(self) -> range:
        return range(self.high, self.low - 1, -math.ceil((self.high - self.low) / _MOST_TICKS))


def layer_table(layers: list[Row]) -> str:
    """A table with each layer's trace as a dot with an error bar, and its relative error as a bar."""
    reach = [(row.trace, row.trace + whisker(row)) for row in layers if row.trace > 0] or [(1.0, 1.0)]
    high = math.floor(math.log10(max(top for _, top in reach))) + 1
    axis = _LogAxis(max(math.floor(math.log10(min(reach)[0])), high - 12), high)
    errors = [row.relative_error or 0 for row in layers]
    full = min(max(0.05, *errors), 1.0)
    whole = total(layers).trace
    body = "".join(
        f'<tr><th scope="row">{escape(row.name)}</th><td>{row.shape[0]:,}</td>'
        f'<td class="chart">{_dot(row, axis)}</td><td>{row.trace:.3g}</td>'
        f"<td>{escape(format_percent(row.trace / whole if whole else None))}</td>"
        f"<td>{escape(format_percent(row.relative_error))}</td>"
        f'<td class="chart short"><svg aria-hidden="true"><rect class="second" y="7" height="10" '
        f'width="{100 * min(error / full, 1):.1f}%"/></svg></td></tr>'
        for row, error in zip(layers, errors, strict=True)
    )
    return (
        '<table class="layers"><thead><tr><th>layer</th><th>entries</th>'
        f'<th class="chart"><svg role="img" aria-label="trace, log scale">{axis.labels(17)}</svg></th>'
        f"<th>trace</th><th>share</th><th>error</th><th></th></tr></thead><tbody>{body}</tbody></table>"
    )


def _dot(row: Row, axis: _LogAxis) -> str:
    marks = axis.grid("100%")
    if row.trace > 0:
        if half := whisker(row):
            ends = axis.of(row.trace - half), axis.of(row.trace + half)
            marks += f'<line class="bar" x1="{ends[0]}" x2="{ends[1]}" y1="12" y2="12"/>'
            caps = ends if row.trace - half > 10.0**axis.low else ends[1:]  # open where it leaves the axis
            marks += "".join(f'<line class="bar" x1="{x}" x2="{x}" y1="7" y2="17"/>' for x in caps)
        marks += f'<circle class="first" cx="{axis.of(row.trace)}" cy="12" r="3"/>'
    label = f"{row.trace:.4g}" + ("" if row.trace_noise is None else f" ± {whisker(row):.2g}")
    return f'<svg role="img"><title>{label}</title>{marks}</svg>'


def histogram_chart(histogram: Histogram) -> str:
    """Two bars a bin: its share of the entries, and its share of the information."""
    if not histogram.edges:
        return ""
    axis = _LogAxis(round(histogram.edges[0]), round(histogram.edges[-1]))
    tallest, step = max(*histogram.entries, *histogram.information), histogram.edges[1] - histogram.edges[0]
    series = [("first", "entries", histogram.entries), ("second", "information", histogram.information)]
    base, marks = _HEIGHT + 8, [axis.grid(str(_HEIGHT + 8))]
    for place, (style, name, shares) in enumerate(series):
        for edge, share in zip(histogram.edges, shares, strict=False):
            height = _HEIGHT * share / tallest
            marks.append(
                f'<rect class="{style}" x="{axis.at(edge + (0.08 + 0.42 * place) * step)}" '
                f'width="{0.42 * 92 / len(shares):.2f}%" y="{base - height:.1f}" height="{height:.1f}">'
                f"<title>{escape(format_percent(share))} of the {name}</title></rect>"
            )
    for share, y in [(tallest, 8), (tallest / 2, 8 + _HEIGHT // 2), (0, base)]:
        marks.insert(0, f'<line class="grid" x1="4%" x2="96%" y1="{y}" y2="{y}"/>')
        marks.append(f'<text x="1.8%" y="{y + 4}">{share:.0%}</text>')
    legend = "".join(f'<span class="key {style}"></span>share of the {name}' for style, name, _ in series)
    return (
        f'<p class="legend">{legend}</p><svg role="img" aria-label="Histogram of the diagonal" '
        f'height="{base + 26}">{"".join(marks)}{axis.labels(base + 20)}</svg>'
    )

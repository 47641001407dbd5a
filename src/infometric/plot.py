"""Charts of a result. `report` writes an HTML page. The other functions need matplotlib."""

import math
from typing import TYPE_CHECKING

from infometric.core.errors import ArgumentError
from infometric.core.extras import require
from infometric.metric.base import Metric
from infometric.metric.summary import Row, format_percent
from infometric.report.histogram import Histogram
from infometric.report.layers import error_bar_half_width, layer_rows
from infometric.report.page import report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["entries", "errors", "layers", "report"]


def layers(info: Metric, ax: "Axes | None" = None) -> "Axes":
    """Plot each layer's trace (the sum of its diagonal) on a log scale, on ``ax`` or a new figure.

    An error bar spans two of the trace's standard errors each way, where `Metric.traces` knows those.
    A layer whose trace is not positive has no dot.
    """
    rows = layer_rows(info)
    ax = _axes_with_layer_labels(ax, rows, "trace")

    traces = [row.trace if row.trace > 0 else math.nan for row in rows]
    half_widths = [error_bar_half_width(row) for row in rows]
    error_bars = half_widths if any(half_widths) else None
    ax.errorbar(traces, range(len(rows)), xerr=error_bars, fmt="o", markersize=4, capsize=3)
    if any(row.trace > 0 for row in rows):
        ax.set_xscale("log")
    return ax


def errors(info: Metric, ax: "Axes | None" = None) -> "Axes":
    """Plot the relative error of each layer's diagonal, on ``ax`` or a new figure. Bars end at 100%."""
    if info.stderr() is None:
        raise ArgumentError(
            "This result has no error bars to plot.\nCompute it with im.Probe() and the default error."
        )
    rows = layer_rows(info)
    ax = _axes_with_layer_labels(ax, rows, "relative error (%)")

    percentages = [100 * min(row.relative_error or 0, 1) for row in rows]
    bars = ax.barh(range(len(rows)), percentages, color="C1")
    ax.bar_label(bars, [format_percent(row.relative_error) for row in rows], padding=3)
    ax.margins(x=0.15)
    return ax


def entries(info: Metric, ax: "Axes | None" = None) -> "Axes":
    """Plot a histogram of the diagonal's positive entries, on ``ax`` or a new figure.

    One series is each bin's share of the entries, and the other its share of their sum, the information.
    """
    histogram = Histogram.from_metric(info)
    ax = ax or _new_axes(height=3.5)
    ax.set(xscale="log", xlabel="entry of the diagonal", ylabel="share (%)")
    if histogram.edges:
        edges = [10**edge for edge in histogram.edges]
        for label, shares in (("entries", histogram.entries), ("information", histogram.information)):
            ax.stairs([100 * share for share in shares], edges, fill=True, alpha=0.6, label=label)
        ax.legend()
    return ax


def _axes_with_layer_labels(ax: "Axes | None", rows: list[Row], xlabel: str) -> "Axes":
    """Label the vertical axis with the layers' names, the first at the top."""
    ax = ax or _new_axes(height=1.2 + 0.25 * len(rows))
    ax.set_yticks(range(len(rows)), [row.name for row in rows], parse_math=False)
    ax.set(xlabel=xlabel, ylim=(len(rows) - 0.5, -0.5))
    return ax


def _new_axes(height: float) -> "Axes":
    pyplot = require("matplotlib.pyplot", "plot", "Plotting")
    ax: Axes = pyplot.figure(figsize=(7, height), layout="constrained").add_subplot()
    return ax

"""The per-layer figures that the HTML report and the matplotlib charts both show.

A `Row` summarises part of a result's diagonal: its sum (the *trace*), its norm, and their errors.
"""

from infometric.metric.base import Metric, summary_rows
from infometric.metric.summary import Row, by_layer, by_role, sum_rows


def layer_rows(info: Metric) -> list[Row]:
    """One summary row for each module that holds parameters."""
    return by_layer(summary_rows(info))


def role_rows(info: Metric) -> list[Row]:
    """Like `layer_rows`, but layers with the same role in repeated blocks (``h.*.mlp.fc``) share one row."""
    roles = by_role(summary_rows(info))
    return by_layer([sum_rows(members, pattern) for pattern, members in roles.items()])


def error_bar_half_width(row: Row) -> float:
    """Two standard errors of the row's trace, or zero if its standard error is unknown."""
    return 2 * (row.trace_stderr or 0)

"""What the commands print on standard output.

The *verdict* is a few sentences on how accurate a result is, and on what would improve it. The library words
such text for Python, and ``COMMAND_LINE.spell`` rewrites it to name flags: ``--max-length`` for
``max_length``.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import click

from infometric.cli.vocabulary import COMMAND_LINE, flags_for
from infometric.core.wording import paragraph
from infometric.estimators.probe import Exact
from infometric.metric.base import Metric, summary_rows
from infometric.metric.summary import by_layer
from infometric.report.verdict import judge, layer_error
from infometric.theory.advice import Advice, format_advice


def print_result(info: Metric, as_json: bool, extra: Mapping[str, object], all_rows: bool = False) -> None:
    """Print a table and the verdict for people, or JSON for scripts.

    Args:
        info: The result.
        as_json: Whether to print JSON.
        extra: Further keys for the JSON, such as the files that were written.
        all_rows: Whether each parameter of repeated blocks gets its own row in the table.
    """
    if as_json:
        print_json(_summary(info, extra))
    else:
        click.echo(_table_and_verdict(info, all_rows))


def print_advice(advice: Advice, as_json: bool) -> None:
    """Print what ``infometric advise`` found: each estimator's error and cost, and the best one's flags."""
    if as_json:
        print_json(asdict(advice))
        return

    estimator = advice.estimator
    if isinstance(estimator, Exact) and estimator.max_passes is None:
        # --max-passes has no value for "no limit", so recommend the number that is needed.
        forecasts = advice.options  # one for each estimator and parameter
        needed_passes = max(forecast.passes for forecast in forecasts if forecast.estimator == "Exact")
        estimator = Exact(max_passes=needed_passes)
    click.echo(format_advice(advice, flags_for(estimator), COMMAND_LINE))


def print_json(value: Any) -> None:
    """Print strict JSON. That has no infinity, so an unbounded error is null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    click.echo(json.dumps(finite, indent=2))


def _table_and_verdict(info: Metric, all_rows: bool) -> str:
    verdict = judge(info, by_layer(summary_rows(info)))
    sentences = [verdict.finding, *(COMMAND_LINE.spell(sentence) for sentence in verdict.advice)]

    # The table ends with the result's notes, so print it from a copy whose notes name flags.
    shown = copy.copy(info)
    notes = tuple(COMMAND_LINE.spell(note) for note in info.provenance.notes)
    shown.provenance = replace(info.provenance, notes=notes)
    return "\n".join([shown.table(all_rows=all_rows), "", *map(paragraph, sentences)])


def _summary(info: Metric, extra: Mapping[str, object]) -> dict[str, object]:
    rows = summary_rows(info)
    layers = by_layer(rows)
    provenance = info.provenance
    parameters = {
        row.name: {
            "shape": row.shape,
            "trace": row.trace,
            "trace_stderr": row.trace_stderr,
            "relative_error": row.relative_error,
        }
        for row in rows
    }
    return {
        "examples": info.examples,
        "trace": info.trace(),
        "relative_error": info.relative_error,
        "typical_error": info.typical_error,
        "layer_error": layer_error(layers),
        "error": provenance.error,
        "converged": provenance.converged,
        "estimator": provenance.estimator,
        "family": provenance.family,
        "passes": provenance.passes,
        "seed": provenance.seed,
        "structure": info.structure,
        "verdict": judge(info, layers).finding,
        "notes": [COMMAND_LINE.spell(note) for note in provenance.notes],
        **extra,
        "settings": provenance.settings,
        "parameters": parameters,
    }

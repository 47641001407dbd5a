"""What ``infometric demo`` prints."""

from dataclasses import replace
from pathlib import Path

import click
from rich.table import Column

from infometric.demo.comparison import PASSES, SEEDS, LayerComparison, compare_estimators
from infometric.demo.digits import CREDIT, load_digits
from infometric.demo.training import TRAINING_EXAMPLES, train_classifier
from infometric.metric.summary import format_percent, plain_table
from infometric.report.page import report

_NUMERIC_COLUMNS = (
    "entries",
    "exact\ntrace",
    "Probe\ntrace",
    "Probe\nclaimed error",
    "Probe\nreal error",
    "Score\nreal error",
    "Empirical\nreal error",
)
_LEGEND = f"""\
Errors are distances from the exact diagonal, relative to its size: root mean squares over {SEEDS} seeds.
  Probe      the default. It claims its error from its own {PASSES} backward passes; Exact takes 9.
  Score      the usual estimate, from labels drawn from the model, with as many passes.
  Empirical  squared gradients at the true labels. It is biased: more data does not cure it."""


def demonstrate(report_path: Path, seed: int) -> None:
    """Run the demo, print its comparison, and write the default estimator's report."""
    images, labels = load_digits()
    click.echo(f"Data: {CREDIT}.\nTraining a CNN on {TRAINING_EXAMPLES:,} digits of 8 x 8 pixels ...")
    classifier = train_classifier(images, labels, seed)
    click.echo(
        f"It gets {classifier.accuracy():.1%} of {len(classifier.labels)} held-out digits right. "
        "Its diagonal Fisher on them:\n"
    )

    layers, info = compare_estimators(classifier)
    columns = [Column("layer"), *(Column(title, justify="right") for title in _NUMERIC_COLUMNS)]
    table = plain_table(columns, [_cells(layer) for layer in layers])
    click.echo(f"{table}\n\n{_LEGEND}")

    settings = {"model": "two convolutions and two linear layers", "data": CREDIT}
    info.provenance = replace(info.provenance, settings=settings)
    report(info, report_path, title="A small CNN on handwritten digits")


def _cells(layer: LayerComparison) -> tuple[str, ...]:
    return (
        layer.name,
        f"{layer.elements:,}",
        f"{layer.exact_trace:#.4g}",
        f"{layer.probe_trace:#.4g}",
        format_percent(layer.probe_claimed_error),
        format_percent(layer.probe_error),
        format_percent(layer.score_error),
        format_percent(layer.empirical_error),
    )

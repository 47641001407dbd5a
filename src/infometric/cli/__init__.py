"""The command line. Commands import torch only once they run, so that ``--help`` answers at once."""

from pathlib import Path

import click

from infometric import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="infometric")
def main() -> None:
    """The Fisher information of any PyTorch model, with error bars."""


@main.command()
@click.option("--report", type=Path, default="infometric-demo.html", help="Where to write the report.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="The seed of the training.")
def demo(report: Path, seed: int) -> None:
    """Train a small CNN on handwritten digits, and compare estimators with the truth."""
    from infometric.cli.demonstration import demonstrate

    demonstrate(report, seed)

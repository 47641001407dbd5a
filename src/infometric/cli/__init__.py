"""The command line."""

import click

from infometric import __version__


@click.group()
@click.version_option(__version__)
def main() -> None:
    """The Fisher information of any PyTorch model, with error bars."""

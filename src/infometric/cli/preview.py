"""``infometric fisher --preview``: the first examples with their scored tokens marked, and the counts."""

import click

from infometric.cli.messages import is_first_rank, prints_to_stderr
from infometric.cli.results import print_json
from infometric.cli.vocabulary import COMMAND_LINE
from infometric.core.wording import printable_lines
from infometric.data.opening import Data
from infometric.data.records import format_count
from infometric.hf.options import DataOptions, ModelOptions
from infometric.hf.preview import Piece, Preview, preview_data

_OPEN, _CLOSE = "⟦", "⟧"
_ESCAPES = {ord(bracket): ascii(bracket)[1:-1] for bracket in (_OPEN, _CLOSE)}  # where the data has them
_KEPT_CHARACTERS = 300  # at each end of a long piece


def preview(model_options: ModelOptions, data_options: DataOptions, data: Data, as_json: bool) -> None:
    """Print what a run would score. This loads no weights, and writes no file."""
    with prints_to_stderr():
        found = preview_data(model_options, data_options, data)
    found.notes = [COMMAND_LINE.spell(note) for note in found.notes]
    if not is_first_rank():
        return
    if as_json:
        print_json(_as_json(found))
        return

    for example in found.first:
        heading = (
            f"Row {example.row}: {example.scored_tokens:,} of {format_count(example.tokens, 'token')} scored"
        )
        click.echo(click.style(heading, bold=True))
        click.echo("".join(map(_marked, example.pieces)).rstrip("\n") + "\n")
    click.echo(f"Scored tokens are between {_OPEN} and {_CLOSE}.")
    click.echo(
        f"{format_count(found.examples, 'example')}: {found.scored_tokens:,} of "
        f"{format_count(found.tokens, 'token')} scored. The longest has {found.longest:,}."
    )
    for note in found.notes:
        click.echo(note)


def _marked(piece: Piece) -> str:
    text = piece.text
    if len(text) > 3 * _KEPT_CHARACTERS:
        left_out = len(text) - 2 * _KEPT_CHARACTERS
        text = f"{text[:_KEPT_CHARACTERS]} [... {left_out:,} characters ...] {text[-_KEPT_CHARACTERS:]}"
    text = printable_lines(text).translate(_ESCAPES)
    return click.style(f"{_OPEN}{text}{_CLOSE}", fg="green") if piece.scored else text


def _as_json(found: Preview) -> dict[str, object]:
    first = [
        example._asdict() | {"pieces": [piece._asdict() for piece in example.pieces]}
        for example in found.first
    ]
    return vars(found) | {"first": first}

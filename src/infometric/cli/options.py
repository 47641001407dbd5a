"""The arguments and options that commands share, and the objects that hold their values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from infometric.cli.messages import describe
from infometric.core.errors import ArgumentError
from infometric.core.provenance import ErrorMode
from infometric.data.decoding import lookup_encoding
from infometric.hf.options import (
    CHECKPOINTING_MODES,
    DTYPES,
    FAMILIES,
    HEADS,
    DataOptions,
    ModelOptions,
    parse_text_columns,
)

COUNT = click.IntRange(min=1)
SEED = click.IntRange(0, 2**64 - 1)


class Number(click.FloatRange):
    """A range of floats that excludes NaN and infinity."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


FRACTION = Number(0, 1, min_open=True, max_open=True)


@dataclass(frozen=True, kw_only=True)
class FisherOptions:
    """The options of ``infometric fisher`` that are about neither MODEL nor DATA.

    Attributes:
        estimator: A key of `infometric.cli.vocabulary.ESTIMATORS`.
        estimator_arguments: The keyword arguments of its class.
        resume: True for --resume, False for --restart, and None for neither.
        checkpoint_required: Whether the user has given --checkpoint, --checkpoint-every or --resume.
    """

    output: Path
    report: Path | None
    overwrite: bool
    as_json: bool
    all_rows: bool
    structure: str
    estimator: str
    estimator_arguments: dict[str, Any]
    error: ErrorMode
    sums_device: str | None
    replicates: int | None
    resume: bool | None
    checkpoint: Path
    checkpoint_every: float
    checkpoint_required: bool
    ignore: tuple[str, ...]


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """An option's callback, which applies a parser of the library and reports its error as a usage error."""

    def callback(_context: click.Context, _option: click.Parameter, value: Any) -> Any:
        try:
            return parse(value)
        except ArgumentError as error:
            raise click.BadParameter(describe(error)) from None

    return callback


def is_given(name: str) -> bool:
    """Whether the user has given an option of the current command, and not left it at its default."""
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def _hub_name_or_path(data: str) -> str | Path:
    from infometric.data.opening import names_hub_data

    return data if names_hub_data(data) else Path(data)


def _checked_encoding(name: str | None) -> str | None:
    lookup_encoding(name)
    return name


head_option = click.option(
    "--head",
    type=click.Choice(list(HEADS)),
    metavar="HEAD",
    help=f"{', '.join(HEADS)}.  [default: from the config]",
)
trust_option = click.option(
    "--trust-remote-code", is_flag=True, help="Run the Python code that comes with a model."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace whatever is at an output's path, unless the run reads it."
)
rows_option = click.option(
    "--all-rows", is_flag=True, help="Print a row for each parameter of repeated blocks."
)

_INPUT_OPTIONS = [
    click.option(
        "--text-column",
        multiple=True,
        metavar="NAME",
        callback=parsed_by(parse_text_columns),
        help="The column or JSON key of the text; twice for a pair.  [default: the one candidate]",
    ),
    click.option(
        "--answer-column", metavar="NAME", help="The column that answers the text.  [default: a usual name]"
    ),
    click.option("--all-tokens", is_flag=True, help="Score the prompts of chats too, not only the answers."),
    click.option("--pack", is_flag=True, help="Join the texts, and cut them into windows of --max-length."),
    click.option("--no-header", is_flag=True, help="The table has no header. Its columns are 1, 2, ..."),
    click.option(
        "--encoding",
        metavar="NAME",
        callback=parsed_by(_checked_encoding),
        help="For a text file that is not UTF-8 and has no byte-order mark, such as cp1252.",
    ),
    click.option("--max-examples", type=COUNT, metavar="N", help="Read only the first N examples."),
    click.option(
        "--max-length",
        type=COUNT,
        metavar="N",
        help="Cut texts to N tokens.  [default: none is cut; 512 with --pack]",
    ),
    click.option(
        "--mask-rate",
        type=Number(0, 1),
        default=DataOptions.mask_rate,
        metavar="SHARE",
        help="The tokens that a masked language model predicts; 0 masks none and scores all.",
    ),
    click.option(
        "--batch-size", type=COUNT, default=DataOptions.batch_size, metavar="N", help="Examples per batch."
    ),
    click.option(
        "--base-model", metavar="MODEL", help="What an adapter goes on.  [default: from its config]"
    ),
    head_option,
    click.option(
        "--family",
        type=click.Choice(FAMILIES),
        metavar="FAMILY",
        help=f"What the output means: {', '.join(FAMILIES)}.  [default: from the config]",
    ),
    click.option(
        "--params",
        multiple=True,
        metavar="PATTERN",
        help="A parameter's name or a glob pattern; may be repeated.  [default: all]",
    ),
    click.option(
        "--device",
        default=ModelOptions.device,
        metavar="DEVICE",
        help="cpu, cuda, cuda:1, ...; auto spreads a model that does not fit one GPU.",
    ),
    click.option(
        "--checkpointing",
        type=click.Choice(CHECKPOINTING_MODES),
        default=ModelOptions.checkpointing,
        help="Compute activations again, to save memory; auto does if they would not fit.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(DTYPES),
        metavar="TYPE",
        help=f"{', '.join(DTYPES)}.  "
        "[default: float32; as saved above a billion parameters; as a function built it]",
    ),
    click.option("--seed", type=SEED, default=DataOptions.seed, metavar="N", help="The seed of the draws."),
    trust_option,
]


def data_argument(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """An argument that names a data set."""
    return click.argument(name, callback=parsed_by(_hub_name_or_path))


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options on how to read a model and its data."""
    for option in reversed(_INPUT_OPTIONS):
        command = option(command)
    return command


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add MODEL, DATA and the `reading_options`."""
    return click.argument("model")(data_argument("data")(reading_options(command)))


def pop_input_options(options: dict[str, Any]) -> tuple[ModelOptions, DataOptions]:
    """Remove the values about MODEL and DATA from a command's options, and return them as objects."""

    def pop_fields(cls: type) -> dict[str, Any]:
        return {field.name: options.pop(field.name) for field in fields(cls) if field.name in options}

    return ModelOptions(**pop_fields(ModelOptions)), DataOptions(**pop_fields(DataOptions))

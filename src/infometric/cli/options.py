"""The arguments and options that commands share, and the checks on them that come before any work."""

import io
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from infometric.cli.messages import say
from infometric.cli.vocabulary import HEADS
from infometric.core.errors import ArgumentError
from infometric.data.columns import Wanted
from infometric.data.records import counted

if TYPE_CHECKING:
    from infometric.data.opening import Data

COUNT = click.IntRange(min=1)
SEED = click.IntRange(0, 2**64 - 1)
FAMILIES = ("categorical", "bernoulli", "poisson", "gaussian")


class Number(click.FloatRange):
    """A range that NaN and infinity are not in."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


FRACTION = Number(0, 1, min_open=True, max_open=True)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The values of `input_options`, and the labels that a command may want besides."""

    model: str
    data: Path
    text_column: tuple[str, ...]
    no_header: bool
    encoding: str | None
    max_examples: int | None
    max_length: int | None
    mask_rate: float
    batch_size: int
    head: str | None
    family: str | None
    params: tuple[str, ...]
    device: str
    dtype: str | None
    seed: int
    trust_remote_code: bool
    answer_column: str | None = None
    all_tokens: bool = False
    pack: bool = False
    base_model: str | None = None
    checkpointing: str = "auto"
    shard: bool = False
    labelled: bool = False
    label_column: str | None = None

    def read_data(self, answered: bool = True) -> "Data":
        """Check DATA, which needs no torch and so is answered at once.

        A prompt is read with its answer only if ``answered``. Windows are counted once there is a tokenizer.
        """
        from infometric.data.opening import open_data

        wanted = Wanted(
            self.text_column, self.labelled, self.label_column, self.answer_column, answered, self.pack
        )
        limit = 1 if self.pack else self.max_examples
        data = open_data(self.data, wanted, header=not self.no_header, encoding=self.encoding, limit=limit)
        if not self.pack:
            announce(data)
        return data

    def sum_bytes(self, ranks: int) -> float:
        """Roughly what the result's sums take for each parameter, on the device of each rank."""
        return 0

    def without_answers(self, data: "Data") -> "Data":
        """For a model that writes no answers: DATA anew, if two of its columns were taken for a pair."""
        guessed, pairs = data.reader.kind == "chats" and not self.answer_column, ("instruction", "completion")
        return self.read_data(answered=False) if guessed and next(iter(data)).value.form in pairs else data


def announce(data: "Data") -> None:
    """Say how many examples there are, and how they were read."""
    say(" ".join([f"{data.reader.path}: {counted(data.count, 'example')}.", *data.reader.remarks.values()]))


@dataclass(frozen=True, kw_only=True)
class Job(Inputs):
    """The inputs, with what to compute from them and where to put it."""

    output: Path
    report: Path | None
    as_json: bool
    all_rows: bool
    structure: str
    estimator: str
    arguments: dict[str, Any]  # the estimator's
    error: str
    resume: bool | None
    checkpoint: Path
    checkpoint_every: float
    checkpoint_asked: bool
    sums_device: str | None
    replicates: int | None

    def shards_sums(self, ranks: int) -> bool:
        """Whether each rank keeps only a part of the sums, which then cannot be saved on the way."""
        whole = self.checkpoint_asked or self.sums_device or self.replicates or self.estimator == "adaptive"
        return self.shard and ranks > 1 and self.structure == "diagonal" and not whole

    def sum_bytes(self, ranks: int) -> float:
        if self.structure == "margins" or self.sums_device:
            return 0
        copies = 1 + (self.error != "none") + (self.replicates or 0)
        return 4 * copies / (ranks if self.shards_sums(ranks) else 1)


def _encoding(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), name or "utf-8")
    except LookupError:
        raise click.BadParameter(f"{name!r} is not a text encoding. Try one such as cp1251.") from None
    return name


def _columns(_context: click.Context, _option: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    if len(names) > 2:
        raise click.BadParameter("Give one column, or two for a pair of texts.")
    return names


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
rows_option = click.option(
    "--all-rows", is_flag=True, help="Print a row for each parameter of repeated blocks."
)

_INPUTS = [
    click.argument("model"),
    click.argument("data", type=Path),
    click.option(
        "--text-column",
        multiple=True,
        metavar="NAME",
        callback=_columns,
        help="The column or JSON key of the text; twice for a pair.  [default: the one candidate]",
    ),
    click.option(
        "--answer-column", metavar="NAME", help="The column that answers the text.  [default: a usual name]"
    ),
    click.option("--all-tokens", is_flag=True, help="Score the prompts of chats too, not only the answers."),
    click.option("--pack", is_flag=True, help="Join the texts, and cut them into windows of --max-length."),
    click.option("--no-header", is_flag=True, help="The table has no header. Its columns are 1, 2, ..."),
    click.option("--encoding", metavar="NAME", callback=_encoding, help="If not Unicode or Windows-1252."),
    click.option("--max-examples", type=COUNT, metavar="N", help="Read only the first N examples."),
    click.option(
        "--max-length",
        type=COUNT,
        metavar="N",
        help="Truncate texts to N tokens.  [default: 512, or the model's limit]",
    ),
    click.option(
        "--mask-rate",
        type=Number(0, 1),
        default=0.15,
        metavar="SHARE",
        help="The tokens that a masked language model predicts; 0 masks none and scores all.",
    ),
    click.option("--batch-size", type=COUNT, default=8, metavar="N", help="Examples per batch."),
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
        default="auto",
        metavar="DEVICE",
        help="cpu, cuda, cuda:1, ...; auto spreads a model that does not fit one GPU.",
    ),
    click.option(
        "--checkpointing",
        type=click.Choice(["auto", "on", "off"]),
        default="auto",
        help="Compute activations again, to save memory; auto does if they would not fit.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "float64", "bfloat16", "float16"]),
        metavar="TYPE",
        help="float32, float64, bfloat16, float16.  "
        "[default: float32; as saved above a billion parameters; as a function built it]",
    ),
    click.option("--seed", type=SEED, default=0, metavar="N", help="The seed of the draws."),
    trust_option,
]


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add MODEL, DATA and the options on how to read them."""
    for option in reversed(_INPUTS):
        command = option(command)
    return command


def check_writable(path: Path, others: Iterable[Path] = (), *, folder: bool = False) -> None:
    """Refuse an output that cannot be written, or that would replace another file of the command."""
    target = path.resolve()
    if any(other.resolve() == target for other in others):
        raise ArgumentError(f"{path} is named twice, and would be overwritten.\nChoose another name.")
    try:
        if folder and target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise ArgumentError(f"{path} exists already.\nName a new or empty folder.")
        if not folder and target.exists() and not target.is_file():
            raise ArgumentError(f"{path} is a folder or a device.\nName a file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise ArgumentError(f"{path} is write-protected.\nChoose another name.")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        cause = error.strerror if os.path.isdir(target.parent) else f"There is no folder {path.parent}"
        raise ArgumentError(f"{path} cannot be written: {cause}.\nChoose another place.") from error

"""The options of ``infometric quantize``, and the checks that need no model."""

import re
import shutil
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from infometric.cli.options import COUNT, Number, check_writable, input_options, json_option
from infometric.core.errors import ArgumentError
from infometric.core.extras import require
from infometric.quantization.request import Request

DEFAULT_TOKENS = 2**13

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_MODEL_FILES = (".safetensors", ".bin", ".json", ".model")
# The shared options that have one value here.
_SETTLED: dict[str, Any] = {"head": "causal-lm", "family": None, "params": (), "mask_rate": 0.0}


def _size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,15}\.?\d*|\.\d+) ?((?:[kmgt]i?)?)b?", text.strip().lower())
    if not found:
        raise click.BadParameter(f"{text!r} is not a size such as 95MB, 4.2GB or 4GiB.")
    return int(float(found[1]) * _UNITS[found[2]])


def _preset(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    """Spelled out, where it is one of llama.cpp's abbreviations."""
    return re.sub(r"^Q[345]_K$", r"\g<0>_M", text.upper()) if text else None


def _types(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[str, ...]:
    return tuple((text or "").upper().replace(",", " ").split())


def _pins(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> tuple[tuple[re.Pattern[str], str], ...]:
    pairs = [text.rpartition("=") for text in texts]
    if not all(pattern and kind for pattern, _, kind in pairs):
        raise click.BadParameter("Give a pattern and a type, as in token_embd=Q8_0.")
    try:
        return tuple((re.compile(pattern, re.IGNORECASE), kind.upper()) for pattern, _, kind in pairs)
    except re.error as error:
        raise click.BadParameter(f"{error.pattern!r} is not a regular expression: {error}.") from None


@click.command()
@click.option("--gguf", type=Path, required=True, metavar="FILE", help="The model as an F16 or BF16 GGUF.")
@click.option(
    "--like", callback=_preset, metavar="PRESET", help="Be no larger than this preset, such as Q4_K_M."
)
@click.option("--size", callback=_size, metavar="SIZE", help="Be no larger than this, such as 95MB or 4GiB.")
@click.option(
    "--bits", type=Number(0, 64), metavar="N", help="Take at most N bits a weight, over the whole file."
)
@click.option("-o", "--output", type=Path, required=True, metavar="FILE", help="The GGUF to write.")
@click.option(
    "--files-only",
    is_flag=True,
    help="Write no model, but the importance matrix and the types, and print the command that uses them.",
)
@click.option("--report", type=Path, metavar="FILE", help="Also write an HTML report.")
@json_option
@click.option("--fisher", type=Path, metavar="FILE", help="Take the Fisher from this file.")
@click.option("--save-fisher", type=Path, metavar="FILE", help="Keep the Fisher, for other sizes.")
@click.option(
    "--tokens",
    type=COUNT,
    metavar="N",
    help=f"Use an even sample of about N tokens.  [default: {DEFAULT_TOKENS}; all with --max-examples]",
)
@click.option("--types", callback=_types, metavar="A,B,...", help="Choose only among these, as in Q4_K,Q6_K.")
@click.option(
    "--tensor-type",
    "pins",
    multiple=True,
    callback=_pins,
    metavar="REGEX=TYPE",
    help="Fix some tensors' type, in the presets too; may be repeated.",
)
@click.option(
    "--llama-quantize",
    "tool",
    default="llama-quantize",
    metavar="PROGRAM",
    help="llama.cpp's quantizer, or the folder that holds it.",
)
@input_options
def quantize(**options: Any) -> None:
    """Quantize MODEL for llama.cpp, with each tensor's type chosen by its Fisher information on DATA.

    MODEL is a Hugging Face language model, and DATA is as for the command fisher: text like that which the
    model will see. Give one of --like, --size and --bits.
    """
    if sum(options[name] is not None for name in ("like", "size", "bits")) != 1:
        raise click.UsageError("Give one of --like, --size and --bits.")
    if options["fisher"] and (options["save_fisher"] or options["tokens"]):
        raise click.UsageError("--save-fisher and --tokens do not apply with --fisher.")
    options["tokens"] = options["tokens"] or (None if options["max_examples"] else DEFAULT_TOKENS)
    options["tool"] = _find(options["tool"])
    given = click.get_current_context().get_parameter_source("batch_size") is not ParameterSource.DEFAULT
    request = Request(**options | _SETTLED, sized_batches=given)
    taken = [request.data, request.gguf, *filter(None, [request.fisher])]
    taken += [own for own in Path(request.model).glob("*") if own.suffix in _MODEL_FILES]
    for path in ({"output": request.output} | request.files).values():  # --files-only prints a command for it
        check_writable(path, taken)
        taken.append(path)
    require("gguf", "quantize", "infometric quantize")
    from infometric.quantization.work import carry_out

    carry_out(request)


quantize.params = [option for option in quantize.params if option.name not in _SETTLED]
for _option in quantize.params:
    if isinstance(_option, click.Option) and _option.name == "batch_size":
        _option.show_default = "about 512 tokens"


def _find(program: str) -> str:
    found = shutil.which("llama-quantize", path=program) if Path(program).is_dir() else None
    if not (found := found or shutil.which(program)):
        raise ArgumentError(
            f"There is no program {program} here.\nInstall llama.cpp, as with `conda install -c conda-forge "
            "llama.cpp`, and put its llama-quantize on PATH or name it with --llama-quantize."
        )
    return str(Path(found).absolute())

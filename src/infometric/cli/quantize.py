"""The command ``infometric quantize``: its options and its output. The library does the work."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from infometric.cli.messages import prints_to_stderr
from infometric.cli.options import (
    COUNT,
    Number,
    input_options,
    is_given,
    json_option,
    overwrite_option,
    parsed_by,
    pop_input_options,
)
from infometric.cli.vocabulary import COMMAND_LINE
from infometric.core.errors import ArgumentError
from infometric.core.wording import paragraph, printable
from infometric.data.records import format_count
from infometric.hf.input_files import data_files
from infometric.quantization.arguments import (
    parse_overrides,
    parse_preset,
    parse_scheme,
    parse_size,
    parse_types,
)
from infometric.quantization.request import (
    DEFAULT_QUANTIZER,
    DEFAULT_TOKENS,
    MAX_BITS,
    TOKENS_PER_BATCH,
    QuantizeRequest,
)
from infometric.quantization.result import Prediction, QuantizationResult, format_kl, format_size

# Options of `input_options` that this command lacks, because the model is always a causal language model.
_UNUSED_OPTIONS = ("head", "family", "params", "mask_rate")


@click.command()
@click.option(
    "--scheme",
    callback=parsed_by(parse_scheme),
    metavar="W4A16|W8A16",
    help="For a folder: the type of every linear layer but the head.",
)
@click.option(
    "--like",
    callback=parsed_by(parse_preset),
    metavar="PRESET",
    help="For a GGUF file: be no larger than this preset, such as Q4_K_M.",
)
@click.option(
    "--size",
    callback=parsed_by(parse_size),
    metavar="SIZE",
    help="Be no larger than this, such as 95MB or 4GiB.",
)
@click.option(
    "--bits",
    type=Number(0, MAX_BITS),
    metavar="N",
    help="Take at most N bits a weight, over a whole GGUF file or over a folder's quantized layers.",
)
@click.option("-o", "--output", type=Path, required=True, metavar="PATH", help="The folder or GGUF to write.")
@click.option("--gguf", type=Path, metavar="FILE", help="The model as an F16 or BF16 GGUF, if you have one.")
@click.option("--converter", metavar="PATH", help="llama.cpp's convert_hf_to_gguf.py, if it is not on PATH.")
@click.option(
    "--files-only",
    is_flag=True,
    help="Write no GGUF, but the importance matrix and the types, and print the command that uses them.",
)
@click.option("--report", type=Path, metavar="FILE", help="Also write an HTML report.")
@overwrite_option
@json_option
@click.option("--fisher", type=Path, metavar="FILE", help="Take the Fisher from this file.")
@click.option("--save-fisher", type=Path, metavar="FILE", help="Keep the Fisher, for other sizes.")
@click.option(
    "--tokens",
    type=COUNT,
    metavar="N",
    help=f"Use an even sample of about N tokens.  [default: {DEFAULT_TOKENS}; all with --max-examples]",
)
@click.option(
    "--types",
    callback=parsed_by(parse_types),
    metavar="A,B,...",
    help="Choose only among these, as in Q4_K,Q6_K.",
)
@click.option(
    "--tensor-type",
    "overrides",
    multiple=True,
    callback=parsed_by(parse_overrides),
    metavar="REGEX=TYPE",
    help="Fix some tensors' type, in the presets too; may be repeated.",
)
@click.option(
    "--llama-quantize",
    default=DEFAULT_QUANTIZER,
    metavar="PROGRAM",
    help="llama.cpp's quantizer, or the folder that holds it.",
)
@input_options
def quantize(as_json: bool, **options: Any) -> None:
    """Quantize MODEL by its Fisher information on DATA, for vLLM, transformers or llama.cpp.

    MODEL is a Hugging Face language model, and DATA is as for the command fisher: text like that which the
    model will see.

    For vLLM and transformers, name a folder as the output, and give one of --scheme, --size and --bits. For
    llama.cpp, name a file that ends in .gguf, and give one of --like, --size and --bits.
    """
    try:
        request = _build_request(options)
    except ArgumentError as error:
        raise click.UsageError(COMMAND_LINE.spell(error.phrase)) from None
    if request.model.is_script:
        raise ArgumentError(f"{request.model.name} is a script.\nGive a Hugging Face model's name or folder.")

    # These import torch, which --help and a mistake in the options should not wait for.
    from infometric.cli.results import print_json
    from infometric.quantization.api import run_quantization

    with _sigterm_as_interrupt(), prints_to_stderr():
        result = run_quantization(request)
    if as_json:
        print_json(_as_json(result))
    else:
        _print_summary(result, request)


# Adapt the shared `input_options` to this command: drop those that it lacks, and show its own batch size.
quantize.params = [option for option in quantize.params if option.name not in _UNUSED_OPTIONS]
for _option in quantize.params:
    if isinstance(_option, click.Option) and _option.name == "batch_size":
        _option.show_default = f"about {TOKENS_PER_BATCH} tokens"


def _build_request(options: dict[str, Any]) -> QuantizeRequest:
    """Sort the options into those of the model, of the data and of the quantization, by their names."""
    # --batch-size is shared with other commands, and their default for it does not apply here.
    batch_size = options.pop("batch_size")
    if not is_given("batch_size"):
        batch_size = None

    options["head"] = "causal-lm"
    model, data = pop_input_options(options)
    return QuantizeRequest(
        model=model,
        data=data,
        data_files=tuple(data_files(data.data)),
        batch_size=batch_size,
        progress=True,
        vocabulary=COMMAND_LINE,
        **options,
    )


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that a terminated run removes its scratch files."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _as_json(result: QuantizationResult) -> dict[str, Any]:
    stability = None
    if result.stability is not None:
        stability = {**asdict(result.stability), "settled": result.stability.settled}
    return {
        **_prediction_as_json(result),
        "measured_kl": result.measured_kl,
        "measured_kl_stderr": result.measured_kl_stderr,
        "plain": result.plain and asdict(result.plain),
        "error_feedback": result.error_feedback,
        "limit": result.limit,
        "preset": result.preset and {"name": result.preset.name, **_prediction_as_json(result.preset)},
        "stability": stability,
        "verdict": COMMAND_LINE.spell(result.verdict),
        "examples": result.examples,
        "tokens": result.tokens,
        "notes": [COMMAND_LINE.spell(note) for note in result.notes],
        **result.files,
        "command": result.command,
        "types": result.types,
    }


def _prediction_as_json(prediction: Prediction) -> dict[str, Any]:
    return {
        "size": prediction.size,
        "bits": prediction.bits,
        "predicted_kl": prediction.predicted_kl,
        "predicted_kl_stderr": prediction.predicted_kl_stderr,
    }


def _print_summary(result: QuantizationResult, request: QuantizeRequest) -> None:
    """A table of the output and its baselines, and then the conclusions in words."""
    rows = [
        ("", "size", "bits/weight", "predicted KL per token", "measured KL" if result.plain else ""),
        (
            printable(request.output.name),
            *_predicted(result),
            _measured(result.measured_kl, result.measured_kl_stderr),
        ),
    ]
    if result.plain and result.error_feedback:
        rows.append(("plain rounding", "", "", "", _measured(result.plain.kl, result.plain.stderr)))
    if result.preset:
        rows.append((result.preset.name, *_predicted(result.preset), ""))
    width = max(len(row[0]) for row in rows)
    for name, size, bits, predicted, measured in rows:
        click.echo(f"{name:{width}}  {size:>9}  {bits:>11}  {predicted:22}  {measured}".rstrip())

    click.echo()
    verdict = "" if request.scheme else COMMAND_LINE.spell(result.verdict)  # a scheme leaves no choice
    for sentence in filter(None, (result.comparison, verdict, _describe_types(result))):
        click.echo(paragraph(sentence))
    if result.command:
        click.echo(f"\nTo write the model:\n{printable(result.command)}")


def _predicted(prediction: Prediction) -> tuple[str, str, str]:
    return format_size(prediction.size), f"{prediction.bits:.2f}", format_kl(prediction)


def _measured(kl: float | None, stderr: float | None) -> str:
    if kl is None:
        return ""
    return f"{kl:.3g}" if stderr is None else f"{kl:.3g} +- {stderr:.2g}"


def _describe_types(result: QuantizationResult) -> str:
    """How many tensors have each type, from the fewest bits to the most."""
    choices = sorted(result.tensors.values(), key=lambda choice: choice.bits)
    counts = Counter(choice.type for choice in choices)
    listing = ", ".join(f"{count} {type_name}" for type_name, count in counts.items())
    return f"{format_count(len(choices), 'tensor')}: {listing}."

"""The ``infometric`` command. It parses options and prints; the library does the work.

Each command imports torch only once it runs, so that ``--help`` and most mistakes are answered at once.
"""

from pathlib import Path
from typing import Any

import click

from infometric import __version__
from infometric.cli.fisher import fisher
from infometric.cli.influence import influence
from infometric.cli.messages import Commands, prints_to_stderr, say
from infometric.cli.options import (
    COUNT,
    FRACTION,
    SEED,
    Number,
    head_option,
    input_options,
    is_given,
    json_option,
    overwrite_option,
    pop_input_options,
    rows_option,
    trust_option,
)
from infometric.cli.quantize import quantize
from infometric.core.file_kinds import MODEL_FOLDER, REPORT
from infometric.core.outputs import Output, Outputs
from infometric.core.short_names import short_name
from infometric.hf.input_files import model_files


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(__version__, prog_name="infometric")
@click.option("--traceback", is_flag=True, help="On an error, show where it arose.")
def main(traceback: bool) -> None:
    """The Fisher information of any PyTorch model, with error bars."""


main.add_command(fisher)
main.add_command(influence)
main.add_command(quantize)


@main.command()
@click.option("--report", type=Path, default="infometric-demo.html", help="Where to write the report.")
@click.option("--seed", type=SEED, default=0, metavar="N", help="The seed of the training.")
@overwrite_option
def demo(report: Path, seed: int, overwrite: bool) -> None:
    """Train a small CNN on digits, and compare estimators with the truth."""
    outputs = Outputs([Output(report, REPORT, named=is_given("report"))], overwrite=overwrite)
    with outputs.claim():
        from infometric.cli.demonstration import demonstrate

        with outputs.write(report) as page:
            demonstrate(page, seed)
    click.echo(f"\nReport: {click.format_filename(report)}")


@main.command()
@click.argument("file", type=Path)
@click.option("-o", "--output", type=Path, help="The HTML file to write.  [default: FILE, ending in .html]")
@overwrite_option
@json_option
@rows_option
def report(file: Path, output: Path | None, overwrite: bool, as_json: bool, all_rows: bool) -> None:
    """Write the HTML report of a saved result, and print its summary."""
    output = output or file.parent / f"{file.stem}.html"

    import infometric as im
    from infometric.cli.results import print_result
    from infometric.report.page import render_report

    info = im.load(file)
    page = render_report(info, title=short_name(info.provenance.settings.get("model", file.name)))
    is_unchanged = output.is_file() and output.stat().st_size == len(page) and output.read_bytes() == page
    outputs = Outputs(
        [Output(output, REPORT, named=is_given("output"))], [file], overwrite=overwrite or is_unchanged
    )
    with outputs.claim(), outputs.write(output) as temporary:
        temporary.write_bytes(page)
    say(f"Wrote {output}.")
    print_result(info, as_json, {"report": output}, all_rows)


@main.command()
@input_options
@click.option("--rtol", type=FRACTION, default=0.05, metavar="ERROR", help="The relative error to aim at.")
@click.option(
    "--max-passes",
    type=COUNT,
    default=2048,
    metavar="N",
    help="Refuse to spend more per batch on the advice.",
)
@json_option
def advise(rtol: float, max_passes: int, as_json: bool, **options: Any) -> None:
    """Predict each estimator's error and cost, and recommend one.

    MODEL and DATA are as for the command fisher. The prediction is in closed form, and takes about a backward
    pass per class and position: it suits classifiers, not language models.
    """
    model_options, data_options = pop_input_options(options)
    data = data_options.open()

    import infometric as im
    from infometric.cli.loading import load_model, select_device
    from infometric.cli.results import print_advice
    from infometric.hf.placement import place

    device = select_device(model_options.device)
    workload = load_model(model_options, data_options, data)
    batches = workload.batches()
    with prints_to_stderr():
        place(workload, batches, device)
        advice = workload.run(im.advise, batches, rtol=rtol, max_passes=max_passes, progress=True)

    for note in batches.counts.notes(workload.data.preprocessing.max_length):
        say(note)
    print_advice(advice, as_json)


@main.command()
@click.argument("pairs", nargs=-1, required=True, metavar="MODEL FISHER MODEL FISHER...")
@click.option("-o", "--output", type=Path, required=True, metavar="FOLDER", help="The folder to write.")
@overwrite_option
@click.option(
    "--weight",
    "weights",
    type=Number(min=0),
    multiple=True,
    metavar="W",
    help="A model's weight; once for each, in order.  [default: equal]",
)
@click.option(
    "--damping",
    type=Number(min=0),
    default=0.0,
    metavar="D",
    help="Added to the information; pulls towards the plain average.",
)
@click.option(
    "--params",
    multiple=True,
    metavar="PATTERN",
    help="Use only this part of the Fisher files; may be repeated.  [default: all]",
)
@click.option(
    "--check-fingerprints/--no-check-fingerprints",
    default=True,
    help="Refuse a Fisher file that was computed for other weights.",
)
@head_option
@trust_option
def merge(
    pairs: tuple[str, ...], output: Path, overwrite: bool, weights: tuple[float, ...], **options: Any
) -> None:
    """Merge Hugging Face models, each weight by its Fisher information.

    Each MODEL is followed by the file that the command fisher wrote for it. The folder gets the first
    model's tensors, shards and other files, and from_pretrained loads it.
    """
    if len(pairs) < 4 or len(pairs) % 2:
        raise click.UsageError("Give two models or more, each followed by its Fisher file.")
    models = pairs[::2]
    fisher_files = pairs[1::2]
    if weights and len(weights) != len(models):
        raise click.UsageError(f"Give --weight once for each of the {len(models)} models, or not at all.")

    inputs = [*model_files(*models), *map(Path, fisher_files)]
    outputs = Outputs([Output(output, MODEL_FOLDER)], inputs, overwrite=overwrite)
    with outputs.claim(), outputs.write(output) as folder:
        from infometric.hf.merging import merge_into

        merge_into(folder, models, fisher_files, weights or None, **options)
    say(f"Wrote {output}.")

"""The command line. Commands import torch only once they run, so that ``--help`` answers at once."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from infometric import __version__
from infometric.cli.messages import Commands, is_first_rank, say
from infometric.cli.options import (
    COUNT,
    FRACTION,
    SEED,
    Inputs,
    Job,
    Number,
    check_writable,
    head_option,
    input_options,
    json_option,
    rows_option,
    trust_option,
)
from infometric.cli.quantize import quantize
from infometric.cli.vocabulary import ESTIMATORS, OPTIONS, flag, options_for
from infometric.core.structures import structures_with

STRUCTURES = structures_with("accumulator", "blocks")  # which give a file


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(__version__, prog_name="infometric")
@click.option("--traceback", is_flag=True, help="On an error, show where it arose.")
def main(traceback: bool) -> None:
    """The Fisher information of any PyTorch model, with error bars."""


main.add_command(quantize)


@main.command()
@click.option("-o", "--output", type=Path, default="fisher.safetensors", help="The file to write.")
@click.option("--report", type=Path, help="Also write an HTML report.")
@json_option
@rows_option
@click.option(
    "--structure",
    type=click.Choice(STRUCTURES),
    default="diagonal",
    metavar="NAME",
    help=f"{', '.join(STRUCTURES)}. Of these, margins takes next to no memory.",
)
@click.option(
    "--estimator",
    type=click.Choice(list(ESTIMATORS), case_sensitive=False),
    metavar="NAME",
    help=f"{', '.join(ESTIMATORS)}.  [default: probe]",
)
@click.option(
    "--passes",
    type=COUNT,
    metavar="N",
    help="Backward passes, or labels drawn.  [default: 2 for probe, else 1]",
)
@click.option(
    "--rtol",
    type=FRACTION,
    metavar="ERROR",
    help="Spend passes until the relative error is below this (adaptive).",
)
@click.option(
    "--per",
    type=click.Choice(["model", "parameter"], case_sensitive=False),
    metavar="PART",
    help="What is held to --rtol: the whole model, or each parameter.  [default: model]",
)
@click.option(
    "--max-passes",
    type=COUNT,
    metavar="N",
    help="The limit for adaptive and exact.  [default: 1024 for exact]",
)
@click.option("--alpha", type=Number(0, 1), metavar="SHARE", help="For mixed: the share of score.")
@click.option("--label-column", metavar="NAME", help="For empirical.  [default: label]")
@click.option(
    "--error",
    type=click.Choice(["dataset", "population", "none"]),
    default="dataset",
    metavar="KIND",
    help="dataset: the error on these examples; population: also from having only these; none.",
)
@click.option(
    "--replicates",
    type=click.IntRange(min=2),
    metavar="N",
    help="Also keep the sums of N groups of examples, to tell how stable a decision is.",
)
@input_options
@click.option(
    "--sums-device",
    metavar="DEVICE",
    help="Where to keep the sums, such as cpu.  [default: with each parameter]",
)
@click.option("--shard", is_flag=True, help="Under torchrun: split the weights among the ranks, with FSDP2.")
@click.option("--resume/--restart", default=None, help="Go on from a checkpoint, or discard it.")
@click.option(
    "--checkpoint", type=Path, metavar="FOLDER", help="Where to save.  [default: OUTPUT.checkpoint]"
)
@click.option(
    "--checkpoint-every", type=Number(min=0), default=300, metavar="SECONDS", help="How often to save."
)
def fisher(estimator: str | None, **options: Any) -> None:
    """Compute the Fisher information of MODEL on DATA.

    MODEL is a Hugging Face name or folder, a PEFT adapter's, or file.py:function with --family.

    DATA holds texts, chats, prompts with answers, or token ids: as .txt (an example a line), .json, .jsonl,
    .csv, .tsv, .parquet, .arrow, or a folder from save_to_disk(). Or it is a .npy or .npz file, or a folder
    of images. A record may have 1,000,000 characters, an array's row 256 MiB, and an image 80 megapixels.

    For a large model, use --structure margins. Under torchrun, the ranks share the data, and rank 0 writes.
    """
    tuning = {name: options.pop(name) for name in ("passes", "rtol", "per", "max_passes", "alpha")}
    estimator = estimator or ("adaptive" if tuning["rtol"] or tuning["per"] else "probe")
    arguments = _arguments(estimator, tuning)
    timed = click.get_current_context().get_parameter_source("checkpoint_every") != ParameterSource.DEFAULT
    options["checkpoint_asked"] = bool(options["checkpoint"] or options["resume"] or timed)
    options["checkpoint"] = options["checkpoint"] or Path(f"{options['output']}.checkpoint")
    job = Job(**options, estimator=estimator, arguments=arguments, labelled=estimator == "empirical")
    if job.label_column and not job.labelled:
        raise click.UsageError(
            "--label-column applies only to --estimator empirical: the Fisher needs no labels."
        )
    if job.shard and "WORLD_SIZE" not in os.environ:
        raise click.UsageError("--shard needs ranks, as from torchrun --nproc-per-node 4 -m infometric ...")
    if is_first_rank():
        model = Path(job.model.rpartition(":")[0] or job.model)
        weights = [*model.glob("model*.safetensors"), *model.glob("config.json"), *model.glob("adapter_*")]
        taken = [job.data, model, *weights, job.checkpoint]
        check_writable(job.output, taken)
        if job.report:
            check_writable(job.report, [*taken, job.output])
    data = job.read_data()
    from infometric.cli.computation import compute

    compute(job, data)


def _arguments(estimator: str, tuning: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in tuning.items() if value is not None}
    _, accepted = ESTIMATORS[estimator]
    for name in given.keys() - accepted.keys():
        raise click.UsageError(f"{flag(name)} does not apply to the estimator {estimator}.")
    if estimator == "mixed" and "alpha" not in given:
        raise click.UsageError("--estimator mixed needs --alpha. The command advise gives the best.")
    return {accepted[name]: value for name, value in given.items()}


@main.command()
@click.option("--report", type=Path, default="infometric-demo.html", help="Where to write the report.")
@click.option("--seed", type=SEED, default=0, metavar="N", help="The seed of the training.")
def demo(report: Path, seed: int) -> None:
    """Train a small CNN on digits, and compare estimators with the truth."""
    check_writable(report)
    from infometric.cli.demonstration import demonstrate

    demonstrate(report, seed)


@main.command()
@click.argument("file", type=Path)
@click.option("-o", "--output", type=Path, help="The HTML file to write.  [default: FILE, ending in .html]")
@json_option
@rows_option
def report(file: Path, output: Path | None, as_json: bool, all_rows: bool) -> None:
    """Write the HTML report of a saved result, and print its summary."""
    output = output or file.parent / f"{file.stem}.html"
    check_writable(output, [file])
    import infometric as im
    from infometric.cli.results import print_result
    from infometric.report.page import report as write_report

    info = im.load(file)
    write_report(info, output, title=info.provenance.settings.get("model", file.name))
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
    inputs = Inputs(**options)
    data = inputs.read_data()
    import infometric as im
    from infometric.cli.results import print_json
    from infometric.cli.workload import Workload, choose_device
    from infometric.theory.advice import format_advice

    workload = Workload(inputs, data, choose_device(inputs.device))
    advice = workload.run(im.advise, rtol=rtol, max_passes=max_passes)
    for note in workload.notes():
        say(note)
    if as_json:
        print_json(dataclasses.asdict(advice))
    else:
        estimator = advice.estimator
        if isinstance(estimator, im.Exact) and estimator.max_passes is None:  # the option takes a number
            estimator = im.Exact(
                max(option.passes for option in advice.options if option.estimator == "Exact")
            )
        click.echo(format_advice(advice, options_for(estimator), OPTIONS))


@main.command()
@click.argument("pairs", nargs=-1, required=True, metavar="MODEL FISHER MODEL FISHER...")
@click.option("-o", "--output", type=Path, required=True, metavar="FOLDER", help="A new or empty folder.")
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
@head_option
@trust_option
def merge(pairs: tuple[str, ...], output: Path, weights: tuple[float, ...], **options: Any) -> None:
    """Merge Hugging Face models, each weight by its Fisher information.

    Each MODEL is followed by the file that the command fisher wrote for it. The folder gets the first
    model's config and tokenizer, and from_pretrained loads it.
    """
    if len(pairs) < 4 or len(pairs) % 2:
        raise click.UsageError("Give two models or more, each followed by its Fisher file.")
    if weights and len(weights) != len(pairs) // 2:
        raise click.UsageError(f"Give --weight once for each of the {len(pairs) // 2} models, or not at all.")
    check_writable(output, folder=True)
    from infometric.hf.merging import merge_into

    merge_into(output, pairs[::2], pairs[1::2], weights or None, **options)
    say(f"Wrote {output}.")

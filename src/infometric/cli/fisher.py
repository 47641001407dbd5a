"""The options of ``infometric fisher``, and the checks on them that need no model."""

import os
from pathlib import Path
from typing import Any

import click

from infometric.cli.messages import is_first_rank
from infometric.cli.options import (
    COUNT,
    FRACTION,
    FisherOptions,
    Number,
    input_options,
    is_given,
    json_option,
    overwrite_option,
    pop_input_options,
    rows_option,
)
from infometric.cli.vocabulary import ESTIMATORS, flag
from infometric.core.errors import ArgumentError
from infometric.core.file_kinds import REPORT, RESULT
from infometric.core.files import real_path
from infometric.core.outputs import Output, Outputs
from infometric.core.structures import structures_with
from infometric.hf.input_files import data_files, model_files
from infometric.hf.options import DataOptions, ModelOptions

# The forms of the matrix that can be computed from data (have an accumulator) and saved (have blocks).
STRUCTURES = structures_with("accumulator", "blocks")

_ESTIMATOR_OPTIONS = ("passes", "rtol", "per", "max_passes", "alpha")


@click.command()
@click.option("-o", "--output", type=Path, default="fisher.safetensors", help="The file to write.")
@click.option("--report", type=Path, help="Also write an HTML report.")
@overwrite_option
@click.option(
    "--preview", is_flag=True, help="Show the first examples with their scored tokens marked, and stop."
)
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
@click.option(
    "--ignore",
    multiple=True,
    metavar="RESULT",
    help="With --resume: a result that may differ, as on other hardware, by its name in the error.",
)
def fisher(preview: bool, **values: Any) -> None:
    """Compute the Fisher information of MODEL on DATA.

    MODEL is a Hugging Face name or folder, a PEFT adapter's, or file.py:function with --family.

    DATA holds texts, chats, prompts with answers, or token ids: as .txt (an example a line), .json, .jsonl,
    .csv, .tsv, .parquet, .arrow, a folder from save_to_disk(), or owner/name[:config[:split]] on the Hub.
    Or it is a .npy or .npz file, or a folder of images. A record may have 1,000,000 characters, an array's
    row 256 MiB, and an image 80 megapixels.

    For a large model, use --structure margins. Under torchrun, the ranks share the data, and rank 0 writes.
    """
    _resolve_estimator(values)
    _resolve_checkpoint(values)
    if values["error"] == "none":
        values["error"] = None
    model_options, data_options = pop_input_options(values)
    options = FisherOptions(**values)

    if data_options.label_column and not data_options.labelled:
        raise click.UsageError(
            "--label-column applies only to --estimator empirical: the Fisher needs no labels."
        )
    if model_options.shard and "WORLD_SIZE" not in os.environ:
        raise click.UsageError("--shard needs ranks, as from torchrun --nproc-per-node 4 -m infometric ...")
    if preview:
        data = data_options.open()

        from infometric.cli.preview import preview as print_preview

        print_preview(model_options, data_options, data, as_json=options.as_json)
        return

    outputs = _outputs(options, model_options, data_options)
    if is_first_rank():
        outputs.check()
    data = data_options.open()

    from infometric.cli.computation import compute

    compute(options, model_options, data_options, data, outputs)


def _resolve_estimator(values: dict[str, Any]) -> None:
    """Choose the estimator, and replace its options in ``values`` by the arguments of its class."""
    estimator_values = {name: values.pop(name) for name in _ESTIMATOR_OPTIONS}
    estimator = values["estimator"]
    if estimator is None:
        estimator = "adaptive" if estimator_values["rtol"] or estimator_values["per"] else "probe"

    argument_names = ESTIMATORS[estimator].argument_names
    arguments = {}
    for name, value in estimator_values.items():
        if value is None:
            continue
        if name not in argument_names:
            raise click.UsageError(f"{flag(name)} does not apply to the estimator {estimator}.")
        arguments[argument_names[name]] = value
    if estimator == "mixed" and "alpha" not in arguments:
        raise click.UsageError("--estimator mixed needs --alpha. The command advise gives the best.")

    values["estimator"] = estimator
    values["estimator_arguments"] = arguments
    values["labelled"] = estimator == "empirical"


def _resolve_checkpoint(values: dict[str, Any]) -> None:
    """Note in ``values`` whether the user has asked for a checkpoint, and give it its default folder."""
    interval_given = is_given("checkpoint_every")
    values["checkpoint_required"] = bool(values["checkpoint"] or values["resume"] or interval_given)
    if values["checkpoint"] is None:
        values["checkpoint"] = Path(f"{values['output']}.checkpoint")


def _outputs(options: FisherOptions, model_options: ModelOptions, data_options: DataOptions) -> Outputs:
    """The files to write, and the inputs that are known before the model is loaded."""
    outputs = [Output(options.output, RESULT, named=is_given("output"))]
    if options.report:
        outputs.append(Output(options.report, REPORT))
    if any(real_path(output.path) == real_path(options.checkpoint) for output in outputs):
        raise ArgumentError(
            f"{options.checkpoint} is named twice, and would be overwritten.\nChoose another name."
        )

    inputs = data_files(data_options.data)
    if model_options.is_script:
        inputs.append(Path(model_options.name.rpartition(":")[0] or model_options.name))
    else:
        inputs += model_files(model_options.name, model_options.base_model)
    return Outputs(outputs, inputs, overwrite=options.overwrite)

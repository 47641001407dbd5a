"""The options of ``infometric fisher``, and the checks that need no torch."""

from pathlib import Path
from typing import Any

import click

from infometric.cli.messages import is_first_rank
from infometric.cli.options import COUNT, FRACTION, Job, Number, input_options, json_option
from infometric.cli.outputs import check_writable
from infometric.cli.terms import ESTIMATORS, flag
from infometric.core.structures import structures_with

STRUCTURES = structures_with("accumulator", "blocks")  # which give a file


@click.command()
@click.option("-o", "--output", type=Path, default="fisher.safetensors", help="The file to write.")
@click.option("--report", type=Path, help="Also write an HTML report.")
@json_option
@click.option(
    "--structure",
    type=click.Choice(STRUCTURES),
    default="diagonal",
    metavar="NAME",
    help=f"{', '.join(STRUCTURES)}.",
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
@input_options
@click.option("--resume/--restart", default=None, help="Go on from a checkpoint, or discard it.")
@click.option(
    "--checkpoint", type=Path, metavar="FOLDER", help="Where to save.  [default: OUTPUT.checkpoint]"
)
@click.option(
    "--checkpoint-every", type=Number(min=0), default=300, metavar="SECONDS", help="How often to save."
)
def fisher(estimator: str | None, **options: Any) -> None:
    """Compute the Fisher information of MODEL on DATA.

    MODEL is a Hugging Face name or folder, or file.py:function with --family.

    DATA is a .txt (an example a line), .jsonl, .csv, .tsv, .npy or .npz file, or a folder of images. A record
    may have 1,000,000 characters, an array's row 256 MiB, and an image 80 megapixels.

    Under torchrun, the ranks share the data, and rank 0 writes.
    """
    tuning = {name: options.pop(name) for name in ("passes", "rtol", "max_passes", "alpha")}
    estimator = estimator or ("adaptive" if tuning["rtol"] else "probe")
    arguments = _arguments(estimator, tuning)
    options["checkpoint"] = options["checkpoint"] or Path(f"{options['output']}.checkpoint")
    job = Job(**options, estimator=estimator, arguments=arguments, labelled=estimator == "empirical")
    if job.label_column and not job.labelled:
        raise click.UsageError(
            "--label-column applies only to --estimator empirical: the Fisher needs no labels."
        )
    if is_first_rank():
        model = Path(job.model.rpartition(":")[0] or job.model)
        weights = [*model.glob("model*.safetensors"), *model.glob("config.json")]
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

"""The options of ``infometric influence``, and the checks on them that need no model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from infometric.cli.messages import is_first_rank
from infometric.cli.options import (
    COUNT,
    Number,
    data_argument,
    json_option,
    overwrite_option,
    pop_input_options,
    reading_options,
)
from infometric.core.file_kinds import REPORT
from infometric.core.outputs import Output, Outputs
from infometric.hf.input_files import data_files, model_files


@click.command()
@click.argument("model")
@data_argument("train")
@data_argument("queries")
@click.option("--top", type=COUNT, default=10, metavar="N", help="The examples to show, of each sign.")
@click.option("--report", type=Path, help="Also write an HTML report.")
@overwrite_option
@json_option
@click.option("--fisher", type=Path, help="A result of the command fisher.  [default: EKFAC on TRAIN]")
@click.option(
    "--check-fingerprints/--no-check-fingerprints", default=True, help="Refuse a --fisher of other weights."
)
@click.option(
    "--damping",
    type=Number(min=0, min_open=True),
    metavar="D",
    help="Added to the Fisher's diagonal.  [default: from its mean eigenvalue]",
)
@click.option("--recheck", is_flag=True, help="Rank again with another estimate of the Fisher, and compare.")
@click.option("--label-column", metavar="NAME", help="A classifier's labels.  [default: label]")
@reading_options
def influence(
    train: Path | str, queries: Path | str, report: Path | None, overwrite: bool, **values: Any
) -> None:
    """Find the examples of TRAIN that help or harm each of QUERIES most.

    MODEL and both files are as for the command fisher. A classifier's examples need labels. An example helps
    if training on it more would lower the query's loss.

    --pack and --max-examples apply to TRAIN alone. Under torchrun, the ranks share TRAIN, and rank 0 writes.
    """
    values |= {"data": train, "labelled": True}
    model_options, train_options = pop_input_options(values)
    query_options = replace(train_options, data=queries, pack=False, max_examples=None)

    inputs = [*data_files(train), *data_files(queries), *filter(None, [values["fisher"]])]
    if model_options.is_script:
        inputs.append(Path(model_options.name.rpartition(":")[0] or model_options.name))
    else:
        inputs += model_files(model_options.name, model_options.base_model)
    pages = [Output(report, REPORT)] if report and is_first_rank() else []
    outputs = Outputs(pages, inputs, overwrite=overwrite)
    outputs.check()
    opened_train = (train_options, train_options.open())
    opened_queries = (query_options, query_options.open())

    from infometric.cli.explanation import explain_and_print

    explain_and_print(model_options, opened_train, opened_queries, outputs, report, **values)

"""What surrounds the work of ``infometric influence``: the loading, the report, and the printing."""

from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from infometric.cli.computation import process_group
from infometric.cli.file_watch import watching_reads
from infometric.cli.loading import load_model, select_device
from infometric.cli.messages import is_first_rank, prints_to_stderr, say
from infometric.cli.results import print_json
from infometric.cli.vocabulary import COMMAND_LINE
from infometric.core.outputs import Outputs
from infometric.core.wording import paragraph, printable
from infometric.data.opening import Data
from infometric.hf.explanation import explain
from infometric.hf.input_files import loaded_files
from infometric.hf.options import DataOptions, ModelOptions
from infometric.report.influence import Example, Explanation, render_report, shorten
from infometric.run.ranks import Ranks

_TEXT_WIDTH = 140  # characters


def explain_and_print(
    model_options: ModelOptions,
    train: tuple[DataOptions, Data],
    queries: tuple[DataOptions, Data],
    outputs: Outputs,
    report: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Load the model, rank the examples, and write and print the result. ``options`` go to `explain`."""
    device = select_device(model_options.device)
    page = report if is_first_rank() else None
    watched = [page] if page and model_options.is_script else []  # a script may read any file

    with process_group(device) as group, ExitStack() as locks:
        with nullcontext() if group is None else Ranks(group, device).working():
            locks.enter_context(outputs.claim())
            with watching_reads(watched, natively=True) as read:
                workload = load_model(model_options, *train)
            outputs.add_inputs([*read, *loaded_files(workload.model)])
            outputs.check()

        with prints_to_stderr(), watching_reads(watched, natively=False) as read:
            found = explain(workload, train[1], *queries, device, group, **options)
        outputs.add_inputs(read)
        found = replace(found, notes=[COMMAND_LINE.spell(note) for note in found.notes])

        # Printed first, so that a page which cannot be written loses no work.
        if is_first_rank() and as_json:
            print_json(asdict(found) | {"report": report})
        elif is_first_rank():
            _print(found)
        if page:
            with outputs.write(page) as temporary:
                temporary.write_bytes(render_report(found))
    if page:
        say(f"Wrote {page}.")


def _print(found: Explanation) -> None:
    for query in found.queries:
        click.echo(click.style(f"Query in row {query.row}: ", bold=True) + _describe(query))
        for heading, examples in (("Most helpful", query.helpful), ("Most harmful", query.harmful)):
            click.echo(f"  {heading}:" if examples else f"  {heading}: none")
            for example in examples:
                click.echo(f"    {example.score:>+10.3g}  row {example.row:<6} {_describe(example)}".rstrip())
        if query.stability is not None:
            click.echo(
                f"  With another estimate of the Fisher, {query.stability:.0%} of the most helpful stay."
            )
        click.echo()
    for note in found.notes:
        click.echo(paragraph(note))


def _describe(example: Example) -> str:
    """The label and the text, on one line."""
    label = "" if example.label is None else f"[{example.label}] "
    return printable(shorten(" ".join(f"{label}{example.text}".split()), _TEXT_WIDTH))

"""The steps of ``infometric quantize``, with all that can be refused before the long ones."""

import shlex
import shutil
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from infometric.cli.messages import say
from infometric.cli.results import print_json
from infometric.core.files import FileError, claimed, replacing
from infometric.core.wording import paragraph, printable
from infometric.data.records import counted
from infometric.quantization.calibration import Calibration, calibrate
from infometric.quantization.choice import Chooser, groups_of
from infometric.quantization.files import bits_of, write_imatrix
from infometric.quantization.menu import IMATRIX, TYPES, Menu, Types
from infometric.quantization.request import Request
from infometric.quantization.tool import BASE, Quantizer, ToolError
from infometric.quantization.trials import RESAMPLES, Trial, Trials, scratch_size
from infometric.report.quantization import Chosen, Outcome, megabytes, write_report
from infometric.run.progress import progress_bar


def carry_out(request: Request) -> None:
    """Choose, write and print."""
    with ExitStack() as stack:
        for path in request.files.values():
            stack.enter_context(claimed(path))
        quantizer = Quantizer(request.tool, stack.enter_context(_scratch(request.output)))
        menu = Menu.of(request, quantizer)
        presets = list(menu.presets) if request.report else [menu.rival]
        _check_disk(request, menu, scratch_size(menu, presets))

        calibration = calibrate(request, menu)
        trials = Trials(menu, calibration, request.seed)
        if trials.unreached:
            say(f"Warning: the data never reaches {trials.unreached:,} experts or other matrices. Use more.")
        say("Trying each type on a sample of each tensor's rows ...")
        with TemporaryDirectory(dir=quantizer.folder) as folder:
            resamples = RESAMPLES if groups_of(calibration.info) else 0
            costs = trials.run(replace(quantizer, folder=Path(folder)), presets, resamples)
        chooser, types = Chooser(menu, calibration, costs).decide()
        menu, outcome = chooser.menu, _outcome(chooser, types)

        write_imatrix(
            quantizer.folder / IMATRIX, trials.importance, request.data.name, calibration.info.examples
        )
        menu.prescribe(types, quantizer)
        if request.files_only:
            with (
                replacing(request.files["imatrix"]) as first,
                replacing(request.files["types_file"]) as second,
            ):
                shutil.copyfile(quantizer.folder / IMATRIX, first)
                shutil.copyfile(quantizer.folder / TYPES, second)
        else:
            size = _write_model(request.output, menu, types, quantizer)
            outcome = replace(outcome, result=replace(outcome.result, size=size))
        if request.report:
            points, settings = list(map(chooser.preset, presets)), _settings(request, menu, calibration)
            write_report(request.report, request.model, outcome, chooser.curve(), points, settings)
    say(f"Wrote {', '.join(map(str, request.files.values()))}.")
    _print(request, menu, calibration, outcome)


@contextmanager
def _scratch(output: Path) -> Iterator[Path]:
    """A folder beside the output, where there is likely to be room. It goes even if the run is terminated."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with TemporaryDirectory(prefix=".infometric-", dir=output.resolve().parent) as folder:
            yield Path(folder)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _check_disk(request: Request, menu: Menu, scratch: int) -> None:
    folder = request.output.resolve().parent
    model = 0 if request.files_only else min(menu.limit, menu.size({}))
    say(f"At most {megabytes(menu.limit)}. The trials need {megabytes(scratch)} of scratch disk in {folder}.")
    if (need := max(scratch, model)) > (free := shutil.disk_usage(folder).free):
        raise FileError(
            f"This needs {megabytes(need)} in {folder}, and {megabytes(free)} are free.\n"
            "Make room, or put the output elsewhere."
        )


def _outcome(chooser: Chooser, types: Types) -> Outcome:
    menu, tensors = chooser.menu, {}
    for name, kind in types.items():
        size, kl = menu.sizes[name][kind], chooser.cost(Trial(name, kind))
        tensors[name] = Chosen(kind, bits_of(kind), size, kl, menu.presets[menu.rival][name])
    rival = chooser.preset(menu.rival)
    return Outcome(chooser.predict(types), rival, chooser.stability(types), tensors, menu.weights.count)


def _write_model(output: Path, menu: Menu, types: Types, quantizer: Quantizer) -> int:
    say(f"Writing {output} ...")
    with replacing(output) as partial, progress_bar(len(menu.weights.tensors), True, "tensors") as advance:
        quantizer.write(menu.weights.path, partial, *menu.options(), advance=advance)
        size, planned = partial.stat().st_size, menu.weights.size(types | menu.others)
        if not planned <= size <= menu.limit:
            raise ToolError(
                f"llama-quantize wrote {size:,} bytes, where {planned:,} to {menu.limit:,} were due.\n"
                "Check that the disk has room. Nothing has been replaced."
            )
    return size


def _settings(request: Request, menu: Menu, calibration: Calibration) -> dict[str, object]:
    record = calibration.info.provenance
    return {
        "model": request.model,
        "data": request.data,
        "weights": request.gguf,
        "limit": f"{menu.limit:,} bytes",
        **record.settings,
        **({"Fisher": request.fisher} if request.fisher else {}),
        "examples": f"{record.examples:,}",
        "scored tokens": f"{calibration.tokens:,}",
        "estimator": record.estimator,
        "seed": request.seed,
    }


def _print(request: Request, menu: Menu, calibration: Calibration, outcome: Outcome) -> None:
    files, result, rival = request.files, outcome.result, outcome.rival
    command = None
    if request.files_only:
        recipe = menu.options(files["imatrix"], files["types_file"])
        command = shlex.join(map(str, [request.tool, *recipe, request.gguf, request.output, BASE]))
    if request.as_json:
        predictions = [
            {
                "size": own.size,
                "bits": outcome.bits(own),
                "predicted_kl": own.kl,
                "predicted_kl_stderr": own.stderr,
            }
            for own in (result, rival)
        ]
        stability = outcome.stability and asdict(outcome.stability) | {"settled": outcome.stability.settled}
        summary = {
            "limit": menu.limit,
            "preset": {"name": rival.label, **predictions[1]},
            "stability": stability,
        }
        summary |= {
            "verdict": outcome.advice,
            "examples": calibration.info.examples,
            "tokens": calibration.tokens,
        }
        types = {name: own.kind for name, own in outcome.tensors.items()}
        print_json(predictions[0] | summary | files | {"command": command, "types": types})
        return
    names = [printable(request.output.name), rival.label]
    width = max(map(len, names))
    click.echo(f"{'':{width}}  {'size':>9}  bits/weight  predicted KL per token")
    for name, own in zip(names, (result, rival), strict=True):
        click.echo(f"{name:{width}}  {megabytes(own.size):>9}  {outcome.bits(own):11.2f}  {own}")
    counts = Counter(own.kind for own in sorted(outcome.tensors.values(), key=lambda own: own.bits))
    types_used = (
        f"{counted(len(outcome.tensors), 'tensor')}: {', '.join(f'{n} {k}' for k, n in counts.items())}."
    )
    click.echo("\n".join(["", *map(paragraph, [outcome.finding, outcome.advice, types_used])]))
    if command:
        click.echo(f"\nTo write the model:\n{printable(command)}")

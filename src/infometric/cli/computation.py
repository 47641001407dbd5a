"""What surrounds the work of ``infometric fisher``: torchrun's process group, the files, and the printing."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

import infometric as im
from infometric.cli.loading import load_model, select_device
from infometric.cli.messages import prints_to_stderr, say
from infometric.cli.options import FisherOptions
from infometric.cli.results import print_result
from infometric.cli.vocabulary import COMMAND_LINE, ESTIMATORS
from infometric.core.files import lock_output
from infometric.data.opening import Data
from infometric.hf.job import FisherJob
from infometric.hf.options import DataOptions, ModelOptions
from infometric.report.page import report
from infometric.run.checkpoint.options import discard
from infometric.run.ranks import Ranks

# Ranks wait while another reads the data, loads the model or writes, which can outlast NCCL's default of ten
# minutes. Nothing is gained by giving up early: when a rank dies, torchrun ends the others.
_TIMEOUT = timedelta(hours=12)


def compute(
    options: FisherOptions, model_options: ModelOptions, data_options: DataOptions, data: Data
) -> None:
    """Compute, write and print the result. The checkpoint is removed only once the result is saved."""
    estimator_class = getattr(im, ESTIMATORS[options.estimator].class_name)
    estimator = estimator_class(**options.estimator_arguments)
    device = select_device(model_options.device)

    with _process_group(device) as group, ExitStack() as locks:
        is_writer = group is None or group.rank() == 0
        # On leaving this context the ranks wait for each other, and all fail if one has.
        synchronised = nullcontext if group is None else Ranks(group, device).working

        with synchronised():
            if is_writer:
                for path in filter(None, [options.output, options.report, options.checkpoint]):
                    locks.enter_context(lock_output(path))
        with synchronised():
            checkpoint = _open_checkpoint(options)
            workload = load_model(model_options, data_options, data)

        job = FisherJob(
            structure=options.structure,
            estimator=estimator,
            error=options.error,
            seed=data_options.seed,
            sums_device=options.sums_device,
            replicates=options.replicates,
            checkpoint=checkpoint,
            checkpoint_required=options.checkpoint_required,
            progress=True,
            vocabulary=COMMAND_LINE,
        )
        try:
            with prints_to_stderr():
                result = job.run(workload, device, group)
        except KeyboardInterrupt:
            if checkpoint.exists():
                say(f"The work so far is in {options.checkpoint}. Add --resume to go on.")
            raise

        with synchronised():
            if is_writer:
                _write(result.info, options, title=model_options.name)
        if result.checkpointed:
            discard(checkpoint)

    if is_writer:
        extra = {"truncated": result.counts.truncated, "output": options.output, "report": options.report}
        print_result(result.info, options.as_json, extra=extra, all_rows=options.all_rows)


def _open_checkpoint(options: FisherOptions) -> im.Checkpoint:
    """The checkpoint, after acting on --resume or --restart. If one exists, either flag is required."""
    checkpoint = im.Checkpoint(options.checkpoint, every=options.checkpoint_every, keep=True)
    if options.resume is False:
        checkpoint.clear()
    elif options.resume:
        say(
            f"Resuming from {options.checkpoint}."
            if checkpoint.exists()
            else "No checkpoint: starting afresh."
        )
    elif checkpoint.exists():
        raise im.CheckpointError(
            f"{options.checkpoint} holds an unfinished run.\n"
            "Go on with --resume, or discard it with --restart."
        )
    return checkpoint


@contextmanager
def _process_group(device: torch.device) -> Iterator["dist.ProcessGroup | None"]:
    """The group that torchrun describes in the environment; None for a single process."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        yield None
        return

    # Some releases of gloo write a greeting to standard output, which would spoil --json. So point file
    # descriptor 1 (standard output) at 2 (standard error) meanwhile.
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)

    yield dist.group.WORLD
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone


def _write(info: im.Metric, options: FisherOptions, title: str) -> None:
    info.save(options.output)
    if options.report:
        report(info, options.report, title=title)
        say(f"Wrote {options.output} and {options.report}.")
    else:
        say(f"Wrote {options.output}.")

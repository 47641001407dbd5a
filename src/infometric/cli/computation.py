"""What surrounds the work of ``infometric fisher``: torchrun's process group, the files, and the printing."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

import infometric as im
from infometric.cli.file_watch import watching_reads
from infometric.cli.loading import load_model, select_device
from infometric.cli.messages import prints_to_stderr, say
from infometric.cli.options import FisherOptions
from infometric.cli.results import print_result
from infometric.cli.vocabulary import COMMAND_LINE, ESTIMATORS
from infometric.core.files import FileError, lock_output
from infometric.core.outputs import Outputs
from infometric.data.opening import Data
from infometric.hf.input_files import loaded_files
from infometric.hf.job import FisherJob
from infometric.hf.lengths import with_length_of
from infometric.hf.options import DataOptions, ModelOptions
from infometric.report.page import report
from infometric.run.checkpoint.options import discard, is_users_folder, remove_files
from infometric.run.ranks import Ranks

# Ranks wait while another reads the data, loads the model or writes, which can outlast NCCL's default of ten
# minutes. Nothing is gained by giving up early: when a rank dies, torchrun ends the others.
_TIMEOUT = timedelta(hours=12)


def compute(
    options: FisherOptions,
    model_options: ModelOptions,
    data_options: DataOptions,
    data: Data,
    outputs: Outputs,
) -> None:
    """Compute, write and print the result. The checkpoint is removed only once the result is saved."""
    estimator_class = getattr(im, ESTIMATORS[options.estimator].class_name)
    estimator = estimator_class(**options.estimator_arguments)
    device = select_device(model_options.device)

    with process_group(device) as group, ExitStack() as locks:
        is_writer = group is None or group.rank() == 0
        # On leaving this context the ranks wait for each other, and all fail if one has.
        synchronised = nullcontext if group is None else Ranks(group, device).working
        # What a script reads is known only once it has run.
        watched = [options.output, options.report] if is_writer and model_options.is_script else []

        with synchronised():
            if is_writer:
                locks.enter_context(outputs.claim())
                locks.enter_context(lock_output(options.checkpoint))
        with synchronised():
            keep_folder = is_users_folder(options.checkpoint)
            checkpoint = _open_checkpoint(options, keep_folder)
            data_options = with_length_of(checkpoint, data_options)
            with watching_reads(watched, natively=True) as read:
                workload = load_model(model_options, data_options, data)
            if is_writer:
                outputs.add_inputs([*read, *loaded_files(workload.model)])
                outputs.check()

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
            with prints_to_stderr(), watching_reads(watched, natively=False) as read:
                result = job.run(workload, device, group)
            outputs.add_inputs(read)
        except KeyboardInterrupt:
            if checkpoint.exists():
                say(f"The work so far is in {options.checkpoint}. Add --resume to go on.")
            raise

        with synchronised():
            if is_writer:
                _write(result.info, options, outputs, checkpoint)
        if result.checkpointed:
            discard(checkpoint, keep_folder=keep_folder)

    if is_writer:
        say(f"Wrote {' and '.join(map(str, filter(None, [options.output, options.report])))}.")
        extra = {"truncated": result.counts.truncated, "output": options.output, "report": options.report}
        print_result(result.info, options.as_json, extra=extra, all_rows=options.all_rows)


def _open_checkpoint(options: FisherOptions, keep_folder: bool) -> im.Checkpoint:
    """The checkpoint, after acting on --resume or --restart. If one exists, either flag is required."""
    checkpoint = im.Checkpoint(
        options.checkpoint, every=options.checkpoint_every, keep=True, ignore=options.ignore
    )
    if options.resume is False:
        remove_files(checkpoint, keep_folder=keep_folder)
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
def process_group(device: torch.device) -> Iterator["dist.ProcessGroup | None"]:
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


def _write(info: im.Metric, options: FisherOptions, outputs: Outputs, checkpoint: im.Checkpoint) -> None:
    try:
        with outputs.write(options.output) as file:
            info.save(file)
        if options.report:
            with outputs.write(options.report) as page:
                report(info, page, title=info.provenance.settings["model"])
    except FileError:
        if checkpoint.exists():
            say(f"The finished work is in {options.checkpoint}. Add --resume to write it.")
        raise

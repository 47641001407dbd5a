"""The work behind ``infometric fisher``, in one process or under torchrun."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

import infometric as im
from infometric.cli.messages import say
from infometric.cli.options import Job
from infometric.cli.results import print_result
from infometric.cli.scripts import names_script
from infometric.cli.vocabulary import ESTIMATORS
from infometric.cli.workload import Workload, choose_device
from infometric.core.files import claimed
from infometric.data.opening import Data
from infometric.hf.collators import TRUNCATED
from infometric.report.page import report
from infometric.run.checkpoint.format1 import SCRIPT_DIGEST
from infometric.run.checkpoint.options import discard
from infometric.run.identity import digest
from infometric.run.ranks import Ranks

# Ranks wait while another reads the data, loads the model or writes, which can outlast NCCL's default of ten
# minutes. Nothing is gained by giving up early: when a rank dies, torchrun ends the others.
_PATIENCE = timedelta(hours=12)


def compute(job: Job, data: Data) -> None:
    """Compute, write and print. The checkpoint goes only once the result is safe."""
    estimator = getattr(im, ESTIMATORS[job.estimator][0])(**job.arguments)
    device = choose_device(job.device)
    with _launched(device) as group, ExitStack() as claims:
        ranks = None if group is None else Ranks(group, device)
        shard = (0, 1) if ranks is None else (ranks.rank, ranks.size)
        together = ranks.working if ranks else nullcontext
        with together():
            for path in filter(None, [job.output, job.report, job.checkpoint] if shard[0] == 0 else []):
                claims.enter_context(claimed(path))
        with together():
            checkpoint = _open_checkpoint(job)
            workload = Workload(job, data, device, shard)
        data = workload.data  # as the model reads it
        if ranks and len(set(ranks.gather(data.digest))) > 1:
            raise im.RankError(f"The ranks find different contents in {job.data}.\nGive all the same file.")
        # A config is compared by value. A script may be edited, as long as its model behaves the same.
        definition = SCRIPT_DIGEST if names_script(job.model) else "model definition"
        same = {"data file": data.digest, definition: digest(workload.subject.definition)}
        same |= {"batch size": str(job.batch_size), **workload.subject.settings}
        if sharded := job.shards_sums(shard[1]):
            say("The sums are sharded too, so no checkpoint is saved; with --sums-device cpu one is.")
        try:
            info = workload.run(
                im.fisher,
                structure=job.structure,
                estimator=estimator,
                error=None if job.error == "none" else job.error,
                seed=job.seed,
                group=group,
                sums_device=job.sums_device,
                replicates=job.replicates,
                checkpoint=None if sharded else replace(checkpoint, settings=same),
            )
        except KeyboardInterrupt:
            if checkpoint.exists():
                say(f"The work so far is in {job.checkpoint}. Add --resume to go on.")
            raise
        if ranks:
            workload.counts = sum(ranks.gather(workload.counts), Counter[str]())
        with together():
            if shard[0] == 0:
                _write(job, info, workload)
        if not sharded:
            discard(checkpoint)
    if shard[0] == 0:
        files = {"output": job.output, "report": job.report}
        print_result(info, job.as_json, {"truncated": workload.counts[TRUNCATED], **files}, job.all_rows)


def _open_checkpoint(job: Job) -> im.Checkpoint:
    checkpoint = im.Checkpoint(job.checkpoint, every=job.checkpoint_every, keep=True)
    if job.resume is False:
        checkpoint.clear()
    elif job.resume:
        say(f"Resuming from {job.checkpoint}." if checkpoint.exists() else "No checkpoint: starting afresh.")
    elif checkpoint.exists():
        raise im.CheckpointError(
            f"{job.checkpoint} holds an unfinished run.\nGo on with --resume, or discard it with --restart."
        )
    return checkpoint


@contextmanager
def _launched(device: torch.device) -> Iterator["dist.ProcessGroup | None"]:
    """The group that torchrun describes in the environment, if it does."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        yield None
        return
    stdout = os.dup(1)
    os.dup2(2, 1)  # some releases of gloo greet on standard output, which would spoil --json
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    yield dist.group.WORLD
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone


def _write(job: Job, info: im.Metric, workload: Workload) -> None:
    notes, remarks = list(workload.notes()), workload.data.reader.remarks
    settings = workload.settings | ({"how it was read": " ".join(remarks.values())} if remarks else {})
    info.provenance = replace(info.provenance.noting(*notes), settings=settings)
    for note in notes:
        say(note)
    info.save(job.output)
    if job.report:
        report(info, job.report, title=settings["model"])
    say(f"Wrote {job.output}{f' and {job.report}' if job.report else ''}.")

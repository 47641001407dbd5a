"""Compute a workload's Fisher information in one process or on several ranks, and record how.

This is the work of ``infometric fisher``, between loading the model and saving the result. "The sums" are the
running totals over examples from which the result is made.
"""

import json
import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from infometric.api import fisher
from infometric.core.provenance import ErrorMode
from infometric.core.wording import PYTHON, Option, Phrase, Vocabulary
from infometric.estimators.base import Estimator
from infometric.hf.batches import ExampleCounts
from infometric.hf.placement import place
from infometric.hf.workload import Workload
from infometric.metric.base import Metric
from infometric.run.checkpoint.format1 import SCRIPT_DIGEST
from infometric.run.checkpoint.options import Checkpoint
from infometric.run.identity import digest
from infometric.run.ranks import RankError, Ranks
from infometric.schedules.adaptive import Adaptive

logger = logging.getLogger(__name__)

_FLOAT32_BYTES = 4
_VERSION_KEYS = ("transformers_version", "peft_version")


@dataclass(frozen=True)
class JobResult:
    """What `FisherJob.run` gives.

    Attributes:
        info: The Fisher information, with the settings and notes on the data in its provenance.
        counts: How many examples were truncated or counted as zero, over all ranks.
        checkpointed: Whether the job used its checkpoint.
    """

    info: Metric
    counts: ExampleCounts
    checkpointed: bool


@dataclass(frozen=True, kw_only=True)
class FisherJob:
    """What to compute. The attributes that are not listed are the arguments of `infometric.fisher`.

    Attributes:
        checkpoint_required: Whether to keep the checkpoint even if that prevents sharding the sums.
        vocabulary: Whether the result's notes write options as in Python or as on the command line.
    """

    structure: str
    estimator: Estimator | Adaptive
    error: ErrorMode
    seed: int
    sums_device: str | None
    replicates: int | None
    checkpoint: Checkpoint
    checkpoint_required: bool
    progress: bool | None = None
    vocabulary: Vocabulary = PYTHON

    def run(self, workload: Workload, device: torch.device, group: "dist.ProcessGroup | None") -> JobResult:
        """Place the model on ``device`` and compute. With a ``group``, every rank makes this call."""
        ranks = None if group is None else Ranks(group, device)
        world_size = 1 if ranks is None else ranks.size
        batches = workload.batches(0 if ranks is None else ranks.rank, world_size)

        shards_sums = workload.model_options.shard and world_size > 1 and self._can_shard_sums()
        sum_bytes = self._sum_bytes() / (world_size if shards_sums else 1)
        with nullcontext() if ranks is None else ranks.working():
            placement = place(workload, batches, device, ranks=world_size, sum_bytes=sum_bytes)
        if ranks is not None:
            _check_same_data(workload, ranks)

        checkpoint = None
        if shards_sums:
            option = Option("sums_device", "cpu")
            logger.info(
                Phrase(
                    "The sums are sharded too, so no checkpoint is saved; with {option} one is.",
                    option=option,
                )
            )
        else:
            checkpoint = replace(self.checkpoint, settings=_checkpoint_settings(workload))

        info = workload.run(
            fisher,
            batches,
            structure=self.structure,
            estimator=self.estimator,
            error=self.error,
            seed=self.seed,
            progress=self.progress,
            group=group,
            checkpoint=checkpoint,
            sums_device=self.sums_device,
            replicates=self.replicates,
        )

        counts = batches.counts
        if ranks is not None:
            counts = sum(ranks.gather(counts), ExampleCounts())
        self._record(info, workload, placement, counts)
        return JobResult(info, counts, checkpointed=checkpoint is not None)

    def _can_shard_sums(self) -> bool:
        """Whether each rank may keep only a part of the sums, which a checkpoint then cannot save."""
        if self.structure != "diagonal" or isinstance(self.estimator, Adaptive):
            return False
        return not (self.checkpoint_required or self.sums_device or self.replicates)

    def _sum_bytes(self) -> int:
        """Roughly the bytes that unsharded sums take on the model's device, for each parameter element."""
        if self.structure == "margins" or self.sums_device:
            return 0
        copies = 1 if self.error is None else 2  # the second is for the error bars
        return _FLOAT32_BYTES * (copies + (self.replicates or 0))

    def _record(self, info: Metric, workload: Workload, placement: str, counts: ExampleCounts) -> None:
        """Add to the result's provenance how the model and the data were read."""
        settings = workload.settings(placement)
        if remarks := workload.data.records.reader.remarks:
            settings["how it was read"] = " ".join(remarks.values())

        notes = [self.vocabulary.spell(note) for note in counts.notes(workload.data.preprocessing.max_length)]
        for note in notes:
            logger.info(note)
        info.provenance = replace(info.provenance.noting(*notes), settings=settings)


def _check_same_data(workload: Workload, ranks: Ranks) -> None:
    records = workload.data.records
    if len(set(ranks.gather(records.digest))) > 1:
        raise RankError(
            f"The ranks find different contents in {records.reader.path}.\nGive all the same file."
        )


def _checkpoint_settings(workload: Workload) -> dict[str, str]:
    """What a resumed run must share with the first. Saved checkpoints hold these, so they must not change."""
    settings = {
        "data file": workload.data.records.digest,
        SCRIPT_DIGEST: digest(workload.definition),  # compared only with a checkpoint in the older format 1
        "batch size": str(workload.data_options.batch_size),
        **workload.data.preprocessing.to_settings(),
    }
    # A config is compared by value. A script may be edited, as long as its model behaves the same.
    if not workload.model_options.is_script:
        config = json.loads(workload.definition, object_hook=_without_versions)
        settings["model definition"] = digest(json.dumps(config, sort_keys=True))
    return settings


def _without_versions(config: dict[str, Any]) -> dict[str, Any]:
    """A config without the versions of the libraries, so that a run can be resumed after an upgrade."""
    return {key: value for key, value in config.items() if key not in _VERSION_KEYS}

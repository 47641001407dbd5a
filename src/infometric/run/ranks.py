"""Share a sweep, one pass over the data set, among the processes of a ``torch.distributed`` group.

Each rank sums over its own shard of the data, and the sums are added up at the end. Shards may differ in
length by hours, and a collective times out after minutes. So the ranks keep one tiny asynchronous all-reduce
of their status in flight, as a heartbeat. It tells a rank that has finished that the others are still
working, and tells all of them within a few batches when one has failed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from infometric.core.errors import ArgumentError, DataError, InfometricError
from infometric.core.provenance import ErrorMode
from infometric.run.identity import Identity, differences
from infometric.run.state import SweepState

T = TypeVar("T")


class RankError(InfometricError):
    """Another rank has failed or died, or the ranks do not run the same job."""


class Status(IntEnum):
    """The status of a rank. That of the group is the maximum over its ranks."""

    DONE = 0
    WORKING = 1
    FAILED = 2


class _Heartbeat(NamedTuple):
    """An all-reduce in flight, and the tensor in which it leaves the group's status."""

    work: Any
    status: Tensor


class _SumSpec(NamedTuple):
    """What a rank must know of another rank's running sum in order to add to it."""

    exponent: int  # the sum is stored divided by 2**exponent
    shape: torch.Size
    dtype: torch.dtype


class Ranks:
    """This process's communication with the other ranks of its group.

    Attributes:
        rank: This process's rank in the group.
        size: The number of ranks.
    """

    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise ArgumentError(
                f"group must be a process group that this process is in, not {group!r}.\n"
                "Call torch.distributed.init_process_group(), and pass torch.distributed.group.WORLD."
            )
        self.rank = group.rank()
        self.size = group.size()
        self._group = group
        self._device = torch.device("cpu") if "gloo" in dist.get_backend(group) else device
        self._heartbeat: _Heartbeat | None = None
        self._pending_error: RankError | None = None

    def gather(self, value: T) -> list[T]:
        """Every rank's ``value``, in the order of the ranks."""
        values = [value] * self.size
        with self._communicating():
            dist.all_gather_object(values, value, self._group)
        return values

    @contextmanager
    def working(self) -> Iterator[Callable[[], None]]:
        """The context for this rank's work. It yields a function to call between batches, for the heartbeat.

        On exit, it waits until all ranks are done, or raises a `RankError` if one has failed.
        """
        try:
            yield self._poll
        except RankError:
            raise
        except Exception as error:
            with suppress(RankError):
                self._wait_for_others(Status.FAILED, f"{type(error).__name__}: {error}")
            raise
        self._wait_for_others(Status.DONE)

    def all_reduce_state(self, state: SweepState) -> None:
        """Replace each rank's state by the sum of all their states.

        A rank may lack one of the running sums, or keep it with another exponent.
        """
        accumulator = state.accumulator
        local_specs = {
            key: _SumSpec(running.exponent, running.buffer.shape, running.buffer.dtype)
            for key, running in accumulator.sums.items()
        }
        gathered = self.gather((state.record(), accumulator.example_count, local_specs))
        records, example_counts, specs_by_rank = zip(*gathered, strict=True)
        state.restore(*records)

        totals = {}
        for key in dict.fromkeys(chain(*specs_by_rank)):  # in the same order on every rank
            specs = [rank_specs[key] for rank_specs in specs_by_rank if key in rank_specs]
            largest = max(specs, key=lambda spec: spec.exponent)
            running = accumulator.sum(key, largest.shape, largest.dtype)
            running.rescale(largest.exponent)

            total = running.collapse().to(self._device)
            with self._communicating():
                dist.all_reduce(total, group=self._group)
            running.buffer.copy_(total)
            totals[key] = running

        accumulator.sums = totals
        accumulator.example_count = sum(example_counts)

    def _poll(self) -> None:
        """Keep the heartbeat going, without waiting for any other rank.

        An error is raised only by the next call, so that a rank that got the same signal as one that has died
        can first save its checkpoint.
        """
        if self._pending_error:
            raise self._pending_error
        if self._heartbeat is None or self._heartbeat.work.is_completed():
            try:
                self._receive_status()
                self._send_status(Status.WORKING)
            except RankError as error:
                self._pending_error = error

    def _wait_for_others(self, status: Status, local_failure: str | None = None) -> None:
        """Report this rank's final status until all ranks are done or one has failed."""
        if self._pending_error:
            raise self._pending_error
        while self._receive_status(local_failure) != Status.DONE:
            self._send_status(status)

    def _send_status(self, status: Status) -> None:
        """Start the next heartbeat."""
        flag = torch.tensor([int(status)], device=self._device)
        with self._communicating():
            work = dist.all_reduce(flag, dist.ReduceOp.MAX, self._group, async_op=True)
        self._heartbeat = _Heartbeat(work, flag)

    def _receive_status(self, local_failure: str | None = None) -> Status:
        """Wait for the heartbeat in flight, and return the group's status. Raise if a rank has failed."""
        heartbeat = self._heartbeat
        if heartbeat is None:
            return Status.WORKING

        self._heartbeat = None
        with self._communicating():
            heartbeat.work.wait()
        status = Status(int(heartbeat.status))
        if status == Status.FAILED:
            raise self._gather_failure(local_failure)
        return status

    def _gather_failure(self, local_failure: str | None) -> RankError:
        """The error with the first failed rank's message. All ranks call this once they know of a failure."""
        failures = self.gather(local_failure)
        rank = next(rank for rank, failure in enumerate(failures) if failure)
        return RankError(f"Rank {rank} failed with {failures[rank]}")

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        """The context for a collective: it selects this rank's GPU, and explains a lost connection."""
        try:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise RankError(
                f"Rank {self.rank} lost contact with another rank, which has probably died "
                f"({cause}).\nLook at that rank's output; with a checkpoint, resume."
            ) from error


def check_same_job(identities: list[Identity]) -> tuple[str, ...]:
    """Raise an error if the ranks' sums would not belong together. Return any notes for the result."""
    differing: set[str] = set()
    for identity in identities:
        differing.update(differences(identities[0], identity))
    if not differing:
        return ()

    serious = differing - {"model buffers"}  # DistributedDataParallel leaves those one step apart
    if serious:
        raise RankError(
            f"The ranks do not run the same job. What differs: {'; '.join(sorted(serious))}.\n"
            "Give every rank the same weights and arguments, and a shard of the data of its own."
        )
    return ("The ranks' models differ in their buffers, and each used its own.",)


def check_data_is_sharded(first_batches: list[list[str]], error: ErrorMode) -> tuple[str, ...]:
    """Detect data that was not sharded among the ranks. Return any notes for the result.

    Args:
        first_batches: For each rank, a list of the digest of its first batch; empty if it had no data.
        error: What the error bars measure. For a population, repeated examples are an error.
    """
    digests = list(chain.from_iterable(first_batches))
    if len(set(digests)) == len(digests):
        return ()

    cause = "Several ranks began with the same batch, so examples seem to be counted more than once"
    if error == "population":
        raise DataError(
            f"{cause}, which would make the error bars too small.\n"
            "Give each rank its own shard, as in batches[rank::size]."
        )
    return (f"{cause}. Give each rank its own shard.",)

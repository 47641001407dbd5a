"""Choose between a Triton kernel and its *reference*, the PyTorch code that computes the same.

A kernel is compiled on the user's machine, by their version of Triton and for their GPU. So a run trusts each
*variant* of a kernel, such as that for one dtype, only after comparing it with the reference on real inputs.
One that disagrees or does not compile gives way to the reference for the rest of the run.

Kernels import Triton, which is slow and optional, so they are imported inside the function that is run.
"""

import importlib.util
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

ResultT = TypeVar("ResultT", bound=Tensor | Sequence[Tensor] | None)

_ACTIVE: ContextVar["Dispatcher | None"] = ContextVar("dispatcher", default=None)


class Dispatcher:
    """What one run has found out about the kernels.

    Attributes:
        notes: Why kernels gave way, for the result's reader.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._agrees: dict[tuple[str, str, torch.device], bool] = {}
        self._ran: dict[str, set[str]] = defaultdict(set)

    @property
    def ran(self) -> dict[str, str]:
        """For each kernel that had work, what did it: "triton", "interpreter" or "reference", joined by +."""
        return {name: "+".join(sorted(ways)) for name, ways in sorted(self._ran.items())}

    @contextmanager
    def active(self) -> Iterator[None]:
        """The context in which `dispatcher_for` finds this dispatcher. Outside one, no kernel runs."""
        is_disabled = os.environ.get("INFOMETRIC_TRITON") == "0"
        token = _ACTIVE.set(None if is_disabled else self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def run(
        self,
        name: str,
        variant: str,
        device: torch.device,
        kernel: Callable[..., ResultT],
        reference: Callable[..., ResultT],
        *,
        tolerance: float,
        sums: Sequence[Tensor] = (),
    ) -> ResultT:
        """Return ``kernel(*sums)``, or ``reference(*sums)`` if this variant of the kernel has given way.

        Args:
            name: The kernel's name in `ran`.
            variant: A description of all that makes the kernel compile differently.
            device: Where it runs.
            kernel: The function in Triton. If it raises, it must have left ``sums`` as they were.
            reference: The function in PyTorch.
            tolerance: The relative difference between the two that rounding can explain.
            sums: Tensors that the functions add to. For the comparison, they get zeros in their place.
        """
        key = (name, variant, device)
        expected = None if key in self._agrees else _trial(reference, sums)
        if expected is not None and not _can_judge_by(expected):
            return reference(*sums)

        if self._agrees.get(key, True):
            try:
                if expected is not None:
                    _compare(_trial(kernel, sums), expected, tolerance)
                    self._agrees[key] = True
                result = kernel(*sums)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's import, its compilers and the driver each have their own
                self._agrees[key] = False
                self._explain(f"The Triton kernel for {name} ({variant}) on {device}", error)
            else:
                self._ran[name].add("interpreter" if _is_interpreting() else "triton")
                return result

        self._ran[name].add("reference")
        return reference(*sums)

    def _explain(self, kernel: str, error: Exception) -> None:
        cause = str(error)
        if not isinstance(error, _DisagreementError):
            # A compiler's message names local files, so it is logged, and not saved with the result.
            logging.getLogger("infometric").info("%s failed: %s", kernel, cause)
            cause = f"failed with {type(error).__name__}"
        self.notes.append(f"{kernel} {cause}. PyTorch did its work instead, which costs only time.")


def dispatcher_for(device: torch.device) -> Dispatcher | None:
    """The current run's dispatcher, if Triton's kernels can run on ``device``."""
    if not (_is_interpreting() or _is_supported_gpu(device)):
        return None
    return _ACTIVE.get() if _has_triton() else None


class _DisagreementError(Exception):
    """A kernel's result is not that of its reference."""


def _trial(function: Callable[..., ResultT], sums: Sequence[Tensor]) -> list[Tensor]:
    """All that a function returns, and what it would add to the sums."""
    terms = [torch.zeros_like(total) for total in sums]
    result = function(*terms)
    if result is None:
        return terms
    return [*terms, result] if isinstance(result, Tensor) else [*terms, *result]


def _can_judge_by(expected: list[Tensor]) -> bool:
    """Whether a reference's results are finite and not all zero. If not, the comparison waits for others."""
    return 0 < _norms(expected).sum().item() < math.inf


def _compare(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    errors = _norms([found.sub_(wanted) for found, wanted in zip(actual, expected, strict=True)])
    worst = (errors / _norms(expected)).where(errors != 0, 0).max().item()
    if not worst <= tolerance:  # NaN fails too
        raise _DisagreementError(f"differed from its reference by {worst:.1e} of the result")


def _norms(tensors: list[Tensor]) -> Tensor:
    """Each tensor's largest magnitude, which shows one large error, and their sum, which shows many small."""
    norms = [torch.linalg.vector_norm(tensor, order) for tensor in tensors for order in (math.inf, 1)]
    return torch.stack(norms)


def _is_interpreting() -> bool:
    """Whether Triton is told to run its kernels in NumPy, on the tensors of any device."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "yes", "on", "y")


@cache
def _is_supported_gpu(device: torch.device) -> bool:
    """Whether a device is an NVIDIA GPU from Ampere on. The tiles are made for those alone."""
    if device.type != "cuda" or torch.version.cuda is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None

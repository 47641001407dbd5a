"""The optimizer's hyperparameters, their checks, and what they default to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self, cast

from infometric.core.errors import ArgumentError, check_choice, check_count
from infometric.core.structures import STRUCTURES, Training, structures_with
from infometric.metric.solvers import as_amount

LR = 0.1
_AVERAGING = 0.9


def defaults_of(structure: str) -> Training:
    """What suits a structure, if the optimizer can use it."""
    check_choice("structure", structure, structures_with("training"))
    return cast(Training, STRUCTURES[structure].training)


@dataclass(frozen=True)
class Settings:
    """One step's hyperparameters, checked and with the defaults filled in.

    Attributes:
        lr: The longest step on a minibatch.
        longest: The longest step of a line search on a loss that repeats.
        damping: The relative damping on a minibatch.
        first_damping: Where the adaptive damping starts.
        max_divergence: The trust region; None if it follows the model's uncertainty.
        averaging: What a step leaves of the running average.
        refresh: Steps between measurements.
    """

    lr: float
    longest: float
    damping: float
    first_damping: float
    max_divergence: float | None
    weight_decay: float
    averaging: float
    refresh: int

    @classmethod
    def of(cls, group: Mapping[str, Any], structure: str, size: int, closure: bool) -> Self:
        """Read a parameter group, which schedulers and users may change between steps."""
        usual, stored = defaults_of(structure), STRUCTURES[structure].blocks
        lr = as_amount("lr", group["lr"])
        damping, divergence = group["relative_damping"], group["max_divergence"]
        if damping is not None and not as_amount("relative_damping", damping):
            raise ArgumentError(
                "relative_damping must be positive.\nFor the pseudo-inverse, use im.optim.natural_direction."
            )
        if divergence is not None and not (isinstance(divergence, Real) and float(divergence) > 0):
            raise ArgumentError(f"max_divergence must be positive, or inf for no limit, not {divergence!r}.")
        averaging, refresh = group["averaging"], group["refresh"]
        if averaging is None:
            averaging = _AVERAGING if stored and not closure else 0.0
        if refresh is None:
            refresh = 1 if closure else usual.refresh
        check_count("refresh", refresh)
        if as_amount("averaging", averaging) >= 1:
            raise ArgumentError(f"averaging must be below 1, not {averaging!r}.")
        if not stored and (averaging or refresh > 1):
            raise ArgumentError(
                "An implicit metric stores no matrix to average or to use again.\n"
                'Leave out averaging and refresh, or use structure="kfac".'
            )
        scheduled = "initial_lr" in group or lr != LR
        return cls(
            lr=lr,
            longest=math.inf if group["default_lr"] and not scheduled else lr,
            damping=float(damping or usual.damping * math.sqrt(size)),
            first_damping=float(damping or 1e-3),
            max_divergence=None if divergence is None else float(divergence),
            weight_decay=as_amount("weight_decay", group["weight_decay"]),
            averaging=averaging,
            refresh=refresh,
        )

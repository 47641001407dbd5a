"""The hyperparameters of exact steps: their defaults, and the checks of the user's values.

A step subtracts a multiple of the *direction* ``(G + damping Id)^-1 gradient``. The *metric* ``G``, such as
the Fisher matrix, is measured on batches of data. Its *structure* is the form in which it is stored, such as
``"dense"`` or ``"kfac"``; an ``"implicit"`` one is not stored at all. A *relative* damping is a multiple of
the metric's mean eigenvalue.

Without a closure, a step has a fixed damping. With one, it does a line search, and adapts the damping to how
that went. It is on a *full batch* only if the closure's loss is also the same function as in the last step.
Every other step, with or without a closure, is on a *minibatch*.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from infometric.core.errors import ArgumentError, check_choice, check_count
from infometric.core.structures import STRUCTURES, OptimizerDefaults, structures_with
from infometric.metric.checks import as_nonnegative
from infometric.optim.groups import DEFAULT_LR, Groups, GroupSettings, check_shared_settings

_DEFAULT_AVERAGING = 0.9
_DEFAULT_INITIAL_DAMPING = 1e-3


def structure_defaults(structure: str) -> OptimizerDefaults:
    """The optimizer's defaults for a structure. Raises `ArgumentError` for one that it cannot use."""
    check_choice("structure", structure, structures_with("optimizer_defaults"))
    defaults = STRUCTURES[structure].optimizer_defaults
    assert defaults is not None
    return defaults


@dataclass(frozen=True)
class Hyperparameters:
    """One step's hyperparameters, checked and with the defaults filled in.

    Attributes:
        lr: The longest step on a minibatch, as a multiple of the direction.
        full_batch_lr: The longest step of a line search on a full batch; infinite unless the user set a rate.
        minibatch_damping: The relative damping on a minibatch; with a closure, a floor under the adapted one.
        initial_damping: The relative damping with a closure, before it has adapted.
        max_divergence: How far a step may change the model's predictions, as a KL divergence or a squared
            energy distance. None for the default, which depends on the kind of distribution predicted.
        weight_decay: The weight of the penalty on the parameters' squared norm.
        averaging: The factor by which each step decays the metric's running average.
        refresh: The most steps for which a measurement of the metric is used; 1 measures it at every step.
    """

    lr: float
    full_batch_lr: float
    minibatch_damping: float
    initial_damping: float
    max_divergence: float | None
    weight_decay: float
    averaging: float
    refresh: int

    def max_length(self, is_full_batch: bool) -> float:
        """The longest step, as a multiple of the direction."""
        return self.full_batch_lr if is_full_batch else self.lr

    @classmethod
    def from_groups(cls, groups: Groups, structure: str, parameter_count: int, has_closure: bool) -> Self:
        """Read the parameter groups. Of their rates and weight decays, this keeps the largest.

        The defaults depend on the metric's ``structure``, on whether the step has a closure, and on
        ``parameter_count``, the number of elements of all trained parameters.
        """
        defaults = structure_defaults(structure)

        check_shared_settings(groups)
        group = groups[0]
        settings = [GroupSettings.of(each) for each in groups]
        lr = max(each.lr for each in settings)

        damping = group["relative_damping"]
        if damping is not None and as_nonnegative("relative_damping", damping) == 0:
            raise ArgumentError(
                "relative_damping must be positive.\nFor the pseudo-inverse, use im.optim.natural_direction."
            )

        divergence = group["max_divergence"]
        if divergence is not None and not (isinstance(divergence, Real) and float(divergence) > 0):
            raise ArgumentError(f"max_divergence must be positive, or inf for no limit, not {divergence!r}.")

        # The square root is a rule of thumb, and not derived.
        default_damping = defaults.damping * math.sqrt(parameter_count)

        averaging, refresh = _averaging_and_refresh(group, structure, has_closure)
        return cls(
            lr=lr,
            full_batch_lr=math.inf if all(map(_has_default_lr, groups)) else lr,
            minibatch_damping=float(damping or default_damping),
            initial_damping=float(damping or _DEFAULT_INITIAL_DAMPING),
            max_divergence=None if divergence is None else float(divergence),
            weight_decay=max(each.weight_decay for each in settings),
            averaging=averaging,
            refresh=refresh,
        )


def _has_default_lr(group: Mapping[str, Any]) -> bool:
    is_scheduled = "initial_lr" in group or group["lr"] != DEFAULT_LR  # a torch scheduler adds that key
    return bool(group["default_lr"]) and not is_scheduled  # the key is True if no lr was given


def _averaging_and_refresh(group: Mapping[str, Any], structure: str, has_closure: bool) -> tuple[float, int]:
    """The two hyperparameters that let later steps reuse a measured metric. Both need it to be stored."""
    stores_matrix = bool(STRUCTURES[structure].blocks)

    refresh = group["refresh"]
    if refresh is None:
        refresh = 1 if has_closure else structure_defaults(structure).refresh
    check_count("refresh", refresh)

    averaging = group["averaging"]
    if averaging is None:
        averaging = _DEFAULT_AVERAGING if stores_matrix and not has_closure else 0.0
    if as_nonnegative("averaging", averaging) >= 1:
        raise ArgumentError(f"averaging must be below 1, not {averaging!r}.")

    if not stores_matrix and (averaging or refresh > 1):
        raise ArgumentError(
            "An implicit metric stores no matrix to average or to use again.\n"
            'Leave out averaging and refresh, or use structure="kfac".'
        )
    return averaging, refresh

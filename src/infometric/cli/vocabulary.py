"""The command's names for the library's estimators and options."""

import shlex
from typing import NamedTuple

from infometric.core.wording import Option, Vocabulary, either


class EstimatorChoice(NamedTuple):
    """A value of --estimator.

    Attributes:
        class_name: The estimator's class in `infometric`, by name so that torch need not be imported.
        argument_names: Maps each of the command's options that apply to it to the class's keyword argument.
    """

    class_name: str
    argument_names: dict[str, str]


ESTIMATORS = {
    "probe": EstimatorChoice("Probe", {"passes": "passes"}),
    "adaptive": EstimatorChoice("Adaptive", {"rtol": "rtol", "max_passes": "max_passes", "per": "per"}),
    "exact": EstimatorChoice("Exact", {"max_passes": "max_passes"}),
    "score": EstimatorChoice("Score", {"passes": "samples"}),
    "negative-hessian": EstimatorChoice("NegativeHessian", {"passes": "samples"}),
    "mixed": EstimatorChoice("Mixed", {"passes": "samples", "alpha": "alpha"}),
    "empirical": EstimatorChoice("Empirical", {}),
}


def flag(option: str) -> str:
    """The flag for an option's Python name, as in ``--max-length`` for ``max_length``."""
    return f"--{option.replace('_', '-')}"


def flags_for(estimator: object) -> str:
    """The flags that give an estimator, as in ``--estimator probe --passes 2``."""
    name = next(name for name, choice in ESTIMATORS.items() if choice.class_name == type(estimator).__name__)
    flags = [f"--estimator {name}"]
    for option, argument in ESTIMATORS[name].argument_names.items():
        flags.append(f"{flag(option)} {getattr(estimator, argument)}")
    return " ".join(flags)


def _as_flag(option: Option) -> str:
    if option.value is None or option.value is True:
        return flag(option.name)
    if option.value is False:
        return flag(f"no_{option.name}")
    if isinstance(option.value, list):
        return " ".join(f"{flag(option.name)} {shlex.quote(value)}" for value in option.value)
    if isinstance(option.value, tuple):
        return f"{flag(option.name)} {either(option.value)}"
    return f"{flag(option.name)} {option.value}"


#: Rewrites a library message (a `Phrase`; see `infometric.core.wording`) to name flags, not Python keywords.
COMMAND_LINE = Vocabulary(
    fixed={
        "probe": "--estimator probe",
        "exact": "--estimator exact",
        "score": "--estimator score",
        "samples": "--passes",
        "max_passes": "--max-passes",
        "no_limit": "--max-passes",
        "variance": "infometric advise",
        "params": "--params",
        "forward": "a module that wraps the model",
        "forward_with_mask": "a module that wraps the model",
        "select": "--params",
        "float64": "--dtype float64",
        "sums_device": "--sums-device cpu",
        "replicates": "--replicates 16",
        "damping": "--damping",
        "restart": "pass --restart",
        "give_labels": "Save them as y in a .npz file, or have your function add them",
        "other_model": "For any other model, build it in a Python file and name that, as in model.py:build.",
        "dataset_bars": "--error dataset",
        "population_bars": "--error population",
    },
    spell_option=_as_flag,
)

"""The library's names and remedies, in the command line's terms."""

import re
from collections.abc import Callable

# Each estimator's class, and the argument that each of its options gives.
ESTIMATORS: dict[str, tuple[str, dict[str, str]]] = {
    "probe": ("Probe", {"passes": "passes"}),
    "adaptive": ("Adaptive", {"rtol": "rtol", "max_passes": "max_passes"}),
    "exact": ("Exact", {"max_passes": "max_passes"}),
    "score": ("Score", {"passes": "samples"}),
    "negative-hessian": ("NegativeHessian", {"passes": "samples"}),
    "mixed": ("Mixed", {"passes": "samples", "alpha": "alpha"}),
    "empirical": ("Empirical", {}),
}
_NAMES = {kind: name for name, (kind, _) in ESTIMATORS.items()}


def flag(option: str) -> str:
    """An option as it is typed."""
    return f"--{option.replace('_', '-')}"


def _estimator(call: re.Match[str]) -> str:
    name, given = _NAMES[call[1]], dict(re.findall(r"(\w+)=([\d.e-]+)", call[2]))
    options = [f"{flag(option)} {given[own]}" for option, own in ESTIMATORS[name][1].items() if own in given]
    return " ".join([f"--estimator {name}", *options])


def _choices(argument: re.Match[str]) -> str:
    return f"--{argument[1]} {argument[2]}".replace('"', "")


_REWRITES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"im\.Exact\(max_passes=None\)|(?<!\()max_passes=None": "--max-passes",
    r"Give batches as .*im\.Empirical\(.*": "Save them as y in a .npz file, or have your function add them.",
    rf"(?:the estimator )?im\.({'|'.join(_NAMES)})\(([^()]*)\)": _estimator,
    r"im\.variance\(\)": "infometric advise",
    r"\b([Mm]ore) samples\b": r"\1 --passes",
    r'\berror="\w+" \((--error \w+)\)': r"\1",
    r'\b(structure|error)=("\w+"(?:(?:, | or )"\w+")*)': _choices,
    r"\bparams=\[([^\]]*)\]": r"--params \1",
    r"\bmax_passes\b(?!=)": "--max-passes",
    r"model\.double\(\)": "--dtype float64",
    r"\bdamping=\.\.\.": "--damping",
    r"\bforward=(\.\.\.|lambda model, batch: (\.\.\.|\(.*?\)))": "a module that wraps the model",
}


def in_options(message: str) -> str:
    """A message of the library, naming options where it named Python arguments.

    >>> in_options('Use structure="kfac", or im.Score(samples=3).')
    'Use --structure kfac, or --estimator score --passes 3.'
    """
    for pattern, rewrite in _REWRITES.items():
        message = re.sub(pattern, rewrite, message)
    return message

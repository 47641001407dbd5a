"""The command's words for the library's estimators and settings, and for a model's heads."""

from typing import Any

from infometric.core.wording import Option, Vocabulary, either

# Each estimator's class, and the argument that each of its options gives.
ESTIMATORS: dict[str, tuple[str, dict[str, str]]] = {
    "probe": ("Probe", {"passes": "passes"}),
    "adaptive": ("Adaptive", {"rtol": "rtol", "max_passes": "max_passes", "per": "per"}),
    "exact": ("Exact", {"max_passes": "max_passes"}),
    "score": ("Score", {"passes": "samples"}),
    "negative-hessian": ("NegativeHessian", {"passes": "samples"}),
    "mixed": ("Mixed", {"passes": "samples", "alpha": "alpha"}),
    "empirical": ("Empirical", {}),
}

# Each head, in the order in which a config is tried for them, and the end of the name of its Auto class.
HEADS = {
    "masked-lm": "MaskedLM",
    "causal-lm": "CausalLM",
    "text-classification": "SequenceClassification",
    "token-classification": "TokenClassification",
    "image-classification": "ImageClassification",
    "seq2seq": "Seq2SeqLM",
    "question-answering": "QuestionAnswering",
}


def _as_flag(option: Option) -> str:
    if option.value is None or option.value is True:
        return flag(option.name)
    if option.value is False:
        return flag(f"no_{option.name}")
    if isinstance(option.value, tuple):
        return f"{flag(option.name)} {either(option.value)}"
    return f"{flag(option.name)} {option.value}"


OPTIONS = Vocabulary(
    {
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
        "give_labels": "Save them as y in a .npz file, or have your function add them",
        "other_model": "For any other model, build it in a Python file and name that, as in model.py:build.",
        "dataset_bars": "--error dataset",
        "population_bars": "--error population",
    },
    _as_flag,
)


def flag(option: str) -> str:
    """An option as it is typed."""
    return f"--{option.replace('_', '-')}"


def options_for(estimator: Any) -> str:
    """The options that give an estimator."""
    name = next(name for name, (kind, _) in ESTIMATORS.items() if kind == type(estimator).__name__)
    given = {option: getattr(estimator, own) for option, own in ESTIMATORS[name][1].items()}
    return " ".join([f"--estimator {name}", *(f"{flag(option)} {value}" for option, value in given.items())])

"""Find a Hugging Face model's head (its task, such as "causal-lm") in the tables of the Auto classes."""

from collections.abc import Collection
from typing import Any

from infometric.core.errors import ModelError
from infometric.core.extras import require
from infometric.core.wording import Option, Phrase
from infometric.hf.options import HEADS, LANGUAGE_MODEL_HEADS

# For each head, the table that maps a config's model_type to the names of the classes with that head.
_TABLES = {
    "masked-lm": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "causal-lm": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "text-classification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "token-classification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "image-classification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "question-answering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
}


def head_of_config(config: Any, model_name: str) -> str:
    """The head of the architecture that a saved config names."""
    architectures = set(config.architectures or ())
    if heads := _matching_heads(config, architectures):
        return heads[0]
    raise _unknown_head(model_name, ", ".join(architectures) or "model of no stated architecture")


def head_of_model(model: Any, model_name: str, requested: str | None) -> str:
    """The head of a loaded model, with or without an adapter. A ``requested`` head must not contradict it."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    architecture = type(model).__name__
    heads = _matching_heads(model.config, [cls.__name__ for cls in type(model).__mro__])

    if requested is None:
        if not heads:
            raise _unknown_head(model_name, architecture)
        return heads[0]

    # A class that the tables do not list is taken at the caller's word, unless it has no head at all.
    headless = model.base_model is model
    if requested not in heads and (heads or headless):
        raise ModelError(
            f"{model_name} is a {architecture}, which has no {requested} head.\n"
            f"Load it with AutoModelFor{HEADS[requested]}."
        )
    return requested


def _matching_heads(config: Any, class_names: Collection[str]) -> list[str]:
    """The heads whose Auto class loads this config as one of the named classes."""
    tables = require("transformers.models.auto.modeling_auto", "hf", "A Hugging Face model")
    heads = []
    for head, auto_suffix in HEADS.items():
        # BART's class for translation is also its masked language model.
        if head in LANGUAGE_MODEL_HEADS and getattr(config, "is_encoder_decoder", False):
            continue

        listed = getattr(tables, _TABLES[head]).get(config.model_type, ())
        classes = {listed} if isinstance(listed, str) else set(listed)
        remote_class = getattr(config, "auto_map", {}).get(f"AutoModelFor{auto_suffix}")
        if isinstance(remote_class, str):  # as in "modeling_custom.CustomForCausalLM"
            classes.add(remote_class.rpartition(".")[2])

        if not classes.isdisjoint(class_names):
            heads.append(head)
    return heads


def _unknown_head(model_name: str, architecture: str) -> ModelError:
    return ModelError(
        f"{model_name} is a {architecture}, and not one of: {', '.join(HEADS)}.",
        remedy=Phrase("If it has such a head, name it with {option}. {other_model}", option=Option("head")),
    )

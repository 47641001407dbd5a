"""Find a Hugging Face model's head (its task, such as "causal-lm") in the tables of the Auto classes."""

from collections.abc import Collection
from typing import Any

import torch

from infometric.core.errors import ModelError
from infometric.core.extras import require
from infometric.core.wording import Option, Phrase
from infometric.hf.options import HEADS, LANGUAGE_MODEL_HEADS
from infometric.model.text_batch import sees_later_tokens

_VISION_LANGUAGE = "AutoModelForImageTextToText"
_CAUSAL_LM = "AutoModelForCausalLM"
_AUTO_MODULE = "transformers.models.auto.modeling_auto"
_ROUNDING = 0.02  # of a real change in the logits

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


def auto_class_name(config: Any, head: str, *, whole: bool = False) -> str:
    """The Auto class that loads a config with a head. A vision-language model counts as a causal one.

    ``AutoModelForCausalLM`` loads only the language model of some of those. With ``whole``, it is not used.
    """
    tables = require(_AUTO_MODULE, "hf", "A Hugging Face model")
    remote_classes = getattr(config, "auto_map", {})
    is_causal = config.model_type in getattr(tables, _TABLES["causal-lm"]) or _CAUSAL_LM in remote_classes
    if head == "causal-lm" and _vision_language_class(config) and (whole or not is_causal):
        return _VISION_LANGUAGE
    return f"AutoModelFor{HEADS[head]}"


def check_predicts_next_token(model: Any, model_name: str) -> None:
    """Refuse a model whose tokens see those after them, as BERT's and PaliGemma's prompts do."""
    config = model.config.get_text_config()
    if config is model.config:
        if sees_later_tokens(model):
            raise ModelError(
                f"In {model_name}, the tokens of a text see those after them, so it does not predict them.",
                remedy="Use the head that it was trained with, or set is_decoder in its config.",
            )
        return

    token = config.vocab_size // 2
    input_ids = torch.tensor([[token, token], [token, token + 1]], device=model.device)
    try:
        with torch.no_grad():
            logits = model(input_ids=input_ids).logits[:, -2:].float()
    except Exception:  # it may run only on a GPU; otherwise the run itself explains the error
        return
    first_change, last_change = (logits[0] - logits[1]).norm(dim=-1)
    if first_change > _ROUNDING * last_change:
        raise ModelError(
            f"In {model_name}, the tokens of a text see those after them, so it does not predict them.",
            remedy="Make its batches with its processor, and call im.fisher.",
        )


def _vision_language_class(config: Any) -> str | None:
    """The name of the class that continues a text with images in it, if the config has one."""
    if getattr(config, "is_encoder_decoder", False):
        return None
    if isinstance(remote_class := getattr(config, "auto_map", {}).get(_VISION_LANGUAGE), str):
        return remote_class.rpartition(".")[2]
    table = require(_AUTO_MODULE, "hf", "A Hugging Face model").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    name: str | None = table.get(config.model_type)
    return name


def _matching_heads(config: Any, class_names: Collection[str]) -> list[str]:
    """The heads whose Auto class loads this config as one of the named classes."""
    tables = require(_AUTO_MODULE, "hf", "A Hugging Face model")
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
        if head == "causal-lm" and (vision_class := _vision_language_class(config)):
            classes.add(vision_class)

        if not classes.isdisjoint(class_names):
            heads.append(head)
    return heads


def _unknown_head(model_name: str, architecture: str) -> ModelError:
    return ModelError(
        f"{model_name} is a {architecture}, and not one of: {', '.join(HEADS)}.",
        remedy=Phrase("If it has such a head, name it with {option}. {other_model}", option=Option("head")),
    )

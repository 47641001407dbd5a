"""Text on its way to a model: the batches of `infometric.text_batches`, and text that was never tokenized."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from infometric.core.errors import DataError, ModelError
from infometric.model.conventions import ModelConventions
from infometric.model.uncut_texts import UncutTexts

TOKENIZE_FIRST = "For a causal language model, give im.text_batches(data, tokenizer) as the data."


class TextBatch(dict[str, Tensor]):
    """A batch for a causal language model: ``input_ids``, ``attention_mask`` and ``labels``.

    Each is ``(examples, tokens)``. Label t is token t, and is predicted by the model's output at t - 1,
    unless the batch `has_saved_labels`. Having a class of its own lets a run refuse any other model, even if
    the user has put the batches in a list.

    Attributes:
        notes: What the result must say about the data that the batch is from, such as its truncation.
        has_saved_labels: Whether the data came with the labels. They were then made for the model's own loss.
        skipped: For each example, how many empty rows of the data were left out just before it.
        uncut: The size of all the data's texts, unless the user has limited it.
    """

    notes: tuple[str, ...] = ()
    has_saved_labels: bool = False
    skipped: tuple[int, ...] = ()
    uncut: UncutTexts | None = None

    def conventions_for(self, conventions: ModelConventions) -> ModelConventions:
        """How a model's outputs align with this batch's labels.

        Output t of a causal model goes with label t + 1, even if the model's own loss does not shift labels.
        Labels that came with the data keep the model's own convention.
        """
        if self.has_saved_labels:
            return conventions
        return replace(conventions, shifts_labels=conventions.is_causal)


def not_causal_error(model: object) -> ModelError:
    """The error for a `TextBatch` given to a model that is not known to predict the next token."""
    return ModelError(
        "im.text_batches makes batches for a causal language model of transformers, and "
        f"{type(model).__name__} is not one.\n"
        "For a classifier or a masked language model, call the tokenizer yourself, or use the command "
        "infometric fisher. If this model does predict the next token, pass a forward function that returns "
        'its logits with the positions that count: (logits[:, :-1], batch["labels"][:, 1:] != -100).'
    )


def sees_later_tokens(model: Any) -> bool:
    """Whether a model's config lets tokens attend to those after them, as PaliGemma's and BERT's do."""
    config = _text_config(model)
    if getattr(config, "is_decoder", True) is False:  # which some configs have, though no layer reads it
        return any(getattr(module, "is_decoder", True) is False for module in model.modules())
    return getattr(config, "use_bidirectional_attention", None) is True


def max_positions(model: Any) -> float:
    """The most tokens that a model's config allows, or infinity. A learnt prompt uses up some positions."""
    positions: int = getattr(_text_config(model), "max_position_embeddings", None) or 0
    if positions <= 0:
        return math.inf
    peft_config = getattr(model, "active_peft_config", None)
    prompt_length: int = getattr(peft_config, "num_virtual_tokens", None) or 0
    return positions - prompt_length


def _text_config(model: Any) -> Any:
    config = getattr(model, "config", None)
    return config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config


def check_fits(batch: TextBatch, model: object) -> None:
    """Raise if a batch has ids or lengths beyond the limits in a model's config, to explain why it failed.

    This is not checked in advance, since many models do run beyond their ``max_position_embeddings``.
    """
    input_ids = batch["input_ids"]

    largest_id = int(input_ids.max())
    vocabulary_size = getattr(_text_config(model), "vocab_size", None)
    if vocabulary_size and largest_id >= vocabulary_size:
        raise DataError(
            f"The model failed on the token id {largest_id:,}, which is not among its {vocabulary_size:,}.\n"
            "Use the model's own tokenizer."
        )

    context = max_positions(model)
    if input_ids.shape[1] > context:
        raise DataError(
            f"The model failed on {input_ids.shape[1]:,} tokens, and its context is {context:,}.\n"
            f"Give im.text_batches max_length={context} or less."
        )


def untokenized_error() -> DataError:
    """The error for data that could not be run, and for which `is_untokenized` holds."""
    return DataError(
        f"The data holds text, and the model takes tensors.\n{TOKENIZE_FIRST} For another model, tokenize it "
        "yourself, beforehand or in forward=lambda model, batch: ..."
    )


def is_untokenized(batch: Any) -> bool:
    """Whether a batch or an example has strings, but no ``input_ids`` and no matrix that could be those."""
    leaves = _leaves(batch)
    has_text = any(isinstance(leaf, str) for leaf in leaves)
    has_matrix = any(isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 1 for leaf in leaves)
    has_input_ids = isinstance(batch, Mapping) and "input_ids" in batch
    return has_text and not has_matrix and not has_input_ids


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "UO":
        tree = tree.ravel().tolist()
    if isinstance(tree, list | tuple):
        return [leaf for child in tree for leaf in _leaves(child)]
    return [tree]

"""Find the weights whose rows stand for other tokens, or other classes, in one model than in another."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from infometric.core.errors import ModelError
from infometric.hf.pretrained import Pretrained

# Names that only keep a row free, for a fine-tune to give it a meaning.
_PLACEHOLDER = re.compile(
    r"LABEL_\d+|[<\[].*(reserved|unused|special_|placeholder|dummy).*[>\]]", re.IGNORECASE
)


class Conflict(NamedTuple):
    """Why the rows of some ``weights`` of the first model cannot be merged, and what would let them."""

    cause: str
    remedy: str
    weights: list[str]


def conflicts(sources: Sequence[Pretrained], models: Sequence[Any]) -> list[Conflict]:
    """The conflicts between the models' tokenizers, as far as they have any, and between their classes."""
    found = []
    tokens = {}
    for source in sources:
        with suppress(ModelError):
            tokens[source.name] = {index: token for token, index in source.tokenizer().get_vocab().items()}
    if cause := _first_difference("Token", tokens):
        remedy = "Give the models one tokenizer, with their embeddings' rows in its order."
        found.append(Conflict(cause, remedy, _token_weights(models[0])))

    classes = {
        source.name: model.config.id2label or {} for source, model in zip(sources, models, strict=True)
    }
    lowered = {
        name: {index: str(label).lower() for index, label in ids.items()} for name, ids in classes.items()
    }
    if cause := _first_difference("Class", lowered):
        remedy = (
            "If the classes are the same and in the same order, give them the same id2label in config.json."
        )
        found.append(Conflict(cause, remedy, _class_weights(models[0])))
    return found


def _first_difference(noun: str, tables: Mapping[str, Mapping[int, str]]) -> str | None:
    """A sentence on an id that has two meanings, or a meaning that has two ids. ``tables`` are by model."""
    meanings: dict[int, tuple[str, str]] = {}
    ids: dict[str, tuple[int, str]] = {}
    for model, table in tables.items():
        for index, meaning in sorted(table.items()):
            if _PLACEHOLDER.fullmatch(meaning):
                continue
            earlier, earlier_model = meanings.setdefault(index, (meaning, model))
            if earlier != meaning:
                return f"{noun} {index} is {earlier!r} in {earlier_model} and {meaning!r} in {model}."
            earlier_index, earlier_model = ids.setdefault(meaning, (index, model))
            if earlier_model != model and table.get(earlier_index) != meaning:
                return (
                    f"{noun} {meaning!r} is number {earlier_index} in {earlier_model} and {index} in {model}."
                )
    return None


def _token_weights(model: Any) -> list[str]:
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    indexed = {id(parameter) for layer in layers if layer is not None for parameter in layer.parameters()}
    return [name for name, weight in model.named_parameters(remove_duplicate=False) if id(weight) in indexed]


def _class_weights(model: Any) -> list[str]:
    """The weights outside the body that have a row for each class."""
    if model.can_generate():
        return []
    body = set(map(id, model.base_model.parameters()))
    return [
        name
        for name, weight in model.named_parameters()
        if id(weight) not in body and weight.shape[:1] == (model.config.num_labels,)
    ]

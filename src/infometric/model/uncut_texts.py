"""Check before a run that texts which nobody has cut fit the model, and that their batches fit the memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from infometric.core import compat
from infometric.core.errors import DataError, TooLargeError
from infometric.core.memory import format_bytes, free_memory
from infometric.core.wording import Option, Phrase

SAVED_ACTIVATIONS = 35  # elements that a transformer saves for each token, layer and hidden unit

_COPIES_OF_LOGITS = 2.25  # that a run holds at its peak
_MARGIN = 0.8  # the share of the free memory that a suggested batch takes
_SHORT = 512  # tokens; for texts up to this, the batch size is not questioned


@dataclass(frozen=True)
class UncutTexts:
    """The size of a data set's texts, where the user has not limited it.

    Attributes:
        longest: The tokens of the longest text.
        batch_tokens: The tokens of the largest batch, with its padding.
    """

    longest: int
    batch_tokens: int

    @classmethod
    def of(cls, batches: Iterable[Mapping[str, Tensor]]) -> Self:
        """Measure batches of tensors of the shape ``(examples, tokens)``."""
        longest = batch_tokens = 0
        for batch in batches:
            for tensor in batch.values():
                longest = max(longest, tensor.shape[-1] if tensor.ndim > 1 else 0)
                batch_tokens = max(batch_tokens, tensor.numel())
        return cls(longest, batch_tokens)

    def check_context(self, context: float) -> None:
        """Refuse texts of more tokens than the model takes."""
        if self.longest > context:
            raise DataError(
                f"A text has {self.longest:,} tokens, and the model takes {context:,}.\n"
                f"Split it, or cut it by giving im.text_batches max_length={context}."
            )

    def check_memory(self, model: Any, reserved: float = 0) -> None:
        """Refuse batches that would not fit beside ``reserved`` bytes. It takes a config to tell."""
        devices = {parameter.device for parameter in model.parameters()}
        has_config = hasattr(getattr(model, "config", None), "get_text_config")
        if self.longest <= _SHORT or not has_config or len(devices) != 1 or torch.device("meta") in devices:
            return

        bytes_per_token = _bytes_per_token(model)
        needed = self.batch_tokens * bytes_per_token
        free = max(free_memory(devices.pop()) - reserved, 0)
        if needed <= free:
            return

        tokens = int(_MARGIN * free / bytes_per_token)
        if tokens >= self.longest:
            remedy = Phrase("Use {option}.", option=Option("batch_size", tokens // self.longest))
        else:
            remedy = Phrase(
                "Use {batch_size}{checkpointing}, and split the texts or cut them with {max_length}.",
                checkpointing="" if _is_checkpointed(model) else " and activation checkpointing",
                batch_size=Option("batch_size", 1),
                max_length=Option("max_length", max(tokens // _SHORT, 1) * _SHORT),
            )
        raise TooLargeError(
            f"Texts have up to {self.longest:,} tokens, so a batch needs about {format_bytes(needed)}; "
            f"{format_bytes(free)} are free.",
            remedy=remedy,
        )


def _bytes_per_token(model: Any) -> float:
    """Roughly the memory that a token of a batch takes, in the activations and in the logits."""
    config = model.config.get_text_config()
    layers = getattr(config, "num_hidden_layers", 0)
    # Under activation checkpointing, each layer keeps its input, and one layer at a time keeps all.
    vectors = layers + SAVED_ACTIVATIONS if _is_checkpointed(model) else layers * SAVED_ACTIVATIONS
    elements: float = vectors * getattr(config, "hidden_size", 0)
    if hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None:
        elements += _COPIES_OF_LOGITS * getattr(config, "vocab_size", 0)

    sizes = (parameter.itemsize for parameter in model.parameters() if parameter.is_floating_point())
    return elements * int(next(sizes, 4))


def _is_checkpointed(model: nn.Module) -> bool:
    layers = filter(compat.is_checkpointing_layer, model.modules())
    return any(layer.gradient_checkpointing for layer in layers)

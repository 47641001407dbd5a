"""Labels, and which positions of a token-level output count: those that the model's loss would score."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from infometric.core.errors import ShapeError
from infometric.core.wording import Phrase
from infometric.model.batches import inputs_of

IGNORED = -100
LABEL_KEYS = ("labels", "label", "label_ids")


@dataclass(frozen=True)
class Scoring:
    """How a model's loss lines its outputs up with the tokens.

    Attributes:
        hugging_face: Whether it is a Hugging Face model.
        translates: Whether it is an encoder-decoder.
        causal: Whether position t predicts token t + 1.
        shifts_labels: Whether position t is scored by label t + 1.
    """

    hugging_face: bool
    translates: bool
    causal: bool
    shifts_labels: bool

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """For a model that may be, or wrap, one of Hugging Face."""
        config = next((m.config for m in model.modules() if _inherits(m, "GenerationMixin")), None)
        translates = bool(getattr(getattr(model, "config", config), "is_encoder_decoder", False))
        fills_in = getattr(config, "model_type", None) in ("flaubert", "xlm", "xlnet")
        causal = config is not None and not translates and not fills_in
        # The decoder of an encoder-decoder, such as BART's, takes labels that are shifted already.
        half = hasattr(config, "decoder_layers") or hasattr(config, "num_decoder_layers")
        return cls(_inherits(model, "PreTrainedModel"), translates, causal, causal and not half)

    def shifts(self, batch: Any, output: Tensor) -> bool:
        """Whether the labels are one step ahead of this output."""
        return self.shifts_labels and _per_token(batch, output)

    def mask(self, batch: Any, output: Tensor, places: torch.Size) -> Tensor | None:
        """A mask over the leading axes of ``places``, or None where every position counts.

        ``places`` is the shape of ``output`` without its event axes, which are last.
        """
        if len(places) < 2 or (output.ndim == 2 and self.hugging_face):
            return None
        labels = labels_of(batch)
        if labels is not None and labels.shape == places and _are_class_indices(labels, output):
            scored = labels != IGNORED
            return next_tokens(scored, False) if self.shifts(batch, output) else scored
        attended = self._attended(batch, output, places)
        if self.causal and _per_token(batch, output):
            attended = torch.ones(places[:2], dtype=torch.bool) if attended is None else attended
            return attended & next_tokens(attended, False)
        return attended

    def _attended(self, batch: Any, output: Tensor, places: torch.Size) -> Tensor | None:
        """The attention mask, if there is padding and it is about the output's axis 1."""
        key = "decoder_attention_mask" if self.translates else "attention_mask"
        mask = batch.get(key) if isinstance(batch, Mapping) else None
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.bool().all():
            return None
        lined_up = mask.shape == places[:2]
        if lined_up and output.ndim > 2:
            return mask.bool()
        if not lined_up and (output.ndim == 2 or places[1] == 1):
            return None  # an output for the whole sequence
        raise ShapeError(
            f"The batch is padded, but it is not clear how its attention mask {tuple(mask.shape)} lines up "
            f"with the output {tuple(output.shape)}.",
            remedy=Phrase("Say which positions count, even if all do, with {forward_with_mask}."),
        )


def labels_of(batch: Any) -> Tensor | None:
    """A mapping's ``labels``, or a tuple's second item."""
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    else:
        labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    return labels if isinstance(labels, Tensor) else None


def next_tokens(tokens: Tensor, fill: int) -> Tensor:
    """Move ``(examples, tokens)`` one step back, so that each position holds what it predicts."""
    return torch.cat([tokens[:, 1:], torch.full_like(tokens[:, :1], fill)], 1)


def _per_token(batch: Any, output: Tensor) -> bool:
    """Whether the output has a vector for each of the input's tokens."""
    tokens = inputs_of(batch)
    if isinstance(tokens, Mapping):
        tokens = tokens.get("input_ids", tokens.get("inputs_embeds"))
    return isinstance(tokens, Tensor) and output.ndim > 2 and tokens.shape[:2] == output.shape[:2]


def _are_class_indices(labels: Tensor, output: Tensor) -> bool:
    return output.ndim > labels.ndim and not labels.is_floating_point() and labels.dtype.is_signed


def _inherits(module: nn.Module, name: str) -> bool:
    """By name, so that transformers need not be installed."""
    return any(base.__name__ == name for base in type(module).__mro__)

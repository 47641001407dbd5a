"""Labels, and which positions of a token-level output count: those that the model's loss would score."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from infometric.core.errors import ShapeError

IGNORED = -100
LABEL_KEYS = ("labels", "label", "label_ids")


def is_causal(model: nn.Module) -> bool:
    """Whether the model is, or wraps, a Hugging Face decoder-only language model."""
    for module in model.modules():
        if _inherits(module, "GenerationMixin"):
            return not getattr(module.config, "is_encoder_decoder", False)
    return False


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


def scored_positions(
    model: nn.Module, batch: Any, output: Tensor, places: torch.Size, causal: bool, strict: bool
) -> Tensor | None:
    """A mask over the leading axes of ``places``, or None where every position counts.

    Args:
        model: The model.
        batch: What it was called on.
        output: What it returned, with the event axes last.
        places: The output's shape without those axes.
        causal: Whether position t predicts token t + 1.
        strict: Whether to refuse padding that does not line up with the output. A ``forward`` of the
            user's own may have dealt with it.
    """
    if len(places) < 2 or (output.ndim == 2 and _inherits(model, "PreTrainedModel")):
        return None
    labels = labels_of(batch)
    if labels is not None and labels.shape == places and _are_class_indices(labels, output):
        scored = labels != IGNORED
        return next_tokens(scored, False) if causal else scored
    attended = _attention_mask(model, batch)
    if attended is None or (attended.shape != places[:2] and attended.all()):
        attended = torch.ones(places[:2], dtype=torch.bool) if causal else None
    elif output.ndim == 2 and attended.shape != places:
        return None  # several targets for the whole sequence
    elif attended.shape != places[:2] or (output.ndim == 2 and not attended.all()):
        if strict:
            raise ShapeError(
                f"The batch is padded, but it is not clear how its attention mask {tuple(attended.shape)} "
                f"lines up with the output {tuple(output.shape)}.\nSay which positions count with "
                "forward=lambda model, batch: (output, mask)."
            )
        return None
    return attended & next_tokens(attended, False) if causal and attended is not None else attended


def _are_class_indices(labels: Tensor, output: Tensor) -> bool:
    return output.ndim > labels.ndim and not labels.is_floating_point() and labels.dtype.is_signed


def _attention_mask(model: nn.Module, batch: Any) -> Tensor | None:
    translates = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    key = "decoder_attention_mask" if translates else "attention_mask"
    mask = batch.get(key) if isinstance(batch, Mapping) else None
    return mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _inherits(module: nn.Module, name: str) -> bool:
    """By name, so that transformers need not be installed."""
    return any(base.__name__ == name for base in type(module).__mro__)

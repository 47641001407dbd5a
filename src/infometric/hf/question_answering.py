"""The forward function for extractive question answering, whose models have two outputs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def answer_spans(model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Logits ``(examples, 2, tokens)`` of where the answer starts and ends, and a mask ``(examples, 2)``.

    The mask is all true, because both predictions count. Padding gets the logit -inf, so that an example's
    result does not depend on its batch.
    """
    output = model(**batch)
    logits = torch.stack([output.start_logits, output.end_logits], 1)
    if "attention_mask" in batch:
        logits = logits.masked_fill(batch["attention_mask"][:, None] == 0, -torch.inf)
    return logits, torch.ones_like(logits[..., 0], dtype=torch.bool)

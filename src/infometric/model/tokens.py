"""Which positions of a token-level output count: those that the model's loss would score."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from infometric.core.errors import DataError, ShapeError
from infometric.core.wording import Phrase
from infometric.model.roles import (
    ANSWER_KEYS,
    LABEL_KEYS,
    NEXT_LABELS,
    Labelling,
    Roles,
    are_indices,
    realigned,
    seems_padding,
    tensor_at,
)
from infometric.model.roles import IGNORED as IGNORED
from infometric.model.validation import Notes

_SAY_WHICH = Phrase("Say which positions count, even if all do, with {forward_with_mask}.")
_UNUSED = Phrase(
    "The batch's labels or masks are about its input tokens, but the output has another length, so they did "
    "not choose the positions that count. {remedy}",
    remedy=_SAY_WHICH,
)
_ASSUMED_CAUSAL = Phrase(
    "The batch marks an answer's tokens, and each is taken to be predicted by the position before it. "
    "{remedy}",
    remedy=_SAY_WHICH,
)
_MASK_AS_LABELS = Phrase(
    "The batch's second item looks like a mask, but is read as labels, so masked positions count too. "
    "{remedy}",
    remedy=_SAY_WHICH,
)


@dataclass(frozen=True)
class Scoring:
    """How a model's loss lines its outputs up with the tokens.

    Attributes:
        hugging_face: Whether it is a Hugging Face model, with or without adapters.
        translates: Whether it is an encoder-decoder.
        causal: Whether position t predicts token t + 1.
        shifts_labels: Whether position t is scored by label t + 1.
        may_tag: Whether it may give each token one of a few classes.
        pad: The token that pads its inputs, if known.
        virtual: How many tokens prompt tuning puts before the input.
    """

    hugging_face: bool
    translates: bool
    causal: bool
    shifts_labels: bool
    may_tag: bool
    pad: int | None
    virtual: int

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """For a model that may be, or wrap, one of Hugging Face."""
        config = next((m.config for m in model.modules() if _inherits(m, "GenerationMixin")), None)
        translates = bool(getattr(getattr(model, "config", config), "is_encoder_decoder", False))
        fills_in = getattr(config, "model_type", None) in ("flaubert", "xlm", "xlnet")
        causal = config is not None and not translates and not fills_in
        # The decoder of an encoder-decoder, such as BART's, takes labels that are shifted already.
        half = hasattr(config, "decoder_layers") or hasattr(config, "num_decoder_layers")
        inner: Any = next((m for m in model.modules() if _inherits(m, "PreTrainedModel")), None)
        adapted: Any = next((m for m in model.modules() if _inherits(m, "PeftModel")), None)
        hugging_face = model is inner or (model is adapted and inner is not None)
        plain = config is not None or type(inner).__name__.endswith(("MaskedLM", "SequenceClassification"))
        return cls(
            hugging_face,
            translates,
            causal,
            causal and not half,
            may_tag=not (hugging_face and plain),
            pad=getattr(getattr(inner, "config", None), "pad_token_id", None),
            virtual=getattr(getattr(adapted, "active_peft_config", None), "num_virtual_tokens", None) or 0,
        )

    def roles(self, batch: Any) -> Roles:
        """What each item of a batch is to this model."""
        if isinstance(batch, Mapping):
            return Roles.of_mapping(batch, "decoder_attention_mask" if self.translates else "attention_mask")
        roles = Roles.of_tuple(batch, self.may_tag, self.pad)
        return replace(roles, attention=None) if self.translates else roles

    def keywords(self, batch: Any, roles: Roles, takes: Callable[[str], bool]) -> dict[str, Any]:
        """What the model gets by name: a mapping without its labels, or a tuple's mask.

        ``takes`` says whether its ``forward`` has a use for an argument of some name.
        """
        if isinstance(batch, Mapping):
            withheld = {*LABEL_KEYS, *(key for key in (NEXT_LABELS, *ANSWER_KEYS) if not takes(key))}
            if self.translates and "decoder_input_ids" not in batch:
                withheld.remove("labels")  # the decoder makes its inputs of them
            return {key: value for key, value in batch.items() if key not in withheld}
        if roles.strays and not self.may_tag:
            raise _stray(roles.strays[0])
        return (
            {"attention_mask": roles.attention}
            if roles.attention is not None and takes("attention_mask")
            else {}
        )

    def labelling(self, roles: Roles, output: Tensor) -> Labelling:
        """How the batch's labels go with this output."""
        at, virtual = roles.labels_at, self._virtual(roles, output)
        shifted = self.shifts_labels and virtual is not None
        if at is None and shifted and roles.answers is not None:
            at = "input_ids"
        return Labelling(at, shifted, virtual or 0)

    def mask(
        self, batch: Any, roles: Roles, output: Tensor, places: torch.Size, notes: Notes
    ) -> Tensor | None:
        """A mask over the leading axes of ``places``, or None where every position counts.

        ``places`` is the shape of ``output`` without its event axes, which are last.
        """
        if len(places) < 2 or (output.ndim == 2 and self.hugging_face):
            return None
        self._question_labels(batch, roles, output, notes)
        labels = tensor_at(batch, roles.labels_at)
        if labels is not None and are_indices(labels) and output.ndim > labels.ndim:
            if not isinstance(batch, Mapping) and labels.shape == getattr(roles.attention, "shape", None):
                labels = labels.where(cast(Tensor, roles.attention).to(labels.device) != 0, IGNORED)
            lined_up = self.labelling(roles, output).line_up(labels, batch, places[1])
            if lined_up.shape == places:
                return self._within_answers(lined_up != IGNORED, roles, output, notes, labelled=True)
            _doubt_unused(labels != IGNORED, roles, output, notes)
        attended, virtual = self._attended(batch, roles, output, places), self._virtual(roles, output)
        if virtual is not None and (virtual or self.causal):
            if attended is None:
                attended = torch.ones(places[0], places[1] - virtual, dtype=torch.bool, device="cpu")
            predicted = realigned(attended, False, virtual, self.causal)
            attended = realigned(attended, True, virtual, False) & predicted
        return self._within_answers(attended, roles, output, notes, labelled=False)

    def _virtual(self, roles: Roles, output: Tensor) -> int | None:
        """How many vectors the output has before one for each token; None if it has no such."""
        if (
            roles.tokens is None
            or output.ndim < 3
            or roles.tokens.ndim < 2
            or len(roles.tokens) != len(output)
        ):
            return None
        extra = output.shape[1] - roles.tokens.shape[1]
        return extra if extra == 0 or (extra == self.virtual and not self.translates) else None

    def _question_labels(self, batch: Any, roles: Roles, output: Tensor, notes: Notes) -> None:
        """Object to an item of a tuple that is taken for the tokens' labels, but looks like a mask."""
        at, classes = roles.labels_at, output.shape[-1] if output.ndim > 2 else 1
        if not isinstance(at, int) or roles.tokens is None:
            return
        if at in roles.strays and classes > 2 and self._virtual(roles, output) is not None:
            if not self.may_tag:
                raise _stray(at)
            if at == 1:
                notes.warn_once(_MASK_AS_LABELS)
        elif (
            at == 1
            and output.shape[:2] == roles.tokens.shape[:2]
            and seems_padding(batch, roles.tokens, classes)
        ):
            notes.warn_once(_MASK_AS_LABELS)

    def _attended(self, batch: Any, roles: Roles, output: Tensor, places: torch.Size) -> Tensor | None:
        """The attention mask, if there is padding and it is about the output's axis 1."""
        mask = roles.attention
        if mask is None or mask.ndim != 2 or mask.bool().all():
            return None
        lined_up = mask.shape == (places[0], places[1] - (self._virtual(roles, output) or 0))
        named = isinstance(batch, Mapping)
        if lined_up and (output.ndim > 2 or not named):
            return mask.bool()
        if not lined_up and (output.ndim == 2 or places[1] == 1 or not (named or self.causal)):
            return None  # an output for the whole sequence
        raise ShapeError(
            f"The batch is padded, but it is not clear how its attention mask {tuple(mask.shape)} lines up "
            f"with the output {tuple(output.shape)}.",
            remedy=_SAY_WHICH,
        )

    def _within_answers(
        self, mask: Tensor | None, roles: Roles, output: Tensor, notes: Notes, labelled: bool
    ) -> Tensor | None:
        """Those positions of ``mask`` that predict a token of an answer."""
        if (answers := roles.answers) is None:
            return mask
        virtual = self._virtual(roles, output)
        if virtual is not None and answers.shape == (len(output), output.shape[1] - virtual):
            unknown = not (self.hugging_face or self.causal or self.translates)
            if unknown and labelled and mask is not None and not mask.all():
                return mask  # the labels say it, and for this model only they say how it lines up
            if unknown:
                notes.warn_once(_ASSUMED_CAUSAL)
            answers = realigned(answers, False, virtual, self.causal or unknown)
        elif answers.shape != output.shape[:2]:
            _doubt_unused(answers, roles, output, notes)
            return mask
        if mask is None:
            return answers
        return mask & answers.to(mask.device).view(answers.shape + (1,) * (mask.ndim - 2))


def _stray(at: int) -> DataError:
    return DataError(
        f"The batch's item {at} has a zero or a one for each token, but is no mask of padding, so it is not "
        "clear what it is for.",
        remedy=Phrase(
            'Name the items in a mapping, as in {{"completion_mask": ...}}, or pass {forward_with_mask}.'
        ),
    )


def _doubt_unused(scored: Tensor, roles: Roles, output: Tensor, notes: Notes) -> None:
    """Unless the output is for the whole sequence, or may have been cut to the tokens that are scored."""
    about_tokens = roles.tokens is not None and scored.ndim == 2 and scored.shape == roles.tokens.shape[:2]
    if about_tokens and output.ndim > 2 and output.shape[1] > max(1, int(scored.sum(1).min())):
        notes.warn_once(_UNUSED)


def _inherits(module: nn.Module, name: str) -> bool:
    """By name, so that transformers need not be installed."""
    return any(base.__name__ == name for base in type(module).__mro__)

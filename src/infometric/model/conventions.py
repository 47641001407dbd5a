"""How a model relates its outputs to its tokens, as far as its classes and configuration show.

Hugging Face's models follow known conventions, such as shifting the labels of a causal language model. Their
classes are recognised by name, so that transformers and peft need not be installed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from infometric.model.roles import BatchRoles, LabelAlignment

# These can generate text, but by filling in masked tokens and not by predicting the next one.
_NON_CAUSAL_GENERATORS = ("flaubert", "xlm", "xlnet")


@dataclass(frozen=True)
class ModelConventions:
    """How a model's loss aligns its outputs with the tokens.

    Attributes:
        is_hugging_face: Whether the model itself is one of Hugging Face's, with or without adapters.
        is_encoder_decoder: Whether its outputs are for a decoder's tokens, and not for its input's.
        is_causal: Whether the output at position t predicts token t + 1.
        shifts_labels: Whether that output is scored by label t + 1, and not by label t.
        may_have_binary_labels: Whether it may give each token one of a few classes, as a tagger does.
        pad_token_id: The token that pads its inputs, if known.
        virtual_tokens: How many tokens prompt tuning puts before the input.
    """

    is_hugging_face: bool
    is_encoder_decoder: bool
    is_causal: bool
    shifts_labels: bool
    may_have_binary_labels: bool
    pad_token_id: int | None
    virtual_tokens: int

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """The conventions of any model, which may be one of Hugging Face's or may wrap one."""
        generator = _find_module(model, "GenerationMixin")
        pretrained = _find_module(model, "PreTrainedModel")
        peft_model = _find_module(model, "PeftModel")
        is_hugging_face = model is pretrained or (model is peft_model and pretrained is not None)

        generator_config = None if generator is None else generator.config
        config = getattr(model, "config", generator_config)
        is_encoder_decoder = bool(getattr(config, "is_encoder_decoder", False))
        generates = generator_config is not None
        fills_in_masks = getattr(generator_config, "model_type", None) in _NON_CAUSAL_GENERATORS
        is_causal = generates and not is_encoder_decoder and not fills_in_masks

        # The decoder of an encoder-decoder, such as BART's, takes labels that are shifted already.
        is_lone_decoder = any(
            hasattr(generator_config, name) for name in ("decoder_layers", "num_decoder_layers")
        )
        class_name = type(pretrained).__name__
        cannot_be_tagger = generates or class_name.endswith(("MaskedLM", "SequenceClassification"))
        pretrained_config = getattr(pretrained, "config", None)
        peft_config = getattr(peft_model, "active_peft_config", None)
        return cls(
            is_hugging_face=is_hugging_face,
            is_encoder_decoder=is_encoder_decoder,
            is_causal=is_causal,
            shifts_labels=is_causal and not is_lone_decoder,
            may_have_binary_labels=not (is_hugging_face and cannot_be_tagger),
            pad_token_id=getattr(pretrained_config, "pad_token_id", None),
            virtual_tokens=getattr(peft_config, "num_virtual_tokens", None) or 0,
        )

    def roles(self, batch: Any) -> BatchRoles:
        """What each item of a batch is to this model."""
        if isinstance(batch, Mapping):
            attention_key = "decoder_attention_mask" if self.is_encoder_decoder else "attention_mask"
            return BatchRoles.of_mapping(batch, attention_key)

        roles = BatchRoles.of_tuple(batch, self.may_have_binary_labels, self.pad_token_id)
        if self.is_encoder_decoder:  # a tuple's mask is for the encoder's tokens, and not for the outputs
            return replace(roles, attention_mask=None)
        return roles

    def label_alignment(self, roles: BatchRoles, output: Tensor) -> LabelAlignment:
        """How a batch's labels are aligned with the model's output on it."""
        offset = self.token_offset(roles, output)
        shifted = self.shifts_labels and offset is not None

        key = roles.labels_key
        if key is None and shifted and roles.answer_mask is not None:
            key = "input_ids"  # the answer's tokens are their own labels
        return LabelAlignment(key, shifted, offset or 0)

    def token_offset(self, roles: BatchRoles, output: Tensor) -> int | None:
        """The output position of the first token: 0, or the number of virtual tokens.

        It is None unless the output has a vector for each token.
        """
        tokens = roles.tokens
        if tokens is None or tokens.ndim < 2 or output.ndim < 3 or len(tokens) != len(output):
            return None

        offset = output.shape[1] - tokens.shape[1]
        if offset == 0 or (offset == self.virtual_tokens and not self.is_encoder_decoder):
            return offset
        return None


def _find_module(model: nn.Module, class_name: str) -> Any:
    """The outermost module that inherits from a class of this name; None if there is none."""
    for module in model.modules():
        if any(base.__name__ == class_name for base in type(module).__mro__):
            return module
    return None

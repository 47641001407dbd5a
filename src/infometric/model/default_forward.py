"""How a model is called on a batch when the user gives no ``forward`` function.

A tensor, or the first item of a tuple, is the one positional argument. A mapping's entries are keyword
arguments, except for those that are meant for the loss.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from infometric.model.batches import copy_to, inputs_of
from infometric.model.conventions import ModelConventions
from infometric.model.label_checks import unnamed_mask_error
from infometric.model.packing import BOUNDARY_KEYS
from infometric.model.position_masks import unexplained_mask_error
from infometric.model.roles import ANSWER_KEYS, LABEL_KEYS, SHIFTED_LABELS_KEY, BatchRoles, resembles_padding
from infometric.model.text_batch import TextBatch, check_fits, is_untokenized, untokenized_error


class DefaultForward:
    """Calls a model on copies of a batch's items, which it first moves to ``device``."""

    def __init__(self, model: nn.Module, conventions: ModelConventions, device: torch.device) -> None:
        self._model = model
        self._conventions = conventions
        self._device = device

        try:
            arguments = list(inspect.signature(model.forward).parameters.values())
        except ValueError:  # a traced model has no signature
            arguments = []
        self._argument_names = {argument.name for argument in arguments}
        self._takes_any_keyword = any(argument.kind == argument.VAR_KEYWORD for argument in arguments)

    def __call__(self, batch: Any, roles: BatchRoles, has_extra_entries: bool) -> Any:
        """The model's result on a batch.

        ``has_extra_entries`` says that a mapping may hold entries for the output distribution or for the
        example weights. Those that the model does not accept are then left out, to avoid its ``TypeError``.
        """
        if isinstance(batch, Mapping):
            positional = ()
            keywords = self._mapping_keywords(batch)
        else:
            inputs = inputs_of(batch)
            if isinstance(inputs, np.ndarray):
                if is_untokenized(inputs):
                    raise untokenized_error()
                inputs = torch.tensor(inputs, device="cpu")
            positional = copy_to((inputs,), self._device)
            keywords = self._tuple_keywords(roles)

        if has_extra_entries and self._argument_names and not self._takes_any_keyword:
            keywords = {name: value for name, value in keywords.items() if self._uses(name)}
        keywords = copy_to(keywords, self._device)

        try:
            return self._model(*positional, **keywords)
        except Exception as error:
            if is_untokenized(batch):  # checked only now, since some models do take strings
                raise untokenized_error() from error
            if isinstance(batch, TextBatch) and not isinstance(error, torch.OutOfMemoryError):
                check_fits(batch, self._model)
            error.add_note(
                "infometric called the model on a batch, a tuple's first item, or a mapping's entries. "
                "For any other way, pass forward=lambda model, batch: ..."
            )
            raise

    def _mapping_keywords(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A mapping's entries, without its labels and any masks or positions that the model ignores."""
        withheld = set(LABEL_KEYS)
        withheld.update(key for key in (SHIFTED_LABELS_KEY, *ANSWER_KEYS) if not self._uses(key))
        if self._argument_names and not self._takes_any_keyword:  # packed rows have been split by now
            withheld.update({"position_ids", *BOUNDARY_KEYS} - self._argument_names)
        if self._conventions.is_encoder_decoder and "decoder_input_ids" not in batch:
            withheld.remove("labels")  # the decoder makes its inputs from them
        return {key: value for key, value in batch.items() if key not in withheld}

    def _tuple_keywords(self, roles: BatchRoles) -> dict[str, Any]:
        """A tuple's attention mask, if it has one and the model takes it."""
        if roles.unexplained_masks and not self._conventions.may_have_binary_labels:
            raise unexplained_mask_error(roles.unexplained_masks[0])
        is_own_item = roles.attention_key is not None
        if is_own_item and roles.attention_mask is not None and self._uses("attention_mask"):
            return {"attention_mask": roles.attention_mask}
        return {}

    def refuse_withheld_mask(self, roles: BatchRoles, output: torch.Tensor) -> None:
        """Refuse a tuple with a mask of padding that the model has an argument for, and was not given."""
        if roles.tokens is None or roles.attention_mask is not None:
            return
        if not any("mask" in name for name in self._argument_names):
            return
        for index, mask in roles.binary_items.items():
            may_be_labels = index == 1 and output.shape[:2] == mask.shape
            if not may_be_labels and resembles_padding(mask, roles.tokens):
                raise unnamed_mask_error(index)

    def _uses(self, name: str) -> bool:
        """Whether the model has a use for a keyword argument."""
        if name in self._argument_names:
            return True
        if not self._takes_any_keyword:
            return False
        # Hugging Face's models all take **kwargs, and ignore most of them.
        return name == "attention_mask" or not self._conventions.is_hugging_face

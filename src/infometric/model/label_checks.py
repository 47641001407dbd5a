"""Refuse labels and masks that would otherwise leave the wrong positions in the result.

Some of the evidence builds up over a run, and some is on an accelerator, where reading it for every batch
would take a host synchronisation. `LabelChecks` keeps both.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import DataError
from infometric.core.wording import Phrase
from infometric.model.roles import IGNORE_INDEX, BatchRoles, resembles_padding, second_item_resembles_padding

PASS_A_MASK = Phrase("Say which positions count, even if all do, with {forward_with_mask}.")


def unnamed_mask_error(index: int) -> DataError:
    """The error for a tuple's item that looks like a mask, but is not certain to be one."""
    return DataError(
        f"The batch's item {index} has a zero or a one for each token, and it is not clear whether it is a "
        "mask or labels.",
        remedy=Phrase(
            'Name the items in a mapping, as in {{"attention_mask": ...}} or {{"labels": ...}}, or say which '
            "positions count, even if all do, with {forward_with_mask}."
        ),
    )


class LabelChecks:
    """The checks on the labels and masks of one run's batches."""

    def __init__(self) -> None:
        self._unread: dict[tuple[str, str, torch.device], Tensor] = {}  # whether each problem has occurred
        self._second_item_is_labels = False
        self._second_item_may_be_mask = False

    def refuse_if_any(self, condition: Tensor, problem: str, remedy: str = PASS_A_MASK) -> None:
        """Raise if any element of ``condition`` is true: now on the CPU, and else in `synchronize`."""
        occurred = condition.any()
        if occurred.is_cpu:
            _refuse_if(occurred, problem, remedy)
            return
        key = (problem, remedy, occurred.device)
        self._unread[key] = self._unread[key] | occurred if key in self._unread else occurred

    def require_classes(self, labels: Tensor, classes: int) -> None:
        """Refuse labels that are neither a class nor `IGNORE_INDEX`. The loss probably ignores them."""
        labels = labels.long()
        is_no_class = (labels != IGNORE_INDEX) & ((labels < 0) | (labels >= classes))
        if labels.is_cpu and not is_no_class.any():
            return
        subject = f"The label {labels[is_no_class][0]}" if labels.is_cpu else "A label"
        self.refuse_if_any(
            is_no_class,
            f"{subject} is not one of the model's {classes} classes, so it is not clear whether its position "
            f"counts. Number the classes from 0, and give an ignored position the label {IGNORE_INDEX}.",
        )

    def check_tuple(
        self, batch: Sequence[Any], roles: BatchRoles, classes: int, is_single_family: bool
    ) -> None:
        """Refuse a tuple with a mask that is not applied, where the output has a position for each token.

        ``classes`` is the size of a position's output. It bears on the labels only if ``is_single_family``.
        """
        assert roles.tokens is not None
        for index, item in roles.binary_items.items():
            is_unread = index > 1 and roles.attention_mask is None
            if is_unread and resembles_padding(item, roles.tokens) and not _labels_cover(batch[1], item):
                raise unnamed_mask_error(index)

        mask = roles.binary_items.get(1)
        if mask is None:
            self._second_item_is_labels = True
        if mask is None or self._second_item_is_labels or roles.labels_key != 1:
            return

        has_more_classes = is_single_family and classes > 2
        is_certain = batch[1].dtype == torch.bool or 1 in roles.unexplained_masks
        if has_more_classes and not mask.all():
            self._second_item_may_be_mask = True
            if is_certain:
                raise unnamed_mask_error(1)
        if second_item_resembles_padding(batch, mask, roles.tokens, classes):
            raise unnamed_mask_error(1)

    def check_nested_inputs(self, batch: Sequence[Any], position_shape: torch.Size) -> None:
        """Refuse ``((tokens, mask), labels)`` if the mask is about the output's positions."""
        inputs = BatchRoles.of_tuple(batch[0], may_have_binary_labels=True, pad_token_id=None)
        if inputs.tokens is None or inputs.tokens.shape[:2] != position_shape[:2]:
            return
        for mask in inputs.binary_items.values():
            if resembles_padding(mask, inputs.tokens) and not _labels_cover(batch[1], mask):
                raise DataError(
                    "The model's inputs include a mask, but padding would count.", remedy=PASS_A_MASK
                )

    def synchronize(self) -> None:
        """Raise for what `refuse_if_any` has found on an accelerator."""
        unread, self._unread = self._unread, {}
        for (problem, remedy, _), occurred in unread.items():
            _refuse_if(occurred, problem, remedy)

    def finish(self) -> None:
        """Raise for what only all the batches together can show: labels that never name a third class."""
        self.synchronize()
        if self._second_item_may_be_mask and not self._second_item_is_labels:
            raise unnamed_mask_error(1)


def _refuse_if(occurred: Tensor, problem: str, remedy: str) -> None:
    if occurred:
        raise DataError(problem, remedy=remedy)


def _labels_cover(labels: Any, mask: Tensor) -> bool:
    """Whether the labels exclude the positions that a mask of either sign does."""
    if not isinstance(labels, Tensor) or labels.shape != mask.shape:
        return False
    ignored = labels.cpu() == IGNORE_INDEX
    return bool((ignored | mask).all() or (ignored | ~mask).all())

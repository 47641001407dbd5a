"""Refuse an output that is not what its family takes it for, and weights that changed during a run.

A family, which is the model's output distribution, expects natural parameters such as logits. Probabilities,
or classes on another axis, would raise no error of their own, and give the information of another model.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from infometric.core.errors import ModelError, ShapeError
from infometric.core.layout import abridge
from infometric.core.wording import Phrase
from infometric.geometry.families.base import Family
from infometric.geometry.families.discrete import Categorical
from infometric.geometry.families.heads import Heads
from infometric.model.activations import find_activation, last_operation
from infometric.model.class_axis import axes_that_fit, feature_axis, log_softmax_axis
from infometric.model.writes import WriteTracker


class InputWarning(UserWarning):
    """A part of the data is left out or says little, as when texts are truncated."""


class OutputValidator:
    """Validates the outputs of one run.

    To read an output's values takes a host synchronisation. So an output is skipped if an earlier one had the
    same family, last operation, number of axes and number of classes.
    """

    def __init__(self, is_hugging_face: bool) -> None:
        # Hugging Face's outputs with three axes have their classes last. The labels of a speech model have a
        # length of their own, which may equal the number of classes by chance.
        self._min_ndim_for_axis = 4 if is_hugging_face else 3
        self._passed: set[Hashable] = set()
        self._heads_share_positions = False

    def validate(
        self, output: Tensor, family: Family, labels: Tensor | None, head: int | None = None
    ) -> None:
        """Refuse an output that has been through a softmax or the like, or has its classes on another axis.

        ``head`` numbers the outputs of a model that has several.
        """
        if not getattr(family, "validate", False) or not output.numel():
            return
        classes = output.shape[family.dim] if isinstance(family, Categorical) else None
        signature = (head, last_operation(output), output.ndim, classes)
        if signature in self._passed:
            return

        _refuse_activation(output, family)
        if isinstance(family, Categorical) and output.ndim >= self._min_ndim_for_axis:
            _refuse_other_class_axis(output, family, labels)
        self._passed.add(signature)

    def validate_shared_positions(self, family: Heads, result: Any, batch: Any) -> None:
        """Refuse to mask an axis that is the tokens of one head, and by chance the features of another."""
        if self._heads_share_positions:
            return
        heads = family.read_each(result, batch)
        axes = {key: axis for key, head in heads.items() if (axis := feature_axis(head)) is not None}
        without_positions = [key for key, axis in axes.items() if axis == 1]
        if 0 < len(without_positions) < len(axes):
            raise ShapeError(
                f"The positions are masked or weighted, but the head {without_positions[0]!r} does not "
                "have them: its axis 1 holds a layer's features, which are as many by chance.\n"
                "Compute the heads over tokens and the others separately, and add the results."
            )
        self._heads_share_positions = True


def validate_weights(writes: WriteTracker, selected: Mapping[str, Tensor]) -> None:
    """Refuse a model that has changed any of the ``selected`` parameters while it ran."""
    unrestorable = [name for name, parameter in selected.items() if writes.missed_write(parameter)]
    if unrestorable:
        raise ModelError(
            f"Something wrote to {abridge(unrestorable, 3)} during the run, in a way that could not be "
            "undone, as TorchScript or an extension can.\nLoad the weights again, and switch that write off."
        )

    changed = [name for name, parameter in selected.items() if writes.has_changed(parameter)]
    if changed:
        raise ModelError(
            f"Running the model changed its own weights: {abridge(changed, 3)}. They have been put back.\n"
            "Switch that change off. Or, for the information at the changed values, run the model once in "
            "eval mode beforehand."
        )


def _refuse_activation(output: Tensor, family: Family) -> None:
    activation = find_activation(output, family)
    if activation is None:
        return
    found, expected = activation
    raise ModelError(
        f"The model's output holds {found}, but {family!r} takes them for {expected}.",
        remedy=Phrase(
            "Give what comes before that last step, with {forward} if need be. If your loss does take them "
            "for {expected}, use im.families.{name}(validate=False).",
            expected=expected,
            name=type(family).__name__,
        ),
    )


def _refuse_other_class_axis(output: Tensor, family: Categorical, labels: Tensor | None) -> None:
    class_axis = family.dim % output.ndim
    candidates = [] if labels is None else axes_that_fit(labels, output.shape)
    way_out = f"Categorical(dim={family.dim}, validate=False)"

    if (axis := log_softmax_axis(output)) is not None:
        evidence = "the model's log-softmax has them"
    elif candidates and class_axis not in candidates:
        axis = candidates[0]
        evidence = "the labels have them"
    elif not family.has_explicit_dim and candidates != [class_axis]:
        axis = feature_axis(output)
        evidence = "the model's last layer has its channels"
        way_out = f"Categorical(dim={family.dim})"

    if axis not in (None, class_axis):
        raise ShapeError(
            f"The output has the shape {tuple(output.shape)}, and {family!r} takes axis {class_axis} for the "
            f"classes, but {evidence} on axis {axis}.\nUse im.families.Categorical(dim={axis}), or move that "
            f"axis. If the classes are on axis {class_axis} after all, use im.families.{way_out}."
        )

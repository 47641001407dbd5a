"""Line up the state dicts of models that are to be merged: which entries match, and which are tied."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ShapeError
from infometric.core.layout import Layout, abridge
from infometric.core.wording import Phrase
from infometric.model.eval_context import strip_wrapper_prefix

StateDict = Mapping[str, Any]

# How PEFT, loralib, torchtune and kohya name the tensors that are multiplied to give one weight's change.
_ADAPTER_FACTOR = re.compile(
    r"(?P<layer>(?:.*\.)?)(?:lora_(?:[abe]|embedding_[ab]|down|mid|up|magnitude_vector)|lora\.(?:down|up)"
    r"|(?:hada|lokr)_[wt][12]\w*|(?:vera|randlora|vblora|boft|delora|gralora)_\w+)(?:\..*)?",
    re.IGNORECASE,
)


class AlignedStateDicts:
    """The state dicts of the models to merge, validated against the layouts of their metrics.

    Attributes:
        state_dicts: The state dicts, without any prefix that a wrapper such as ``torch.compile`` has added.
        prefix: The prefix that was removed from the first one.
        covered: The names that the metrics cover, as an ordered set.
        mismatched: The uncovered names that some model lacks or has in another shape, as an ordered set.
    """

    def __init__(self, state_dicts: Iterable[StateDict], layouts: Sequence[Layout]) -> None:
        states = list(state_dicts) if isinstance(state_dicts, Iterable) else []
        if len(states) != len(layouts) or not all(isinstance(state, Mapping) for state in states):
            raise ArgumentError(
                f"There are {len(layouts)} metrics, but not as many state dicts.\n"
                "Give a list with one model.state_dict() for each metric."
            )
        states_and_prefixes = [
            strip_wrapper_prefix(state, layout) for state, layout in zip(states, layouts, strict=True)
        ]
        self.state_dicts = [state for state, _ in states_and_prefixes]
        _, self.prefix = states_and_prefixes[0]
        self.covered = dict.fromkeys(name for layout in layouts for name in layout.shapes)
        self.mismatched: dict[str, None] = {}

        self._refuse_adapters()
        for index, layout in enumerate(layouts):
            self._compare_with_first(index)
            self._check_metric(index, layout)

    def remarks(self) -> Iterator[str]:
        """Sentences on the entries that will not be merged."""
        if names := [name for name in self.mismatched if name in self.state_dicts[0]]:
            yield f"From the first model alone, as the others lack them or differ in shape: {abridge(names)}."
        if names := [name for name in self.mismatched if name not in self.state_dicts[0]]:
            yield f"Left out, as the first model lacks them: {abridge(names)}."

    def tied_names(self) -> dict[str, list[str]]:
        """Group the first model's names by tied weights: ``{the name to merge: all names that get it}``."""
        groups = defaultdict(list)
        names_by_memory: dict[object, str] = {}
        for name in self.state_dicts[0]:
            values = [state.get(name) for state in self.state_dicts]
            source = name
            if name not in self.covered and all(isinstance(value, Tensor) for value in values):
                memory = tuple(_memory_key(value) for value in values)
                source = self._covered_twin(name) or names_by_memory.setdefault(memory, name)
            groups[source].append(name)
        return groups

    def _covered_twin(self, name: str) -> str | None:
        """The covered parameter that the tensor ``name`` is tied to, if any.

        Copying a state dict may untie memory, so equal values count too. The exception is a tensor that is
        one constant in all the models: a fresh norm's weight and its running variance are both ones.
        """
        equal = [
            other
            for other in self.covered
            if all(_equal(state[name], state[other]) for state in self.state_dicts)
        ]
        if not equal:
            return None

        first = self.state_dicts[0]
        for other in equal:
            if first[other].data_ptr() == first[name].data_ptr():
                return other

        first_element = first[name].flatten()[:1]
        is_constant = all((state[name] == first_element.to(state[name])).all() for state in self.state_dicts)
        return None if is_constant else equal[0]

    def _compare_with_first(self, index: int) -> None:
        """Record the names in which a state dict differs from the first, and refuse any that are covered."""
        first_shapes = _shapes(self.state_dicts[0])
        shapes = _shapes(self.state_dicts[index])
        differing = [name for name in first_shapes | shapes if first_shapes.get(name) != shapes.get(name)]
        if covered := [repr(name) for name in differing if name in self.covered]:
            raise ShapeError(
                f"State dicts 0 and {index} differ in the presence or shape of {abridge(covered)}, which a "
                "metric covers.",
                remedy=Phrase(
                    "Merge models of one architecture. To keep the first one's head, leave it out of the "
                    "metrics with {select}."
                ),
            )
        self.mismatched |= dict.fromkeys(differing)

    def _check_metric(self, index: int, layout: Layout) -> None:
        """Refuse a metric that does not fit its state dict, or that covers less than the others."""
        if missing := [repr(name) for name in layout.shapes if name not in self.state_dicts[index]]:
            raise ShapeError(
                f"State dict {index} lacks {abridge(missing)}.\nGive the state_dict() of the model that the "
                "metric was computed for. A file of weights may have other names: transformers renames some "
                "on saving and on loading."
            )
        # Called only for its check of the shapes.
        layout.pick(self.state_dicts[index], f"State dict {index}", others=True)
        if missing := [repr(name) for name in self.covered if name not in layout.shapes]:
            raise ShapeError(
                f"Metric {index} lacks {abridge(missing)}, which another covers.",
                remedy=Phrase("Cut the metrics down to the parameters that all cover, with {select}."),
            )

    def _refuse_adapters(self) -> None:
        """Refuse a layer in which two factors of an adapter both differ between the models.

        ``(A, B)`` and ``(-A, -B)`` are the same adapter, but their averages are zero. If the models share
        ``A``, averaging ``B`` is right.
        """
        all_names = dict.fromkeys(name for state in self.state_dicts for name in state)
        differing_by_layer = defaultdict(list)
        for name in all_names:
            if match := _ADAPTER_FACTOR.fullmatch(name):
                first, *others = (state.get(name) for state in self.state_dicts)
                if not all(_equal(other, first) for other in others):
                    differing_by_layer[match["layer"]].append(name)

        for factors in differing_by_layer.values():
            if len(factors) > 1:
                raise ArgumentError(
                    f"{factors[0]} and {factors[1]} are factors of an adapter, and averaging each by itself "
                    "can erase it.\nFold each adapter into its weights, as with "
                    "model = model.merge_and_unload() in PEFT. Then compute "
                    'im.fisher(model, ..., params="*"), and merge those models.'
                )


def _shapes(state: StateDict) -> dict[str, object]:
    return {name: getattr(value, "shape", ()) for name, value in state.items()}


def _equal(first: object, second: object) -> bool:
    """Whether both are tensors with the same values."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return first.shape == second.shape and torch.equal(first, second.to(first.device))


def _memory_key(tensor: Any) -> tuple[object, ...]:
    """A key that is equal for tensors that view the same memory in the same way."""
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()

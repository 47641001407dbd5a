"""Line up the state dicts of models that are to be merged: which entries match, and which are tied."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ShapeError
from infometric.core.fingerprint import fingerprint_of
from infometric.core.layout import Layout, abridge
from infometric.core.wording import Phrase
from infometric.model.eval_context import strip_wrapper_prefix

StateDict = Mapping[str, Any]

# How PEFT, loralib, torchtune and kohya name the tensors that are multiplied to give one weight's change.
ADAPTER_FACTOR = re.compile(
    r"(?P<layer>(?:.*\.)?)(?:lora_(?:[abe]|embedding_[ab]|down|mid|up|magnitude_vector)|lora\.(?:down|up)"
    r"|(?:hada|lokr)_[wt][12]\w*|(?:vera|randlora|vblora|boft|delora|gralora)_\w+)(?:\..*)?",
    re.IGNORECASE,
)


class AlignedStateDicts:
    """The state dicts of the models to merge, validated against the layouts of their metrics.

    Attributes:
        state_dicts: The state dicts, without any prefix that a wrapper such as ``torch.compile`` has added.
        prefix: The prefix that was removed from the first one.
        fingerprints: The fingerprint of each.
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
        self.fingerprints = [fingerprint_of(state) for state in self.state_dicts]
        self.covered = dict.fromkeys(name for layout in layouts for name in layout.shapes)
        self.mismatched: dict[str, None] = {}

        self._refuse_adapters()
        for index, layout in enumerate(layouts):
            self._compare_with_first(index)
            self._check_metric(index, layout)

    def remarks(self) -> Iterator[str]:
        """Sentences on the entries that will not be merged."""
        if names := [name for name in self.mismatched if name in self.state_dicts[0]]:
            cause = "the others lack them, or differ in their meaning or shape"
            yield f"From the first model alone, as {cause}: {abridge(names)}."
        if names := [name for name in self.mismatched if name not in self.state_dicts[0]]:
            yield f"Left out, as the first model lacks them: {abridge(names)}."
        if names := self._tied_in_first_alone():
            yield f"Tied in the first model alone, so untie it before it loads the result: {abridge(names)}."

    def tied_names(self) -> dict[str, list[str]]:
        """Group the first model's names by tied weights: ``{the name to merge: all names that get it}``."""
        names_by_memory = {self._memory(name): name for name in reversed(self.covered)}
        covered_by_samples = defaultdict(list)
        for name in self.covered:
            covered_by_samples[self._samples(name)].append(name)

        groups = defaultdict(list)
        for name in self.state_dicts[0]:
            source = name
            are_tensors = all(isinstance(state.get(name), Tensor) for state in self.state_dicts)
            if name not in self.covered and are_tensors:
                memory = self._memory(name)
                if memory not in names_by_memory:
                    candidates = covered_by_samples[self._samples(name)]
                    names_by_memory[memory] = self._equal_among(name, candidates) or name
                source = names_by_memory[memory]
            groups[source].append(name)
        return groups

    def _tied_in_first_alone(self) -> list[str]:
        """The names that share the first model's memory with another, but differ from it in some model."""
        first_names: dict[object, str] = {}
        names = []
        for name, value in self.state_dicts[0].items():
            if isinstance(value, Tensor) and value.numel() and name not in self.mismatched:
                other = first_names.setdefault(_memory_key(value), name)
                if self._samples(other) != self._samples(name):
                    names.append(name)
        return names

    def _memory(self, name: str) -> tuple[object, ...]:
        return tuple(_memory_key(state[name]) for state in self.state_dicts)

    def _samples(self, name: str) -> tuple[object, ...]:
        return tuple(fingerprint.get(name) for fingerprint in self.fingerprints)

    def _equal_among(self, name: str, candidates: Sequence[str]) -> str | None:
        """The candidate that ``name`` equals in every model, as tied weights do in a copy of a state dict.

        That does not count for a tensor that is one constant in all the models: a fresh norm's weight and its
        running variance are both ones.
        """
        if not candidates:
            return None
        tensors = [state[name] for state in self.state_dicts]
        first_element = tensors[0].flatten()[:1]
        if all((tensor == first_element.to(tensor)).all() for tensor in tensors):
            return None

        for other in candidates:
            if all(_equal(state[name], state[other]) for state in self.state_dicts):
                return other
        return None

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
            if match := ADAPTER_FACTOR.fullmatch(name):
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

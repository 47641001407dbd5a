"""Which entries of several state dicts go together, and which cannot be averaged."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ShapeError
from infometric.core.layout import Layout, abridge
from infometric.core.wording import Phrase
from infometric.model.eval_context import unwrapped

State = Mapping[str, Any]

# How PEFT, loralib, torchtune and kohya name the tensors that are multiplied to give one weight's change.
_FACTOR = re.compile(
    r"(?P<layer>(?:.*\.)?)(?:lora_(?:[abe]|embedding_[ab]|down|mid|up|magnitude_vector)|lora\.(?:down|up)"
    r"|(?:hada|lokr)_[wt][12]\w*|(?:vera|randlora|vblora|boft|delora|gralora)_\w+)(?:\..*)?",
    re.IGNORECASE,
)


class States:
    """The state dicts of models that are to be merged, checked against the layouts of their metrics.

    Attributes:
        each: The state dicts, under the names that the metrics have.
        prefix: What the first has before those names.
        covered: The names that the metrics cover.
        unlike: The others that the models do not all have in one shape.
    """

    def __init__(self, state_dicts: Iterable[State], layouts: Sequence[Layout]) -> None:
        given = list(state_dicts) if isinstance(state_dicts, Iterable) else []
        if len(given) != len(layouts) or not all(isinstance(state, Mapping) for state in given):
            raise ArgumentError(
                f"There are {len(layouts)} metrics, but not as many state dicts.\n"
                "Give a list with one model.state_dict() for each metric."
            )
        pairs = [unwrapped(state, layout) for state, layout in zip(given, layouts, strict=True)]
        self.each, self.prefix = [state for state, _ in pairs], pairs[0][1]
        self.covered = dict.fromkeys(name for layout in layouts for name in layout.shapes)
        self._refuse_adapters()
        self.unlike: dict[str, None] = {}
        for number, layout in enumerate(layouts):
            self._compare(number)
            self._check_metric(number, layout)

    def remarks(self) -> Iterator[str]:
        """What the user may not expect."""
        if names := [name for name in self.unlike if name in self.each[0]]:
            yield f"From the first model alone, as the others lack them or differ in shape: {abridge(names)}."
        if names := [name for name in self.unlike if name not in self.each[0]]:
            yield f"Left out, as the first model lacks them: {abridge(names)}."

    def groups(self) -> dict[str, list[str]]:
        """The first model's names, each under the name that its value is merged by. Tied ones share that."""
        groups, by_memory = defaultdict(list), dict[object, str]()
        for name in self.each[0]:
            values = [state.get(name) for state in self.each]
            source = name
            if name not in self.covered and all(isinstance(value, Tensor) for value in values):
                memory = tuple(map(_place, values))
                source = self._tied_to(name) or by_memory.setdefault(memory, name)
            groups[source].append(name)
        return groups

    def _tied_to(self, name: str) -> str | None:
        """The covered parameter that ``name`` is tied to.

        Copying a state dict may untie memory, so equal values count too, unless they are one constant in all
        the models: a fresh norm's weight and its running variance are both ones.
        """
        states, own = self.each, [state[name] for state in self.each]
        equal = [other for other in self.covered if all(_same(state[name], state[other]) for state in states)]
        shared = [other for other in equal if states[0][other].data_ptr() == own[0].data_ptr()]
        if shared or not equal or all((tensor == own[0].flatten()[:1].to(tensor)).all() for tensor in own):
            return next(iter(shared), None)
        return equal[0]

    def _compare(self, number: int) -> None:
        first, own = ({k: getattr(v, "shape", ()) for k, v in self.each[n].items()} for n in (0, number))
        unlike = [name for name in first | own if first.get(name) != own.get(name)]
        if covered := [repr(name) for name in unlike if name in self.covered]:
            raise ShapeError(
                f"State dicts 0 and {number} differ in the presence or shape of {abridge(covered)}, which a "
                "metric covers.",
                remedy=Phrase(
                    "Merge models of one architecture. To keep the first one's head, leave it out of the "
                    "metrics with {select}."
                ),
            )
        self.unlike |= dict.fromkeys(unlike)

    def _check_metric(self, number: int, layout: Layout) -> None:
        if missing := [repr(name) for name in layout.shapes if name not in self.each[number]]:
            raise ShapeError(
                f"State dict {number} lacks {abridge(missing)}.\nGive the state_dict() of the model that the "
                "metric was computed for. A file of weights may have other names: transformers renames some "
                "on saving and on loading."
            )
        layout.pick(self.each[number], f"State dict {number}", others=True)
        if missing := [repr(name) for name in self.covered if name not in layout.shapes]:
            raise ShapeError(
                f"Metric {number} lacks {abridge(missing)}, which another covers.",
                remedy=Phrase("Cut the metrics down to the parameters that all cover, with {select}."),
            )

    def _refuse_adapters(self) -> None:
        """``(A, B)`` and ``(-A, -B)`` are one adapter, and average to none. A shared ``A`` does no harm."""
        differing = defaultdict(list)
        for name in dict.fromkeys(name for state in self.each for name in state):
            if found := _FACTOR.fullmatch(name):
                first, *others = (state.get(name) for state in self.each)
                if not all(isinstance(own, Tensor) and _same(own, first) for own in others):
                    differing[found["layer"]].append(name)
        if factors := next((names for names in differing.values() if len(names) > 1), None):
            raise ArgumentError(
                f"{factors[0]} and {factors[1]} are factors of an adapter, and averaging each by itself can "
                "erase it.\nFold each adapter into its weights, as with model = model.merge_and_unload() in "
                'PEFT. Then compute im.fisher(model, ..., params="*"), and merge those models.'
            )


def _same(first: Tensor, second: object) -> bool:
    return (
        isinstance(second, Tensor)
        and first.shape == second.shape
        and torch.equal(first, second.to(first.device))
    )


def _place(tensor: Any) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()

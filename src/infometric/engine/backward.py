"""The fast path: one backward pass through the sites, and no weight gradient at all."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from infometric.core.graph import Node, dtype_of, empty_like, shape_of
from infometric.core.memory import tile_size
from infometric.core.numerics import accumulation_dtype, upcast
from infometric.engine.gradients import DenseGradient, Gradient, LinearGradient, sum_gradients
from infometric.engine.plan import Plan, Site

Pulled = list[tuple[Site, Gradient]]
Backward = Callable[[Tensor], None]
Grouping = Literal["parameter", "module", "all"]

_PARTS = 6  # of a backward pass to hand over, since each makes the host wait for an accelerator


@dataclass(frozen=True)
class Stream:
    """Who takes gradients while the backward pass goes on, and whose it needs ``together``.

    One that takes single parameters gets a half-precision model's linear maps in their own type.
    """

    consume: Callable[[dict[str, Gradient]], None]
    grouping: Grouping

    def group(self, name: str) -> str:
        """What parameters that must come together have in common."""
        return {"parameter": name, "module": name.rpartition(".")[0], "all": ""}[self.grouping]


class FastPath:
    """Per-example gradients of the parameters that a plan's sites cover.

    Attributes:
        derived: Those that reach a site through other operations, as under weight normalisation.
            Their gradients are written out, so ask for few examples at a time.
        footprint: How many numbers one direction leaves at the sites.
    """

    def __init__(self, output: Tensor, plan: Plan, parameters: Mapping[str, Tensor]) -> None:
        self._output = output
        self._sites = [site for site in plan.sites if site.sources - plan.general]
        self._sizes = {site.use.node: shape_of((site.use.node, 0)).numel() for site in self._sites}
        indirect = {name for site in self._sites if not site.direct for name in site.sources}
        self.derived = {name: parameters[name] for name in sorted(indirect - plan.general)}
        self._late = indirect | plan.general
        self.footprint = sum(self._sizes.values())

    def pull(
        self,
        vectors: Sequence[Tensor],
        scales: Tensor | None = None,
        stream: Stream | None = None,
        backward: Backward | None = None,
    ) -> Pulled:
        """Each site's gradients for K output-space vectors, times ``scales`` of shape ``(K, B)``.

        Those that ``stream`` has taken during the last vector's pass are left out. A caller that runs
        ``backward`` through all the sites anyway can have its own passes watched.
        """
        backward = backward or self._to_sites
        narrow = stream is not None and stream.grouping == "parameter"
        stacks = {node: _stack_for(node, len(vectors)) for node in self._sizes} if vectors[1:] else {}

        def keep(k: int, node: Node, gradient: Tensor) -> None:
            stacks[node][k].copy_(gradient)

        # One by one, as is_grads_batched can lose more to page faults than it saves.
        for k, vector in enumerate(vectors[:-1]):
            with self._watching(partial(keep, k)):
                backward(vector)
        sites = defaultdict(list)
        for site in self._sites:
            sites[site.use.node].append(site)
        queue = _Queue(self._sites, self._late, stream, self._room())

        def arrive(node: Node, gradient: Tensor) -> None:
            if (stack := stacks.pop(node, None)) is not None:
                stack[-1] = gradient
            stack = gradient[None] if stack is None else stack
            stack = stack if narrow else upcast(stack)
            for site in sites[node]:
                found = site.rule.apply(site.use, site.use.arrange(stack, scales))
                if narrow and isinstance(found, LinearGradient) and dtype_of((node, 0)) == torch.float16:
                    found = replace(found, in_float16=True)
                queue.put(site, found)
            queue.release(self._sizes[node])

        with self._watching(arrive):
            backward(vectors[-1])
        return queue.rest()

    def collect(self, pulled: Pulled, directions: int, examples: slice) -> dict[str, Gradient]:
        """Each parameter's gradients for some of the examples, from what `pull` returned."""
        uses = _direct_uses(pulled)
        if examples != slice(0, len(self._output)):
            uses = {name: [use.select(examples) for use in own] for name, own in uses.items()}
        if self.derived:
            indirect = [(site, gradient) for site, gradient in pulled if not site.direct]
            for name, values in self._derive(indirect, directions, examples).items():
                uses.setdefault(name, []).append(DenseGradient(values))
        return {name: sum_gradients(parts) for name, parts in uses.items()}

    @contextmanager
    def _watching(self, visit: Callable[[Node, Tensor], None]) -> Iterator[None]:
        """In a backward pass, show ``visit`` the gradient at each site's node just before that node runs.

        There, what a checkpointed block has saved is at hand. Autograd itself keeps none of the gradients.
        """

        def hook(node: Node, gradients: Sequence[Tensor | None]) -> None:
            visit(node, empty_like((node, 0)).zero_() if gradients[0] is None else gradients[0])

        with ExitStack() as hooks, torch.autograd.set_multithreading_enabled(False):
            for node in self._sizes:
                hooks.callback(node.register_prehook(partial(hook, node)).remove)
            yield

    def _to_sites(self, vector: Tensor) -> None:
        if edges := [GradientEdge(node, 0) for node in self._sizes]:
            torch.autograd.backward(self._output, vector, retain_graph=True, inputs=edges)

    def _room(self) -> int:
        """How many numbers may gather at the sites before they are handed over."""
        tile = tile_size(self._output.device)
        return min(max(self.footprint // _PARTS, 2 * tile), 8 * tile)

    def _derive(self, pulled: Pulled, directions: int, examples: slice) -> dict[str, Tensor]:
        """Carry each example's gradient on from the shared operands to the parameters behind them."""
        count = examples.stop - examples.start
        values = allocate(self.derived, directions, count)
        edges = [GradientEdge(*site.use.operand) for site, _ in pulled]
        likes = [empty_like(site.use.operand) for site, _ in pulled]
        for example in range(count):
            one = slice(examples.start + example, examples.start + example + 1)
            dense = [gradient.select(one).dense() for _, gradient in pulled]
            for k in range(directions):
                seeds = [
                    part[k].reshape(like.shape).to(like) for part, like in zip(dense, likes, strict=True)
                ]
                write_gradients(values, (k, example), edges, seeds, self.derived)
        return values


class _Queue:
    """Gradients that wait for the other sites of their group, and then for enough company."""

    def __init__(self, sites: Sequence[Site], late: Iterable[str], stream: Stream | None, room: int) -> None:
        self._stream, self._room = stream, room
        self._missing = Counter(map(self._group, (min(site.sources) for site in sites)))
        self._missing.update(map(self._group, late))  # these are written out after the pass, so never arrive
        self._waiting: dict[str, Pulled] = defaultdict(list)
        self._ready: Pulled = []
        self._gathered = 0

    def put(self, site: Site, gradient: Gradient) -> None:
        group = self._group(min(site.sources))
        self._waiting[group].append((site, gradient))
        self._missing[group] -= 1
        if not self._missing[group]:
            self._ready += self._waiting.pop(group)

    def release(self, numbers: int) -> None:
        """Count a node's ``numbers``, and hand over what is ready if that makes enough."""
        self._gathered += numbers
        if self._stream and self._ready and self._gathered > self._room:
            gradients = {name: sum_gradients(uses) for name, uses in _direct_uses(self._ready).items()}
            self._ready, self._gathered = [], 0
            self._stream.consume(gradients)

    def rest(self) -> Pulled:
        return self._ready + [pair for pairs in self._waiting.values() for pair in pairs]

    def _group(self, name: str) -> str:
        return self._stream.group(name) if self._stream else ""


def _direct_uses(pulled: Pulled) -> dict[str, list[Gradient]]:
    uses = defaultdict(list)
    for site, gradient in pulled:
        if site.direct:
            if site.transposed and isinstance(gradient, LinearGradient):
                gradient = replace(gradient, transposed=not gradient.transposed)
            (name,) = site.sources
            uses[name].append(gradient)
    return uses


def allocate(parameters: Mapping[str, Tensor], directions: int, examples: int) -> dict[str, Tensor]:
    """Room for gradients that are written out, ``(K, B, size)`` for each parameter."""
    return {
        name: parameter.new_empty(
            (directions, examples, parameter.numel()), dtype=accumulation_dtype(parameter.dtype)
        )
        for name, parameter in parameters.items()
    }


def write_gradients(
    values: Mapping[str, Tensor],
    place: tuple[int, int],
    outputs: Sequence[Tensor] | Sequence[GradientEdge],
    vectors: Sequence[Tensor],
    parameters: Mapping[str, Tensor],
) -> None:
    """Run plain autograd, and write the result at a direction and example of ``values``."""
    found = torch.autograd.grad(
        outputs, list(parameters.values()), vectors, retain_graph=True, allow_unused=True
    )
    for name, gradient in zip(parameters, found, strict=True):
        values[name][place] = 0 if gradient is None else gradient.to_dense().reshape(-1)


def _stack_for(node: Node, directions: int) -> Tensor:
    like = empty_like((node, 0))
    return like.new_empty((directions, *like.shape))

"""The fast path: one backward pass to the outputs of the sites, and no weight gradient at all."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from infometric.core.graph import empty_like, shape_of
from infometric.core.numerics import wide, widen
from infometric.engine.gradients import Explicit, Gradient, Product, add_up
from infometric.engine.plan import Plan, Site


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
        self._nodes = list(dict.fromkeys(site.use.node for site in self._sites))
        indirect = {name for site in self._sites if not site.direct for name in site.sources}
        self.derived = {name: parameters[name] for name in sorted(indirect - plan.general)}
        self.footprint = sum(shape_of((node, 0)).numel() for node in self._nodes)

    def pull(self, vectors: Sequence[Tensor], scales: Tensor | None = None) -> list[tuple[Site, Gradient]]:
        """Each site's gradients for K output-space vectors, times ``scales`` of shape ``(K, B)``."""
        if not self._sites:
            return []
        edges = [GradientEdge(node, 0) for node in self._nodes]
        stacks = {} if len(vectors) == 1 else {n: _stack_for(n, len(vectors)) for n in self._nodes}
        for k, vector in enumerate(vectors):  # is_grads_batched can lose more to page faults than it saves
            found = torch.autograd.grad(self._output, edges, vector, retain_graph=True, allow_unused=True)
            for node, gradient in zip(self._nodes, found, strict=True):
                gradient = empty_like((node, 0)).zero_() if gradient is None else gradient
                if len(vectors) == 1:
                    stacks[node] = widen(gradient)[None]
                else:
                    stacks[node][k] = gradient
        pulled = []
        for site in self._sites:
            stack = site.use.axis.split(stacks[site.use.node], site.use.examples, lead=1)
            if scales is not None:
                stack = stack * scales.to(stack).view(*scales.shape, *[1] * (stack.ndim - 2))
            pulled.append((site, site.rule.apply(site.use, stack)))
        return pulled

    def collect(
        self, pulled: list[tuple[Site, Gradient]], directions: int, examples: slice
    ) -> dict[str, Gradient]:
        """Each parameter's gradients for some of the examples, from what `pull` returned."""
        uses: dict[str, list[Gradient]] = defaultdict(list)
        everyone = examples == slice(0, len(self._output))
        for site, gradient in pulled:
            if site.direct:
                if site.transposed and isinstance(gradient, Product):
                    gradient = replace(gradient, transposed=not gradient.transposed)
                (name,) = site.sources
                uses[name].append(gradient if everyone else gradient.select(examples))
        if self.derived:
            indirect = [(site, gradient) for site, gradient in pulled if not site.direct]
            for name, values in self._derive(indirect, directions, examples).items():
                uses[name].append(Explicit(values))
        return {name: add_up(parts) for name, parts in uses.items()}

    def _derive(
        self, pulled: list[tuple[Site, Gradient]], directions: int, examples: slice
    ) -> dict[str, Tensor]:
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


def allocate(parameters: Mapping[str, Tensor], directions: int, examples: int) -> dict[str, Tensor]:
    """Room for gradients that are written out, ``(K, B, size)`` for each parameter."""
    return {
        name: parameter.new_empty((directions, examples, parameter.numel()), dtype=wide(parameter.dtype))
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


def _stack_for(node: object, directions: int) -> Tensor:
    like = empty_like((node, 0))
    return like.new_empty((directions, *like.shape), dtype=wide(like.dtype))

"""The fast path: run autograd to the sites' outputs only, and apply each site's rule there.

A *site* is an operation that applies a weight to the B examples, and its *rule* turns the operation's
``grad_output`` into per-example gradients of that weight (see `sites` and `rules`).

For ``y = x @ w``, an ordinary backward pass computes ``x.T @ grad_y``, which sums over the examples. Here
autograd is asked only for ``grad_y``, so no weight gradient is computed at all. A pre-hook on the product's
node receives ``grad_y``, and the rule pairs it with the saved ``x`` as a `LinearGradient`.

A *direction* is a vector to backpropagate from the model's output, and K directions take K backward passes.
The first K - 1 only copy each site's ``grad_output`` into a stack ``(K, *shape)``. The last one completes the
stacks and applies the rules. Holding every site's result until the pass ends would take as much memory as the
activations, so the results are *flushed*: handed to a `GradientConsumer` a few at a time while the pass runs,
and then freed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from infometric.core.graph import Node, empty_like, op_name, shape_of
from infometric.core.memory import tile_size
from infometric.core.numerics import accumulation_dtype, upcast
from infometric.engine.gradients import DenseGradient, Gradient, LinearGradient, sum_gradients
from infometric.engine.plan import Plan
from infometric.engine.sites import Site, through_lookup

SiteGradients = list[tuple[Site, Gradient]]  # sites, each with the gradients of its operand
BackwardPass = Callable[[Tensor], None]  # runs autograd for one vector of the output's shape
Grouping = Literal["parameter", "factors", "module", "all"]  # see `GradientConsumer`

_FLUSHES_PER_PASS = 6  # kept low, because each flush costs the consumer a host synchronisation


@dataclass(frozen=True)
class GradientConsumer:
    """A callback that takes gradients while the backward pass is still running.

    Attributes:
        consume: Takes the gradients of some parameters, by name, for all the examples.
        grouping: Which parameters must arrive in the same call. With ``"parameter"``, the factors of a
            half-precision model's linear maps stay in half precision. Otherwise they are upcast.
            ``"factors"`` groups like ``"module"``, and upcasts only on the CPU.
    """

    consume: Callable[[dict[str, Gradient]], None]
    grouping: Grouping


class FastPath:
    """Computes per-example gradients of the parameters that a plan's sites cover.

    Call `pull_back` once for some directions, and then `collect` for each range of examples.

    Attributes:
        derived: The parameters that reach a site through other operations, as under weight normalisation.
            Their gradients are materialised, so call `collect` on only a few examples at a time.
        elements_per_direction: The total size of the sites' ``grad_output`` for one direction.
    """

    def __init__(self, output: Tensor, plan: Plan, parameters: Mapping[str, Tensor]) -> None:
        self._output = output
        self._sites = [through_lookup(site, parameters) for site in plan.sites if site.sources - plan.general]
        self._sites_by_node: dict[Node, list[Site]] = defaultdict(list)
        for site in self._sites:
            self._sites_by_node[site.use.node].append(site)
        self._output_sizes = {node: shape_of((node, 0)).numel() for node in self._sites_by_node}

        indirect = {name for site in self._sites if not site.direct for name in site.sources}
        self._finished_after_pass = indirect | plan.general
        self.derived = {name: parameters[name] for name in sorted(indirect - plan.general)}
        self.elements_per_direction = sum(self._output_sizes.values())

    def pull_back(
        self,
        vectors: Sequence[Tensor],
        scales: Tensor | None = None,
        consumer: GradientConsumer | None = None,
        backward: BackwardPass | None = None,
    ) -> SiteGradients:
        """Run one backward pass for each vector, and apply the sites' rules.

        Args:
            vectors: K vectors of the output's shape.
            scales: Factors ``(K, B)`` for the gradients of each direction and example.
            consumer: Takes finished parameters' gradients during the last pass.
            backward: Replaces the backward pass, for a caller that needs one through all the sites anyway.

        Returns:
            The gradients that ``consumer`` has not taken.
        """
        backward = backward or self._backward_to_sites
        stacks = self._run_all_but_last(vectors, backward)
        buffer = _GradientBuffer(self._sites, self._finished_after_pass, consumer, self._buffer_capacity())
        grouping = consumer.grouping if consumer else "all"

        def apply_rules(node: Node, grad_output: Tensor) -> None:
            stack = stacks.pop(node, None)
            if stack is None:
                stack = grad_output[None]
            else:
                stack[-1] = grad_output
            keep_dtype = grouping == "parameter" or (grouping == "factors" and not stack.is_cpu)
            if not keep_dtype:
                stack = upcast(stack)

            in_float16 = stack.dtype == torch.float16
            for site in self._sites_by_node[node]:
                gradient = site.rule.apply(site.use, site.use.prepare(stack, scales))
                if in_float16 and isinstance(gradient, LinearGradient):
                    gradient = replace(gradient, in_float16=True)
                buffer.add(site, gradient)
            buffer.flush_if_full(self._output_sizes[node])

        with self._hook_sites(apply_rules):
            backward(vectors[-1])
        return buffer.remaining()

    def collect(self, site_gradients: SiteGradients, directions: int, examples: slice) -> dict[str, Gradient]:
        """Each parameter's gradients for a range of examples, from what `pull_back` returned."""
        uses_by_name = _direct_gradients(site_gradients)
        if examples != slice(0, len(self._output)):
            for name, uses in uses_by_name.items():
                uses_by_name[name] = [use.select(examples) for use in uses]

        if self.derived:
            indirect = [(site, gradient) for site, gradient in site_gradients if not site.direct]
            for name, values in self._derived_gradients(indirect, directions, examples).items():
                uses_by_name.setdefault(name, []).append(DenseGradient(values))
        return {name: sum_gradients(uses) for name, uses in uses_by_name.items()}

    def _run_all_but_last(self, vectors: Sequence[Tensor], backward: BackwardPass) -> dict[Node, Tensor]:
        """Stack each node's ``grad_output`` as ``(K, *shape)``, leaving the last direction unfilled."""
        if len(vectors) == 1:
            return {}
        stacks = {node: _empty_stack(node, len(vectors)) for node in self._sites_by_node}

        def store(node: Node, grad_output: Tensor) -> None:
            stacks[node][direction].copy_(grad_output)

        # One at a time, because ``is_grads_batched`` can lose more to page faults than it saves.
        with self._hook_sites(store):
            for direction in range(len(vectors) - 1):
                backward(vectors[direction])
        return stacks

    @contextmanager
    def _hook_sites(self, callback: Callable[[Node, Tensor], None]) -> Iterator[None]:
        """In a backward pass, call ``callback(node, grad_output)`` just before each site's node runs.

        At that moment the tensors that a checkpointed block saved are available. Autograd itself keeps none
        of the gradients.
        """

        def hook(node: Node, grad_outputs: Sequence[Tensor | None]) -> None:
            grad_output = grad_outputs[0]
            if grad_output is None:
                grad_output = empty_like((node, 0)).zero_()
            callback(node, grad_output)

        with ExitStack() as hooks, torch.autograd.set_multithreading_enabled(False):
            for node in self._sites_by_node:
                handle = node.register_prehook(partial(hook, node))
                hooks.callback(handle.remove)
            yield

    def _backward_to_sites(self, vector: Tensor) -> None:
        if edges := [GradientEdge(node, 0) for node in self._sites_by_node]:
            torch.autograd.backward(self._output, vector, retain_graph=True, inputs=edges)

    def _buffer_capacity(self) -> int:
        """How many elements of ``grad_output``, for one direction, may pile up before a flush."""
        tile = tile_size(self._output.device)
        return min(max(self.elements_per_direction // _FLUSHES_PER_PASS, 2 * tile), 8 * tile)

    def _derived_gradients(
        self, site_gradients: SiteGradients, directions: int, examples: slice
    ) -> dict[str, Tensor]:
        """Backpropagate each example's gradients from the sites' operands on to the `derived` parameters."""
        values = allocate_gradients(self.derived, directions, examples.stop - examples.start)
        edges = [GradientEdge(*site.use.operand) for site, _ in site_gradients]
        templates = [empty_like(site.use.operand) for site, _ in site_gradients]

        for offset, example in enumerate(range(examples.start, examples.stop)):
            dense = [gradient.select(slice(example, example + 1)).dense() for _, gradient in site_gradients]
            for direction in range(directions):
                grad_operands = [
                    flat[direction].reshape(template.shape).to(template)
                    for flat, template in zip(dense, templates, strict=True)
                ]
                write_gradients(values, (direction, offset), edges, grad_operands, self.derived)
        return values


class _GradientBuffer:
    """Holds the sites' gradients during a backward pass, and flushes them to the consumer in large portions.

    A group of parameters is *ready* once all its sites have arrived: a tied weight, for example, must wait
    for both of its uses. The ready groups are flushed whenever enough elements have arrived.

    Args:
        sites: All the sites that will arrive.
        finished_after_pass: Parameters that are materialised after the pass. Their groups are never ready.
        consumer: Takes the ready groups. Without one, the buffer holds everything.
        capacity: The threshold for a flush, in elements of ``grad_output`` for one direction.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        finished_after_pass: Iterable[str],
        consumer: GradientConsumer | None,
        capacity: int,
    ) -> None:
        self._consumer = consumer
        self._grouping = "all" if consumer is None else consumer.grouping
        self._capacity = capacity

        self._missing_sites = Counter(self._group_of(min(site.sources)) for site in sites)
        self._missing_sites.update(map(self._group_of, finished_after_pass))
        self._waiting: dict[str, SiteGradients] = defaultdict(list)
        self._ready: SiteGradients = []
        self._elements = 0

    def add(self, site: Site, gradient: Gradient) -> None:
        group = self._group_of(min(site.sources))
        self._waiting[group].append((site, gradient))
        self._missing_sites[group] -= 1
        if not self._missing_sites[group]:
            self._ready += self._waiting.pop(group)

    def flush_if_full(self, new_elements: int) -> None:
        """Count the elements of a node that has just arrived, and flush if they exceed the capacity."""
        self._elements += new_elements
        if self._consumer and self._ready and self._elements > self._capacity:
            gradients = {name: sum_gradients(uses) for name, uses in _direct_gradients(self._ready).items()}
            self._ready = []
            self._elements = 0
            self._consumer.consume(gradients)

    def remaining(self) -> SiteGradients:
        """Everything that has not been flushed."""
        return self._ready + [pair for pairs in self._waiting.values() for pair in pairs]

    def _group_of(self, name: str) -> str:
        if self._grouping == "parameter":
            return name
        if self._grouping in ("factors", "module"):
            return name.rpartition(".")[0]
        return ""


def _direct_gradients(site_gradients: SiteGradients) -> dict[str, list[Gradient]]:
    """For each parameter, the gradients from its direct sites, in the parameter's own orientation."""
    uses_by_name = defaultdict(list)
    for site, gradient in site_gradients:
        if not site.direct:
            continue
        if site.transposed and isinstance(gradient, LinearGradient):
            gradient = replace(gradient, transposed=not gradient.transposed)
        (name,) = site.sources
        uses_by_name[name].append(gradient)
    return uses_by_name


def _empty_stack(node: Node, directions: int) -> Tensor:
    """Room for a node's ``grad_output`` in each direction, ``(K, *shape)``."""
    template = empty_like((node, 0))
    if op_name(node) == "Convolution":  # each image's directions lie together, as one factor of one product
        images, *image_shape = template.shape
        return template.new_empty((images, directions, *image_shape)).transpose(0, 1)
    return template.new_empty((directions, *template.shape))


def allocate_gradients(parameters: Mapping[str, Tensor], directions: int, examples: int) -> dict[str, Tensor]:
    """An uninitialised tensor ``(K, B, P)`` for each parameter's materialised gradients."""
    values = {}
    for name, parameter in parameters.items():
        shape = (directions, examples, parameter.numel())
        values[name] = parameter.new_empty(shape, dtype=accumulation_dtype(parameter.dtype))
    return values


def write_gradients(
    values: Mapping[str, Tensor],
    index: tuple[int, int],
    outputs: Sequence[Tensor] | Sequence[GradientEdge],
    grad_outputs: Sequence[Tensor],
    parameters: Mapping[str, Tensor],
) -> None:
    """Run plain autograd, and write each parameter's gradient to ``values[name][direction, example]``."""
    gradients = torch.autograd.grad(
        outputs, list(parameters.values()), grad_outputs, retain_graph=True, allow_unused=True
    )
    for name, gradient in zip(parameters, gradients, strict=True):
        values[name][index] = 0 if gradient is None else gradient.to_dense().reshape(-1)

"""One sample of the metric: a forward pass, and one backward pass of a random probe.

For each linear map, that gives *rows*: its input and the gradient at its output, at each place where it is
applied. The metric's block for the map is about the Kronecker product of the two sides' Gram matrices.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infometric.core.graph import Edge, Node, reverse_topological
from infometric.core.numerics import RESCALE
from infometric.core.random import keyed_generator
from infometric.engine.engine import Engine, Evaluation
from infometric.engine.gradients import Gradient
from infometric.engine.linear_maps import (
    LinearMap,
    find_biases,
    flatten_to_rows,
    linear_for_shapes,
    linear_map_of,
    linear_slices,
)
from infometric.engine.sites import Site
from infometric.estimators.probe import Probe
from infometric.estimators.tally import Tally
from infometric.geometry.factors import Geometry
from infometric.metric.checks import require_finite
from infometric.optim.minibatch.heads import HeadRows, find_heads
from infometric.schedules.base import StepWithGraph

_ROWS_PER_FEATURE = 8  # more rows than this tell little more about a factor
_MIN_ROWS = 1024

_Graph = Sequence[tuple[Node, Mapping[int, Edge]]]  # each node with its sources, the output first


class Rows(NamedTuple):
    """N rows of one map, scaled so that their Gram matrices are its factors.

    Attributes:
        outputs: The gradients at the output, ``(N, outputs)``.
        inputs: The inputs ``(N, inputs)``, with a constant last column if the map has a bias.
    """

    outputs: Tensor
    inputs: Tensor


@dataclass
class Sample:
    """What the passes over one batch have shown.

    Attributes:
        maps: The linear maps, each with the number of places at which the batch applied it.
        rows: The rows of each map.
        first_maps: Those that read the data, and no trained layer's output. They are found with the maps.
        last_maps: Those whose output reaches no trained matrix. They too are found with the maps.
        heads: The maps that give a regression's outputs, if they were asked for.
        outputs: The model's outputs at the positions that count, ``(N, *event)``.
        examples: The number of examples.
        operations: The number of operations in autograd's graph.
        reruns: How many examples had to be run alone, for parameters without a rule.
    """

    maps: dict[LinearMap, int] = field(default_factory=dict)
    rows: dict[LinearMap, Rows] = field(default_factory=dict)
    first_maps: list[LinearMap] = field(default_factory=list)
    last_maps: list[LinearMap] = field(default_factory=list)
    heads: dict[LinearMap, HeadRows] = field(default_factory=dict)
    outputs: Tensor = field(default_factory=lambda: torch.empty(0, device="cpu"))
    examples: int = 0
    operations: int = 0
    reruns: int = 0


def take_sample(
    engine: Engine,
    geometry: Geometry,
    batch: Any,
    key: Sequence[int],
    known: Collection[LinearMap] | None,
    with_heads: bool = False,
) -> Sample:
    """Sample the metric on a prepared batch. The result is empty if none of its positions counts.

    Args:
        engine: The model.
        geometry: Gives the metric's matrix in output space.
        batch: The batch.
        key: Selects the probe.
        known: The maps to sample. With None, they are found.
        with_heads: Whether to find the `Sample.heads`.
    """
    sample = Sample()
    if engine.runner.is_empty(batch):
        return sample

    with engine.eval_context():
        evaluation = Evaluation(engine, batch)
        generator = keyed_generator(evaluation.output.values.device, *key)
        step = StepWithGraph.of(evaluation, geometry, generator, Tally())
        if not step.positions.counts.any():
            return sample

        def consume(examples: slice, gradients: dict[str, Gradient]) -> None:
            if examples.start:  # a slice is long enough to stand for the batch
                return
            for layer in _find_maps(engine, gradients) if known is None else known:
                weight = gradients.get(layer.names[0])
                if (
                    weight is not None
                    and _is_plain_map(weight)
                    and linear_map_of(weight, layer.names) == layer
                ):
                    _add_rows(sample, layer, weight, examples.stop, step.examples, engine)

        (probe,) = Probe(1).directions(step).iterator
        evaluation.pull_back([probe.vector], consume, grouping="factors")

        plan = evaluation.check_and_plan()
        root = evaluation.output.values.grad_fn
        sample.outputs = step.positions.at(step.positions.rows)
        sample.examples = step.examples
        graph = list(reverse_topological(root)) if root else []
        sample.operations = len(graph)
        if known is None:
            first = _first_parameters(graph, plan.sites)
            sample.first_maps = [layer for layer in sample.maps if layer.names[0] in first]
            matrices = {name for name, parameter in engine.parameters.items() if parameter.ndim > 1}
            last = _last_parameters(graph, [site for site in plan.sites if site.sources & matrices])
            sample.last_maps = [layer for layer in sample.maps if layer.names[0] in last]
        if plan.general or not all(site.direct for site in plan.sites):
            sample.reruns = step.examples
        if with_heads:
            sample.heads = find_heads(evaluation, sample.maps)

    if sample.rows:
        norms = [side.norm() for rows in sample.rows.values() for side in rows]
        require_finite(torch.stack(norms).square(), "The metric", RESCALE)
    return sample


def _first_parameters(graph: _Graph, sites: Sequence[Site]) -> set[str]:
    """The parameters of some sites that are only used on tensors which none of the sites has touched."""
    uses = {site.use.node for site in sites}
    later: set[Node] = set()
    for node, sources in reversed(graph):
        if any(source in uses or source in later for source, _ in sources.values()):
            later.add(node)
    return _only_outside(later, sites)


def _last_parameters(graph: _Graph, sites: Sequence[Site]) -> set[str]:
    """The parameters of some sites whose results reach none of the sites."""
    uses = {site.use.node for site in sites}
    earlier: set[Node] = set()
    for node, sources in graph:
        if node in uses or node in earlier:
            earlier.update(source for source, _ in sources.values())
    return _only_outside(earlier, sites)


def _only_outside(nodes: set[Node], sites: Sequence[Site]) -> set[str]:
    """The parameters of some sites that are not used at any of the nodes."""
    used = {name for site in sites for name in site.sources}
    return used - {name for site in sites if site.use.node in nodes for name in site.sources}


def _is_plain_map(gradient: Gradient) -> bool:
    """Whether a weight is one matrix, and not a table, a stack of experts or a grouped convolution."""
    linear = linear_for_shapes(gradient)
    return linear is not None and linear.grad_output.shape[2] == 1


def _find_maps(engine: Engine, gradients: Mapping[str, Gradient]) -> list[LinearMap]:
    """The plain linear maps among some gradients, each with its bias."""
    maps = {}
    for name, gradient in gradients.items():
        if _is_plain_map(gradient) and (layer := linear_map_of(gradient, (name,))):
            maps[name] = layer

    siblings = engine.layout.by_module()
    candidates = {}
    for name, layer in maps.items():
        others = [other for other in siblings[name.rpartition(".")[0]] if other in gradients.keys() - maps]
        candidates[name] = [other for other in others if engine.parameters[other].numel() == layer.outputs]

    taken = set()
    for weight, bias in sorted(find_biases(candidates, gradients)):
        if bias not in taken and not maps[weight].has_bias:
            maps[weight] = maps[weight].with_bias(bias)
            taken.add(bias)
    return list(maps.values())


def _add_rows(
    sample: Sample, layer: LinearMap, gradient: Gradient, examples: int, batch_size: int, engine: Engine
) -> None:
    """Add a map's rows from the gradients of some ``examples``, using no more of those than it needs."""
    first = linear_for_shapes(gradient)
    assert first is not None
    places = first.grad_output.shape[3]  # in one example
    wanted = max(_MIN_ROWS, _ROWS_PER_FEATURE * max(layer.outputs, layer.inputs))
    examples = min(examples, max(8, wanted // places))

    parts = [linear for _, linear in linear_slices(gradient.select(slice(0, examples)), examples)]
    outputs = engine.layout.cast(torch.cat([flatten_to_rows(part.grad_output)[0] for part in parts]))
    inputs = engine.layout.cast(torch.cat([flatten_to_rows(part.input)[0] for part in parts]))
    if layer.has_bias:
        inputs = torch.nn.functional.pad(inputs, (0, 1), value=1.0)

    # A place that no gradient reaches, such as padding, does not count.
    counts = outputs.any(1, keepdim=True)
    inputs = inputs.where(counts, 0) * counts.sum().clamp_min(1).rsqrt()
    sample.rows[layer] = Rows(outputs * examples**-0.5, inputs)
    sample.maps[layer] = batch_size * places

"""What `laplace` and `influence` share: pair a model with a metric, and take products in its inverse.

The shapes have K directions (backward passes), B examples and D dampings.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

from infometric.applications.pairing import require_own_weights
from infometric.core.errors import ArgumentError, NonFiniteError
from infometric.core.fingerprint import fingerprint_of
from infometric.core.layout import select_parameters
from infometric.core.memory import free_memory
from infometric.core.structures import structures_with
from infometric.core.wording import Phrase
from infometric.engine.absmax import NON_FINITE_REMEDY
from infometric.engine.backward import Grouping
from infometric.engine.engine import Engine, Evaluation
from infometric.engine.gradients import Gradient
from infometric.engine.inner_products import gram_matrices
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.rounding import require_resolved
from infometric.model.eval_context import unwrap

_MEMORY_SHARE = 0.25  # of the free memory, for the gradients of the directions that are held together
_ALWAYS_FITS = 2**24  # elements


def selected_part(metric: object, model: nn.Module, params: str | Sequence[str] | None) -> Metric:
    """The part of the user's ``metric`` over the model's ``params``; by default, all of it."""
    if not isinstance(metric, Metric):
        raise ArgumentError(f"metric is a {type(metric).__name__}.\nGive a result of im.fisher or im.load.")
    if params is None:
        return metric
    return metric.select(list(select_parameters(unwrap(model), params)))


def paired(metric: Metric, engine: Engine, check_fingerprints: bool) -> Metric:
    """A metric on the engine's device and in its dtype, after checking that it is of the engine's model."""
    layout = engine.layout
    metric.layout.check(layout.shapes, "The model")
    if check_fingerprints:
        weights = fingerprint_of(dict(engine.runner.model.named_parameters()))
        require_own_weights(metric.provenance, weights, "The metric", "the model")
    if (metric.layout.device, metric.layout.dtype) == (layout.device, layout.dtype):
        return metric
    return metric.to(layout.device, layout.dtype)


def stored(metric: Metric, damping: float) -> BlockDiagonal:
    """The metric, if it has blocks which ``damping`` makes invertible, despite rounding."""
    if not isinstance(metric, BlockDiagonal):
        raise ArgumentError(
            f"A metric of the structure {metric.structure!r} would need a solve for every example.",
            remedy=Phrase("Use {structure}.", structure=structures_with("accumulator", "blocks")),
        )
    for block in metric.blocks:
        block.damped_eigenvalues(damping)
        require_resolved(block, damping)
    return metric


def inverse_grams(
    evaluation: Evaluation,
    direction: Callable[[int], Tensor],
    count: int,
    metric: BlockDiagonal,
    dampings: Sequence[float],
) -> Tensor:
    """``(J^T z_k) . (G + damping Id)^-1 (J^T z_l)`` for ``count`` directions ``z``, ``(D, B, K, K)``.

    If the gradients of all K do not fit in memory, each pair of groups is backpropagated in its turn.
    """
    layout = metric.layout
    fitting = count
    if count > 2 and count * evaluation.elements_per_direction > _ALWAYS_FITS:
        budget = _MEMORY_SHARE * free_memory(evaluation.output.values.device) / layout.dtype.itemsize
        fitting = int(budget // evaluation.elements_per_direction)
    if fitting >= count:
        return _grams_at_once(evaluation, list(map(direction, range(count))), metric, dampings)

    shape = (len(dampings), evaluation.examples, count, count)
    grams = torch.empty(shape, dtype=layout.dtype, device=layout.device)
    groups = torch.arange(count, device=layout.device).split(max(1, fitting // 2))
    for pair in combinations(groups, 2):
        index = torch.cat(pair)
        vectors = list(map(direction, index.tolist()))
        grams[..., index[:, None], index] = _grams_at_once(evaluation, vectors, metric, dampings)
    return grams


def checked(products: Tensor) -> Tensor:
    """Products of gradients, after checking that they are finite."""
    if not products.isfinite().all():
        raise NonFiniteError(
            "A gradient is NaN or infinite, or too large for its dtype.", remedy=NON_FINITE_REMEDY
        )
    return products


def _grams_at_once(
    evaluation: Evaluation, vectors: Sequence[Tensor], metric: BlockDiagonal, dampings: Sequence[float]
) -> Tensor:
    layout = metric.layout
    shape = (len(dampings), evaluation.examples, len(vectors), len(vectors))
    grams = torch.zeros(shape, dtype=layout.dtype, device=layout.device)

    def add(examples: slice, gradients: dict[str, Gradient]) -> None:
        for block in metric.blocks:
            if not gradients.keys().isdisjoint(block.names):
                grams[:, examples] += gram_matrices(gradients, block, layout, dampings)

    modules = ({name.rpartition(".")[0] for name in block.names} for block in metric.blocks)
    grouping: Grouping = "module" if all(len(names) == 1 for names in modules) else "all"
    evaluation.pull_back(vectors, add, grouping)
    return checked(grams)

"""Metrics for any model that can be sampled, from the scores of its outcomes."""

import math
from collections.abc import Iterable, Mapping
from typing import overload

import torch
from torch import Tensor, nn
from torch.autograd import grad

from infometric.core.errors import ArgumentError, DataError, ModelError, ShapeError
from infometric.core.layout import Layout, select_parameters
from infometric.core.memory import require_memory
from infometric.core.numerics import to_float64
from infometric.core.provenance import Provenance
from infometric.engine.jacobian import jacobian
from infometric.geometry.energetic.distances import Array
from infometric.geometry.energetic.embedding import DistanceError, as_matrix, require_definite
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.lowrank import LowRankBlock
from infometric.metric.solvers import require_finite


def from_scores(
    scores: Array | Mapping[str, Array], distances: Array | None = None, *, unbiased: bool = False
) -> Metric:
    """The Fisher or energetic information, from n outcomes that were drawn from the model.

    With the scores as the rows of ``S``, and ``C`` those less their mean,

        F = S^T S / n,      E = -C^T D C / (n - 1)^2.

    Both are positive semidefinite, and ``E`` is too large by O(1/n). The result has a rank of at most
    n, solves in n x n space, and can be added to another of its kind or to a dense metric.

    Args:
        scores: The gradient of each outcome's log-probability: ``(n, P)``, or ``(n, *shape)`` for each
            parameter's name. `per_sample_scores` computes them.
        distances: ``(n, n)`` between the outcomes, conditionally negative definite. None gives the Fisher.
        unbiased: Estimate ``E`` without bias and with error bars, from U-centred distances. It needs
            n >= 4, and is often indefinite: use it to measure, not to precondition.

    Example:
        >>> import torch, infometric as im
        >>> mean = torch.zeros(1, requires_grad=True)
        >>> outcomes = torch.tensor([[-1.0], [1.0]])
        >>> scores = im.per_sample_scores(torch.distributions.Normal(mean, 1).log_prob(outcomes), mean)
        >>> im.from_scores(scores).trace(), im.from_scores(scores, torch.cdist(outcomes, outcomes)).trace()
        (1.0, 4.0)
    """
    layout, left = _as_rows(scores)
    count, notes = len(left), []
    if distances is None:
        right, estimator, order = left / count, "the mean of sampled scores' squares", 1
    else:
        centred = to_float64(left) - to_float64(left).mean(0)
        table = _as_table(distances, count).to(centred.device)
        if unbiased:
            right = _u_centred(table) @ to_float64(left) / -(count * (count - 3))
            estimator, order = "the unbiased form from sampled scores", 2
            notes.append("The unbiased form may have negative eigenvalues.")
        else:
            pulled = table @ centred
            left, right = centred, (pulled - pulled.mean(0)) / -((count - 1) ** 2)
            estimator, order = "the positive semidefinite form from sampled scores", 0
            notes.append("This form is too large by O(1/n), and has no error bars; unbiased=True has.")
    block = LowRankBlock(tuple(layout.shapes), layout.cast(left), layout.cast(right))
    require_finite(block.diagonal(), "The information", "Rescale the scores, or give them in float64.")
    stderr = None
    if order and count > 1:  # an average over `order` samples at a time has that many times the spread
        terms = to_float64(block.left * block.right)
        stderr = layout.unflatten(layout.cast(order * math.sqrt(count) * terms.std(0)))
    provenance = Provenance(
        kind="Fisher" if distances is None else "energetic",
        family="a sampled model",
        estimator=estimator,
        seed=0,
        error=None if stderr is None else "population",
        examples=count,
        passes=1.0,
        notes=tuple(notes),
    )
    return BlockDiagonal("sampled", [block], layout, provenance, stderr)


@overload
def per_sample_scores(
    log_probs: Tensor, parameters: nn.Module | Mapping[str, Tensor]
) -> dict[str, Tensor]: ...
@overload
def per_sample_scores(log_probs: Tensor, parameters: Tensor | Iterable[Tensor]) -> Tensor: ...
def per_sample_scores(
    log_probs: Tensor, parameters: nn.Module | Mapping[str, Tensor] | Tensor | Iterable[Tensor]
) -> Tensor | dict[str, Tensor]:
    """The gradient of each of n log-probabilities.

    The work is linear in n where they come from one batch of a model with fast rules (see `Metric.paths`),
    or are stacked from separate runs. The other parameters, P in all, take ``min(n, P)`` backward passes.

    Args:
        log_probs: ``(n, ...)``, attached to the parameters. Further axes, such as an episode's steps,
            are summed. The outcomes must not be attached: draw them with ``sample``, not ``rsample``.
        parameters: A module, a mapping from names to tensors, a tensor, or several.

    Returns:
        ``(n, *shape)`` by name for a module or a mapping, and otherwise ``(n, P)``. The graph is kept,
        and no ``.grad`` is touched.
    """
    named = _as_named(parameters)
    if not isinstance(log_probs, Tensor) or log_probs.ndim == 0 or len(log_probs) == 0:
        raise ShapeError("log_probs must be a tensor with a row for each sample.\nDo not sum over samples.")
    layout, tensors = Layout.of(named), list(named.values())
    size = 3 * len(log_probs) * layout.size * layout.dtype.itemsize
    require_memory(
        size, layout.device, f"holding {len(log_probs):,} scores", "Use fewer samples or parameters."
    )
    with torch.enable_grad():
        whole = log_probs.sum()
        parts = grad(whole, tensors, retain_graph=True, allow_unused=True) if whole.requires_grad else ()
        if all(part is None for part in parts):
            raise ModelError(
                "The log-probabilities depend on none of the parameters, as far as autograd can see.\n"
                "Compute them from these parameters, outside torch.no_grad()."
            )
        with torch.autocast(layout.device.type, enabled=False):
            rows = torch.cat([layout.cast(part) for part in jacobian(log_probs, named).values()], 1)
    return layout.unflatten(rows) if isinstance(parameters, nn.Module | Mapping) else rows


def _as_named(parameters: object) -> Mapping[str, Tensor]:
    if isinstance(parameters, nn.Module):
        return select_parameters(parameters, None)
    if not isinstance(parameters, Mapping):
        several = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
        listed = parameters if several else [parameters]
        parameters = {str(number): tensor for number, tensor in enumerate(listed)}  # type: ignore[arg-type,var-annotated]
    if not parameters or not all(isinstance(p, Tensor) and p.requires_grad for p in parameters.values()):
        raise ArgumentError("parameters must be a module, or tensors that all require a gradient.")
    return parameters


def _as_rows(scores: Array | Mapping[str, Array]) -> tuple[Layout, Tensor]:
    """The parameters' layout, and a copy of the scores as ``(n, P)``."""
    given = scores if isinstance(scores, Mapping) else {"parameters": scores}
    try:
        parts = {name: _as_tensor(part).detach() for name, part in given.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError("scores must be an array of numbers, or a mapping from names to such.") from error
    shapes = [tuple(part.shape) for part in parts.values()]
    fits = len({shape[:1] for shape in shapes}) == 1 and all(shape and all(shape) for shape in shapes)
    if not fits or (given is not scores and len(shapes[0]) != 2):
        raise ShapeError(
            f"The scores have the shape {' and '.join(map(str, shapes)) or 'of nothing'}.\n"
            "Give (n, P) for n samples, or (n, *shape) for each parameter's name."
        )
    if any(part.is_complex() for part in parts.values()):
        raise DataError("The scores are complex.\nGive real and imaginary parts as separate parameters.")
    layout = Layout.of({name: part[0] for name, part in parts.items()})
    rows = torch.cat([layout.cast(part).reshape(len(part), -1) for part in parts.values()], 1)
    return layout, require_finite(rows, "A score", "Look for an outcome of probability zero.")


def _as_tensor(array: Array) -> Tensor:
    return array if isinstance(array, Tensor) else torch.as_tensor(array, device="cpu")


def _as_table(distances: Array, count: int) -> Tensor:
    table = as_matrix(distances)
    if len(table) != count:
        raise DistanceError(
            f"There are distances between {len(table):,} outcomes, but {count:,} scores.\n"
            "Give the distances between the samples themselves, as torch.cdist(samples, samples) does."
        )
    require_definite(table)
    return ((table.double() + table.double().T) / 2).fill_diagonal_(0)


def _u_centred(table: Tensor) -> Tensor:
    """Distances less their rows' and columns' parts, which would add noise and nothing else."""
    if (count := len(table)) < 4:
        raise DataError(f"The unbiased form needs at least 4 samples, not {count}.")
    sums = table.sum(1) / (count - 2)
    return (table - sums - sums[:, None] + sums.sum() / (count - 1)).fill_diagonal_(0)

"""`from_scores` and `per_sample_scores`: metrics for any model that can be sampled.

A score is the gradient of one outcome's log-probability. These entry points need no family and no data set,
so they also serve policies and sequence models, whose outcomes cannot be enumerated.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.autograd import grad

from infometric.core.errors import ArgumentError, DataError, ModelError, ShapeError
from infometric.core.graph import reverse_topological
from infometric.core.layout import Layout, select_parameters
from infometric.core.memory import require_memory
from infometric.core.numerics import to_float64
from infometric.core.provenance import Provenance
from infometric.engine.jacobian import jacobian
from infometric.geometry.energetic.distances import ArrayLike
from infometric.geometry.energetic.embedding import (
    DistanceError,
    as_distance_matrix,
    require_conditionally_negative_definite,
)
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.checks import require_finite
from infometric.metric.lowrank import LowRankBlock
from infometric.model.checkpoint_detection import refuse_reentrant_checkpoint, refuse_traceless_checkpoint


def from_scores(
    scores: ArrayLike | Mapping[str, ArrayLike], distances: ArrayLike | None = None, *, unbiased: bool = False
) -> Metric:
    """Estimate the Fisher or the energetic information from n outcomes that were drawn from the model.

    Let ``S`` have the scores as its rows, ``C`` be ``S`` less its mean row, and ``D`` be the distances. The
    Fisher ``F`` and the energetic information ``E`` over the P parameters are then estimated as

        F = S^T S / n,      E = -C^T D C / (n - 1)^2.

    Both are positive semidefinite, and ``E`` is too large by O(1/n).

    Args:
        scores: The gradient of each outcome's log-probability: ``(n, P)``, or ``(n, *shape)`` for each
            parameter's name. `per_sample_scores` computes them.
        distances: The distances ``(n, n)`` between the outcomes, for the energetic information. They must be
            conditionally negative definite. None gives the Fisher information.
        unbiased: Whether to estimate ``E`` without bias and with error bars, from U-centred distances. That
            needs n >= 4, and the result is often indefinite: use it to measure, not to precondition.

    Returns:
        A metric of the structure ``"sampled"``. Its rank is at most n, and it solves in an n x n space. It
        can be added to another such metric, or to a dense one.

    Example:
        >>> import torch, infometric as im
        >>> mean = torch.zeros(1, requires_grad=True)
        >>> outcomes = torch.tensor([[-1.0], [1.0]])
        >>> scores = im.per_sample_scores(torch.distributions.Normal(mean, 1).log_prob(outcomes), mean)
        >>> im.from_scores(scores).trace(), im.from_scores(scores, torch.cdist(outcomes, outcomes)).trace()
        (1.0, 4.0)
    """
    # Each form is `left^T right`, where `left` holds the scores. Two of them are U-statistics: means over all
    # sets of `degree` different samples.
    layout, left = _as_score_matrix(scores)
    count = len(left)
    notes: tuple[str, ...] = ()
    if distances is None:
        right = left / count
        degree = 1
        estimator = "the mean of sampled scores' squares"
    elif unbiased:
        right = _unbiased_right_factor(left, distances)
        degree = 2
        estimator = "the unbiased form from sampled scores"
        notes = ("The unbiased form may have negative eigenvalues.",)
    else:
        left, right = _semidefinite_factors(left, distances)
        degree = None
        estimator = "the positive semidefinite form from sampled scores"
        notes = ("This form is too large by O(1/n), and has no error bars; unbiased=True has.",)

    block = LowRankBlock(tuple(layout.shapes), layout.cast(left), layout.cast(right))
    require_finite(block.diagonal(), "The information", "Rescale the scores, or give them in float64.")

    stderr = None
    if degree is not None and count > 1:
        # The diagonal is a sum of one term per sample. A U-statistic has `degree` times the standard error
        # that independent terms would give it.
        terms = to_float64(block.left * block.right)
        stderr = layout.unflatten(layout.cast(degree * math.sqrt(count) * terms.std(0)))

    provenance = Provenance(
        kind="Fisher" if distances is None else "energetic",
        family="a sampled model",
        estimator=estimator,
        seed=0,
        error=None if stderr is None else "population",
        examples=count,
        passes=1.0,
        notes=notes,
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
    """Compute the gradient of each of n log-probabilities, for `from_scores`.

    The work is linear in n where they come from one batch of a model with fast rules (see `Metric.paths`),
    or are stacked from separate runs. The other parameters, P in all, take ``min(n, P)`` backward passes.

    Args:
        log_probs: The log-probabilities ``(n, ...)``, with their autograd graph. Further axes, such as an
            episode's steps, are summed. The outcomes must not be in that graph: draw them with ``sample``,
            not ``rsample``.
        parameters: A module, a mapping from names to tensors, a tensor, or an iterable of tensors.

    Returns:
        For a module or a mapping, ``(n, *shape)`` for each parameter's name, and otherwise ``(n, P)``. The
        graph is retained, and no ``.grad`` is changed.
    """
    named_parameters = _as_named_parameters(parameters)
    if not isinstance(log_probs, Tensor) or log_probs.ndim == 0 or len(log_probs) == 0:
        raise ShapeError("log_probs must be a tensor with a row for each sample.\nDo not sum over samples.")

    layout = Layout.of(named_parameters)
    count = len(log_probs)
    nbytes = 3 * count * layout.size * layout.dtype.itemsize
    require_memory(nbytes, layout.device, f"holding {count:,} scores", "Use fewer samples or parameters.")

    if log_probs.grad_fn is not None:
        refuse_reentrant_checkpoint(node for node, _ in reverse_topological(log_probs.grad_fn))

    with torch.enable_grad():
        unreached = _unreached(log_probs, named_parameters)
        if len(unreached) == len(named_parameters):
            raise ModelError(
                "The log-probabilities depend on none of the parameters, as far as autograd can see.\n"
                "Compute them from these parameters, outside torch.no_grad() and reentrant checkpoints."
            )
        if log_probs.grad_fn is not None:
            refuse_traceless_checkpoint(log_probs.grad_fn, unreached)

        with torch.autocast(layout.device.type, enabled=False):
            gradients = [layout.cast(gradient) for gradient in jacobian(log_probs, named_parameters).values()]
            scores = torch.cat(gradients, 1)

    if isinstance(parameters, nn.Module | Mapping):
        return layout.unflatten(scores)
    return scores


def _unreached(log_probs: Tensor, parameters: Mapping[str, Tensor]) -> list[str]:
    """The parameters that are not in the graph of ``log_probs``."""
    summed = log_probs.sum()
    if not summed.requires_grad:
        return list(parameters)
    gradients = grad(summed, list(parameters.values()), retain_graph=True, allow_unused=True)
    return [name for name, gradient in zip(parameters, gradients, strict=True) if gradient is None]


def _as_named_parameters(parameters: object) -> Mapping[str, Tensor]:
    """Check the argument of `per_sample_scores`. Tensors that have no names are numbered."""
    if isinstance(parameters, nn.Module):
        return select_parameters(parameters, patterns=None)

    named: Mapping[str, Any]
    if isinstance(parameters, Mapping):
        named = parameters
    elif isinstance(parameters, Iterable) and not isinstance(parameters, Tensor):
        named = {str(number): tensor for number, tensor in enumerate(parameters)}
    else:
        named = {"0": parameters}

    if not named or not all(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in named.values()):
        raise ArgumentError("parameters must be a module, or tensors that all require a gradient.")
    return named


def _as_score_matrix(scores: ArrayLike | Mapping[str, ArrayLike]) -> tuple[Layout, Tensor]:
    """Check the scores, and return the parameters' layout and a copy of the scores as ``(n, P)``."""
    arrays = scores if isinstance(scores, Mapping) else {"parameters": scores}
    try:
        tensors = {name: _as_tensor(array).detach() for name, array in arrays.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError("scores must be an array of numbers, or a mapping from names to such.") from error

    shapes = [tuple(tensor.shape) for tensor in tensors.values()]
    same_count = len({shape[:1] for shape in shapes}) == 1
    nonempty = all(tensor.ndim > 0 and tensor.numel() > 0 for tensor in tensors.values())
    named_or_matrix = isinstance(scores, Mapping) or len(shapes[0]) == 2
    if not (same_count and nonempty and named_or_matrix):
        raise ShapeError(
            f"The scores have the shape {' and '.join(map(str, shapes)) or 'of nothing'}.\n"
            "Give (n, P) for n samples, or (n, *shape) for each parameter's name."
        )
    if any(tensor.is_complex() for tensor in tensors.values()):
        raise DataError("The scores are complex.\nGive real and imaginary parts as separate parameters.")

    layout = Layout.of({name: tensor[0] for name, tensor in tensors.items()})
    matrix = torch.cat([layout.cast(tensor).reshape(len(tensor), -1) for tensor in tensors.values()], 1)
    return layout, require_finite(matrix, "A score", "Look for an outcome of probability zero.")


def _as_tensor(array: ArrayLike) -> Tensor:
    return array if isinstance(array, Tensor) else torch.as_tensor(array, device="cpu")


def _as_distance_matrix(distances: ArrayLike, count: int) -> Tensor:
    """Check the distances between ``count`` outcomes, and make them exactly symmetric, in float64."""
    matrix = as_distance_matrix(distances)
    if len(matrix) != count:
        raise DistanceError(
            f"There are distances between {len(matrix):,} outcomes, but {count:,} scores.\n"
            "Give the distances between the samples themselves, as torch.cdist(samples, samples) does."
        )
    require_conditionally_negative_definite(matrix)

    matrix = matrix.double()
    return ((matrix + matrix.T) / 2).fill_diagonal_(0)


def _semidefinite_factors(scores: Tensor, distances: ArrayLike) -> tuple[Tensor, Tensor]:
    """``C`` and ``-D C / (n - 1)^2`` of `from_scores`, ``(n, P)`` in float64, centred over the samples."""
    count = len(scores)
    centred = to_float64(scores) - to_float64(scores).mean(0)
    product = _as_distance_matrix(distances, count).to(centred.device) @ centred
    return centred, (product - product.mean(0)) / -((count - 1) ** 2)


def _unbiased_right_factor(scores: Tensor, distances: ArrayLike) -> Tensor:
    """``-U S / (n (n - 3))``, ``(n, P)`` in float64, where ``U`` holds the U-centred distances."""
    count = len(scores)
    scores = to_float64(scores)
    matrix = _as_distance_matrix(distances, count).to(scores.device)
    return _u_centre(matrix) @ scores / -(count * (count - 3))


def _u_centre(distances: Tensor) -> Tensor:
    """Centre distances ``(n, n)``: keep the zero diagonal, and make every row and column sum to zero.

    The row and column effects that this subtracts would add only noise.
    """
    count = len(distances)
    if count < 4:
        raise DataError(f"The unbiased form needs at least 4 samples, not {count}.")

    row_effects = distances.sum(1) / (count - 2)
    overall_effect = row_effects.sum() / (count - 1)
    return (distances - row_effects - row_effects[:, None] + overall_effect).fill_diagonal_(0)

"""Estimate how far one metric is from another, using only matrix-vector products."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, check_count
from infometric.core.layout import Layout
from infometric.core.numerics import norm
from infometric.core.random import keyed_generator, signs_like
from infometric.metric.base import Metric, require_same_parameters

_MAX_ELEMENTS = 2**25  # the most elements in one batch of test vectors


class Estimate(NamedTuple):
    """A number with its standard error."""

    value: float
    stderr: float

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.3g} +- {self.stderr:.2g}"


def approximation_error(info: Metric, reference: Metric, *, probes: int = 32, seed: int = 0) -> Estimate:
    """The relative Frobenius distance ``|info - reference| / |reference|``, from matrix-vector products.

    For a vector ``v`` of random signs, the mean of ``|A v|^2`` is ``|A|^2``. Both norms are estimated from
    the same vectors, and the jackknife gives the standard error of their ratio. Matrices with at most
    ``probes`` rows are compared exactly.

    Args:
        info: The approximation, such as a KFAC.
        reference: What it approximates, such as an implicit metric computed with the `Exact` estimator.
            Sampling noise in either metric counts towards the distance.
        probes: The number of products with each metric.
        seed: The seed of the signs.

    Example:
        >>> import torch, infometric as im
        >>> info = im.fisher(torch.nn.Linear(2, 1), torch.ones(1, 2), "gaussian")
        >>> im.approximation_error(1.5 * info, info)
        Estimate(value=0.5, stderr=0.0)
    """
    layout = require_same_parameters(info, info, "info").layout  # only checks that info is a Metric
    require_same_parameters(info, reference, "The reference")
    check_count("probes", probes, least=2)
    check_count("seed", seed, least=0)

    is_exact = layout.size <= probes
    dtype = torch.promote_types(layout.dtype, reference.layout.dtype)
    norms = []  # for each vector v, the norms of (info - reference) v and of reference v
    for vectors in _test_vectors(layout, dtype, probes, seed):
        expected = reference @ vectors
        errors = info @ vectors - expected
        for error, product in zip(errors.T, expected.T, strict=True):
            norms.append((norm(error), norm(product)))

    norm_pairs = torch.tensor(norms, dtype=torch.float64, device="cpu")
    reference_norms = norm_pairs[:, 1]
    if not reference_norms.any():
        raise ArgumentError("The reference is zero, so no distance is relative to it.\nSwap the two metrics.")
    squares = (norm_pairs / reference_norms.max()).square()  # scaled so that squaring stays in range
    squared_error, squared_reference = squares.sum(0)
    stderr = 0.0 if is_exact else _jackknife_stderr(squares)
    return Estimate(math.sqrt(squared_error / squared_reference), stderr)


def _test_vectors(layout: Layout, dtype: torch.dtype, probes: int, seed: int) -> Iterator[Tensor]:
    """Yield batches of columns ``(P, n)``: random signs, or all P unit vectors if ``P <= probes``."""
    generator = keyed_generator(layout.device, seed)
    count = min(probes, layout.size)
    step = max(1, _MAX_ELEMENTS // layout.size)
    for start in range(0, count, step):
        rows = torch.zeros(min(step, count - start), layout.size, dtype=dtype, device=layout.device)
        if layout.size <= probes:
            rows.diagonal(start).fill_(1)
        else:
            rows = signs_like(rows, generator)
        yield rows.T


def _jackknife_stderr(squares: Tensor) -> float:
    """The standard error of ``sqrt(squares[:, 0].sum() / squares[:, 1].sum())``."""
    count = len(squares)
    numerators, denominators = (squares.sum(0) - squares).T
    leave_one_out = (numerators / denominators).sqrt()
    return float(leave_one_out.std().nan_to_num(math.inf)) * (count - 1) / math.sqrt(count)

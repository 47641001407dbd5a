"""Inverses of a damped metric, for each way of storing it, that are cheap enough to apply at every step."""

import torch
from torch import Tensor

from infometric.core.numerics import to_float64
from infometric.core.random import keyed_generator
from infometric.metric.base import Metric
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.blocks import Block, DenseBlock, eigh_float64
from infometric.metric.kronecker import KroneckerBlock
from infometric.metric.lowrank import LowRankBlock
from infometric.metric.solvers import ConjugateGradients, Operator
from infometric.optim.exact.solve import invert_dense, invert_low_rank

# A step with a matrix-free metric stops its solve at this relative residual, or after this many products.
_CG_TOLERANCE = 1e-3
_CG_MAX_PRODUCTS = 50

_MIN_SKETCHED_FEATURES = 256  # a smaller Kronecker factor is always inverted exactly
_FEATURES_PER_EIGENVECTOR = 8  # `_sketched_inverse` keeps one eigenvector for this many features


def preconditioner(metric: Metric, damping: float) -> Operator:
    """A positive definite approximation of ``(metric + damping Id)^-1``, as a function of one row ``(1, P)``.

    P is the number of parameters. The result is exact for a dense, low-rank or diagonal block. Any
    factorisation is done here, once.
    """
    if not isinstance(metric, BlockDiagonal):
        return lambda rows: _truncated_cg(metric, rows, damping)

    inverses = {block: _invert_block(block, damping) for block in metric.blocks}

    def solve_block(block: Block, block_rows: Tensor) -> Tensor:
        return inverses[block](block_rows)

    return lambda rows: metric.blockwise(rows, solve_block)


def _invert_block(block: Block, damping: float) -> Operator:
    if isinstance(block, DenseBlock):
        return invert_dense(block.matrix, damping)
    if isinstance(block, LowRankBlock):
        return invert_low_rank(block.left, damping)
    if isinstance(block, KroneckerBlock):
        return _invert_kronecker(block, damping)
    return lambda rows: block.solve(rows, damping)


def _invert_kronecker(block: KroneckerBlock, damping: float) -> Operator:
    """Invert a Kronecker product with factored damping (Martens and Grosse, 2015).

    The damping is shared between the output factor ``S`` and the input factor ``A``, so that each can be
    inverted alone. With ``pi`` the square root of the ratio of their mean eigenvalues, the result inverts

        (S + pi sqrt(damping) Id) (x) (A + sqrt(damping) / pi Id).
    """
    output_scale = to_float64(block.outputs.diagonal(dim1=1, dim2=2)).mean(1)
    input_scale = to_float64(block.inputs.diagonal(dim1=1, dim2=2)).mean(1)
    pi = torch.where(output_scale * input_scale > 0, output_scale / input_scale, 1).sqrt()
    solve_outputs = _invert_factor(block.outputs, damping**0.5 * pi)
    solve_inputs = _invert_factor(block.inputs, damping**0.5 / pi)

    def solve(rows: Tensor) -> Tensor:
        matrices = block.fold(rows)[0]  # the one row as weight matrices, (groups, outputs, inputs)
        matrices = solve_outputs(matrices.mT).mT
        matrices = solve_inputs(matrices)
        return block.unfold(matrices[None])

    return solve


def _invert_factor(factors: Tensor, dampings: Tensor) -> Operator:
    """Multiplication from the right by ``(factor + damping Id)^-1``.

    There are ``factors (G, n, n)`` and ``dampings (G,)`` for a layer's G groups, as in a grouped convolution.
    """
    damped = factors.clone()
    diagonal = damped.diagonal(dim1=1, dim2=2)
    # With less damping than its rounding error, a factor might not be positive definite.
    rounding = 8 * torch.finfo(factors.dtype).eps * diagonal.sum(1)
    diagonal += dampings.to(rounding).maximum(rounding)[:, None]

    if damped.shape[-1] >= _MIN_SKETCHED_FEATURES:
        sketched = _sketched_inverse(damped)
        if sketched is not None:
            return sketched

    inverses = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    return lambda matrices: matrices @ inverses


def _sketched_inverse(factors: Tensor) -> Operator | None:
    """A low-rank inverse of damped ``factors (G, n, n)``, which takes a quarter of the arithmetic to apply.

    The leading eigenvalues ``L``, with the eigenvectors ``U``, are inverted exactly, and all the others are
    replaced by their mean ``m``:

        inverse = (Id + U (m / L - 1) U^T) / m

    That is accurate only if damping has made the others nearly equal. If it has not, the result is None.
    """
    groups, size, _ = factors.shape
    rank = size // _FEATURES_PER_EIGENVECTOR
    scales = factors.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]  # the mean eigenvalues

    # Randomised subspace iteration, on factors that are scaled to a mean eigenvalue of 1.
    generator = keyed_generator(factors.device, 0)
    basis = torch.randn(groups, size, rank, generator=generator, dtype=factors.dtype, device=factors.device)
    for _ in range(2):
        basis = torch.linalg.qr(factors @ basis / scales).Q
    eigenvalues, rotation = eigh_float64(basis.mT @ factors @ basis / scales)
    eigenvalues = eigenvalues.to(basis)  # in ascending order

    tail_mean = (size - eigenvalues.sum(1, keepdim=True)) / (size - rank)
    tail_is_flat = (eigenvalues[:, :1] <= 1.5 * tail_mean) & (tail_mean > 1e-3)
    if not tail_is_flat.all():
        return None

    eigenvectors = basis @ rotation.to(basis)
    correction = (tail_mean / eigenvalues - 1)[..., None] * eigenvectors.mT

    def solve(matrices: Tensor) -> Tensor:
        corrected = torch.baddbmm(matrices, matrices @ eigenvectors, correction)
        return corrected.div_(tail_mean[..., None] * scales)

    return solve


def _truncated_cg(metric: Metric, rows: Tensor, damping: float) -> Tensor:
    """Solve approximately with a matrix-free metric, by conjugate gradients with a diagonal preconditioner.

    The iteration starts from zero. Every iterate is then a descent direction, so it is safe to stop early.
    """

    def damped_product(vectors: Tensor) -> Tensor:
        return (metric @ vectors.T).T + damping * vectors

    scale = to_float64(rows).norm().to(rows)  # the solve is for a unit vector, whose squares stay in range
    solution = torch.zeros_like(rows)
    damped_diagonal = metric.layout.flatten(metric.diagonal()) + damping
    solver = ConjugateGradients(precondition=lambda residuals: residuals / damped_diagonal)
    solver.descend(damped_product, solution, rows / scale, _CG_TOLERANCE, _CG_MAX_PRODUCTS)
    return solution.mul_(scale)

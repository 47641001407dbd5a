"""Cumulants of any exponential family, as derivatives of its log-partition function."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from infometric.core.graph import float64_variable
from infometric.geometry.families.cumulants import Cumulants, QuadratureNode, dot
from infometric.geometry.families.explicit_cumulants import ExplicitCumulants

_NULL_EIGENVALUE = 1e-13  # an eigenvalue of a correlation matrix below this is taken for zero


class AutodiffCumulants(Cumulants):
    """Cumulants by autodiff: that of order m is the m-th derivative of the log-partition function ``A``.

    Args:
        mean_function: Maps natural parameters ``(N, C)`` to the mean ``grad A``, differentiably.
        natural: The natural parameters, ``(..., C)`` for a sufficient statistic with C entries.
    """

    def __init__(self, mean_function: Callable[[Tensor], Tensor], natural: Tensor) -> None:
        self._mean_function = mean_function
        self._natural = natural
        super().__init__(self._mean_derivative(vectors=()))

    def nodes(self) -> Iterator[QuadratureNode]:
        # Whiten the statistic, so that the weights of the quadrature rule are well conditioned.
        covariance = self.tensor(2)
        stds = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(1e-150).sqrt()[..., None]
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance / stds / stds.mT)
        # A redundant statistic, such as a one-hot vector, has null eigenvalues.
        nonzero = (eigenvalues > _NULL_EIGENVALUE)[..., None, :]
        roots = eigenvalues.clamp_min(_NULL_EIGENVALUE).sqrt()[..., None, :]
        whitening = (eigenvectors / stds / roots * nonzero).movedim(-1, 0).contiguous()
        basis = eigenvectors * stds * roots * nonzero

        whitened = [self._materialise(self.contract, order, basis=whitening) for order in (2, 3, 4)]
        return ExplicitCumulants(self.mean, basis, whitened).nodes()

    def _contract(self, vectors: Sequence[Tensor]) -> Tensor:
        return dot(self._mean_derivative(vectors[:-1]), vectors[-1])

    def _mean_derivative(self, vectors: Sequence[Tensor]) -> Tensor:
        """Differentiate the mean along each of the vectors in turn, ``(..., C)``."""
        natural, *directions = torch.broadcast_tensors(self._natural, *vectors)
        with float64_variable(natural.reshape(-1, natural.shape[-1])) as point:
            derivative = self._mean_function(point)
            for direction in directions:
                if not derivative.requires_grad:  # a constant, as the second derivative is for a Gaussian
                    return torch.zeros_like(natural)
                # The derivatives of A are symmetric, so a VJP is also the directional derivative.
                cotangent = direction.reshape(point.shape).clone()
                (derivative,) = torch.autograd.grad(
                    derivative, point, cotangent, create_graph=True, materialize_grads=True
                )
        return derivative.detach().view(natural.shape)

"""The leading directions of a wide layer's inputs, which are followed through its gradients.

A gradient's rows are combinations of the batch's inputs. So they give a new look at those in every step,
where a sample of the metric is rare. The directions come from Oja's (1982) rule on the whitened rows.
"""

import torch
from torch import Tensor

from infometric.core.random import keyed_generator
from infometric.optim.minibatch.factors import leading_within

_WHITENING_RIDGE = 0.05  # of the mean eigenvalue
_TURN = 0.1  # the share of the sketch that is forgotten in a turn
_WEIGHTS_PULL = 0.03  # of a gradient's
_TETHER = 1e-5  # holds a direction that no row has


class Subspace:
    """An orthonormal basis of r directions among n features, which turns by little at a time.

    Attributes:
        vectors: The basis, ``(n, r)``. It is zero until `start`.
        sketch: The running sum of the rows' Gram matrices, times the basis.
    """

    def __init__(self, like: Tensor, features: int, rank: int) -> None:
        self.rank = rank
        self.vectors, self.sketch = like.new_zeros(2, features, rank)

    def start(self, rows: Tensor) -> None:
        """Begin with about the leading directions of some inputs."""
        rows = rows / rows.norm().clamp_min(torch.finfo(rows.dtype).tiny)
        span = torch.empty_like(self.vectors).normal_(generator=keyed_generator(rows.device, 0))
        for _ in range(2):
            span = torch.linalg.qr(rows.T @ (rows @ span) + _TETHER * span).Q
        self.vectors.copy_(leading_within(span, rows))
        self.sketch.copy_(rows.T @ (rows @ self.vectors) + _TETHER * self.vectors)

    def follow(self, rows: Tensor, coordinates: Tensor) -> None:
        """Add some rows of a gradient, with their ``coordinates`` in the basis, to the sketch."""
        gram = rows @ rows.T
        scale = gram.diagonal().mean().clamp_min(torch.finfo(gram.dtype).tiny)
        gram.div_(scale).diagonal().add_(_WHITENING_RIDGE)
        whitened = torch.linalg.solve_ex(gram, coordinates / scale).result
        self.sketch.addmm_(rows.T, whitened, alpha=1 / len(rows))

    def turn(self, weight: Tensor) -> Tensor:
        """Move the basis to the sketch. Returns the matrix that carries coordinates over to the new one.

        The gradient fades in a direction that has been learnt, so the rows of the ``weight`` count too.
        """
        pull = _WEIGHTS_PULL / weight.norm().square().clamp_min(torch.finfo(weight.dtype).tiny)
        self.sketch.addmm_(weight.T, weight @ self.vectors * pull)
        vectors, triangle = torch.linalg.qr(self.sketch)
        vectors = vectors * torch.ones_like(triangle[0]).copysign(triangle.diagonal())
        carry: Tensor = self.vectors.T @ vectors
        self.vectors.copy_(vectors)
        self.sketch.copy_(torch.addmm(vectors, self.sketch, carry, beta=_TETHER, alpha=1 - _TURN))
        return carry

    def remove_from(self, rows: Tensor) -> Tensor:
        """Leave only the part of each row that is orthogonal to the basis, in place."""
        return rows.addmm_(rows @ self.vectors, self.vectors.T, alpha=-1)

"""Cumulants of a one-hot statistic. Contractions and norms cost O(C), and keep their digits.

On a confident model the textbook power sums cancel: at a logit gap of 21 they are all rounding, even
in float64. So the likeliest class is kept apart, and its ``1 - p`` is the sum of the others.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from infometric.geometry.families.cumulants import Cumulants, Node, dot, entrywise_norm


class ClassCumulants(Cumulants):
    """The cumulants of the categorical distributions with logits ``(..., C)``."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits.softmax(-1))
        self._largest, self._top = self.mean.max(-1, keepdim=True)
        self._others = self.mean.scatter(-1, self._top, 0)
        self._rest = _total(self._others)
        self._complement = (1 - self.mean).scatter_(-1, self._top, self._rest)

    @property
    def node_count(self) -> int:
        return self.mean.shape[-1]

    def nodes(self) -> Iterator[Node]:
        for label, weight in enumerate(self.mean.unbind(-1)):
            residual = -self.mean
            residual[..., label] = self._complement[..., label]
            yield Node(residual, weight, weight, weight)

    def marginals(self) -> tuple[Tensor, Tensor]:
        variances = self.mean * self._complement
        return variances, variances * (1 - 3 * variances)

    def information_norm(self, q: float = 2) -> Tensor:
        variances, _ = self.marginals()
        if q == math.inf:
            return variances.amax(-1)
        scale = self._rest.clamp_min(1e-300)
        others = self._others / scale
        among_others = (self._rest**q * (_total(others**q) ** 2 - _total(others ** (2 * q)))).clamp_min(0)
        parts = [variances / scale, 2 ** (1 / q) * self._largest * others, among_others ** (1 / q)]
        return entrywise_norm(torch.cat(parts, -1), q, -1) * scale[..., 0]

    def excess_norm(self, q: float = 2) -> Tensor:
        """The entrywise ``q``-norm of ``T`` at each position. Only ``q = 2`` does without the tensor."""
        if q != 2:
            return super().excess_norm(q)
        # |T|^2 = E (delta . delta')^4 - 2 E I(delta, delta)^2 + |I|^4, for independent delta and delta'.
        top, r, rest = self._largest, self._others, self._rest
        r2 = _total(r**2)
        g = (top**2 + r2) / 2 - r
        m1, m2, m3, m4 = (_total(r * g**power) for power in (1, 2, 3, 4))
        with_top = top**2 * (rest**2 + r2) ** 4 + 2 * top * _total(r * (r2 - top * rest - r) ** 4)
        among_others = 2 * rest * m4 + 8 * m3 * m1 + 6 * m2**2
        coinciding = _total(r**2 * ((1 + 2 * g) ** 4 - (2 * g) ** 4))
        gaps = top - r
        mean = _total(r * gaps)
        spread = _total(r * gaps**2) - mean**2
        quadratic = top * (spread + top * rest - 2 * top * mean) ** 2
        quadratic += _total(r * (spread + r * (1 - r) + 2 * r * (gaps - mean)) ** 2)
        squared = (with_top + among_others + coinciding - 2 * quadratic)[..., 0]
        return (squared + self.information_norm() ** 4).clamp_min(0).sqrt()

    def excess_trace(self) -> Tensor:
        r2 = _total(self._others**2)
        lengths = (1 - 2 * self.mean + self._largest**2 + r2).scatter_(-1, self._top, self._rest**2 + r2)
        return (dot(self.mean, lengths**2) - self.information_norm() ** 2).clamp_min(0)

    def _contract(self, vectors: Sequence[Tensor]) -> Tensor:
        centred = [self._centre(vector) for vector in vectors]
        moment = dot(math.prod(centred[:2], start=self.mean), math.prod(centred[2:], start=self.mean**0))
        return moment - self._pairings(*vectors) if len(vectors) == 4 else moment

    def _centre(self, vector: Tensor) -> Tensor:
        vector = vector.expand(torch.broadcast_shapes(vector.shape, self.mean.shape))
        shifted = vector - vector.gather(-1, self._top.expand(*vector.shape[:-1], 1))
        return shifted - dot(self.mean, shifted)[..., None]


def _total(tensor: Tensor) -> Tensor:
    return tensor.sum(-1, keepdim=True)

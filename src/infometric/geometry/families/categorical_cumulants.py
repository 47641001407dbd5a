"""Cumulants of the categorical family, whose contractions and Frobenius norms cost O(C) for C classes.

On a confident model the textbook formulas, in power sums of the probabilities, cancel: at a logit gap of 21
they are all rounding error, even in float64. So every formula here treats the likeliest class separately,
and takes its ``1 - p`` as the sum of the other probabilities.

As in `Cumulants`, ``delta = one_hot(label) - p``, ``I`` is its covariance, and the excess ``T`` is the
covariance of ``delta delta^T``.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from infometric.geometry.families.cumulants import Cumulants, QuadratureNode, dot, entrywise_norm


class CategoricalCumulants(Cumulants):
    """The cumulants of a one-hot label, at logits ``(..., C)``. Their `mean` is the probabilities ``p``."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits.softmax(-1))
        self._top_prob, self._top_class = self.mean.max(-1, keepdim=True)
        self._other_probs = self.mean.scatter(-1, self._top_class, 0)
        self._other_mass = _class_sum(self._other_probs)
        self._one_minus_probs = (1 - self.mean).scatter_(-1, self._top_class, self._other_mass)

    @property
    def node_count(self) -> int:
        return self.mean.shape[-1]

    def nodes(self) -> Iterator[QuadratureNode]:
        """Yield each label's ``delta = one_hot(label) - p``, weighted by its probability."""
        for label, prob in enumerate(self.mean.unbind(-1)):
            delta = -self.mean
            delta[..., label] = self._one_minus_probs[..., label]
            yield QuadratureNode(delta, prob, prob, prob)

    def marginals(self) -> tuple[Tensor, Tensor]:
        variances = self.mean * self._one_minus_probs
        return variances, variances * (1 - 3 * variances)

    def information_norm(self, q: float = 2) -> Tensor:
        """The entrywise ``q``-norm of ``I = diag(p) - p p^T`` at each position."""
        variances, _ = self.marginals()
        if q == math.inf:
            return variances.amax(-1)

        # Every entry of I is of the order of the other classes' mass. Divide it out, against underflow.
        scale = self._other_mass.clamp_min(1e-300)
        others = self._other_probs / scale
        diagonal = variances / scale
        # Off the diagonal, one entry stands for several by being their q-norm: for each pair of entries in
        # the likeliest class's row and column, and for all the entries among the other classes.
        top_row_and_column = 2 ** (1 / q) * self._top_prob * others
        pair_powers = _class_sum(others**q) ** 2 - _class_sum(others ** (2 * q))
        other_off_diagonal = (self._other_mass**q * pair_powers).clamp_min(0) ** (1 / q)

        entries = torch.cat([diagonal, top_row_and_column, other_off_diagonal], -1)
        return entrywise_norm(entries, q, -1) * scale[..., 0]

    def excess_norm(self, q: float = 2) -> Tensor:
        """The entrywise ``q``-norm of ``T`` at each position. Only ``q = 2`` avoids building the tensor.

        For the residuals ``delta`` and ``delta'`` of two independent labels,

            |T|_F^2 = E[(delta . delta')^4] - 2 E[(delta^T I delta)^2] + |I|_F^4.
        """
        if q != 2:
            return super().excess_norm(q)
        expectations = self._inner_product_fourth_moment() - 2 * self._quadratic_form_second_moment()
        return (expectations[..., 0] + self.information_norm() ** 4).clamp_min(0).sqrt()

    def excess_trace(self) -> Tensor:
        """``E|delta|^4 - |I|_F^2``, where the label c has ``|delta|^2 = 1 - 2 p_c + sum p^2``."""
        other_squares = _class_sum(self._other_probs**2)
        squared_norms = 1 - 2 * self.mean + self._top_prob**2 + other_squares
        squared_norms.scatter_(-1, self._top_class, self._other_mass**2 + other_squares)
        return (dot(self.mean, squared_norms**2) - self.information_norm() ** 2).clamp_min(0)

    def _inner_product_fourth_moment(self) -> Tensor:
        """``E[(delta . delta')^4]`` over two independent labels, ``(..., 1)``.

        Let ``top`` be the largest probability, ``r`` the others, ``e = sum r`` and ``r2 = sum r^2``. With
        ``g = (top^2 + r2) / 2 - r``, the inner product for two labels is

            e^2 + r2                if both are the likeliest class,
            r2 - top e - r_a        if one is the likeliest class, and the other is a,
            g_a + g_b + [a = b]     for two other classes a and b.
        """
        top = self._top_prob
        r = self._other_probs
        e = self._other_mass
        r2 = _class_sum(r**2)
        g = (top**2 + r2) / 2 - r

        both_top = top**2 * (e**2 + r2) ** 4
        one_top = 2 * top * _class_sum(r * (r2 - top * e - r) ** 4)

        # The binomial theorem turns the double sum of (g_a + g_b)^4 into products of the moments of g.
        m1, m2, m3, m4 = (_class_sum(r * g**power) for power in (1, 2, 3, 4))
        neither_top = 2 * e * m4 + 8 * m3 * m1 + 6 * m2**2
        same_class_correction = _class_sum(r**2 * ((1 + 2 * g) ** 4 - (2 * g) ** 4))
        return both_top + one_top + neither_top + same_class_correction

    def _quadratic_form_second_moment(self) -> Tensor:
        """``E[(delta^T I delta)^2]`` over one label, ``(..., 1)``.

        For the label c, the form is ``I_cc - 2 (I p)_c + p^T I p``. Adding a constant to ``p`` does not
        change ``I p``, so the last two terms are computed from the gaps to the largest probability.
        """
        top = self._top_prob
        others = self._other_probs
        gaps = top - others
        mean_gap = _class_sum(others * gaps)
        gap_variance = _class_sum(others * gaps**2) - mean_gap**2  # p^T I p

        at_top = gap_variance + top * self._other_mass - 2 * top * mean_gap
        at_others = gap_variance + others * (1 - others) + 2 * others * (gaps - mean_gap)
        return top * at_top**2 + _class_sum(others * at_others**2)

    def _contract(self, vectors: Sequence[Tensor]) -> Tensor:
        # The central moment is sum_c p_c u_c v_c ... over the centred vectors. Multiplying them in two
        # halves keeps their full broadcast product from being materialised.
        centred = [self._centre(vector) for vector in vectors]
        left = math.prod(centred[:2], start=self.mean)
        right = math.prod(centred[2:], start=torch.ones_like(self.mean))
        moment = dot(left, right)
        if len(vectors) == 4:  # the only order at which the cumulant is not the central moment
            return moment - self._pairings(*vectors)
        return moment

    def _centre(self, vector: Tensor) -> Tensor:
        """``u - p . u``. The likeliest class's entry is subtracted first, so that this does not cancel."""
        vector = vector.expand(torch.broadcast_shapes(vector.shape, self.mean.shape))
        shifted = vector - vector.gather(-1, self._top_class.expand(*vector.shape[:-1], 1))
        return shifted - dot(self.mean, shifted)[..., None]


def _class_sum(tensor: Tensor) -> Tensor:
    return tensor.sum(-1, keepdim=True)

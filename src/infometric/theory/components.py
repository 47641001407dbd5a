"""The components from which the variance of every estimator follows (Soen and Sun, appendix F).

The docstring of `infometric.theory` has the notation.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.estimators.hessian import Mixed
from infometric.estimators.score import Score
from infometric.theory.pairing import Pairing


@dataclass
class VarianceComponents:
    """The exact Fisher and the estimators' variances with one sample, each summed over examples.

    For a diagonal, every tensor is ``(P,)``. For a dense matrix, ``fisher`` is ``(P, P)`` and the others have
    the shape of a `Pairing`. The last two are None unless second derivatives were taken.

    Attributes:
        fisher: The exact Fisher.
        fisher_products: The products of two entries of an example's Fisher, for `between_example_variance`.
        first_order_variance: ``V1``, the variance of `Score` or of `Probe`, which use only first derivatives.
        hessian_variance: ``V2``, the variance of `NegativeHessian`.
        cross_covariance: ``X``, the covariance of `Score` with `NegativeHessian` on the same label.
    """

    fisher: Tensor
    fisher_products: Tensor
    first_order_variance: Tensor
    hessian_variance: Tensor | None = None
    cross_covariance: Tensor | None = None

    def add_(self, other: Self) -> None:
        """Add the components of other examples, in place."""
        for name, tensor in vars(self).items():
            if tensor is not None:
                tensor += getattr(other, name)

    def select(self, span: slice) -> "VarianceComponents":
        """The components of a range of a diagonal's entries, such as one parameter's."""
        selected = {name: tensor[span] for name, tensor in vars(self).items() if tensor is not None}
        return VarianceComponents(**selected)

    def mixed_variance(self, alpha: float) -> Tensor:
        """The variance of ``Mixed(alpha)`` with one sample (Soen and Sun, equation A.11).

            alpha^2 V1 + (1 - alpha)^2 V2 + 2 alpha (1 - alpha) X

        At ``alpha=1`` this is ``V1``, which needs no second derivatives.
        """
        if alpha == 1:
            return self.first_order_variance

        v1, v2, x = self._second_order_terms()
        # With four axes, X holds Cov(Score_ij, NegativeHessian_kl), which is not symmetric in ij and kl.
        twice_x = x + x.permute(2, 3, 0, 1) if x.ndim == 4 else 2 * x
        return alpha**2 * v1 + (1 - alpha) ** 2 * v2 + alpha * (1 - alpha) * twice_x

    def optimal_alpha(self, *, per_entry: bool) -> Tensor:
        """The ``alpha`` that minimises `mixed_variance`, for each entry or for their sum. It is not clipped.

            alpha = (V2 - X) / (V1 + V2 - 2 X)

        The denominator is the variance of the two estimators' difference. Where that is zero, any ``alpha``
        will do, and the result is 1.
        """
        v1, v2, x = self._second_order_terms()
        if not per_entry:
            v1, v2, x = (term.sum() for term in (v1, v2, x))

        denominator = v1 + v2 - 2 * x
        estimators_differ = denominator > 1e-12 * (v1 + v2)
        return torch.where(estimators_differ, (v2 - x) / denominator, 1)

    def difference_variance(self) -> Tensor:
        """``V1 + V2 - 2 X``: each entry's variance of `Score` minus `NegativeHessian`, on the same label."""
        v1, v2, x = self._second_order_terms()
        return v1 + v2 - 2 * x

    def between_example_variance(self, examples: int, pairing: Pairing) -> Tensor:
        """The variance that the mean of the exact Fishers has because the examples are a random sample.

        This is the unbiased sample variance of the examples' Fishers, divided by the number of ``examples``.
        """
        squared_deviations = self.fisher_products - pairing.product(self.fisher, self.fisher) / examples
        return squared_deviations / (examples * (examples - 1))

    def _second_order_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """``V1``, ``V2`` and ``X``."""
        assert self.hessian_variance is not None
        assert self.cross_covariance is not None
        return self.first_order_variance, self.hessian_variance, self.cross_covariance


def alpha_and_samples(estimator: object) -> tuple[float, int]:
    """Express `Score`, `NegativeHessian` or `Mixed` as the ``alpha`` and ``samples`` of a `Mixed`."""
    if isinstance(estimator, Mixed):  # which NegativeHessian is too, with an alpha of 0
        return float(estimator.alpha), estimator.samples
    if isinstance(estimator, Score):
        return 1.0, estimator.samples
    raise ArgumentError(
        f"There is no closed form for {estimator!r} here.\nUse im.Score(), im.NegativeHessian() or "
        "im.Mixed(alpha); im.variance and im.covariance also take im.Probe() and im.Exact()."
    )

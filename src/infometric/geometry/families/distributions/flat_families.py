"""The Fisher information and KL divergence of a flattened distribution, by the most exact method available.

Flattened, each of N distributions is a *row* of ``width`` parameters, so the ``event`` shape that the methods
take is ``(width,)``. `Family` documents those methods.

`FlatFamily` works for any distribution, by a sum over its outcomes or by Monte Carlo. Its subclasses replace
that with closed forms, and `flat_family_for` chooses among them.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch import distributions as td
from torch.nn.functional import pad

from infometric.core.graph import float64_variable
from infometric.core.numerics import to_float64
from infometric.core.random import as_global_rng, keyed_generator
from infometric.geometry.factors import Factor, TransformedFactor
from infometric.geometry.families.base import Family
from infometric.geometry.families.discrete import Bernoulli, Categorical
from infometric.geometry.families.distributions.closed_forms import (
    FISHER_FORMULAS,
    REQUIRED_CONSTANTS,
    SMOOTH_KL_CLASSES,
    Formula,
    assemble_matrices,
)
from infometric.geometry.families.distributions.factor_builder import FactorBuilder, MonteCarloTerms
from infometric.geometry.families.distributions.multivariate_normal import (
    MultivariateNormalFactor,
    fisher_form,
    multivariate_normal_rank,
    scale_tril_of,
)
from infometric.geometry.families.distributions.negative_binomial import negative_binomial_kl
from infometric.geometry.families.distributions.outcomes import weighted_outcomes
from infometric.geometry.families.distributions.spec import ConstructorSpec
from infometric.geometry.families.distributions.support import require_fixed_support
from infometric.geometry.families.product import Marginal, ProductGeometry

CATEGORICAL_CLASSES = (td.Categorical, td.OneHotCategorical, td.OneHotCategoricalStraightThrough)


@dataclass(frozen=True, repr=False)
class FlatFamily(Family):
    """The family whose outputs ``(N, width)`` are the flattened parameters of a torch distribution.

    Attributes:
        spec: Builds the distribution from such rows.
        free: ``(width,)``, True for each parameter that depends on the model. The others are constants,
            and get no information.
        draws: The number of outcomes to sample for each row, where they cannot be summed over.
    """

    spec: ConstructorSpec
    free: Tensor
    draws: int
    event_ndim = 1

    def check(self, output: Tensor) -> None:
        try:
            self.spec.build(to_float64(output), validate=True)
        except ValueError as error:
            raise self._invalid_output("NaN or values outside a parameter's range") from error
        if output.isnan().any():
            raise self._invalid_output("NaN")
        require_fixed_support(self.spec, self.free, output)

    def rank(self, event: torch.Size) -> int:
        return int(self.free.sum())

    def is_sampled(self, event: torch.Size) -> bool:
        return True

    def factor(self, output: Tensor) -> Factor:
        """A factor of ``E[s s^T]``, where the score ``s`` is the gradient of an outcome's ``log_prob``."""
        builder = FactorBuilder(output, self.free)
        for outcomes in weighted_outcomes(self.spec, output, self.draws):
            scores = outcomes.scores(self.free) * outcomes.weights.T[..., None].sqrt()
            if outcomes.sampled:
                terms = scores * self.draws**0.5  # from the terms of a sum to those of a mean
                builder.add_estimate(MonteCarloTerms(left=terms, right=terms), outcomes.index)
            else:
                builder.add_exact(scores.mT @ scores, outcomes.index)
        return builder.factor()

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """``KL(before || after)``: by torch's formula if there is one, or as an expectation over outcomes."""
        after = to_float64(after)
        if not self.spec.cloned and self.spec.cls is not td.TransformedDistribution:
            with suppress(NotImplementedError, RuntimeError):
                return td.kl_divergence(self.spec.build(to_float64(before)), self.spec.build(after))

        divergences = after.new_empty(len(after))
        with as_global_rng(keyed_generator(before.device, 0)):
            for outcomes in weighted_outcomes(self.spec, before, self.draws // 4):
                log_ratios = outcomes.log_probs(after[outcomes.index]) - outcomes.log_probs(outcomes.rows)
                # The likelihood ratio has the mean 1. As a control variate, it removes the first-order noise.
                terms = log_ratios.expm1() - log_ratios if outcomes.sampled else -log_ratios
                weighted = (outcomes.weights * terms).where(outcomes.weights != 0, 0)
                divergences[outcomes.index] = weighted.sum(0)
        return divergences

    @property
    def base(self) -> ConstructorSpec | None:
        """The spec of the distribution inside an ``Independent`` or under constant transforms, else None."""
        if self.spec.cloned:
            return None
        base = self.spec.children.get("base_distribution")
        if base is None or self.free[base.width :].any():  # the transforms' parameters follow the base's
            return None
        return base

    def has_formula(self, formulas: Mapping[type, Formula]) -> bool:
        """Whether ``formulas`` covers this distribution's class, and all of its free parameters."""
        if self.spec.cloned or self.spec.cls not in formulas:
            return False
        return set(self._free_names).isdisjoint(REQUIRED_CONSTANTS.get(self.spec.cls, ()))

    def factor_by_formula(self, formulas: Mapping[type, Formula], output: Tensor) -> Factor:
        """The factor at rows ``(N, width)``, where `has_formula` is true."""
        entries = formulas[self.spec.cls](self.spec.build(to_float64(output)))
        builder = FactorBuilder(output, self.free)
        builder.add_exact(assemble_matrices(entries, self._free_names))
        return builder.factor()

    @property
    def _free_names(self) -> list[str]:
        """The names of the free parameters, for a class whose parameters are all scalars."""
        return [name for name, free in zip(self.spec.children, self.free.tolist(), strict=True) if free]

    def __repr__(self) -> str:
        return f"a {self.spec.cls.__name__}"


class _ExactFamily(FlatFamily):
    """The base class of the families that sample nothing."""

    def is_sampled(self, event: torch.Size) -> bool:
        return False


class _FormulaFamily(_ExactFamily):
    """A distribution with an entry in `FISHER_FORMULAS`."""

    def factor(self, output: Tensor) -> Factor:
        return self.factor_by_formula(FISHER_FORMULAS, output)


class _KLHessianFamily(_ExactFamily):
    """A distribution whose information is the Hessian of torch's ``KL(p || q)`` in ``q``, at ``q = p``."""

    def factor(self, output: Tensor) -> Factor:
        builder = FactorBuilder(output, self.free)
        with float64_variable(output) as point:
            divergence = td.kl_divergence(self.spec.build(point.detach()), self.spec.build(point))
            free = self.free.to(point.device)
            (gradient,) = torch.autograd.grad(divergence.sum(), point, create_graph=True)

            # The distributions are independent, so one backward pass gives the same row of every Hessian.
            hessian_rows = []
            for entry in gradient[:, free].sum(0):
                (row,) = torch.autograd.grad(entry, point, retain_graph=True)
                hessian_rows.append(row[:, free])
        builder.add_exact(torch.stack(hessian_rows, 1))
        return builder.factor()


class _WishartFamily(_KLHessianFamily):
    """The Wishart distribution, for which torch's KL divergence wrongly sums one term over the batch.

    That term is linear, so the Hessian is right, and only the divergence itself is replaced.
    """

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """The KL divergence between Wisharts over k x k matrices, with ``df`` degrees of freedom.

        With ``R = L_q^-1 L_p`` for their Cholesky factors, ``a_i = (df_p - i) / 2`` and
        ``b_i = (df_q - i) / 2`` for i from 0 to k - 1, it is

            sum_i [lgamma(b_i) - lgamma(a_i) + (a_i - b_i) digamma(a_i)]
                - df_q log det R + df_p (|R|_F^2 - k) / 2.
        """
        p = self.spec.build(to_float64(before))
        q = self.spec.build(to_float64(after))
        ratio = torch.linalg.solve_triangular(q.scale_tril, p.scale_tril, upper=False)
        size = ratio.shape[-1]

        offsets = torch.arange(size, device=ratio.device)
        a = (p.df[:, None] - offsets) / 2
        b = (q.df[:, None] - offsets) / 2
        gamma_terms = (b.lgamma() - a.lgamma() + (a - b) * a.digamma()).sum(1)
        log_det = ratio.diagonal(dim1=1, dim2=2).log().sum(1)
        divergence: Tensor = gamma_terms - q.df * log_det + p.df * (ratio.square().sum((1, 2)) - size) / 2
        return divergence


class _MultivariateNormalFamily(_ExactFamily):
    """A normal vector, whose row is its mean followed by its Cholesky factor."""

    def rank(self, event: torch.Size) -> int:
        return multivariate_normal_rank(self.free)

    def factor(self, output: Tensor) -> Factor:
        return MultivariateNormalFactor(output, self.free, fisher_form(scale_tril_of(output)))


class _CategoricalFamily(_ExactFamily):
    """One of `CATEGORICAL_CLASSES`, whose row is its logits."""

    def check(self, output: Tensor) -> None:
        Categorical().check(output)

    def rank(self, event: torch.Size) -> int:
        return event[0] - 1 if self.free[0] else 0

    def factor(self, output: Tensor) -> Factor:
        return Categorical().factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return Categorical().divergence(before, after)


class _MultinomialFamily(_ExactFamily):
    """A multinomial, whose row is the number of trials followed by the logits.

    Its information and divergence are those of one categorical trial, times the number of trials.
    """

    def check(self, output: Tensor) -> None:
        Categorical().check(output[:, 1:])

    def rank(self, event: torch.Size) -> int:
        class_count = event[0] - 1
        return class_count - 1 if self.free[1] else 0

    def factor(self, output: Tensor) -> Factor:
        root_trials = output[:, :1].sqrt()
        one_trial = Categorical().factor(output[:, 1:])
        return TransformedFactor(one_trial, lambda column: pad(column * root_trials, (1, 0)))

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return to_float64(before[:, 0]) * Categorical().divergence(before[:, 1:], after[:, 1:])


class _BernoulliFamily(_FormulaFamily):
    """A Bernoulli distribution, whose row is its logit."""

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return Bernoulli().divergence(before[:, 0], after[:, 0])


class _NegativeBinomialFamily(_FormulaFamily):
    """A negative binomial distribution, for which torch has no KL divergence."""

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return negative_binomial_kl(self.spec.build(to_float64(before)), self.spec.build(to_float64(after)))


class _WrapperFamily(FlatFamily):
    """A distribution that has the information of its `base`.

    An ``Independent`` is a product of copies of the base. A constant bijection of the outcomes, such as a
    tanh, changes neither the Fisher information nor the KL divergence.
    """

    @cached_property
    def _product(self) -> ProductGeometry[FlatFamily]:
        base = self.spec.children["base_distribution"]
        one_copy = replace(base, inner_shape=torch.Size())
        family = flat_family_for(one_copy, self.free[: one_copy.width], self.draws)
        marginal = Marginal(family, torch.Size([one_copy.width]), copies=base.inner_shape.numel())
        return ProductGeometry([marginal])

    def check(self, output: Tensor) -> None:
        for marginal, base_rows in self._product.split(output):
            marginal.geometry.check(base_rows)

    def rank(self, event: torch.Size) -> int:
        return self._product.rank(event)

    def is_sampled(self, event: torch.Size) -> bool:
        return self._product.is_sampled(event)

    def factor(self, output: Tensor) -> Factor:
        return self._product.factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self._product.divergence(before, after)


_FAMILY_BY_CLASS: dict[type, type[FlatFamily]] = {
    **dict.fromkeys(SMOOTH_KL_CLASSES, _KLHessianFamily),
    **dict.fromkeys(CATEGORICAL_CLASSES, _CategoricalFamily),
    td.Bernoulli: _BernoulliFamily,
    td.Multinomial: _MultinomialFamily,
    td.MultivariateNormal: _MultivariateNormalFamily,
    td.NegativeBinomial: _NegativeBinomialFamily,
    td.Wishart: _WishartFamily,
}


def flat_family_for(spec: ConstructorSpec, free: Tensor, draws: int) -> FlatFamily:
    """The most exact `FlatFamily` for a spec with these free parameters."""
    general = FlatFamily(spec, free, draws)
    if spec.cloned:  # a user's class with its own density or sampler, whatever it derives from
        return general
    if general.base is not None:
        return _WrapperFamily(spec, free, draws)
    if spec.cls in _FAMILY_BY_CLASS:
        return _FAMILY_BY_CLASS[spec.cls](spec, free, draws)
    if general.has_formula(FISHER_FORMULAS):
        return _FormulaFamily(spec, free, draws)
    return general

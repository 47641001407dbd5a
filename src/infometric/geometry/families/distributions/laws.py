"""The best way to a distribution's information and divergence: a closed form, a sum, or draws.

A *law* is the family of one recipe's rows ``(N, width)``, of which the ``live`` numbers are no constants.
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
from infometric.geometry.factors import Converted, Factor
from infometric.geometry.families.base import Family
from infometric.geometry.families.discrete import Bernoulli, Categorical
from infometric.geometry.families.distributions.formulas import (
    CONSTANTS,
    FORMULAS,
    SMOOTH,
    Formula,
    matrices_of,
)
from infometric.geometry.families.distributions.matrices import Columns, Terms
from infometric.geometry.families.distributions.negative_binomial import negative_binomial_divergence
from infometric.geometry.families.distributions.normal import (
    NormalFactor,
    fisher_quadratic,
    lower_of,
    normal_rank,
)
from infometric.geometry.families.distributions.outcomes import outcomes_of
from infometric.geometry.families.distributions.recipes import Recipe
from infometric.geometry.families.distributions.support import require_fixed_support
from infometric.geometry.families.product import Part, Product

CLASSES = (td.Categorical, td.OneHotCategorical, td.OneHotCategoricalStraightThrough)


@dataclass(frozen=True, repr=False)
class Law(Family):
    """Any distribution. ``draws`` is the number of outcomes per row, where they have to be drawn."""

    recipe: Recipe
    live: Tensor
    draws: int
    event_ndim = 1

    def check(self, output: Tensor) -> None:
        try:
            self.recipe.build(to_float64(output), validate=True)
        except ValueError as error:
            raise self._invalid("NaN or values outside a parameter's range") from error
        if output.isnan().any():
            raise self._invalid("NaN")
        require_fixed_support(self.recipe, self.live, output)

    def rank(self, event: torch.Size) -> int:
        return int(self.live.sum())

    def sampled(self, event: torch.Size) -> bool:
        return True

    def factor(self, output: Tensor) -> Factor:
        columns = Columns(output, self.live)
        for some in outcomes_of(self.recipe, output, self.draws):
            scores = some.scores(self.live) * some.weights.T[..., None].sqrt()
            terms = scores * self.draws**0.5
            columns.fill(Terms(terms, terms) if some.drawn else scores.mT @ scores, some.index)
        return columns.factor()

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        end = to_float64(after)
        if not self.recipe.copied and self.recipe.kind is not td.TransformedDistribution:
            with suppress(NotImplementedError, RuntimeError):
                return td.kl_divergence(self.recipe.build(to_float64(before)), self.recipe.build(end))
        found = end.new_empty(len(end))
        with as_global_rng(keyed_generator(before.device, 0)):
            for some in outcomes_of(self.recipe, before, self.draws // 4):
                change = some.log_probs(end[some.index]) - some.log_probs(some.rows)
                # The likelihood ratio has the mean 1. Taking it out leaves no noise of the first order.
                terms = change.expm1() - change if some.drawn else -change
                found[some.index] = (some.weights * terms).where(some.weights != 0, 0).sum(0)
        return found

    @property
    def base(self) -> Recipe | None:
        """The distribution within an `Independent`, or before transforms that are all constant."""
        base = None if self.recipe.copied else self.recipe.parts.get("base_distribution")
        return None if base is None or self.live[base.width :].any() else base

    def follows(self, formulas: Mapping[type, Formula]) -> bool:
        """Whether one of the formulas is for this class and these live parameters."""
        formula = None if self.recipe.copied else formulas.get(self.recipe.kind)
        return formula is not None and not set(self._live_names) & set(CONSTANTS.get(self.recipe.kind, ()))

    def by_formula(self, formulas: Mapping[type, Formula], output: Tensor) -> Factor:
        """The factor, by the formula that it `follows`."""
        entries = formulas[self.recipe.kind](self.recipe.build(to_float64(output)))
        return Columns(output, self.live).fill(matrices_of(entries, self._live_names)).factor()

    @property
    def _live_names(self) -> list[str]:
        """For a class whose parameters are scalars."""
        return [name for name, live in zip(self.recipe.parts, self.live.tolist(), strict=True) if live]

    def __repr__(self) -> str:
        return f"a {self.recipe.kind.__name__}"


class _Closed(Law):
    def sampled(self, event: torch.Size) -> bool:
        return False


class _Tabulated(_Closed):
    def factor(self, output: Tensor) -> Factor:
        return self.by_formula(FORMULAS, output)


class _Smooth(_Closed):
    def factor(self, output: Tensor) -> Factor:
        columns = Columns(output, self.live)
        with float64_variable(output) as point:
            divergence = td.kl_divergence(self.recipe.build(point.detach()), self.recipe.build(point))
            live = self.live.to(point.device)
            slopes = torch.autograd.grad(divergence.sum(), point, create_graph=True)[0][:, live].sum(0)
            rows = [torch.autograd.grad(slope, point, retain_graph=True)[0][:, live] for slope in slopes]
        return columns.fill(torch.stack(rows, 1)).factor()


class _Wishart(_Smooth):
    """Torch's divergence sums one term over the batch. That term is linear, so its Hessian is right."""

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        p, q = (self.recipe.build(to_float64(rows)) for rows in (before, after))
        ratio = torch.linalg.solve_triangular(q.scale_tril, p.scale_tril, upper=False)
        size = ratio.shape[-1]
        a, b = ((d.df[:, None] - torch.arange(size, device=ratio.device)) / 2 for d in (p, q))
        gammas = (b.lgamma() - a.lgamma() + (a - b) * a.digamma()).sum(1)
        log_det = ratio.diagonal(dim1=1, dim2=2).log().sum(1)
        found: Tensor = gammas - q.df * log_det + p.df * (ratio.square().sum((1, 2)) - size) / 2
        return found


class _NormalVector(_Closed):
    def rank(self, event: torch.Size) -> int:
        return normal_rank(self.live)

    def factor(self, output: Tensor) -> Factor:
        return NormalFactor(output, self.live, fisher_quadratic(lower_of(output)))


class _Classes(_Closed):
    """One choice among classes."""

    def check(self, output: Tensor) -> None:
        Categorical().check(output)

    def rank(self, event: torch.Size) -> int:
        return (event[0] - 1) * bool(self.live[0])

    def factor(self, output: Tensor) -> Factor:
        return Categorical().factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return Categorical().divergence(before, after)


class _Trials(_Closed):
    """A multinomial, whose rows have the number of trials and then the logits."""

    def check(self, output: Tensor) -> None:
        Categorical().check(output[:, 1:])

    def rank(self, event: torch.Size) -> int:
        return (event[0] - 2) * bool(self.live[1])

    def factor(self, output: Tensor) -> Factor:
        roots = output[:, :1].sqrt()
        return Converted(Categorical().factor(output[:, 1:]), lambda vectors: pad(vectors * roots, (1, 0)))

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return to_float64(before[:, 0]) * Categorical().divergence(before[:, 1:], after[:, 1:])


class _Coin(_Tabulated):
    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return Bernoulli().divergence(before[:, 0], after[:, 0])


class _Overdispersed(_Tabulated):
    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return negative_binomial_divergence(
            *(self.recipe.build(to_float64(rows)) for rows in (before, after))
        )


class _Repeated(Law):
    """Independent copies of a base, or the base before a constant bijection, which changes no information."""

    @cached_property
    def _product(self) -> Product[Law]:
        base = self.recipe.parts["base_distribution"]
        one = law_of(replace(base, inner=torch.Size()), self.live[: base.each], self.draws)
        return Product([Part(one, torch.Size([base.each]), base.inner.numel())])

    def check(self, output: Tensor) -> None:
        for part, own in self._product.split(output):
            part.geometry.check(own)

    def rank(self, event: torch.Size) -> int:
        return self._product.rank(event)

    def sampled(self, event: torch.Size) -> bool:
        return self._product.sampled(event)

    def factor(self, output: Tensor) -> Factor:
        return self._product.factor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self._product.divergence(before, after)


def law_of(recipe: Recipe, live: Tensor, draws: int) -> Law:
    """The most exact law that serves."""
    law, kind = Law(recipe, live, draws), None if recipe.copied else recipe.kind
    special: dict[type | None, type[Law]] = {
        **dict.fromkeys(SMOOTH, _Smooth),
        **dict.fromkeys(CLASSES, _Classes),
        td.Multinomial: _Trials,
        td.MultivariateNormal: _NormalVector,
        td.Wishart: _Wishart,
        td.Bernoulli: _Coin,
        td.NegativeBinomial: _Overdispersed,
    }
    if law.base:
        return _Repeated(recipe, live, draws)
    best = special.get(kind, _Tabulated if law.follows(FORMULAS) else Law)
    return best(recipe, live, draws)

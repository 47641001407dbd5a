"""The softmax Fisher ``diag(p) - p p^T``: its products, and its sorted factor.

With classes in order of falling probability ``q`` and tails ``r_k = sum_{j>k} q_j``, column k is

    s_k = sqrt(q_k r_k / (q_k + r_k)) * (e_k - sum_{j>k} q_j e_j / r_k).

There are C - 1 of them, and on a confident model the leading one or two hold nearly everything.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.memory import tile_size
from infometric.core.numerics import to_float64
from infometric.core.random import signs_like

_SIGNED_COLUMNS = 10  # a probe sorts this many classes; sorting further removes next to no variance
_LOG_ZERO = -1e30  # stands in for -inf, whose differences are NaN
_TINY = torch.finfo(torch.float64).tiny


def softmax_product(probs: Tensor, vectors: Tensor) -> Tensor:
    """``(diag(p) - p p^T) v`` along the last axis."""
    # Measured from the likeliest class's entry, the mean does not cancel on a confident model.
    top = probs.argmax(-1, keepdim=True).expand(*vectors.shape[:-1], 1)
    gaps = vectors - vectors.gather(-1, top)
    return probs * (gaps - (probs * gaps).sum(-1, keepdim=True))


@dataclass(frozen=True)
class SoftmaxFactor:
    """The sorted factor at logits or log-probabilities ``(N, C)``."""

    logits: Tensor

    def columns(self, count: int) -> Iterator[Tensor]:
        ranking = _Ranking(self.logits, count)
        step = max(1, tile_size(self.logits.device) // self.logits.numel())
        places = torch.arange(count, device=self.logits.device)
        for some in torch.split(places, step):
            yield from ranking.unsort(ranking.combine(places == some[:, None, None]))

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        ranking = self._ranking_for_probe(skip)
        signs = signs_like(self.logits.new_empty(ranking.weights.shape), generator)
        if skip:
            signs[:, :skip] = 0
        head, lump = ranking.combine(signs), ranking.lump
        if lump is None:
            return ranking.unsort(head)
        # The lumped classes are a categorical t of total probability r. They take their share of the
        # sorted columns, and sqrt(r) (sqrt(t) xi - t (sqrt(t) . xi)) for their own covariance.
        own = signs_like(lump.roots, generator).mul_(lump.roots).mul_(ranking.lump_scale(lump))
        head[:, -1:] -= own.sum(-1, keepdim=True)
        return ranking.unsort(head, own)

    def tails(self, count: int) -> Tensor:
        """The trace that is left after 0, 1, ... ``count`` columns, ``(N, count + 1)``."""
        return _Ranking(self.logits, count).tails()

    def signed(self, skip: int) -> Iterator[Tensor]:
        """The vectors to which `probe` gives a sign each."""
        ranking = self._ranking_for_probe(skip)
        count = ranking.weights.shape[1]
        yield from islice(self.columns(count), skip, None)
        if lump := ranking.lump:
            for index in torch.split(lump.roots.topk(self.logits.shape[1] - count).indices, 1, -1):
                weight = ranking.lump_scale(lump) * lump.roots.gather(-1, index)
                yield (-weight * lump.shares / lump.mass).scatter_add_(-1, index, weight)

    def _ranking_for_probe(self, skip: int) -> "_Ranking":
        return _Ranking(self.logits, min(skip + _SIGNED_COLUMNS, self.logits.shape[-1] - 1))


class _Lump:
    """The classes that are left unsorted, relative to the likeliest of them.

    Attributes:
        shares: Their relative probabilities, and zero for the sorted classes, ``(N, C)``.
        roots: The square roots of those, which outlast them in float32.
        mass: Their sum, ``(N, 1)``.
    """

    def __init__(self, logits: Tensor, likeliest: Tensor, sorted_classes: Tensor) -> None:
        below = logits - likeliest.clamp_min(_LOG_ZERO)
        self.roots = below.scatter_(-1, sorted_classes, -torch.inf).mul_(0.5).exp_()
        self.shares = self.roots.square()
        self.mass = self.shares.sum(-1, keepdim=True).clamp_min_(1)


class _Ranking:
    """The ``count`` likeliest classes in order, and all others as one last class.

    The few sorted classes are handled in float64: in float32, ``q_k r_k`` underflows at a gap of 55.

    Attributes:
        lump: The others, if they are more than one.
        weights: The root in front of each column, ``(N, count)``.
    """

    def __init__(self, logits: Tensor, count: int) -> None:
        top, self._classes = logits.topk(count + 1)
        self._dtype, self._device = logits.dtype, logits.device
        self.lump, top = None, to_float64(top)
        if count + 1 < logits.shape[1]:
            self.lump = _Lump(logits, top[:, -1:].to(logits), self._classes[:, :-1])
            top = torch.cat([top[:, :-1], top[:, -1:] + to_float64(self.lump.mass.log())], 1)
        self._probs = top.softmax(-1)
        onwards = _onwards(self._probs)
        divisors = onwards.clamp_min(_TINY)
        self._tails = divisors[:, 1:]
        self.weights = (onwards[:, 1:] / divisors[:, :-1]).mul_(self._probs[:, :-1]).sqrt_()

    def combine(self, coefficients: Tensor) -> Tensor:
        """Weighted sums of the columns, over the sorted classes and the last: ``(..., N, count + 1)``."""
        own = coefficients.to(self.weights.device) * self.weights
        taken = pad((own / self._tails).cumsum(-1), (1, 0))
        return pad(own, (0, 1)).addcmul_(taken, self._probs, value=-1).to(self._device, self._dtype)

    def tails(self) -> Tensor:
        """The variance among the classes from each one onwards, times their probability."""
        pairs = pad(2 * self._probs[:, :-1] * self._tails, (0, 1))
        if self.lump is not None:
            alike = (self.lump.shares / self.lump.mass).square_().sum(-1)
            pairs[:, -1] = self._probs[:, -1].square() * to_float64(1 - alike).clamp_min_(0)
        return _onwards(pairs) / _onwards(self._probs).clamp_min_(_TINY)

    def lump_scale(self, lump: _Lump) -> Tensor:
        """What turns the lump's roots into the square roots of its classes' probabilities."""
        return (self._probs[:, -1:] / to_float64(lump.mass)).sqrt().to(self._device, self._dtype)

    def unsort(self, head: Tensor, onto: Tensor | None = None) -> Tensor:
        """What `combine` gave, over all classes: ``(..., N, C)``. The lump's part adds to ``onto``."""
        classes = self._classes.expand_as(head)
        if self.lump is None:
            return torch.empty_like(head).scatter_(-1, classes, head)
        share = head[..., -1:] / self.lump.mass
        spread = self.lump.shares * share if onto is None else onto.addcmul_(self.lump.shares, share)
        return spread.scatter_(-1, classes[..., :-1], head[..., :-1])


def _onwards(values: Tensor) -> Tensor:
    return values.flip(-1).cumsum(-1).flip(-1)

"""The sorted factor of the softmax Fisher ``diag(p) - p p^T``.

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
from infometric.core.random import signs_like

_SIGNED_COLUMNS = 8  # a probe sorts this many classes; sorting further removes next to no variance
_LOG_ZERO = -1e30  # stands in for -inf, whose differences are NaN


@dataclass(frozen=True)
class SoftmaxFactor:
    """The sorted factor at logits or log-probabilities ``(N, C)``."""

    logits: Tensor

    def columns(self, count: int) -> Iterator[Tensor]:
        ranking = _Ranking(self.logits, count)
        step = max(1, tile_size(self.logits.device) // self.logits.numel())
        places = torch.arange(count, device=self.logits.device)
        for some in torch.split(places, step):
            head = ranking.combine(places == some[:, None, None])
            yield from ranking.unsort(head, ranking.roots.square() * (head[..., -1:] / ranking.mass))

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        ranking = self._ranking_for_probe(skip)
        signs = signs_like(ranking.weights, generator)
        signs[:, :skip] = 0
        head, roots = ranking.combine(signs), ranking.roots
        if not ranking.lumps:
            return ranking.unsort(head, roots * head[:, -1:])
        # The lumped classes are a categorical t of total probability r. They take their share of the
        # sorted columns, and sqrt(r) (sqrt(t) xi - t (sqrt(t) . xi)) for their own covariance.
        tail = signs_like(roots, generator).mul_(roots).mul_(ranking.lump_scale())
        share = (head[:, -1:] - tail.sum(-1, keepdim=True)) / ranking.mass
        return ranking.unsort(head, tail.addcmul_(roots.square_(), share))

    def signed(self, skip: int) -> Iterator[Tensor]:
        """The vectors to which `probe` gives a sign each."""
        ranking = self._ranking_for_probe(skip)
        count, roots = ranking.classes.shape[1], ranking.roots
        yield from islice(self.columns(count), skip, None)
        for index in torch.split(roots.topk(roots.shape[1] - count).indices, 1, -1) if ranking.lumps else ():
            weight = ranking.lump_scale() * roots.gather(-1, index)
            yield (-weight * roots.square() / ranking.mass).scatter_add_(-1, index, weight)

    def _ranking_for_probe(self, skip: int) -> "_Ranking":
        return _Ranking(self.logits, min(skip + _SIGNED_COLUMNS, self.logits.shape[-1] - 1))


class _Ranking:
    """The ``count`` likeliest classes in order, and all others lumped into one last class.

    The few sorted classes are handled in float64: in float32, ``q_k r_k`` underflows at a gap of 55.

    Attributes:
        classes: The sorted classes, ``(N, count)``.
        lumps: Whether more than one class is left for the lump.
        weights: The root in front of each column, ``(N, count)``.
        roots: Square roots of the lumped classes' relative probabilities, zero elsewhere, ``(N, C)``.
        mass: The sum of their squares, ``(N, 1)``.
    """

    def __init__(self, logits: Tensor, count: int) -> None:
        top, classes = logits.topk(count + 1)
        self.classes, self.lumps = classes[:, :-1], count + 1 < logits.shape[1]
        below = logits - top[:, -1:].clamp_min(_LOG_ZERO)
        self.roots = below.scatter_(-1, self.classes, -torch.inf).mul_(0.5).exp_()
        self.mass = self.roots.square().sum(-1, keepdim=True).clamp_min_(1)
        top = top.double()
        top[:, -1:] += self.mass.log()
        self._probs = top.softmax(-1)
        onwards = self._probs.flip(-1).cumsum(-1).flip(-1)
        divisors = onwards.clamp_min(torch.finfo(torch.float64).tiny)
        self._tails = divisors[:, 1:]
        self.weights = (onwards[:, 1:] / divisors[:, :-1]).mul_(self._probs[:, :-1]).sqrt_()

    def combine(self, coefficients: Tensor) -> Tensor:
        """Weighted sums of the columns, over the sorted classes and the lump: ``(..., N, count + 1)``."""
        own = coefficients * self.weights
        taken = pad((own / self._tails).cumsum(-1), (1, 0))
        return pad(own, (0, 1)).addcmul_(taken, self._probs, value=-1).to(self.roots.dtype)

    def lump_scale(self) -> Tensor:
        """What turns `roots` into the square roots of the lumped classes' probabilities."""
        return (self._probs[:, -1:] / self.mass).sqrt().to(self.roots.dtype)

    def unsort(self, head: Tensor, tail: Tensor) -> Tensor:
        """Write the sorted classes' entries of ``head`` into ``tail``, ``(..., N, C)``."""
        return tail.scatter_(-1, self.classes.expand(*head.shape[:-1], -1), head[..., :-1])

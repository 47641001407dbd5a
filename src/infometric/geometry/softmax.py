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
        for start in range(0, count, step):
            columns = ranking.columns(start, min(start + step, count))
            yield from ranking.unsort(columns, ranking.roots.square() * (columns[..., -1:] / ranking.mass))

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        count = min(skip + _SIGNED_COLUMNS, self.logits.shape[-1] - 1)
        ranking = _Ranking(self.logits, count)
        columns = ranking.columns(skip, count)
        head = (signs_like(columns[..., :1], generator) * columns).sum(0)
        # The unsorted classes are a categorical t of total probability r. They take their share of
        # the sorted columns, and sqrt(r) (sqrt(t) xi - t (sqrt(t) . xi)) for their own covariance.
        roots, mass = ranking.roots, ranking.mass
        tail = signs_like(roots, generator).mul_(roots).mul_((ranking.log_q[:, -1:] / 2).exp() / mass.sqrt())
        share = (head[:, -1:] - tail.sum(-1, keepdim=True)) / mass
        return ranking.unsort(head, tail.addcmul_(roots.square_(), share))

    def signed(self, skip: int) -> Iterator[Tensor]:
        """The vectors to which `probe` gives a sign each."""
        classes = self.logits.shape[-1]
        count = min(skip + _SIGNED_COLUMNS, classes - 1)
        yield from islice(self.columns(count), skip, None)
        if count < classes - 1:
            ranking = _Ranking(self.logits, count)
            shares = ranking.roots.square() / ranking.mass
            for index in torch.split(shares.topk(classes - count).indices, 1, -1):
                weight = (ranking.log_q[:, -1:] / 2).exp() * shares.gather(-1, index).sqrt()
                yield weight * (-shares).scatter_add_(-1, index, torch.ones_like(weight))


class _Ranking:
    """The ``count`` likeliest classes in order, and all others lumped into one last class.

    Everything is built from log-probabilities: in float32, ``q_k r_k`` underflows at a gap of 55.

    Attributes:
        classes: The sorted classes, ``(N, count)``.
        log_q: Their log-probabilities and then the lump's, ``(N, count + 1)``.
        roots: Square roots of the lumped classes' relative probabilities, zero elsewhere, ``(N, C)``.
        mass: The sum of their squares, ``(N, 1)``.
    """

    def __init__(self, logits: Tensor, count: int) -> None:
        top, classes = logits.topk(count + 1)
        top = top.clamp_min(_LOG_ZERO)
        self.classes = classes[:, :-1]
        self.roots = (logits - top[:, -1:]).scatter_(-1, self.classes, -torch.inf).mul_(0.5).exp_()
        self.mass = self.roots.square().sum(-1, keepdim=True).clamp_min_(1)
        gaps = top - top[:, :1]
        gaps[:, -1:] += self.mass.log()
        self.log_q = gaps.log_softmax(-1)
        self._log_from = self.log_q.flip(-1).logcumsumexp(-1).flip(-1)

    def columns(self, start: int, stop: int) -> Tensor:
        """Columns ``start`` to ``stop`` over the sorted classes and the lump, ``(K, N, count + 1)``."""
        log_q, log_from = self.log_q.T[..., None], self._log_from.T[..., None]
        log_tail = log_from[start + 1 : stop + 1]
        weight = ((log_q[start:stop] - log_from[start:stop] + log_tail) / 2).exp()
        place = torch.arange(len(log_q), device=log_q.device)
        own = place[start:stop, None, None]
        shares = (self.log_q - log_tail).clamp_max_(0).exp_()
        return weight * torch.where(place > own, -shares, place == own)

    def unsort(self, head: Tensor, tail: Tensor) -> Tensor:
        """Write the sorted classes' entries of ``head`` into ``tail``, ``(..., N, C)``."""
        return tail.scatter_(-1, self.classes.expand(*head.shape[:-1], -1), head[..., :-1])

"""The Fisher information of a softmax, ``diag(p) - p p^T``: products with it, and its sorted factor.

A *factor* is a list of vectors, its *columns*, whose outer products sum to the matrix. A *probe* is a sum of
columns with random signs. `infometric.geometry.factors` has their interface.

Sort the C classes by falling probability, ``q_1 >= q_2 >= ...``. Let ``r_k = sum_{j>k} q_j`` be the tail
probability after class k, and ``e_k`` its one-hot vector. Column k of the factor is

    s_k = w_k (e_k - sum_{j>k} q_j e_j / r_k),      w_k = sqrt(q_k r_k / (q_k + r_k)),

which contrasts class k with all less likely classes. There are C - 1 columns, and on a confident model the
first one or two hold nearly all of the trace. Only the classes whose columns are needed get sorted. The
others are merged into one class, so a column or a probe costs O(C) even for a language model's vocabulary.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.core.dispatch import dispatcher_for
from infometric.core.memory import tile_size
from infometric.core.numerics import to_float64
from infometric.core.random import signs_like

_SIGNED_COLUMNS = 10  # sorted columns in a probe, after the skipped ones; more remove next to no variance
_LOG_ZERO = -1e30  # replaces -inf, whose differences are NaN
_TINY = torch.finfo(torch.float64).tiny

_KERNEL_MIN_CLASSES = 1024  # with fewer, most of a program's threads would idle
_KERNEL_MAX_SORTED = 31  # a program holds a square matrix over the sorted classes in its registers


def softmax_product(probs: Tensor, vectors: Tensor) -> Tensor:
    """``(diag(p) - p p^T) v`` along the last axis, in O(C)."""
    # Adding a constant to v changes nothing. With the likeliest class's entry shifted to zero,
    # v - p . v does not cancel on a confident model.
    top_class = probs.argmax(-1, keepdim=True).expand(*vectors.shape[:-1], 1)
    shifted = vectors - vectors.gather(-1, top_class)
    return probs * (shifted - (probs * shifted).sum(-1, keepdim=True))


@dataclass(frozen=True)
class SoftmaxFactor:
    """The sorted factor of each of N softmaxes, from their logits or log-probabilities ``(N, C)``."""

    logits: Tensor

    def columns(self, count: int) -> Iterator[Tensor]:
        classes = _SortedClasses(self.logits, count)
        columns_per_tile = max(1, tile_size(self.logits.device) // self.logits.numel())
        indices = torch.arange(count, device=self.logits.device)
        for tile in torch.split(indices, columns_per_tile):
            one_hot = indices == tile[:, None, None]  # (len(tile), 1, count)
            yield from classes.unsort(classes.combine(one_hot))

    def probe(self, skip: int, generator: torch.Generator) -> Tensor:
        logits = self.logits
        column_signs = signs_like(logits.new_empty(len(logits), self._sorted_in_probe(skip)), generator)
        if skip:
            column_signs[:, :skip] = 0

        count = column_signs.shape[1]
        if count + 1 == logits.shape[1]:
            classes = _SortedClasses(logits, count)
            return classes.unsort(classes.combine(column_signs))

        dispatcher = dispatcher_for(logits.device) if _suits_kernel(logits, count) else None
        if dispatcher is None:
            return _merged_probe(logits, column_signs, signs_like(logits, generator))

        class_signs = signs_like(logits.new_empty(logits.shape, dtype=torch.int8), generator)
        return dispatcher.run(
            "probe",
            f"{logits.shape[1]:,} classes, {count} sorted",
            logits.device,
            lambda: _fused_probe(logits, column_signs, class_signs),
            lambda: _merged_probe(logits, column_signs, class_signs.float()),
            tolerance=1e-3,
        )

    def remaining_traces(self, count: int) -> Tensor:
        """The trace that remains after the first 0, 1, ..., ``count`` columns, ``(N, count + 1)``."""
        if count:
            return _SortedClasses(self.logits, count).remaining_traces()

        # This is 1 - sum(p^2), with the likeliest class's p written as 1 - r, so that nothing cancels.
        others = to_float64(self.logits).softmax(-1)
        others.scatter_(-1, others.argmax(-1, keepdim=True), 0)
        rest = others.sum(-1, keepdim=True)
        return rest * (2 - rest) - others.square_().sum(-1, keepdim=True)

    def probe_terms(self, skip: int) -> Iterator[Tensor]:
        """Yield the vectors that `probe` sums, each with an independent sign."""
        sorted_count = self._sorted_in_probe(skip)
        classes = _SortedClasses(self.logits, sorted_count)
        yield from islice(self.columns(sorted_count), skip, None)

        merged = classes.merged
        if merged is None:
            return
        merged_classes = merged.roots.topk(self.logits.shape[1] - sorted_count).indices
        for index in torch.split(merged_classes, 1, -1):
            # sqrt(p_c) (e_c - t) for the class c, with t as in `_merged_probe`.
            root_prob = classes.root_scale(merged) * merged.roots.gather(-1, index)
            yield (-root_prob * merged.ratios / merged.total).scatter_add_(-1, index, root_prob)

    def _sorted_in_probe(self, skip: int) -> int:
        rank = self.logits.shape[-1] - 1
        return min(skip + _SIGNED_COLUMNS, rank)


def _merged_probe(logits: Tensor, column_signs: Tensor, class_signs: Tensor) -> Tensor:
    """The probe with signs for the sorted columns and the merged classes. It overwrites ``class_signs``."""
    classes = _SortedClasses(logits, column_signs.shape[1])
    sorted_probe = classes.combine(column_signs)
    merged = classes.merged
    assert merged is not None

    # The merged classes have a total probability r, and conditional probabilities t. The sorted columns
    # leave out the covariance among them, which this probe with signs xi supplies:
    #     sqrt(r) (sqrt(t) xi - t (sqrt(t) . xi)).
    # Its second term is proportional to t, so it is added to the merged class's entry for `unsort`.
    first_term = class_signs.mul_(merged.roots).mul_(classes.root_scale(merged))
    sorted_probe[:, -1:] -= first_term.sum(-1, keepdim=True)
    return classes.unsort(sorted_probe, add_to=first_term)


def _fused_probe(logits: Tensor, column_signs: Tensor, class_signs: Tensor) -> Tensor:
    """`_merged_probe` in Triton."""
    from infometric.geometry import softmax_kernel

    return softmax_kernel.probe(logits, column_signs, class_signs, _LOG_ZERO)


def _suits_kernel(logits: Tensor, count: int) -> bool:
    is_plain_float32 = logits.dtype == torch.float32 and not logits.requires_grad
    return is_plain_float32 and logits.shape[1] >= _KERNEL_MIN_CLASSES and count <= _KERNEL_MAX_SORTED


class _MergedClasses:
    """The less likely classes, which are left unsorted and treated as one.

    Attributes:
        ratios: Each one's probability over that of the likeliest of them, ``(N, C)``. Zero for the sorted
            classes.
        roots: The square roots of the ratios, which underflow later than the ratios do.
        total: The sum of the ratios, ``(N, 1)``.
    """

    def __init__(self, logits: Tensor, largest_logit: Tensor, sorted_classes: Tensor) -> None:
        log_roots = torch.add(largest_logit.clamp_min(_LOG_ZERO) / -2, logits, alpha=0.5)
        self.roots = log_roots.scatter_(-1, sorted_classes, -torch.inf).exp_()
        self.ratios = self.roots.square()
        self.total = self.ratios.sum(-1, keepdim=True).clamp_min_(1)


class _SortedClasses:
    """The ``count`` likeliest classes in order, followed by one class that merges all the others.

    The few sorted classes are handled in float64: in float32, ``q_k r_k`` underflows at a logit gap of 55.

    Attributes:
        merged: The other classes, or None if only one is left.
        column_scales: ``w_k``, ``(N, count)``.
    """

    def __init__(self, logits: Tensor, count: int) -> None:
        self._dtype = logits.dtype
        self._device = logits.device
        top_logits, self._indices = logits.topk(count + 1)
        top_logits = to_float64(top_logits)

        self.merged: _MergedClasses | None = None
        if count + 1 < logits.shape[1]:
            self.merged = _MergedClasses(logits, top_logits[:, -1:].to(logits), self._indices[:, :-1])
            merged_logit = top_logits[:, -1:] + to_float64(self.merged.total.log())
            top_logits = torch.cat([top_logits[:, :-1], merged_logit], 1)

        self._probs = top_logits.softmax(-1)  # q_k
        suffix_sums = _reverse_cumsum(self._probs)  # q_k + r_k
        divisors = suffix_sums.clamp_min(_TINY)
        self._tail_probs = divisors[:, 1:]  # r_k
        self.column_scales = (suffix_sums[:, 1:] / divisors[:, :-1]).mul_(self._probs[:, :-1]).sqrt_()

    def combine(self, coefficients: Tensor) -> Tensor:
        """``sum_k coefficients_k s_k`` in sorted order, from ``(..., N, count)`` to ``(..., N, count + 1)``.

        Entry j is ``c_j w_j - q_j sum_{k<j} c_k w_k / r_k``, so one cumulative sum gives all of them.
        """
        scaled = coefficients.to(self.column_scales.device) * self.column_scales
        earlier_sums = pad((scaled / self._tail_probs).cumsum(-1), (1, 0))
        combined = pad(scaled, (0, 1)).addcmul_(earlier_sums, self._probs, value=-1)
        return combined.to(self._device, self._dtype)

    def remaining_traces(self) -> Tensor:
        """The trace of the columns from each one onwards, ``(N, count + 1)``.

        Draw two independent labels. The trace from column k onwards is the probability that they differ and
        both are class k or a later one, divided by ``q_k + r_k``.
        """
        # The probability that the two labels differ, and that class k is the likelier of them.
        differing_pairs = pad(2 * self._probs[:, :-1] * self._tail_probs, (0, 1))
        if self.merged is not None:
            collision_prob = (self.merged.ratios / self.merged.total).square_().sum(-1)
            both_merged = self._probs[:, -1].square()
            differing_pairs[:, -1] = both_merged * to_float64(1 - collision_prob).clamp_min_(0)
        return _reverse_cumsum(differing_pairs) / _reverse_cumsum(self._probs).clamp_min_(_TINY)

    def root_scale(self, merged: _MergedClasses) -> Tensor:
        """The multiplier ``(N, 1)`` from ``merged.roots`` to the square roots of the class probabilities."""
        return (self._probs[:, -1:] / to_float64(merged.total)).sqrt().to(self._device, self._dtype)

    def unsort(self, vectors: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Put a result of `combine` back in the order of the classes, ``(..., N, C)``.

        The merged class's entry is shared among its members in proportion to their probabilities. With
        ``add_to``, the shares are added to that tensor in place.
        """
        indices = self._indices.expand_as(vectors)
        if self.merged is None:
            return torch.empty_like(vectors).scatter_(-1, indices, vectors)

        per_ratio = vectors[..., -1:] / self.merged.total
        if add_to is None:
            unsorted = self.merged.ratios * per_ratio
        else:
            unsorted = add_to.addcmul_(self.merged.ratios, per_ratio)
        return unsorted.scatter_(-1, indices[..., :-1], vectors[..., :-1])


def _reverse_cumsum(values: Tensor) -> Tensor:
    return values.flip(-1).cumsum(-1).flip(-1)

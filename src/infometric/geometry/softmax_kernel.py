"""A softmax's probe in Triton. `infometric.geometry.softmax` has the formulas and the reference.

A program owns one position. It reads the logits twice: for the sums over the merged classes, and to write the
probe. Between the two it combines the few sorted classes, in float64.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CLASSES_PER_STEP = 4096
_WARPS = 8

_TINY = tl.constexpr(torch.finfo(torch.float64).tiny)


def probe(logits: Tensor, column_signs: Tensor, class_signs: Tensor, log_zero: float) -> Tensor:
    """The probe ``(N, C)`` with given signs.

    Args:
        logits: ``(N, C)``, in float32.
        column_signs: The coefficients of the sorted columns, ``(N, count)``. At least two classes are merged.
        class_signs: The signs of the merged classes, ``(N, C)``.
        log_zero: The finite number that stands for a logit of ``-inf``.
    """
    positions, classes = logits.shape
    count = column_signs.shape[1]
    logits = logits.contiguous()
    top_classes = logits.topk(count + 1).indices
    result = torch.empty_like(logits)
    sorted_result = logits.new_empty(positions, count)

    with torch.cuda.device_of(logits):  # Triton launches on the current device
        _probe[(positions,)](
            logits,
            top_classes,
            column_signs.contiguous(),
            class_signs.contiguous(),
            result,
            sorted_result,
            classes,
            count,
            log_zero,
            SORTED=max(16, triton.next_power_of_2(count + 1)),
            STEP=_CLASSES_PER_STEP,
            num_warps=_WARPS,
            enable_fp_fusion=True,
        )
    return result.scatter_(1, top_classes[:, :-1], sorted_result)


@triton.jit(do_not_specialize=["count"])
def _probe(
    logits,
    top_classes,
    column_signs,
    class_signs,
    result,
    sorted_result,
    classes,
    count,
    log_zero,
    SORTED: tl.constexpr,
    STEP: tl.constexpr,
):
    position = tl.program_id(0).to(tl.int64)
    logits += position * classes
    class_signs += position * classes
    result += position * classes
    top_classes += position * (count + 1)

    ranks = tl.arange(0, SORTED)
    is_sorted = ranks < count
    top_class = tl.load(top_classes + ranks, ranks <= count, other=0)
    top_logits = tl.load(logits + top_class, ranks <= count, other=float("-inf"))
    largest_merged = tl.maximum(tl.load(logits + tl.load(top_classes + count)), log_zero)

    ratios = tl.full((STEP,), 0, tl.float32)
    signed_roots = tl.full((STEP,), 0, tl.float32)
    for start in range(0, classes, STEP):
        some = start + tl.arange(0, STEP)
        roots, signs = _roots_and_signs(logits, class_signs, some, some < classes, largest_merged)
        ratios += roots * roots
        signed_roots += signs * roots

    # A sorted class whose logit ties with that of a merged one has been counted, and is taken off again.
    tied_roots, tied_signs = _roots_and_signs(logits, class_signs, top_class, is_sorted, largest_merged)
    total = tl.maximum(tl.sum(ratios) - tl.sum(tied_roots * tied_roots), 1.0).to(tl.float64)
    signed_total = (tl.sum(signed_roots) - tl.sum(tied_signs * tied_roots)).to(tl.float64)

    weights = tl.exp(top_logits.to(tl.float64) - tl.max(top_logits).to(tl.float64))
    weights = tl.where(ranks == count, weights * total, weights)
    probs = weights / tl.sum(weights)
    coefficients = tl.load(column_signs + position * count + ranks, is_sorted, other=0.0)
    combined = _combine(probs, coefficients.to(tl.float64), ranks)
    tl.store(sorted_result + position * count + ranks, combined.to(tl.float32), is_sorted)

    per_root = tl.sqrt(tl.sum(tl.where(ranks == count, probs, 0.0)) / total)
    per_ratio = (tl.sum(tl.where(ranks == count, combined, 0.0)) - per_root * signed_total) / total
    for start in range(0, classes, STEP):
        some = start + tl.arange(0, STEP)
        roots, signs = _roots_and_signs(logits, class_signs, some, some < classes, largest_merged)
        entries = roots * (signs * per_root.to(tl.float32) + roots * per_ratio.to(tl.float32))
        tl.store(result + some, entries, some < classes)


@triton.jit
def _roots_and_signs(logits, class_signs, some, exists, largest_merged):
    """The root of some classes' probabilities over the likeliest merged one's, or 0 above that; and signs."""
    log_ratios = tl.load(logits + some, exists, other=float("-inf")) - largest_merged
    roots = tl.exp(tl.where(log_ratios > 0, float("-inf"), 0.5 * log_ratios))
    return roots, tl.load(class_signs + some, exists, other=0).to(tl.float32)


@triton.jit
def _combine(probs, coefficients, ranks):
    """The sum of the sorted columns with these coefficients. Masked sums stand for cumulative ones."""
    tiny = tl.full((), _TINY, tl.float64)
    tail_probs = tl.sum(tl.where(ranks[None, :] > ranks[:, None], probs[None, :], 0.0), 1)
    scaled = coefficients * tl.sqrt(tail_probs / tl.maximum(probs + tail_probs, tiny) * probs)
    shares = scaled / tl.maximum(tail_probs, tiny)
    earlier_sums = tl.sum(tl.where(ranks[None, :] < ranks[:, None], shares[None, :], 0.0), 1)
    return scaled - probs * earlier_sums

"""Measure the real KL divergence of a quantized model from the original, on held-out text."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from infometric.core.errors import NonFiniteError
from infometric.core.numerics import upcast
from infometric.geometry.families.discrete import Categorical
from infometric.model.runner import ModelRunner
from infometric.quantization.result import Measurement, QuantizationResult
from infometric.quantization.substitution import Substitution, has_half_precision
from infometric.run.progress import progress_bar
from infometric.run.weights.on_demand import weights_on_demand

logger = logging.getLogger(__name__)

#: For each quantized parameter, a function from its original values to new ones, of any dtype and device.
QuantizedWeights = Mapping[str, Callable[[Tensor], Tensor]]

_LOGITS_AT_ONCE = 2**22
_TOLERATED_EXCESS = 1.2  # of the KL on all examples over that on the held-out ones


class Comparison(NamedTuple):
    """The KL of a model that was rounded with error feedback, and of one that was rounded plainly."""

    with_feedback: Measurement
    plain: Measurement

    @property
    def feedback_wins(self) -> bool:
        """Whether the former is the one to write."""
        return self.with_feedback.kl <= self.plain.kl

    def added_to(self, result: QuantizationResult) -> QuantizationResult:
        """The result for the model that was written, with its measurement."""
        written = self.with_feedback if self.feedback_wins else self.plain
        notes = result.notes
        if not self.feedback_wins:
            note = (
                f"Error feedback measured a KL of {self.with_feedback.kl:.3g}, and plain rounding "
                f"{self.plain.kl:.3g}, so the output is rounded plainly. More data may change that."
            )
            logger.info(note)
            notes += (note,)
        if not (self.with_feedback.held_out and self.plain.held_out):
            note = (
                "The few held-out examples have missed rare large errors, such as changes of routing. Where "
                "they have, the measured KL is that on all examples. More data would make it more reliable."
            )
            logger.info(note)
            notes += (note,)
        return replace(
            result,
            measured_kl=written.kl,
            measured_kl_stderr=written.stderr,
            plain=self.plain,
            error_feedback=self.feedback_wins,
            notes=notes,
        )


def measure_kl(
    model: nn.Module,
    held_out: Sequence[Any],
    variants: Sequence[QuantizedWeights],
    progress: bool | None,
    fitted: Sequence[Any] = (),
) -> list[Measurement]:
    """The KL per scored token from a language model to each of some quantized variants of it.

    Args:
        model: The original.
        held_out: The batches to measure on.
        variants: The weights of each.
        progress: Whether to show a progress bar.
        fitted: Batches that the rounding was fitted to. On them the KL can only be expected to be lower. So
            if it is clearly higher, the held-out ones have been lucky, and it is measured on both.
    """
    sums = _sums_by_batch(model, [*held_out, *fitted], variants, progress)
    on_held_out = _Sums.join(sums[: len(held_out)]).means()
    measurements = [
        replace(overall, held_out=False) if overall.kl > _TOLERATED_EXCESS * unseen.kl else unseen
        for unseen, overall in zip(on_held_out, _Sums.join(sums).means(), strict=True)
    ]
    if all(measurement.kl == math.inf for measurement in measurements):
        raise NonFiniteError(
            "The KL on the held-out examples is NaN or infinite, however the model is rounded.\n"
            "Check that the model's outputs are finite on all of the data."
        )
    return measurements


class _Sums(NamedTuple):
    """Each example's KL ``(variants, B)``, summed over its scored tokens; and their number ``(B,)``."""

    totals: Tensor
    counts: Tensor

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat(tensors, -1) for tensors in zip(*parts, strict=True)))

    def means(self) -> list[Measurement]:
        return [_mean_per_token(totals, self.counts) for totals in self.totals]


def _sums_by_batch(
    model: nn.Module, batches: Sequence[Any], variants: Sequence[QuantizedWeights], progress: bool | None
) -> list[_Sums]:
    """Run the model in float32 if possible: in half precision, its noise may exceed a fine type's KL."""
    if any(map(has_half_precision, model.parameters())):
        try:
            return _run(model, batches, variants, progress, in_float32=True)
        except Exception as error:  # such as from a kernel for half precision, or for lack of memory
            logger.info(
                f"The model does not run in float32 ({type(error).__name__}), so the measured KL includes "
                "the rounding of its activations."
            )
    return _run(model, batches, variants, progress, in_float32=False)


def _run(
    model: nn.Module,
    batches: Sequence[Any],
    variants: Sequence[QuantizedWeights],
    progress: bool | None,
    *,
    in_float32: bool,
) -> list[_Sums]:
    sums = []
    runner = ModelRunner(model, None, Categorical())
    with weights_on_demand(model), runner.eval_context({}), progress_bar(len(batches), progress) as advance:
        original = Substitution(model, {}, in_float32=in_float32)
        quantized = [Substitution(model, weights, in_float32=in_float32) for weights in variants]
        for batch in batches:
            parts = [_compare_on(part, runner, original, quantized) for part in runner.prepare(batch)]
            sums.append(_Sums.join(parts))
            advance()
    return sums


def _compare_on(
    batch: Any, runner: ModelRunner, original: Substitution, variants: Sequence[Substitution]
) -> _Sums:
    with original.within_forward():
        output = runner(batch)
    scored = output.mask
    if scored is None:
        scored = output.values.new_ones(output.values.shape[:2], dtype=torch.bool)

    totals = []
    for variant in variants:
        with variant.within_forward():
            divergences = _divergence(output.values, runner.rerun(batch))
        totals.append(divergences.where(scored, 0).sum(1))
    return _Sums(torch.stack(totals).cpu().double(), scored.sum(1).cpu())


def _divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """The KL at each position, ``(B, T)``."""
    step = max(1, _LOGITS_AT_ONCE // logits[:, 0].numel())
    pieces = []
    for first, second in zip(logits.split(step, 1), other_logits.split(step, 1), strict=True):
        log_p = upcast(first).log_softmax(-1)
        log_q = upcast(second).log_softmax(-1)
        p = log_p.exp()
        pieces.append((p * (log_p - log_q)).masked_fill(p == 0, 0).sum(-1))
    return torch.cat(pieces, 1)


def _mean_per_token(totals: Tensor, counts: Tensor) -> Measurement:
    """The ratio of two sums over examples, with its standard error. An example's tokens are correlated."""
    tokens = int(counts.sum())
    examples = int(counts.count_nonzero())
    mean = float(totals.sum()) / tokens
    if not math.isfinite(mean):
        return Measurement(math.inf, None, tokens)
    if examples < 2:
        return Measurement(mean, None, tokens)
    residuals = totals - mean * counts
    return Measurement(mean, float(residuals.norm()) / tokens * math.sqrt(examples / (examples - 1)), tokens)

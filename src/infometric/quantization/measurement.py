"""Measure the real KL divergence of a quantized model from the original, on held-out text.

The model is never changed, and no second copy is made. Instead, each operation that is about to use a
quantized parameter gets the quantized values in its place.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from infometric.core.numerics import upcast
from infometric.engine.engine import Engine
from infometric.geometry.families.discrete import Categorical
from infometric.quantization.result import Measurement, QuantizationResult
from infometric.run.progress import progress_bar
from infometric.run.weights.on_demand import weights_on_demand

logger = logging.getLogger(__name__)

#: For each quantized parameter, a function from its original values to new ones, of any dtype and device.
QuantizedWeights = Mapping[str, Callable[[Tensor], Tensor]]

_CACHE_BYTES = 2**31  # of each variant's dequantized weights
_LOGITS_AT_ONCE = 2**22
_VIEWS = ("T", "mT", "data")  # the attributes of a tensor that have its values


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
        return replace(
            result,
            measured_kl=written.kl,
            measured_kl_stderr=written.stderr,
            plain=self.plain,
            error_feedback=self.feedback_wins,
            notes=notes,
        )


def measure_kl(
    model: nn.Module, batches: Sequence[Any], variants: Sequence[QuantizedWeights], progress: bool | None
) -> list[Measurement]:
    """The KL per scored token from a language model to each of some quantized variants of it."""
    totals = []  # for each batch, (variants, examples)
    counts = []
    with weights_on_demand(model), torch.no_grad(), progress_bar(len(batches), progress) as advance:
        engine = Engine(model, Categorical(), list(variants[0]))
        runner = engine.runner
        substitutions = [_Substitution(model, weights) for weights in variants]
        with runner.eval_context({}):
            for batch in _prepared(batches, runner.prepare, advance):
                original = runner(batch)
                scored = original.mask
                if scored is None:
                    scored = original.values.new_ones(original.values.shape[:2], dtype=torch.bool)
                divergences = []
                for substitution in substitutions:
                    with substitution.within_forward():
                        logits = runner.rerun(batch)
                    divergences.append(_divergence(original.values, logits).where(scored, 0).sum(1))
                totals.append(torch.stack(divergences).cpu().double())
                counts.append(scored.sum(1).cpu())
    return [_mean_per_token(by_example, torch.cat(counts)) for by_example in torch.cat(totals, 1)]


def _prepared(
    batches: Iterable[Any], prepare: Callable[[Any], Iterable[Any]], advance: Callable[[], None]
) -> Iterator[Any]:
    for batch in batches:
        yield from prepare(batch)
        advance()


def _divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """The KL at each position, ``(B, T)``."""
    step = max(1, _LOGITS_AT_ONCE // logits[:, 0].numel())
    pieces = []
    for first, second in zip(logits.split(step, 1), other_logits.split(step, 1), strict=True):
        log_p = upcast(first).log_softmax(-1)
        log_q = upcast(second).log_softmax(-1)
        p = log_p.exp()
        pieces.append((p * (log_p - log_q)).where(p > 0, 0).sum(-1))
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


class _Substitution(TorchFunctionMode):
    """Hands quantized values to every operation that is given one of the parameters.

    Hooks on modules would miss a weight that is used outside its module, as Mamba's are.
    """

    def __init__(self, model: nn.Module, weights: QuantizedWeights) -> None:
        super().__init__()
        self._model = model
        self._quantize = {id(model.get_parameter(name)): function for name, function in weights.items()}
        self._recent: OrderedDict[int, Tensor] = OrderedDict()

    @contextmanager
    def within_forward(self) -> Iterator[None]:
        """Substitute only while the model runs, and not in the checks around it."""
        with ExitStack() as hooks, ExitStack() as mode:
            enter = self._model.register_forward_pre_hook(lambda *_: mode.enter_context(self) and None)
            leave = self._model.register_forward_hook(lambda *_: mode.close(), always_call=True)
            hooks.callback(enter.remove)
            hooks.callback(leave.remove)
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _needs_values(func):
            return func(*args, **kwargs)
        return func(*self._replace(args), **{key: self._replace(value) for key, value in kwargs.items()})

    def _replace(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replace, value))
        if id(value) not in self._quantize or 0 in value.stride():  # an offloaded weight that is not loaded
            return value

        key = id(value)
        if key not in self._recent:
            self._recent[key] = self._quantize[key](value.detach()).to(value).view_as(value)
            while len(self._recent) > 2 and sum(t.nbytes for t in self._recent.values()) > _CACHE_BYTES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(key)
        return self._recent[key]


def _needs_values(func: Callable[..., Any]) -> bool:
    """False for setting a tensor's attribute, and for reading one such as its dtype."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func, "__self__").__name__ in _VIEWS  # noqa: B009
    return name != "__set__"

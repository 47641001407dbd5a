"""The HTML report of a quantization: its KL beside the baselines, KL against size, and each tensor's type."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from infometric.core.short_names import short_name
from infometric.quantization.calibration import Calibration
from infometric.quantization.chart import KLChart, Mark
from infometric.quantization.request import QuantizeRequest
from infometric.quantization.result import (
    Prediction,
    PresetPrediction,
    QuantizationResult,
    TensorChoice,
    format_size,
)
from infometric.report.page import render_page

# A tensor of a transformer block. In "blk.3.attn_q.weight", the block is 3 and the role is "attn_q".
_BLOCK_TENSOR = re.compile(r"(?:.*?\.)??(?P<block>\d+)\.(?P<role>.*?)(\.weight)?")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")

#: The tensors in one cell of the table of types, by name. Only experts share a cell.
_Cell = dict[str, TensorChoice]


@dataclass(frozen=True)
class _Bar:
    """A row of the comparison at the top of the page."""

    name: str
    kl: float
    stderr: float | None
    is_measured: bool
    is_ours: bool

    @property
    def interval(self) -> tuple[float, float]:
        """Two standard errors each way."""
        half_width = 2 * (self.stderr or 0)
        return max(0, self.kl - half_width), self.kl + half_width


def render_report(
    request: QuantizeRequest,
    calibration: Calibration,
    result: QuantizationResult,
    curve: Sequence[Prediction],
    presets: Sequence[PresetPrediction],
) -> bytes:
    """The page. ``curve`` has the predictions for the best types at other sizes, if there was any choice."""
    bars = _bars(result)
    blocks, other_tensors = _group_by_block(result.tensors)
    kl = _format_kl(bars[0].kl, bars[0].stderr)
    source = "measured" if bars[0].is_measured else "predicted"
    return render_page(
        "quantization.html",
        title=short_name(request.model.name),
        headline=f"{format_size(result.size)}, {result.bits:.2f} bits a weight, {source} KL {kl}",
        settings=_settings_table(request, calibration, result),
        result=result,
        verdict=None if request.scheme else request.vocabulary.spell(result.verdict),  # on the choice
        notes=[request.vocabulary.spell(note) for note in result.notes],
        bars=bars,
        longest_bar=max(filter(math.isfinite, (bar.interval[1] for bar in bars))) or 1,
        chart=_chart(result, curve, presets),
        blocks=blocks,
        roles=list(dict.fromkeys(role for cells in blocks.values() for role in cells)),
        other_tensors=other_tensors,
        format_size=format_size,
        format_kl=_format_kl,
    )


def _bars(result: QuantizationResult) -> list[_Bar]:
    """Each KL of the result, followed by that of the baseline which was found in the same way."""
    bars = []
    if result.measured_kl is not None:
        kl = result.measured_kl, result.measured_kl_stderr
        bars.append(_Bar("this model", *kl, is_measured=True, is_ours=True))
    if result.plain and result.error_feedback:  # without which the result is plain rounding
        kl = result.plain.kl, result.plain.stderr
        bars.append(_Bar("plain rounding", *kl, is_measured=True, is_ours=False))

    kl = result.predicted_kl, result.predicted_kl_stderr
    bars.append(_Bar("this model", *kl, is_measured=False, is_ours=True))
    if preset := result.preset:
        kl = preset.predicted_kl, preset.predicted_kl_stderr
        bars.append(_Bar(f"{preset.name}, {format_size(preset.size)}", *kl, is_measured=False, is_ours=False))
    return bars


def _chart(
    result: QuantizationResult, curve: Sequence[Prediction], presets: Sequence[PresetPrediction]
) -> KLChart | None:
    """The chart of KL against size, unless it would show only one size."""
    if not presets and len({point.size for point in curve}) < 2:
        return None

    marks = []
    if result.measured_kl is not None:
        kl = result.measured_kl, result.measured_kl_stderr
        marks.append(Mark("this model, measured", "measured", result.size, *kl))
    kl = result.predicted_kl, result.predicted_kl_stderr
    marks.append(Mark("this model, predicted", "first", result.size, *kl))

    names_by_point = defaultdict(list)  # presets that coincide share a label
    for preset in presets:
        names_by_point[preset.size, preset.predicted_kl, preset.predicted_kl_stderr].append(preset.name)
    marks += [Mark(", ".join(names), "second", *point) for point, names in names_by_point.items()]
    return KLChart(marks, [(point.size, point.predicted_kl) for point in curve])


def _settings_table(
    request: QuantizeRequest, calibration: Calibration, result: QuantizationResult
) -> dict[str, object]:
    """How the result was computed, as labelled values."""
    provenance = calibration.info.provenance
    table: dict[str, object] = {
        "model": request.model.name,
        "data": calibration.data_name,
        **({"weights": request.gguf} if request.gguf else {}),
        "limit": f"{result.limit:,} bytes",
        **provenance.settings,
    }
    if request.fisher is not None:
        table["Fisher"] = request.fisher if isinstance(request.fisher, Path) else "a Metric from the caller"
    return table | {
        "examples": f"{result.examples:,}",
        "scored tokens": f"{result.tokens:,}",
        "measured tokens": f"{result.plain.tokens:,}" if result.plain else "none",
        "rounding": "with error feedback" if result.error_feedback else "plain",
        "estimator": provenance.estimator,
        "seed": request.seed,
    }


def _group_by_block(
    tensors: Mapping[str, TensorChoice],
) -> tuple[dict[int, dict[str, _Cell]], dict[str, TensorChoice]]:
    """The tensors as ``blocks[number][role]``, and those outside all blocks."""
    blocks: dict[int, dict[str, _Cell]] = {}
    others = {}
    for name, choice in tensors.items():
        if match := _BLOCK_TENSOR.fullmatch(name):
            role = _EXPERT_NUMBER.sub("*", match["role"])
            blocks.setdefault(int(match["block"]), {}).setdefault(role, {})[name] = choice
        else:
            others[name] = choice
    return blocks, others


def _format_kl(kl: float, stderr: float | None) -> str:
    return f"{kl:.3g}" if stderr is None else f"{kl:.3g} ± {stderr:.2g}"

"""The HTML report of a quantization: predicted KL against size, and the type of each tensor."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from infometric.core.short_names import short_name
from infometric.quantization.calibration import Calibration
from infometric.quantization.request import QuantizeRequest
from infometric.quantization.result import (
    Prediction,
    PresetPrediction,
    QuantizationResult,
    format_kl,
    format_size,
)
from infometric.report.page import render_page

# The plot area. The grid lines in report/templates/quantization.html must agree with it.
_LEFT = 7  # percent of the chart's width
_WIDTH = 90  # percent
_TOP = 10  # pixels
_HEIGHT = 300  # pixels

_SIZE_MARGIN = 0.04  # of the range of sizes, on each side
_MAX_TICK_INTERVALS = 8
_MAX_DECADES = 6  # on the axis of the KL

# A tensor of a transformer block. In "blk.3.attn_q.weight", the block is 3 and the role is "attn_q".
_BLOCK_TENSOR = re.compile(r"blk\.(?P<block>\d+)\.(?P<role>.*?)(\.weight)?")


@dataclass(frozen=True)
class _KLChart:
    """The axes of the chart: size across, and KL on a log scale from ``10**low`` up to ``10**high``."""

    min_size: float
    max_size: float
    low: int
    high: int

    @classmethod
    def around(cls, points: Sequence[Prediction]) -> Self:
        sizes = [point.size for point in points]
        margin = _SIZE_MARGIN * (max(sizes) - min(sizes)) or 1

        exponents = [math.log10(point.predicted_kl) for point in points if point.predicted_kl > 0]
        high = math.floor(max(exponents, default=0)) + 1
        low = max(math.floor(min(exponents, default=0)), high - _MAX_DECADES)
        return cls(min(sizes) - margin, max(sizes) + margin, low, high)

    @property
    def size_ticks(self) -> list[float]:
        """Round sizes to label, spaced by 1, 2 or 5 times a power of ten."""
        min_step = (self.max_size - self.min_size) / _MAX_TICK_INTERVALS
        power = 10 ** math.floor(math.log10(min_step))
        step = min(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
        first = math.ceil(self.min_size / step)
        last = math.floor(self.max_size / step)
        return [index * step for index in range(first, last + 1)]

    def x(self, size: float) -> str:
        """The horizontal position of a size, as an SVG percentage."""
        return f"{_LEFT + _WIDTH * (size - self.min_size) / (self.max_size - self.min_size):.2f}%"

    def y(self, kl: float) -> float:
        """The vertical position of a KL, in pixels from the top, clamped at the bottom of the axis."""
        exponent = max(math.log10(kl), self.low) if kl > 0 else self.low
        return round(_TOP + _HEIGHT * (self.high - exponent) / (self.high - self.low), 1)


def render_report(
    request: QuantizeRequest,
    calibration: Calibration,
    result: QuantizationResult,
    curve: Sequence[Prediction],
    presets: Sequence[PresetPrediction],
) -> bytes:
    """The page. ``curve`` has the predictions for the best types at other sizes."""
    blocks, other_tensors = _group_by_block(result.tensors)
    roles = dict.fromkeys(role for names in blocks.values() for role in names)
    headline = (
        f"{format_size(result.size)}, {result.bits:.2f} bits a weight, predicted KL {format_kl(result)}"
    )
    return render_page(
        "quantization.html",
        title=short_name(request.model.name),
        headline=headline,
        settings=_settings_table(request, calibration, result),
        result=result,
        verdict=request.vocabulary.spell(result.verdict),
        curve=sorted([*curve, result], key=lambda point: point.size),
        preset_groups=_group_coinciding(presets),
        chart=_KLChart.around([*curve, *presets, result]),
        blocks=blocks,
        roles=list(roles),
        other_tensors=other_tensors,
        format_size=format_size,
        format_kl=format_kl,
    )


def _settings_table(
    request: QuantizeRequest, calibration: Calibration, result: QuantizationResult
) -> dict[str, object]:
    """How the result was computed, as labelled values."""
    provenance = calibration.info.provenance
    table: dict[str, object] = {
        "model": request.model.name,
        "data": calibration.data_name,
        "weights": request.gguf,
        "limit": f"{result.limit:,} bytes",
        **provenance.settings,
    }
    if request.fisher is not None:
        table["Fisher"] = request.fisher if isinstance(request.fisher, Path) else "a Metric from the caller"
    return table | {
        "examples": f"{result.examples:,}",
        "scored tokens": f"{result.tokens:,}",
        "estimator": provenance.estimator,
        "seed": request.seed,
    }


def _group_by_block(names: Iterable[str]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The tensors' names as ``blocks[number][role]``, and a list of the names outside all blocks."""
    blocks: dict[str, dict[str, str]] = {}
    others = []
    for name in names:
        if match := _BLOCK_TENSOR.fullmatch(name):
            blocks.setdefault(match["block"], {})[match["role"]] = name
        else:
            others.append(name)
    return blocks, others


def _group_coinciding(presets: Sequence[PresetPrediction]) -> list[list[PresetPrediction]]:
    """Group the presets that fall on one point of the chart, to share a label. The groups go by size."""
    groups = defaultdict(list)
    for preset in presets:
        groups[preset.size, preset.predicted_kl].append(preset)
    return sorted(groups.values(), key=lambda group: group[0].size)

"""The geometry of the report's chart of KL against size. Positions are in the pixels of its SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from infometric.report.labels import Box, Label, Point, box_around, place_labels

_AREA = (60, 10, 910, 350)  # within the viewBox in report/templates/quantization.html
_SIZE_MARGIN = 0.08  # of the range of sizes, on each side
_MAX_TICK_INTERVALS = 8
_MAX_DECADES = 6  # on the axis of the KL
_MARK_RADIUS = 10  # which labels keep clear of
_CURVE_STEP = 8  # between the points of the curve that labels keep clear of


@dataclass(frozen=True)
class Mark:
    """A labelled point of the chart. ``style`` is its class in the template."""

    label: str
    style: str
    size: float
    kl: float
    stderr: float | None


class KLChart:
    """Size across, and KL upwards on a log scale.

    Args:
        marks: The points. The first get the best places for their labels.
        curve: The sizes and the KLs that a line goes through.
    """

    area = _AREA

    def __init__(self, marks: Sequence[Mark], curve: Sequence[tuple[float, float]]) -> None:
        self.marks = marks
        sizes, kls = zip(*curve, *((mark.size, mark.kl) for mark in marks), strict=True)
        margin = _SIZE_MARGIN * max(max(sizes) - min(sizes), max(sizes) / 10)
        self._min_size: float = min(sizes) - margin
        self._max_size: float = max(sizes) + margin

        exponents = [math.log10(kl) for kl in kls if 0 < kl < math.inf]
        self._high = math.floor(max(exponents, default=0)) + 1
        self._low = max(math.floor(min(exponents, default=0)), self._high - _MAX_DECADES)
        self.curve = [self.position(size, kl) for size, kl in sorted(curve) if kl > 0]

    @property
    def size_ticks(self) -> list[float]:
        """Round sizes to label, spaced by 1, 2 or 5 times a power of ten."""
        min_step = (self._max_size - self._min_size) / _MAX_TICK_INTERVALS
        power = 10 ** math.floor(math.log10(min_step))
        step = min(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
        first = math.ceil(self._min_size / step)
        last = math.floor(self._max_size / step)
        return [index * step for index in range(first, last + 1)]

    @property
    def kl_ticks(self) -> list[float]:
        """The powers of ten, and on a short axis their multiples by 2 and by 5."""
        factors = (1, 2, 5) if self._high - self._low <= 3 else (1,)
        ticks = [factor * 10.0**exponent for exponent in range(self._low, self._high) for factor in factors]
        return [*ticks, 10.0**self._high]

    def x(self, size: float) -> float:
        left, _, right, _ = self.area
        return round(left + (right - left) * (size - self._min_size) / (self._max_size - self._min_size), 1)

    def y(self, kl: float) -> float:
        """The vertical position of a KL, clamped to the axis."""
        _, top, _, bottom = self.area
        exponent = min(max(math.log10(kl), self._low), self._high) if kl > 0 else self._low
        return round(top + (bottom - top) * (self._high - exponent) / (self._high - self._low), 1)

    def position(self, size: float, kl: float) -> Point:
        return self.x(size), self.y(kl)

    def error_bar(self, mark: Mark) -> tuple[float, float]:
        """The top and the bottom of a bar of two standard errors each way."""
        half_width = 2 * (mark.stderr or 0)
        return self.y(mark.kl + half_width), self.y(mark.kl - half_width)

    def labels(self) -> list[Label]:
        """The marks' labels, clear of one another and of the marks, the bars and the curve."""
        points = [self.position(mark.size, mark.kl) for mark in self.marks]
        drawing: list[Box] = [box_around(point, _MARK_RADIUS) for point in points]
        for mark, (x, _) in zip(self.marks, points, strict=True):
            top, bottom = self.error_bar(mark)
            drawing.append((x - 1, top, x + 1, bottom))
        for start, end in pairwise(self.curve):
            steps = math.ceil(math.dist(start, end) / _CURVE_STEP) + 1
            drawing += [box_around((x, y), 1) for x, y in np.linspace(start, end, steps)]
        return place_labels([mark.label for mark in self.marks], points, drawing, self.area)

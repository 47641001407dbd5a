"""Place the labels of a chart's points so that none prints over another. All lengths are in pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Point = tuple[float, float]
Box = tuple[float, float, float, float]  # left, top, right, bottom

_CHARACTER_WIDTH = 6.6  # of a monospaced font of 11 pixels
_LINE_HEIGHT = 14
_PADDING = 3  # on each side of a text
_GRID = 4  # the spacing of the places that are tried
_LEADER_SAMPLES = 16

# What a label's place costs besides its distance from its point.
_OVER_LABEL = 1e6
_OVER_DRAWING = 1e3
_LEADER_OVER_LABEL = 200
_LEADER_OVER_POINT = 20


@dataclass(frozen=True)
class Label:
    """A text in its place.

    Attributes:
        start: The left end of its baseline.
        width: The length to draw it at, so that no font takes more room.
        leader: The ends of a line from the labelled point to the text.
    """

    text: str
    start: Point
    width: float
    leader: tuple[Point, Point]


def place_labels(
    texts: Sequence[str], points: Sequence[Point], drawing: Sequence[Box], area: Box
) -> list[Label]:
    """Give each point's text, in turn, the nearest free place within ``area``.

    ``drawing`` has boxes around whatever else the chart shows, which a label covers only if it must.
    """
    labels = []
    taken: list[Box] = []
    leaders: list[Box] = []
    for text, point in zip(texts, points, strict=True):
        width = _CHARACTER_WIDTH * len(text)
        boxes = _places(width + 2 * _PADDING, area)
        ends = np.clip(point, boxes[:, :2], boxes[:, 2:])  # of the leaders, where each box is nearest
        dots = _dots(point, ends)
        others = [box_around(other, 3) for other in points if np.hypot(*np.subtract(other, point)) > 6]

        costs = np.linalg.norm(ends - point, axis=1)
        costs += _OVER_LABEL * _overlaps(boxes, taken)
        costs += _OVER_DRAWING * _overlaps(boxes, [*drawing, *leaders])
        costs += _LEADER_OVER_LABEL * _overlaps(dots, taken).any(0)
        costs += _LEADER_OVER_POINT * _overlaps(dots, others).any(0)
        best = int(costs.argmin())

        left, top, right, bottom = boxes[best].tolist()
        taken.append((left, top, right, bottom))
        leaders += map(tuple, dots[:, best].tolist())
        start = left + _PADDING, bottom - _PADDING
        labels.append(Label(text, start, width, leader=(point, tuple(ends[best].tolist()))))
    return labels


def box_around(point: Point, radius: float) -> Box:
    """The square with ``point`` at its centre."""
    x, y = point
    return x - radius, y - radius, x + radius, y + radius


def _places(width: float, area: Box) -> NDArray[np.float64]:
    """The boxes for a line of text, ``(places, 4)``. The first lie at the top right, and win a tie."""
    left, top, right, bottom = area
    lefts = np.arange(max(left, right - width), left - 1, -_GRID)
    tops = np.arange(top, bottom - _LINE_HEIGHT, _GRID)
    x, y = (axis.ravel() for axis in np.meshgrid(lefts, tops))
    return np.stack([x, y, x + width, y + _LINE_HEIGHT], axis=1).astype(np.float64)


def _dots(start: Point, ends: NDArray[np.float64]) -> NDArray[np.float64]:
    """Points along the line from ``start`` to each end, as empty boxes: ``(samples, lines, 4)``."""
    return np.tile(
        np.linspace(np.broadcast_to(start, ends.shape), ends, _LEADER_SAMPLES + 1, endpoint=False)[1:], 2
    )


def _overlaps(boxes: NDArray[np.float64], others: Sequence[Box]) -> NDArray[np.bool_]:
    """Whether each of the boxes ``(..., 4)`` overlaps any of the others."""
    lefts, tops, rights, bottoms = np.moveaxis(boxes, -1, 0).copy()
    overlaps = np.zeros(lefts.shape, bool)
    for left, top, right, bottom in others:
        overlaps |= (lefts < right) & (rights > left) & (tops < bottom) & (bottoms > top)
    return overlaps

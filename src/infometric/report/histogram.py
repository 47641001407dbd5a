"""A histogram of the entries of a result's diagonal, on a log scale, for the report and for `im.plot`.

A diagonal may have billions of entries, so it is counted in chunks. A result with the structure "margins"
stores only the row sums and the column sums of each weight's diagonal. Its entries are the outer product of
the two, divided by the total, and are counted from those factors without being materialised.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from infometric.metric.base import Metric

_BINS_PER_DECADE = 4
_MAX_DECADES = 16
_ENTRIES_PER_CHUNK = 2**22
_MATRICES_PER_CHUNK = 8  # for stacked experts


@dataclass(frozen=True)
class Histogram:
    """The positive entries of a diagonal, in logarithmic bins. The first bin also holds all smaller ones.

    Attributes:
        edges: The base-10 logarithms of the bins' edges.
        entries: Each bin's share of all entries.
        information: Each bin's share of the sum of the positive entries.
        zeros: How many entries are zero.
        negatives: How many entries are negative, as estimates from second derivatives can be.
    """

    edges: list[float]
    entries: list[float]
    information: list[float]
    zeros: int
    negatives: int

    @classmethod
    def from_metric(cls, info: Metric) -> Self:
        """Count the entries of a result's diagonal."""
        chunks = list(_outer_product_chunks(info))
        size = info.layout.size
        negatives = sum(int((rows < 0).sum()) for rows, _ in chunks)
        maxima = [float((rows.amax(1) * columns.amax(1)).max()) for rows, columns in chunks]
        largest = max(maxima, default=0)
        if largest <= 0:
            return cls(edges=[], entries=[], information=[], zeros=size - negatives, negatives=negatives)

        lowest = math.floor(math.log10(largest)) + 1 - _MAX_DECADES
        edges = [lowest + index / _BINS_PER_DECADE for index in range(_MAX_DECADES * _BINS_PER_DECADE + 1)]
        lower_bounds = 10 ** torch.tensor([-math.inf, *edges[1:-1]], dtype=torch.float64, device="cpu")

        per_chunk = []
        for rows, columns in chunks:
            per_chunk.append(_bin_products(rows.cpu().double(), columns.cpu().double(), lower_bounds))
        counts, sums = torch.stack(per_chunk).sum(0)

        # Drop the empty decades at the low end.
        first_bin = int(counts.nonzero()[0]) // _BINS_PER_DECADE * _BINS_PER_DECADE
        return cls(
            edges=edges[first_bin:],
            entries=(counts / size)[first_bin:].tolist(),
            information=(sums / sums.sum())[first_bin:].tolist(),
            zeros=size - negatives - int(counts.sum()),
            negatives=negatives,
        )


def _outer_product_chunks(info: Metric) -> Iterator[tuple[Tensor, Tensor]]:
    """The diagonal in chunks: ``rows`` ``(n, r)`` and ``columns`` ``(n, c)``, for ``n`` matrices of r x c.

    The entries of a chunk are all ``rows[k, i] * columns[k, j]``. A diagonal that is stored in full is given
    as ``rows``, with a single column of 1.
    """
    if info.structure != "margins":
        for diagonal in info.diagonal().values():
            if diagonal.numel():
                for entries in diagonal.flatten().split(_ENTRIES_PER_CHUNK):
                    yield entries[None], entries.new_ones(1, 1)
        return

    for margins in info.margins().values():
        rows, columns = torch.atleast_2d(margins)
        if rows.numel() and columns.numel():
            shares = (columns / columns.sum(1, keepdim=True)).nan_to_num(0)
            yield from zip(rows.split(_MATRICES_PER_CHUNK), shares.split(_MATRICES_PER_CHUNK), strict=True)


def _bin_products(rows: Tensor, columns: Tensor, lower_bounds: Tensor) -> Tensor:
    """The count and the sum of one chunk's positive entries in each bin, as ``(2, bins)``."""
    if columns.shape[1] == 1:
        return _bin_values(rows * columns, lower_bounds)

    # The products are never formed. Sort the longer factor, which becomes ``columns``, and search it for each
    # element of the shorter.
    if rows.shape[1] >= columns.shape[1]:
        rows, columns = columns, rows
    columns = columns.sort(1).values
    suffix_sums = F.pad(columns, (0, 1)).flip(1).cumsum(1).flip(1)

    # A product reaches a bin's lower bound if its column is at least bound / row: (n, bins, r).
    thresholds = lower_bounds[:, None] / rows[:, None]
    thresholds = thresholds.nan_to_num(nan=math.inf, posinf=math.inf).clamp_min(math.ulp(0))
    first_reaching = torch.searchsorted(columns, thresholds.flatten(1))
    counts = (columns.shape[1] - first_reaching).view_as(thresholds).sum((0, 2))
    sums = (suffix_sums.gather(1, first_reaching).view_as(thresholds) * rows[:, None]).sum((0, 2))

    at_or_above_bin = torch.stack([counts, sums])
    above_bin = F.pad(at_or_above_bin[:, 1:], (0, 1))
    return (at_or_above_bin - above_bin).clamp_min(0)


def _bin_values(values: Tensor, lower_bounds: Tensor) -> Tensor:
    """The count and the sum of the positive values in each bin, as ``(2, bins)``."""
    values = values[values > 0]
    bins = torch.bucketize(values, lower_bounds, right=True) - 1
    counts = bins.bincount(minlength=len(lower_bounds))
    sums = bins.bincount(weights=values, minlength=len(lower_bounds))
    return torch.stack([counts.double(), sums.double()])

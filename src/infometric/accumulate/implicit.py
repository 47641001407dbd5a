"""The implicit structure: the whole matrix, never stored, at one sweep over the data for each product."""

import math

import torch
from torch import Tensor

from infometric.accumulate.base import Replay
from infometric.accumulate.checksums import ChecksumAccumulator, Checksums, check_same
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.dense import DenseAccumulator
from infometric.accumulate.diagonal import DiagonalAccumulator
from infometric.accumulate.products import GradientProducts, RandomCombinations, TangentProducts
from infometric.core.provenance import Provenance
from infometric.metric.base import Metric
from infometric.metric.implicit import Implicit
from infometric.metric.solvers import default_rtol

_NO_TANGENTS = (
    "Products go by way of per-example gradients, which is slow: forward-mode differentiation does not cover "
    "this model. Look for custom autograd functions, gradient hooks, checkpointing or sparse gradients."
)


class ImplicitAccumulator(DiagonalAccumulator, ChecksumAccumulator):
    """Accumulates the diagonal with its error bars, and the evidence that later sweeps are held to."""

    second_order = False
    rereads = True

    def update(self, term: GradientChunk) -> None:
        self.record("drawn", term.noisy)
        super().update(term)

    def conclude(self, provenance: Provenance, replay: Replay | None) -> Metric:
        assert replay is not None
        diagonal = self.finalize(provenance)
        return Implicit(diagonal, _Products(replay, diagonal, self.evidence()))


class _WholeMatrix(DenseAccumulator, ChecksumAccumulator):
    """The matrix written out, with evidence that it is still the same."""


class _Products:
    """The `Products` of a matrix, from its model and data. Neither may change."""

    def __init__(self, replay: Replay, diagonal: Metric, evidence: Checksums) -> None:
        self._replay, self._evidence = replay, evidence
        self._layout, self._examples, self._trace = diagonal.layout, diagonal.examples, diagonal.trace()
        kind = self._layout.device.type  # the model is to run as it did, wherever a product is asked for
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.rtol = max(default_rtol(self._layout.dtype), 8 * evidence["tolerance"])  # for half precision
        self.notes: tuple[str, ...] = ()
        self._tangents = True

    @torch.inference_mode(False)
    def __call__(self, rows: Tensor) -> Tensor:
        rows = self._layout.cast(rows.clone() if rows.is_inference() else rows)
        if self._tangents and (products := self._by_tangents(rows)) is not None:
            return products
        self._sweep(found := GradientProducts(self._layout, rows))
        self._tangents, self.notes = False, (_NO_TANGENTS,)
        return found.sums["rows"].total(1 / self._examples)

    def draws(self, count: int, seed: int, scale: float) -> Tensor:
        self._sweep(found := RandomCombinations(self._layout, count, seed))
        return found.sums["rows"].total(math.sqrt(scale / self._examples))

    @torch.inference_mode(False)
    def matrix(self, scale: float) -> Tensor:
        self._sweep(whole := _WholeMatrix(self._layout))
        return whole.sums["matrix"].total(scale / self._examples)

    def _by_tangents(self, rows: Tensor) -> Tensor | None:
        try:
            self._sweep(found := TangentProducts(self._layout, rows))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # no forward mode for some operation; any other cause shows again without it
            return None
        products, energies = (found.sums[key].total(1 / self._examples) for key in ("rows", "energies"))
        return products if self._agree(rows, products, energies) else None

    def _agree(self, rows: Tensor, products: Tensor, energies: Tensor) -> bool:
        """Whether ``v . G v`` is the mean of ``(z . J v)^2``, as it is if both modes have the same ``J``.

        They do not where the model has a gradient hook, or runs a part under ``no_grad``.
        """
        lengths, tolerance = rows.norm(dim=1), 10 * self._evidence["tolerance"]
        floor = tolerance * lengths * self._trace  # for a vector in the null space
        scales = lengths * (products.norm(dim=1) + floor)
        return bool((((rows * products).sum(1) - energies).abs() <= tolerance * scales).all())

    def _sweep(self, witness: ChecksumAccumulator) -> None:
        with torch.autocast(*self._autocast):
            check_same(self._evidence, self._replay(witness).evidence())

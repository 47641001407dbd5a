"""The implicit structure: the whole matrix, never stored.

Each product with it takes another *sweep*, a pass over the whole data set. The matrix is ``P x P``, for P
parameters.
"""

import math
from functools import partial

import torch
from torch import Tensor

from infometric.accumulate.base import Replay
from infometric.accumulate.checksums import ChecksumAccumulator, Checksums, require_same_matrix
from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.dense import DenseAccumulator
from infometric.accumulate.diagonal import DiagonalAccumulator
from infometric.accumulate.products import GradientProducts, RandomCombinations, TangentProducts
from infometric.core.provenance import Provenance
from infometric.metric.base import Metric
from infometric.metric.implicit import Implicit
from infometric.metric.solvers import default_rtol

_NO_FORWARD_MODE_NOTE = (
    "Products go by way of per-example gradients, which is slow: forward-mode differentiation does not cover "
    "this model. Look for custom autograd functions, gradient hooks, checkpointing or sparse gradients."
)


class ImplicitAccumulator(DiagonalAccumulator, ChecksumAccumulator):
    """The first sweep: the diagonal with its error bars, and the checksums that later sweeps must match."""

    second_order = False
    rereads = True

    def update(self, chunk: GradientChunk) -> None:
        self.add_checksum("drawn", bool(chunk.random_directions))
        super().update(chunk)

    def conclude(self, provenance: Provenance, replay: Replay | None) -> Metric:
        assert replay is not None
        diagonal = self.finalize(provenance)
        return Implicit(diagonal, _SweepProducts(replay, diagonal, self.checksums()))


class _CheckedDenseAccumulator(DenseAccumulator, ChecksumAccumulator):
    """Materialises the matrix, with checksums that show that it is still the same."""


class _SweepProducts:
    """Implements `metric.implicit.Products` by sweeping the data. The model and the data must not change.

    Attributes:
        rtol: The relative residual that an iterative solver can reach with these products.
        notes: What a user should know about how the products are computed.
    """

    def __init__(self, replay: Replay, diagonal: Metric, checksums: Checksums) -> None:
        self._replay = replay
        self._checksums = checksums
        self._layout = diagonal.layout
        self._examples = diagonal.examples
        self._trace = diagonal.trace()
        self._forward_mode_works = True

        # Later sweeps run the model under the first one's autocast, wherever a product is asked for.
        device_type = self._layout.device.type
        self._autocast = partial(
            torch.autocast,
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
        )

        # In half precision, the rounding of the model's outputs is the larger of the two limits.
        self.rtol = max(default_rtol(self._layout.dtype), 8 * checksums["tolerance"])
        self.notes: tuple[str, ...] = ()

    @torch.inference_mode(False)
    def __call__(self, rows: Tensor) -> Tensor:
        """The matrix's products with the vectors ``rows (count, P)``."""
        if rows.is_inference():
            rows = rows.clone()
        rows = self._layout.cast(rows)

        if self._forward_mode_works:
            products = self._forward_mode_products(rows)
            if products is not None:
                return products

        accumulator = GradientProducts(self._layout, rows)
        self._sweep(accumulator)
        self._forward_mode_works = False
        self.notes = (_NO_FORWARD_MODE_NOTE,)
        return accumulator.sums["rows"].total(1 / self._examples)

    def draws(self, count: int, seed: int, scale: float) -> Tensor:
        """Normal vectors ``(count, P)`` whose covariance is ``scale`` times the matrix."""
        accumulator = RandomCombinations(self._layout, count, seed)
        self._sweep(accumulator)
        return accumulator.sums["rows"].total(math.sqrt(scale / self._examples))

    @torch.inference_mode(False)
    def matrix(self, scale: float) -> Tensor:
        """``scale`` times the dense matrix."""
        accumulator = _CheckedDenseAccumulator(self._layout)
        self._sweep(accumulator)
        return accumulator.sums["matrix"].total(scale / self._examples)

    def _forward_mode_products(self, rows: Tensor) -> Tensor | None:
        """The products by forward-mode autodiff; None if that fails or is wrong for this model."""
        try:
            accumulator = TangentProducts(self._layout, rows)
            self._sweep(accumulator)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # an operation has no forward mode; any other cause recurs in the fallback
            return None

        products = accumulator.sums["rows"].total(1 / self._examples)
        quadratic_forms = accumulator.sums["energies"].total(1 / self._examples)
        return products if self._modes_agree(rows, products, quadratic_forms) else None

    def _modes_agree(self, rows: Tensor, products: Tensor, quadratic_forms: Tensor) -> bool:
        """Whether forward and reverse mode saw the same Jacobian ``J``.

        If they did, then for each row ``v`` and its product ``G v``, ``v . G v`` equals ``quadratic_forms``:
        the mean of ``(z . J v)^2``, with ``z`` the vectors that are backpropagated. The modes differ where
        the model has a gradient hook, or runs a part under ``no_grad``.
        """
        tolerance = 10 * self._checksums["tolerance"]
        lengths = rows.norm(dim=1)
        floor = tolerance * lengths * self._trace  # for a vector in the null space
        scales = lengths * (products.norm(dim=1) + floor)
        differences = (rows * products).sum(1) - quadratic_forms
        return bool((differences.abs() <= tolerance * scales).all())

    def _sweep(self, accumulator: ChecksumAccumulator) -> None:
        with self._autocast():
            self._replay(accumulator)
            require_same_matrix(self._checksums, accumulator.checksums())

"""The second and fourth powers of per-example gradients, which give a diagonal and its error bars.

Fourth powers leave the range of float32 easily. So each parameter's gradients are divided by a power of
two before they are summed, which is exact, and each sum records its exponent.

A *direction* is an output-space vector that is backpropagated. A batch has B examples with K directions each.
"""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

from infometric.accumulate.chunks import GradientChunk, Part, SignedDiagonals
from infometric.accumulate.error_bars import ErrorBarAccumulator, underflow_floor
from infometric.accumulate.replicates import GROUP_SIZES
from infometric.accumulate.stacking import PowerTerm, add_powers
from infometric.core.errors import NonFiniteError
from infometric.core.layout import Layout
from infometric.core.memory import require_memory, tile_size
from infometric.core.numerics import RESCALE, absmax, float64_device, ldexp, ldexp_, to_float64
from infometric.core.provenance import ErrorMode
from infometric.core.sums import FlatSum, RunningSum
from infometric.core.transfer import UploadCache
from infometric.engine.powers import PowerSums
from infometric.estimators.base import NoiseFactor

# Gradients are scaled to below 2**20. Their fourth powers can then be summed 2**47 times without overflow in
# float32, and those of gradients 2**51 times smaller do not underflow.
_MAX_EXPONENT = 20
_HEADROOM = 4  # further powers of two, so that slightly larger gradients do not force a rescaling


class MomentAccumulator(ErrorBarAccumulator):
    """The base of every accumulator whose result has a diagonal with standard errors.

    Each parameter has a sum ``squares/NAME`` for the diagonal, and ``fourths/NAME`` for the variance:

    - For ``error="dataset"``, the data are fixed, and only the directions are random. The sum holds the
      estimator's variance, from the gradients' fourth powers.
    - For ``error="population"``, the examples are a random sample too. The sum holds the square of each
      example's whole diagonal. The sample variance of those diagonals already includes the estimator's noise.
    """

    def __init__(self, layout: Layout, error: ErrorMode = None) -> None:
        super().__init__(layout, error)
        # Each example's diagonal so far, (B, size), for parameters whose directions come in several chunks.
        self._partial_diagonals: dict[str, Tensor] = {}
        self._uploads = UploadCache(capacity=64)

    def update(self, chunk: GradientChunk) -> None:
        population = self.error == "population"
        needs_fourths = population or (self.error == "dataset" and bool(chunk.random_directions))
        powers = PowerSums(noise=None if population else chunk.noise, absmax=chunk.absmax)

        terms = {}
        for name, bound in chunk.absmax.bounds.items():
            if not bound:
                continue
            exponent = self._rescale_for(name, bound)
            if population and not chunk.has_all_directions:
                self._add_partial(name, chunk, exponent)
            else:
                fourths = self._fourths(name) if needs_fourths else None
                terms[name] = PowerTerm(chunk.gradients[name], self._squares(name), fourths)

        traces = add_powers(powers, terms)
        self._add_traces(traces, list(powers.noise_by_direction.values()), chunk.part)

    def add_diagonals(self, diagonals: SignedDiagonals) -> None:
        """Add a batch's diagonals from second derivatives, which may be negative.

        If the structure has dense `matrices`, the caller adds to those itself.
        """
        fourths = diagonals.squares if self.error == "population" else diagonals.variance
        for name, span in self.layout.spans.items():
            largest_fourth = float(torch.maximum(absmax(diagonals.squares[span]), absmax(fourths[span])))
            if not largest_fourth:
                continue
            exponent = self._rescale_for(name, largest_fourth**0.25)
            self._squares(name).add(ldexp(diagonals.diagonal[span], -2 * exponent))
            if self.error and fourths[span].any():
                self._fourths(name).add(ldexp(fourths[span], -4 * exponent))
        self._trace_errors.mark_incomplete()

    def matrices(self) -> list[tuple[Layout, Tensor]]:
        """The structure's dense sums, if it has any, each with the layout of its parameters."""
        return []

    def close_batch(self, examples: int) -> None:
        while self._partial_diagonals:
            name, diagonals = self._partial_diagonals.popitem()
            traces = diagonals.sum(1)[None]
            whole_batch = Part(slice(0, len(diagonals)), len(diagonals), has_all_directions=True)
            self._add_traces({name: traces}, noise=[1.0], part=whole_batch)
            self._squares(name).add(diagonals.sum(0))
            self._fourths(name).add(diagonals.square_().sum(0))
        super().close_batch(examples)

    def diagonal(self, *, in_place: bool = False) -> dict[str, Tensor]:
        """Each parameter's mean diagonal. ``in_place`` overwrites the sums instead of copying them."""
        means = {}
        for name, shape in self.layout.shapes.items():
            squares = self._read_sum(f"squares/{name}", remove=in_place)
            if squares is None:
                mean = self._zeros(name)
            else:
                mean = torch.mul(
                    squares.buffer, 1 / self.example_count, out=squares.buffer if in_place else None
                )
                ldexp_(mean, squares.exponent)

            means[name] = self.layout.cast(mean).view(shape)

        totals = torch.stack([mean.sum() for mean in means.values()]).tolist() if means else []
        for name, total in zip(means, totals, strict=True):
            if not math.isfinite(total):
                raise NonFiniteError(
                    f"The information of {name} is beyond the range of {self.layout.dtype}.", remedy=RESCALE
                )
        return means

    def stderr(self, *, in_place: bool = False) -> dict[str, Tensor]:
        """The standard error of each element of `diagonal`. Call it before an in-place `diagonal`."""
        return {
            name: self.layout.cast(self._flat_stderr(name, in_place)).view(shape)
            for name, shape in self.layout.shapes.items()
        }

    def _squared_norms_and_fourths(self) -> Tensor:
        device = float64_device(self.layout.device)
        statistics = torch.zeros(2, len(self.layout.shapes), dtype=torch.float64, device=device)
        for index, name in enumerate(self.layout.shapes):
            if squares := self.sums.get(f"squares/{name}"):
                statistics[0, index] = squares.power_sum(2)
            if fourths := self.sums.get(f"fourths/{name}"):
                statistics[1, index] = fourths.power_sum(1)
        return statistics

    def _flat_stderr(self, name: str, in_place: bool) -> Tensor:
        fourths = self._read_sum(f"fourths/{name}", remove=in_place)
        if fourths is None:
            return self._zeros(name)
        squares = self._squares(name)
        fourths.rescale(2 * squares.exponent)

        # Each tile starts as a sum of fourth powers, and is turned into standard errors in place.
        stderr = fourths.buffer if in_place else fourths.buffer.clone()
        count = self.example_count
        tile_length = tile_size(stderr.device)
        for tile, total in zip(stderr.split(tile_length), squares.buffer.split(tile_length), strict=True):
            if self.error == "population":
                tile.addcmul_(total, total, value=-1 / count).clamp_min_(0).mul_(count / (count - 1))
            torch.maximum(tile.sqrt_(), underflow_floor(total), out=tile)
            ldexp_(tile.div_(count), squares.exponent)
        return stderr

    def _add_partial(self, name: str, chunk: GradientChunk, exponent: int) -> None:
        """Add to each example's own diagonal, which can be squared only once all its directions are in."""
        if name not in self._partial_diagonals:
            require_memory(
                chunk.batch_size * self.layout.shapes[name].numel() * self.layout.dtype.itemsize,
                self.layout.sum_device(name),
                f"a population's error with this many passes over {chunk.batch_size} examples of {name}",
                "Use smaller batches, or fewer passes.",
            )
            self._partial_diagonals[name] = self._zeros(name, chunk.batch_size)

        diagonals = self._partial_diagonals[name][chunk.examples]
        for examples, span, tile in chunk.gradients[name].times_power_of_two(-exponent).tiles(diagonals[0]):
            diagonals[examples, span] += tile.square_().sum(0).to(diagonals)

    def _add_traces(self, traces: dict[str, Tensor], noise: list[NoiseFactor], part: Part) -> None:
        """Record some parameters' per-example traces ``(K, B)``, each given in the scale of its sum."""
        if not traces:
            return
        scaled = to_float64(torch.stack([trace.to(self.layout.device) for trace in traces.values()], 2))

        # These pairs rarely change between batches, so caching their upload saves a host synchronisation.
        pairs = np.array([(self._indices[name], self._squares(name).exponent) for name in traces], np.int64)
        columns, exponents = self._uploads.upload(pairs, scaled.device).T
        values = scaled * exponents.to(scaled).exp2()
        self._trace_errors.add(values, noise, columns, part)

    def _rescale_for(self, name: str, bound: float) -> int:
        """Create or rescale a parameter's sum of squares, so that gradients up to ``bound`` fit.

        Returns:
            The exponent ``e`` such that the gradients must be divided by ``2**e``.
        """
        lowest = -900 if self.layout.dtype == torch.float64 else -90  # limits the scaling of tiny gradients
        bound_exponent = math.frexp(bound)[1]
        needed = max(bound_exponent - _MAX_EXPONENT, lowest)
        new_exponent = 2 * (needed + _HEADROOM)  # of the squares

        key = f"squares/{name}"
        squares = self.sums.get(key)
        if squares is None:
            squares = self.sum(key, [self.layout.shapes[name].numel()])
            squares.exponent = new_exponent
        elif squares.exponent < 2 * needed:
            if name in self._partial_diagonals:
                ldexp_(self._partial_diagonals[name], squares.exponent - new_exponent)
            squares.rescale(new_exponent)
        return squares.exponent // 2

    def _squares(self, name: str) -> FlatSum:
        """A parameter's sum of squares, which `_rescale_for` has created."""
        return cast(FlatSum, self.sums[f"squares/{name}"])

    def _fourths(self, name: str) -> FlatSum:
        """A parameter's sum of fourth powers, created or rescaled to match its sum of squares."""
        squares = self._squares(name)
        exponent = 2 * squares.exponent
        key = f"fourths/{name}"
        if key not in self.sums:
            self.sum(key, squares.buffer.shape).exponent = exponent
        fourths = cast(FlatSum, self.sums[key])
        if fourths.exponent != exponent:
            fourths.rescale(exponent)
        return fourths

    def _read_sum(self, key: str, *, remove: bool) -> RunningSum | None:
        """The sum under ``key``, if there is one. ``remove`` lets its memory go once the caller is done."""
        return self.sums.pop(key, None) if remove else self.sums.get(key)

    def _class_and_device_of(self, key: str) -> tuple[type[RunningSum], torch.device]:
        sum_class, device = super()._class_and_device_of(key)
        if key.startswith(("squares/", "fourths/", "group ")):  # "group " is for the diagonal's replicates
            return FlatSum, device
        if key == GROUP_SIZES:
            return sum_class, torch.device("cpu")
        return sum_class, device

    def _zeros(self, name: str, *leading: int) -> Tensor:
        """Zeros of the shape ``(*leading, size)`` for a parameter, on the device of its sums."""
        size = self.layout.shapes[name].numel()
        return torch.zeros(*leading, size, dtype=self.layout.dtype, device=self.layout.sum_device(name))

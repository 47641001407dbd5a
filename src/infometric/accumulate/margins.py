"""The margins structure: each weight's Fisher diagonal, summed along its rows and along its columns.

The diagonal has a number for each element of a weight, so it can be laid out in the weight's shape. Its
*margins* are the row sums and column sums in that shape. An ``m x n`` weight then needs ``m + n`` sums
instead of ``m * n``, which is what lets a large model fit.

Margins are so few that those of all parameters lie side by side in flat float64 sums. A chunk of gradients
then takes the same few launches however many parameters it has. And since float64 holds the square of any
float32, nothing has to be scaled into range, so nothing waits for the host.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from infometric.accumulate.chunks import GradientChunk
from infometric.accumulate.error_bars import ErrorBarAccumulator, underflow_floor
from infometric.accumulate.replicates import GROUP_SIZES, ReplicateGroups
from infometric.accumulate.totals import TotalErrors, noise_table
from infometric.core.errors import NonFiniteError
from infometric.core.layout import Layout
from infometric.core.numerics import RESCALE, float64_device, ldexp, sum_dim_0, to_float64
from infometric.core.provenance import ErrorMode, Provenance
from infometric.core.sums import RunningSum
from infometric.core.wording import Phrase
from infometric.engine import kernels
from infometric.engine.absmax import NON_FINITE_REMEDY
from infometric.engine.gradients import DenseGradient, Gradient
from infometric.metric.block_diagonal import BlockDiagonal
from infometric.metric.margins import MarginsBlock, as_stack
from infometric.metric.uncertainty import Uncertainty

RANK_ONE_NOTE = (
    "Only each weight's row and column sums were measured, and the errors are theirs. diagonal() is the "
    "matrix of rank one with those sums, and a single entry can be far from the true one."
)

# The keys of the flat sums.
_MARGINS = "margins"  # (size,)
_VARIANCE_BOUNDS = "variance bounds"  # (size,)
_MOMENTS = "moments"  # (3, size), for `TotalErrors`
_GROUP_MARGINS = "group margins"  # (groups, size)


class MarginsAccumulator(ErrorBarAccumulator):
    """Accumulates the row and column sums of the squared gradients. Its `layout` is that of those sums.

    The estimator's variance bound for one element holds for such a sum too, but is far too loose. So where an
    example's random directions (the vectors that are backpropagated) are i.i.d., the bars of
    ``error="dataset"`` come from the sample variance between them, by `TotalErrors`.
    """

    checks_finite = True

    def __init__(self, layout: Layout, error: ErrorMode = None, replicates: int = 0) -> None:
        self._parameter_layout = layout
        self._stack_shapes = {name: as_stack(name, shape) for name, shape in layout.shapes.items()}

        margin_shapes = {}
        for name, (matrices, rows, columns) in self._stack_shapes.items():
            margin_shapes[name] = torch.Size([matrices * (rows + columns)])
        super().__init__(replace(layout, shapes=margin_shapes), error)

        self._size = self.layout.size
        self._groups = ReplicateGroups(self, replicates) if replicates else None
        self._margin_errors = TotalErrors(self, _MOMENTS, self._size)

        # Indices are cut from this, since copying them to the device would be a wait.
        self._range = torch.arange(self._size + len(layout.shapes), device=float64_device(layout.device))

    def reduce(self, chunk: GradientChunk) -> GradientChunk:
        """The square roots of each example's margins, as short gradients whose squares are summed."""
        roots: dict[str, Gradient] = {}
        for name in chunk.gradients:
            roots[name] = DenseGradient(torch.cat(self._margins_of(chunk, name), 2).sqrt_())
        return replace(chunk, gradients=roots)

    def update(self, chunk: GradientChunk) -> None:
        for names, margins in self._flat_margins(chunk):
            columns = torch.cat([self._range[self.layout.spans[name]] for name in names])
            by_example = sum_dim_0(margins)
            self._flat(_MARGINS).add_columns(columns, sum_dim_0(by_example))

            if self._groups:
                group_margins = self._flat(_GROUP_MARGINS, self._groups.count)
                for groups, examples in self._groups.runs(chunk.examples):
                    group_margins.add_columns(columns, by_example[examples], groups)

            if self.error == "population":
                self._add_errors(chunk, names, columns, by_example[None], noise=[1.0])
            elif self.error and (random := chunk.random_directions):
                if len(random) < chunk.directions:
                    margins = torch.stack([margins[direction] for direction in random])
                self._add_errors(chunk, names, columns, margins, [chunk.noise[k] for k in random])

    def close_batch(self, examples: int) -> None:
        self._require_finite()
        if self._has_sample_errors:
            self._margin_errors.close_batch(examples)
        if self._groups:
            self._groups.close_batch(examples)
        super().close_batch(examples)

    def finalize(self, provenance: Provenance) -> BlockDiagonal:
        means = self._flat(_MARGINS).total(1 / self.example_count)
        blocks = [
            MarginsBlock((name,), margins, self._stack_shapes[name])
            for name, margins in self._by_parameter(means).items()
        ]

        stderr = None
        trace_errors = {}
        if provenance.error:
            stderr = self._by_parameter(self._stderr_of(means))
            # The row sums and the column sums each add up to the trace, so together they count it twice.
            trace_errors = {name: error / 2 for name, error in self.trace_errors().items()}

        group_sizes: tuple[int, ...] = ()
        group_means = {}
        if self._groups:
            group_sizes = self._groups.sizes()
            totals = self._flat(_GROUP_MARGINS, self._groups.count).total()
            group_means = self._by_parameter(
                totals.div_(totals.new_tensor(group_sizes).clamp_min(1)[:, None])
            )

        layout = replace(self._parameter_layout, device=self.layout.device)
        spread = Uncertainty(trace_errors, group_sizes, group_means)
        return BlockDiagonal("margins", blocks, layout, provenance.noting(RANK_ONE_NOTE), stderr, spread)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        self._flatten_sums_by_parameter()

    def _squared_norms_and_fourths(self) -> Tensor:
        if self.error == "population":
            _, second_moments, _ = self._flat(_MOMENTS, 3).total()
        else:
            second_moments = self._flat(_VARIANCE_BOUNDS).total()
        both = torch.stack([self._flat(_MARGINS).total().square_(), second_moments]).cpu()
        return torch.stack([piece.sum(1) for piece in self.layout.unflatten(both).values()], 1)

    def _margins_of(self, chunk: GradientChunk, name: str) -> list[Tensor]:
        """One parameter's row sums and column sums, each ``(K, B, n)``."""
        sides = kernels.margins(chunk.gradients[name].trimmed(), self._stack_shapes[name], chunk.absmax)
        return [side.flatten(2) for side in sides]

    def _flat_margins(self, chunk: GradientChunk) -> Iterator[tuple[list[str], Tensor]]:
        """For each device's parameters, their names and their margins side by side, ``(K, B, n)``."""
        names_by_device = defaultdict(list)
        for name in chunk.gradients:
            names_by_device[self._parameter_layout.sum_device(name)].append(name)

        for names in names_by_device.values():
            sides = [side for name in names for side in self._margins_of(chunk, name)]
            margins = torch.cat([side.to(sides[0].device) for side in sides], 2)
            yield names, to_float64(margins.to(self.layout.device))

    def _add_errors(
        self,
        chunk: GradientChunk,
        names: list[str],
        columns: Tensor,
        margins: Tensor,
        noise: list[float | Tensor],
    ) -> None:
        """Add what the error bars need from ``margins (directions, B, n)``, at ``columns`` of the sums."""
        if self._has_sample_errors:
            self._margin_errors.add(margins, noise, columns, chunk.part)
        if self.error == "dataset":
            bounds = margins.square().mul_(noise_table(noise, margins)).sum((0, 1))
            self._flat(_VARIANCE_BOUNDS).add_columns(columns, bounds)

        pieces = margins.split([self.layout.shapes[name].numel() for name in names], 2)
        traces = torch.stack([piece.sum(2) for piece in pieces], 2)
        indices = torch.stack([self._range[self._indices[name]] for name in names])
        self._trace_errors.add(traces, noise, indices, chunk.part)

    def _stderr_of(self, means: Tensor) -> Tensor:
        stderr = self._margin_errors.stderr() if self._has_sample_errors else None
        if stderr is None:
            stderr = self._flat(_VARIANCE_BOUNDS).total().sqrt_().div_(self.example_count)
        is_random = self.error == "population" or self._flat(_VARIANCE_BOUNDS).total().any()
        return torch.maximum(stderr, underflow_floor(means)) if is_random else stderr

    def _by_parameter(self, flat: Tensor) -> dict[str, Tensor]:
        """Split ``(..., size)`` into a tensor of its own for each parameter, in the result's dtype."""
        pieces = self.layout.unflatten(self.layout.cast(flat))
        return {name: piece.clone(memory_format=torch.contiguous_format) for name, piece in pieces.items()}

    def _require_finite(self) -> None:
        total = self._flat(_MARGINS).buffer
        if math.isfinite(total.sum()):
            return
        # A NaN spreads from the last layer to the first, so the last is nearest to its cause.
        *_, name = (name for name, sums in self.layout.unflatten(total).items() if not sums.sum().isfinite())
        raise NonFiniteError(
            f"The gradient of {name} is NaN or infinite, or its information is beyond the range of "
            f"{self.layout.dtype}.",
            remedy=Phrase("{causes} {rescale}", causes=NON_FINITE_REMEDY, rescale=RESCALE),
        )

    def _flat(self, key: str, *leading: int) -> RunningSum:
        return self.sum(key, (*leading, self._size), torch.float64)

    def _flatten_sums_by_parameter(self) -> None:
        """Convert the sums of a checkpoint from version 0.2, which has several for each parameter."""
        for key in [key for key in self.sums if "/" in key]:
            kind, _, name = key.partition("/")
            total = self.sums.pop(key)
            if kind == "counted margins":  # the same for every parameter
                self.sums[f"counted {_MOMENTS}"] = total
                continue

            values = ldexp(to_float64(total.collapse()), total.exponent)
            for target in self._flat_targets(kind):
                target[..., self.layout.spans[name]] = values

        if self.error == "population" and self.example_count and f"counted {_MOMENTS}" not in self.sums:
            self.sum(f"counted {_MOMENTS}", (), torch.float64).buffer.fill_(self.example_count)

    def _flat_targets(self, kind: str) -> list[Tensor]:
        """Where the flat sums hold what was once kept under ``kind/NAME``."""
        population = self.error == "population"
        if kind == "squares":
            return [self._flat(_MARGINS).buffer, *([self._flat(_MOMENTS, 3).buffer[0]] if population else [])]
        if kind == "fourths":
            return [self._flat(_MOMENTS, 3).buffer[1] if population else self._flat(_VARIANCE_BOUNDS).buffer]
        if kind == "margins":
            return [self._flat(_MOMENTS, 3).buffer]
        assert self._groups
        return [self._flat(_GROUP_MARGINS, self._groups.count).buffer[int(kind.removeprefix("group "))]]

    def _class_and_device_of(self, key: str) -> tuple[type[RunningSum], torch.device]:
        return RunningSum, torch.device("cpu") if key == GROUP_SIZES else self.layout.device

    @property
    def _has_sample_errors(self) -> bool:
        """Whether `TotalErrors` replaces the estimator's bound."""
        return self.error == "population" or (self.iid_directions and self.error == "dataset")

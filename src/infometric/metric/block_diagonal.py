"""`BlockDiagonal`, a metric (such as a Fisher matrix) stored as blocks, and how to load and add metrics.

The *structure* sets the blocks: ``"diagonal"`` has one for each parameter, ``"kfac"`` one for each layer, and
``"dense"`` a single one. ``"margins"`` keeps only the row sums and column sums of each parameter's diagonal,
taken in that parameter's shape. ``"sampled"`` is a single block of low rank.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.file_kinds import RESULT
from infometric.core.files import PathLike
from infometric.core.layout import Layout
from infometric.core.outputs import write_output
from infometric.core.provenance import Provenance
from infometric.core.structures import STRUCTURES, structures_with
from infometric.core.wording import Phrase
from infometric.metric.base import Metric, measured_stderr, uncertainty_of
from infometric.metric.blocks import Block, DenseBlock, DiagonalBlock, SingularError
from infometric.metric.checks import require_dense_fits
from infometric.metric.error_propagation import stderr_of_sum, unpack_stderr
from infometric.metric.file_format import MetricFile, block_classes
from infometric.metric.lazy_tensors import LazyTensors
from infometric.metric.lowrank import LowRankBlock
from infometric.metric.margins import MarginsBlock, RowsAndColumns
from infometric.metric.resizing import (
    note_padding,
    pad_blocks,
    pad_stderr,
    pad_to_one_block,
    restrict_blocks,
    union_layout,
)
from infometric.metric.rounding import is_ample, require_accurate, require_accurate_spectrum, solution_errors
from infometric.metric.solvers import ConjugateGradients, Solution
from infometric.metric.summary import Row, summarise
from infometric.metric.uncertainty import Uncertainty
from infometric.metric.vectors import Vector
from infometric.metric.weighted_sums import merge_provenance, sum_of_blocks, to_common_dtype

_MAX_FLAT_SIZE = 2**22  # up to this many elements, one flat vector is quicker than working a block at a time


class BlockDiagonal(Metric):
    """A block-diagonal metric: each parameter belongs to one block, and the matrix is zero between blocks.

    A block's eigenbasis is computed when it is first needed, and cached.

    Args:
        structure: The structure's name in `STRUCTURES`.
        blocks: The blocks, which together cover each parameter of the layout once, in any order.
        layout: The parameters, and the dtype and device of the blocks.
        provenance: The record of the run.
        stderr: The standard errors of each parameter's diagonal or, for margins, of its row and column sums.
        uncertainty: The standard errors of the traces, and the replicates (means of groups of examples).
    """

    def __init__(
        self,
        structure: str,
        blocks: Sequence[Block],
        layout: Layout,
        provenance: Provenance,
        stderr: Mapping[str, Tensor] | None = None,
        uncertainty: Uncertainty | None = None,
    ) -> None:
        super().__init__(layout, provenance, stderr, uncertainty)
        self.structure = structure
        self.blocks = tuple(blocks)

    @classmethod
    def of_diagonal(
        cls,
        values: Mapping[str, Tensor],
        provenance: Provenance,
        stderr: dict[str, Tensor] | None = None,
        uncertainty: Uncertainty | None = None,
    ) -> Self:
        """A diagonal metric, from a tensor of each parameter's shape."""
        blocks = [DiagonalBlock((name,), diagonal) for name, diagonal in values.items()]
        return cls("diagonal", blocks, Layout.of(values), provenance, stderr, uncertainty)

    @classmethod
    def dense_from(cls, metric: Metric) -> Self:
        """Materialise any metric as a dense one. It keeps its error bars, but not its replicates."""
        block = DenseBlock(tuple(metric.layout.shapes), metric.to_dense())
        uncertainty = Uncertainty(uncertainty_of(metric).trace_stderr)
        return cls("dense", [block], metric.layout, metric.provenance, metric.stderr(), uncertainty)

    @property
    def unfactored(self) -> tuple[str, ...]:
        main_kind, *_ = block_classes(self.structure)  # KFAC and EKFAC have a second kind, a plain diagonal
        return tuple(block.names[0] for block in self.blocks if block.kind != main_kind)

    def diagonal(self) -> Mapping[str, Tensor]:
        shapes = self.layout.shapes
        if blocks := self._margins_blocks:
            return LazyTensors(blocks, lambda name: blocks[name].diagonal().view(shapes[name]))

        diagonals: dict[str, Tensor] = {}
        with self._full_precision():
            for block in self.blocks:
                diagonals |= self.layout.only(block.names).unflatten(block.diagonal())
        return {name: diagonals[name] for name in shapes}

    def stderr(self) -> Mapping[str, Tensor] | None:
        blocks = self._margins_blocks
        margin_stderr = self._stderr
        if not blocks or margin_stderr is None:
            return super().stderr()

        def diagonal_stderr(name: str) -> Tensor:
            return blocks[name].diagonal_stderr(margin_stderr[name]).view(self.layout.shapes[name])

        return LazyTensors(blocks, diagonal_stderr)

    def margins(self) -> dict[str, RowsAndColumns]:
        if not self._margins_blocks:
            return super().margins()
        return {name: block.split(block.values) for name, block in self._margins_blocks.items()}

    def margin_stderr(self) -> dict[str, RowsAndColumns] | None:
        if not self._margins_blocks or self._stderr is None:
            return None
        return {name: block.split(self._stderr[name]) for name, block in self._margins_blocks.items()}

    def to_dense(self) -> Tensor:
        if self.structure == "dense":
            return self.blocks[0].to_dense()

        layout = self.layout
        require_dense_fits(layout, copies=3)
        all_indices = torch.arange(layout.size, device=layout.device)
        matrix = torch.zeros(layout.size, layout.size, dtype=layout.dtype, device=layout.device)
        with self._full_precision():
            for block in self.blocks:
                index = torch.cat([all_indices[layout.spans[name]] for name in block.names])
                matrix[index[:, None], index] = block.to_dense()
        return matrix

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        file = MetricFile(
            self.structure, self.blocks, self.layout, self.provenance, self._stderr, self._uncertainty
        )
        with write_output(path, RESULT, overwrite=overwrite) as temporary:
            file.write(temporary)

    def blockwise(self, rows: Tensor, function: Callable[[Block, Tensor], Tensor]) -> Tensor:
        """Apply a function to each block's columns of ``rows (n, P)``, and join the results likewise.

        ``function`` takes a block and its columns ``(n, block.size)``, and returns a tensor of that shape.
        """
        names_by_block = [name for block in self.blocks for name in block.names]
        with self._full_precision(), self._explain_singularity():
            if names_by_block != list(self.layout.shapes):
                return self._blockwise_reordered(rows, function)

            segments = rows.split([block.size for block in self.blocks], 1)
            results = [function(block, segment) for block, segment in zip(self.blocks, segments, strict=True)]
            return torch.cat(results, 1)

    def _blockwise_reordered(self, rows: Tensor, function: Callable[[Block, Tensor], Tensor]) -> Tensor:
        """`blockwise` where a block's parameters are not consecutive, like an RNN's weight and its bias."""
        sizes = {name: shape.numel() for name, shape in self.layout.shapes.items()}
        segments = dict(zip(sizes, rows.split(list(sizes.values()), 1), strict=True))
        for block in self.blocks:
            result = function(block, torch.cat([segments[name] for name in block.names], 1))
            result_segments = result.split([sizes[name] for name in block.names], 1)
            segments.update(zip(block.names, result_segments, strict=True))
        return torch.cat(list(segments.values()), 1)

    def _apply(self, rows: Tensor) -> Tensor:
        return self.blockwise(rows, lambda block, segment: block.apply(segment))

    def _solve(self, rows: Tensor, damping: float, solver: ConjugateGradients) -> Solution[Tensor]:
        errors = {}

        def solve(block: Block, segment: Tensor) -> Tensor:
            solution = block.solve(segment, damping)
            if not is_ample(block, damping):
                errors[block] = solution_errors(block, segment, solution, damping)
            return solution

        value = self.blockwise(rows, solve)
        require_accurate(value, errors, damping)
        return Solution(value, iterations=0, residual=math.nan)

    def _is_ample(self, damping: float) -> bool:
        with self._full_precision():
            return all(is_ample(block, damping) for block in self.blocks)

    def _precondition(self, rows: Tensor, damping: float) -> Tensor:
        return self.blockwise(rows, lambda block, segment: block.solve(segment, damping))

    def _logdet(self, damping: float) -> float:
        with self._full_precision(), self._explain_singularity():
            logdet = math.fsum(block.logdet(damping) for block in self.blocks)
        self._require_accurate_spectrum(damping)
        return logdet

    def _eigh(self, k: int) -> tuple[Tensor, Tensor]:
        # Lay out all blocks' eigenvalues as one row. The input to `blockwise` is only split, not read.
        placeholder = torch.empty(1, self.layout.size, device="meta")
        all_eigenvalues = self.blockwise(placeholder, lambda block, _: block.eigenvalues[None])[0]
        eigenvalues, index = all_eigenvalues.topk(k)

        # In the eigenbasis, the eigenvectors are unit vectors. `unrotate` takes them back to the parameters.
        unit_vectors = eigenvalues.new_zeros(k, self.layout.size).scatter_(1, index[:, None], 1)
        return eigenvalues, self.blockwise(unit_vectors, lambda block, segment: block.unrotate(segment))

    def _sample(self, n: int, damping: float, generator: torch.Generator) -> Tensor:
        noise = self._standard_normal(n, generator)
        draws = self.blockwise(noise, lambda block, segment: block.sample(segment, damping))
        self._require_accurate_spectrum(damping)
        return draws

    def _require_accurate_spectrum(self, damping: float) -> None:
        with self._full_precision():
            require_accurate_spectrum(self.blocks, damping)

    def _add(self, other: Metric) -> Metric:
        return add(self, other)

    def _converted(self, factor: float, layout: Layout) -> Self:
        stderr, uncertainty = self._converted_errors(factor, layout)
        blocks = [block.converted(factor, layout) for block in self.blocks]
        return type(self)(self.structure, blocks, layout, self.provenance, stderr, uncertainty)

    def _restricted(self, layout: Layout) -> Self:
        stderr, uncertainty = self._converted_errors(factor=1, layout=layout)
        blocks = restrict_blocks(self.blocks, self.layout, layout)
        return type(self)(self.structure, blocks, layout, self.provenance, stderr, uncertainty)

    def _measured_values(self) -> Mapping[str, Tensor]:
        if not self._margins_blocks:
            return self.diagonal()
        return {name: block.values for name, block in self._margins_blocks.items()}

    def _with_measured_values(self, values: Mapping[str, Tensor]) -> Metric:
        # Only diagonals and margins have replicates, and their blocks have the field `values`.
        blocks = [replace(block, values=values[block.names[0]]) for block in self.blocks]  # type: ignore[call-arg]
        provenance = replace(self.provenance, error=None)
        provenance = provenance.noting("This is a resampled result, not a measured one.")
        return BlockDiagonal(self.structure, blocks, self.layout, provenance)

    def _split_by_block(self, vector: Vector) -> list[tuple[Metric, dict[str, Tensor]]]:
        if not isinstance(vector, Mapping) or len(self.blocks) == 1 or self.layout.size <= _MAX_FLAT_SIZE:
            return []

        tensors = self.layout.pick(vector, "The vector")
        subproblems: list[tuple[Metric, dict[str, Tensor]]] = []
        for block in self.blocks:
            metric = BlockDiagonal(self.structure, [block], self.layout.only(block.names), self.provenance)
            subvector = {name: tensors[name] for name in block.names}
            subproblems.append((metric, subvector))
        return subproblems

    @cached_property
    def _margins_blocks(self) -> dict[str, MarginsBlock]:
        """Each parameter's block if the structure is ``"margins"``, and otherwise empty."""
        return {block.names[0]: block for block in self.blocks if isinstance(block, MarginsBlock)}

    @cached_property
    def _summary_rows(self) -> list[Row]:
        rows = summarise(self._measured_values(), self._stderr, self._uncertainty.trace_stderr)
        if not self._margins_blocks:
            return rows
        # The row sums and the column sums each add up to the trace, so together they count it twice.
        return [replace(row, shape=tuple(self.layout.shapes[row.name]), trace=row.trace / 2) for row in rows]

    @contextmanager
    def _explain_singularity(self) -> Iterator[None]:
        """Add to a `SingularError` that sampling, rather than an unidentifiable model, may be its cause."""
        try:
            yield
        except SingularError as error:
            has_dense_blocks = self.structure in ("dense", "block")
            if not has_dense_blocks or self.provenance.exact or self.relative_error == 0:
                raise
            raise SingularError(
                f"{error.cause} The estimator may be the cause: it can leave a matrix below its true rank.",
                remedy=Phrase("Use {exact}, or pass a positive {damping}"),
            ) from None


@torch.inference_mode(False)
def load(path: PathLike, device: torch.device | str = "cpu") -> Metric:
    """Read a metric from a file that `Metric.save` wrote.

    The file holds only tensors and JSON, so loading it runs no code.

    Args:
        path: The safetensors file.
        device: The device to put the metric on.

    Raises:
        FileError: The file is missing, damaged, not a metric, or of a newer format.
    """
    file = MetricFile.read(path)
    metric = BlockDiagonal(
        file.structure, file.blocks, file.layout, file.provenance, file.stderr, file.uncertainty
    )
    return metric.to(device)


def add(first: Metric, second: Metric) -> Metric:
    """Compute ``first + second``.

    Each is padded with zeros where it lacks a parameter, or a parameter's last rows, that the other has.
    Their errors may be correlated, so the standard errors are added linearly, not in quadrature.
    """
    terms = to_common_dtype([first, second])
    if "dense" in (first.structure, second.structure):
        terms = [BlockDiagonal.dense_from(term) for term in terms]
    if list(first.layout.shapes.items()) != list(second.layout.shapes.items()):
        layout = union_layout(terms[0].layout, terms[1].layout)
        terms = [_pad_to_match(terms[0], terms[1], layout), _pad_to_match(terms[1], terms[0], layout)]
    if first.structure == second.structure == "sampled":
        return _low_rank_sum(terms)

    summed = weighted_sum(terms, [1, 1])
    provenance = summed.provenance.noting("This is a sum of metrics, each a mean over its own examples.")
    if not provenance.error:  # no error bars
        return BlockDiagonal(summed.structure, summed.blocks, summed.layout, provenance)

    packed_stderr = stderr_of_sum(terms, weights=[1, 1], noise_sources=[0, 0])  # one source: fully correlated
    stderr, trace_stderr = unpack_stderr(packed_stderr)
    uncertainty = Uncertainty(trace_stderr)
    return BlockDiagonal(summed.structure, summed.blocks, summed.layout, provenance, stderr, uncertainty)


def _low_rank_sum(terms: Sequence[Metric]) -> BlockDiagonal:
    """The sum of ``"sampled"`` metrics, whose factors are stacked. It has no error bars."""
    factors = [term.blocks[0].tensors for term in terms if isinstance(term, BlockDiagonal)]
    left = torch.cat([tensors["left"] for tensors in factors])
    right = torch.cat([tensors["right"] for tensors in factors])

    layout = terms[0].layout
    block = LowRankBlock(tuple(layout.shapes), left, right)
    provenance = merge_provenance([term.provenance for term in terms])
    return BlockDiagonal("sampled", [block], layout, replace(provenance, error=None))


def _pad_to_match(term: Metric, other: Metric, layout: Layout) -> Metric:
    """Pad one term of a sum with zeros to ``layout``, so that its blocks match the padded ``other``'s.

    If the two cannot be added, the term is returned as it is, and `weighted_sum` raises the error.
    """
    structure = STRUCTURES[term.structure]
    if not (isinstance(term, BlockDiagonal) and isinstance(other, BlockDiagonal)):
        return term
    if term.structure != other.structure or not (structure.additive or structure.single_block):
        return term

    if term.structure == "dense":
        require_dense_fits(layout, copies=3)
    if structure.single_block:
        blocks = [pad_to_one_block(term.blocks, term.layout, layout)]
    else:
        blocks = pad_blocks(term.blocks, term.layout, other.blocks, layout)

    provenance = note_padding(term.provenance, term.layout, layout)
    stderr = pad_stderr(measured_stderr(term), layout, term.blocks)
    trace_stderr = uncertainty_of(term).trace_stderr
    if trace_stderr:
        trace_stderr = {name: trace_stderr.get(name, 0.0) for name in layout.shapes}
    return BlockDiagonal(term.structure, blocks, layout, provenance, stderr, Uncertainty(trace_stderr))


def weighted_sum(metrics: Sequence[Metric], weights: Sequence[float]) -> BlockDiagonal:
    """The exact weighted sum of metrics over the same parameters, without error bars.

    Raises:
        ArgumentError: The structures differ, or the structure is not closed under addition, as with KFAC.
    """
    structures = list(dict.fromkeys(metric.structure for metric in metrics))
    if len(structures) > 1 or not STRUCTURES[structures[0]].additive:
        raise ArgumentError(
            f"A sum of {' and '.join(structures)} metrics has no structure to be stored in.",
            remedy=Phrase(
                "Use {structure} for all of them, or compute one metric over all the data.",
                structure=structures_with("additive"),
            ),
        )
    return approximate_weighted_sum(metrics, weights)


def approximate_weighted_sum(metrics: Sequence[Metric], weights: Sequence[float]) -> BlockDiagonal:
    """A weighted sum of any metrics over the same parameters: exact if possible, or else approximate.

    The approximation is meant as a preconditioner. A sum of Kronecker blocks becomes one Kronecker product.
    Metrics whose blocks do not correspond, and implicit or sampled ones, are replaced by the absolute values
    of their diagonals.
    """
    structure = metrics[0].structure
    blocks_by_metric = [metric.blocks if isinstance(metric, BlockDiagonal) else () for metric in metrics]
    signatures = {_signature(blocks) for blocks in blocks_by_metric}
    summable_structures = structures_with("accumulator", "blocks")  # all but "implicit" and "sampled"
    if len(signatures) > 1 or structure not in summable_structures:
        structure = "diagonal"
        blocks_by_metric = [_absolute_diagonal(metric) for metric in metrics]

    blocks = [sum_of_blocks(corresponding, weights) for corresponding in zip(*blocks_by_metric, strict=True)]
    provenance = merge_provenance([metric.provenance for metric in metrics])
    return BlockDiagonal(structure, blocks, metrics[0].layout, provenance)


def _signature(blocks: Sequence[Block]) -> tuple[tuple[tuple[str, ...], str], ...]:
    """The parameters and the kind of each block, which must agree for a sum block by block."""
    return tuple((block.names, block.kind) for block in blocks)


def _absolute_diagonal(metric: Metric) -> tuple[Block, ...]:
    return tuple(DiagonalBlock((name,), values.abs()) for name, values in metric.diagonal().items())

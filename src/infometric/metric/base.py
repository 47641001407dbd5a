"""`Metric`, the result of a run: a symmetric matrix over a model's parameters.

This file has the interface that all structures share. The public methods check their arguments, convert
vectors to rows ``(n, P)``, and call the private methods that `BlockDiagonal` and `Implicit` implement.

A *structure* is the form in which the matrix is kept, such as its diagonal. A *block* is the part of it over
some of the parameters. A weight's *margins* are the row and column sums of its diagonal, in its own shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, overload

import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from infometric.core.errors import ArgumentError, check_count
from infometric.core.files import PathLike
from infometric.core.layout import Layout, as_device, matching_names
from infometric.core.memory import require_memory
from infometric.core.precision import full_float32
from infometric.core.provenance import Provenance
from infometric.core.random import keyed_generator
from infometric.core.structures import structures_with
from infometric.core.wording import Phrase
from infometric.metric.checks import as_nonnegative, require_finite
from infometric.metric.margins import RowsAndColumns, margins_of
from infometric.metric.scipy_bridge import as_linear_operator
from infometric.metric.solvers import ConjugateGradients, Solution, relative_residual
from infometric.metric.summary import Row, render_html, render_text, sum_rows, summarise
from infometric.metric.uncertainty import Uncertainty, median_relative_error
from infometric.metric.vectors import Vector, Vectors


class Metric(ABC):
    """An information matrix ``G`` over a model's parameters, with its error bars and its linear algebra.

    `fisher`, `energetic`, `from_scores` and `load` return one. ``G`` is symmetric and ``(P, P)``, where ``P``
    counts the elements of all the parameters. It is a mean over examples, in which the positions (tokens or
    pixels) of one example are summed. Its `structure` says which part of the matrix was computed, and how it
    is stored. Every structure has the same methods.

    Wherever a method takes a vector, give it in one of three forms. The result comes back in the same form.

    - A mapping from each parameter's name to a tensor of that parameter's shape.
    - A flat tensor ``(P,)``, in the order of ``model.named_parameters()``, with each parameter row-major.
    - Several flat vectors as the columns of a tensor ``(P, n)``.

    ``info @ v`` is the product ``G v``. ``2 * info``, ``info / 2`` and ``first + second`` are new metrics.
    ``print(info)`` shows each parameter's trace, its share of the total, and its relative error.

    A Fisher matrix is usually singular, so the methods that invert it take a ``damping``. That number is
    added to the diagonal as it is: it is absolute, not relative to the size of ``G``.

    Attributes:
        structure: The name of the structure, such as ``"diagonal"`` or ``"kfac"``.
        layout: The names and shapes of the parameters, and the metric's dtype and device. Its ``flatten`` and
            ``unflatten`` convert between a mapping and a flat vector.
        provenance: The settings and counts of the run that computed the metric.

    Example:
        >>> import torch, infometric as im
        >>> info = im.fisher(torch.nn.Linear(2, 1, bias=False), 2 * torch.eye(2), "gaussian")
        >>> info.diagonal()
        {'weight': tensor([[2., 2.]])}
        >>> info @ torch.ones(2)
        tensor([2., 2.])
        >>> info.solve({"weight": torch.ones(1, 2)}, damping=2.0)
        {'weight': tensor([[0.2500, 0.2500]])}
    """

    structure: str
    __array_ufunc__ = None  # makes NumPy defer to `__rmul__`, so that its scalar times a metric is a metric

    def __init__(
        self,
        layout: Layout,
        provenance: Provenance,
        stderr: Mapping[str, Tensor] | None,
        uncertainty: Uncertainty | None = None,
    ) -> None:
        self.layout = layout
        self.provenance = provenance
        self._stderr = None if stderr is None else dict(stderr)  # of `_measured_values`
        self._uncertainty = uncertainty or Uncertainty()

    # The values and their errors

    @abstractmethod
    def diagonal(self) -> Mapping[str, Tensor]:
        """The diagonal of ``G``: for each parameter's name, a tensor of that parameter's shape.

        The structure ``"margins"`` stores only row and column sums. Its diagonal is their rank-one
        approximation, ``outer(rows, columns) / total``, and each tensor is computed when it is looked up.
        """

    def stderr(self) -> Mapping[str, Tensor] | None:
        """The standard error of each element of `diagonal`, with the same names and shapes.

        If `fisher` was called with ``error="dataset"``, it measures the distance from the exact matrix of
        these inputs. With ``error="population"``, it is from that of the population that they came from.

        Returns:
            The standard errors, or None where there is no estimate of them, as with ``error=None`` or KFAC.
        """
        return None if self._stderr is None else dict(self._stderr)

    def margins(self) -> dict[str, RowsAndColumns]:
        """The row sums and the column sums of each parameter's diagonal.

        A parameter is read as a matrix: axis 0 gives the rows, and all further axes together give the
        columns. A vector, such as a bias, is one column.

        Returns:
            For each parameter's name, the sums ``(rows,)`` and ``(columns,)``. Experts that are stacked in
            one tensor have separate sums, ``(experts, rows)`` and ``(experts, columns)``.
        """
        return {name: margins_of(name, diagonal) for name, diagonal in self.diagonal().items()}

    def margin_stderr(self) -> dict[str, RowsAndColumns] | None:
        """The standard errors of `margins`, in the same shapes.

        Only the structure ``"margins"`` measures them. For any other, the result is None.
        """
        return None

    def trace(self) -> float:
        """The trace of ``G``, which is the sum of its diagonal over all parameters."""
        return sum_rows(self._summary_rows).trace

    def traces(self) -> dict[str, tuple[float, float | None]]:
        """The sum of each parameter's diagonal, with its standard error.

        Use these errors to compare layers. They cannot be derived from `stderr`, because the errors of one
        parameter's elements are correlated. With ``error="dataset"`` and only one random backward pass
        (probe) for each example, they are upper bounds.

        Returns:
            For each parameter's name, ``(trace, standard error)``. The error is None where it is unknown.
        """
        return {row.name: (row.trace, row.trace_stderr) for row in self._summary_rows}

    @abstractmethod
    def to_dense(self) -> Tensor:
        """The whole matrix as a tensor ``(P, P)``, with zeros wherever the structure keeps nothing.

        Raises:
            TooLargeError: The matrix would not fit in memory.
        """

    def table(self, *, all_rows: bool = False) -> str:
        """The summary that ``print`` shows, with a row for each parameter.

        Args:
            all_rows: Whether to list every parameter. By default, a long table has one row for all the
                parameters that play the same role in a model's repeated blocks.
        """
        return render_text(self.structure, self._displayed_provenance, self._summary_rows, all_rows)

    def resample(self, seed: int = 0) -> "Metric":
        """A bootstrap sample of the metric: what another data set of the same size might have given.

        This puts an error bar on any function of the result. Compute the metric with ``replicates=K``, which
        keeps the means of ``K`` disjoint groups of examples, and evaluate the function on the samples of
        many seeds. Its standard deviation, times ``sqrt(K / (K - 1))``, estimates its population error.

        Args:
            seed: Determines which groups are drawn, with replacement.

        Returns:
            A metric of the same structure, which has no error bars itself.

        Raises:
            ArgumentError: The metric has fewer than two groups of examples.
        """
        check_count("seed", seed, least=0)
        return self._with_measured_values(self._uncertainty.bootstrap_means(seed))

    @property
    def typical_error(self) -> float | None:
        """The relative error of a typical element: the median of ``stderr / value`` over the nonzero ones.

        For the structure ``"margins"`` it is taken over the row and column sums. None without error bars.
        """
        if self._stderr is None:
            return None
        return median_relative_error(self._measured_values(), self._stderr)

    @property
    def relative_error(self) -> float | None:
        """The diagonal's ``|estimate - truth| / |truth|`` in the Euclidean norm, as its error bars predict.

        It is the root mean square over the results that other random draws would give.

        The largest elements dominate it; `typical_error` describes the others. For the structure
        ``"margins"`` it is taken over the row and column sums. None without error bars.
        """
        if self._stderr is None:
            return None
        return sum_rows(self._summary_rows).relative_error

    # How the metric was computed

    @property
    def examples(self) -> int:
        """The number of examples that the mean is over."""
        return self.provenance.examples

    @property
    def converged(self) -> bool | None:
        """Whether an estimator that aims at a tolerance, such as `Adaptive`, reached it; None for others."""
        return self.provenance.converged

    @property
    def paths(self) -> dict[str, str]:
        """For each parameter's name, how its per-example gradients were computed.

        The fast rules are ``linear``, ``convolution``, ``embedding``, ``normalisation`` and ``elementwise``.
        A ``derived`` parameter reaches one of them through other operations. ``general`` is plain autograd,
        one example at a time, which is slow. An ``unused`` parameter does not affect the output, and has
        zeros. Several paths are joined by ``+``.
        """
        return dict(self.provenance.paths)

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats to read before relying on the result, such as that its estimator is biased."""
        return tuple(map(str, self.provenance.notes))

    @property
    def unfactored(self) -> tuple[str, ...]:
        """The parameters for which KFAC or EKFAC keeps only a diagonal. Empty for other structures."""
        return ()

    # Linear algebra

    @overload
    def __matmul__(self, vector: Tensor) -> Tensor: ...
    @overload
    def __matmul__(self, vector: Mapping[str, Tensor]) -> dict[str, Tensor]: ...
    def __matmul__(self, vector: Vector) -> Vector:
        """The product ``G v``, in the form of ``vector``, and differentiable in it."""
        if subproblems := self._split_by_block(vector):
            products = (metric @ subvector for metric, subvector in subproblems)
            return _join_subvectors(products, like=vector)

        vectors = Vectors(self.layout, vector)
        return vectors.restore(self._apply(vectors.rows()))

    def quadratic(self, vector: Vector) -> Tensor:
        """The quadratic form ``v^T G v``, which is differentiable in ``v`` and so can serve as a penalty.

        For a Fisher matrix, half of it approximates the mean KL divergence that a small change ``v`` of the
        parameters causes in the model's predictions.

        Args:
            vector: A mapping from names to tensors, a flat tensor ``(P,)``, or columns ``(P, n)``.

        Returns:
            A scalar, or ``(n,)`` for columns.
        """
        if subproblems := self._split_by_block(vector):
            terms = [metric.quadratic(subvector) for metric, subvector in subproblems]
            device = terms[0].device
            return torch.stack([term.to(device) for term in terms]).sum()

        vectors = Vectors(self.layout, vector)
        rows = vectors.rows()
        return vectors.restore_scalars((rows * self._apply(rows)).sum(1))

    @overload
    def solve(self, vector: Tensor, *, damping: float = ..., **options: Any) -> Tensor: ...
    @overload
    def solve(
        self, vector: Mapping[str, Tensor], *, damping: float = ..., **options: Any
    ) -> dict[str, Tensor]: ...
    def solve(self, vector: Vector, *, damping: float = 0.0, **options: Any) -> Vector:
        """Solve ``(G + damping Id) x = v``. If ``v`` is a loss's gradient, ``x`` is the natural gradient.

        Stored structures solve directly, and ``"implicit"`` by conjugate gradients.

        Args:
            vector: The right-hand side ``v``: a mapping from names to tensors, a flat tensor ``(P,)``, or
                columns ``(P, n)``.
            damping: The number to add to the diagonal. It must be positive if ``G`` is singular.
            **options: ``rtol``, ``max_iterations`` and ``preconditioner``, as in `solve_with_report`.

        Returns:
            The solution ``x``, in the form of ``vector``, and differentiable in it.

        Raises:
            SolveError: The damped matrix is not positive definite, the damping is so small that rounding
                has ruined the solution, or the iteration failed.
        """
        damping = as_nonnegative("damping", damping)
        subproblems = [] if options else self._split_by_block(vector)
        if subproblems and self._is_ample(damping):  # otherwise the error is judged on the whole solution
            solutions = (metric.solve(subvector, damping=damping) for metric, subvector in subproblems)
            return _join_subvectors(solutions, like=vector)

        solver = self._make_solver(damping, **options)
        vectors = Vectors(self.layout, vector)
        solution = self._checked_solve(vectors.rows(), damping, solver)
        return vectors.restore(solution.value)

    def solve_with_report(
        self,
        vector: Vector,
        *,
        damping: float = 0.0,
        rtol: float | None = None,
        max_iterations: int = 1000,
        preconditioner: "Metric | None" = None,
    ) -> Solution[Any]:
        """Solve as `solve` does, and also report the number of iterations and the residual.

        The last three arguments affect only the structure ``"implicit"``, since the others solve directly.

        Args:
            vector: The right-hand side ``v``: a mapping from names to tensors, a flat tensor ``(P,)``, or
                columns ``(P, n)``.
            damping: The number to add to the diagonal.
            rtol: The relative residual that conjugate gradients must reach. By default 1e-10 in float64
                and 1e-4 in float32, or more for a model that runs in half precision.
            max_iterations: The number of iterations after which conjugate gradients give up.
            preconditioner: A metric over the same parameters that is close to this one and solves quickly,
                such as its KFAC approximation. By default, the fourth root of the damped diagonal. On MLPs,
                the diagonal itself took more iterations.

        Returns:
            An object with the solution as ``value``, the number of ``iterations`` (0 for a direct solve), and
            the measured relative ``residual``, ``|(G + damping Id) x - v| / |v|``.

        Raises:
            SolveError: The damped matrix is not positive definite, the damping is so small that rounding
                has ruined the solution, or the iteration failed.
        """
        damping = as_nonnegative("damping", damping)
        vectors = Vectors(self.layout, vector)
        rows = vectors.rows()
        solver = self._make_solver(damping, rtol, max_iterations, preconditioner)
        solution = self._checked_solve(rows, damping, solver)

        residual = solution.residual
        if not solution.iterations:
            residual = relative_residual(self._apply(solution.value) + damping * solution.value, rows)
        return Solution(vectors.restore(solution.value), solution.iterations, residual)

    def logdet(self, *, damping: float = 0.0) -> float:
        """The log-determinant ``log det(G + damping Id)``, computed exactly.

        The structure ``"implicit"`` builds the dense matrix for this, so that must fit in memory.

        Args:
            damping: The number to add to the diagonal.

        Raises:
            SolveError: The damped matrix is not positive definite, or rounding has ruined its smallest
                eigenvalues.
        """
        return self._logdet(as_nonnegative("damping", damping))

    def eigh(self, k: int) -> tuple[Tensor, Tensor]:
        """The ``k`` largest eigenvalues of ``G``, and their eigenvectors.

        Args:
            k: How many to compute, from 1 to ``P``.

        Returns:
            The eigenvalues ``(k,)``, largest first, and orthonormal eigenvectors as columns ``(P, k)``.
        """
        check_count("k", k)
        if k > self.layout.size:
            raise ArgumentError(f"k is {k:,}, but the metric has only {self.layout.size:,} eigenvalues.")
        self._require_memory_for(k, "eigenvectors")

        eigenvalues, eigenvector_rows = self._eigh(int(k))
        return eigenvalues, eigenvector_rows.T

    def sample(self, n: int, *, damping: float = 0.0, seed: int = 0) -> Tensor:
        """Draw from the normal distribution with mean zero and covariance ``(G + damping Id)^-1``.

        ``G`` is a mean over examples. For the Laplace approximation of a posterior, sample from
        ``info.examples * info``, with the prior's precision as the damping.

        Args:
            n: The number of draws.
            damping: The number to add to the diagonal. The structure ``"implicit"`` needs a positive one.
            seed: The seed of the draws. Torch's global random state is not used.

        Returns:
            The draws as rows ``(n, P)``. ``info.layout.unflatten(draws)`` splits them by parameter.

        Raises:
            SolveError: The damped matrix is not positive definite, or rounding has ruined its smallest
                eigenvalues.
        """
        check_count("n", n)
        check_count("seed", seed, least=0)
        self._require_memory_for(n, "draws")
        damping = as_nonnegative("damping", damping)
        return self._sample(int(n), damping, keyed_generator(self.layout.device, seed))

    def to_scipy(self) -> LinearOperator:
        """The matrix as a ``(P, P)`` operator on NumPy arrays, for the solvers of ``scipy.sparse.linalg``."""
        return as_linear_operator(self._apply, self.layout)

    # New metrics from this one, and saving

    def to(
        self, device: torch.device | str | torch.dtype | None = None, dtype: torch.dtype | None = None
    ) -> Self:
        """The metric on another device or in another dtype, as with ``Tensor.to``.

        Args:
            device: The new device. A dtype may be given here instead, as in ``info.to(torch.float64)``.
            dtype: ``torch.float32`` or ``torch.float64``. Half precision would lose the small elements.
        """
        if isinstance(device, torch.dtype):
            dtype = device
            device = None
        if dtype not in (None, torch.float32, torch.float64):
            raise ArgumentError(f"A metric would lose its small entries in {dtype}.\nUse float32 or float64.")

        new_device = self.layout.device if device is None else as_device(device)
        layout = replace(self.layout, device=new_device, dtype=dtype or self.layout.dtype)
        return self._converted(factor=1.0, layout=layout)

    def select(self, params: str | Sequence[str], *more: str) -> Self:
        """The metric over fewer parameters: the submatrix with their rows and columns, and their error bars.

        Args:
            params: A parameter's name or a glob pattern, such as ``"fc.*"``, or a list of them.
            *more: Further names or patterns.

        Raises:
            ArgumentError: A pattern matches no parameter, or the selection would separate a weight from its
                bias in an EKFAC block.
        """
        patterns = params if isinstance(params, list | tuple | set | KeysView) else [params]
        names: set[str] = set()
        for pattern in [*patterns, *more]:
            names.update(matching_names(pattern, self.layout.shapes))
        if not names:
            raise ArgumentError("No parameter is selected.\nGive names or glob patterns, such as 'fc.*'.")

        converged = self.converged
        if converged and len(names) < len(self.layout.shapes):
            converged = None  # the tolerance was reached on all parameters together, not on each subset
        paths = {name: path for name, path in self.provenance.paths.items() if name in names}

        layout = self.layout.only(name for name in self.layout.shapes if name in names)
        submatrix = self._restricted(layout)
        submatrix.provenance = replace(self.provenance, paths=paths, converged=converged)
        return submatrix

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the metric, with its error bars and provenance, to one safetensors file that `load` reads.

        The write is atomic, so an interrupted one leaves no partial file.

        Args:
            path: The file to write. A saved metric there is replaced.
            overwrite: Whether to replace any other file too.

        Raises:
            ArgumentError: The structure is ``"implicit"``, which stores no matrix; or another file is at
                ``path``.
        """
        # The structures that store their matrix override this method.
        can_be_saved = structures_with("accumulator", "blocks")
        raise ArgumentError(
            f"A metric of the structure {self.structure!r} holds no matrix to save.",
            remedy=Phrase("Compute it with {structure}.", structure=can_be_saved),
        )

    def __mul__(self, factor: float) -> Self:
        """The metric and its error bars, times a number that is not negative."""
        factor = as_nonnegative("A metric's factor", factor)
        scaled = self._converted(factor, self.layout)
        scaled.provenance = replace(self.provenance, scale=self.provenance.scale * factor)
        return scaled

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Self:
        """The metric and its error bars, divided by a positive number."""
        if as_nonnegative("A metric's divisor", divisor) == 0:
            raise ArgumentError("A metric cannot be divided by zero.\nCheck where the divisor comes from.")
        return self * (1 / float(divisor))

    def __add__(self, other: "Metric") -> "Metric":
        """The sum of two matrices. For the mean over several data sets, use `combine` instead."""
        if not isinstance(other, Metric):
            return NotImplemented
        return self._add(other)

    def __radd__(self, other: int) -> Self:
        if isinstance(other, int) and other == 0:  # the built-in sum() starts from 0
            return self
        return NotImplemented

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Metric: {self.structure}, {self.layout.size:,} parameters, {self.examples:,} examples>"

    def _repr_html_(self) -> str:
        return render_html(self.structure, self._displayed_provenance, self._summary_rows)

    # What a subclass implements. The arguments have been checked, and vectors are rows (n, P) in the
    # layout's dtype and on its device.

    @abstractmethod
    def _apply(self, rows: Tensor) -> Tensor:
        """The product of the matrix with each row, differentiable in ``rows``."""

    @abstractmethod
    def _solve(self, rows: Tensor, damping: float, solver: ConjugateGradients) -> Solution[Tensor]:
        """Solve the damped system for each row.

        A direct solve returns ``Solution(value, 0, nan)``, and its residual is measured only on request.
        """

    @abstractmethod
    def _logdet(self, damping: float) -> float: ...

    @abstractmethod
    def _eigh(self, k: int) -> tuple[Tensor, Tensor]:
        """The largest eigenvalues ``(k,)``, and their eigenvectors as rows ``(k, P)``."""

    @abstractmethod
    def _sample(self, n: int, damping: float, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def _add(self, other: "Metric") -> "Metric": ...

    @abstractmethod
    def _converted(self, factor: float, layout: Layout) -> Self:
        """A new metric that is ``factor`` times this one, in the dtype and on the device of ``layout``."""

    @abstractmethod
    def _restricted(self, layout: Layout) -> Self:
        """A new metric over the parameters of ``layout``, which are some of this one's."""

    # What a subclass may override

    def _measured_values(self) -> Mapping[str, Tensor]:
        """The values that the standard errors and the replicates refer to: by default, the diagonal."""
        return self.diagonal()

    def _with_measured_values(self, values: Mapping[str, Tensor]) -> "Metric":
        """A metric with other measured values and no error bars. Structures with replicates implement it."""
        raise NotImplementedError

    def _is_ample(self, damping: float) -> bool:
        """Whether the damping is known to be so large that rounding cannot ruin a solve."""
        return False

    def _precondition(self, rows: Tensor, damping: float) -> Tensor:
        """A solve that need not be accurate, since it only steers an iteration that checks its own result."""
        return self._solve(rows, damping, ConjugateGradients()).value

    def _split_by_block(self, vector: Vector) -> list[tuple["Metric", dict[str, Tensor]]]:
        """A metric for each independent block, with its share of ``vector``; empty to work on flat rows.

        Working block by block avoids a flat copy of a vector that is as large as the model.
        """
        return []

    @cached_property
    def _summary_rows(self) -> list[Row]:
        return summarise(self._measured_values(), self._stderr, self._uncertainty.trace_stderr)

    # Shared steps

    def _converted_errors(
        self, factor: float, layout: Layout
    ) -> tuple[dict[str, Tensor] | None, Uncertainty]:
        """The errors of ``factor`` times the metric, for the parameters, dtype and device of ``layout``."""
        uncertainty = self._uncertainty.converted(factor, layout)
        if self._stderr is None:
            return None, uncertainty

        stderr = {name: layout.cast(self._stderr[name]) for name in layout.shapes}
        if factor != 1:
            stderr = {name: errors * factor for name, errors in stderr.items()}
        return stderr, uncertainty

    def _make_solver(
        self,
        damping: float,
        rtol: float | None = None,
        max_iterations: int = 1000,
        preconditioner: "Metric | None" = None,
    ) -> ConjugateGradients:
        if preconditioner is None:
            return ConjugateGradients(rtol, max_iterations)
        require_same_parameters(self, preconditioner, "The preconditioner")

        def precondition(rows: Tensor) -> Tensor:
            return preconditioner._precondition(preconditioner.layout.cast(rows), damping).to(rows)

        return ConjugateGradients(rtol, max_iterations, precondition)

    def _checked_solve(self, rows: Tensor, damping: float, solver: ConjugateGradients) -> Solution[Tensor]:
        require_finite(rows, "The right-hand side", "Check the loss and its gradient.")
        solution = self._solve(rows, damping, solver)
        require_finite(solution.value, "The solution", "Use more damping, or float64.")
        return solution

    def _standard_normal(self, n: int, generator: torch.Generator) -> Tensor:
        """Standard normal rows ``(n, P)``."""
        layout = self.layout
        return torch.randn(n, layout.size, generator=generator, dtype=layout.dtype, device=layout.device)

    @contextmanager
    def _full_precision(self) -> Iterator[None]:
        """Disable autocast and TF32. A penalty is often evaluated inside a training step's autocast."""
        with torch.autocast(self.layout.device.type, enabled=False), full_float32(convolutions=False):
            yield

    def _require_memory_for(self, count: int, description: str) -> None:
        """Raise an error unless ``count`` flat vectors fit in memory, with two working copies of them."""
        size = 3 * count * self.layout.size * self.layout.dtype.itemsize
        require_memory(
            size, self.layout.device, f"making {count:,} {description}", "Ask for fewer at a time."
        )

    @property
    def _displayed_provenance(self) -> Provenance:
        """The provenance, with a note on the factor if the metric has been scaled."""
        scale = self.provenance.scale
        if scale == 1:
            return self.provenance
        return self.provenance.noting(f"Multiplied by {scale:.6g}.")


def _join_subvectors(subvectors: Iterable[Mapping[str, Tensor]], like: Vector) -> dict[str, Tensor]:
    """Merge the results of all blocks into one mapping, with its names in the order of ``like``."""
    tensors: dict[str, Tensor] = {}
    for subvector in subvectors:
        tensors.update(subvector)
    return {name: tensors[name] for name in like}


# What the rest of the package needs of a metric. These are functions, to keep them out of its public names.


def summary_rows(metric: Metric) -> list[Row]:
    """The summary statistics of each parameter, from which ``print`` makes its table."""
    return metric._summary_rows


def measured_values(metric: Metric) -> Mapping[str, Tensor]:
    """The values that the run estimated: the diagonal or, for margins, the flat row and column sums."""
    return metric._measured_values()


def measured_stderr(metric: Metric) -> Mapping[str, Tensor] | None:
    """The standard errors of `measured_values`, in the same shapes; None if there are none."""
    return metric._stderr


def uncertainty_of(metric: Metric) -> Uncertainty:
    """The standard errors of a metric's traces, and its replicates."""
    return metric._uncertainty


def require_same_parameters(first: Metric, other: object, description: str) -> Metric:
    """Return ``other``, after checking that it is a metric over the parameters of ``first``, in their order.

    ``description`` names ``other``, as the subject of an error message.
    """
    if not isinstance(other, Metric):
        raise ArgumentError(
            f"{description} is a {type(other).__name__}.\nGive a result of im.fisher or im.load."
        )
    first.layout.check(other.layout.shapes, description)
    if list(first.layout.shapes) != list(other.layout.shapes):
        raise ArgumentError(
            f"{description} has the parameters in another order.\nCompute both on the same model."
        )
    return other

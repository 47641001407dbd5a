"""Second derivatives of ``z . h``, for the model's natural parameter ``h`` and a fixed vector ``z``.

For a classifier, ``h`` is the logits. The Hessian of a log-likelihood differs from the negative Fisher by
such a term, where ``z`` is the residual ``one_hot(label) - p``. See `units` for the tables that hold the
results, and for the shapes.

The derivatives come from ``torch.autograd.grad`` applied twice. Those of ``torch.func`` through LayerNorm are
silently wrong in torch 2.13.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from infometric.core.compat import is_fused_weight_norm
from infometric.core.errors import ModelError
from infometric.core.graph import Node, empty_like
from infometric.core.numerics import cast_like
from infometric.core.random import keyed_generator
from infometric.core.wording import Phrase
from infometric.engine.engine import Evaluation
from infometric.engine.second_order.units import UnitDiagonals, natural_parameters, outputs_at
from infometric.geometry.families.discrete import Categorical

_RESIDUAL_LEVELS = 1024  # a random test residual is drawn as whole numbers below this, and then divided by it


class SecondDerivativeError(ModelError):
    """The model can be differentiated only once."""


def no_second_derivative(cause: str, hint: str = "") -> SecondDerivativeError:
    """Build the error from the first line of ``cause``. ``hint`` is put before the standard remedy."""
    return SecondDerivativeError(
        f"An operation of the model has no second derivative: {cause.splitlines()[0]}",
        remedy=Phrase(hint + "Replace the operation, or use {probe} or {score}, which need only the first."),
    )


class _UnfusedWeightNorm(TorchFunctionMode):
    """Replaces the fused weight norm, whose second derivative silently holds the norm constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_fused_weight_norm(func):
            func = _unfused_weight_norm
        return func(*args, **(kwargs or {}))


def _unfused_weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """The context to run the model in, without the fused kernels that lack a true second derivative."""
    with sdpa_kernel(SDPBackend.MATH), _UnfusedWeightNorm():
        yield


def isolated_outputs(evaluation: Evaluation, example: int, rows: Tensor) -> Tensor:
    """One example's outputs at its ``rows`` of the batch, on a graph of its own if the batch can be split."""
    rerun = evaluation.rerun_example(example)
    if rerun is None:
        return outputs_at(evaluation.output.values, rows)
    return outputs_at(rerun, rows % rerun.shape[1])


def flat_gradient(
    output: Tensor, inputs: Sequence[Any], grad_output: Tensor, create_graph: bool = False
) -> Tensor:
    """The gradient of ``grad_output . output`` as one flat vector, on the device of the first input.

    ``inputs`` are tensors or ``GradientEdge`` objects. Those that the output does not depend on get zeros.
    """
    gradients = _grad(output, inputs, grad_output, create_graph)
    flat = [
        (_zeros_like(source) if gradient is None else gradient.to_dense()).reshape(-1)
        for source, gradient in zip(inputs, gradients, strict=True)
    ]
    del gradients  # free any that were copied above, before the concatenation
    return torch.cat([piece.to(flat[0].device) for piece in flat])


def _grad(
    output: Tensor, inputs: Sequence[Any], grad_output: Tensor, create_graph: bool
) -> Sequence[Tensor | None]:
    """``torch.autograd.grad``, with a missing second derivative turned into a `SecondDerivativeError`."""
    if not output.requires_grad:
        return [None] * len(inputs)

    grad_output = cast_like(grad_output, output)
    try:
        return torch.autograd.grad(
            output, inputs, grad_output, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    except NotImplementedError as error:
        raise no_second_derivative(str(error)) from error
    except RuntimeError as error:
        if "is not implemented" in str(error) or "differentiate twice" in str(error):
            raise no_second_derivative(str(error)) from error
        raise


def jacobian_rows(output: Tensor, inputs: Sequence[Tensor], create_graph: bool = False) -> Iterator[Tensor]:
    """Yield the `flat_gradient` of each element of ``output``."""
    for index in range(output.numel()):
        one_hot = output.new_zeros(output.numel())
        one_hot[index] = 1
        yield flat_gradient(output, inputs, one_hot.view(output.shape), create_graph)


class SecondDerivatives:
    """The per-example diagonals of ``z . d2h/dtheta2`` on one batch.

    The cost depends on the parameter:

    - One in which ``h`` is piecewise linear, as is every parameter of a plain ReLU network, costs nothing.
    - One with a `PerOutputUse` costs a pass over the batch for each output of its operation.
    - Any other costs a pass for each of its elements, and each example alone.

    Args:
        units: The batch's units. The batch must have been run in `twice_differentiable`.
        rows: The positions that count, such as the tokens that are not padding, as `outputs_at` takes them.

    Attributes:
        costs: For each parameter whose second derivative is not zero, the backward passes over each example
            that one diagonal takes.
        passes: The same for all the parameters together. Parameters of one operation share their passes.
    """

    def __init__(self, units: UnitDiagonals, rows: Tensor) -> None:
        self._units = units
        self._evaluation = units.evaluation
        self._parameters = units.evaluation.engine.parameters
        self._family = units.evaluation.engine.runner.family
        self.costs = {name: units.layout.shapes[name].numel() for name in self._nonlinear_parameters(rows)}

        self._names_by_node: dict[Node, list[str]] = defaultdict(list)
        self._general_names: list[str] = []
        for name in self.costs:
            if name in units.per_output:
                self._names_by_node[units.per_output[name].site.use.node].append(name)
            else:
                self._general_names.append(name)

        self.passes = sum(self.costs[name] for name in self._general_names)
        self.passes += sum(self.costs[names[0]] for names in self._names_by_node.values())

    def diagonal(self, rows: Tensor, vectors: Tensor) -> Tensor:
        """The diagonals as a table of `UnitDiagonals`, for ``vectors (N, C)`` at the N positions ``rows``."""
        table = self._units.zeros()
        natural = self._natural(rows)
        for node, names in self._names_by_node.items():
            self._fill_per_output(table, node, names, natural, vectors)

        if self._general_names:
            owners = rows // self._evaluation.output.values.shape[1]
            for example in owners.unique().tolist():
                is_owned = owners == example
                self._fill_general(table, example, rows[is_owned], vectors[is_owned.to(vectors.device)])
        return table

    def hessian(self, rows: Tensor, vectors: Tensor, names: Sequence[str]) -> Iterator[Tensor]:
        """Yield each row of the Hessian over some parameters, summed over the examples."""
        parameters = [self._parameters[name] for name in names]
        gradient = flat_gradient(self._natural(rows), parameters, vectors, create_graph=True)
        return jacobian_rows(gradient, parameters)

    def _natural(self, rows: Tensor) -> Tensor:
        return natural_parameters(self._family, outputs_at(self._evaluation.output.values, rows))

    def _fill_per_output(
        self, table: Tensor, node: Node, names: Sequence[str], natural: Tensor, vectors: Tensor
    ) -> None:
        """Fill in the parameters of one operation, from the second derivatives along its outputs."""
        units = self._units
        output = empty_like((node, 0))
        index = torch.arange(output.numel(), device=output.device).view(output.shape)
        index = units.per_output[names[0]].site.use.split(index)  # each example's elements of the output
        curvature = _hessian_diagonal(natural, vectors, GradientEdge(node, 0), index.flatten(1))
        curvature = curvature.view(1, *index.shape)

        for name in names:
            # The chain rule multiplies by the slope twice: once in the site's rule, and once here.
            use = units.per_output[name]
            times_slope = units.read(name, use.site.rule.apply(use.site.use, curvature))
            table[:, units.layout.spans[name]] = units.layout.cast(times_slope * units.read(name, use.slopes))

    def _fill_general(self, table: Tensor, example: int, rows: Tensor, vectors: Tensor) -> None:
        """Fill in one example's row for the other parameters, one element at a time."""
        layout = self._units.layout
        natural = natural_parameters(self._family, isolated_outputs(self._evaluation, example, rows))
        for name in self._general_names:
            parameter = self._parameters[name]
            index = torch.arange(parameter.numel(), device=parameter.device)[None]
            curvature = _hessian_diagonal(natural, vectors, parameter, index)
            table[example, layout.spans[name]] = layout.cast(curvature[0])

    def _nonlinear_parameters(self, rows: Tensor) -> Iterator[str]:
        """The parameters whose own block of the Hessian does not map a random vector to zero."""
        natural = self._natural(rows)
        generator = keyed_generator(natural.device, 0)
        residual = torch.empty_like(natural).random_(1, _RESIDUAL_LEVELS, generator=generator)
        if isinstance(self._family, Categorical):
            # Real residuals sum to zero, which cancels the curvature of a final log-softmax. With whole
            # numbers, the sum is exactly zero.
            residual[:, 0] -= residual.sum(1)

        for name in self._units.layout.shapes:
            parameter = self._parameters[name]
            gradient = flat_gradient(natural, [parameter], residual / _RESIDUAL_LEVELS, create_graph=True)
            vector = torch.empty_like(gradient).normal_(generator=keyed_generator(gradient.device, 1))
            if flat_gradient(gradient, [parameter], vector).any():
                yield name


def _hessian_diagonal(
    natural: Tensor, vectors: Tensor, source: Tensor | GradientEdge, index: Tensor
) -> Tensor:
    """The second derivatives of ``vectors . natural`` along the flat elements ``index`` of ``source``.

    Elements in different rows of ``index (B, U)`` must not interact, so that one pass serves a whole column.
    """
    gradient = flat_gradient(natural, [source], vectors, create_graph=True)
    columns = [
        flat_gradient(gradient, [source], torch.zeros_like(gradient).index_fill_(0, elements, 1))[elements]
        for elements in index.T
    ]
    return torch.stack(columns, 1).to(torch.promote_types(gradient.dtype, torch.float32))


def _zeros_like(source: Tensor | GradientEdge) -> Tensor:
    if isinstance(source, Tensor):
        return torch.zeros_like(source)
    return empty_like((source.node, source.output_nr)).zero_()

"""Second derivatives of ``z . h``, for the natural parameter ``h`` and a fixed vector ``z``.

They come from ``torch.autograd.grad`` applied twice. Those of ``torch.func`` through LayerNorm are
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

from infometric.core.errors import ModelError
from infometric.core.graph import Node, empty_like
from infometric.core.numerics import cast_like
from infometric.core.random import keyed_generator
from infometric.core.wording import Phrase
from infometric.engine.engine import Evaluation
from infometric.engine.second_order.units import UnitDiagonals, natural_parameters, outputs_at
from infometric.geometry.families.discrete import Categorical


class SecondDerivativeError(ModelError):
    """The model can be differentiated only once."""


class _PlainWeightNorm(TorchFunctionMode):
    """The fused kernel's second derivative is silently wrong: it holds the norm constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_weight_norm if func is torch._weight_norm else func)(*args, **kwargs or {})


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """The context to run the model in, without the fused kernels that lack a true second derivative."""
    with sdpa_kernel(SDPBackend.MATH), _PlainWeightNorm():
        yield


def isolate(evaluation: Evaluation, example: int, rows: Tensor) -> Tensor:
    """One example's outputs at its ``rows`` of the batch, on a graph of its own if the batch can be split."""
    alone = evaluation.alone(example)
    if alone is None:
        return outputs_at(evaluation.output.values, rows)
    return outputs_at(alone, rows % alone.shape[1])


def _derive(output: Tensor, inputs: Sequence[Any], seed: Tensor, again: bool = False) -> list[Tensor]:
    """The flat gradient of ``seed . output`` for each tensor or edge; differentiable if ``again``."""
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if output.requires_grad:
        seed = cast_like(seed, output)
        try:
            found = torch.autograd.grad(output, inputs, seed, True, create_graph=again, allow_unused=True)
        except NotImplementedError as error:
            raise no_second_derivative(str(error)) from error
        except RuntimeError as error:
            if "is not implemented" not in str(error) and "differentiate twice" not in str(error):
                raise
            raise no_second_derivative(str(error)) from error
    return [
        (_zeros(source) if flat_gradient is None else flat_gradient.to_dense()).reshape(-1)
        for source, flat_gradient in zip(inputs, found, strict=True)
    ]


def flat_gradient(output: Tensor, inputs: Sequence[Tensor], seed: Tensor, again: bool = False) -> Tensor:
    """The gradient of ``seed . output`` as one flat vector, on the device of the first input."""
    parts = _derive(output, inputs, seed, again)
    return torch.cat([part.to(parts[0].device) for part in parts])


def jacobian_rows(output: Tensor, inputs: Sequence[Tensor], again: bool = False) -> Iterator[Tensor]:
    """The flat gradient of each entry of ``output``."""
    for index in range(output.numel()):
        seed = output.new_zeros(output.numel())
        seed[index] = 1
        yield flat_gradient(output, inputs, seed.view(output.shape), again)


class SecondDerivatives:
    """The per-example diagonals of ``z . d2h/dtheta2`` on one batch.

    A parameter in which ``h`` is piecewise linear, as every one of a plain ReLU network is, costs nothing.
    A `Direct` one costs a pass over the batch per output of its operation. Any other costs a pass per
    entry, for each example alone.

    Args:
        units: The batch, which must have been run in `twice_differentiable`.
        rows: The positions that count.

    Attributes:
        costs: The passes over each example that one diagonal takes, for each parameter that has one.
        passes: Those for all parameters together; some share theirs.
    """

    def __init__(self, units: UnitDiagonals, rows: Tensor) -> None:
        self._units, self._evaluation = units, units.evaluation
        self._family = units.evaluation.engine.runner.family
        self.costs = {name: units.layout.shapes[name].numel() for name in self._curved(rows)}
        self._general = [name for name in self.costs if name not in units.direct]
        self._nodes: dict[Node, list[str]] = defaultdict(list)
        for name in self.costs:
            if name in units.direct:
                self._nodes[units.direct[name].site.use.node].append(name)
        payers = self._general + [names[0] for names in self._nodes.values()]
        self.passes = sum(self.costs[name] for name in payers)

    def diagonal(self, rows: Tensor, vectors: Tensor) -> Tensor:
        """The table of `UnitDiagonals` for vectors ``(N, C)`` at some positions."""
        units, table = self._units, self._units.zeros()
        natural = self._natural(rows)
        for node, names in self._nodes.items():
            edge = GradientEdge(node, 0)
            like = _zeros(edge)
            index = torch.arange(like.numel(), device=like.device).view(like.shape)
            index = units.direct[names[0]].site.use.split(index)
            second = _diagonal(natural, vectors, edge, index.flatten(1)).view(1, *index.shape)
            for name in names:
                site, slopes = units.direct[name].site, units.direct[name].slopes
                once = units.read(name, site.rule.apply(site.use, second))
                table[:, units.layout.spans[name]] = units.layout.cast(once * units.read(name, slopes))
        owners = rows // self._evaluation.output.values.shape[1]
        for example in owners.unique().tolist() if self._general else ():
            own = owners == example
            natural = natural_parameters(self._family, isolate(self._evaluation, example, rows[own]))
            for name in self._general:
                parameter = self._evaluation.engine.parameters[name]
                index = torch.arange(parameter.numel(), device=parameter.device)[None]
                second = _diagonal(natural, vectors[own.to(vectors.device)], parameter, index)
                table[example, units.layout.spans[name]] = units.layout.cast(second[0])
        return table

    def hessian(self, rows: Tensor, vectors: Tensor, names: Sequence[str]) -> Iterator[Tensor]:
        """Each row of the Hessian over some parameters, summed over the examples."""
        parameters = [self._evaluation.engine.parameters[name] for name in names]
        return jacobian_rows(flat_gradient(self._natural(rows), parameters, vectors, again=True), parameters)

    def _natural(self, rows: Tensor) -> Tensor:
        return natural_parameters(self._family, outputs_at(self._evaluation.output.values, rows))

    def _curved(self, rows: Tensor) -> Iterator[str]:
        """The parameters whose own block of the Hessian does not annihilate a random vector."""
        natural = self._natural(rows)
        seed = torch.empty_like(natural).random_(1, 1024, generator=keyed_generator(natural.device, 0))
        if isinstance(self._family, Categorical):
            # Residuals sum to zero, which hides a final log-softmax. Whole numbers do so exactly.
            seed[:, 0] -= seed.sum(1)
        for name in self._units.layout.shapes:
            parameter = self._evaluation.engine.parameters[name]
            slope = flat_gradient(natural, [parameter], seed / 1024, again=True)
            vector = torch.empty_like(slope).normal_(generator=keyed_generator(slope.device, 1))
            if flat_gradient(slope, [parameter], vector).any():
                yield name


def _diagonal(natural: Tensor, vectors: Tensor, source: Any, index: Tensor) -> Tensor:
    """Second derivatives along the entries ``index (B, U)`` of ``source``, whose rows do not interact."""
    slope = flat_gradient(natural, [source], vectors, again=True)
    columns = [
        flat_gradient(slope, [source], torch.zeros_like(slope).index_fill_(0, entries, 1))[entries]
        for entries in index.T
    ]
    return torch.stack(columns, 1).to(torch.promote_types(slope.dtype, torch.float32))


def _zeros(source: Any) -> Tensor:
    if isinstance(source, Tensor):
        return torch.zeros_like(source)
    return empty_like((source.node, source.output_nr)).zero_()


def no_second_derivative(cause: str, hint: str = "") -> SecondDerivativeError:
    """The refusal, with the first line of its cause. A ``hint`` opens the template of its remedy."""
    return SecondDerivativeError(
        f"An operation of the model has no second derivative: {cause.splitlines()[0]}",
        remedy=Phrase(hint + "Replace the operation, or use {probe} or {score}, which need only the first."),
    )

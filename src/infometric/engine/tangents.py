"""Products of the Fisher matrix with parameter-space vectors ``v``, without any per-example gradient.

The matrix is a sum of ``(J^T z) (J^T z)^T``, where ``J`` is the Jacobian of one example's output, and the
*directions* ``z`` are vectors of the output's shape. So the product is the sum of ``J^T z (z . J v)``.
Forward-mode autograd gives the tangent ``J v``. The directions are then combined in the output space, so each
``v`` takes one backward pass, however many directions there are.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from infometric.core.numerics import absmax, to_float64, upcast
from infometric.engine.engine import Engine, Evaluation
from infometric.model.runner import Output


class TangentEvaluation(Evaluation):
    """An evaluation that also holds the output's tangent ``J v`` for each ``v`` in ``rows``.

    ``rows`` is ``(V, P)``: V vectors, each over the P elements of all the selected parameters.
    """

    def __init__(self, engine: Engine, batch: Any, rows: Tensor) -> None:
        output, tangent = _jvp(engine, batch, rows[0])
        with torch.no_grad():  # one graph serves all the backward passes
            other_tangents = (_jvp(engine, batch, row)[1] for row in rows[1:])
            self._tangents = torch.stack([tangent, *other_tangents])  # (V, B, ...)
        super().__init__(engine, batch, output)

    def add_products(self, vectors: Iterable[Tensor], products: Tensor, energies: Tensor) -> None:
        """Add this batch's contribution for some directions.

        Args:
            vectors: The directions ``z``, each of the output's shape.
            products: ``(V, P)``. Gets the sum of ``J^T z (z . J v)`` over the directions and examples.
            energies: ``(V,)``. Gets the sum of ``(z . J v)**2``.
        """
        flat_tangents = self._tangents.flatten(2)
        grad_outputs = torch.zeros_like(self._tangents)
        for vector in vectors:
            flat_vector = vector.flatten(1)
            dot_products = (flat_tangents * flat_vector).sum(2, keepdim=True)
            grad_outputs.flatten(2).addcmul_(dot_products, flat_vector)

        example_energies = (self._tangents * grad_outputs).flatten(2).sum(2)
        energies.add_(to_float64(example_energies).sum(1).to(energies))

        if self.output.values.requires_grad:
            for grad_output, product in zip(grad_outputs, products, strict=True):
                self._add_vjp(grad_output, product)

    def _add_vjp(self, grad_output: Tensor, product: Tensor) -> None:
        """Add ``J^T grad_output``, summed over the examples, to the flat vector ``product``."""
        output = self.output.values
        scale = float(absmax(grad_output)) or 1.0  # divided out first, for float16's narrow range
        gradients = torch.autograd.grad(
            output,
            list(self.engine.parameters.values()),
            (grad_output / scale).to(output.dtype),
            retain_graph=True,
            allow_unused=True,
        )
        for target, gradient in zip(self.engine.layout.unflatten(product).values(), gradients, strict=True):
            if gradient is not None:
                target.add_(gradient.to(target), alpha=scale)


class _RunnerModule(nn.Module):
    """The engine's call of the model as a module, so that ``functional_call`` can swap the parameters."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.model = engine.runner.model
        self._engine = engine

    def forward(self, batch: Any) -> Output:
        return self._engine.runner(batch)


def _jvp(engine: Engine, batch: Any, vector: Tensor) -> tuple[Output, Tensor]:
    """The batch's output, and its derivative along the flat parameter-space ``vector``."""
    tangents = engine.layout.unflatten(vector)
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):  # fused attention has no forward mode
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about torch's own code
            duals = {
                f"model.{name}": forward_ad.make_dual(parameter, tangents[name].to(parameter))
                for name, parameter in engine.parameters.items()
            }
        output = torch.func.functional_call(_RunnerModule(engine), duals, (batch,))

        values, tangent = forward_ad.unpack_dual(output.values)
        tangent = torch.zeros_like(values) if tangent is None else tangent.detach()
        return output, upcast(tangent).contiguous()

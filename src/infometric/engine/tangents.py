"""Products ``sum of J^T z (z . J v)``, at one backward pass for each ``v``, however many ``z`` there are."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from infometric.core.numerics import absmax, to_float64, upcast
from infometric.engine.engine import Engine, Evaluation
from infometric.model.outputs import Output


class TangentEvaluation(Evaluation):
    """An evaluation with the outputs' derivatives ``J v`` along some ``rows``, from forward mode."""

    def __init__(self, engine: Engine, batch: Any, rows: Tensor) -> None:
        output, first = _along(rows[0], engine, batch)
        with torch.no_grad():
            self._tangents = torch.stack([first, *(_along(row, engine, batch)[1] for row in rows[1:])])
        super().__init__(engine, batch, output)

    def add_products(self, vectors: Iterable[Tensor], products: Tensor, energies: Tensor) -> None:
        """For vectors ``z``, add each row's product to ``products``, and ``(z . J v)**2`` to ``energies``."""
        tangents, mixtures = self._tangents.flatten(2), torch.zeros_like(self._tangents)
        for vector in vectors:
            flat = vector.flatten(1)
            mixtures.flatten(2).addcmul_((tangents * flat).sum(2, keepdim=True), flat)
        energies.add_(to_float64((self._tangents * mixtures).flatten(2).sum(2)).sum(1).to(energies))
        output, parameters = self.output.values, list(self.engine.parameters.values())
        for mixture, total in zip(mixtures, products, strict=True) if output.requires_grad else ():
            size = float(absmax(mixture)) or 1.0  # taken out first, for float16's narrow range
            seed = (mixture / size).to(output.dtype)
            found = torch.autograd.grad(output, parameters, seed, retain_graph=True, allow_unused=True)
            for part, gradient in zip(self.engine.layout.unflatten(total).values(), found, strict=True):
                if gradient is not None:
                    part.add_(gradient.to(part), alpha=size)


class _Holder(nn.Module):
    """Lets ``functional_call`` swap the model's parameters, however the engine calls it."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.model, self._engine = engine.runner.model, engine

    def forward(self, batch: Any) -> Output:
        return self._engine.runner(batch)


def _along(row: Tensor, engine: Engine, batch: Any) -> tuple[Output, Tensor]:
    """The batch's output, and its derivative along ``row``."""
    parts = engine.layout.unflatten(row)
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):  # fused attention has no tangents
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # torch's, about itself
            duals = {
                f"model.{name}": forward_ad.make_dual(parameter, parts[name].to(parameter))
                for name, parameter in engine.parameters.items()
            }
        output = torch.func.functional_call(_Holder(engine), duals, (batch,))
        values, tangent = forward_ad.unpack_dual(output.values)
        return output, upcast(torch.zeros_like(values) if tangent is None else tangent.detach()).contiguous()

"""The estimators in other coordinates (Soen and Sun, appendix C)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from infometric.core.errors import ArgumentError, NonFiniteError, ShapeError
from infometric.core.graph import float64_variable
from infometric.core.layout import Layout, select_parameters
from infometric.core.memory import require_memory
from infometric.core.numerics import cast_like, to_float64
from infometric.engine.second_order.derivatives import flat_gradient, jacobian_rows
from infometric.model.eval_context import unwrap
from infometric.theory.expansion import Expansion, check_expansion, hessians, require_pairs
from infometric.theory.parts import Full


class ChangeOfCoordinates:
    """A differentiable map from new coordinates ``xi`` to a model's flat parameters ``theta``.

    It need not be invertible, nor keep the dimension. Results are in float64.

    Args:
        function: Takes a flat ``xi`` of size Q, in float64, to a flat ``theta`` of size P.
        point: The ``xi`` at which ``function`` gives the model's present parameters.

    Attributes:
        point: That ``xi``.
        jacobian: ``M = dtheta/dxi``, ``(P, Q)``.

    Example:
        >>> import torch, infometric as im
        >>> cube = im.ChangeOfCoordinates(lambda xi: xi**3, torch.tensor([2.0]))
        >>> cube.matrix(torch.tensor([[1.0]])).item()
        144.0
    """

    def __init__(self, function: Callable[[Tensor], Tensor], point: Tensor) -> None:
        if not callable(function) or not isinstance(point, Tensor) or point.ndim != 1:
            raise ArgumentError(
                "A change of coordinates takes a function, and the flat tensor to apply it at."
            )
        self.point = to_float64(point.detach()).clone()
        with float64_variable(point) as self._xi:
            theta = function(self._xi)
            if not isinstance(theta, Tensor) or not theta.requires_grad:
                raise ArgumentError(
                    "Autograd cannot see through the function.\nReturn one tensor, made by torch operations."
                )
            self._theta = to_float64(theta.reshape(-1))
        size, what = 16 * len(self._theta) * len(point), f"a map from {len(point):,} coordinates"
        require_memory(size, point.device, what, "Select fewer parameters.")
        self.jacobian = torch.stack(list(jacobian_rows(self._theta, [self._xi])))
        if not self.jacobian.isfinite().all():
            raise NonFiniteError("The function has no finite derivative at this point.\nChoose another map.")

    @classmethod
    def weight_norm(cls, model: nn.Module, params: str | Sequence[str] | None = None) -> Self:
        """Weight normalisation (Salimans and Kingma, 2016): ``w = g v / |v|`` for each row of each weight.

        In ``xi``, each selected parameter of two or more axes gives way to its rows' norms ``g`` and then
        ``v``, as under ``torch.nn.utils.parametrizations.weight_norm``. The others stay as they are.
        """
        start = {}
        for name, parameter in select_parameters(unwrap(model), params).items():
            if parameter.ndim > 1:
                start[f"{name}/g"] = to_float64(parameter.detach()).flatten(1).norm(dim=1, keepdim=True)
            start[name] = to_float64(parameter.detach())
        layout = Layout.of(start)

        def function(xi: Tensor) -> Tensor:
            parts = layout.unflatten(xi)
            for name in [name for name in parts if f"{name}/g" in parts]:
                rows = parts[name].flatten(1)
                parts[name] = parts.pop(f"{name}/g") * rows / rows.square().sum(1, keepdim=True).sqrt()
            return torch.cat([part.reshape(-1) for part in parts.values()])

        return cls(function, layout.flatten({name: layout.cast(part) for name, part in start.items()}))

    def matrix(self, matrix: Tensor) -> Tensor:
        """``M^T F M``: the Fisher (A.3), or an estimate by `Score` or `Probe` (Theorem A.2)."""
        return self.jacobian.T @ self._checked(matrix, 2) @ self.jacobian

    def negative_hessian(self, matrix: Tensor, score: Tensor) -> Tensor:
        """An estimate by `NegativeHessian`, which also feels the map's curvature (Theorem A.2).

        Args:
            matrix: The estimate in ``theta``, ``(P, P)``.
            score: The mean gradient of the log-likelihood in ``theta`` on the same labels, ``(P,)``.
        """
        return self.matrix(matrix) - self._bend(self._checked(score, 1))

    def covariance(self, covariance: Tensor) -> Tensor:
        """The covariance ``(P, P, P, P)`` of `Score` or `Probe` (Theorem A.3).

        That of `NegativeHessian` has further terms: use ``change.expansion(at).covariance(...)``.
        """
        require_pairs(max(self.jacobian.shape), Full(), self.point.device)
        covariance = self._checked(covariance, 4)
        for _ in range(4):
            covariance = torch.tensordot(covariance, self.jacobian, ([0], [0]))
        return covariance

    def expansion(self, at: Expansion) -> Expansion:
        """The model in the new coordinates, for any estimate, covariance or bound (Theorems A.2 and A.3)."""
        check_expansion(at)
        theta = self._theta.detach()
        if (self._checked(at.point, 1) - theta).norm() > 1e-5 * theta.norm() + 1e-12:
            raise ArgumentError(
                "The function does not give the expansion's parameters at this point.\n"
                "Select the same parameters for both, in the order of model.named_parameters()."
            )
        matrix = self.jacobian.to(at.jacobian.device)
        jacobian, hessian = at.jacobian @ matrix, None
        if at.hessian is not None:
            bends = torch.stack([self._bend(row) for row in at.jacobian.flatten(0, 1)])
            hessian = (matrix.T @ hessians(at) @ matrix + bends.to(matrix)).view(*jacobian.shape, -1)
        return replace(at, point=self.point.to(matrix), jacobian=jacobian, hessian=hessian, sketch=None)

    def _bend(self, weights: Tensor) -> Tensor:
        """The Hessian of ``weights . theta(xi)``."""
        with float64_variable(weights) as seed:
            slope = flat_gradient(self._theta, [self._xi], seed, again=True)
            return torch.stack(list(jacobian_rows(slope, [self._xi])))

    def _checked(self, tensor: Tensor, order: int) -> Tensor:
        expected = (len(self.jacobian),) * order
        if not isinstance(tensor, Tensor) or tensor.shape != expected:
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ShapeError(
                f"The map gives {expected[0]:,} parameters, so this needs a tensor of shape {expected}, not "
                f"{found}.\nSelect the same parameters for both; for a Metric, pass info.to_dense()."
            )
        return cast_like(tensor.detach(), self.jacobian)

"""How the Fisher and its estimates change when a model is reparametrised (Soen and Sun, appendix C)."""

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
from infometric.theory.expansion import Expansion, check_expansion, stacked_hessians
from infometric.theory.pairing import FullPairing


class ChangeOfCoordinates:
    """A differentiable map from new coordinates ``xi`` to a model's flat parameters ``theta``.

    Its methods convert results from ``theta`` to ``xi``, in float64. The Fisher and its estimates by `Score`
    and `Probe` need only the map's Jacobian. An estimate by `NegativeHessian` needs the map's second
    derivatives too, so a nonlinear map can change which estimator is better. The map need not be invertible,
    nor keep the dimension.

    Args:
        function: Takes a flat ``xi`` of size Q, in float64, to a flat ``theta`` of size P.
        point: The ``xi`` at which ``function`` gives the model's present parameters.

    Attributes:
        point: That ``xi``, ``(Q,)``.
        jacobian: ``M = dtheta/dxi`` at the point, ``(P, Q)``.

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

        # The graph from xi to theta is kept, for the map's second derivatives.
        with float64_variable(point) as xi:
            theta = function(xi)
            if not isinstance(theta, Tensor) or not theta.requires_grad:
                raise ArgumentError(
                    "Autograd cannot see through the function.\nReturn one tensor, made by torch operations."
                )
            self._xi = xi
            self._theta = to_float64(theta.reshape(-1))

        require_memory(
            16 * len(self._theta) * len(point),  # bytes for two float64 Jacobians: the rows, and their stack
            point.device,
            f"a map from {len(point):,} coordinates",
            "Select fewer parameters.",
        )
        self.jacobian = torch.stack(list(jacobian_rows(self._theta, [self._xi])))
        if not self.jacobian.isfinite().all():
            raise NonFiniteError("The function has no finite derivative at this point.\nChoose another map.")

    @classmethod
    def weight_norm(cls, model: nn.Module, params: str | Sequence[str] | None = None) -> Self:
        """The map of weight normalisation (Salimans and Kingma, 2016): ``w = g v / |v|`` for each row.

        In ``xi``, each weight of two or more axes is replaced by its rows' norms ``g`` and then by ``v``, as
        under ``torch.nn.utils.parametrizations.weight_norm``. Other parameters stay as they are.

        Args:
            model: The model. At `point`, ``v`` equals its present weights.
            params: Names or glob patterns of the parameters to include.
        """
        parameters = select_parameters(unwrap(model), params)
        coordinates = {}
        for name, parameter in parameters.items():
            values = to_float64(parameter.detach())
            if values.ndim > 1:
                coordinates[f"{name}/g"] = values.flatten(1).norm(dim=1, keepdim=True)
            coordinates[name] = values
        layout = Layout.of(coordinates)

        def to_theta(xi: Tensor) -> Tensor:
            tensors = layout.unflatten(xi)
            flat_parameters = []
            for name in parameters:
                values = tensors[name]
                if values.ndim > 1:
                    rows = values.flatten(1)
                    values = tensors[f"{name}/g"] * rows / rows.square().sum(1, keepdim=True).sqrt()
                flat_parameters.append(values.reshape(-1))
            return torch.cat(flat_parameters)

        point = layout.flatten({name: layout.cast(values) for name, values in coordinates.items()})
        return cls(to_theta, point)

    def matrix(self, matrix: Tensor) -> Tensor:
        """Convert a ``(P, P)`` matrix ``F`` to ``M^T F M``, which is ``(Q, Q)``.

        This is right for the exact Fisher, and for an estimate by `Score` or `Probe` (Soen and Sun, equation
        A.3 and Theorem A.2).
        """
        return self.jacobian.T @ self._as_tensor_over_theta(matrix, ndim=2) @ self.jacobian

    def negative_hessian(self, matrix: Tensor, score: Tensor) -> Tensor:
        """Convert an estimate ``F2`` by `NegativeHessian` to ``(Q, Q)`` (Soen and Sun, Theorem A.2).

            M^T F2 M - sum_b score_b d2theta_b/dxi2

        Args:
            matrix: The estimate in ``theta``, ``(P, P)``.
            score: The mean gradient of the log-likelihood in ``theta`` on the same labels, ``(P,)``.
        """
        return self.matrix(matrix) - self._weighted_hessian(self._as_tensor_over_theta(score, ndim=1))

    def covariance(self, covariance: Tensor) -> Tensor:
        """Convert the ``(P, P, P, P)`` covariance of `Score` or `Probe` to ``(Q, Q, Q, Q)``.

        Each of its four axes is multiplied by ``M`` (Soen and Sun, Theorem A.3). The covariance of
        `NegativeHessian` has further terms: for that, use ``change.expansion(at).covariance(...)``.
        """
        FullPairing().check_memory(max(self.jacobian.shape), self.point.device)
        covariance = self._as_tensor_over_theta(covariance, ndim=4)
        for _ in range(4):  # each product converts the first axis, and moves it to the end
            covariance = torch.tensordot(covariance, self.jacobian, ([0], [0]))
        return covariance

    def expansion(self, at: Expansion) -> Expansion:
        """Convert a model's Taylor `Expansion` to ``xi``, to compute estimates, covariances or bounds there.

        It holds the Jacobian ``J`` of the output's natural parameters, such as logits, and a Hessian ``H_a``
        for each of them. By the chain rule, ``J`` becomes ``J M``, and ``H_a`` becomes
        ``M^T H_a M + sum_b J_ab d2theta_b/dxi2`` (Soen and Sun, Theorems A.2 and A.3).
        """
        check_expansion(at)
        theta = self._theta.detach()
        mismatch = (self._as_tensor_over_theta(at.point, ndim=1) - theta).norm()
        if mismatch > 1e-5 * theta.norm() + 1e-12:
            raise ArgumentError(
                "The function does not give the expansion's parameters at this point.\n"
                "Select the same parameters for both, in the order of model.named_parameters()."
            )

        map_jacobian = self.jacobian.to(at.jacobian.device)
        jacobian = at.jacobian @ map_jacobian
        hessian = None
        if at.hessian is not None:
            map_curvature = torch.stack([self._weighted_hessian(row) for row in at.jacobian.flatten(0, 1)])
            hessian = map_jacobian.T @ stacked_hessians(at) @ map_jacobian
            hessian = hessian + map_curvature.to(map_jacobian)
            hessian = hessian.view(*jacobian.shape, -1)
        return replace(at, point=self.point.to(map_jacobian), jacobian=jacobian, hessian=hessian, sketch=None)

    def _weighted_hessian(self, weights: Tensor) -> Tensor:
        """The Hessian of ``weights . theta(xi)`` in ``xi``, as ``(Q, Q)``."""
        with float64_variable(weights) as grad_output:
            gradient = flat_gradient(self._theta, [self._xi], grad_output, create_graph=True)
            return torch.stack(list(jacobian_rows(gradient, [self._xi])))

    def _as_tensor_over_theta(self, tensor: Tensor, ndim: int) -> Tensor:
        """Check that an argument has ``ndim`` axes of size P, and convert it to float64."""
        expected = (len(self.jacobian),) * ndim
        if not isinstance(tensor, Tensor) or tensor.shape != expected:
            actual = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ShapeError(
                f"The map gives {expected[0]:,} parameters, so this needs a tensor of shape {expected}, not "
                f"{actual}.\nSelect the same parameters for both; for a Metric, pass info.to_dense()."
            )
        return cast_like(tensor.detach(), self.jacobian)

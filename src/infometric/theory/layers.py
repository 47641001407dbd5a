"""The Jacobians of a stack of linear layers, and bounds on their norms (Lemmas 13 to 15)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from infometric.core.errors import ModelError, NonFiniteError, ShapeError
from infometric.core.memory import require_memory
from infometric.core.numerics import cast_like, to_float64
from infometric.engine.second_order.derivatives import jacobian_rows
from infometric.model.eval_context import eval_context, unwrap
from infometric.theory.bounds import Bound, upper

# The steepest slope of each activation, rounded up. The lemmas assume that it is at most 1.
_SLOPES: dict[type[nn.Module], float] = {
    **dict.fromkeys((nn.Dropout, nn.Flatten, nn.Hardtanh, nn.Identity, nn.ReLU, nn.ReLU6), 1.0),
    **dict.fromkeys((nn.LogSigmoid, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Tanh), 1.0),
    nn.GELU: 1.1290,
    nn.Mish: 1.0886,
    nn.SELU: 1.7581,
    nn.SiLU: 1.0999,
}


@dataclass(frozen=True, eq=False)
class Layer:
    """How the C outputs depend on the layer ``h_{l+1} = sigma(W_l hbar_l)``, in float64.

    Attributes:
        name: The linear layer's name.
        inputs: ``hbar_l``: its input, followed by a 1 if it has a bias.
        to_outputs: ``B_{l+1} D_l``, the Jacobian with respect to ``W_l hbar_l``, ``(C, outputs)``.
        to_inputs: ``B_l``, the Jacobian with respect to its input, ``(C, inputs)``.
        frobenius: The bound of Lemma 14 on the Frobenius norm of `jacobian`, with the actual norm.
        spectral: The bound of Lemma 15 on its tensor spectral norm, with the actual norm.
    """

    name: str
    inputs: Tensor
    to_outputs: Tensor
    to_inputs: Tensor
    frobenius: Bound
    spectral: Bound

    def jacobian(self) -> Tensor:
        """The Jacobian with respect to the weight, whose last column is the bias: ``(C, *W.shape)``."""
        size = 8 * self.to_outputs.numel() * len(self.inputs)
        require_memory(size, self.inputs.device, f"the Jacobian of {self.name}", "Use its two factors.")
        return self.to_outputs[:, :, None] * self.inputs

    def gradient(self, score: Tensor) -> Tensor:
        """The gradient of the log-likelihood for the weight, from that for the outputs, ``(C,)``."""
        if score.shape != self.to_outputs.shape[:1]:
            raise ShapeError(
                f"The score has the shape {tuple(score.shape)}.\n"
                f"Give one vector of size {len(self.to_outputs)}."
            )
        return torch.outer(cast_like(score, self.inputs) @ self.to_outputs, self.inputs)


def layer_jacobians(model: nn.Module, example: Tensor) -> dict[str, Layer]:
    """Each linear layer's Jacobian at one input, with bounds from the norms of the later weights.

    The lemmas assume activations no steeper than 1. A steeper one, such as GELU, multiplies the bounds
    by its steepest slope. Any other module, such as LayerNorm, multiplies them by the spectral norm of
    its Jacobian at this input, and the bound's note says so.

    Args:
        model: An ``nn.Sequential`` whose linear layers each see one vector.
        example: A batch of one example.

    Example:
        >>> import torch, infometric as im
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False))
        >>> print(im.bounds.layer_jacobians(model, torch.tensor([[0.0, 3.0, 4.0]]))["0"].frobenius)
        10 (actual 10)
    """
    model = unwrap(model)
    modules = list(_flatten(model, ""))
    starts = [index for index, (_, module) in enumerate(modules) if type(module) is nn.Linear]
    if not starts or len({id(modules[index][1].weight) for index in starts}) < len(starts):
        raise ModelError(
            "The layer lemmas are for an nn.Sequential with nn.Linear layers, each used once.\n"
            "For any other model, im.expand(...).jacobian has the Jacobian."
        )
    chain = [module for _, module in modules]
    with eval_context(model, []):
        like, example = next(model.parameters()), torch.as_tensor(example, device="cpu").detach()
        dtype = like.dtype if example.is_floating_point() else example.dtype
        hidden = nn.Sequential(*chain[: starts[0]])(example.to(like.device, dtype, copy=True))
        stages = []
        for start, stop in zip(starts, [*starts[1:], len(chain)], strict=True):
            stages.append(stage := _Stage(modules[start][0], chain[start:stop], hidden))
            hidden = stage.result
    return {layer.name: layer for layer in reversed(list(_backwards(stages)))}


class _Stage:
    """A linear layer and all that follows it up to the next, run on ``hidden``."""

    def __init__(self, name: str, modules: Sequence[nn.Module], hidden: Tensor) -> None:
        linear, *after = modules
        assert isinstance(linear, nn.Linear)
        if hidden.numel() != linear.in_features:
            raise ShapeError(
                f"The layer {name!r} gets an input of shape {tuple(hidden.shape)}, not one vector of size "
                f"{linear.in_features}.\nGive a batch of one example, such as inputs[:1]."
            )
        flat = to_float64(hidden.reshape(-1))
        self.inputs = flat if linear.bias is None else torch.cat([flat, flat.new_ones(1)])
        middle = linear(hidden).detach().requires_grad_()
        # Only now: pruning's hook renews the weight when the layer is called.
        self.name, self.weight = name, to_float64(linear.weight.detach())
        result = nn.Sequential(*after)(middle.clone())
        self.result = result.detach()
        self.slopes = to_float64(torch.stack(list(jacobian_rows(result, [middle]))))
        if not (middle.isfinite().all() and self.slopes.isfinite().all()):
            raise NonFiniteError(
                f"The layer {name!r} has an output or a slope that is NaN or infinite.\n"
                "Check the input and the weights."
            )
        self.unknown = [type(module).__name__ for module in after if _slope(module) is None]
        known = math.prod(_slope(module) or 1.0 for module in after)
        self.gain = _spectral(self.slopes) if self.unknown else known


def _backwards(stages: list[_Stage]) -> Iterator[Layer]:
    back = torch.eye(len(stages[-1].slopes), dtype=torch.float64, device=stages[-1].slopes.device)
    frobenius, spectral, unknown = 1.0, 1.0, set[str]()
    for stage in reversed(stages):
        to_outputs, length = back @ stage.slopes, float(stage.inputs.norm())
        frobenius, spectral = frobenius * stage.gain, spectral * stage.gain
        unknown.update(stage.unknown)
        note = f"It uses the slope of {', '.join(sorted(unknown))} at this input." if unknown else ""
        # With no later weight, Lemma 14's empty product must be the identity's norm, sqrt(C), and not 1.
        identity = math.sqrt(len(back)) if stage is stages[-1] else 1
        back = to_outputs @ stage.weight
        yield Layer(
            stage.name,
            stage.inputs,
            to_outputs,
            back,
            upper(length * frobenius * identity, note, length * float(to_outputs.norm())),
            upper(length * spectral, note, length * _spectral(to_outputs)),
        )
        frobenius, spectral = frobenius * float(stage.weight.norm()), spectral * _spectral(stage.weight)


def _flatten(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if type(module).forward is not nn.Sequential.forward:
        yield name, module
        return
    for key, child in module._modules.items():  # named_children would skip a repeated activation
        assert child is not None
        yield from _flatten(child, f"{name}.{key}" if name else key)


def _slope(module: nn.Module) -> float | None:
    if type(module) is nn.LeakyReLU:
        return max(1.0, abs(module.negative_slope))
    if type(module) is nn.ELU:
        return max(1.0, abs(module.alpha))
    return _SLOPES.get(type(module))


def _spectral(matrix: Tensor) -> float:
    return float(torch.linalg.matrix_norm(matrix, 2))

"""The Jacobians of a stack of linear layers, and bounds on their norms (Soen and Sun, Lemmas 13 to 15)."""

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
from infometric.theory.bounds.result import Bound, norm_bound

# An upper bound on the slope of each activation. The lemmas assume that the slope is at most 1.
_LIPSCHITZ_CONSTANTS: dict[type[nn.Module], float] = {
    **dict.fromkeys((nn.Dropout, nn.Flatten, nn.Hardtanh, nn.Identity, nn.ReLU, nn.ReLU6), 1.0),
    **dict.fromkeys((nn.LogSigmoid, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Tanh), 1.0),
    nn.GELU: 1.1290,
    nn.Mish: 1.0886,
    nn.SELU: 1.7581,
    nn.SiLU: 1.0999,
}


@dataclass(frozen=True, eq=False)
class Layer:
    """How a network's C outputs depend on one linear layer, in float64. Get one from `layer_jacobians`.

    In Soen and Sun's Lemma 13, layer ``l`` computes ``h_{l+1} = sigma(W_l hbar_l)``. There ``hbar_l`` is the
    input ``h_l`` followed by a 1, so that the bias is the last column of ``W_l``. ``D_l`` is the Jacobian of
    the activation ``sigma``, and ``B_l`` is the Jacobian of the network's outputs in ``h_l``.

    Attributes:
        name: The linear layer's name in the model.
        inputs: ``hbar_l``: the layer's input, followed by a 1 if it has a bias.
        to_outputs: ``B_{l+1} D_l``, the Jacobian of the network's outputs with respect to the layer's output
            ``W_l hbar_l``, ``(C, out_features)``.
        to_inputs: ``B_l``, their Jacobian with respect to the layer's input, ``(C, in_features)``.
        frobenius: The bound of Lemma 14 on the Frobenius norm of `jacobian`, with the ``actual`` norm.
        spectral: The bound of Lemma 15 on its tensor spectral norm, with the ``actual`` norm.
    """

    name: str
    inputs: Tensor
    to_outputs: Tensor
    to_inputs: Tensor
    frobenius: Bound
    spectral: Bound

    def jacobian(self) -> Tensor:
        """The Jacobian of the network's outputs in ``W_l``, as ``(C, out_features, len(inputs))``.

        It is the outer product of ``to_outputs`` and ``inputs``. A bias is its last column.
        """
        require_memory(
            8 * self.to_outputs.numel() * len(self.inputs),
            self.inputs.device,
            f"the Jacobian of {self.name}",
            "Use its two factors.",
        )
        return self.to_outputs[:, :, None] * self.inputs

    def gradient(self, score: Tensor) -> Tensor:
        """The gradient of the log-likelihood in ``W_l``, as ``(out_features, len(inputs))``.

        Args:
            score: The gradient of the log-likelihood in the network's outputs, ``(C,)``.
        """
        if score.shape != self.to_outputs.shape[:1]:
            raise ShapeError(
                f"The score has the shape {tuple(score.shape)}.\n"
                f"Give one vector of size {len(self.to_outputs)}."
            )
        return torch.outer(cast_like(score, self.inputs) @ self.to_outputs, self.inputs)


def layer_jacobians(model: nn.Module, example: Tensor) -> dict[str, Layer]:
    """Each linear layer's Jacobian at one input, with bounds from the norms of the later layers' weights.

    The variance bounds grow with the Jacobian's norm, and these show how depth and weights drive that norm
    (Soen and Sun, Lemmas 14 and 15). In both the Frobenius and the spectral norm:

        |d outputs / dW_l| <= |hbar_l| prod_{i>l} |W_i|

    Here ``hbar_l`` is the layer's input with a 1 for its bias, and the ``W_i`` are the later weights without
    their biases. With C outputs, the last layer's Frobenius bound has the further factor ``sqrt(C)``.

    The lemmas assume activations no steeper than 1. A steeper one, such as GELU, multiplies the bounds by
    its steepest slope. Any other module, such as LayerNorm, multiplies them by the spectral norm of its
    Jacobian at this input, and the bound's note says so.

    Args:
        model: An ``nn.Sequential`` whose linear layers each see one vector.
        example: A batch of one example.

    Returns:
        A `Layer` for each ``nn.Linear``, by name, from the first to the last.

    Example:
        >>> import torch, infometric as im
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False))
        >>> print(im.bounds.layer_jacobians(model, torch.tensor([[0.0, 3.0, 4.0]]))["0"].frobenius)
        10 (actual 10)
    """
    model = unwrap(model)
    named_modules = list(_flatten_sequential(model, name=""))
    names = [name for name, _ in named_modules]
    modules = [module for _, module in named_modules]

    starts = [index for index, module in enumerate(modules) if type(module) is nn.Linear]
    distinct_weights = {id(modules[index].weight) for index in starts}
    if not starts or len(distinct_weights) < len(starts):
        raise ModelError(
            "The layer lemmas are for an nn.Sequential with nn.Linear layers, each used once.\n"
            "For any other model, im.expand(...).jacobian has the Jacobian."
        )
    stops = [*starts[1:], len(modules)]

    with eval_context(model, selected=[]):
        before_first_layer = nn.Sequential(*modules[: starts[0]])
        hidden = before_first_layer(_copy_for_model(example, model))
        stages = []
        for start, stop in zip(starts, stops, strict=True):
            stage = _LinearStage(names[start], modules[start:stop], hidden)
            stages.append(stage)
            hidden = stage.output

    last_to_first = list(_backpropagate(stages))
    return {layer.name: layer for layer in reversed(last_to_first)}


class _LinearStage:
    """A linear layer and the modules between it and the next one (its activation), run on an input.

    Attributes:
        name: The linear layer's name.
        inputs: The layer's flat input, followed by a 1 if it has a bias.
        weight: The layer's weight, without the bias.
        output: The output of the activation.
        activation_jacobian: The Jacobian of that output in the linear layer's output.
        unknown_modules: The class names of the activation's modules whose steepest slope is unknown.
        activation_gain: An upper bound on the spectral norm of ``activation_jacobian``.
    """

    def __init__(self, name: str, modules: Sequence[nn.Module], hidden: Tensor) -> None:
        linear, *activation = modules
        assert isinstance(linear, nn.Linear)
        if hidden.numel() != linear.in_features:
            raise ShapeError(
                f"The layer {name!r} gets an input of shape {tuple(hidden.shape)}, not one vector of size "
                f"{linear.in_features}.\nGive a batch of one example, such as inputs[:1]."
            )
        self.name = name
        self.inputs = to_float64(hidden.reshape(-1))
        if linear.bias is not None:
            self.inputs = torch.cat([self.inputs, self.inputs.new_ones(1)])

        pre_activation = linear(hidden).detach().requires_grad_()
        # Read after the call, because a pruned layer recomputes its weight in a forward hook.
        self.weight = to_float64(linear.weight.detach())

        output = nn.Sequential(*activation)(pre_activation.clone())  # the activation may work in place
        self.output = output.detach()
        self.activation_jacobian = to_float64(torch.stack(list(jacobian_rows(output, [pre_activation]))))
        if not (pre_activation.isfinite().all() and self.activation_jacobian.isfinite().all()):
            raise NonFiniteError(
                f"The layer {name!r} has an output or a slope that is NaN or infinite.\n"
                "Check the input and the weights."
            )

        self.unknown_modules: list[str] = []
        self.activation_gain = 1.0
        for module in activation:
            constant = _lipschitz_constant(module)
            if constant is None:
                self.unknown_modules.append(type(module).__name__)
            else:
                self.activation_gain *= constant
        if self.unknown_modules:
            self.activation_gain = _spectral_norm(self.activation_jacobian)


def _backpropagate(stages: list[_LinearStage]) -> Iterator[Layer]:
    """Each stage's `Layer`, from the last to the first, by the recursion ``B_l = B_{l+1} D_l W_l``."""
    last = stages[-1]
    outputs = len(last.activation_jacobian)
    to_inputs = torch.eye(outputs, dtype=torch.float64, device=last.activation_jacobian.device)

    # The products of the activations' gains and the weights' norms, over all that follows a layer.
    frobenius_product = 1.0
    spectral_product = 1.0
    unknown_modules: set[str] = set()

    for stage in reversed(stages):
        to_outputs = to_inputs @ stage.activation_jacobian
        to_inputs = to_outputs @ stage.weight
        frobenius_product *= stage.activation_gain
        spectral_product *= stage.activation_gain

        unknown_modules.update(stage.unknown_modules)
        note = ""
        if unknown_modules:
            note = f"It uses the slope of {', '.join(sorted(unknown_modules))} at this input."

        input_norm = float(stage.inputs.norm())
        frobenius_bound = input_norm * frobenius_product
        if stage is last:
            # With no later weight, Lemma 14's empty product must be the identity's norm, sqrt(C), and not 1.
            frobenius_bound *= math.sqrt(outputs)
        spectral_bound = input_norm * spectral_product

        yield Layer(
            stage.name,
            stage.inputs,
            to_outputs,
            to_inputs,
            frobenius=norm_bound(frobenius_bound, note, actual=input_norm * float(to_outputs.norm())),
            spectral=norm_bound(spectral_bound, note, actual=input_norm * _spectral_norm(to_outputs)),
        )
        frobenius_product *= float(stage.weight.norm())
        spectral_product *= _spectral_norm(stage.weight)


def _flatten_sequential(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The names and modules of nested ``nn.Sequential`` containers, in the order in which they run."""
    if type(module).forward is not nn.Sequential.forward:
        yield name, module
        return

    # named_children() would list an activation only once, although it may be used several times.
    for child_name, child in module.named_modules(remove_duplicate=False):
        is_direct_child = child_name != "" and "." not in child_name
        if is_direct_child:
            yield from _flatten_sequential(child, f"{name}.{child_name}" if name else child_name)


def _copy_for_model(example: Tensor, model: nn.Module) -> Tensor:
    """A copy of the example on the model's device, and in its dtype unless the example holds integers."""
    parameter = next(model.parameters())
    example = torch.as_tensor(example, device="cpu").detach()
    dtype = parameter.dtype if example.is_floating_point() else example.dtype
    return example.to(parameter.device, dtype, copy=True)


def _lipschitz_constant(module: nn.Module) -> float | None:
    """An upper bound on an activation's slope; None for a module that is not a known activation."""
    if type(module) is nn.LeakyReLU:
        return max(1.0, abs(module.negative_slope))
    if type(module) is nn.ELU:
        return max(1.0, abs(module.alpha))
    return _LIPSCHITZ_CONSTANTS.get(type(module))


def _spectral_norm(matrix: Tensor) -> float:
    return float(torch.linalg.matrix_norm(matrix, 2))

"""The optimizers that ours is compared with. Each is built from a model, a rate and a weight decay."""

from unittest import mock

import torch
from torch import nn


def adamw(model, lr, weight_decay):
    """The fused form, which is PyTorch's fastest on the CPU too."""
    return torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay, fused=True)


class Muon:
    """``torch.optim.Muon`` for matrices and kernels; AdamW for embeddings, the last layer and the rest.

    Its steps are scaled to the size of AdamW's, so that one rate serves both.
    """

    def __init__(self, model, lr, weight_decay):
        tables = [layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)]
        named = dict(model.named_parameters(remove_duplicate=False))  # the last layer may be tied
        weights = [value for name, value in named.items() if value.ndim > 1 and "weight" in name]
        hidden = set(weights[:-1]) - set(tables)
        rest = [value for value in model.parameters() if value not in hidden]
        self.model = model
        self.matrices = {weight: weight.detach().flatten(1) for weight in weights if weight in hidden}
        self.muon = torch.optim.Muon(self.matrices.values(), lr, weight_decay, adjust_lr_fn="match_rms_adamw")
        self.adamw = torch.optim.AdamW(rest, lr, weight_decay=weight_decay, fused=True)
        self.param_groups = self.muon.param_groups + self.adamw.param_groups

    def zero_grad(self):
        self.model.zero_grad()

    def step(self):
        for weight, matrix in self.matrices.items():
            matrix.grad = weight.grad.flatten(1)
        # It orthogonalises in bfloat16, which a CPU without that type emulates slowly. Stay in float32.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            self.muon.step()
        self.adamw.step()


class Soap(torch.optim.Optimizer):
    """SOAP (Vyas et al., 2024, algorithms 3 and 4): Adam in the eigenbasis of Shampoo's factors.

    The betas and the interval are the paper's. A kernel counts as a matrix, a vector gets plain Adam, and
    a side longer than ``widest`` is not rotated, as the paper does for a vocabulary.
    """

    def __init__(self, model, lr, weight_decay, beta=0.95, interval=10, widest=1000):
        super().__init__(model.parameters(), {"lr": lr, "weight_decay": weight_decay})
        self.beta, self.interval, self.widest = beta, interval, widest
        self.steps = 0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for parameter in group["params"]:
            state = self.state[parameter]
            gradient = parameter.grad.reshape(len(parameter), -1)
            if self.steps:  # the first gradient only sets the bases
                direction = self.direction(state, gradient).reshape_as(parameter)
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
            else:
                sides = [
                    side for side in (0, 1) if parameter.ndim > 1 and gradient.shape[side] <= self.widest
                ]
                state["factors"] = {side: gradient.new_zeros(2 * [gradient.shape[side]]) for side in sides}
                state.update(mean=torch.zeros_like(gradient), squares=torch.zeros_like(gradient), bases={})
            self.update_bases(state, gradient)
        self.steps += 1

    def direction(self, state, gradient):
        state["mean"].lerp_(gradient, 1 - self.beta)
        state["squares"].lerp_(rotate(gradient, state["bases"]).square(), 1 - self.beta)
        spread = state["squares"].sqrt().add_(1e-8).mul_((1 - self.beta**self.steps) ** 0.5)
        inverses = {side: basis.T for side, basis in state["bases"].items()}
        return rotate(rotate(state["mean"], state["bases"]) / spread, inverses)

    def update_bases(self, state, gradient):
        for side, factor in state["factors"].items():
            rows = gradient.T if side else gradient
            factor.addmm_(rows, rows.T, beta=self.beta, alpha=1 - self.beta)
            if not self.steps:
                # A shift keeps the eigenvectors. Without it, eigh may fail on a table's many zero rows.
                shifted = factor.double() + 1e-6 * factor.trace() * torch.eye(len(factor))
                state["bases"][side] = torch.linalg.eigh(shifted).eigenvectors.flip(1).to(factor)
            elif self.steps % self.interval == 0:  # a round of power iteration, largest eigenvalue first
                images = factor @ state["bases"][side]
                order = (images * state["bases"][side]).sum(0).argsort(descending=True)
                state["bases"][side] = torch.linalg.qr(images[:, order]).Q
                state["squares"] = state["squares"].index_select(side, order)


def rotate(matrix, bases):
    for side, basis in bases.items():
        matrix = matrix @ basis if side else basis.T @ matrix
    return matrix


RIVALS = {"AdamW": adamw, "Muon": Muon, "SOAP": Soap}

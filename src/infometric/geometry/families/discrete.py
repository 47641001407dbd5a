"""Families over classes and counts."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from infometric.core.errors import DataError, ShapeError, check_count
from infometric.core.numerics import cast_like, to_float64
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.families.classes import ClassCumulants
from infometric.geometry.families.cumulants import Cumulants, scalar
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.softmax import SoftmaxFactor


@dataclass(frozen=True)
class Categorical(ExponentialFamily):
    """One of C classes, from logits or log-probabilities. A logit of ``-inf`` masks its class.

    Outcomes are one-hot vectors; `score` also reads class indices.

    Args:
        dim: The output's axis of classes, such as 1 for a segmentation map ``(B, C, H, W)``.
    """

    dim: int = -1
    event_ndim = 1

    def __post_init__(self) -> None:
        check_count("dim", self.dim, least=-64)

    def log_partition(self, natural: Tensor) -> Tensor:
        return natural.logsumexp(-1)

    def statistic(self, outcome: Tensor) -> Tensor:
        return outcome

    def sample(self, natural: Tensor) -> Tensor:
        classes = torch.multinomial(natural.softmax(-1).reshape(-1, natural.shape[-1]), 1)
        return torch.zeros_like(natural).scatter_(-1, classes.view(*natural.shape[:-1], 1), 1)

    def arrange(self, output: Tensor) -> Tensor:
        if not 0 < abs(self.dim) < output.ndim or output.shape[self.dim] < 2:
            raise ShapeError(
                f"{self!r} needs examples on axis 0 and at least 2 classes on axis {self.dim}, but the "
                f'output\'s shape is {tuple(output.shape)}.\nFor a single logit use "bernoulli", for '
                'regression "gaussian", and for classes on another axis Categorical(dim=...).'
            )
        return output if self.dim == -1 else output.movedim(self.dim, -1)

    def check(self, output: Tensor) -> None:
        if output.amax(-1).mul_(0).sum().item():  # zero unless NaN, and in fewer steps than isfinite
            raise self._invalid("NaN, +inf, or -inf for every class of a position")

    def rank(self, event: torch.Size) -> int:
        return event[0] - 1

    def factor(self, output: Tensor) -> Factor:
        return SoftmaxFactor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        start, end = to_float64(before).log_softmax(-1), to_float64(after).log_softmax(-1)
        return (start.exp() * (start - end)).where(start != -torch.inf, 0).sum(-1)

    def trace(self, output: Tensor) -> Tensor:
        probs = output.softmax(-1)
        largest, top = probs.max(-1, keepdim=True)
        others = probs.scatter_(-1, top, 0)
        return (others * (1 + largest - others)).sum(-1)

    def draw(self, output: Tensor) -> Tensor:
        return self.sample(output)

    def score(self, output: Tensor, outcome: Tensor) -> Tensor:
        probs = output.softmax(-1)
        target = cast_like(outcome, probs) if outcome.shape == output.shape else _one_hot(outcome, probs)
        score = target - probs
        # The likeliest class's 1 - p would round to zero on a confident model; the others' sum does not.
        top = probs.argmax(-1, keepdim=True)
        return score.scatter_(-1, top, -score.scatter_(-1, top, 0).sum(-1, keepdim=True))

    def residual(self, output: Tensor, outcome: Tensor) -> Tensor:
        return self.score(to_float64(output), outcome)

    def cumulants(self, output: Tensor) -> Cumulants:
        """With more than two axes the classes are on ``dim``, as in a model's output; they move last."""
        return super().cumulants(self.arrange(output) if getattr(output, "ndim", 0) > 2 else output)

    def _cumulants(self, output: Tensor) -> Cumulants:
        return ClassCumulants(output)


def _one_hot(labels: Tensor, like: Tensor) -> Tensor:
    (count, classes), labels = like.shape, labels.to(like.device)
    if labels.numel() != count:
        raise ShapeError(
            f"There are {labels.numel()} labels for {count} positions.\n"
            f"Give one class index, or {classes} probabilities, per position."
        )
    index = labels.reshape(count, 1).long()
    wrong = (index < 0) | (index >= classes) | (index != labels.reshape(count, 1))
    if wrong.any():
        raise DataError(
            f"The label {labels.reshape(count, 1)[wrong][0].item()} is not one of the model's {classes} "
            f"classes.\nNumber the classes from 0 to {classes - 1}."
        )
    return torch.zeros_like(like).scatter_(-1, index, 1)


@dataclass(frozen=True)
class Bernoulli(ExponentialFamily):
    """Independent yes-or-no outcomes, from one logit each. A logit of ``-inf`` is a certain no."""

    def log_partition(self, natural: Tensor) -> Tensor:
        return -logsigmoid(-natural)

    def statistic(self, outcome: Tensor) -> Tensor:
        return outcome.where((outcome >= 0) & (outcome <= 1), torch.nan)

    def sample(self, natural: Tensor) -> Tensor:
        return torch.bernoulli(natural.sigmoid())

    def check(self, output: Tensor) -> None:
        if not output.amax() < torch.inf:
            raise self._invalid("NaN or +inf")

    def factor(self, output: Tensor) -> Factor:
        return ExplicitFactor(((logsigmoid(output) + logsigmoid(-output)) / 2).exp()[None])

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return Categorical().divergence(two_classes(before), two_classes(after))

    def _cumulants(self, output: Tensor) -> Cumulants:
        variance = output.sigmoid() * (-output).sigmoid()
        third, fourth = -variance * (output / 2).tanh(), variance * (1 - 6 * variance)
        return scalar(output.sigmoid(), variance, third, fourth)


def two_classes(logits: Tensor) -> Tensor:
    """A Bernoulli's logits as those of the classes no and yes, on a new last axis."""
    return torch.stack([torch.zeros_like(logits), logits], -1)


@dataclass(frozen=True)
class Poisson(ExponentialFamily):
    """Independent counts, from the logarithm of each one's rate."""

    def log_partition(self, natural: Tensor) -> Tensor:
        return natural.exp()

    def statistic(self, outcome: Tensor) -> Tensor:
        return outcome.where(outcome >= 0, torch.nan)

    def sample(self, natural: Tensor) -> Tensor:
        return torch.poisson(natural.exp())

    def factor(self, output: Tensor) -> Factor:
        return ExplicitFactor((output / 2).exp()[None])

    def _cumulants(self, output: Tensor) -> Cumulants:
        rate = output.exp()
        return scalar(rate, rate, rate, rate)

"""The categorical, Bernoulli and Poisson families, with closed forms for their factors and cumulants.

`Family` defines the terms and documents the methods. ``N`` counts *positions*, such as examples or tokens,
each of which has a distribution of its own.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from infometric.core.errors import DataError, ShapeError, check_count
from infometric.core.numerics import cast_like, to_float64
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.families.base import ValidatedFamily
from infometric.geometry.families.categorical_cumulants import CategoricalCumulants
from infometric.geometry.families.cumulants import Cumulants
from infometric.geometry.families.explicit_cumulants import scalar_cumulants
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.geometry.softmax import SoftmaxFactor


class _DefaultAxis(int):
    """An axis that the user did not choose."""


_LAST_AXIS = _DefaultAxis(-1)


@dataclass(frozen=True)
class Categorical(ValidatedFamily, ExponentialFamily):
    """One of C classes at each position, such as a token: the likelihood of the cross-entropy loss.

    The model outputs logits or log-probabilities, and a logit of ``-inf`` masks its class. With
    ``p = softmax(logits)``, the Fisher information with respect to the logits is ``diag(p) - p p^T``. Its
    rank is C - 1, so the exact result takes C - 1 backward passes for each position.

    Outcomes are one-hot vectors; `score` also reads class indices. The name ``"categorical"`` means
    ``Categorical()``.

    Args:
        dim: The output's axis of classes, such as 1 for a segmentation map ``(examples, C, H, W)``. If you
            leave it out, an output whose last layer has its channels on another axis is refused.
        validate: Whether to refuse an output that looks like probabilities, or whose labels or log-softmax
            have the classes on another axis.

    Example:
        Two equally likely classes have the information ``[[1/4, -1/4], [-1/4, 1/4]]``:

        >>> Categorical().trace(torch.zeros(1, 2))
        tensor([0.5000])
    """

    dim: int = _LAST_AXIS
    has_explicit_dim: bool = field(default=False, init=False, repr=False, compare=False)
    event_ndim = 1

    def __post_init__(self) -> None:
        check_count("dim", self.dim, least=-64)  # an integer; `arrange` checks it against the output's axes
        object.__setattr__(self, "has_explicit_dim", self.dim is not _LAST_AXIS)
        if self.dim is _LAST_AXIS:
            object.__setattr__(self, "dim", -1)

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
        # Each position's largest logit must be finite. Times zero it is then 0, and otherwise NaN, which
        # is truthy. That takes fewer kernels than isfinite.
        if output.amax(-1).mul_(0).sum().item():
            raise self._invalid_output("NaN, +inf, or -inf for every class of a position")

    def rank(self, event: torch.Size) -> int:
        return event[0] - 1

    def factor(self, output: Tensor) -> Factor:
        """The factor of ``diag(p) - p p^T`` at logits ``(N, C)``, with the likeliest classes first."""
        return SoftmaxFactor(output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        log_p = to_float64(before).log_softmax(-1)
        log_q = to_float64(after).log_softmax(-1)
        return (log_p.exp() * (log_p - log_q)).where(log_p != -torch.inf, 0).sum(-1)

    def trace(self, output: Tensor) -> Tensor:
        # sum p (1 - p), with the likeliest class's 1 - p taken as the sum of the others, which is accurate.
        probs = output.softmax(-1)
        top_prob, top_class = probs.max(-1, keepdim=True)
        other_probs = probs.scatter_(-1, top_class, 0)
        return (other_probs * (1 + top_prob - other_probs)).sum(-1)

    def draw(self, output: Tensor) -> Tensor:
        return self.sample(output)

    def score(self, output: Tensor, outcome: Tensor) -> Tensor:
        """``one_hot(outcome) - p`` at logits ``(N, C)``, for class indices or probabilities ``(N, C)``."""
        probs = output.softmax(-1)
        target = cast_like(outcome, probs) if outcome.shape == output.shape else _one_hot(outcome, probs)
        score = target - probs

        # The likeliest class's 1 - p would round to zero on a confident model. A score sums to zero, so
        # take that entry from the others.
        top_class = probs.argmax(-1, keepdim=True)
        score.scatter_(-1, top_class, 0)
        return score.scatter_(-1, top_class, -score.sum(-1, keepdim=True))

    def residual(self, output: Tensor, outcome: Tensor) -> Tensor:
        return self.score(to_float64(output), outcome)

    def cumulants(self, output: Tensor) -> Cumulants:
        """The cumulants of the one-hot label, with the classes on the last axis.

        Logits with more than two axes must have their classes on ``dim``, as a model's output does.
        """
        if getattr(output, "ndim", 0) > 2:
            output = self.arrange(output)
        return super().cumulants(output)

    def _cumulants(self, output: Tensor) -> Cumulants:
        return CategoricalCumulants(output)


def _one_hot(labels: Tensor, like: Tensor) -> Tensor:
    """Validate ``N`` class indices, and encode them in the shape ``(N, C)`` and the dtype of ``like``."""
    position_count, class_count = like.shape
    if labels.numel() != position_count:
        raise ShapeError(
            f"There are {labels.numel()} labels for {position_count} positions.\n"
            f"Give one class index, or {class_count} probabilities, per position."
        )

    labels = labels.to(like.device).reshape(position_count, 1)
    indices = labels.long()
    invalid = (indices < 0) | (indices >= class_count) | (indices != labels)
    if invalid.any():
        raise DataError(
            f"The label {labels[invalid][0].item()} is not one of the model's {class_count} "
            f"classes.\nNumber the classes from 0 to {class_count - 1}."
        )
    return torch.zeros_like(like).scatter_(-1, indices, 1)


@dataclass(frozen=True)
class Bernoulli(ValidatedFamily, ExponentialFamily):
    """Independent binary outcomes: the likelihood of binary cross-entropy, also for multi-label problems.

    Each element of the model's output is the logit of one outcome, and ``-inf`` means a certain 0. With
    ``p = sigmoid(logit)``, the Fisher information with respect to the logit is ``p (1 - p)``. The name
    ``"bernoulli"`` means ``Bernoulli()``.

    Args:
        validate: Whether to refuse an output that looks like probabilities, or their logarithms.

    Example:
        >>> Bernoulli().trace(torch.zeros(1))
        tensor([0.2500])
    """

    def log_partition(self, natural: Tensor) -> Tensor:
        return -logsigmoid(-natural)

    def statistic(self, outcome: Tensor) -> Tensor:
        return outcome.where((outcome >= 0) & (outcome <= 1), torch.nan)

    def sample(self, natural: Tensor) -> Tensor:
        return torch.bernoulli(natural.sigmoid())

    def check(self, output: Tensor) -> None:
        if not output.amax() < torch.inf:  # also true for NaN
            raise self._invalid_output("NaN or +inf")

    def factor(self, output: Tensor) -> Factor:
        """The single column ``sqrt(p (1 - p))``, computed from logarithms so that it underflows late."""
        column = ((logsigmoid(output) + logsigmoid(-output)) / 2).exp()
        return ExplicitFactor(column[None])

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return Categorical().divergence(two_class_logits(before), two_class_logits(after))

    def _cumulants(self, output: Tensor) -> Cumulants:
        variance = output.sigmoid() * (-output).sigmoid()
        third = -variance * (output / 2).tanh()  # p (1 - p) (1 - 2 p)
        fourth = variance * (1 - 6 * variance)
        return scalar_cumulants(output.sigmoid(), variance, third, fourth)


def two_class_logits(logits: Tensor) -> Tensor:
    """Rewrite Bernoulli logits ``(...)`` as categorical logits ``(..., 2)`` of the outcomes 0 and 1."""
    return torch.stack([torch.zeros_like(logits), logits], -1)


@dataclass(frozen=True)
class Poisson(ValidatedFamily, ExponentialFamily):
    """Independent counts: the likelihood of ``PoissonNLLLoss(log_input=True)``.

    Each element of the model's output is the logarithm of one count's rate. The Fisher information with
    respect to the log rate is the rate itself. The name ``"poisson"`` means ``Poisson()``.

    Args:
        validate: Whether to refuse an output that looks like rates, and not their logarithms.

    Example:
        >>> Poisson().trace(torch.zeros(1))
        tensor([1.])
    """

    def log_partition(self, natural: Tensor) -> Tensor:
        return natural.exp()

    def statistic(self, outcome: Tensor) -> Tensor:
        return outcome.where(outcome >= 0, torch.nan)

    def sample(self, natural: Tensor) -> Tensor:
        return torch.poisson(natural.exp())

    def factor(self, output: Tensor) -> Factor:
        """The single column ``sqrt(rate)``."""
        return ExplicitFactor((output / 2).exp()[None])

    def _cumulants(self, output: Tensor) -> Cumulants:
        rate = output.exp()
        return scalar_cumulants(rate, rate, rate, rate)

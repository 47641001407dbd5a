"""Both estimators at every label, by enumeration or quadrature. It shares no code with the library."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import distributions as D
from torch import nn

import infometric as im
from tests.oracle import jacobian

F64 = torch.float64


def hermite(mean, std):
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(9))
    return mean + std * nodes, weights / weights.sum()


def counted(distribution, count):
    labels = torch.arange(count, dtype=F64)
    return labels, distribution.log_prob(labels).exp()


def positive(distribution):
    """The trapezoid rule in log y."""
    labels = distribution.mean * torch.arange(-90, 6.5, 0.125, dtype=F64).exp()
    return labels, distribution.log_prob(labels).exp() * labels * 0.125


class Waiting(im.families.ExponentialFamily):
    """A user's scalar family, with a link."""

    def natural(self, output):
        return -output.exp()

    def log_partition(self, natural):
        return -(-natural).log()

    def statistic(self, outcome):
        return outcome

    def sample(self, natural):
        return D.Exponential(-natural).sample()


class Classes(im.families.ExponentialFamily):
    """A user's vector family, whose statistic is redundant."""

    event_ndim = 1

    def log_partition(self, natural):
        return natural.logsumexp(-1)

    def statistic(self, outcome):
        return nn.functional.one_hot(outcome.long(), 3).double()

    def sample(self, natural):
        return D.Categorical(logits=natural).sample()


class Curved(im.families.ExponentialFamily):
    """A user's family with more statistics than outputs: a normal whose mean is its spread."""

    def natural(self, output):
        return torch.stack([(-output).exp(), -(-2 * output).exp() / 2], -1)

    def log_partition(self, natural):
        return -(natural[..., 0] ** 2) / (4 * natural[..., 1]) - (-natural[..., 1]).log() / 2

    def statistic(self, outcome):
        return torch.stack([outcome, outcome**2], -1)

    def sample(self, natural):
        return (1 + torch.randn_like(natural[..., 0])) / natural[..., 0]


@dataclass
class Law:
    family: object
    event: tuple
    distribution: object  # from one position's output
    rule: object  # from the distribution to labels and their probabilities
    statistic: object
    adapt: object = staticmethod(lambda output: output)  # brings any output into the domain

    def outcomes(self, output):
        return self.rule(self.distribution(output.detach()))


def normal_rule(normal):
    return hermite(normal.mean, normal.stddev)


def classes_rule(categorical):
    return counted(categorical, len(categorical.probs))


def one_hot(y):
    return nn.functional.one_hot(y.long()).double()


def itself(y):
    return y[:, None]


def powers(y):
    return torch.stack([y, y**2], -1)


def softmax(o):
    return D.Categorical(logits=o)


families = im.families
LAWS = {
    "categorical": Law(families.Categorical(), (3,), softmax, classes_rule, one_hot),
    "bernoulli": Law(
        families.Bernoulli(), (), lambda o: D.Bernoulli(logits=o), lambda d: counted(d, 2), itself
    ),
    "poisson": Law(families.Poisson(), (), lambda o: D.Poisson(o.exp()), lambda d: counted(d, 70), itself),
    "gaussian": Law(families.Gaussian(0.7), (), lambda o: D.Normal(o, 0.7), normal_rule, itself),
    "natural": Law(
        families.NaturalGaussian(),
        (2,),
        lambda o: D.Normal(-o[0] / (2 * o[1]), (-2 * o[1]).rsqrt()),
        normal_rule,
        powers,
        lambda o: torch.stack([o[..., 0], -o[..., 1].exp()], -1),
    ),
    "heteroscedastic": Law(
        families.HeteroscedasticGaussian(), (2,), lambda o: D.Normal(o[0], o[1].exp()), normal_rule, powers
    ),
    "gamma": Law(
        families.Gamma(),
        (2,),
        lambda o: D.Gamma(*o.exp()),
        positive,
        lambda y: torch.stack([y.log(), y], -1),
        lambda o: o.tanh() / 2 + 0.3,
    ),
    "waiting": Law(Waiting(), (), lambda o: D.Exponential(o.exp()), positive, itself),
    "classes": Law(Classes(), (3,), softmax, classes_rule, one_hot),
    "curved": Law(Curved(), (), lambda o: D.Normal(o.exp(), o.exp()), normal_rule, powers),
}


class Network(nn.Module):
    """A small network with LayerNorm, whose output has ``positions`` positions."""

    def __init__(self, law, positions=1):
        super().__init__()
        self.law, self.shape = law, (positions, *law.event)
        self.stem, self.norm = nn.Linear(1, 3, bias=False), nn.LayerNorm(3, eps=0.1, bias=False)
        self.head = nn.Linear(3, math.prod(self.shape), bias=False)
        self.double()

    def forward(self, x):
        return self.law.adapt(self.head(self.norm(self.stem(x)).tanh()).view(-1, *self.shape))


def derivatives(value, parameters):
    """The gradient and the Hessian of a number."""
    parts = torch.autograd.grad(value, parameters, create_graph=True, materialize_grads=True)
    slope = torch.cat([part.reshape(-1) for part in parts])
    tie = 0 * sum(parameter.sum() for parameter in parameters)
    return slope.detach(), jacobian(slope + tie, parameters)


def at_labels(law, output):
    """Each label's probability, and its log-likelihood's gradient and Hessian in one output."""
    labels, weights = law.outcomes(output)
    copies = output.detach().expand(len(labels), *output.shape).clone().requires_grad_()
    if law.distribution is softmax:
        total = softmax(copies).log_prob(labels).sum()
    else:
        total = law.distribution(copies.movedim(0, -1)).log_prob(labels).sum()
    slopes = torch.autograd.grad(total, copies, create_graph=True)[0].view(len(labels), -1)
    rows = [torch.autograd.grad(column.sum(), copies, retain_graph=True)[0] for column in slopes.T]
    return weights, slopes.detach(), torch.stack(rows, 1).view(len(labels), -1, output.numel())


def enumerate_labels(law, outputs, parameters):
    """For each joint label of outputs ``(T, *event)``: its probability, and both estimators."""
    size = sum(parameter.numel() for parameter in parameters)
    weights, scores, bends = (
        torch.ones(1, dtype=F64),
        torch.zeros(1, size).double(),
        torch.zeros(1, size, size).double(),
    )
    for output in outputs:
        J, H = map(
            torch.stack, zip(*(derivatives(entry, parameters) for entry in output.reshape(-1)), strict=True)
        )
        probs, slopes, hessians = at_labels(law, output)
        weights = torch.outer(weights, probs).flatten()
        scores = (scores[:, None] + slopes @ J).flatten(0, 1)
        bends = (bends[:, None] - J.T @ hessians @ J - torch.einsum("la,aij->lij", slopes, H)).flatten(0, 1)
    return weights, scores[:, :, None] * scores[:, None], bends


def mean(weights, values):
    return torch.tensordot(weights, values, 1)


def covariance(weights, a, b):
    return torch.einsum("l,lij,lkm->ijkm", weights, a - mean(weights, a), b - mean(weights, b))


def entrywise(covariance):
    return torch.einsum("ijij->ij", covariance)


def tables(law, model, inputs):
    """`enumerate_labels` for each input."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [enumerate_labels(law, model(x).reshape(-1, *law.event), parameters) for x in inputs.split(1)]

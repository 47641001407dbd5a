"""With default settings: the fit of targets in other units, beside that of the same targets standardised.

    python -m benchmarks.optimizer.units

The figure is the unexplained share of the held-out signal's variance, as a median over three seeds. With
several outputs it is that of the worst.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import distributions, nn
from torch.nn import functional

import infometric as im

SEEDS, STEPS = range(3), 300
EXAMPLES, HELD_OUT = 5000, 1000


@dataclass
class Case:
    """A network of 6-32-``width`` fits ``scale * signal + shift``, for smooth signals of unit variance.

    Attributes:
        scale: A number, or one for each signal.
        standard: The scale and the shift of the same task in standard units.
        draw: Makes the targets of the signals and the scale.
        predict: Takes the signals from the outputs.
        middle: Builds a layer after the first.
        link: What the model does to the last layer's outputs.
        weighted: Whether the loss sees outputs and targets divided by the scale.
    """

    scale: float | tuple[float, ...] = 1.0
    shift: float = 0.0
    standard: tuple[float, float] = (1.0, 0.0)
    signals: int = 1
    width: int = 1
    family: object = "gaussian"
    loss: Callable = functional.mse_loss
    options: dict = field(default_factory=dict)
    draw: Callable = lambda signals, scale: signals
    predict: Callable = lambda outputs: outputs
    middle: Callable = nn.Identity
    link: Callable = lambda outputs: outputs
    bias: bool = True
    weighted: bool = False
    clip: float | None = None
    batch: int = 64
    accumulation: int = 1

    def standardised(self):
        return replace(self, scale=self.standard[0], shift=self.standard[1])


def first(outputs):
    return outputs[:, :1]


def noisy(signals, scale):
    return signals + 0.1 * scale * torch.randn_like(signals)


def likelihood(distribution, width=2, draw=noisy, predict=first):
    """The fields of a case that is trained by the log loss of ``distribution(*outputs)``."""
    family = im.families.Distribution(lambda outputs: distribution(*outputs.unbind(1)))

    def loss(outputs, targets):
        return -family.function(outputs).log_prob(targets[:, 0]).mean()

    return {"family": family, "loss": loss, "width": width, "draw": draw, "predict": predict}


def crps(outputs, targets):
    return im.losses.gaussian_crps(outputs[:, 0], outputs[:, 1].exp(), targets[:, 0])


def mean_and_class(outputs, targets):
    """A squared error, and the log loss of the second signal's side."""
    sides = (targets[:, 1] > 0).float()
    class_loss = functional.binary_cross_entropy_with_logits(outputs[1], sides)
    return functional.mse_loss(outputs[0], targets[:, 0]) + class_loss


FOUR = {"signals": 4, "width": 4}
SPREAD = {"family": im.families.HeteroscedasticGaussian(), "width": 2, "draw": noisy, "predict": first}
CRPS = SPREAD | {"loss": crps, "options": {"distance": im.distances.Euclidean()}}
NORMAL = likelihood(lambda mean, std: distributions.Normal(mean, std.exp()))
SOFT_NORMAL = likelihood(lambda mean, std: distributions.Normal(mean, functional.softplus(std)))
LAPLACE = likelihood(lambda median, scale: distributions.Laplace(median, scale.exp()))
STUDENT = likelihood(
    lambda mean, scale, df: distributions.StudentT(2 + functional.softplus(df), mean, scale.exp()), width=3
)
LOG_NORMAL = likelihood(
    lambda mean, std: distributions.LogNormal(mean, std.exp()), draw=lambda *pair: noisy(*pair).exp()
)
GAMMA = likelihood(
    lambda shape, rate: distributions.Gamma(shape.exp(), rate.exp()),
    draw=lambda signals, scale: distributions.Gamma(10.0, 10 / signals.exp()).sample(),
    predict=lambda outputs: outputs[:, :1] - outputs[:, 1:],
)
POISSON = {
    "family": "poisson",
    "loss": functional.poisson_nll_loss,
    "draw": lambda signals, scale: torch.poisson(signals.exp()),
}
HEADS = {
    "signals": 2,
    "width": 2,
    "link": lambda outputs: outputs.unbind(1),
    "family": {0: "gaussian", 1: "bernoulli"},
    "loss": mean_and_class,
    "predict": lambda outputs: outputs[0][:, None],
}

CASES = {
    "Times 1,000": Case(1e3, **FOUR),
    "Times 0.001": Case(1e-3, **FOUR),
    "Plus 1,000": Case(1, 1e3, **FOUR),
    "Times 1,000 and times 1, with a weighted loss": Case((1e3, 1), signals=2, width=2, weighted=True),
    "Times 1,000, beside a classifier, with a weighted loss": Case((1e3, 1), weighted=True, **HEADS),
    "Times 1,000, Huber loss": Case(1e3, loss=functional.huber_loss),
    "Plus 1,000, absolute error": Case(1, 1e3, loss=functional.l1_loss),
    "House prices, clipped gradients": Case(1e5, 3e5, clip=1.0),
    "Times 0.001, dropout": Case(1e-3, middle=lambda: nn.Dropout(0.2)),
    "Plus 1,000, batch norm": Case(1, 1e3, middle=lambda: nn.BatchNorm1d(32)),
    "Plus 1,000, eight batches of 2 in a step": Case(1, 1e3, batch=2, accumulation=8),
    "Times 1,000, no bias": Case(1e3, bias=False),
    "Times 1,000, `Gaussian(std=0.01)`": Case(1e3, family=im.families.Gaussian(0.01)),
    "Times 1,000, a loss that ignores the predicted std": Case(
        1e3, **SPREAD, loss=lambda outputs, targets: functional.mse_loss(first(outputs), targets)
    ),
    "Times 0.001, through a factor of 10": Case(1e-3, standard=(10, 0), link=lambda outputs: 10 * outputs),
    "House prices, through a softplus": Case(1e5, 3e5, (1, 3), link=functional.softplus),
    "House prices, through an exponential": Case(1e5, 3e5, (1, 3), link=torch.exp),
    "House prices, CRPS": Case(1e5, 3e5, **CRPS),
    "Times 1,000, `Normal`": Case(1e3, **NORMAL),
    "Times 0.001, `Normal` with a softplus": Case(1e-3, **SOFT_NORMAL),
    "Plus 1,000, `Laplace`": Case(1, 1e3, **LAPLACE),
    "House prices, `StudentT`": Case(1e5, 3e5, **STUDENT),
    "House prices, `LogNormal`": Case(0.5, 12, (0.5, 0), **LOG_NORMAL),
    "Times 1,000, `Gamma`": Case(0.5, 7, (0.5, 0), **GAMMA),
    "Poisson counts of 400,000, and of 7": Case(0.5, 13, (0.5, 2), **POISSON),
}


def unexplained(case, seed, steps=STEPS):
    torch.manual_seed(seed)
    inputs = torch.randn(EXAMPLES, 6)
    signals = (inputs @ torch.randn(6, case.signals) / 2).tanh()
    scale = torch.tensor(case.scale)
    signals = scale * (signals - signals.mean(0)) / signals.std(0) + case.shift
    targets = case.draw(signals, scale)

    model = nn.Sequential(nn.Linear(6, 32), case.middle(), nn.Tanh(), nn.Linear(32, case.width, case.bias))
    model.register_forward_hook(lambda module, arguments, outputs: case.link(outputs))
    optimizer = im.optim.NaturalGradient(model, case.family, **case.options)

    def loss(rows):
        if case.weighted:
            return case.loss(case.link(model.forward(inputs[rows]) / scale), targets[rows] / scale)
        return case.loss(model(inputs[rows]), targets[rows])

    for batches in torch.randint(HELD_OUT, EXAMPLES, (steps, case.accumulation, case.batch)):
        optimizer.zero_grad()
        for rows in batches:
            (loss(rows) / case.accumulation).backward()
            optimizer.observe(inputs[rows])
        if case.clip:
            nn.utils.clip_grad_norm_(model.parameters(), case.clip)
        optimizer.step()

    predictions = case.predict(model.eval()(inputs[:HELD_OUT]))
    signals = signals[:HELD_OUT, : predictions.shape[1]]
    return ((predictions - signals).square().mean(0) / signals.var(0)).max().item()


def main():
    print("| Targets | Unexplained | Standardised |\n|---|--:|--:|")
    for name, case in CASES.items():
        medians = [
            np.median([unexplained(each, seed) for seed in SEEDS]) for each in (case, case.standardised())
        ]
        print(f"| {name} |", *(f"{median:.2g} |" for median in medians), flush=True)


if __name__ == "__main__":
    main()

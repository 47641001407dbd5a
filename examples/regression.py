"""Probabilistic regression on the diabetes data (Efron et al., 2004), by CRPS and by the log loss.

    python -m examples.regression [FOLDER]

The mean and the log standard deviation are linear, and start at zero. A seed is a random split.
"""

from functools import cache, partial

import numpy as np
import torch
from sklearn.datasets import load_diabetes
from torch import nn

import infometric as im
from examples.comparison import band, descend, panels, save, tune

STEPS, TOLERANCE = 40, 1e-6
DAMPINGS = [1e-5, 1e-4, 1e-3]
GRIDS = {"energetic": DAMPINGS, "Fisher": DAMPINGS, "L-BFGS": [5, 20, 100], "Adam": [0.01, 0.03, 0.1]}
LOSSES = {
    "CRPS": lambda output, y: im.losses.gaussian_crps(output[:, 0], output[:, 1].exp(), y),
    "log loss": lambda output, y: nn.functional.gaussian_nll_loss(output[:, 0], y, (2 * output[:, 1]).exp()),
}


@cache
def diabetes(seed=None):
    """Standardised features and targets: all 442, or 342 to train on and 100 held out."""
    table = torch.from_numpy(np.column_stack(load_diabetes(return_X_y=True)))
    table = (table - table.mean(0)) / table.std(0)
    if seed is None:
        return table[:, :-1], table[:, -1]
    parts = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(seed))].split(342)
    return [(part[:, :-1], part[:, -1]) for part in parts]


def make_optimizer(method, model, family, distance, setting):
    if method == "Adam":
        return torch.optim.Adam(model.parameters(), setting)
    if method == "L-BFGS":
        options = {"max_iter": 1, "max_eval": 25, "tolerance_grad": 0, "tolerance_change": 0}
        return torch.optim.LBFGS(
            model.parameters(), history_size=setting, line_search_fn="strong_wolfe", **options
        )
    distance = distance if method == "energetic" else None
    return im.optim.NaturalGradient(model, family, distance=distance, relative_damping=setting)


def fit(score, method, setting, inputs, targets, steps=STEPS):
    """The loss before the first step, and after each."""
    model = nn.Linear(10, 2).double()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    family = im.families.HeteroscedasticGaussian()
    optimizer = make_optimizer(method, model, family, im.distances.Euclidean(), setting)

    def loss():
        return LOSSES[score](model(inputs), targets)

    return np.array([loss().item() for _ in descend(optimizer, inputs, loss, steps)])


@cache
def optimum(score, seed):
    return fit(score, "L-BFGS", 100, *(diabetes() if seed is None else diabetes(seed)[0]), steps=150).min()


def gaps(score, method, setting, seed):
    """The share of the first gap to the lowest loss that is left after each step."""
    excess = fit(score, method, setting, *(diabetes() if seed is None else diabetes(seed)[0])) - optimum(
        score, seed
    )
    return (excess / excess[0]).clip(1e-12)


def steps_needed(curve):
    return int(np.argmax(curve <= TOLERANCE)) if curve.min() <= TOLERANCE else np.inf


def cost(score, method, setting, seed):
    return np.log(gaps(score, method, setting, seed).clip(TOLERANCE)).mean()


if __name__ == "__main__":
    for method in ("energetic", "Fisher"):
        print(f"All the data, defaults: {method} {steps_needed(gaps('CRPS', method, None, None))} steps")
    for axes, score in zip(panels(2, width=4.2), LOSSES, strict=True):
        for method, grid in GRIDS.items():
            setting = tune(partial(cost, score, method), grid, seeds=[100, 101])
            curves = [gaps(score, method, setting, seed) for seed in range(9)]
            steps = sorted(map(steps_needed, curves))
            print(f"{score:8} {method:9} {setting:<6} steps: median {steps[4]}, {steps[0]} to {steps[-1]}")
            band(axes, method, curves)
        axes.set(title=score, xlabel="step", ylabel="gap to the optimum", yscale="log", ylim=(1e-10, 2))
    axes.legend()
    save("regression")

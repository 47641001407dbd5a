"""Ordinal classification by the ranked probability score: the quintile of the diabetes target.

    python -m examples.ordinal [FOLDER]

A seed is a random split and the start of a 10-16-5 tanh network. Each method is tuned for its training loss.
"""

from functools import partial

import numpy as np
import torch
from torch import nn

import infometric as im
from examples.comparison import band, descend, mean_and_stderr, panels, save, tune
from examples.regression import diabetes, make_optimizer

STEPS = 20
ORDINAL = im.distances.Ordinal()
DAMPINGS = [1e-3, 1e-1, 10.0]
GRIDS = {"energetic": DAMPINGS, "Fisher": DAMPINGS, "L-BFGS": [5, 20, 100], "Adam": [0.01, 0.03, 0.1]}


def fit(method, setting, seed):
    """The training and the held-out score at each step, ``(STEPS + 1, 2)``."""
    edges = diabetes()[1].quantile(torch.tensor([0.2, 0.4, 0.6, 0.8], dtype=torch.float64))
    train, held = [
        (inputs, torch.bucketize(targets.contiguous(), edges)) for inputs, targets in diabetes(seed)
    ]
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 5)).double()
    optimizer = make_optimizer(method, model, "categorical", ORDINAL, setting)

    def score(inputs, labels):
        return im.losses.energy_score(model(inputs), labels, ORDINAL)

    steps = descend(optimizer, train[0], partial(score, *train), STEPS)
    return np.array([[score(*train).item(), score(*held).item()] for _ in steps])


def cost(method, setting, seed):
    return fit(method, setting, seed)[10, 0]


if __name__ == "__main__":
    left, right = panels(2, width=4.2)
    for method, grid in GRIDS.items():
        setting = tune(partial(cost, method), grid, seeds=[100, 101])
        curves = np.array([fit(method, setting, seed) for seed in range(10)])
        summary = mean_and_stderr(np.stack([curves[:, 10, 0], curves[:, 10, 1], curves[..., 1].min(1)], 1))
        train, held, best = (f"{mean:.3f} +- {error:.3f}" for mean, error in zip(*summary, strict=True))
        print(f"{method:9} {setting:<6} step 10: training {train}, held out {held}; best held out {best}")
        band(left, method, curves[..., 0])
        band(right, method, curves[..., 1])
    left.set(title="Training", xlabel="step", ylabel="ranked probability score")
    right.set(title="Held out", xlabel="step")
    left.legend()
    save("ordinal")

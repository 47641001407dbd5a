"""What the comparisons of optimizers share: a training step, tuning, and figures."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

IMAGES = Path(__file__).parent / "results" / "images"
COLOURS = {
    "plain": "tab:gray",
    "SGD": "tab:gray",
    "Adam": "tab:green",
    "AdamW": "tab:green",
    "L-BFGS": "tab:purple",
    "Fisher": "tab:blue",
    "KFAC": "tab:blue",
    "default": "tab:cyan",
    "energetic": "tab:red",
    "shuffled": "tab:olive",
    "Newton": "tab:orange",
}


def descend(optimizer, inputs, loss, steps):
    """Take full-batch steps with a closure, and yield before the first and after each."""

    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    yield
    for _ in range(steps):
        if hasattr(optimizer, "observe"):
            optimizer.observe(inputs)
        optimizer.step(closure)
        yield


def tune(cost, grid, seeds):
    """The setting with the lowest mean ``cost(setting, seed)``. Report results on other seeds."""
    means = [np.mean([cost(setting, seed) for seed in seeds]) for setting in grid]
    return grid[np.nanargmin(means)]


def mean_and_stderr(values):
    values = np.asarray(values, dtype=float)
    return values.mean(0), values.std(0, ddof=1) / np.sqrt(len(values))


def panels(count, width=3.8):
    return plt.subplots(1, count, figsize=(width * count, 3.3), layout="constrained", squeeze=False)[1][0]


def band(axes, name, curves, x=None):
    """The median of curves over seeds, between their quartiles."""
    low, middle, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
    x = np.arange(len(middle)) if x is None else x
    axes.plot(x, middle, label=name, color=COLOURS[name])
    axes.fill_between(x, low, high, color=COLOURS[name], alpha=0.2, linewidth=0)


def save(name):
    """Write the figure where its write-up shows it, or into the folder that the command line names."""
    path = Path(sys.argv[1] if len(sys.argv) > 1 else IMAGES) / f"{name}.png"
    plt.savefig(path, dpi=90)
    print(f"Wrote {path}")

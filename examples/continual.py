"""Continual learning: four tasks in a row, each the digits with their pixels in another order.

    python -m examples.continual [FOLDER]

No task's data is seen again. Elastic weight consolidation is set against no penalty, and against one that
holds all weights equally. Each penalty's strength is tuned on another seed.
"""

import copy
from functools import partial

import numpy as np
import torch

import infometric as im
from examples.classifier import SEEDS, TUNING_SEEDS, accuracy, network, plot, report, split, train
from examples.comparison import panels, save, tune

TASKS = 4
STEPS = 150
STRENGTHS = {
    "no penalty": [0],
    "uniform": [0.003, 0.01, 0.03, 0.1],
    "diagonal": [0.3, 1, 3, 10],
    "kfac": [1, 3, 10, 30],
}


def consolidate(method, model, images):
    """A function that gives the penalty for moving the model from where it is now."""
    anchor = copy.deepcopy(model).requires_grad_(False)
    if method == "uniform":
        pairs = list(zip(model.parameters(), anchor.parameters(), strict=True))
        return lambda: sum((now - then).square().sum() for now, then in pairs) / 2
    info = im.fisher(model, images, "categorical", structure=method, batch_size=600)
    return partial(im.ewc_penalty, model, anchor.state_dict(), info)


def learn(method, strength, seed):
    """The test accuracy after each task (rows) on every task (columns)."""
    parts, model, penalties, accuracies = split(seed), network(), [], []
    orders = [torch.randperm(64) for _ in range(TASKS)]
    tasks = [[(images[:, order], labels) for images, labels in parts] for order in orders]
    for training, _ in tasks:
        train(model, training, STEPS, penalty=lambda: strength * sum(penalty() for penalty in penalties))
        accuracies.append([accuracy(model, test) for _, test in tasks])
        if strength:
            penalties.append(consolidate(method, model, training[0]))
    return np.array(accuracies)


def error_at_the_end(method, strength, seed):
    return 100 - learn(method, strength, seed)[-1].mean()


def main():
    runs = {}
    for method, grid in STRENGTHS.items():
        strength = tune(partial(error_at_the_end, method), grid, TUNING_SEEDS)
        runs[f"{method} ({strength})" if strength else method] = np.array(
            [learn(method, strength, s) for s in SEEDS]
        )
    ends = {name: np.stack([r[:, -1].mean(1), r[:, -1, 0], r[:, -1, -1]], 1) for name, r in runs.items()}
    report(["all tasks", "first task", "last task"], ends)
    left, right = panels(2)
    counts = np.arange(1, TASKS + 1)
    common = {"xlabel": "tasks learnt", "xticks": counts}
    seen = {name: np.tril(run).sum(2) / counts for name, run in runs.items()}
    plot(left, counts, seen, title="All tasks so far", ylabel="test accuracy (%)", **common)
    plot(right, counts, {name: run[..., 0] for name, run in runs.items()}, title="The first task", **common)
    left.legend()
    save("continual")


if __name__ == "__main__":
    main()

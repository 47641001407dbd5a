"""With default settings: the fit of targets in other units, of a small fixed std, and of a mean over outputs.

    python -m benchmarks.optimizer.units

The figure is the unexplained share of the held-out targets' variance, as a median over three seeds.
"""

import numpy as np
import torch
from torch.nn import functional

import infometric as im
from benchmarks.optimizer.tasks import Task, generator, network

SEEDS, STEPS = range(3), 300


def regression(scale=1.0, shift=0.0, std=1.0, reduction="sum"):
    """Four smooth functions of six inputs, without noise."""

    def loss(outputs, targets):
        squares = functional.mse_loss(outputs, targets, reduction=reduction)
        return squares / (2 * std**2) / (len(targets) if reduction == "sum" else 1)

    inputs, mixing = torch.randn(5004, 6, generator=generator()).split([5000, 4])
    targets = scale * (inputs @ mixing.T).tanh() + shift
    model = network(6, 32, 4, activation=torch.nn.Tanh)
    return Task(inputs, targets, model, im.families.Gaussian(std), loss, functional.mse_loss)


CASES = {
    "Targets of order 1": {},
    "Times 1,000": {"scale": 1000.0},
    "Times 0.001": {"scale": 0.001},
    "Plus 100": {"shift": 100.0},
    "`Gaussian(std=0.01)`": {"std": 0.01},
    "A mean over the outputs": {"reduction": "mean"},
}


def unexplained(task, seed):
    model = task.start(seed)
    optimizer = im.optim.NaturalGradient(model, task.family)
    for _ in range(STEPS):
        task.step(model, optimizer, task.draw())
    return task.held_out(model) / task.targets[task.held].var(0).mean().item()


def main():
    print("| Case | Unexplained variance |\n|---|---|")
    for name, arguments in CASES.items():
        task = regression(**arguments)
        print(f"| {name} | {np.median([unexplained(task, seed) for seed in SEEDS]):.2g} |", flush=True)


if __name__ == "__main__":
    main()

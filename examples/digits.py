"""The natural gradient against Adam and SGD on real digits, by steps and by CPU time on one thread.

    python -m examples.digits [FOLDER | --tune]

A 784-512-512-10 network trains on 4,000 MNIST digits (LeCun, Cortes and Burges), and 1,000 are held out.
"default" is the optimizer without arguments, and "KFAC" its exact steps in that structure. The rate of each
method but the default is the best of its grid, by training loss after ten epochs on other seeds.
"""

import math
import sys
import time
from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import infometric as im
from benchmarks.workloads import digits, mlp
from examples.comparison import band, panels, save, tune

TRAINING, BATCH = 4000, 256
STEPS = 10 * math.ceil(TRAINING / BATCH)
GRIDS = {"Adam": [0.001, 0.002, 0.004, 0.008], "SGD": [0.05, 0.1, 0.2, 0.4], "KFAC": [0.025, 0.05, 0.1, 0.2]}
TUNED = {"Adam": 0.004, "SGD": 0.2, "KFAC": 0.2}  # what --tune prints
RATES = TUNED | {"default": None}


def train(method, lr, seed):
    """Yield the model after each step, for ever."""
    (images, labels), order = digits(), torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    model = mlp()
    if method == "default":
        optimizer = im.optim.NaturalGradient(model, "categorical")
    elif method == "KFAC":
        optimizer = im.optim.NaturalGradient(model, "categorical", structure="kfac", lr=lr)
    elif method == "Adam":
        optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, fused=True)
    while True:
        for rows in torch.randperm(TRAINING, generator=order).split(BATCH):
            optimizer.zero_grad()
            cross_entropy(model(batch := images[rows]), labels[rows]).backward()
            if isinstance(optimizer, im.optim.NaturalGradient):
                optimizer.observe(batch)
            optimizer.step()
            yield model


@torch.no_grad()
def judge(model):
    """The training loss, and the held-out accuracy."""
    images, labels = digits()
    logits = model(images)
    right = logits[TRAINING:].argmax(1) == labels[TRAINING:]
    return cross_entropy(logits[:TRAINING], labels[:TRAINING]).item(), right.float().mean().item()


def record(method, lr, seed, stops):
    """Seconds of training, the training loss and the held-out accuracy after each number of steps."""
    steps, seconds, rows = train(method, lr, seed), 0.0, []
    for count in np.diff(stops, prepend=0):
        start = time.process_time()
        *_, model = (next(steps) for _ in range(count))
        seconds += time.process_time() - start
        rows.append((seconds, *judge(model)))
    return np.array(rows)


def cost(method, lr, seed):
    try:
        return np.log(record(method, lr, seed, [STEPS])[0, 1])
    except im.NonFiniteError:
        return np.inf


def compare():
    stops, runs = [4, 8, 16, 24, 32, 48, 64, 96, 128, STEPS], {method: [] for method in RATES}
    for method, lr in RATES.items():  # to warm up
        record(method, lr, 0, [2])
    for seed in range(5):
        for method, lr in RATES.items():
            runs[method].append(record(method, lr, seed, stops))
    by_step, by_time, held_out = panels(3)
    for method, rows in runs.items():
        seconds, losses, accuracies = np.moveaxis(rows, 2, 0)
        last = np.median(rows, 0)[-1]
        print(f"{method:7} after {STEPS} steps: {last[0]:.2f} s, loss {last[1]:.2g}, accuracy {last[2]:.1%}")
        band(by_step, method, losses, stops)
        band(by_time, method, losses, np.median(seconds, 0))
        band(held_out, method, 100 * accuracies, stops)
    by_step.set(xlabel="step", ylabel="training loss", yscale="log")
    by_time.set(xlabel="CPU seconds", ylabel="training loss", yscale="log")
    held_out.set(xlabel="step", ylabel="held-out accuracy, %", ylim=(88, 98))
    by_step.legend()
    save("digits")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["--tune"]:
        print({method: tune(partial(cost, method), grid, seeds=[100, 101]) for method, grid in GRIDS.items()})
    else:
        compare()

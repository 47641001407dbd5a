"""A probabilistic forecast trained by CRPS on minibatches: the energetic metric, the Fisher and AdamW.

    python -m examples.forecast [FOLDER]

From a noisy state of the chaotic Lorenz-96 system, a network gives a normal distribution for one of its eight
variables, half a unit of time later. Each method has the same CPU time on one thread. The natural gradients
have their defaults, and AdamW's rate, weight decay and schedule are tuned on other seeds.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

import infometric as im
from benchmarks.optimizer.equal_time import LOOKS, SECONDS, in_turns, training, tune, warm_up
from benchmarks.optimizer.tasks import Task, generator, network, standard
from examples.comparison import band, panels, save

SEEDS = range(5)


def advance(state, steps):
    """Euler's steps of the Lorenz-96 system, with a forcing of 8."""
    for _ in range(steps):
        state = state + 0.005 * ((state.roll(-1, 1) - state.roll(2, 1)) * state.roll(1, 1) - state + 8)
    return state


def crps(outputs, targets):
    mean, log_std = outputs.unbind(1)
    return im.losses.gaussian_crps(mean, log_std.exp(), targets)


def forecast():
    start, noise = torch.randn(2, 30_000, 8, generator=generator())
    state = advance(4 * start, 400)
    observed = standard((state + 0.2 * noise).numpy())
    future = standard(advance(state, 100)[:, 0].numpy())
    model = network(8, 96, 96, 2, activation=nn.SiLU)
    return Task(observed, future, model, im.families.HeteroscedasticGaussian(), crps)


def main():
    torch.set_num_threads(1)
    fisher = forecast()
    energetic = replace(fisher, options={"distance": im.distances.Euclidean()})
    setting = tune("forecast", fisher, "AdamW")
    print(f"AdamW's rate, decay and schedule: {setting}")
    for task in (energetic, fisher):
        warm_up(task)
    rounds = [
        in_turns(training(energetic, seed), training(fisher, seed), training(fisher, seed, "AdamW", setting))
        for seed in SEEDS
    ]

    by_time, by_step = panels(2, width=4.2)
    passed = np.arange(1, LOOKS + 1) / LOOKS
    for method, runs in zip(["energetic", "Fisher", "AdamW"], zip(*rounds, strict=True), strict=True):
        curves = np.array([one.losses for one in runs])
        steps = np.median([one.steps for one in runs])
        low, middle, high = np.quantile(curves[:, -1], [0, 0.5, 1])
        print(f"{method:9} CRPS {middle:.4f} ({low:.4f} to {high:.4f}) after {steps:,.0f} steps")
        band(by_time, method, curves, SECONDS * passed)
        band(by_step, method, curves, steps * passed)
    by_time.set(xlabel="CPU seconds", ylabel="held-out CRPS")
    by_step.set(xlabel="step")
    by_time.legend()
    save("forecast")


if __name__ == "__main__":
    main()

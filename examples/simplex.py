"""The plain, Fisher and energetic directions on a simplex, and what they are worth on ten ordered outcomes.

    python -m examples.simplex [FOLDER]

The loss is half the squared energy distance to a target distribution. Nothing is tuned.
"""

import numpy as np
import torch
from torch import nn

import infometric as im
from examples.comparison import COLOURS, band, descend, panels, save

ONE = torch.ones(1, 1, dtype=torch.float64)
ORDINAL = im.distances.Ordinal()
CORNERS = np.array([[0, 0], [0.5, 0.75**0.5], [1, 0]])
STEPS, TOLERANCE = 200, 1e-6


def distribution(logits):
    """A model of one distribution: its weights are the logits."""
    model = nn.Linear(1, len(logits), bias=False).double()
    model.weight.data = logits.double()[:, None].clone()
    return model


def path(method, start, target, steps=120):
    """Short steps along one direction, each of the same length on the simplex."""
    model, points = distribution(start.log()), [start]
    options = {"structure": "dense", "estimator": im.Exact()}
    while len(points) < steps and (points[-1] - target).norm() > 0.015:
        (direction,) = torch.autograd.grad(
            im.losses.energy_score(model(ONE), target[None], ORDINAL), model.weight
        )
        if method == "Fisher":
            direction = im.optim.natural_direction(
                im.fisher(model, ONE, "categorical", **options), direction, relative_damping=0
            )
        if method == "energetic":
            info = im.energetic(model, ONE, "categorical", distance=ORDINAL, **options)
            direction = im.optim.natural_direction(info, direction, relative_damping=0)
        change = points[-1] * (direction[:, 0] - points[-1] @ direction[:, 0])
        model.weight.data -= 0.015 * direction / change.norm()
        points.append(model(ONE)[0].softmax(0).detach())
    return torch.stack(points).numpy()


def fit(method, seed, steps=STEPS):
    """The loss over its first value at each step, from a uniform start until it is below the tolerance."""
    random = torch.Generator().manual_seed(seed)
    target = torch.randn(1, 10, generator=random, dtype=torch.float64).softmax(1)
    shuffled = im.distances.Ordinal(torch.randperm(10, generator=random))
    model = distribution(torch.zeros(10))
    distance = {"Fisher": None, "energetic": ORDINAL, "shuffled": shuffled}[method]
    optimizer = im.optim.NaturalGradient(model, "categorical", distance=distance)

    def loss():
        return im.losses.energy_score(model(ONE), target, ORDINAL)

    losses = []
    for _ in descend(optimizer, ONE, loss, steps):
        losses.append(loss().item())
        if losses[-1] <= TOLERANCE * losses[0]:
            break
    return np.array(losses) / losses[0]


def draw_paths(axes):
    target = torch.tensor([0.1, 0.3, 0.6], dtype=torch.float64)
    starts = torch.tensor([[0.85, 0.05, 0.1], [0.1, 0.85, 0.05]], dtype=torch.float64)
    axes.fill(*CORNERS.T, fill=False, linewidth=0.5)
    for method in ("plain", "Fisher", "energetic"):
        for number, start in enumerate(starts):
            points = path(method, start, target) @ CORNERS
            axes.plot(*points.T, color=COLOURS[method], label=None if number else method)
    axes.plot(*(starts.numpy() @ CORNERS).T, "ko", *(target.numpy() @ CORNERS), "k*", markersize=7)
    for outcome, corner in enumerate(CORNERS, start=1):
        axes.annotate(outcome, corner, xytext=(-3, 4 if corner[1] else -12), textcoords="offset points")
    axes.set(title="Three ordered outcomes", aspect="equal")
    axes.axis("off")
    axes.legend(loc="upper left", fontsize="small")


def draw_fits(axes):
    for method in ("Fisher", "energetic", "shuffled"):
        curves = [fit(method, seed) for seed in range(10)]
        steps = [len(curve) - 1 for curve in curves]
        unfinished = sum(curve[-1] > TOLERANCE for curve in curves)
        spread = f"{min(steps)} to {max(steps)}"
        print(f"{method:9} median {np.median(steps):g} steps, {spread}; {unfinished} unfinished")
        band(axes, method, [np.pad(curve, (0, STEPS + 1 - len(curve)), "edge") for curve in curves])
    axes.set(title="Ten ordered outcomes", xlabel="step", ylabel="loss over its start", yscale="log")
    axes.set(xscale="symlog", xlim=(0, STEPS), ylim=(TOLERANCE, 1))
    axes.legend()


if __name__ == "__main__":
    left, right = panels(2, width=4.2)
    draw_paths(left)
    draw_fits(right)
    save("simplex")

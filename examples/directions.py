"""Section 5 of Thomas et al. (2016): four fields of directions over a simplex.

    python -m examples.directions [FOLDER]

The parameters (a, b) are the probabilities of the first two of three outcomes. They should maximise -p^T K p.
"""

import numpy as np
import torch
from torch import nn

import infometric as im
from examples.comparison import COLOURS, panels, save

K = torch.tensor([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]], dtype=torch.float64)
OPTIMUM = np.array([2 / 7, 2 / 7])
POINTS = np.array([(a, b) for a in range(1, 12) for b in range(1, 12 - a)]) / 12


def probabilities(point):
    return torch.cat([point, 1 - point.sum(0, keepdim=True)])


def objective(point):
    return -probabilities(point) @ K @ probabilities(point)


class Outcomes(nn.Module):
    def __init__(self, point):
        super().__init__()
        self.point = nn.Parameter(torch.tensor(point, dtype=torch.float64))

    def forward(self, ones):
        return ones * probabilities(self.point).log()


def directions(point, near=0.7):
    """Each method's direction of ascent, if the first two outcomes are ``near`` and the third is 1 away."""
    model, one = Outcomes(point), torch.ones(1, 1, dtype=torch.float64)
    (gradient,) = torch.autograd.grad(objective(model.point), model.point)
    options = {"structure": "dense", "estimator": im.Exact()}
    fisher = im.fisher(model, one, "categorical", **options)
    distance = [[0, near, 1], [near, 0, 1], [1, 1, 0]]
    energetic = im.energetic(model, one, "categorical", distance=distance, **options)
    return {
        "plain": gradient,
        "Fisher": im.optim.natural_direction(fisher, gradient, relative_damping=0),
        "energetic": im.optim.natural_direction(energetic, gradient, relative_damping=0),
        "Newton": -torch.linalg.solve(torch.autograd.functional.hessian(objective, model.point), gradient),
    }


def fields():
    """Each method's directions at `POINTS`, of length 1."""
    found = [directions(point) for point in POINTS]
    return {
        name: np.array([(steps[name] / steps[name].norm()).numpy() for steps in found]) for name in found[0]
    }


def misses(field):
    """The angles between a field and the ways to the optimum, in degrees."""
    return np.abs(np.angle((field @ [1, 1j]) / ((OPTIMUM - POINTS) @ [1, 1j]), deg=True))


def main():
    a, b = np.meshgrid(*[np.linspace(0, 1, 201)] * 2)
    places = np.stack([a, b, 1 - a - b], -1)
    heights = np.ma.masked_where(a + b > 1.001, -((places @ K.numpy()) * places).sum(-1))
    for axes, (name, field) in zip(panels(4, width=3.2), fields().items(), strict=True):
        angles = misses(field)
        print(f"{name:9} misses the optimum by {angles.mean():.1f} degrees, at most {angles.max():.1f}")
        axes.contour(a, b, heights, 12, colors="0.8", linewidths=0.6, linestyles="solid", zorder=0)
        axes.quiver(
            *POINTS.T, *field.T, color=COLOURS[name], angles="xy", scale=16, width=0.007, pivot="middle"
        )
        axes.plot([0, 1], [1, 0], "k", *OPTIMUM, "k*", linewidth=0.6)
        axes.set(title=name, xlabel="a", ylabel="b", aspect="equal")
    save("directions")


if __name__ == "__main__":
    main()

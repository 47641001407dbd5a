"""Section 8 of Thomas et al. (2016): one step of the plain, Fisher and energetic gradients on mountain car.

    python -m examples.mountain_car [FOLDER | --tune]

The metrics are means over the visited states, and two actions are as far apart as their values q there. The
paper does not describe its variant of the task or its q. Here the car starts at -0.5 and holds each action
for 20 ticks, the policy is a softmax of order-3 Fourier features, and q is estimated in one of four ways.
"""

import itertools
import sys
from functools import cache, partial
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

import infometric as im
from examples.comparison import COLOURS, mean_and_stderr, panels, save

CAR = gymnasium.make("MountainCar-v0").unwrapped
START, HOLD, HORIZON, EPISODES = torch.tensor([-0.5, 0.0]), 20, 150, 20_000
MIDDLING, SHARES = -13, [0, 0.5, 1]  # the last start's return, and the starts on the way to it
LENGTHS = 2 ** torch.arange(-1, 7.5, 0.5)  # of a step, in the Fisher norm
DAMPINGS = [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
TUNING, REPORTED = range(100, 104), range(20)
TUNED = {"plain": (None, None), "Fisher": ("Fisher", 1e-2), "energetic": ("table", 1e-4)}  # from --tune


def advance(states, actions, ticks=HOLD):
    """Gymnasium's dynamics for many cars at once: their next states, and whether they have arrived."""
    (position, velocity), push = (
        states.T.clone(memory_format=torch.contiguous_format),
        (actions.to(states) - 1) * CAR.force,
    )
    arrived = torch.zeros(len(states), dtype=torch.bool)
    for _ in range(ticks):
        velocity.add_(push).sub_((3 * position).cos_(), alpha=CAR.gravity).clamp_(
            -CAR.max_speed, CAR.max_speed
        )
        position.add_(velocity).clamp_(CAR.min_position, CAR.max_position)
        velocity *= position > CAR.min_position
        arrived |= position >= CAR.goal_position
    return torch.stack([position, velocity], 1), arrived


@cache
def fewest_actions():
    """Those of the best policy, by trying every sequence."""
    states, arrived, count = START[None], torch.tensor(False), 0
    while not arrived.any():
        states, arrived = advance(states.repeat_interleave(3, 0), torch.arange(3).repeat(len(states)))
        count += 1
    return count


LOW, SPAN = torch.tensor([CAR.min_position, -CAR.max_speed]), torch.tensor([1.7, 2 * CAR.max_speed])


def features(states, order=3):
    frequencies = torch.cartesian_prod(*[torch.arange(order + 1.0)] * 2)
    return ((states - LOW) / SPAN @ (torch.pi * frequencies.T)).cos_()


def cells(states, side):
    """Where the states lie on a square grid."""
    row, column = ((states - LOW) / SPAN * side).long().clamp(0, side - 1).T
    return row * side + column


class Visits(NamedTuple):
    """Every decision: its state, its action, the return from there on, and that of its whole episode."""

    states: Tensor
    actions: Tensor
    remaining: Tensor
    whole: Tensor


def drive(policies, count, seed):
    """The mean returns (0 at best) of policies ``(k, 3, 16)`` on shared random numbers, and the visits."""
    random, cars, trail = torch.Generator().manual_seed(seed), torch.arange(len(policies) * count), []
    states, lengths = START.repeat(len(cars), 1), torch.zeros(len(cars))
    while len(cars) and len(trail) < HORIZON:
        logits = (policies[cars // count] * features(states)[:, None]).sum(2)
        draws = torch.rand(count, 1, generator=random)[cars % count]
        actions = (logits.softmax(1).cumsum(1)[:, :2] < draws).sum(1)
        trail.append((cars, states, actions, lengths[cars]))
        lengths[cars] += 1
        states, arrived = advance(states, actions)
        cars, states = cars[~arrived], states[~arrived]
    cars, states, actions, times = map(torch.cat, zip(*trail, strict=True))
    visits = Visits(states, actions, times - lengths[cars], -lengths[cars])
    return fewest_actions() - lengths.view(-1, count).mean(1), visits


def q_by_regression(order, policy, visits):
    """Least squares on Fourier features, for each action."""
    basis, weights = features(visits.states, order), []
    for action in range(3):
        design = basis[visits.actions == action].double()
        targets = visits.remaining[visits.actions == action].double()
        ridge = 1e-3 * torch.eye(design.shape[1])
        weights.append(torch.linalg.solve(design.T @ design + ridge, design.T @ targets))
    return basis @ torch.stack(weights, 1).float()


def q_by_table(policy, visits, side=24):
    """The mean return after each action in each cell. One that was never tried there gets the cell's mean."""
    places = cells(visits.states, side)
    sums, counts = (
        torch.bincount(3 * places + visits.actions, weights, 3 * side**2).view(-1, 3)
        for weights in (visits.remaining, None)
    )
    return torch.where(counts > 0, sums / counts, (sums.sum(1) / counts.sum(1))[:, None])[places]


def q_by_simulator(policy, visits, side=200):
    """Evaluate the policy on a fine grid, with the true dynamics."""
    centres = LOW + SPAN * (torch.cartesian_prod(*[torch.arange(side)] * 2) + 0.5) / side
    following, arrived = advance(centres.repeat_interleave(3, 0), torch.arange(3).repeat(side**2))
    probs, places, q = (
        (features(centres) @ policy.T).softmax(1),
        cells(following, side),
        torch.zeros(side**2, 3),
    )
    for _ in range(HORIZON):
        q = ((probs * q).sum(1)[places] * ~arrived - 1).view(-1, 3)
    return q[cells(visits.states, side)]


ESTIMATES = {
    "linear": partial(q_by_regression, 3),
    "order 7": partial(q_by_regression, 7),
    "table": q_by_table,
    "simulator": q_by_simulator,
}


def reinforce(policy, visits):
    """The gradient of the return up to a factor, with the mean return for a baseline."""
    basis = features(visits.states)
    scores = nn.functional.one_hot(visits.actions, 3) - (basis @ policy.T).softmax(1)
    baseline = visits.whole[visits.whole == visits.remaining].mean()
    return (scores * (visits.whole - baseline)[:, None]).T @ basis


@cache
def middling(seed):
    """The first policy with a middling return on the way of short, plain gradient steps."""
    policy, keys = torch.zeros(3, 16), itertools.count(1000 * seed + 10)
    while True:
        mean, visits = drive(policy[None], 1000, next(keys))
        if mean >= MIDDLING:
            return policy
        policy = policy + 0.15 * (gradient := reinforce(policy, visits)) / gradient.norm()


def metric(name, policy, visits):
    """The Fisher, or the energetic information with one of the `ESTIMATES`."""
    model, inputs = nn.Linear(16, 3, bias=False), features(visits.states).double()
    model.weight.data = policy.double()
    options = {"structure": "dense", "estimator": im.Exact(), "error": None, "progress": False}
    if name == "Fisher":
        return im.fisher(model, inputs.split(50_000), "categorical", **options)
    values = ESTIMATES[name](policy, visits)
    batches = [{"input": x, "q": q} for x, q in zip(inputs.split(50_000), values.split(50_000), strict=True)]
    return im.energetic(
        model, batches, "categorical", distance=im.distances.Ordinal(lambda batch: batch["q"]), **options
    )


def trial(settings, share, seed, episodes=EPISODES):
    """The return at the start, then after one step with each metric and damping, on fresh episodes."""
    policy = share * middling(seed)
    _, visits = drive(policy[None], episodes, 1000 * seed)
    gradient, of = (
        reinforce(policy, visits).double().flatten(),
        cache(lambda name: metric(name, policy, visits)),
    )
    found = [
        im.optim.natural_direction(of(name), gradient, relative_damping=damping) if name else gradient
        for name, damping in settings
    ]
    units = torch.stack([step / of("Fisher").quadratic(step).sqrt() for step in found]).float()
    tried = policy + (LENGTHS[:, None] * units[:, None]).unflatten(2, (3, 16))
    best = drive(tried.flatten(0, 1), 200, 1000 * seed + 1)[0].view(len(settings), -1).argmax(1)
    ends = tried[torch.arange(len(settings)), best]
    return drive(torch.cat([policy[None], ends]), 2000, 1000 * seed + 2)[0].numpy()


def tune():
    """Print each setting's mean return from the first and the last start, and the best of each metric."""
    settings = list(itertools.product(["Fisher", *ESTIMATES], DAMPINGS))
    returns = np.mean([trial(settings, share, seed)[1:] for share in (0, 1) for seed in TUNING], 0)
    for name, row in zip(["Fisher", *ESTIMATES], returns.reshape(-1, len(DAMPINGS)), strict=True):
        print(f"| {name} |", *(f"{mean:.2f} |" for mean in row))
    ranked = [settings[index] for index in np.argsort(-returns)]
    for names in (["Fisher"], ESTIMATES.keys() - {"simulator"}):  # which knows more than the episodes show
        print("Best:", next(setting for setting in ranked if setting[0] in names))


def main():
    returns = np.array([[trial(list(TUNED.values()), share, seed) for share in SHARES] for seed in REPORTED])
    gains = returns[..., 3:] - returns[..., 2:3]
    means, errors = mean_and_stderr(np.concatenate([returns, gains], 2))
    print("| Start |", *(f"{name} |" for name in TUNED), "energetic less Fisher |")
    for row in zip(means, errors, strict=True):
        print("|", *(f"{mean:.2f} ± {error:.2f} |" for mean, error in zip(*row, strict=True)))
    (axes,) = panels(1, width=4.6)
    for column, name in enumerate(TUNED, 1):
        axes.errorbar(
            means[:, 0],
            means[:, column],
            errors[:, column],
            label=name,
            color=COLOURS[name],
            marker="o",
            capsize=2,
        )
    axes.set(xlabel="return before the step", ylabel="return after it")
    axes.legend()
    save("mountain_car")


if __name__ == "__main__":
    tune() if sys.argv[1:] == ["--tune"] else main()

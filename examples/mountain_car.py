"""Policy gradients on Gymnasium's mountain car: the plain, Fisher, energetic and blended directions.

    python -m examples.mountain_car [FOLDER]

The design is inspired by Thomas et al. (2016), and does not follow their protocol.
The policy is a softmax of order-3 Fourier features, and repeats each action. An outcome is a whole
episode, and the distance between two is the Euclidean one between their mean features.
"""

import itertools
from dataclasses import dataclass
from functools import cache, partial

import gymnasium
import numpy as np
import torch

import infometric as im
from examples.comparison import COLOURS, band, mean_and_stderr, panels, save, tune

HORIZON = 1000
CAR = gymnasium.make("MountainCar-v0").unwrapped
FREQUENCIES = np.pi * np.array(list(itertools.product(range(4), repeat=2))).T
METHODS = ["plain", "Fisher", "energetic", "blend"]
DAMPINGS = [0.003, 0.1, 3.0]
LENGTHS = np.array([1.0, 2, 4, 8, 16, 32])  # of a step, in the Fisher norm
TUNING, REPORTED = range(100, 103), range(10)


def advance(position, velocity, action):
    """Gymnasium's dynamics for many cars at once, which `check_dynamics` holds to the original."""
    velocity = velocity + (action - 1) * CAR.force - np.cos(3 * position) * CAR.gravity
    velocity = np.minimum(np.maximum(velocity, -CAR.max_speed), CAR.max_speed)
    position = np.minimum(np.maximum(position + velocity, CAR.min_position), CAR.max_position)
    velocity[position == CAR.min_position] = 0
    return position, velocity, (position >= CAR.goal_position) & (velocity >= CAR.goal_velocity)


def check_dynamics():
    for seed in range(3):
        CAR.reset(seed=seed)
        position, velocity = np.array(CAR.state, dtype=float)[:, None]
        done = False
        while not done:
            action = 2 * int(velocity[0] > 0)
            state, _, done, _, _ = CAR.step(action)
            position, velocity, arrived = advance(position, velocity, action)
            np.testing.assert_allclose([*position, *velocity, *arrived], [*state, done], atol=1e-6)


@dataclass
class Episodes:
    lengths: np.ndarray
    scores: np.ndarray
    features: np.ndarray


def drive(policies, count, repeat, seed):
    """Run ``count`` episodes of each of the policies ``(k, 16, 3)``, all on the same random numbers."""
    random, total = np.random.default_rng(seed), len(policies) * count
    cars, position = np.arange(total), np.tile(random.uniform(-0.6, -0.4, count), len(policies))
    velocity, lengths = np.zeros(total), np.full(total, HORIZON)
    scores, visited = np.zeros((count, 16, 3)), np.zeros((count, 16))
    for time in range(0, HORIZON, repeat):
        state = np.stack([(position - CAR.min_position) / 1.8, (velocity / CAR.max_speed + 1) / 2], 1)
        features = torch.from_numpy(state @ FREQUENCIES).cos().numpy()
        logits = (features @ policies)[cars // count, np.arange(len(cars))]
        probs = torch.from_numpy(logits).softmax(1).numpy()
        action = (probs.cumsum(1)[:, :2] < random.random(count)[cars % count, None]).sum(1)
        if len(policies) == 1:  # a linear softmax has its scores in closed form
            scores[cars] += features[:, :, None] * (np.eye(3)[action] - probs)[:, None]
            visited[cars] += features
        running = np.ones(len(cars), dtype=bool)
        for tick in range(1, repeat + 1):
            position, velocity, arrived = advance(position, velocity, action)
            lengths[cars[arrived & running]] = time + tick
            running &= ~arrived
        cars, position, velocity = cars[running], position[running], velocity[running]
        if not len(cars):
            break
    return Episodes(lengths.reshape(-1, count), scores.reshape(count, -1), visited / visited[:, :1].clip(1))


def directions(episodes):
    """A function from a method and a damping to its direction, which has length 1 in the Fisher norm."""
    lengths, scores, features = map(
        torch.from_numpy, (episodes.lengths[0], episodes.scores, episodes.features)
    )
    gradient = (lengths - lengths.double().mean()) @ scores / len(scores)
    fisher = im.from_scores(scores)
    energetic = im.from_scores(
        scores, torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
    )
    blend = fisher / (fisher.trace() or 1) + energetic / (energetic.trace() or 1)
    metrics = {"Fisher": fisher, "energetic": energetic, "blend": blend}

    def direction(method, damping):
        found = gradient
        if method != "plain" and gradient.any():  # a policy that never arrives has no gradient
            found = im.optim.natural_direction(metrics[method], gradient, relative_damping=damping)
        return (found / fisher.quadratic(found).sqrt().clamp_min(1e-30)).view(16, 3).numpy()

    return direction


def learn(method, setting, seed, repeat=20, steps=12):
    """Steps of a fixed length from 100 episodes each. Returns the mean lengths, and the last policy."""
    (damping, length), policy, curve = setting, np.zeros((16, 3)), []
    for step in range(steps):
        episodes = drive(policy[None], 100, repeat, (seed, step))
        curve.append(episodes.lengths.mean())
        policy = policy - length * directions(episodes)(method, damping)
    return curve, policy


def one_step(repeat, progress, count):
    """Each method's episode length after one line-searched step, on every reported seed."""

    @cache
    def start(seed):
        policy = (
            progress * learn("plain", (None, 1.0), seed, repeat, steps=8)[1]
            if progress
            else np.zeros((16, 3))
        )
        return policy, directions(drive(policy[None], count, repeat, (seed, 1000)))

    def search(method, damping, seed):
        policy, direction = start(seed)
        trials = policy - LENGTHS[:, None, None] * direction(method, damping)
        means = drive(trials, 200, repeat, (seed, 1001)).lengths.mean(1)
        return means.min(), trials[means.argmin()]

    dampings = {
        method: tune(lambda damping, seed, method=method: search(method, damping, seed)[0], DAMPINGS, TUNING)
        for method in METHODS[1:]
    }
    results = []
    for seed in REPORTED:  # judged on fresh episodes
        policies = [start(seed)[0], *(search(method, dampings.get(method), seed)[1] for method in METHODS)]
        results.append(drive(np.stack(policies), 500, repeat, (seed, 1002)).lengths.mean(1))
    return np.array(results)


def compare_steps(axes, repeat, count):
    progresses, ratios = [0, 0.5, 1], []
    for progress in progresses:
        results = one_step(repeat, progress, count)
        ratios.append(mean_and_stderr(100 * (results[:, 1:] / results[:, 2:3] - 1)))
        lengths = " ".join(f"{mean:9.0f}" for mean in results.mean(0))
        gaps = "  ".join(f"{mean:+5.1f}% +- {error:.1f}" for mean, error in np.transpose(ratios[-1])[2:])
        print(f"{repeat:6} {count:8} {progress:8} {lengths}  {gaps}", flush=True)
    for method, (mean, error) in zip(METHODS, np.transpose(ratios, (2, 1, 0)), strict=True):
        axes.errorbar(progresses, mean, error, label=method, color=COLOURS[method], marker="o", capsize=2)
    axes.set(title=f"One step: {count:,} episodes, repeat {repeat}", ylabel="length over Fisher's, %")
    axes.set(xlabel="from random (0) to part-trained (1)")


def compare_learning(axes):
    def cost(method, setting, seed):
        return np.mean(learn(method, setting, seed)[0])

    for method in METHODS:  # six settings each
        grid = list(
            itertools.product([None], (LENGTHS / 4).tolist())
            if method == "plain"
            else itertools.product(DAMPINGS, [2, 4])
        )
        setting = tune(partial(cost, method), grid, TUNING[:2])
        curves = np.array([learn(method, setting, seed)[0] for seed in REPORTED])
        whole, last = mean_and_stderr(curves.mean(1)), mean_and_stderr(curves[:, -1])
        print(f"{method:9} {setting}:", "mean {:.0f} +- {:.0f}, last {:.0f} +- {:.0f}".format(*whole, *last))
        band(axes, method, curves)
    axes.set(title="Learning: 100 episodes, repeat 20", xlabel="step", ylabel="episode length")
    axes.legend()


def main():
    check_dynamics()
    *single, curves = panels(4, width=3.4)
    print(
        "repeat episodes progress",
        *(f"{name:>9}" for name in ["before", *METHODS]),
        " energetic and blend over Fisher",
    )
    for axes, (repeat, count) in zip(single, [(20, 2000), (20, 100), (8, 2000)], strict=True):
        compare_steps(axes, repeat, count)
    compare_learning(curves)
    save("mountain_car")


if __name__ == "__main__":
    main()

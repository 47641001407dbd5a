"""Trust-region policy optimization (Schulman et al., 2015) on a Gymnasium task, with either metric.

    python -m examples.trust_region [FOLDER]

The energetic metric takes two actions to be as far apart as a critic's values of them (Thomas et al., 2016).
The values are scaled to a mean range of 1. Then one bound serves both metrics: for two equally likely
actions, a small step's squared energy distance equals its KL divergence.
"""

import gymnasium
import numpy as np
import torch
from torch import nn

import infometric as im
from examples.comparison import band, mean_and_stderr, panels, save

EPISODES, DISCOUNT, BOUND = 64, 0.98, 0.01
DISTANCES = {"Fisher": None, "energetic": im.distances.Ordinal(lambda batch: batch["values"])}


def trust_region(policy, distance):
    return im.optim.NaturalGradient(
        policy,
        "categorical",
        distance=distance,
        forward=lambda model, batch: model(batch["states"]),
        structure="dense",
        lr=1e3,  # so that the trust region sets the length
        max_divergence=BOUND,
    )


@torch.no_grad()
def play(tasks, policy):
    """One episode of each task: the states, actions and discounted returns, and the mean total reward."""
    states, running, steps = tasks.reset()[0], np.ones(tasks.num_envs, dtype=bool), []
    while running.any():
        actions = torch.multinomial(policy(torch.from_numpy(states)).softmax(1), 1)[:, 0].numpy()
        following, rewards, ended, cut, _ = tasks.step(actions)
        steps.append((states, actions, rewards * running, running))
        states, running = following, running & ~(ended | cut)
    states, actions, rewards, running = (
        torch.from_numpy(np.stack(part)) for part in zip(*steps, strict=True)
    )
    returns = (1 - DISCOUNT) * rewards.float()
    for time in reversed(range(len(returns) - 1)):
        returns[time] += DISCOUNT * returns[time + 1]
    return states[running], actions[running, None], returns[running, None], float(rewards.sum(0).mean())


def improve(optimizer, policy, states, actions, returns, values):
    """One step, as long as the trust region and the surrogate loss allow."""
    before = policy(states).softmax(1).detach()
    advantages = returns - (before * values).sum(1, keepdim=True)

    def closure():
        optimizer.zero_grad()
        ratios = policy(states).softmax(1).gather(1, actions) / before.gather(1, actions)
        loss = -(ratios * (advantages - advantages.mean())).mean()
        loss.backward()
        return loss

    optimizer.observe({"states": states, "values": values / (values.amax(1) - values.amin(1)).mean()})
    optimizer.step(closure)


def train(distance, seed, rounds, name="CartPole-v1"):
    """Yield the mean total reward of each round's episodes."""
    torch.manual_seed(seed)
    tasks = gymnasium.make_vec(name, EPISODES)
    tasks.reset(seed=seed)
    (inputs,), choices = tasks.single_observation_space.shape, tasks.single_action_space.n
    policy, critic = (
        nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, choices)) for _ in range(2)
    )
    fitter = torch.optim.Adam(critic.parameters(), 0.01)
    optimizer = trust_region(policy, distance)
    for _ in range(rounds):
        states, actions, returns, reward = play(tasks, policy)
        for rows in torch.randint(len(states), (30, 256)):
            fitter.zero_grad()
            nn.functional.mse_loss(critic(states[rows]).gather(1, actions[rows]), returns[rows]).backward()
            fitter.step()
        improve(optimizer, policy, states, actions, returns, critic(states).detach())
        yield reward


def main():
    (axes,) = panels(1, width=4.2)
    for name, distance in DISTANCES.items():
        curves = np.array([list(train(distance, seed, 16)) for seed in range(3)])
        for label, rounds in (("all rounds", curves), ("the last five", curves[:, -5:])):
            mean, error = mean_and_stderr(rounds.mean(1))
            print(f"{name:9} mean reward over {label}: {mean:.0f} +- {error:.0f}")
        band(axes, name, curves)
    axes.set(title="CartPole-v1", xlabel=f"rounds of {EPISODES} episodes", ylabel="total reward")
    axes.legend()
    save("trust_region")


if __name__ == "__main__":
    main()

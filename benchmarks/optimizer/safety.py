"""With default settings: the largest KL divergence of a step, and the largest rise of the held-out loss.

    python -m benchmarks.optimizer.safety

The divergences are those of torch.distributions, not the optimizer's own.
"""

import numpy as np
import torch
from torch import distributions

import infometric as im
from benchmarks.optimizer import tasks

SEEDS, STEPS = range(8), 300
PREDICTIONS = {
    tasks.counts: lambda outputs: distributions.Poisson(outputs.exp()),
    tasks.heteroscedastic: lambda outputs: distributions.Normal(outputs[:, 0], outputs[:, 1].exp()),
    tasks.classifier: lambda outputs: distributions.Categorical(logits=outputs),
    tasks.policy: lambda outputs: distributions.Categorical(logits=outputs),
}


def run(task, prediction, seed, steps=STEPS):
    """For each step: its divergence on its batch and on the held-out examples, and the held-out loss."""
    model, rows = task.start(seed), []
    optimizer = im.optim.NaturalGradient(model, task.family)

    @torch.no_grad()
    def predict(batch):
        return [prediction(model(task.inputs[rows]).double()) for rows in (batch, task.held)]

    for _ in range(steps):
        before = predict(batch := task.draw())
        task.step(model, optimizer, batch)
        moved = [
            distributions.kl_divergence(*pair).mean().item()
            for pair in zip(before, predict(batch), strict=True)
        ]
        rows.append((*moved, task.held_out(model)))
    return np.array(rows).T


def main():
    print("| Task | KL, batch | KL, held out | Largest rise | First loss | Last loss |\n" + "|---" * 6 + "|")
    for make, prediction in PREDICTIONS.items():
        task = make()
        batch, held, losses = np.stack([run(task, prediction, seed) for seed in SEEDS], 1)
        rise = (losses - np.minimum.accumulate(losses, 1)).max()
        figures = batch.max(), held.max(), rise, *np.median(losses[:, [0, -1]], 0)
        print(f"| {make.__name__} |", *(f"{figure:.2f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()

"""A Laplace approximation's calibration against the point estimate, on clean and on noisy digits.

    python -m examples.laplace [FOLDER]

The posterior is normal around the trained weights, with the precision (examples x Fisher + prior Id).
`im.laplace` predicts with the network linearised in its weights (Immer, Korzepa and Bauer, 2021). The prior
is chosen by the likelihood of 200 clean digits that are held out, or by the marginal likelihood.
"""

import numpy as np
import torch

import infometric as im
from examples.classifier import SEEDS, network, plot, report, split, train
from examples.comparison import panels, save

STEPS = 400
NOISES = [0, 0.2, 0.4, 0.6]  # standard deviations, for pixels between 0 and 1
HELD_OUT = 200


def posteriors(model, images, held_out):
    """For each method, a function from images to probabilities."""

    def method(**options):
        posterior = im.laplace(model, [images], "categorical", **options)
        return lambda images: posterior.predict(images).probs

    methods = {"point estimate": lambda images: model(images).softmax(-1)}
    for structure in ("diagonal", "kfac", "ekfac"):
        methods[structure] = method(structure=structure, validation=[held_out])
    return methods | {"ekfac, marginal likelihood": method(prior="evidence")}


def judge(probabilities, labels):
    """The negative log-likelihood, the expected calibration error over ten bins, and the accuracy."""
    confidence, choice = probabilities.max(1)
    right = (choice == labels).float()
    gaps = torch.bincount((10 * confidence).long().clamp_max(9), right - confidence)
    loss = torch.nn.functional.nll_loss(probabilities.clamp_min(1e-30).log(), labels)
    return loss.item(), gaps.abs().sum().item() / len(labels), right.mean().item()


def trial(seed):
    """For each method, what `judge` gives at each level of noise."""
    training, (images, labels) = split(seed)
    held_out, training = [part[:HELD_OUT] for part in training], [part[HELD_OUT:] for part in training]
    model = train(network(), training, STEPS)
    noisy = [(images + noise * torch.randn_like(images)).clamp(0, 1) for noise in NOISES]
    methods = posteriors(model, training[0], held_out)
    with torch.no_grad():
        return {name: [judge(method(x), labels) for x in noisy] for name, method in methods.items()}


def main():
    trials = [trial(seed) for seed in SEEDS]
    titles = ["Negative log-likelihood", "Expected calibration error", "Accuracy"]
    panes = panels(3, width=3.4)
    for number, (axes, title) in enumerate(zip(panes, titles, strict=True)):
        results = {method: np.array([t[method] for t in trials])[..., number] for method in trials[0]}
        print(f"\n{title}")
        report([f"noise {noise}" for noise in NOISES], results, digits=3)
        plot(axes, NOISES, results, title=title, xlabel="noise on the test digits")
    panes[0].legend(fontsize="small")
    save("laplace")


if __name__ == "__main__":
    main()

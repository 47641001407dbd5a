"""A Laplace approximation's calibration against the point estimate, on clean and on noisy digits.

    python -m examples.laplace [FOLDER]

The posterior is normal around the trained weights, with the precision (examples x Fisher + prior Id).
Predictions average the network, linearised in its weights, over draws (Immer, Korzepa and Bauer, 2021). The
prior is chosen by the likelihood of 200 clean digits that are held out, or by the marginal likelihood.
"""

from functools import partial

import numpy as np
import torch
from torch.func import functional_call, jvp, vmap
from torch.nn.utils import parameters_to_vector

import infometric as im
from examples.classifier import SEEDS, network, plot, report, split, train
from examples.comparison import panels, save

STEPS = 400
DRAWS = 100
NOISES = [0, 0.2, 0.4, 0.6]  # standard deviations, for pixels between 0 and 1
PRIORS = np.logspace(-1, 3, 9)
HELD_OUT = 200


def predict(model, curvature, prior, images):
    """The posterior's probabilities."""
    draws = curvature.layout.unflatten(curvature.sample(DRAWS, damping=prior))
    weights = dict(model.named_parameters())

    def logits(draw):
        return sum(jvp(lambda weights: functional_call(model, weights, images), (weights,), (draw,)))

    return vmap(logits)(draws).softmax(-1).mean(0)


def evidence(model, curvature, prior):
    """Twice the log marginal likelihood, less what does not depend on the prior."""
    length = parameters_to_vector(model.parameters()).square().sum().item()
    return curvature.layout.size * np.log(prior) - prior * length - curvature.logdet(damping=prior)


@torch.no_grad()
def posteriors(model, images, held_out):
    """For each method, a function from images to probabilities."""

    def loss(curvature, prior):
        return judge(predict(model, curvature, prior, held_out[0]), held_out[1])[0]

    methods = {"point estimate": lambda images: model(images).softmax(-1)}
    for structure in ("diagonal", "kfac", "ekfac"):
        curvature = len(images) * im.fisher(model, [images], "categorical", structure=structure)
        methods[structure] = partial(predict, model, curvature, min(PRIORS, key=partial(loss, curvature)))
    prior = max(PRIORS, key=partial(evidence, model, curvature))
    return methods | {"ekfac, marginal likelihood": partial(predict, model, curvature, prior)}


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

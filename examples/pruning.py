"""Pruning: zero the least important weights of a trained network, in one step and over all layers at once.

    python -m examples.pruning [FOLDER]

Zeroing a weight w costs about F w^2 / 2 in KL divergence, where F is its entry of the Fisher's diagonal
(LeCun, Denker and Solla, 1990). That is set against ranking by |w|, before and after a little retraining.
"""

import copy

from torch.nn.utils import prune

import infometric as im
from examples.classifier import SEEDS, accuracy, network, plot, report, split, train
from examples.comparison import panels, save

STEPS = 400
SPARSITIES = [50, 70, 80, 90, 95]


def importances(model, data):
    """For each method, a score for each entry of each weight matrix."""
    squares = {name: p.detach().square() for name, p in model.named_parameters() if p.ndim == 2}
    scores = {"magnitude": squares}
    for method, estimator in {"Fisher": im.Probe(), "empirical Fisher": im.Empirical()}.items():
        diagonal = im.fisher(model, [data], "categorical", estimator=estimator, params="*.weight").diagonal()
        scores[method] = {name: diagonal[name] * square for name, square in squares.items()}
    return scores


def pruned(model, scores, sparsity):
    model = copy.deepcopy(model)
    places = {(model.get_submodule(name.removesuffix(".weight")), "weight"): s for name, s in scores.items()}
    prune.global_unstructured(list(places), prune.L1Unstructured, places, amount=sparsity / 100)
    return model


def main():
    before, after = {}, {}
    for seed in SEEDS:
        training, test = split(seed)
        model = train(network(), training, STEPS)
        for method, scores in importances(model, training).items():
            models = [pruned(model, scores, sparsity) for sparsity in SPARSITIES]
            before.setdefault(method, []).append([accuracy(m, test) for m in models])
            after.setdefault(method, []).append(
                [accuracy(train(m, training, STEPS // 10), test) for m in models]
            )
    panes = {"Pruned": before, f"Pruned, then {STEPS // 10} steps": after}
    for axes, (title, results) in zip(panels(2), panes.items(), strict=True):
        print(f"\n{title}")
        report([f"{sparsity}%" for sparsity in SPARSITIES], results)
        plot(axes, SPARSITIES, results, title=title, xlabel="weights removed (%)", ylabel="test accuracy (%)")
    axes.legend()
    save("pruning")


if __name__ == "__main__":
    main()

"""Merging: two copies of a briefly trained network are fine-tuned apart, and then made into one.

    python -m examples.merging [FOLDER]

Fisher-weighted merging is set against the plain average, for three ways to divide the work. The damping, a
share of the mean eigenvalue, is tuned on another seed.
"""

import copy
from functools import cache, partial

import numpy as np

import infometric as im
from examples.classifier import SEEDS, TUNING_SEEDS, accuracy, network, report, split, train
from examples.comparison import mean_and_stderr, panels, save, tune

STEPS = 200
DAMPINGS = [0.01, 0.1, 1, 10, 100]


def mirrored(images):
    return images.view(-1, 8, 8).flip(2).flatten(1)


DIVISIONS = {
    "random halves": lambda x, y: [(x[::2], y[::2]), (x[1::2], y[1::2])],
    "low and high digits": lambda x, y: [(x[y < 5], y[y < 5]), (x[y >= 5], y[y >= 5])],
    "plain and mirrored": lambda x, y: [(x, y), (mirrored(x), y)],
}


@cache
def fine_tune(division, seed):
    """Two models from one start, the training data of each, and the test data of each."""
    training, test = split(seed)
    start = train(network(), training, STEPS // 10)
    parts = DIVISIONS[division](*training)
    models = [train(copy.deepcopy(start), part, STEPS, lr=3e-3) for part in parts]
    return models, parts, DIVISIONS[division](*test)


def merged_error(method, division, damping, seed):
    """The merged model's test error in percent, on average over the two parts."""
    models, parts, tests = fine_tune(division, seed)
    states = [model.state_dict() for model in models]
    if method == "plain average":
        state = {name: (states[0][name] + states[1][name]) / 2 for name in states[0]}
    else:
        infos = [
            im.fisher(model, [part], "categorical", structure=method)
            for model, part in zip(models, parts, strict=True)
        ]
        state = im.merge(states, infos, damping=damping * infos[0].trace() / infos[0].layout.size)
    merged = network()
    merged.load_state_dict(state)
    return 100 - np.mean([accuracy(merged, test) for test in tests])


def accuracies(method, division):
    error = partial(merged_error, method, division)
    damping = tune(error, DAMPINGS, TUNING_SEEDS)
    return [100 - error(damping, seed) for seed in SEEDS]


def main():
    methods = ["plain average", "diagonal", "kfac"]
    results = {method: np.transpose([accuracies(method, d) for d in DIVISIONS]) for method in methods}
    report(list(DIVISIONS), results)
    (axes,), places = panels(1, width=6), np.arange(len(DIVISIONS))
    for number, (method, values) in enumerate(results.items()):
        mean, stderr = mean_and_stderr(100 - values)
        axes.bar(places + (number - 1) / 4, mean, 1 / 4, yerr=stderr, capsize=2, label=method)
    axes.set(xticks=places, xticklabels=list(DIVISIONS), ylabel="test error of the merged model (%)")
    axes.legend()
    save("merging")


if __name__ == "__main__":
    main()

"""Claimed errors beside real ones, and how often Adaptive is within its tolerance.

Run: python -m benchmarks.accuracy [error_bars adaptive]
"""

import argparse
import warnings

import torch
from torch import nn

import infometric as im
from benchmarks.peers import flat
from benchmarks.workloads import digits, mlp, small_language_model, train

NEGLIGIBLE = 1e-4  # of the largest entry


def diagonal(info):
    return flat(info.diagonal().values()).double()


def rms(values):
    return float(torch.tensor(values).square().mean().sqrt())


def header(*titles):
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def error_bars(seeds):
    images, labels = digits()
    header(
        "Epochs",
        "Estimator",
        "Real error (RMS)",
        "Worst",
        "Runs with bars",
        "Claimed / real",
        "Within 2 stderr",
    )
    model, trained = mlp(), 0
    for epochs in (10, 30):
        train(model, images[:4000], labels[:4000], epochs - trained)
        trained, data = epochs, list(zip(images[4000:].split(250), labels[4000:].split(250), strict=True))
        truth = diagonal(im.fisher(model, data, "categorical", estimator=im.Exact()))
        counted = truth > NEGLIGIBLE * truth.max()
        for estimator in (im.Probe(2), im.Probe(1), im.Score(2), im.Empirical()):
            real, claimed, covered = [], [], []
            for seed in range(1 if isinstance(estimator, im.Empirical) else seeds):
                info = im.fisher(model, data, "categorical", estimator=estimator, seed=seed)
                gaps = (diagonal(info) - truth).abs()
                real.append(float(gaps.norm() / truth.norm()))
                if info.relative_error is not None:
                    claimed.append(info.relative_error)
                    covered.append(float((gaps <= 2 * flat(info.stderr().values()))[counted].float().mean()))
            bars = f"{len(claimed)} of {len(real)} | "
            bars += (
                f"{rms(claimed) / rms(real):.2f} | {sum(covered) / len(covered):.1%}" if claimed else " | "
            )
            print(f"| {epochs} | `{estimator}` | {rms(real):.1%} | {max(real):.1%} | {bars} |", flush=True)


def adaptive_cases():
    images, labels = digits()
    yield "MLP", train(mlp(), images[:4000], labels[:4000], 10), images[4000:].split(125), 0.02
    small = nn.Sequential(
        nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(400, 10)
    )
    yield "CNN", train(small, images[:4000], labels[:4000], 5, lr=3e-3), images[4000:].split(125), 0.05
    model, tokens = small_language_model()
    yield "Language model", model, tokens.split(32), 0.1


def adaptive(seeds):
    header(
        "Model",
        "rtol",
        "Runs within",
        "Converged",
        "Real error (RMS)",
        "Worst",
        "Passes per example",
        "`Exact`'s",
    )
    for name, model, data, rtol in adaptive_cases():
        exact = im.fisher(model, data, "categorical", estimator=im.Exact())
        truth, real, converged, passes = diagonal(exact), [], 0, 0
        for seed in range(seeds):
            info = im.fisher(model, data, "categorical", estimator=im.Adaptive(rtol), seed=seed)
            real.append(float((diagonal(info) - truth).norm() / truth.norm()))
            converged, passes = converged + info.converged, passes + info.provenance.passes / seeds
        within = sum(error <= rtol for error in real)
        print(
            f"| {name} | {rtol:.0%} | {within} of {seeds} | {converged} | {rms(real):.1%} | {max(real):.1%} "
            f"| {passes:.1f} | {exact.provenance.passes:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["error_bars", "adaptive"])
    parser.add_argument("--seeds", type=int, default=40)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", im.ErrorBarWarning)
    for part in arguments.parts:
        torch.manual_seed(0)
        {"error_bars": error_bars, "adaptive": adaptive}[part](arguments.seeds)

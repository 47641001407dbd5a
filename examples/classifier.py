"""What the examples on digits share: the data, a small network, its training, and a table of results.

The 1,797 digits (8 x 8) are by E. Alpaydin and C. Kaynak (1998), doi 10.24432/C50P49, CC BY 4.0.
"""

import torch
from torch import nn

from examples.comparison import mean_and_stderr
from infometric.demo.digits import load_digits

SEEDS = range(5)
TUNING_SEEDS = [100]  # settings are chosen on another split and start than those that are reported


def split(seed):
    """1,200 training and 597 test digits, each as flat images and labels. This also seeds torch."""
    torch.manual_seed(seed)
    images, labels = load_digits()
    return [(images[rows].flatten(1), labels[rows]) for rows in torch.randperm(len(labels)).split(1200)]


def network(width=48):
    return nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def train(model, data, steps, lr=1e-2, penalty=lambda: 0):
    images, labels = data
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for rows in torch.randint(len(labels), (steps, 128)):
        optimizer.zero_grad()
        (nn.functional.cross_entropy(model(images[rows]), labels[rows]) + penalty()).backward()
        optimizer.step()
    return model


@torch.no_grad()
def accuracy(model, data):
    images, labels = data
    return 100 * (model(images).argmax(1) == labels).float().mean().item()


def report(headings, results, digits=1):
    """Print each method's mean and standard error over seeds, from an array of seeds by headings."""
    print(f"| method | {' | '.join(headings)} |\n{'|---' * (len(headings) + 1)}|")
    for method, values in results.items():
        cells = (f"{m:.{digits}f} ± {e:.{digits}f}" for m, e in zip(*mean_and_stderr(values), strict=True))
        print(f"| {method} | {' | '.join(cells)} |")


def plot(axes, x, results, **labels):
    """Each method's mean and standard error over seeds, from an array of seeds by ``x``."""
    for method, values in results.items():
        axes.errorbar(x, *mean_and_stderr(values), label=method, marker="o", markersize=4, capsize=2)
    axes.set(**labels)

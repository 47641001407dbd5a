"""One small model with something for every structure: a convolution, linear maps and a norm."""

import torch
from torch import nn

import infometric as im

STORED = ["diagonal", "dense", "block", "kfac", "ekfac"]
STRUCTURES = [*STORED, "implicit"]


def network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv1d(2, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3)
    return nn.Sequential(*layers).double(), torch.randn(12, 2, 3, dtype=torch.float64)


def compute(structure, seed=0, **options):
    model, inputs = network(seed)
    return im.fisher(model, inputs.split(7), "categorical", structure=structure, **options)

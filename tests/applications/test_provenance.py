"""What a result records of its origin, through files, pooling and sums."""

from dataclasses import replace

import torch
from torch import nn

import infometric as im


def tagger_fisher(model, examples, length, **options):
    return im.fisher(model, torch.randn(examples, length, 3), "categorical", **options)


def test_positions_are_counted_saved_and_pooled(tmp_path):
    model = nn.Linear(3, 4)
    first, second = tagger_fisher(model, 5, 2), tagger_fisher(model, 3, 7, seed=1)
    im.combine([first, second]).save(tmp_path / "info")
    assert im.load(tmp_path / "info").provenance.positions == 5 * 2 + 3 * 7
    assert (2 * first).provenance.positions == 10
    assert (first + second).provenance.positions is None

    second.provenance = replace(second.provenance, positions=None)
    assert im.combine([first, second]).provenance.positions is None


def test_kernels_are_saved_and_pooled(tmp_path):
    model = nn.Linear(3, 4)
    first, second = tagger_fisher(model, 5, 2), tagger_fisher(model, 3, 2, seed=1)
    first.provenance = replace(first.provenance, kernels={"squares": "triton", "probe": "triton"})
    second.provenance = replace(second.provenance, kernels={"squares": "reference"})
    im.combine([first, second]).save(tmp_path / "info")
    assert im.load(tmp_path / "info").provenance.kernels == {"squares": "reference+triton", "probe": "triton"}

"""Where torch's own gradient is wrong, the oracle gets the same layer in plain arithmetic."""

import pytest
import torch
from torch import nn

import infometric as im
from tests import oracle
from tests.zoo import Net, Power, lin


def by_hand(norm, x):
    if isinstance(norm, nn.BatchNorm2d):
        variance, mean = norm.running_var[:, None, None], norm.running_mean[:, None, None]
    else:
        variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
    return (x - mean) / (variance + norm.eps).sqrt() * norm.weight[:, None, None] + norm.bias[:, None, None]


def to_tokens(m, x):
    return m.head(m.normalise(m.norm, m.act(x)).flatten(2).transpose(1, 2).contiguous())


def to_tokens_sequence_first(m, x):
    return m.head(m.normalise(m.norm, m.act(x)).flatten(2).permute(2, 0, 1).contiguous()).transpose(0, 1)


def from_tokens(m, x):
    images = m.act(x.flatten(2).mT.contiguous()).transpose(1, 2).unflatten(2, (2, 3))
    return m.normalise(m.norm, images).flatten(1).contiguous()


@pytest.mark.parametrize("structure", ["dense", "implicit"])
@pytest.mark.parametrize("sizes", [[1, 2, 1], [3, 1]])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("function", [to_tokens, to_tokens_sequence_first, from_tokens])
def test_norms_between_images_and_tokens(function, norm, sizes, structure):
    model = Net(function, act=Power(), norm=norm(4, affine=True), head=lin(4, 3)).double()
    inputs = torch.randn(4, 4, 2, 3, dtype=torch.float64)
    model.normalise = by_hand
    truth = oracle.fisher(model, inputs)
    model.normalise = lambda norm, x: norm(x)
    info = im.fisher(
        model, list(inputs.split(sizes)), "categorical", structure=structure, estimator=im.Exact()
    )
    assert oracle.distance(info @ torch.eye(len(truth)).double(), truth) < 1e-9

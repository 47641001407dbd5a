"""Every structure on every awkward model, against the oracle."""

import pytest
import torch

import infometric as im
from tests import oracle
from tests.zoo import ZOO, contributions

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def truth(name):
    return contributions(name).mean(0)


def compute(name, structure, size=4):
    model, inputs = ZOO[name].make()
    return im.fisher(model, inputs.split(size), "categorical", structure=structure, estimator=im.Exact())


def within(info, groups):
    """Ones where two entries belong to parameters of the same group."""
    number = {name: n for n, group in enumerate(groups) for name in group}
    owner = torch.cat(
        [torch.full([shape.numel()], number[name]) for name, shape in info.layout.shapes.items()]
    )
    return owner[:, None] == owner


@pytest.mark.parametrize("name", ZOO)
def test_implicit_products_equal_the_oracle(name):
    info, expected = compute(name, "implicit"), truth(name)
    vectors = torch.randn(len(expected), 2, dtype=torch.float64)
    assert oracle.distance(info @ vectors, expected @ vectors) < 1e-9
    assert oracle.distance(oracle.flat(info.diagonal()), expected.diagonal()) < 1e-9


@pytest.mark.parametrize(
    "name", ["mlp", "attention", "class_token", "tied", "lstm", "conv2d", "frozen_and_unused"]
)
def test_blocks_are_the_oracle_within_each_module(name):
    info = compute(name, "block")
    modules = {key.rpartition(".")[0] for key in info.layout.shapes}
    groups = [[key for key in info.layout.shapes if key.rpartition(".")[0] == module] for module in modules]
    assert oracle.distance(info.to_dense(), truth(name) * within(info, groups)) < 1e-9
    assert info.relative_error == 0


@pytest.mark.parametrize("name", ZOO)
def test_ekfac_is_the_projection_of_the_oracle_and_beats_kfac(name):
    kfac, ekfac = compute(name, "kfac"), compute(name, "ekfac")
    blocks = truth(name) * within(ekfac, [block.names for block in ekfac.blocks])
    found = ekfac.to_dense()
    # What a projection leaves over is orthogonal to all that it could have chosen.
    for choice in (found, found @ found, kfac.to_dense(), torch.eye(len(found))):
        assert ((blocks - found) * choice).sum().abs() < 1e-9 * blocks.norm() * choice.norm()
    assert (found - blocks).norm() <= (kfac.to_dense() - blocks).norm() + 1e-10 * blocks.norm()
    for key in kfac.unfactored:
        span = kfac.layout.spans[key]
        torch.testing.assert_close(kfac.diagonal()[key].flatten(), truth(name).diagonal()[span])
    assert oracle.distance(compute(name, "kfac", size=9).to_dense(), kfac.to_dense()) < 1e-9

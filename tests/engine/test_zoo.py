import pytest
import torch

import infometric as im
from tests import oracle
from tests.zoo import ZOO, contributions

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ZOO)
def test_exact_equals_the_oracle(name, device):
    model, inputs = ZOO[name].make()
    each = contributions(name)
    model.to(device)

    dense = im.fisher(model, inputs.split(4), "categorical", structure="dense", estimator=im.Exact())
    assert oracle.distance(dense.to_dense().cpu(), each.mean(0)) < 1e-9
    assert dense.relative_error == 0

    info = im.fisher(model, inputs.split(4), "categorical", estimator=im.Exact(), error="population")
    diagonals = each.diagonal(dim1=1, dim2=2)
    assert oracle.distance(oracle.flat(info.diagonal()).cpu(), diagonals.mean(0)) < 1e-9
    assert oracle.distance(oracle.flat(info.stderr()).cpu(), diagonals.std(0) / len(inputs) ** 0.5) < 1e-7


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.float64),
        pytest.param("cuda", torch.float32, marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize("name", ZOO)
def test_only_what_has_no_rule_takes_the_general_path(name, device, dtype):
    """On CUDA, RMS norm, LSTM and GRU have nodes of their own."""
    model, inputs = ZOO[name].make()
    inputs = inputs.to(dtype) if inputs.is_floating_point() else inputs
    paths = im.fisher(model.to(device, dtype), inputs[:8].split(4), "categorical").paths
    assert [
        key for key, path in paths.items() if "general" in path and not key.startswith(ZOO[name].general)
    ] == []

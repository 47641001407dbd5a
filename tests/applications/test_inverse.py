"""Products in a metric's inverse equal dense autograd's, for every rule and structure."""

import pytest
import torch
from torch import nn

import infometric as im
from tests import oracle
from tests.applications import dense
from tests.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def check(model, inputs, info, tolerance=1e-9):
    logits = torch.stack([model.eval()(example).squeeze(0) for example in inputs.split(1)]).detach()
    labels = logits.shape[-1] - torch.randint(1, 3, logits.shape[:-1])  # no case masks the last two
    batches = [(inputs, labels)]
    inverse = dense.inverse(info.to_dense(), 0.1)
    gradients = dense.gradients(model, dense.cross_entropies(model, inputs, labels))
    expected = gradients @ inverse @ gradients.T

    found = im.influence(model, batches, batches, "categorical", metric=info, damping=0.1)
    assert oracle.distance(found.scores, expected) < tolerance
    own = im.self_influence(model, batches, "categorical", metric=info, damping=0.1)
    assert oracle.distance(own, expected.diagonal()) < tolerance

    posterior = im.laplace(model, iter([]), "categorical", metric=info, prior=0.1 * info.examples)
    mean, covariance = posterior.moments(inputs[:2])
    outputs = (model(example).reshape(logits.shape[1:]) for example in inputs[:2].split(1))
    torch.testing.assert_close(mean, logits[:2])
    assert oracle.distance(covariance, dense.covariances(model, outputs, inverse / info.examples)) < tolerance


def fisher(model, inputs, structure):
    model.eval()(inputs)  # a case may clamp its weights
    return im.fisher(model, [inputs], "categorical", structure=structure, estimator=im.Probe(1), error=None)


@pytest.mark.parametrize("name", ZOO)
def test_every_rule(name):
    model, inputs = ZOO[name].make()
    check(model, inputs[:4], fisher(model, inputs, "kfac"))


@pytest.mark.parametrize("structure", ["diagonal", "margins", "block", "dense", "ekfac"])
@pytest.mark.parametrize("name", ["mlp", "tied", "stacked_experts"])
def test_every_structure(name, structure):
    model, inputs = ZOO[name].make()
    check(model, inputs[:4], fisher(model, inputs, structure))


def test_a_metric_of_low_rank():
    model, inputs = ZOO["mlp"].make()
    check(model, inputs, im.from_scores(im.per_sample_scores(model(inputs).log_softmax(1)[:, 0], model)))


@pytest.mark.parametrize("structure", ["diagonal", "ekfac", "dense"])
@pytest.mark.parametrize("name", ["tied", "conv_grouped", "sorted_experts"])
def test_with_little_memory(name, structure, monkeypatch):
    """The gradients come in many tiles, the directions in pairs, and the queries one by one."""
    model, inputs = ZOO[name].make()
    info = fisher(model, inputs, structure)
    for module in ("engine.inner_products", "engine.rotation", "engine.gradients.base"):
        monkeypatch.setattr(f"infometric.{module}.tile_size", lambda device: 16)
    for module in ("inverse", "influence"):
        monkeypatch.setattr(f"infometric.applications.{module}.free_memory", lambda device: 0)
    monkeypatch.setattr("infometric.applications.inverse._ALWAYS_FITS", 0)
    check(model, inputs[:4], info)


def test_a_convolution_with_few_pixels_and_many_channels():
    model = nn.Sequential(nn.Conv2d(4, 10, 2, groups=2), nn.Tanh(), nn.Flatten(), nn.Linear(40, 3)).double()
    inputs = torch.randn(6, 4, 3, 3, dtype=torch.float64)
    check(model, inputs, fisher(model, inputs, "ekfac"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model, tokens = ZOO["tied"].make()
    info = fisher(model.to(dtype).double(), tokens, "ekfac")
    batches = [(tokens, tokens)]

    def results():
        return (
            im.influence(model, batches, batches, "categorical", metric=info).scores,
            im.self_influence(model, batches, "categorical", metric=info),
            im.laplace(model, batches, "categorical", metric=info, prior=1.0).moments(tokens)[1],
        )

    expected = results()
    model.to(dtype)
    for found, exact in zip(results(), expected, strict=True):
        assert found.dtype == torch.float32
        assert oracle.distance(found, exact) < 4 * torch.finfo(dtype).eps

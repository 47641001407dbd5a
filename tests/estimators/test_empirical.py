import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical, Gamma, Normal, Poisson

import infometric as im
from tests import oracle

CASES = {
    "categorical": ("categorical", lambda h: Categorical(logits=h)),
    "classes_on_axis_1": (im.families.Categorical(dim=1), lambda h: Categorical(logits=h.mT)),
    "bernoulli": ("bernoulli", lambda h: Bernoulli(logits=h)),
    "poisson": ("poisson", lambda h: Poisson(h.exp())),
    "gaussian": (im.families.Gaussian(0.5), lambda h: Normal(h, 0.5)),
    "heteroscedastic": (im.families.HeteroscedasticGaussian(), lambda h: Normal(h[..., 0], h[..., 1].exp())),
    "gamma": (im.families.Gamma(), lambda h: Gamma(h[..., 0].exp(), h[..., 1].exp())),
}


@pytest.fixture
def problem():
    return nn.Linear(4, 2).double(), torch.randn(6, 3, 4, dtype=torch.float64)


def squared_scores(model, log_likelihoods):
    return oracle.jacobian(log_likelihoods.flatten(1).sum(1), list(model.parameters())).square().mean(0)


def empirical(model, batch, family="categorical", labels=None):
    return im.fisher(model, [batch], family, estimator=im.Empirical(labels))


@pytest.mark.parametrize("name", CASES)
def test_squares_the_gradient_at_the_labels(name, problem):
    (model, inputs), (family, distribution) = problem, CASES[name]
    labels = distribution(model(inputs)).sample()
    info = empirical(model, (inputs, labels), family)
    expected = squared_scores(model, distribution(model(inputs)).log_prob(labels))
    assert oracle.distance(oracle.flat(info.diagonal()), expected) < 1e-10
    assert info.relative_error is None
    assert "biased" in str(info)


def test_soft_labels_and_a_function_that_finds_them(problem):
    model, inputs = problem
    soft = torch.randn(6, 3, 2, dtype=torch.float64).softmax(-1)
    info = empirical(model, (inputs, None, soft), labels=lambda batch: batch[2])
    expected = squared_scores(model, soft * model(inputs).log_softmax(-1))
    assert oracle.distance(oracle.flat(info.diagonal()), expected) < 1e-10


@pytest.mark.parametrize(
    ("labels", "family", "error", "match"),
    [
        (None, "categorical", im.DataError, "needs labels"),
        (torch.full((6, 3), 2), "categorical", im.DataError, "label 2"),
        (torch.full((6, 3), 0.5), "categorical", im.DataError, "label 0.5"),
        (torch.zeros(5, 3, dtype=torch.long), "categorical", im.ShapeError, "6 examples"),
        (torch.full((6, 3, 2), -1.0), "bernoulli", im.DataError, "no outcome"),
        (torch.full((6, 3, 2), torch.nan), "gaussian", im.DataError, "NaN"),
    ],
)
def test_bad_labels_are_refused(problem, labels, family, error, match):
    with pytest.raises(error, match=match):
        empirical(problem[0], (problem[1], labels), family)

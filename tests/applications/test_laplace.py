"""The posterior's predictions, prior, evidence and file."""

import math

import numpy as np
import pytest
import torch
import transformers
from torch import distributions as td
from torch import nn

import infometric as im
from tests import oracle
from tests.applications import dense
from tests.theory.labels import Waiting
from tests.zoo import Net


def network(outputs):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs)).double()


@pytest.fixture
def inputs():
    return torch.randn(30, 3, dtype=torch.float64)


def test_linear_regression_is_exact(inputs):
    targets = inputs @ torch.tensor([1.0, -2, 0]).double() + 0.5 * torch.randn(30)
    model = Net(lambda m, x: x @ m.w, w=(3,)).double()
    precision = inputs.T @ inputs / 0.25 + 2 * torch.eye(3)
    model.w.data = torch.linalg.solve(precision, inputs.T @ targets / 0.25)

    options = {"prior": 2.0, "structure": "dense", "estimator": im.Exact()}
    posterior = im.laplace(model, [(inputs, targets)], im.families.Gaussian(std=0.5), **options)
    marginal = td.MultivariateNormal(torch.zeros(30).double(), inputs @ inputs.T / 2 + 0.25 * torch.eye(30))
    assert posterior.log_evidence == pytest.approx(float(marginal.log_prob(targets)))
    with torch.inference_mode():
        predicted = posterior.predict(inputs)
    torch.testing.assert_close(predicted.variance, 0.25 + (inputs @ precision.inverse() * inputs).sum(1))
    assert [moment.shape for moment in posterior.moments(inputs)] == [(30,), (30, 1, 1)]


def laplace_of(outputs):
    return td.Laplace(outputs[..., 0], outputs[..., 1].exp())


# Each family, and its distribution at two outputs.
FAMILIES = {
    "categorical": ("categorical", lambda h: td.Categorical(logits=h)),
    "bernoulli": ("bernoulli", lambda h: td.Bernoulli(logits=h)),
    "poisson": ("poisson", lambda h: td.Poisson(h.exp())),
    "gaussian": ("gaussian", lambda h: td.Normal(h, 1)),
    "heteroscedastic": (
        im.families.HeteroscedasticGaussian(),
        lambda h: td.Normal(h[..., 0], h[..., 1].exp()),
    ),
    "gamma": (im.families.Gamma(), lambda h: td.Gamma(h[..., 0].exp(), h[..., 1].exp())),
    "own": (Waiting(), lambda h: td.Exponential(h.exp())),
    "distribution": (im.families.Distribution(laplace_of), laplace_of),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_predictive_averages_the_linearised_model(name, inputs):
    family, given = FAMILIES[name]
    model = network(2)
    labels = given(model(inputs).detach()).sample()
    posterior = im.laplace(model, [(inputs[:8], labels[:8])], family, prior=1.0)

    inverse = dense.inverse(8 * posterior.metric.to_dense(), 1.0)
    normal = td.MultivariateNormal(model(inputs).detach(), dense.covariances(model, model(inputs), inverse))
    expected = given(normal.sample([20_000])).log_prob(labels).exp().mean(0)
    predicted = posterior.predict(inputs)
    assert predicted.sample([2]).shape == (2, *labels.shape)
    error = oracle.distance(predicted.log_prob(labels).exp(), expected)
    assert error < min(0.02, oracle.distance(given(normal.mean).log_prob(labels).exp(), expected) / 3)

    unlabelled = im.laplace(model, inputs[:8], family, prior=1.0)
    assert unlabelled.log_evidence is None
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    fit = given(normal.mean[:8]).log_prob(labels[:8]).sum()
    assert posterior.log_evidence == pytest.approx(float(fit - weights @ weights / 2 + inverse.logdet() / 2))


def test_each_head_has_its_own_distribution(inputs):
    model = Net(lambda m, x: {"kind": m.a(x), "size": m.b(x)}, a=network(3), b=network(2))
    families = {"kind": "categorical", "size": "gaussian"}
    labels = {"kind": torch.arange(30) % 3, "size": torch.randn(30, 2).double()}
    options = {"estimator": im.Exact(), "labels": lambda batch: labels}
    posterior = im.laplace(model, [inputs], families, validation=[inputs], **options)
    found = posterior.predict(inputs)
    for key, head in {"kind": model.a, "size": model.b}.items():
        alone = im.laplace(head, inputs, families[key], prior=posterior.prior, estimator=im.Exact())
        torch.testing.assert_close(
            found[key].log_prob(labels[key]), alone.predict(inputs).log_prob(labels[key])
        )


def test_the_prior_is_the_best_for_its_criterion(inputs):
    model = network(3)
    labels = td.Categorical(logits=10 * model(inputs)).sample()
    model[2].weight.data *= 30  # which makes it overconfident
    data = [(inputs, labels)]
    tuned = im.laplace(model, data, "categorical", validation=iter(data))
    by_evidence = im.laplace(model, data, "categorical", prior="evidence")
    others = [
        im.laplace(model, data, "categorical", prior=p, metric=tuned.metric) for p in np.logspace(-3, 3, 20)
    ]

    def loss(posterior):
        return -posterior.predict(inputs).log_prob(labels).mean()

    assert loss(tuned) < min(map(loss, others)) + 1e-3
    assert loss(tuned) < nn.functional.cross_entropy(model(inputs), labels) - 0.05
    assert by_evidence.log_evidence > max(other.log_evidence for other in others)


@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_no_prior_is_chosen_that_rounding_would_swamp(structure):
    """The inputs are large, and two of them are equal, so the Fisher is singular."""
    model, inputs = nn.Linear(3, 1), 1e3 * torch.randn(30, 2)[:, [0, 1, 1]]
    data = [(inputs, model(inputs).detach() + 3 * torch.randn(30, 1))]
    posterior = im.laplace(model, data, "gaussian", validation=data, structure=structure)
    inverse = dense.inverse(oracle.fisher(model, inputs, oracle.gaussian) * 30, posterior.prior)
    expected = dense.covariances(model, model(inputs), inverse)
    assert oracle.distance(posterior.moments(inputs)[1], expected) < 0.01
    with pytest.raises(im.SolveError):
        im.laplace(model, data, "gaussian", prior=1e-4, structure=structure)


def test_only_labelled_tokens_choose_the_prior():
    sizes = {
        "vocab_size": 5,
        "n_positions": 4,
        "n_embd": 4,
        "n_layer": 1,
        "n_head": 2,
        "initializer_range": 1.0,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
    ids = torch.randint(5, (6, 4))
    mask = torch.arange(4) < torch.tensor([4, 2, 3, 4, 1, 4])[:, None]
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    posterior = im.laplace(model.double(), [batch], "categorical", validation=[batch], params="*.mlp.*")
    best = posterior.prior

    def loss(prior):
        posterior.prior = prior
        return -posterior.predict(batch).log_prob(ids.roll(-1, 1))[:, :-1][mask[:, 1:]].sum()

    assert loss(best) < min(loss(best * 2), loss(best / 2))
    with pytest.raises(im.DataError, match="line up"):
        posterior.predict({key: value.flip(1) for key, value in batch.items()})


def test_many_classes_are_covered_by_the_leading_ones(inputs, caplog):
    model = network(12)
    model[2].bias.data[:4] += 9
    whole = im.laplace(model, inputs, "categorical", prior=3.0)
    leading = im.laplace(model, inputs, "categorical", prior=3.0, max_classes=4)
    mean, covariance = leading.moments(inputs)
    classes = mean.topk(4).indices
    expected = whole.moments(inputs)[1][
        torch.arange(30)[:, None, None], classes[:, :, None], classes[:, None]
    ]
    torch.testing.assert_close(covariance, expected)
    assert "4 likeliest of 12" in leading.notes[-1]
    assert leading.notes[-1] in caplog.text

    probs = leading.predict(inputs).probs
    torch.testing.assert_close(probs[:, 4:], mean.softmax(1)[:, 4:])
    assert (probs - whole.predict(inputs).probs).abs().max() < 0.01


def test_a_saved_posterior_needs_the_same_model(inputs, tmp_path):
    model, family = network(1), im.families.Gaussian(std=0.3)
    posterior = im.laplace(model, [(inputs, inputs[:, :1])], family, prior="evidence", params="2.*")
    path = tmp_path / "posterior.safetensors"
    posterior.save(path)
    loaded = im.Posterior.load(path, model, family)
    assert (loaded.prior, loaded.log_evidence) == (posterior.prior, posterior.log_evidence)
    torch.testing.assert_close(loaded.predict(inputs).stddev, posterior.predict(inputs).stddev)

    with pytest.raises(im.ArgumentError, match=r"std=0\.3"):
        im.Posterior.load(path, model)
    model[0].bias.data += 0.1
    for use in (lambda: im.Posterior.load(path, model, family), lambda: posterior.predict(inputs)):
        with pytest.raises(im.ArgumentError, match="other weights"):
            use()
    posterior.metric.save(path)
    with pytest.raises(im.FileError, match="no posterior"):
        im.Posterior.load(path, model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Exactly one"),
        ({"prior": 1.0, "validation": []}, "Exactly one"),
        ({"prior": math.nan}, "positive number"),
        ({"validation": []}, "no label"),
        ({"prior": 1.0, "structure": "implicit"}, "a solve for every example"),
    ],
)
def test_refusals(inputs, options, message):
    with pytest.raises(im.InfometricError, match=message):
        im.laplace(network(2), inputs, "categorical", **options)


def test_the_fisher_on_a_sample_does_not_stand_for_all_the_data(inputs):
    model = network(3)
    sample = im.fisher(model, inputs[:2], "categorical", structure="kfac")
    with pytest.raises(im.ArgumentError, match=f"of 2 examples and data has {len(inputs)},"):
        im.laplace(model, inputs, "categorical", metric=sample, prior=1.0)

"""The statements that reach real networks through Hessian-vector products."""

import pytest
import torch
from torch import nn

import infometric as im
from tests.oracle import distance
from tests.theory import labels
from tests.theory.labels import F64, LAWS, Network
from tests.theory.test_residual import WrongRate, WrongSpread
from tests.zoo import Net

bounds = im.bounds


def perceptron(*sizes, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(*sizes[:2]), activation(), nn.Linear(*sizes[1:])).double()


@pytest.mark.parametrize("sharp", [False, True])
def test_a_probed_bound_has_calibrated_errors(sharp):
    arguments = perceptron(3, 4, 3), torch.randn(1, 3, dtype=F64), "categorical"
    truth = bounds.hessian_covariance(im.expand(*arguments), samples=2, sharp=sharp)
    probed = (im.expand(*arguments, probes=16, seed=seed) for seed in range(20))
    estimates = [bounds.hessian_covariance(at, samples=2, sharp=sharp) for at in probed]
    values, errors = torch.tensor([(bound.value, bound.stderr) for bound in estimates]).T
    assert truth.stderr is None
    assert abs(values.mean() - truth.value) < 3 * values.std() / 20**0.5 < 0.2 * truth.value
    assert 0.6 < errors.square().mean().sqrt() / values.std() < 1.6


def test_theorem_8_on_a_network_whose_hessian_does_not_fit(monkeypatch):
    monkeypatch.setattr("infometric.core.memory.free_host_memory", lambda: 2**33)
    model, x = perceptron(784, 32, 10), torch.rand(1, 784, dtype=F64)
    at = im.expand(model, x, "categorical")
    result = bounds.hessian_covariance(at)
    with torch.no_grad():  # within a unit's own weights, and between those and its outgoing ones
        hidden, length, probs = model[:2](x), x.square().sum() + 1, model(x)[0].softmax(0)
        within_units = (model[2].weight * 2 * hidden * (1 - hidden**2)).square().sum() * length**2
        squares = within_units + 2 * 10 * (1 - hidden**2).square().sum() * length
    expected = float(squares * (probs.diag() - probs.outer(probs)).norm())
    assert abs(result.value - expected) < 3 * result.stderr < 0.15 * expected
    assert "+-" in str(result)
    for call in (lambda: bounds.hessian_covariance(at, p=1), lambda: bounds.eigenvalue_floor(at, at.draw(1))):
        with pytest.raises(im.TooLargeError, match="whole Hessian"):
            call()


def deviations(law, model, inputs):
    """The Fisher, and for each input its labels' chances and what each adds to the estimate's deviation."""
    tables = [(weights, second) for weights, _, second in labels.tables(law, model, inputs)]
    means = [labels.mean(weights, second) for weights, second in tables]
    return sum(means) / len(means), [
        (w, (s - m) / len(means)) for (w, s), m in zip(tables, means, strict=True)
    ]


@pytest.mark.parametrize(("name", "positions"), [("categorical", 2), ("poisson", 1), ("heteroscedastic", 1)])
def test_the_bound_for_a_data_set_is_its_formula(name, positions):
    model, inputs = Network(LAWS[name], positions), torch.randn(4, 1, dtype=F64)
    fisher, terms = deviations(LAWS[name], model, inputs)
    inverse = (fisher + 0.1 * torch.eye(len(fisher))).inverse()
    risk = float(sum(torch.einsum("y,yij,yji", w, inverse @ d, inverse @ d) for w, d in terms))
    arguments = model, inputs, LAWS[name].family
    options = {"samples": 10**4, "damping": 0.1, "batch_size": 3}
    exact = bounds.dataset_psd_probability(*arguments, probes=None, **options)
    probed = bounds.dataset_psd_probability(*arguments, **options)
    assert (1 - exact.value) * 10**4 == pytest.approx(risk, rel=1e-6)
    assert abs(probed.value - exact.value) < 3 * probed.stderr < 0.6 * (1 - exact.value)


def test_a_data_set_says_something_where_one_input_cannot():
    """The classes' biases can shift together, which moves neither the Fisher nor the noise."""
    model = Net(
        lambda m, x: (m.a * x).tanh() * m.w * x.new_tensor([1, -1, 0]) + m.b, a=(1,), w=(1,), b=(3,)
    ).double()
    nn.utils.vector_to_parameters(torch.tensor([1, 1, 0, 0, 0], dtype=F64), model.parameters())
    inputs = torch.linspace(-4, 4, 40, dtype=F64)[:, None]
    assert bounds.psd_probability(im.expand(model, inputs[:1], "categorical"), samples=10**9).vacuous
    result = bounds.dataset_psd_probability(model, inputs, "categorical", samples=12, probes=None)
    fisher, terms = deviations(LAWS["categorical"], model, inputs)
    estimates = fisher + sum(
        d[w.multinomial(12 * 2000, True)].unflatten(0, (12, -1)).mean(0) for w, d in terms
    )
    chance = (torch.linalg.eigvalsh(estimates)[:, 0] > -1e-12).double().mean()
    assert 0 < result.value < chance < 1


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_relu_network_needs_damping(dtype):
    model = perceptron(2, 3, 2, activation=nn.ReLU).to(dtype)
    arguments = model, torch.randn(60, 2, dtype=dtype), "categorical"
    estimate = im.fisher(*arguments, structure="dense", estimator=im.NegativeHessian(1000)).to_dense()
    assert -0.02 < torch.linalg.eigvalsh(estimate)[0] < -1e-6
    assert "Pass damping" in bounds.dataset_psd_probability(*arguments, samples=10**9, probes=2).note
    assert bounds.dataset_psd_probability(*arguments, samples=1000, damping=0.02, probes=20).value > 0.5


def test_a_models_residual_has_the_variance_of_the_estimators_difference():
    model, inputs = Network(LAWS["categorical"], 2), torch.randn(3, 1, dtype=F64)
    tables = labels.tables(LAWS["categorical"], model, inputs)
    variance = sum(labels.mean(weights, (first - second) ** 2) for weights, first, second in tables) / 9
    result = im.residual("categorical", inputs, model=model, samples=5000, batch_size=2)
    assert distance(result.stderr, (variance / 5000).sqrt()) < 1e-8
    assert result.ok
    assert 0.1 < (result.value / result.stderr).nan_to_num().square().mean() < 4


def test_the_residual_of_a_large_relu_network():
    model, inputs = perceptron(784, 32, 10, activation=nn.ReLU).float(), torch.rand(2, 784)
    result = im.residual("categorical", inputs, model=model, samples=10_000)
    assert (result.ok, result.value.shape, result.directions.shape) == (True, (16, 16), (16, 25_450))


@pytest.mark.parametrize("family", [WrongRate(), WrongSpread()])
def test_a_faulty_family_shows_through_a_model(family):
    assert not im.residual(
        family, torch.randn(2, 20, dtype=F64), model=perceptron(20, 4, 1), samples=20_000
    ).ok


def test_bad_arguments_are_refused():
    model, inputs = nn.Linear(2, 2), torch.ones(1, 2)
    for call, reason in [
        (lambda: im.residual(model, inputs), "model=model"),
        (lambda: im.residual("poisson", inputs, params="bias"), "about a model"),
        (lambda: im.expand(model, inputs, "poisson", probes=1), "probes"),
        (lambda: bounds.dataset_psd_probability(model, inputs, "poisson", damping=-1), "damping"),
    ]:
        with pytest.raises(im.ArgumentError, match=reason):
            call()

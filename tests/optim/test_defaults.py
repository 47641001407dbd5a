"""Exact steps by default: what one may do, how a full batch is solved, and a mean over positions."""

import copy

import pytest
import torch
from torch import distributions, nn
from torch.nn.functional import cross_entropy, mse_loss

import infometric as im
from benchmarks.optimizer import poisson_equation, tasks
from infometric.optim import NaturalGradient
from infometric.optim.batches import ObservedBatches
from tests import oracle
from tests.optim.steps import flat, step

DISTRIBUTIONS = {
    "poisson": ("poisson", lambda out: distributions.Poisson(out[:, 0].exp()), 1),
    "normal": (
        im.families.HeteroscedasticGaussian(),
        lambda out: distributions.Normal(out[:, 0], out[:, 1].exp()),
        2,
    ),
    "classes": ("categorical", lambda out: distributions.Categorical(logits=out), 5),
}


def largest_divergence(name, closure):
    """The largest KL divergence of a step on minibatches with outliers, by torch.distributions."""
    torch.manual_seed(0)
    family, distribution, outputs = DISTRIBUTIONS[name]
    model, inputs = tasks.network(4, 32, 32, outputs)(), torch.randn(30, 16, 4) ** 3
    optimizer = NaturalGradient(model, family, structure=None if closure else "kfac")
    teacher = nn.Linear(4, outputs)
    divergences = []
    for batch in inputs:
        before = distribution(model(batch).detach())
        outcomes = distribution(3 * teacher(batch).tanh()).sample()
        step(
            optimizer, batch, lambda x=batch, y=outcomes: -distribution(model(x)).log_prob(y).mean(), closure
        )
        divergences.append(distributions.kl_divergence(before, distribution(model(batch))).mean().item())
    return max(divergences)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_real_divergence_of_a_step_is_bounded(name, closure):
    assert largest_divergence(name, closure) < (0.2501 if closure or name == "classes" else 0.0501)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_metrics_own_estimate_would_not_bound_them(name, monkeypatch):
    monkeypatch.setattr(ObservedBatches, "divergence_ratio", lambda *_, **__: lambda: 0.0)
    assert largest_divergence(name, closure=False) > (0.25 if name == "classes" else 0.05)


@pytest.mark.parametrize(("scale", "steps"), [(0.01, 4), (0.3, 4), (1, 4), (2, 5), (1e4, 11)])
def test_least_squares_on_a_full_batch_is_not_held_back_by_the_targets_units(scale, steps):
    model, inputs = nn.Linear(1, 1).double(), torch.arange(3.0).double()[:, None]
    optimizer = NaturalGradient(model, "gaussian")
    for _ in range(steps):
        step(optimizer, inputs, lambda: mse_loss(model(inputs), scale * (3 * inputs + 1)) / 2, closure=True)
    assert (flat(model) / scale).tolist() == pytest.approx([3, 1], rel=1e-3)


def test_large_counts_are_reached_on_a_full_batch():
    model, inputs = nn.Linear(1, 1).double(), torch.linspace(-1, 1, 20).double()[:, None]
    counts, optimizer = (7 + inputs).exp(), NaturalGradient(model, "poisson")
    for _ in range(20):
        step(optimizer, inputs, lambda: (model(inputs).exp() - counts * model(inputs)).mean(), closure=True)
    assert flat(model).tolist() == pytest.approx([1, 7], rel=1e-4)


@pytest.mark.parametrize("examples", [10, 600], ids=["by examples", "by parameters"])
def test_a_full_batch_is_solved_exactly_above_a_thousand_parameters(examples):
    model, inputs = nn.Linear(340, 3).double(), torch.randn(examples, 340).double()
    labels, before = torch.randint(3, (examples,)), flat(model)
    probs, rows = model(inputs).softmax(1).detach(), torch.cat([inputs, torch.ones(examples, 1)], 1)
    covariances = probs.diag_embed() - probs[:, :, None] * probs[:, None]
    blocks = [
        [(rows.T * weights) @ rows / examples for weights in class_row]
        for class_row in covariances.permute(1, 2, 0)
    ]
    order = torch.arange(3 * 341).view(3, 341)
    order = torch.cat([order[:, :-1].flatten(), order[:, -1]])
    matrix = torch.cat([torch.cat(row, 1) for row in blocks])[order][:, order]
    gradient = oracle.jacobian(cross_entropy(model(inputs), labels), list(model.parameters()))
    expected = torch.linalg.solve(matrix + 1e-3 * matrix.diag().mean() * torch.eye(len(matrix)), gradient)
    step(NaturalGradient(model, "categorical"), inputs, lambda: cross_entropy(model(inputs), labels), True)
    moved = before - flat(model)
    assert oracle.distance(moved / moved.norm(), expected / expected.norm()) < 1e-7


def test_a_fit_in_the_space_of_the_examples_goes_on_bit_for_bit():
    model, inputs = tasks.network(2, 40, 1, activation=nn.Tanh)().double(), torch.randn(20, 2).double()

    def train(model, optimizer):
        for _ in range(3):
            step(optimizer, inputs, lambda: mse_loss(model(inputs), inputs.prod(1, True)) / 2, closure=True)

    train(model, optimizer := NaturalGradient(model, "gaussian"))
    resumed = NaturalGradient(twin := copy.deepcopy(model), "gaussian")
    resumed.load_state_dict(optimizer.state_dict())
    train(model, optimizer)
    train(twin, resumed)
    assert torch.equal(flat(twin), flat(model))


def test_the_poisson_equation_is_solved_with_more_than_a_thousand_parameters():
    errors = (error for _, error in poisson_equation.natural(poisson_equation.Problem(30), steps=40))
    assert any(error < 1e-2 for error in errors)


def characters(reduce, **options):
    """The parameters after two steps on passages of text."""
    torch.manual_seed(0)
    model, text = tasks.Transformer(), tasks.passages()[:32]
    optimizer, inputs = (
        NaturalGradient(model.double(), "categorical", structure="kfac", **options),
        text[:, :-1],
    )
    for _ in range(2):
        step(
            optimizer, inputs, lambda: reduce(cross_entropy(model(inputs).mT, text[:, 1:], reduction="none"))
        )
    return flat(model)


def test_a_mean_over_positions_trains_as_the_sum_does_and_one_of_them_must_be_named():
    with pytest.raises(im.ArgumentError, match="32 positions"):
        characters(torch.mean)
    summed = characters(lambda losses: losses.sum(1).mean(), reduction="sum")
    torch.testing.assert_close(characters(torch.mean, reduction="mean"), summed)


def test_a_line_search_needs_the_reduction_only_on_minibatches():
    model, inputs = nn.Linear(3, 4).double(), torch.randn(2, 20, 3).double()
    optimizer = NaturalGradient(model, "gaussian")

    def fit(batch):
        return step(optimizer, batch, lambda: mse_loss(model(batch), batch.sum(1, True).expand(-1, 4)), True)

    assert [fit(inputs[0]) for _ in range(3)][-1] < 1e-2
    with pytest.raises(im.ArgumentError, match="4 positions"):
        fit(10 * inputs[1])


def test_least_squares_with_known_spreads_reaches_distant_targets():
    model = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 1))
    x, std = torch.randn(20, 3), torch.rand(20) + 0.1
    optimizer = NaturalGradient(model, im.families.Gaussian(std=lambda batch: batch[1]))

    def loss():
        return ((model(x)[:, 0] - 30 * x[:, 0]) / std).square().mean() / 2

    losses = [step(optimizer, (x, std), loss, closure=True).item() for _ in range(25)]
    assert losses[-1] < 1e-3 * losses[0]

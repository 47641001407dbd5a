import numpy as np
import pytest
import torch
from scipy import integrate, stats

import infometric as im
from infometric.distances import Euclidean, Ordinal, ZeroOne, kl_divergence, squared_energy_distance
from infometric.losses import energy_score, gaussian_crps
from tests.geometry.test_energetic import information


@pytest.mark.parametrize(("mean", "std", "target"), [(0.0, 1.0, 0.0), (2.0, 0.3, 1.0), (-1.0, 4.0, 9.0)])
def test_crps_is_the_integrated_squared_error_of_the_distribution_function(mean, std, target):
    below = integrate.quad(lambda y: stats.norm.cdf(y, mean, std) ** 2, -np.inf, target)[0]
    above = integrate.quad(lambda y: stats.norm.sf(y, mean, std) ** 2, target, np.inf)[0]
    found = gaussian_crps(*torch.tensor([[mean], [std], [target]], dtype=torch.float64))
    assert float(found) == pytest.approx(below + above, rel=1e-8)


def test_crps_of_a_point_forecast_is_the_absolute_error():
    assert gaussian_crps(
        torch.tensor([1.0, 2.0]), 0.0, torch.tensor([4.0, 2.0]), reduction="none"
    ).tolist() == [3, 0]


def test_the_ordinal_score_is_the_ranked_probability_score_and_zero_one_half_of_brier():
    logits, labels = torch.randn(4, 3, 5, dtype=torch.float64), torch.randint(5, (4, 3))
    errors = logits.softmax(-1) - torch.eye(5)[labels]
    ranked = errors.cumsum(-1).square().sum(-1)
    torch.testing.assert_close(energy_score(logits, labels, Ordinal(), reduction="none"), ranked)
    torch.testing.assert_close(energy_score(logits, labels, Ordinal()), ranked.sum(1).mean())
    torch.testing.assert_close(
        energy_score(logits, labels, ZeroOne(), reduction="sum"), errors.square().sum() / 2
    )


def test_the_gradient_of_the_energy_score():
    logits, labels = torch.randn(3, 4, dtype=torch.float64, requires_grad=True), torch.tensor([0, 3, 1])
    assert torch.autograd.gradcheck(lambda h: energy_score(h, labels, Ordinal([0, 3, 1, 7])), logits)


def test_the_expected_hessian_of_the_energy_score_is_the_energetic_information():
    logits = torch.randn(5, dtype=torch.float64)

    def expected_score(h):
        return logits.softmax(0) @ energy_score(h.expand(5, 5), torch.arange(5), Ordinal(), reduction="none")

    found = torch.autograd.functional.hessian(expected_score, logits)
    torch.testing.assert_close(found, information(im.families.Categorical(), Ordinal(), logits[None])[0])


def test_the_expected_hessian_of_crps_is_the_energetic_information():
    output = torch.tensor([0.4, -0.6], dtype=torch.float64)
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(80))
    labels = output[0] + output[1].exp() * nodes

    def expected_score(h):
        return weights @ gaussian_crps(h[0].expand(80), h[1].exp(), labels, reduction="none") / weights.sum()

    expected = information(im.families.HeteroscedasticGaussian(), Euclidean(), output[None])[0]
    torch.testing.assert_close(torch.autograd.functional.hessian(expected_score, output), expected)


def test_kl_matches_scipy_and_has_a_gradient_where_classes_are_impossible():
    p, q = torch.tensor([0.2, 0.8, 0.0]), torch.tensor([0.5, 0.5, 0.0], requires_grad=True)
    found = kl_divergence(p, q)
    assert found.item() == pytest.approx(stats.entropy(p, q.detach()))
    torch.testing.assert_close(torch.autograd.grad(found, q)[0], torch.tensor([-0.4, -1.6, 0.0]))
    assert kl_divergence(torch.tensor([0.0, 0.5, 0.5]), p) == torch.inf


def test_a_small_kl_survives_the_rounding_of_float32_probabilities():
    logits = torch.randn(20, 10, dtype=torch.float64) + 1e-4 * torch.randn(2, 20, 10)
    p, q = logits.softmax(-1)
    assert kl_divergence(p.float(), q.float()).numpy() == pytest.approx(stats.entropy(p, q, axis=1), rel=0.01)


def test_lists_and_arrays_keep_their_digits():
    assert kl_divergence([0.1, 0.9], np.array([0.3, 0.7])).item() == pytest.approx(
        stats.entropy([0.1, 0.9], [0.3, 0.7]), rel=1e-12
    )
    assert gaussian_crps([0.1], 0.0, np.array([0.3])).item() == pytest.approx(0.2, rel=1e-12)


def test_crps_has_the_gradient_of_a_point_forecast_at_a_tiny_spread():
    mean, std = torch.zeros(3, requires_grad=True), torch.tensor([1e-18, 1e-30, 0], requires_grad=True)
    gaussian_crps(mean, std, torch.full((3,), 1e4), reduction="sum").backward()
    assert mean.grad.tolist() == [-1] * 3
    assert std.grad.tolist() == pytest.approx([-(np.pi**-0.5)] * 3)


def test_autocast_does_not_round_the_energy_score():
    arguments = torch.randn(4, 6), torch.arange(4), Euclidean(torch.randn(6, 2))
    with torch.autocast("cpu"):
        found = energy_score(*arguments)
    torch.testing.assert_close(found, energy_score(*arguments))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: gaussian_crps(torch.zeros(4, 1), 1.0, torch.zeros(4)), "a target for each mean"),
        (lambda: gaussian_crps(torch.zeros(4), torch.ones(4, 1), torch.zeros(4)), "broadcasts"),
        (lambda: gaussian_crps(torch.zeros(4), -1.0, torch.zeros(4)), "negative"),
        (lambda: gaussian_crps(torch.zeros(4), 1.0, torch.zeros(4), reduction="max"), "reduction"),
        (lambda: energy_score(torch.zeros(2, 3), torch.tensor([0, 3]), Ordinal()), "label 3"),
        (lambda: energy_score(torch.zeros(2, 3), torch.tensor([0]), Ordinal()), "shape"),
        (lambda: kl_divergence(torch.ones(3), torch.ones(3) / 3), "not probabilities"),
        (lambda: squared_energy_distance(torch.ones(2) / 2, torch.ones(3) / 3, Ordinal()), "same classes"),
        (lambda: kl_divergence(torch.ones(2, 4) / 4, torch.ones(3, 4) / 4), "broadcast"),
        (lambda: energy_score(torch.zeros(1, 2), ["yes"], Ordinal()), "not an array of numbers"),
    ],
)
def test_refusals(call, reason):
    with pytest.raises(im.InfometricError, match=reason):
        call()

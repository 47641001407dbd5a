"""Each family's energetic information, against its definition."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import infometric as im
from infometric.distances import Euclidean, FisherInducing, Ordinal, ZeroOne
from infometric.geometry.energetic.information import energetic_geometry

VALUES = torch.tensor([3.0, -1.0, 0.5, 3.0, 7.0, 2.0], dtype=torch.float64)
CLOUD = torch.randn(6, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
STEPS = torch.arange(6, dtype=torch.float64)


def gaps(values):
    return (values[:, None] - values).abs()


def between_quantiles(probs):
    return gaps(probs.cumsum(0))


CASES = {
    "ordinal": (Ordinal(), lambda p: gaps(STEPS)),
    "unsorted values": (Ordinal(VALUES), lambda p: gaps(VALUES)),
    "zero-one": (ZeroOne(), lambda p: 1 - torch.eye(6, dtype=torch.float64)),
    "euclidean": (Euclidean(CLOUD), lambda p: (CLOUD[:, None] - CLOUD).norm(dim=-1)),
    "matrix": (gaps(STEPS).sqrt(), lambda p: gaps(STEPS).sqrt()),
    "rank one": (gaps(VALUES) ** 2, lambda p: gaps(VALUES) ** 2),
    "function": (between_quantiles, between_quantiles),
    "fisher": (FisherInducing(), lambda p: (0.5 / p + 0.5 / p[:, None]).fill_diagonal_(0)),
}


def definition(logits, table):
    slopes = torch.autograd.functional.jacobian(lambda h: h.softmax(0), logits)
    return -slopes.T @ table(logits.softmax(0)) @ slopes


def outer(columns):
    stack = torch.stack(list(columns)).double()
    stack = stack.reshape(*stack.shape[:2], -1)
    return torch.einsum("kni,knj->nij", stack, stack)


def information(family, distance, output):
    geometry = energetic_geometry(family, distance)
    return outer(geometry.factor(output).columns(geometry.rank(output.shape[1:])))


@pytest.mark.parametrize("case", CASES)
def test_columns_give_the_definition(case):
    distance, table = CASES[case]
    logits = 2 * torch.randn(5, 6, dtype=torch.float64)
    expected = torch.stack([definition(row, table) for row in logits])
    found = information(im.families.Categorical(), distance, logits)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("skip", [0, 2])
@pytest.mark.parametrize("case", ["unsorted values", "zero-one", "euclidean", "function"])
def test_probes_are_unbiased_and_their_variance_is_bounded(case, skip):
    distance, table = CASES[case]
    logits, count = torch.randn(6, dtype=torch.float64), 2000
    factor = energetic_geometry(im.families.Categorical(), distance).factor(logits.expand(count, 6))
    probes = factor.probe(skip, torch.Generator().manual_seed(0))
    rest = definition(logits, table) - (outer(factor.columns(skip))[0] if skip else 0)
    draws = probes[:, :, None] * probes[:, None]
    stderr = draws.std(0) / math.sqrt(count) + 1e-15
    assert ((draws.mean(0) - rest).abs() / stderr).max() < 4.5
    assert ((draws.mean(0) - 1.2 * rest).abs() / stderr).max() > 4.5
    assert (probes.square().var(0) <= 2.2 * rest.diagonal() ** 2 + 1e-20).all()


@pytest.mark.parametrize("distance", [Ordinal(), ZeroOne()])
def test_the_first_column_is_nearly_the_heaviest_direction(distance):
    logits = 3 * torch.randn(200, 30, dtype=torch.float64)
    (first,) = energetic_geometry(im.families.Categorical(), distance).factor(logits).columns(1)
    best = torch.linalg.eigvalsh(information(im.families.Categorical(), distance, logits))[:, -1]
    assert (first.square().sum(1) / best).mean() > 0.95


@pytest.mark.parametrize("gap", [18, 40, 80])
def test_a_confident_model_keeps_its_digits_in_float32(gap):
    logits = torch.tensor([[0.0, 100.0, 100.0 - gap, -torch.inf]])
    found = information(im.families.Categorical(), Ordinal(), logits)[0]
    assert float(found[1, 1]) == pytest.approx(2 * math.exp(-2 * gap), rel=1e-4, abs=0)
    assert not found[3].any()


def test_an_ordinal_probe_needs_no_matrix():
    logits = torch.randn(2, 300_000)  # a matrix would take 335 GiB
    probe = (
        energetic_geometry(im.families.Categorical(), Ordinal()).factor(logits).probe(1, torch.Generator())
    )
    assert (probe.sum(1).abs() < 1e-3 * probe.abs().sum(1)).all()


@pytest.mark.parametrize(
    ("distance", "apart"),
    [
        (Euclidean(), lambda p: 1),
        (Ordinal([2, 5]), lambda p: 3),
        ([[0, 0.5], [0.5, 0]], lambda p: 0.5),
        (FisherInducing(), lambda p: 0.5 / p + 0.5 / (1 - p)),
        (between_quantiles, lambda p: p),
    ],
)
def test_bernoulli(distance, apart):
    logits = torch.tensor([-9.0, -1.0, 0.0, 4.0], dtype=torch.float64)
    p = logits.sigmoid()
    found = information(im.families.Bernoulli(), distance, logits).flatten()
    torch.testing.assert_close(found, 2 * apart(p) * (p * (1 - p)) ** 2, rtol=1e-10, atol=0)


def test_poisson():
    counts, rate = torch.arange(80, dtype=torch.float64), 6.5
    slopes = torch.tensor(stats.poisson.pmf(counts, rate)) * (counts - rate)
    found = information(
        im.families.Poisson(), Euclidean(), torch.tensor([math.log(rate)], dtype=torch.float64)
    )
    assert float(found) == pytest.approx(float(-slopes @ gaps(counts) @ slopes), rel=1e-10)


@pytest.mark.parametrize(
    ("family", "output", "moments"),
    [
        (im.families.Gaussian(0.3), 1.5, lambda h: (h, 0.3)),
        (im.families.HeteroscedasticGaussian(), [1.5, -0.7], lambda h: (h[0], h[1].exp())),
        (im.families.NaturalGaussian(), [-2.0, -0.8], lambda h: (-h[0] / h[1] / 2, (-2 * h[1]) ** -0.5)),
    ],
)
def test_gaussians_match_the_integral_over_their_distribution_function(family, output, moments):
    output = torch.tensor(output, dtype=torch.float64)
    grid = torch.linspace(-10, 10, 401, dtype=torch.float64)
    slopes = torch.func.jacfwd(lambda h: torch.special.ndtr((grid - moments(h)[0]) / moments(h)[1]))(output)
    slopes = slopes.reshape(len(grid), -1)
    found = information(family, Euclidean(), output[None])[0]
    torch.testing.assert_close(found, 2 * slopes.T @ slopes * 0.05, rtol=1e-9, atol=1e-12)


def test_the_joint_distance_of_several_outputs_is_a_known_multiple():
    outputs, std = 3, 0.5
    # y - y' is normal with variance 2 std^2, and E[s s'^T | y - y'] is linear in its square.
    joint = integrate.quad(lambda r: r * (r**2 / outputs - 1) * stats.chi.pdf(r, outputs), 0, np.inf)[0]
    joint /= math.sqrt(2) * std
    ratio = math.sqrt(math.pi) * math.gamma((outputs + 1) / 2) / (outputs * math.gamma(outputs / 2))
    separate = information(im.families.Gaussian(std), Euclidean(), torch.zeros(1, dtype=torch.float64))
    assert ratio * float(separate) == pytest.approx(joint)


@pytest.mark.parametrize(
    ("family", "distance", "reason"),
    [
        (im.families.Gamma(), Euclidean(), "from_scores"),
        (im.families.Gaussian(), ZeroOne(), "between classes"),
        (im.families.Gaussian(), Euclidean(CLOUD), "between classes"),
        (im.families.Categorical(), Euclidean(), "where the classes lie"),
        (im.families.Categorical(), Ordinal([1, 2, 3]), "over 3 outcomes, but the output has 6"),
        (im.families.Categorical(), lambda p: gaps(p[:4]), "over 4 outcomes"),
        (im.families.Categorical(), lambda p: gaps(p) ** 3, "conditionally negative"),
        (im.families.Categorical(), Ordinal, "not a distance"),
        (im.families.Categorical(), None, "not a distance"),
    ],
)
def test_refusals(family, distance, reason):
    with pytest.raises(im.ArgumentError, match=reason):
        information(family, distance, torch.randn(2, 6))

"""The information of torch's distributions, and of users' own, against quadrature and textbook forms."""

import math

import pytest
import torch
from torch import distributions as td
from torch.special import polygamma

import infometric as im
from infometric.geometry.families.lookup import as_family
from tests import oracle
from tests.geometry import catalogue
from tests.geometry.catalogue import EXACT, MOVING, SAMPLED, Shift

ALL = EXACT | SAMPLED
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
DENSE = {"structure": "dense", "estimator": im.Exact()}


def some(outputs, count=2):
    return 0.6 * torch.rand(count, outputs, dtype=torch.float64) - 0.3


def information(make, x, compute=im.fisher, **settings):
    model = Shift(x.shape[-1]).to(x.device, x.dtype)
    return compute(model, x, im.families.Distribution(make), **DENSE | settings)


def z_scores(info, expected):
    """Of the diagonal, allowing for the quadrature's own error."""
    error = info.diagonal()["bias"].cpu() - expected.diagonal()
    return error / (info.stderr()["bias"].cpu() + 2e-4 * expected.diagonal().max())


def test_the_catalogue_has_all_of_torchs_classes():
    classes = {name for name, kind in vars(td).items() if hasattr(kind, "log_prob")}
    assert classes - ALL.keys() - MOVING.keys() == {"Distribution", "ExponentialFamily"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", EXACT)
def test_a_closed_form_or_a_sum_is_exact(name, device, request):
    if (name, device) == ("ContinuousBernoulli", "cuda") and request.config.getoption("--simulate-cuda"):
        pytest.skip("the second derivative of its divergence crashes the simulated CUDA")
    outputs, make, rule = EXACT[name]
    x = some(outputs)
    expected = sum(catalogue.fisher(make, row, rule) for row in x) / len(x)
    info = information(make, x.to(device))
    assert (info.relative_error, list(info.notes)) == (0, [])
    quadrature = {"Wishart": 1e-3, "Laplace": 1e-4}.get(name, 1e-5)  # a coarse grid, and a kink
    assert oracle.distance(info.to_dense().cpu(), expected) < quadrature
    single = information(make, x.float().to(device))
    assert oracle.distance(single.to_dense().cpu().double(), info.to_dense().cpu()) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SAMPLED)
def test_draws_are_within_their_bars(name, device):
    outputs, make, rule = SAMPLED[name]
    x = some(outputs, 1)
    expected = catalogue.fisher(make, x[0], rule)
    info = information(make, x.repeat(64, 1).to(device))
    assert "drawn outcomes" in info.notes[0]
    assert z_scores(info, expected).abs().max() < 3.5
    assert z_scores(info, 1.25 * expected).abs().max() > 3.5
    assert oracle.distance(info.to_dense().cpu(), expected) < 0.06


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name for name in ALL if name != "Wishart"])
def test_the_energetic_information_is_within_its_bars(name, device):
    outputs, make, rule = ALL[name]
    x = some(outputs, 1)
    expected = catalogue.energetic(make, x[0], rule)
    info = information(
        make,
        x.repeat(128 if name in ("a rare component", "Gumbel") else 16, 1).to(device),
        im.energetic,
        distance=im.distances.Euclidean(),
    )
    slack = 4 * info.relative_error + 0.01
    assert slack < 0.6
    assert oracle.distance(info.to_dense().cpu(), expected) < slack


def test_a_coordinate_that_hardly_moves_the_outcome_spoils_no_other():
    """Its estimate is all noise, and may be near zero or below."""

    def make(h):
        normal = td.Independent(td.Normal(h[:, :2], h[:, 2:].exp()), 1)
        return catalogue.transformed(normal, td.AffineTransform(0, h.new_tensor([1, 1e-3])))

    x = torch.zeros(400, 4, dtype=torch.float64)
    info = information(make, x, im.energetic, distance=im.distances.Euclidean())
    assert (info.diagonal()["bias"] * math.sqrt(math.pi)).tolist() == pytest.approx([1, 0, 0.5, 0], abs=0.03)
    assert info.relative_error < 0.2


@pytest.mark.parametrize("name", ALL)
def test_a_small_steps_divergence_is_half_its_squared_length(name):
    outputs, make, rule = ALL[name]
    x, step = some(outputs, 1), 1e-3 * torch.randn(outputs, dtype=torch.float64)
    family, many = as_family(im.families.Distribution(make)), x.repeat(64, 1).requires_grad_()
    before, after = (family.read(point, None).detach() for point in (many, many + step))
    expected = step @ catalogue.fisher(make, x[0], rule) @ step / 2
    tolerance = 0.01 if name.endswith(("Normal", "Binomial", "counts")) else 0.1
    assert abs(family.divergence(before, after).mean() / expected - 1) < tolerance


@pytest.mark.parametrize("name", ALL)
def test_the_empirical_fisher_squares_the_gradient_of_log_prob(name):
    outputs, make, (nodes, weights) = ALL[name]
    x = some(outputs, 1)
    probs, scores = catalogue.scores_of(make, x[0], (nodes, weights))
    picks = probs.multinomial(5, replacement=True)
    family, data = im.families.Distribution(make), [(x.repeat(5, 1), nodes[picks])]
    info = im.fisher(Shift(outputs), data, family, structure="dense", estimator=im.Empirical())
    assert oracle.distance(info.to_dense(), scores[picks].T @ scores[picks] / 5) < 1e-6


def test_textbook_forms_hold_at_extreme_parameters():
    def found(make, *parameters):
        return information(make, torch.tensor([parameters], dtype=torch.float64)).to_dense()

    for df in (0.3, 5.0, 1e6):  # Lange, Little and Taylor (1989)
        expected = torch.tensor([df + 1, 2 * df], dtype=torch.float64).diag() / (df + 3) * 1e6
        torch.testing.assert_close(found(lambda h, df=df: td.StudentT(df, *h.T), 9.0, 1e-3), expected)
    for alphas in ([0.01, 0.02], [500.0, 0.5], [0.1, 3.0, 2000.0, 40.0]):
        alpha = torch.tensor(alphas, dtype=torch.float64)
        expected = polygamma(1, alpha).diag() - polygamma(1, alpha.sum())
        make = td.Dirichlet if len(alphas) > 2 else lambda h: td.Beta(*h.T)
        torch.testing.assert_close(found(make, *alphas), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("mean", [1e-4, 0.7, 60.0, 5000.0])
@pytest.mark.parametrize("size", [0.05, 2.0, 300.0])
def test_a_negative_binomial_is_exact_at_any_mean(mean, size):
    """In the logarithms of the mean and the size, by the series of Lawless (1987)."""
    x = torch.tensor([[mean, size]], dtype=torch.float64).log()
    counts = torch.arange(int(100 + 25 * (mean + mean / size)), dtype=torch.float64)

    def make(h):
        return td.NegativeBinomial(h[..., 1].exp(), logits=h[..., 0] - h[..., 1])

    above = make(x).log_prob(counts).exp().flip(0).cumsum(0).flip(0)[1:]
    of_size = size**2 * (above / (size + counts[:-1]) ** 2).sum() - mean * size / (mean + size)
    info = information(make, x)
    assert info.relative_error == 0
    expected = torch.tensor([mean * size / (mean + size), of_size], dtype=torch.float64).diag()
    torch.testing.assert_close(info.to_dense(), expected, rtol=1e-5, atol=1e-10 * min(mean, size))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((3, 1), (3, -1)),
        ((0.1, 5), (40, 0)),
        ((200, 2), (0.5, 6)),
        ((2, -math.inf), (3, 0)),
        ((2, 1), (2, 1)),
    ],
)
def test_the_divergence_of_negative_binomials_is_the_sum_over_counts(before, after):
    family = as_family(im.families.Distribution(lambda h: td.NegativeBinomial(h[:, 0], logits=h[:, 1])))
    points = [torch.tensor([row], dtype=torch.float64) for row in (before, after)]
    counts = torch.arange(6000 if before[1] > -math.inf else 1, dtype=torch.float64)
    first, second = (family.function(point.clamp_min(-800)).log_prob(counts) for point in points)
    found = family.divergence(*(family.read(point, None) for point in points))
    torch.testing.assert_close(found[0], (first.exp() * (first - second)).sum(), rtol=1e-9, atol=1e-12)


def test_a_large_normal_vector_has_the_trace_formula():
    size = 6
    x = 0.3 * torch.randn(1, size + size**2, dtype=torch.float64)

    def covariance(h):
        root = h[..., size:].unflatten(-1, (size, size))
        return root @ root.mT + torch.eye(size)

    slopes = torch.linalg.solve(covariance(x[0]), torch.func.jacrev(covariance)(x[0]).permute(2, 0, 1))
    expected = torch.einsum("iab,jba->ij", slopes, slopes) / 2
    expected[:size, :size] = covariance(x[0]).inverse()
    info = information(lambda h: td.MultivariateNormal(h[..., :size], covariance(h)), x)
    assert oracle.distance(info.to_dense(), expected) < 1e-12


@pytest.mark.parametrize("name", MOVING)
def test_a_support_that_moves_is_refused(name):
    outputs, make = MOVING[name]
    with pytest.raises(im.ModelError, match="support"):
        information(make, some(outputs))


def test_a_support_that_moves_undeclared_is_refused():
    class Delayed(catalogue.Logistic):
        def sample(self, sample_shape=()):
            return self.loc + td.Exponential(1 / self.scale).sample(sample_shape)

        def log_prob(self, value):
            return (self.loc - value) / self.scale - self.scale.log()

    with pytest.raises(im.ModelError, match="does not average to zero"):
        information(catalogue.located(Delayed)[1], some(2))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda h: h, im.ShapeError, "not a torch.distributions object"),
        (lambda h: td.Independent(td.Normal(h, 1), 2), im.ShapeError, "examples"),
        (lambda h: td.Normal(h.T, 1), im.ShapeError, "Axis 0|examples"),
        (lambda h: td.Normal(h, h - 1, validate_args=False), im.NonFiniteError, "range"),
        (lambda h: td.Normal(h * math.nan, 1, validate_args=False), im.NonFiniteError, "NaN"),
    ],
)
def test_what_is_no_distribution_of_the_examples_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        information(make, some(2, 3))


@pytest.mark.parametrize("family", [im.families.Distribution(EXACT["Normal"][1]), {0: "gaussian"}], ids=repr)
def test_what_needs_an_exponential_family_says_so(family):
    model, x = Shift(2), some(2)
    for compute in (
        lambda: im.fisher(model, x, family, estimator=im.NegativeHessian()),
        lambda: im.fisher(model, x, family, estimator=im.Mixed(0.5)),
        lambda: im.variance(model, x, family, im.Score()),
        lambda: im.optimal_alpha(model, x, family),
        lambda: im.advise(model, x, family),
    ):
        with pytest.raises(im.ArgumentError, match="need an exponential family"):
            compute()


class Rating(td.Distribution):
    """An ordered logit with the levels from ``least`` to ``most``, whose log_prob raises for others."""

    def __init__(self, eta, least, most):
        self.eta, self.least, self.most = eta, least, most
        super().__init__(eta.shape, validate_args=False)

    @property
    def support(self):
        return td.constraints.integer_interval(self.least, self.most)

    def classes(self):
        below = (torch.arange(self.most - self.least) - 1 - self.eta[:, None]).sigmoid()
        return td.Categorical(below.diff(prepend=0 * below[:, :1], append=1 + 0 * below[:, :1]))

    def log_prob(self, value):
        return self.classes().log_prob(value - self.least)

    def sample(self, sample_shape=()):
        return self.classes().sample(sample_shape) + self.least


@pytest.mark.parametrize("levels", [(0, 1), (1, 5), (-2, 2)])
@pytest.mark.parametrize("energetic", [False, True])
def test_a_users_class_is_summed_over_its_declared_support_alone(levels, energetic):
    x = some(1)
    settings = {"compute": im.energetic, "distance": im.distances.Euclidean()} if energetic else {}
    info = information(lambda h: Rating(h[:, 0], *levels), x, **settings)
    probs, above, below = (Rating(x[:, 0] + step, *levels).classes().probs for step in (0, 1e-5, -1e-5))
    slopes = (above - below) / 2e-5
    terms = 2 * slopes.cumsum(1).square() if energetic else slopes.square() / probs
    assert info.relative_error == 0
    assert info.trace() == pytest.approx(float(terms.sum(1).mean()), rel=1e-7)


def test_one_hot_classes_are_ordered_under_ordinal():
    x, settings = some(4), {"distance": im.distances.Ordinal()}
    info = information(lambda h: td.OneHotCategorical(logits=h), x, im.energetic, **settings)
    expected = im.energetic(Shift(4).double(), x, "categorical", **DENSE | settings)
    assert oracle.distance(info.to_dense(), expected.to_dense()) < 1e-10


def test_pooled_batches_keep_their_own_numbers_of_trials():
    model, data = Shift(4).double(), [(some(4, 200), torch.full((200,), trials)) for trials in (5, 1, 1, 2)]

    def forward(model, batch):
        return td.Multinomial(int(batch[1][0]), logits=model(batch[0]))

    info = im.fisher(model, data, "distribution", forward=forward, estimator=im.Adaptive(0.1))
    expected = torch.cat([forward(model, batch).variance for batch in data]).mean(0).detach()
    assert oracle.distance(info.diagonal()["bias"], expected) < 0.1

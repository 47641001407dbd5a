import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import infometric as im
from tests.oracle import distance, jacobian
from tests.theory import labels
from tests.theory.labels import F64, LAWS, Network, covariance, entrywise, mean
from tests.zoo import Net

bounds, SLACK = im.bounds, 1 + 1e-9
seeds, orders = st.integers(0, 10**6), st.sampled_from([1, 1.5, 2, 3, math.inf])
cases = st.sampled_from(
    [
        ("categorical", 1),
        ("categorical", 2),
        ("bernoulli", 3),
        ("poisson", 1),
        ("heteroscedastic", 1),
        ("classes", 1),
    ]
)


def random_network(seed, name, positions):
    torch.manual_seed(seed)
    return Network(LAWS[name], positions), torch.randn(1, 1, dtype=F64)


def random_expansion(seed, name, positions, hessian=True):
    return im.expand(*random_network(seed, name, positions), LAWS[name].family, hessian=hessian)


def random_case(seed, name, positions):
    model, x = random_network(seed, name, positions)
    return im.expand(model, x, LAWS[name].family), *labels.tables(LAWS[name], model, x)[0]


def of_one_parameter(function, family, at=0.0):
    model = Net(lambda m, x: function(m.theta)[None], theta=nn.Parameter(torch.tensor([at], dtype=F64)))
    return im.expand(model, torch.zeros(1, 1), family)


@given(seeds, cases, orders, st.booleans())
def test_covariances_are_within_their_bounds(seed, case, p, sharp):
    """Theorems 7, 8 and A.6, and Lemmas A.4 and A.5."""
    at, weights, first, second = random_case(seed, *case)
    options = {"samples": 3, "p": p, "sharp": sharp}
    for values, norm_bound, entries in [
        (first, bounds.score_covariance, bounds.score_entries),
        (second, bounds.hessian_covariance, bounds.hessian_entries),
    ]:
        truth = covariance(weights, values, values) / 3
        assert truth.flatten().norm(p) <= float(norm_bound(at, **options)) * SLACK
        assert (truth.abs() <= entries(at, **options, full=True) * SLACK + 1e-15).all()
        assert torch.allclose(entries(at, **options), entrywise(entries(at, **options, full=True)))
        assert norm_bound(at, sharp=True).value <= norm_bound(at).value * SLACK


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, math.inf])
def test_the_bounds_are_the_papers_formulas_over_several_positions(p):
    at = random_expansion(0, "categorical", 2)
    probs, q = at.output.softmax(-1), math.inf if p == 1 else 1 / (1 - 1 / p)
    joint = list(itertools.product(range(3), repeat=2))
    weights = torch.stack([probs[0, a] * probs[1, b] for a, b in joint])
    residuals = (torch.eye(3)[torch.tensor(joint)] - probs).flatten(1)
    outer = residuals[:, :, None] * residuals[:, None]
    second, excess = mean(weights, outer), covariance(weights, outer, outer)
    expected = at.jacobian.flatten().norm(p) ** 4 * excess.flatten().norm(q)
    assert bounds.score_covariance(at, p=p).value == pytest.approx(float(expected), rel=1e-9)
    expected = at.hessian.flatten().norm(p) ** 2 * second.flatten().norm(q)
    assert bounds.hessian_covariance(at, p=p).value == pytest.approx(float(expected), rel=1e-9)
    sharp = bounds.excess_moment(at.cumulants, sharp=True)
    assert (sharp.value, sharp.actual) == pytest.approx(
        (float(entrywise(excess).sum()), float(excess.norm())), rel=1e-9
    )


@given(seeds, st.sampled_from(["categorical", "classes"]), st.sampled_from([1, 1.5, 3, math.inf]))
def test_a_moment_too_large_to_write_out_is_bounded_with_a_note(seed, name, p):
    at = random_expansion(seed, name, 1, hessian=False)
    exact = bounds.score_covariance(at, p=p)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("infometric.theory.bounds.moments._MAX_EXCESS_ELEMENTS", 0)
        ceiling = bounds.score_covariance(at, p=p)
    assert exact.value <= ceiling.value < 30 * exact.value
    assert (bool(exact.note), bool(ceiling.note)) == (False, True)


@given(seeds, st.sampled_from(list(LAWS)), st.integers(1, 3))
def test_moment_norms_are_within_their_bounds(seed, name, positions):
    """Lemma 9."""
    torch.manual_seed(seed)
    cumulants = LAWS[name].family.cumulants(LAWS[name].adapt(2 * torch.randn(positions, *LAWS[name].event)))
    paper, sharp = bounds.excess_moment(cumulants), bounds.excess_moment(cumulants, sharp=True)
    assert sharp.actual <= sharp.value * SLACK <= paper.value * SLACK**2
    assert bounds.information(cumulants).actual <= bounds.information(cumulants).value * SLACK


def test_theorem_7_needs_the_fourth_power():
    at = of_one_parameter(lambda theta: 3 * theta, "gaussian")
    truth, printed = 2 * 3**4, 2 * 3**2
    assert at.variance(im.Score()).item() == pytest.approx(truth)
    assert printed < truth == pytest.approx(bounds.score_covariance(at).value)


def test_theorems_8_and_a6_need_entrywise_norms_and_p_on_the_left():
    at = of_one_parameter(lambda theta: torch.cat([theta**2, -(theta**2)]) / 2, "categorical")
    induced = torch.linalg.matrix_norm(at.cumulants.tensor(2)[0], 1)
    assert (
        induced
        < at.variance(im.NegativeHessian())
        == pytest.approx(bounds.hessian_covariance(at, p=math.inf).value)
    )
    model = Net(lambda m, x: m.theta.sum().square().view(1, 1), theta=(3,))
    at = im.expand(model, torch.zeros(1, 1), "gaussian")
    truth = at.covariance(im.NegativeHessian())
    assert truth.max() <= bounds.hessian_covariance(at, p=math.inf).value < truth.sum()


def test_the_misprinted_displays_of_theorems_4_and_6_are_not_the_covariance():
    at, weights, first, second = random_case(0, "categorical", 1)
    J, H, K = at.jacobian[0], at.hessian[0], at.cumulants.moment_tensor()[0]
    raw = torch.einsum("l,lij,lkm->ijkm", weights, first, first)
    assert distance(torch.einsum("abcd,ai,bj,ck,dl->ijkl", K, J, J, J, J), raw) < 1e-9
    assert distance(torch.einsum("abcd,ai,bj,ak,bl->ijkl", K, J, J, J, J), raw) > 0.5
    information, truth = at.cumulants.tensor(2)[0], entrywise(covariance(weights, second, second))
    assert distance(torch.einsum("ab,aij,bij->ij", information, H, H), truth) < 1e-9
    assert distance(torch.einsum("ab,aij->ij", information, H), truth) > 0.5


def chance_of_psd(logit, slope, bend, samples):
    """For a Bernoulli output, over the binomial count of ones."""
    p, ones = torch.tensor(logit, dtype=F64).sigmoid(), torch.arange(samples + 1, dtype=F64)
    estimates = p * (1 - p) * slope**2 - (ones / samples - p) * bend
    return float(torch.distributions.Binomial(samples, p).log_prob(ones).exp()[estimates >= 0].sum())


@given(st.floats(-2, 2), st.floats(0.5, 2), st.floats(-1, 1), st.integers(1, 60))
def test_the_second_estimator_is_psd_as_often_as_promised(logit, slope, bend, samples):
    """Theorem 10."""
    at = of_one_parameter(lambda theta: logit + slope * theta + bend * theta**2 / 2, "bernoulli")
    paper, sharp = (bounds.psd_probability(at, samples=samples, sharp=sharp) for sharp in (False, True))
    assert paper.value - 1e-9 <= sharp.value <= chance_of_psd(logit, slope, bend, samples) + 1e-9
    assert paper.vacuous == (paper.value == 0)


@given(seeds, st.integers(1, 7))
def test_the_psd_bound_holds_for_several_classes_and_parameters(seed, samples):
    torch.manual_seed(seed)
    mix, bend = 2 * torch.eye(3, 2, dtype=F64), 0.1 * torch.randn(3, 2, 2, dtype=F64)
    model = Net(
        lambda m, x: (mix @ m.theta + bend @ m.theta @ m.theta)[None],
        theta=nn.Parameter(0.1 * torch.randn(2, dtype=F64)),
    )
    x = torch.zeros(1, 1)
    ((weights, _, second),) = labels.tables(LAWS["categorical"], model, x)
    draws = torch.tensor(list(itertools.product(range(3), repeat=samples)))
    chance = weights[draws].prod(1) @ (torch.linalg.eigvalsh(second[draws].mean(1))[:, 0] >= 0).double()
    at = im.expand(model, x, "categorical")
    paper, sharp = (bounds.psd_probability(at, samples=samples, sharp=sharp).value for sharp in (False, True))
    assert paper <= sharp <= chance + 1e-9


def test_theorem_10_has_only_the_samples_under_its_root():
    at = of_one_parameter(lambda theta: theta + 0.3 * theta**2, "bernoulli")
    printed = 1 - 1 / (math.sqrt(2 * 0.25) / (0.6 * 0.5)) ** 2
    assert bounds.psd_probability(at, samples=2).value == pytest.approx(0.28)
    assert 0.28 < chance_of_psd(0.0, 1, 0.6, 2) < printed


def test_a_vacuous_bound_says_so():
    singular = bounds.psd_probability(random_expansion(0, "categorical", 1), samples=10**12)
    assert (singular.value, singular.vacuous) == (0, True)
    assert "vacuous. The Fisher is singular" in str(singular)
    assert bounds.psd_probability(of_one_parameter(lambda theta: theta + theta**2, "bernoulli")).vacuous
    variance = {"weight": torch.ones(4)}
    assert bounds.confidence_radius(variance, fisher={"weight": torch.ones(4)}).vacuous
    assert not bounds.confidence_radius(variance, fisher={"weight": 10 * torch.ones(4)}).vacuous


@settings(max_examples=12)
@given(seeds, cases, st.integers(1, 5), st.booleans())
def test_no_eigenvalue_is_below_the_floor(seed, case, samples, sharp):
    """Theorem 11."""
    at = random_expansion(seed, *case)
    floor = bounds.eigenvalue_floor(at, at.draw(samples, seed), sharp=sharp)
    assert floor.value <= floor.actual + 1e-12


def test_the_eigenvalue_floor_is_attained():
    at = of_one_parameter(lambda theta: theta + 2 * theta**2, "bernoulli")
    assert bounds.eigenvalue_floor(at, torch.ones(3)).value == pytest.approx(-2)
    sharp = bounds.eigenvalue_floor(at, torch.ones(3), sharp=True)
    assert (sharp.value, sharp.actual) == pytest.approx((-1.75, -1.75))


@settings(max_examples=12)
@given(seeds, cases, st.floats(0.05, 0.95))
def test_estimates_stay_within_the_confidence_radius(seed, case, confidence):
    """Lemma 12, and with it Lemma A.1."""
    at, weights, first, second = random_case(seed, *case)
    for values, estimator in [(first, im.Score()), (second, im.NegativeHessian())]:
        radius = bounds.confidence_radius(at.variance(estimator), confidence=confidence).value
        assert weights[(values - at.fisher()).norm(dim=(1, 2)) <= radius].sum() >= confidence
        count = bounds.samples_needed(at.variance(estimator), radius / 2.5, confidence=confidence)
        assert count == 7


def test_both_estimators_are_consistent():
    """Proposition 1."""
    at = random_expansion(0, "categorical", 1)
    draws = at.draw(100_000)
    for estimator, alpha in [(im.Score(100_000), 1), (im.NegativeHessian(100_000), 0)]:
        radius = bounds.confidence_radius(at.variance(estimator), confidence=0.99).value
        assert (
            (at.estimate(draws, alpha) - at.fisher()).norm()
            < radius
            < (at.estimate(draws[:1], alpha) - at.fisher()).norm()
        )


def test_the_proof_of_lemma_12_has_its_inequalities_reversed():
    at = of_one_parameter(lambda theta: math.log(0.4 / 0.6) + theta**2 / 2, "bernoulli")
    total = at.variance(im.NegativeHessian()).item()
    weights, squared_errors = torch.tensor([0.6, 0.4]), torch.tensor([0.4, 0.6]) ** 2
    assert weights[squared_errors <= 0.1].sum() < total / 0.1  # printed with >=
    assert 1 - 0.7 < weights[squared_errors >= total / 0.7].sum() <= 0.7  # printed with <= 1 - eps


@pytest.mark.parametrize("seed", range(3))
def test_remark_a61(seed):
    at, weights, first, _ = random_case(seed, "categorical", 1)
    tensor = covariance(weights, first, first)
    assert at.jacobian.abs().max() <= torch.linalg.matrix_norm(at.jacobian[0], 2) * SLACK
    assert at.covariance(im.Score()).abs().sum() <= tensor.numel() ** 0.5 * tensor.norm()


ACTIVATIONS = [
    nn.Tanh,
    nn.ReLU,
    nn.GELU,
    nn.SiLU,
    nn.Mish,
    nn.SELU,
    nn.Softplus,
    lambda: nn.LayerNorm(4, 1e-2),
]


@given(seeds, st.sampled_from(ACTIVATIONS))
def test_layer_jacobians_and_their_bounds(seed, activation):
    """Lemmas 13 to 15."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(2, 4), activation(), nn.Linear(4, 4), activation(), nn.Linear(4, 3)
    ).double()
    x = torch.randn(1, 2, dtype=F64, requires_grad=True)
    layers, logits = bounds.layer_jacobians(model, x), model(x)[0]
    assert list(layers) == ["0", "2", "4"]
    assert torch.allclose(layers["0"].to_inputs, jacobian(logits, [x]), atol=1e-12)
    for name, layer in layers.items():
        weight, bias = model[int(name)].parameters()
        truth = torch.cat(
            [jacobian(logits, [weight]).view(3, *weight.shape), jacobian(logits, [bias])[..., None]], -1
        )
        assert torch.allclose(layer.jacobian(), truth, rtol=1e-9, atol=1e-12)
        slope = jacobian(logits.log_softmax(-1)[1], [weight]).view(weight.shape)
        assert torch.allclose(layer.gradient(torch.eye(3)[1] - logits.softmax(-1))[:, :-1], slope, atol=1e-12)
        assert layer.frobenius.actual == pytest.approx(float(truth.norm()), rel=1e-9)
        # With a factor of rank one, the tensor's spectral norm is that of its unfolding.
        assert layer.spectral.actual == pytest.approx(
            float(torch.linalg.matrix_norm(truth.flatten(1), 2)), rel=1e-9
        )
        assert layer.frobenius.actual <= layer.frobenius.value * SLACK
        assert layer.spectral.actual <= layer.spectral.value * SLACK


def test_lemma_14_needs_the_root_of_the_outputs_at_the_last_layer():
    (layer,) = bounds.layer_jacobians(nn.Sequential(nn.Linear(2, 3)), torch.ones(1, 2)).values()
    assert layer.inputs.norm() < layer.frobenius.actual == pytest.approx(layer.frobenius.value)


@pytest.mark.parametrize("activation", [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.SELU()])
def test_lemmas_14_and_15_need_the_slope_of_a_steep_activation(activation):
    grid = torch.linspace(-4, 4, 80_001, dtype=F64).requires_grad_()
    steepest = grid[torch.autograd.grad(activation(grid).sum(), grid)[0].argmax()].detach()
    model = nn.Sequential(nn.Linear(1, 1, bias=False), activation, nn.Linear(1, 1, bias=False)).double()
    nn.utils.vector_to_parameters(torch.stack([steepest, steepest**0]), model.parameters())
    bound = bounds.layer_jacobians(model, torch.ones(1, 1, dtype=F64))["0"].spectral
    assert 1 < bound.actual <= bound.value < 1.001 * bound.actual  # the printed bound is 1


def test_bad_input_is_refused():
    at = random_expansion(0, "categorical", 2)
    for call, error in [
        (lambda: bounds.score_covariance(at, p=0.5), im.ArgumentError),
        (lambda: bounds.hessian_entries(at, samples=0), im.ArgumentError),
        (lambda: bounds.eigenvalue_floor(at, torch.zeros(5)), im.ShapeError),
        (lambda: bounds.confidence_radius(torch.ones(1), confidence=95), im.ArgumentError),
        (lambda: bounds.samples_needed(-torch.ones(1), 1.0), im.ArgumentError),
        (
            lambda: bounds.psd_probability(
                im.expand(nn.Linear(1, 1), torch.ones(1, 1), "poisson", hessian=False)
            ),
            im.ArgumentError,
        ),
        (lambda: bounds.layer_jacobians(Network(LAWS["poisson"]), torch.ones(1, 1)), im.ModelError),
        (lambda: bounds.layer_jacobians(nn.Sequential(nn.Linear(2, 2)), torch.ones(3, 2)), im.ShapeError),
    ]:
        with pytest.raises(error):
            call()


def test_layer_jacobians_use_a_pruned_layers_present_weight():
    model, x = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(1, 2)
    prune.l1_unstructured(model[2], "weight", 2)
    with torch.no_grad():
        model[2].weight_orig *= 2
    to_outputs = bounds.layer_jacobians(model, x.double())["0"].to_outputs
    assert distance(to_outputs, jacobian(model(x), [model[0].bias]).double()) < 1e-6


MISUSES = {
    "model for expansion": lambda model, at: bounds.score_covariance(model),
    "model for entries": lambda model, at: bounds.hessian_entries(model),
    "model for floor": lambda model, at: bounds.eigenvalue_floor(model, at.draw(1)),
    "model for change": lambda model, at: im.ChangeOfCoordinates.weight_norm(model).expansion(model),
    "expansion for cumulants": lambda model, at: bounds.excess_moment(at),
    "matrix for cumulants": lambda model, at: bounds.information(at.fisher()),
    "no variance": lambda model, at: bounds.confidence_radius({}),
    "object for fisher": lambda model, at: bounds.confidence_radius(torch.ones(1), fisher=at),
    "tiny radius": lambda model, at: bounds.samples_needed(torch.ones(1), 1e-200),
    "tiny rtol": lambda model, at: im.advise(model, torch.ones(1, 2), "categorical", rtol=1e-200),
    "alpha": lambda model, at: at.estimate(at.draw(1), math.nan),
    "nan input": lambda model, at: bounds.layer_jacobians(model, torch.full((1, 2), math.nan)),
    "score": lambda model, at: bounds.layer_jacobians(model, torch.ones(1, 2))["0"].gradient(torch.ones(5)),
    "map to a list": lambda model, at: im.ChangeOfCoordinates(lambda xi: [xi], at.point),
    "one logit": lambda model, at: at.family.cumulants(torch.tensor(1.0)),
    "order": lambda model, at: at.cumulants.tensor(2.0),
    "no outputs": lambda model, at: im.residual("poisson", torch.zeros(0)),
    "seed": lambda model, at: im.residual("poisson", torch.zeros(1), seed="a"),
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_a_misuse_gets_an_error_of_ours(misuse):
    model = nn.Sequential(nn.Linear(2, 3))
    at = im.expand(model, torch.ones(1, 2), "categorical")
    with pytest.raises(im.InfometricError):
        misuse(model, at)

import math

import mpmath
import pytest
import torch

import infometric as im
from infometric.core.random import keyed_generator
from tests.oracle import distance
from tests.theory.labels import F64, LAWS, Classes, Waiting, at_labels

each_law = pytest.mark.parametrize("law", LAWS.values(), ids=LAWS)


def outputs_for(law, count=3):
    return law.adapt(0.7 * torch.randn(count, *law.event, dtype=F64))


def central_moments(law, output):
    labels, weights = law.outcomes(output)
    statistic = law.statistic(labels)
    d = statistic - weights @ statistic
    formulas = ["l,la,lb->ab", "l,la,lb,lc->abc", "l,la,lb,lc,ld->abcd"]
    return weights @ statistic, *(torch.einsum(f, weights, *[d] * n) for n, f in enumerate(formulas, start=2))


def pairings(second):
    return sum(torch.einsum(f"{pair}->abcd", second, second) for pair in ("ab,cd", "ac,bd", "ad,bc"))


@each_law
def test_factor_trace_and_score_follow_from_the_density(law):
    outputs, family = outputs_for(law), law.family
    columns = torch.stack(list(family.factor(outputs).columns(family.rank(outputs.shape[1:]))), 1)
    for output, factor, trace in zip(outputs, columns.flatten(1), family.trace(outputs), strict=True):
        weights, scores, _ = at_labels(law, output)
        information = scores.T @ (weights[:, None] * scores)
        factor = factor.view(-1, output.numel())
        assert distance(factor.T @ factor, information) < 1e-9
        assert distance(trace, information.trace()) < 1e-9
        labels, _ = law.outcomes(output)
        found = family.score(output.expand(len(labels), *output.shape), labels)
        assert distance(found.reshape(scores.shape), scores) < 1e-9


@each_law
def test_draws_have_the_mean_of_the_density(law):
    output, count = outputs_for(law, 1), 20_000
    labels = law.family.draw(output.expand(count, *law.event))
    statistics = law.family.statistic(labels).reshape(count, -1)
    mean, second, *_ = central_moments(law, output[0])
    stderr = (second.diagonal() / count).sqrt()
    assert ((statistics.mean(0) - mean) / stderr).abs().max() < 4
    assert (
        (statistics.mean(0) - central_moments(law, output[0] - 0.3 * output[0].abs() - 0.2)[0]) / stderr
    ).abs().max() > 4


@each_law
def test_a_probe_has_the_information_as_its_covariance(law):
    output, count = outputs_for(law, 1), 20_000
    probes = law.family.factor(output.expand(count, *law.event)).probe(0, keyed_generator(output.device, 1))
    squares = probes.reshape(count, -1).square()
    weights, scores, _ = at_labels(law, output[0])
    allowed = 4 * squares.std(0) / count**0.5 + 1e-9
    assert ((squares.mean(0) - weights @ scores.square()).abs() < allowed).all()
    assert ((squares.mean(0) - 1.1 * weights @ scores.square()).abs() > allowed).any()


@each_law
def test_cumulants_moments_and_norms_match_the_density(law):
    outputs = outputs_for(law)
    found = law.family.cumulants(outputs)
    nodes = list(found.nodes())
    assert len(nodes) == found.node_count
    for row, output in enumerate(outputs):
        mean, second, third, fourth = central_moments(law, output)
        excess = fourth - torch.einsum("ab,cd->abcd", second, second)
        u, v, w, x = torch.randn(4, len(mean), dtype=F64)

        def rule(order, formula, row=row):
            weight = ("second", "third", "fourth")[order - 2]
            return sum(
                getattr(n, weight)[row] * torch.einsum(formula, *[n.vector[row]] * order) for n in nodes
            )

        pairs = [
            (found.tensor(1)[row], mean),
            (found.tensor(2)[row], second),
            (found.tensor(3)[row], third),
            (found.tensor(4)[row], fourth - pairings(second)),
            (found.moment_tensor()[row], fourth),
            (found.contract(u, v, w)[row], third @ u @ v @ w),
            (found.moment(u, v, w, x)[row], fourth @ u @ v @ w @ x),
            (found.marginals()[0][row], second.diagonal()),
            (found.marginals()[1][row], torch.einsum("aaaa->a", fourth)),
            (found.excess_trace()[row], torch.einsum("abab->", excess)),
            (rule(2, "a,b->ab"), second),
            (rule(3, "a,b,c->abc"), third),
            (rule(4, "a,b,c,d->abcd"), fourth),
        ]
        for q in (1, 1.5, 2, math.inf):
            pairs.append((found.information_norm(q)[row], second.flatten().norm(q)))
            pairs.append((found.excess_norm(q)[row], excess.flatten().norm(q)))
        for number, (value, expected) in enumerate(pairs):
            assert (value - expected).norm() < 1e-9 * max(expected.norm(), 1e-3), number


def test_the_gaussian_of_appendix_h_needs_its_square():
    h1, h2 = -2.0, -0.5
    found = im.families.NaturalGaussian().cumulants(torch.tensor([h1, h2])).tensor(2)
    assert found.flatten().tolist() == pytest.approx([1, -4, -4, 18])
    assert found[1, 1] != pytest.approx(-h1 / (2 * h2**3) + 1 / (2 * h2**2))  # as printed: -6


@pytest.mark.parametrize("gap", [0, 21, 40])
def test_class_norms_keep_their_digits_on_a_confident_model(gap):
    logits = [gap + 0.5, 0.0, -1.0]
    with mpmath.workdps(80):
        p = [mpmath.exp(logit) / sum(map(mpmath.exp, logits)) for logit in logits]
        pairs = [(a, b) for a in range(3) for b in range(3)]
        outer = [[((a == c) - p[a]) * ((b == c) - p[b]) for a, b in pairs] for c in range(3)]
        second = [sum(p[c] * outer[c][i] for c in range(3)) for i in range(9)]
        excess = [
            sum(p[c] * outer[c][i] * outer[c][j] for c in range(3)) - second[i] * second[j]
            for i in range(9)
            for j in range(9)
        ]
        expected = [float(value) for value in (mpmath.norm(second), mpmath.norm(excess), sum(excess[::10]))]
    found = im.families.Categorical().cumulants(torch.tensor(logits, dtype=F64))
    values = [found.information_norm(), found.excess_norm(), found.excess_trace()]
    assert [float(value) for value in values] == pytest.approx(expected, rel=1e-11, abs=0)


@pytest.mark.parametrize("shape", [1e-3, 5e3, 1e9])
def test_gamma_keeps_its_digits_where_its_statistics_are_collinear(shape):
    output = torch.tensor([math.log(shape), 0.0], dtype=F64)
    along = torch.tensor([shape, -1.0], dtype=F64)  # k log y - y
    for order in (2, 3, 4):
        with mpmath.workdps(60):
            k = mpmath.mpf(shape)
            expected = (
                k**order * mpmath.polygamma(order - 1, k) - (-1) ** order * math.factorial(order - 2) * k
            )
        found = im.families.Gamma().cumulants(output).contract(*[along] * order)
        assert float(found) == pytest.approx(float(expected), rel=1e-8)


def test_contractions_and_norms_work_at_50_000_classes():
    logits, u = torch.randn(50_000, dtype=F64), torch.randn(50_000, dtype=F64)
    closed, derived = im.families.Categorical().cumulants(logits), Classes().cumulants(logits)
    assert distance(closed.contract(u, u, u, u), derived.contract(u, u, u, u)) < 1e-9
    uniform = im.families.Categorical().cumulants(torch.zeros(50_000))
    assert float(uniform.information_norm()) == pytest.approx(49_999**0.5 / 50_000, rel=1e-9)
    for sharp in (False, True):
        bound = im.bounds.excess_moment(closed, sharp=sharp)
        assert 0 < bound.actual <= bound.value
    with pytest.raises(im.TooLargeError, match="contract"):
        closed.tensor(3)


def test_masked_outcomes_have_no_cumulants():
    masked = im.families.Categorical().cumulants(torch.tensor([0.0, -math.inf, 1.0]))
    assert not masked.tensor(4)[1].any()
    assert masked.excess_norm() == pytest.approx(
        im.families.Categorical().cumulants(torch.tensor([0.0, 1.0])).excess_norm()
    )
    assert im.families.Bernoulli().cumulants(torch.tensor(-math.inf)).moment_tensor() == 0


def test_bad_input_is_refused():
    with pytest.raises(im.NonFiniteError):
        Waiting().cumulants(torch.tensor([math.nan]))
    with pytest.raises(im.ShapeError):
        im.families.Gamma().cumulants(torch.zeros(3))
    cumulants = im.families.Categorical().cumulants(torch.zeros(3))
    with pytest.raises(im.ArgumentError):
        cumulants.tensor(5)
    with pytest.raises(im.ShapeError):
        cumulants.contract(torch.ones(3), torch.ones(1))


def test_cumulants_find_the_classes_on_their_axis():
    logits = torch.randn(2, 3, 5, dtype=torch.float64)
    assert torch.allclose(im.families.Categorical(dim=1).cumulants(logits).mean, logits.softmax(1).mT)


@pytest.mark.parametrize(("classes", "count"), [(2, 0), (2, 1), (6, 0), (6, 2), (6, 5), (40, 0), (40, 3)])
def test_the_softmax_tails_are_what_the_columns_leave(classes, count):
    logits = torch.randn(5, classes, dtype=F64) * torch.tensor([0, 1, 3, 10, 1])[:, None]
    logits[-1, 1:] = -math.inf
    factor = im.families.Categorical().factor(logits)
    weights = torch.stack([*factor.columns(classes - 1), torch.zeros_like(logits)], 1).square().sum(-1)
    left = torch.stack([weights[:, k:].sum(1) for k in range(count + 1)], 1)
    assert torch.allclose(factor.remaining_traces(count), left, rtol=1e-6, atol=1e-200)

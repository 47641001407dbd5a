import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

import infometric as im
from infometric.geometry import factors, softmax
from tests.oracle import distance, flat, jacobian
from tests.theory import labels
from tests.theory.labels import F64, LAWS, Network, covariance, entrywise, mean
from tests.zoo import ZOO

CATEGORICAL = LAWS["categorical"]
CASES = [(name, 1) for name in LAWS] + [(name, 2) for name in ("categorical", "bernoulli", "heteroscedastic")]


def mixed(tables, alpha, samples=1):
    """The covariance of the mean over fixed inputs."""
    per_input = [covariance(w, *[alpha * first + (1 - alpha) * second] * 2) for w, first, second in tables]
    return sum(per_input) / len(tables) ** 2 / samples


@pytest.mark.parametrize(("name", "positions"), CASES)
def test_every_closed_form_matches_enumeration(name, positions):
    law = LAWS[name]
    model, inputs = Network(law, positions), torch.randn(3, 1, dtype=F64)
    tables, args = labels.tables(law, model, inputs), (model, inputs.split(2), law.family)
    for weights, first, second in tables:  # Proposition 1 and Theorem 3
        assert distance(mean(weights, second), mean(weights, first)) < 1e-9
    for estimator, alpha in [(im.Score(2), 1), (im.NegativeHessian(2), 0), (im.Mixed(0.3, 2), 0.3)]:
        expected = mixed(tables, alpha, samples=2)
        assert distance(im.covariance(*args, estimator), expected) < 1e-9
        assert distance(im.variance(*args, estimator, structure="dense"), entrywise(expected)) < 1e-9
        assert distance(flat(im.variance(*args, estimator)), entrywise(expected).diagonal()) < 1e-9
    cross = sum(covariance(*table) for table in tables) / 9
    actual = [im.cross_covariance(*args, structure=structure) for structure in ("full", "dense", "diagonal")]
    for value, expected in zip(
        [*actual[:2], flat(actual[2])], [cross, entrywise(cross), entrywise(cross).diagonal()], strict=True
    ):
        assert (value - expected).norm() < 1e-9 * max(cross.norm(), 1e-3)


TWICE = [name for name in ZOO if name.endswith("_norm")] + ["class_token", "conv_transposed", "fourier"]


@pytest.mark.parametrize("name", TWICE)
def test_second_derivatives_match_finite_differences(name):
    model, inputs = ZOO[name].make()
    at = im.expand(model, inputs[:1], "categorical")
    move = 1e-6 * torch.randn_like(at.point)

    def jacobian_at(point):
        nn.utils.vector_to_parameters(point, model.parameters())
        return jacobian(model.eval()(inputs[:1]), list(model.parameters()))

    assert (
        distance(at.hessian @ move, (jacobian_at(at.point + move) - jacobian_at(at.point - move)) / 2) < 1e-7
    )


MODELS = [
    "log_softmax",
    "tied_transpose",
    "called_twice",
    "weight_on_left",
    "addmm",
    "arithmetic",
    "batch_norm",
]
MODELS += ["lora_merged", "frozen_and_unused", "in_place", "sorted_batch", "prelu", "bilinear", "padding_idx"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", MODELS)
def test_the_diagonal_is_right_on_awkward_models(name, device):
    model, inputs = ZOO[name].make()
    tables = labels.tables(replace(CATEGORICAL, event=model.eval()(inputs).shape[-1:]), model, inputs[:3])
    expected = 0
    for weights, first, second in tables:
        values = (0.4 * first + 0.6 * second).diagonal(dim1=1, dim2=2)
        expected = expected + weights @ (values - weights @ values).square() / 9
    actual = im.variance(model.to(device), inputs[:3].split(2), "categorical", im.Mixed(0.4))
    assert distance(flat(actual).cpu(), expected) < 1e-9


def test_masked_positions_and_classes_do_not_count():
    model, inputs = Network(CATEGORICAL, 2), torch.randn(3, 1, dtype=F64)
    masks = torch.tensor([[True, True], [False, True], [False, False]])

    def forward(model, batch):
        logits = nn.functional.pad(model(batch[0]), (0, 1), value=-torch.inf)
        return logits.where(batch[1][..., None], torch.nan), batch[1]

    parameters = list(model.parameters())
    tables = [
        labels.enumerate_labels(CATEGORICAL, model(x[None])[0, m], parameters)
        for x, m in zip(inputs, masks, strict=True)
    ]
    args, expected = (model, [(inputs, masks)], "categorical", im.Mixed(0.5)), entrywise(mixed(tables, 0.5))
    assert distance(im.variance(*args, structure="dense", forward=forward), expected) < 1e-9
    assert distance(flat(im.variance(*args, forward=forward)), expected.diagonal()) < 1e-9


def test_a_population_adds_an_unbiased_estimate_of_its_spread():
    model, population = Network(CATEGORICAL), torch.randn(2, 1, dtype=F64)
    tables = labels.tables(CATEGORICAL, model, population)
    weights, first, second = (torch.cat(parts) for parts in zip(*tables, strict=True))
    one_draw = covariance(weights / 2, *[0.3 * first + 0.7 * second] * 2)  # of an input and then its label
    samples = [population[list(picks)] for picks in itertools.product(range(2), repeat=2)]

    def average(function, *args, **kwargs):
        return (
            sum(function(model, x, "categorical", *args, error="population", **kwargs) for x in samples) / 4
        )

    assert distance(average(im.covariance, im.Mixed(0.3)), one_draw / 2) < 1e-9
    diagonal = average(lambda *args, **kwargs: flat(im.variance(*args, **kwargs)), im.Mixed(0.3))
    assert distance(diagonal, entrywise(one_draw).diagonal() / 2) < 1e-9
    cross = average(im.cross_covariance, structure="full")
    assert distance(cross, covariance(weights / 2, first, second) / 2) < 1e-9
    exact = im.fisher(model, population, "categorical", estimator=im.Exact(), error="population")
    actual = im.variance(model, population, "categorical", im.Exact(), error="population")
    assert distance(flat(actual), flat(exact.stderr()) ** 2) < 1e-9


@pytest.mark.parametrize(
    ("family", "shape", "passes"),
    [("categorical", (3,), 1), ("categorical", (4,), 2), ("bernoulli", (3,), 2)],
)
def test_probe_matches_the_enumeration_of_its_signs(family, shape, passes, monkeypatch):
    monkeypatch.setattr(softmax, "_SIGNED_COLUMNS", 1)  # so that a few classes already leave a tail
    model, x = (
        nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, *shape)).double(),
        torch.ones(1, 1, dtype=F64),
    )

    def estimate(stream):
        def signs_like(like, generator):
            return torch.tensor([next(stream) for _ in range(like.numel())]).to(like).view(like.shape)

        for module in (softmax, factors):
            monkeypatch.setattr(module, "signs_like", signs_like)
        return im.fisher(model, x, family, structure="dense", estimator=im.Probe(passes)).to_dense()

    estimate(counter := itertools.count())
    estimates = [estimate(iter(signs)) for signs in itertools.product([1.0, -1.0], repeat=next(counter))]
    weights = torch.full((len(estimates),), 1 / len(estimates), dtype=F64)
    expected, args = covariance(weights, *[torch.stack(estimates)] * 2), (model, x, family, im.Probe(passes))
    assert distance(im.covariance(*args), expected) < 1e-9
    assert distance(im.variance(*args, structure="dense"), entrywise(expected)) < 1e-9
    assert distance(flat(im.variance(*args)), entrywise(expected).diagonal()) < 1e-9


@pytest.mark.parametrize("structure", ["diagonal", "dense"])
def test_optimal_alpha_minimises_the_variance(structure):
    model, inputs = Network(CATEGORICAL), torch.randn(2, 1, dtype=F64)
    tables, args = labels.tables(CATEGORICAL, model, inputs), (model, inputs, "categorical")
    at = [entrywise(mixed(tables, alpha)) for alpha in (0, 0.5, 1)]
    low, middle, high = at if structure == "dense" else [values.diagonal() for values in at]
    slope, bend = (
        4 * middle - 3 * low - high,
        2 * (low + high - 2 * middle),
    )  # the parabola through three points
    shared = im.optimal_alpha(*args, structure=structure)
    assert shared == pytest.approx(float(-slope.sum() / (2 * bend.sum())), abs=1e-9)
    alphas = im.optimal_alpha(*args, structure=structure, per_entry=True, clip=False)
    alphas = alphas if structure == "dense" else flat(alphas)
    assert distance(alphas, -slope / (2 * bend)) < 1e-9
    assert alphas.min() < 0 or alphas.max() > 1
    clipped = im.optimal_alpha(*args, structure=structure, per_entry=True)
    assert torch.equal(clipped if structure == "dense" else flat(clipped), alphas.clamp(0, 1))


def test_optimal_alpha_is_one_where_the_estimators_coincide():
    assert im.optimal_alpha(nn.Linear(1, 1, bias=False), torch.zeros(1, 1), "bernoulli") == 1


def test_a_tiny_variance_does_not_underflow_in_float32():
    model, inputs = nn.Linear(1, 1, bias=False), torch.full((1, 1), 2.0**-60)
    assert im.variance(model, inputs, "gaussian", im.Score())["weight"].item() == 2 * 2.0**-240


def test_requests_that_cannot_work_are_refused():
    wide, inputs = nn.Linear(2000, 1000), torch.randn(2, 2000)
    with pytest.raises(im.TooLargeError, match="TiB"):
        im.variance(wide, inputs, "categorical", im.Score(), structure="dense")
    with pytest.raises(im.TooLargeError, match="covariance"):
        im.covariance(wide, inputs, "categorical", im.Score(), params="bias")
    with pytest.raises(im.TooLargeError, match="Jacobian"):
        im.expand(wide, torch.randn(1, 100, 2000), "categorical")
    with pytest.raises(im.TooLargeError, match="999 backward passes"):
        im.variance(wide, inputs, "categorical", im.Probe(), max_passes=100)
    with pytest.raises(im.ArgumentError, match="no closed form"):
        im.variance(wide, inputs, "categorical", im.Empirical())
    with pytest.raises(im.DataError, match="no examples"):
        im.variance(wide, [], "categorical", im.Score())
    with pytest.raises(im.DataError, match="population"):
        im.variance(nn.Linear(2000, 2), inputs[:1], "categorical", im.Score(), error="population")
    with pytest.raises(im.DataError, match="one input"):
        im.expand(wide, inputs, "categorical")
    with pytest.raises(im.MixingError):
        im.variance(
            nn.Sequential(nn.Linear(2000, 2), nn.Softmax(0)),
            inputs,
            "gaussian",
            im.Score(),
            structure="dense",
            params="0.bias",
        )

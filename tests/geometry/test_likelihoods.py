"""Distributions, heads and weights on networks: in every structure and estimator, and in the optimizer."""

import math
from functools import cache

import pytest
import torch
from torch import distributions as td
from torch import nn
from torch.utils.data import TensorDataset

import infometric as im
from infometric.distances import Euclidean, Ordinal
from tests import oracle
from tests.geometry import catalogue
from tests.geometry.catalogue import EXACT, SAMPLED
from tests.geometry.test_batch_values import energetic_matrix, gaps, problem, pulled_back

ALL = EXACT | SAMPLED
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
DENSE = {"structure": "dense", "estimator": im.Exact()}


@cache
def regression(name, oracle_of=catalogue.fisher):
    """A network, its inputs, its family and its true matrix."""
    outputs, make, rule = ALL[name]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs)).double()
    x = torch.randn(12, 3, dtype=torch.float64)
    expected = pulled_back(model, x, lambda _, output: oracle_of(make, output, rule))
    return model, x, im.families.Distribution(make), expected


def softmax_matrix(logits):
    return logits.softmax(0).diag() - logits.softmax(0).outer(logits.softmax(0))


@pytest.mark.parametrize("name", ["StudentT", "MultivariateNormal", "a user's counts", "a user's class"])
@pytest.mark.parametrize("structure", ["diagonal", "margins", "block", "dense", "kfac", "ekfac", "implicit"])
def test_every_structure(structure, name):
    model, x, family, expected = regression(name)
    info = im.fisher(model, x, family, structure=structure, estimator=im.Exact(), batch_size=5)
    tolerance, vector = 0.06 if name in SAMPLED else 1e-5, torch.randn(len(expected), dtype=torch.float64)
    if structure in ("dense", "implicit"):
        assert oracle.distance(info @ vector, expected @ vector) < tolerance
        assert torch.allclose(info @ vector, info @ vector, rtol=1e-12)
    elif structure in ("diagonal", "block"):
        assert oracle.distance(oracle.flat(info.diagonal()), expected.diagonal()) < tolerance
    elif structure == "kfac":  # which is exact for one example
        make, rule = ALL[name][1:]
        block = pulled_back(model, x[:1], lambda _, output: catalogue.fisher(make, output, rule))[:16, :16]
        alone = im.fisher(model, x[:1], family, structure="kfac", estimator=im.Exact()).to_dense()
        assert oracle.distance(alone[:16, :16], block) < 4 * tolerance
    else:
        assert abs(info.trace() / expected.trace() - 1) < tolerance


@pytest.mark.parametrize(
    ("name", "energetic", "estimator"),
    [
        ("a user's class", False, im.Exact()),
        ("MixtureSameFamily", False, im.Exact()),
        ("MixtureSameFamily", False, im.Probe()),
        ("MixtureSameFamily", False, im.Adaptive(0.2)),
        ("StudentT", True, im.Exact()),
        ("MixtureSameFamily", True, im.Probe()),
    ],
    ids=str,
)
def test_the_bars_cover_the_noise_of_drawn_outcomes(name, energetic, estimator):
    model, x, family, expected = regression(name, catalogue.energetic if energetic else catalogue.fisher)
    family = im.families.Distribution(family.function, draws=128)
    compute, more = (im.energetic, {"distance": Euclidean()}) if energetic else (im.fisher, {})
    data = [x.repeat(6 if isinstance(estimator, im.Probe) else 1, 1)]  # for a mean that is near normal
    runs = [compute(model, data, family, estimator=estimator, seed=seed, **more) for seed in range(16)]
    errors = torch.stack([oracle.flat(run.diagonal()) for run in runs]) - expected.diagonal()
    bars = torch.stack([oracle.flat(run.stderr()) for run in runs])
    assert (errors.abs() < 2 * bars).double().mean() > 0.93
    assert 0.9 < bars.norm() / errors.norm() < 8
    assert errors.mean(0).norm() < 3 * errors.norm() / len(runs)  # no bias shows


@pytest.mark.parametrize("estimator", [im.Probe(), im.Adaptive(0.1)], ids=repr)
@pytest.mark.parametrize("name", ["NegativeBinomial", "a user's class"])
def test_a_run_goes_on_from_its_checkpoint(name, estimator, tmp_path):
    model, x, family, _ = regression(name)

    def run(stop=None, **settings):
        def batches():
            for number, batch in enumerate(x.split(3)):
                if number == stop:
                    raise KeyboardInterrupt
                yield batch

        return im.fisher(model, batches(), family, estimator=estimator, **settings)

    checkpoint = im.Checkpoint(tmp_path / "run", every=1e-9)
    with pytest.raises(KeyboardInterrupt):
        run(3, checkpoint=checkpoint)
    assert list((tmp_path / "run").iterdir())
    resumed, whole = run(checkpoint=checkpoint), run()
    torch.testing.assert_close(resumed.diagonal(), whole.diagonal())
    torch.testing.assert_close(resumed.stderr(), whole.stderr())
    resumed.save(tmp_path / "info.safetensors")
    assert im.load(tmp_path / "info.safetensors").notes == whole.notes


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 2, batch_first=True), nn.Linear(2, 2)

    def forward(self, x, scale):
        loc, spread = self.head(self.rnn(x)[0]).unbind(-1)
        return td.TransformedDistribution(td.StudentT(4.0, loc, spread.exp()), td.AffineTransform(0, scale))


@pytest.mark.parametrize("device", DEVICES)
def test_a_forecaster_with_masked_and_weighted_steps(device):
    model, x = Forecaster().double(), torch.randn(5, 4, 2, dtype=torch.float64)
    weights, mask = torch.rand(5, 4, dtype=torch.float64), torch.rand(5, 4) > 0.3
    expected = 0
    for row, step_weights in zip(x, weights * mask, strict=True):
        output = model.head(model.rnn(row[None])[0])[0]
        jacobian = oracle.jacobian(output.flatten(), list(model.parameters()))
        variances = (2 * output[:, 1].detach()).exp()
        diagonal = torch.stack([5 / variances * step_weights, 8 * step_weights], 1) / 7
        expected = expected + jacobian.T @ (diagonal.view(-1, 1) * jacobian) / 5
    info = im.fisher(
        model.to(device),
        {"x": x, "scale": 100 * torch.rand(5, 1), "mask": mask, "weights": weights.where(mask, math.nan)},
        "distribution",
        forward=lambda model, batch: (model(batch["x"], batch["scale"]), batch["mask"]),
        weights=lambda batch: batch["weights"],
        batch_size=2,
        **DENSE,
    )
    assert oracle.distance(info.to_dense().cpu(), expected) < 1e-12


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_std = nn.Parameter(torch.tensor([-0.5, 0.2]))
        self.body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))

    def numbers(self, x):
        return torch.cat([self.body(x), self.log_std.expand(len(x), 2)], 1)

    def forward(self, x):
        output = self.body(x)
        normal = td.Independent(td.Normal(output[:, :2], self.log_std.exp()), 1)
        return td.TransformedDistribution(normal, td.TanhTransform(cache_size=1)), output[:, 2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "forward", [None, lambda model, x: model(x), lambda model, x: (model(x), x[:, 0] < 9)]
)
def test_a_squashed_policy_with_a_value_head(forward, device):
    model, x = Agent().double(), 3 * torch.randn(7, 3, dtype=torch.float64)
    each = torch.cat([(-2 * model.log_std.detach()).exp(), x.new_tensor([4, 2, 2])])
    jacobian = oracle.jacobian(model.numbers(x).flatten(), list(model.parameters()))
    expected = jacobian.T @ (each.repeat(7)[:, None] * jacobian) / 7
    family = {0: "distribution", 1: im.families.Gaussian(std=0.5)}
    info = im.fisher(model.to(device), x, family, forward=forward, batch_size=3, **DENSE)
    assert oracle.distance(info.to_dense().cpu(), expected) < 1e-12
    alone = im.fisher(model, x, family, forward=forward, params="log_std", **DENSE)
    assert oracle.distance(alone.to_dense().cpu(), expected[:2, :2]) < 1e-12


def named_heads(model, batch):
    output = model(batch[0])
    return {"action": output[:, :3], "value": output[:, 3], "counts": td.Poisson(output[:, 4:].exp())}


HEADS = {"action": "categorical", "value": "gaussian", "counts": "distribution"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore::infometric.ErrorBarWarning")
def test_heads_add_up(device):
    model, x = problem(6)
    q, weights = torch.randn(len(x), 3, dtype=torch.float64), torch.rand(len(x), dtype=torch.float64)
    weights[2] = 0

    def fisher(n, h):
        return weights[n] * torch.block_diag(softmax_matrix(h[:3]), h.new_ones(1, 1), h[4:].exp().diag())

    def energetic(n, h):
        counts = [
            catalogue.energetic(lambda a: td.Poisson(a[:, 0].exp()), a, catalogue.COUNTS) for a in h[4:, None]
        ]
        value = h.new_full((1, 1), math.pi**-0.5)
        return weights[n] * torch.block_diag(energetic_matrix(h[:3], gaps(q[n])), value, *counts)

    first, second = pulled_back(model, x, fisher), pulled_back(model, x, energetic)
    arguments = model.to(device), TensorDataset(x, q, weights), HEADS
    settings = {"forward": named_heads, "weights": lambda batch: batch[2], "batch_size": 4}
    assert oracle.distance(im.fisher(*arguments, **settings, **DENSE).to_dense().cpu(), first) < 1e-12
    distance = {"action": Ordinal(lambda batch: batch[1]), "value": Euclidean(), "counts": Euclidean()}
    found = im.energetic(*arguments, distance=distance, **settings, **DENSE)
    assert oracle.distance(found.to_dense().cpu(), second) < 1e-9
    arguments = model, TensorDataset(x.repeat(40, 1), q.repeat(40, 1), weights.repeat(40)), HEADS
    settings |= {"batch_size": 220, "params": "body.*"}
    for estimator in (im.Probe(1), im.Probe(4), im.Score(2), im.Adaptive(0.05)):
        found = oracle.flat(im.fisher(*arguments, estimator=estimator, **settings).diagonal())
        assert oracle.distance(found.cpu(), first.diagonal()[6:]) < 0.2


@pytest.mark.parametrize("structure", ["diagonal", "margins", "block", "dense", "implicit"])
def test_whole_weights_are_repeated_examples(structure):
    model, x = problem(3, examples=6)
    counts, vector = torch.tensor([1, 0, 3, 2, 0, 0]), torch.randn(19 + 15, dtype=torch.float64)
    settings = {"structure": structure, "estimator": im.Exact()}
    weighted = im.fisher(model, TensorDataset(x, counts), "categorical", weights=lambda b: b[1], **settings)
    repeated = im.fisher(model, x.repeat_interleave(counts, 0), "categorical", **settings)
    assert oracle.distance(weighted @ vector, repeated @ vector) < 1e-9


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_weights_enter_the_output_side_of_a_kronecker_product(structure):
    model, x, weights = nn.Linear(3, 1, bias=False), torch.randn(9, 3), torch.rand(9) + 0.1
    info = im.fisher(model, [(x, weights)], "gaussian", structure=structure, weights=lambda batch: batch[1])
    inputs = x.T @ x / 9
    axes = torch.linalg.eigh(inputs).eigenvectors
    corrected = axes * (weights @ (x @ axes) ** 2 / 9) @ axes.T
    torch.testing.assert_close(info.to_dense(), weights.mean() * inputs if structure == "kfac" else corrected)


@pytest.mark.parametrize(
    ("weights", "error"),
    [
        (torch.ones(11), im.ArgumentError),
        (lambda batch: -torch.ones(11), im.DataError),
        (lambda batch: torch.full((11,), math.inf), im.DataError),
        (lambda batch: torch.zeros(11), im.DataError),
        (lambda batch: torch.ones(5), im.ShapeError),
    ],
)
def test_faulty_weights_are_refused(weights, error):
    with pytest.raises(error):
        im.fisher(*problem(3), "categorical", weights=weights)


class Ordered(td.Distribution):
    """An ordered logit, whose cuts are common to all examples."""

    arg_constraints = {}  # noqa: RUF012
    support = td.constraints.nonnegative_integer

    def __init__(self, index, cuts):
        self.index, self.cuts = index, cuts
        super().__init__(index.shape)

    def below(self):
        return (self.cuts - self.index[..., None]).sigmoid()

    def sample(self, sample_shape=()):
        return (torch.rand_like(self.index)[..., None] > self.below()).sum(-1)

    def log_prob(self, value):
        ends = torch.ones_like(self.index)[..., None]
        probs = self.below().diff(prepend=0 * ends, append=ends)
        return (
            probs.gather(-1, value.long().clamp_max(3)[..., None])[..., 0].log().where(value < 4, -math.inf)
        )


class Ratings(nn.Module):
    def __init__(self, kind=Ordered):
        super().__init__()
        self.kind, self.cuts = kind, nn.Parameter(torch.tensor([-1.0, 0.2, 1.5]))
        self.index = nn.Linear(2, 1, bias=False)

    def forward(self, x):
        return self.kind(self.index(x)[:, 0], self.cuts)


@pytest.mark.parametrize("params", [None, "index.weight"])
def test_a_class_may_hold_what_all_examples_share(params):
    model, x = Ratings().double(), torch.randn(8, 2, dtype=torch.float64)
    log_probs = torch.cat([model(x).log_prob(torch.full((8,), k)) for k in range(4)])
    scores = oracle.jacobian(log_probs, list(model.parameters()))[:, 3 * bool(params) :]
    expected = scores.T @ (log_probs.detach().exp()[:, None] * scores) / 8
    info = im.fisher(
        model, x, "distribution", params=params, batch_size=5, **DENSE
    )  # the last has 3, as the cuts
    assert oracle.distance(info.to_dense(), expected) < 1e-9


def test_a_class_that_cannot_be_split_is_refused():
    class Centred(Ordered):
        def below(self):
            return (self.cuts - self.cuts.mean() - self.index[..., None]).sigmoid()

    with pytest.raises(im.ModelError, match="depends on the numbers of another"):
        im.fisher(Ratings(Centred), torch.randn(8, 2), "distribution")


def descend(model, batch, loss_of, steps, *arguments, **settings):
    optimizer = im.optim.NaturalGradient(model, *arguments, **settings)

    def closure():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.observe(batch)
        optimizer.step(closure)
    closure()
    return torch.cat([p.grad.flatten() for p in model.parameters()]).norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["NegativeBinomial", "Beta", "MultivariateNormal", "a user's class"])
def test_the_optimizer_finds_the_maximum_likelihood(name, device):
    outputs, make, _ = ALL[name]
    x = torch.randn(300, 2, dtype=torch.float64)
    y = make(x @ torch.randn(2, outputs, dtype=torch.float64) / 4).sample().to(device)
    model, x = nn.Linear(2, outputs).to(device, torch.float64), x.to(device)
    family = im.families.Distribution(make, draws=64)
    assert descend(model, x, lambda: -make(model(x)).log_prob(y).mean(), 14, family) < 1e-3


def test_the_optimizer_takes_each_states_action_values():
    model, x = nn.Linear(3, 4).double(), torch.randn(200, 3, dtype=torch.float64)
    batch, labels = {"input": x, "q": torch.randn(200, 4, dtype=torch.float64)}, torch.randint(4, (200,))
    distance = Ordinal(lambda batch: batch["q"])

    def loss():
        return im.losses.energy_score(model(x), labels, distance, batch=batch)

    assert descend(model, batch, loss, 12, "categorical", distance=distance) < 1e-5

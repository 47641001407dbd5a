"""Sampled estimates are unbiased, and their error bars are never too small on average."""

import pytest
import torch
from torch import nn

import infometric as im
from tests import oracle
from tests.zoo import ZOO

COPIES = 4000
pytestmark = pytest.mark.filterwarnings("ignore::infometric.ErrorBarWarning")
ESTIMATORS = [im.Probe(1), im.Probe(2), im.Probe(5), im.Score(), im.Score(3)]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize("name", ["log_softmax", "tied", "conv_over_frames"])
def test_unbiased_and_never_flattering(name, estimator):
    model, inputs = ZOO[name].make()
    truth = oracle.fisher(model, inputs[:1]).diagonal()
    copies = inputs[:1].expand(COPIES, *inputs.shape[1:])
    # Every copy draws for itself, so the spread between them is the estimator's real one.
    spread = im.fisher(model, [copies], "categorical", estimator=estimator, error="population")
    claimed = im.fisher(model, [copies], "categorical", estimator=estimator)
    estimate, real = oracle.flat(spread.diagonal()), oracle.flat(spread.stderr())

    assert ((estimate - truth).abs() <= 4.5 * real + 1e-7 * truth.max()).all()
    assert not ((estimate - 1.2 * truth).abs() <= 4.5 * real + 1e-7 * truth.max()).all()
    assert (oracle.flat(claimed.stderr()) >= 0.95 * real - 1e-7 * truth.max()).all()


@pytest.mark.parametrize("estimator", [im.Probe(1), im.Score()], ids=repr)
def test_the_dense_matrix_is_unbiased(estimator):
    model, inputs = ZOO["mlp"].make()
    truth = oracle.fisher(model, inputs)
    runs = [
        im.fisher(
            model, [inputs.repeat(50, 1)], "categorical", structure="dense", estimator=estimator, seed=s
        )
        for s in range(40)
    ]
    matrices = torch.stack([run.to_dense() for run in runs])
    allowed = 5 * matrices.std(0) / len(runs) ** 0.5 + 1e-12
    assert ((matrices.mean(0) - truth).abs() <= allowed).all()
    assert not ((matrices.mean(0) - 1.1 * truth).abs() <= allowed).all()


@pytest.mark.parametrize("error", ["dataset", "population"])
def test_relative_error_matches_the_real_one(error):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 5)).double()
    everyone = 3 * torch.randn(40_000, 6, dtype=torch.float64)
    claimed, real = [], []
    for seed in range(60):
        inputs = everyone[100 * seed : 100 * (seed + 1)]
        if error == "dataset" or seed == 0:
            reference = inputs if error == "dataset" else everyone
            truth = oracle.flat(im.fisher(model, [reference], "categorical", estimator=im.Exact()).diagonal())
        info = im.fisher(model, inputs, "categorical", error=error, seed=seed)
        claimed.append(info.relative_error)
        real.append(oracle.distance(oracle.flat(info.diagonal()), truth))
    ratio = torch.tensor(claimed).norm() / torch.tensor(real).norm()
    assert 0.9 < ratio < (3 if error == "dataset" else 1.15)


@pytest.mark.parametrize(("name", "passes"), [("mlp", 2), ("log_softmax", 15), ("sequences", 8)])
def test_probe_is_exact_when_its_passes_suffice(name, passes):
    model, inputs = ZOO[name].make()
    info = im.fisher(model, inputs, "categorical", estimator=im.Probe(passes))
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-12
    assert info.relative_error == 0
    assert im.fisher(model, inputs, "categorical", estimator=im.Probe(passes - 1)).relative_error > 0


@pytest.mark.parametrize("passes", [1, 2, 4])
def test_padding_and_neighbours_do_not_change_an_examples_distribution(passes):
    model, inputs = ZOO["sequences"].make()
    lengths = torch.tensor([1, 2, 4, 0]).repeat(COPIES)
    batch = (inputs[:4].repeat(COPIES, 1, 1), torch.arange(4) < lengths[:, None])
    options = {"family": "categorical", "estimator": im.Probe(passes)}
    mixed = im.fisher(model, [batch], forward=lambda m, b: (m(b[0]), b[1]), **options)
    apart = [inputs[i : i + 1, :length].repeat(COPIES, 1, 1) for i, length in enumerate([1, 2, 4])]
    alone = im.fisher(model, apart, seed=1, **options)

    noise = oracle.flat(alone.stderr()) * 3 / 4
    assert oracle.distance(oracle.flat(mixed.stderr()), noise) < 0.1
    assert ((oracle.flat(mixed.diagonal()) - oracle.flat(alone.diagonal()) * 3 / 4).abs() < 6 * noise).all()


def test_the_seed_decides_the_draws():
    model, inputs = ZOO["log_softmax"].make()

    def run(seed, estimator):
        torch.rand(3)
        return oracle.flat(im.fisher(model, inputs, "categorical", estimator=estimator, seed=seed).diagonal())

    for estimator in (im.Probe(), im.Score()):
        assert torch.equal(run(3, estimator), run(3, estimator))
        assert not torch.equal(run(3, estimator), run(4, estimator))


@pytest.mark.parametrize("gap", [6.0, 20.0])
def test_score_says_when_its_draws_cannot_support_error_bars(gap):
    model = nn.Linear(3, 4)
    model.bias.data[0] = gap
    with pytest.warns(im.ErrorBarWarning, match="Too few"):
        info = im.fisher(model, 0.01 * torch.randn(300, 3), "categorical", estimator=im.Score())
    assert info.relative_error is None
    assert info.stderr() is None
    assert "Too few" in str(info)


def test_score_notices_one_class_that_is_never_drawn():
    model, inputs = nn.Linear(3, 3), torch.randn(2000, 3)
    assert im.fisher(model, inputs, "categorical", estimator=im.Score()).relative_error > 0
    model.bias.data[2] = -12
    with pytest.warns(im.ErrorBarWarning, match="some classes"):
        assert im.fisher(model, inputs, "categorical", estimator=im.Score()).stderr() is None


def test_exact_refuses_a_vocabulary_before_any_backward_pass():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 50_000))
    passes = []
    model[1].register_full_backward_pre_hook(lambda *_: passes.append(1))
    with pytest.raises(im.TooLargeError, match=r"(?s)399,992 backward passes.*im\.Probe.*max_passes=None"):
        im.fisher(model, torch.zeros(2, 8, dtype=torch.long), "categorical", estimator=im.Exact())
    assert not passes


def test_max_passes_lifts_the_limit():
    model, inputs = nn.Linear(1, 1100).double(), torch.randn(2, 1, dtype=torch.float64)
    with pytest.raises(im.TooLargeError):
        im.fisher(model, inputs, "categorical", estimator=im.Exact())
    probs = model(inputs).softmax(-1)
    for limit in (None, 1099):
        info = im.fisher(model, inputs, "categorical", estimator=im.Exact(limit))
        torch.testing.assert_close(info.diagonal()["bias"], (probs * (1 - probs)).mean(0), rtol=1e-10, atol=0)

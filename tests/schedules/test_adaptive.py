import pytest
import torch
from torch import nn

import infometric as im
from infometric.schedules import pool, steering
from tests import oracle
from tests.zoo import ZOO


def confident(classes=6):
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, classes)).double()
    model[2].weight.data *= 25
    return model, torch.randn(600, 5, dtype=torch.float64)


def padded_sequences():
    model, _ = ZOO["tied"].make()
    tokens = torch.randint(6, (60, 4))
    return model, list(
        zip(tokens.split(20), (torch.arange(4) < torch.randint(5, (60, 1))).split(20), strict=True)
    )


def run(model, data, estimator, compute=im.fisher, **options):
    if isinstance(data, list) and isinstance(data[0], tuple):
        options["forward"] = lambda model, batch: (model(batch[0]), batch[1])
    return compute(model, data, "categorical", estimator=estimator, **options)


def diagonal(info):
    return oracle.flat(info.diagonal())


@pytest.fixture(autouse=True)
def _split_batches(monkeypatch):
    monkeypatch.setattr(steering, "_CALL_COST", 1e3)  # as if these tiny models were worth running twice


def vectors(classes):
    model, inputs = confident(classes)
    return model, inputs.split(200)


@pytest.mark.parametrize(
    ("problem", "rtol"), [(lambda: vectors(6), 0.3), (lambda: vectors(50), 0.15), (padded_sequences, 0.4)]
)
@pytest.mark.parametrize("pooled", [1, 32])
def test_within_rtol_unbiased_and_cheaper(problem, rtol, pooled, monkeypatch):
    monkeypatch.setattr(pool, "_MOST_BATCHES", pooled)
    model, data = problem()
    exact = run(model, data, im.Exact())
    truth, results = diagonal(exact), [run(model, data, im.Adaptive(rtol), seed=seed) for seed in range(60)]
    estimates = torch.stack([diagonal(info) for info in results])
    errors = (estimates - truth).norm(dim=1) / truth.norm()

    assert (errors <= rtol).float().mean() >= 0.95
    assert sum(info.converged for info in results) >= 57
    assert errors.square().mean() <= 1.2 * sum(info.relative_error**2 for info in results) / len(results)
    assert max(info.provenance.passes for info in results) < exact.provenance.passes / 2
    traces = estimates.sum(1)
    allowed = 3.5 * traces.std() / len(traces) ** 0.5
    assert abs(traces.mean() - truth.sum()) < allowed < abs(traces.mean() - 1.1 * truth.sum())


def test_a_tighter_tolerance_spends_more_and_ends_exact():
    model, inputs = confident()
    results = [run(model, inputs, im.Adaptive(rtol), batch_size=200) for rtol in (0.3, 0.02, 1e-9)]
    assert results[0].provenance.passes < results[1].provenance.passes < results[2].provenance.passes
    assert oracle.distance(diagonal(results[2]), diagonal(run(model, inputs, im.Exact()))) < 1e-9
    assert all(info.converged for info in results)


def test_a_stream_gives_what_a_list_does():
    model, batches = vectors(6)
    streamed = run(model, iter(batches), im.Adaptive(0.1))
    assert torch.equal(diagonal(streamed), diagonal(run(model, batches, im.Adaptive(0.1))))


@pytest.mark.parametrize("descending", [False, True])
def test_sorted_data(descending):
    model, inputs = confident()
    inputs = inputs[model(inputs).softmax(-1).amax(-1).argsort(descending=descending)]
    info = run(model, inputs, im.Adaptive(0.05), batch_size=50)
    assert info.converged
    assert oracle.distance(diagonal(info), diagonal(run(model, inputs, im.Exact()))) < 0.05


def test_the_budget_holds_and_is_reported():
    model, batches = padded_sequences()
    info = run(model, batches, im.Adaptive(0.01, max_passes=3))
    assert info.provenance.passes <= 3 + 1  # and the pilot's
    assert info.converged is False
    assert "Raise max_passes" in info.notes[0]


def test_a_population_is_read_only_as_far_as_needed():
    model, _ = confident()
    truth = diagonal(run(model, [torch.randn(100_000, 5, dtype=torch.float64)], im.Exact()))
    endless = iter(lambda: torch.randn(100, 5, dtype=torch.float64), None)
    loose, tight = (run(model, endless, im.Adaptive(rtol), error="population") for rtol in (0.3, 0.07))
    assert loose.converged
    assert tight.converged
    assert 4 * loose.examples < tight.examples < 20_000
    assert oracle.distance(diagonal(tight), truth) < 0.07


def test_too_small_a_population_says_so():
    info = run(*confident(), im.Adaptive(0.01), error="population")
    assert (info.converged, info.examples) == (False, 600)
    assert "More examples" in info.notes[0]


def test_energetic_and_dense():
    model, inputs = confident()
    options = {"compute": im.energetic, "distance": im.distances.Ordinal(), "structure": "dense"}
    info, exact = run(model, inputs, im.Adaptive(0.1), **options), run(model, inputs, im.Exact(), **options)
    assert info.converged
    assert 0 < oracle.distance(diagonal(info), diagonal(exact)) < 0.1


def test_a_model_without_information():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 5))
    model[0].bias.data.fill_(-100)
    info = run(model, torch.randn(70, 2), im.Adaptive(), params="0.*")
    assert (info.trace(), info.converged) == (0, True)


def test_refusals():
    model, inputs = confident()
    with pytest.raises(im.ArgumentError, match="error bars"):
        run(model, inputs, im.Adaptive(), error=None)
    for arguments in [{"rtol": 2}, {"rtol": float("nan")}, {"confidence": 95}, {"max_passes": 0}]:
        with pytest.raises(im.ArgumentError, match=next(iter(arguments))):
            im.Adaptive(**arguments)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_confident_example_with_an_outsize_input_is_not_skipped(classes):
    model, inputs = nn.Linear(3, classes).double(), torch.randn(2048, 3, dtype=torch.float64)
    model.weight.data[:, 2], model.weight.data[0, 0], inputs[:, 2] = 0, 3, 0
    inputs[[700, 1300, 1900]] = torch.tensor([2.0, 0, 300], dtype=torch.float64)
    truth = diagonal(run(model, [inputs], im.Exact()))
    for seed in range(10):
        info = run(model, inputs, im.Adaptive(0.1), batch_size=512, seed=seed)
        assert oracle.distance(diagonal(info), truth) < 0.1


@pytest.mark.parametrize("batch_size", [10, 100, 600])
def test_parameters_that_only_a_few_confident_examples_touch(batch_size):
    trunk, inputs = confident()
    model = nn.ModuleDict({"trunk": trunk, "expert": nn.Linear(5, 6).double()})
    routed = inputs[:, 0].abs().kthvalue(3).values

    def forward(model, x):
        return model["trunk"](x) + model["expert"](x) * (x[:, :1].abs() <= routed)

    options = {"forward": forward, "params": "expert.*", "batch_size": batch_size}
    truth = diagonal(run(model, inputs, im.Exact(), **options))
    for seed in range(4):
        info = run(model, inputs, im.Adaptive(0.05), seed=seed, **options)
        assert info.converged
        assert oracle.distance(diagonal(info), truth) < 0.05

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import infometric as im
from infometric.estimators.base import Assessment
from infometric.schedules import adaptive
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


def errors_by_parameter(info, exact):
    truth = exact.diagonal()
    return [oracle.distance(values, truth[name]) for name, values in info.diagonal().items()]


def vectors(classes):
    model, inputs = confident(classes)
    return model, inputs.split(200)


@pytest.mark.parametrize(
    ("problem", "rtol"), [(lambda: vectors(6), 0.3), (lambda: vectors(50), 0.15), (padded_sequences, 0.4)]
)
def test_within_rtol_unbiased_and_cheaper(problem, rtol):
    model, data = problem()
    exact = run(model, data, im.Exact())
    truth, results = diagonal(exact), [run(model, data, im.Adaptive(rtol), seed=seed) for seed in range(30)]
    estimates = torch.stack([diagonal(info) for info in results])
    errors = (estimates - truth).norm(dim=1) / truth.norm()

    assert (errors <= rtol).float().mean() >= 0.95
    assert all(info.converged for info in results)
    assert errors.square().mean() <= 1.2 * sum(info.relative_error**2 for info in results) / len(results)
    assert sum(info.provenance.passes for info in results) / len(results) < exact.provenance.passes / 2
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
    assert info.provenance.passes <= 3 + 1  # and the look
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
    for arguments in [
        {"rtol": 2},
        {"rtol": float("nan")},
        {"confidence": 95},
        {"max_passes": 0},
        {"per": "layer"},
    ]:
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


@pytest.fixture(scope="module")
def digits():
    """Standardised, so that a pixel which is nearly always blank makes a few held-out inputs huge."""
    inputs, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    inputs = ((inputs - inputs.mean(0)) / (inputs.std(0) + 1e-6)).float()
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
    adam = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(300):
        nn.functional.cross_entropy(model(inputs[::2]), labels[::2]).backward()
        adam.step()
        adam.zero_grad()
    return model, inputs[1::2]


@pytest.mark.parametrize(("count", "batch_size"), [(898, 256), (100, 32)])
def test_outliers_are_not_missed(digits, count, batch_size):
    model, inputs = digits[0], digits[1][:count]
    truth = diagonal(run(model, [inputs], im.Exact()))
    for seed in range(10):
        info = run(model, inputs, im.Adaptive(0.05), batch_size=batch_size, seed=seed)
        assert info.converged
        assert oracle.distance(diagonal(info), truth) < min(0.05, 3 * info.relative_error)


def test_each_parameter_can_be_held_to_the_tolerance():
    model, inputs = confident(20)
    model[2].weight.data /= 5
    inputs[:3, 0], model[0].weight.data[:, 0] = 1e3, 0  # these hold nearly all of the norm
    exact = run(model, [inputs], im.Exact())
    whole, apart = (run(model, inputs, im.Adaptive(0.02, per=per)) for per in ("model", "parameter"))
    assert whole.converged
    assert apart.converged
    assert max(errors_by_parameter(apart, exact)) < 0.02 < max(errors_by_parameter(whole, exact))
    assert "per='parameter'" in apart.provenance.estimator

    short = run(model, inputs, im.Adaptive(0.05, max_passes=1, per="parameter"))
    assert short.converged is False
    assert "the error of 0.weight may be" in short.notes[0]


class Words(nn.Module):
    """A confident classifier of bags of words, of which most are rare, with every form of gradient."""

    def __init__(self):
        super().__init__()
        self.table, self.convolution = nn.Embedding(3000, 4), nn.Conv1d(4, 6, 2)
        self.sequence, self.hidden, self.head = nn.Linear(6, 6), nn.Linear(6, 12000), nn.Linear(40, 5)
        self.head.weight.data *= 100

    def forward(self, words):
        pooled = self.sequence(self.convolution(self.table(words).mT).mT).mean(1)
        return self.head(self.hidden(pooled)[:, :40].sub(0.3).relu())


@pytest.mark.parametrize("structure", ["diagonal", "block", "margins"])
def test_an_entry_that_only_a_few_examples_touch_is_estimated_too(structure):
    model, words = Words(), torch.randint(3000, (600, 3))
    options = {"structure": structure, "batch_size": 150}
    if structure == "block":
        words, options["params"] = words % 1500, ["head.*", "sequence.*"]
    truth = diagonal(run(model, words, im.Exact(), **options))
    info = run(model, words, im.Adaptive(0.3), **options)
    found, bars = diagonal(info), oracle.flat(info.stderr())
    informative = truth > 0
    assert info.provenance.passes < 2
    assert torch.equal(found > 0, informative)
    assert 0.4 < (found / truth)[informative].median() < 1.2
    assert ((found - truth).abs() < 4 * bars + 1e-4 * truth)[informative].float().mean() > 0.75


def test_rare_entries_are_unbiased():
    model = nn.Sequential(nn.Embedding(60, 2), nn.Linear(2, 5)).double()
    words = torch.cat([torch.zeros(350), torch.arange(10, 60)]).long()[torch.randperm(400)]
    truth = oracle.fisher(model, words[words > 0], names=["0.weight"]).trace() * 50 / 400
    results = [run(model, words.split(100), im.Adaptive(0.5), seed=seed) for seed in range(25)]
    rare = torch.stack([info.diagonal()["0.weight"][1:].sum() for info in results])
    assert sum(info.provenance.passes for info in results) < 1.7 * 25
    assert abs(rare.mean() - truth) < 3.5 * rare.std() / 5 < 0.1 * truth


def test_trial_rounds_are_not_counted_as_exact_passes(monkeypatch):
    def assess(self, tally):
        counts.append(tally.exact_passes)
        return Assessment()

    counts = []
    monkeypatch.setattr(adaptive._DatasetSchedule, "assess", assess)
    run(*vectors(6), im.Adaptive(0.1))
    assert counts == [600 * 5]


def test_the_bars_count_the_light_examples_when_the_heavy_are_exact():
    model = nn.Linear(2, 3, bias=False).double()
    model.weight.data = torch.tensor([[12.0, 0], [0, 0], [0, 0]], dtype=torch.float64)
    inputs = torch.eye(2, dtype=torch.float64)[(torch.arange(400) < 5).long()]
    for seed in range(5):
        info = run(model, inputs, im.Adaptive(0.05), batch_size=100, seed=seed)
        real = oracle.distance(diagonal(info), diagonal(run(model, [inputs], im.Exact())))
        assert 0 < real < 3 * info.relative_error


def test_a_run_that_has_missed_spends_more():
    """The outputs say that two columns hold nearly everything, but the parameter moves only the rest."""
    model, inputs = nn.Linear(4, 6, bias=False).double(), torch.randn(300, 4, dtype=torch.float64)
    offsets = torch.tensor([12.0, 12, 12, 0, 0, 0, 0, 0, 0], dtype=torch.float64)

    def forward(model, x):
        return nn.functional.pad(model(x), (3, 0)) + offsets

    exact = run(model, [inputs], im.Exact(), forward=forward)
    info = run(model, iter(inputs.split(100)), im.Adaptive(0.02), forward=forward)
    assert info.converged
    assert info.examples == 300
    assert info.provenance.passes > exact.provenance.passes  # some were thrown away
    assert oracle.distance(diagonal(info), diagonal(exact)) < 0.02

    for budget in (4, 9):
        short = run(model, inputs, im.Adaptive(0.02, max_passes=budget), forward=forward, batch_size=100)
        assert short.provenance.passes <= budget + 1


def test_signs_that_cancel_do_not_pass_for_no_information():
    model = nn.Linear(1, 1, bias=False)
    for seed in range(20):
        options = {"forward": lambda model, x: model(x).expand(-1, 2), "seed": seed}
        info = im.fisher(model, torch.ones(1, 1), "gaussian", estimator=im.Adaptive(0.9), **options)
        assert info.trace() == pytest.approx(2)


def test_an_outlier_behind_a_scalar_is_not_hidden_by_its_signs():
    """The outlier's gradient is a sum of eight equal terms, which a quarter of all probes cancel."""
    model, inputs = nn.Linear(1, 1, bias=False), torch.ones(400, 1)
    inputs[7] = 20
    options = {"forward": lambda model, x: model(x).expand(-1, 8), "estimator": im.Adaptive(0.3)}
    batches = inputs.split(200)
    traces = [im.fisher(model, batches, "gaussian", seed=seed, **options).trace() for seed in range(60)]
    errors = torch.tensor(traces) / (8 * inputs.square().mean()) - 1
    assert (errors.abs() > 0.3).sum() <= 0.05 * len(errors)


def test_a_large_vocabulary_gets_probes_and_a_long_run_one_each():
    model = nn.Sequential(nn.Embedding(2000, 4), nn.Linear(4, 2000))
    batches = torch.randint(20, (50, 8, 6)).unbind()
    first, whole = (run(model, iter(data), im.Adaptive(0.3)) for data in (batches[:1], batches))
    assert first.converged
    assert whole.converged
    assert 2 < first.provenance.passes < 50
    assert whole.provenance.passes < 1.8
    assert oracle.distance(diagonal(whole), diagonal(run(model, batches, im.Probe(6)))) < 0.3


def test_one_large_batch_is_split_by_need():
    model, inputs = nn.Linear(1000, 100), torch.randn(1000, 1000)
    inputs[:20] *= 5
    info = run(model, [inputs], im.Adaptive(0.1))
    assert info.converged
    assert info.provenance.passes < 4
    assert oracle.distance(diagonal(info), diagonal(run(model, [inputs], im.Exact()))) < 0.1


@pytest.mark.parametrize("scale", [1e-14, 1e14])
def test_the_scale_of_the_inputs_changes_nothing(scale):
    model, inputs = nn.Linear(5, 6, bias=False), 10 * torch.randn(500, 5)
    plain = run(model, inputs, im.Adaptive(0.1))
    model.weight.data /= scale
    scaled = run(model, inputs * scale, im.Adaptive(0.1))
    assert scaled.relative_error == pytest.approx(plain.relative_error, rel=0.01)
    assert scaled.provenance.passes == pytest.approx(plain.provenance.passes, rel=0.01)


def test_a_lone_position_among_sequences_is_not_skipped_without_a_look():
    model, inputs = nn.Linear(6, 5), torch.randn(40, 100, 2, 6)  # more batches than one pool holds
    model.weight.data *= 0.01
    inputs[-1, 7] *= 100
    mask = torch.arange(2) < torch.tensor([2] + [1] * 99)[:, None]
    data = [(batch, mask) for batch in inputs]
    exact = diagonal(run(model, data, im.Exact()))
    for seed in range(4):
        assert oracle.distance(diagonal(run(model, data, im.Adaptive(0.2), seed=seed)), exact) < 0.2


def test_behind_one_unit_every_example_gets_a_pass_after_its_pilot():
    """Keeping the pilot's probes would keep an outlier exactly when its signs have cancelled."""
    model = nn.Sequential(nn.Linear(3, 1), nn.Linear(1, 12))
    info = im.fisher(model, torch.randn(1000, 3), "categorical", estimator=im.Adaptive(0.5), batch_size=100)
    assert info.provenance.passes >= 4 + 1

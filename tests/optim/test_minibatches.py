"""The default on minibatches: what it learns, what it is blind to, and how safely it steps."""

import copy
import io
import pickle

import pytest
import torch
from torch import distributions, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import infometric as im
from benchmarks.optimizer import tasks
from infometric.optim import NaturalGradient
from infometric.optim.minibatch.budget import Account
from infometric.optim.minibatch.checks import Checks, Limit
from infometric.optim.minibatch.repeats import Repeats, hash_examples, next_capture
from tests.optim.steps import closure_of, flat, step


class Tagger(nn.Module):
    """A table, a recurrence, a norm and a head, with five positions."""

    def __init__(self):
        super().__init__()
        self.table, self.cell = nn.Embedding(7, 6), nn.GRU(6, 8, batch_first=True)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 7)

    def forward(self, tokens):
        return self.head(self.norm(self.cell(self.table(tokens))[0]))


TOKENS = torch.randint(7, (24, 5), generator=torch.Generator().manual_seed(0))


def tagger(**options):
    torch.manual_seed(0)
    model = Tagger().double()
    return model, NaturalGradient(model, "categorical", **options)


def tagging_loss(model, tokens):
    return cross_entropy(model(tokens).mT, tokens.roll(1, 1))


def tag(model, optimizer, steps, factor=1):
    for number in steps:
        tokens = TOKENS[number % 3 :: 3]
        step(optimizer, tokens, lambda tokens=tokens: factor * tagging_loss(model, tokens))
    return flat(model)


def test_a_mean_over_positions_a_sum_and_any_multiple_take_the_same_steps():
    model, optimizer = tagger()
    before = tagging_loss(model, TOKENS)
    mean = tag(model, optimizer, range(12))
    assert tagging_loss(model, TOKENS) < 0.9 * before
    for factor in (5, 1e-6):
        torch.testing.assert_close(tag(*tagger(), range(12), factor), mean, rtol=0, atol=1e-4)


def test_a_saved_copied_or_pickled_run_goes_on_bit_for_bit():
    model, optimizer = tagger(seed=3)
    tag(model, optimizer, range(10))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loaded = NaturalGradient(twin := copy.deepcopy(model), "categorical")
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [
        (twin, loaded),
        copy.deepcopy((model, optimizer)),
        pickle.loads(pickle.dumps((model, optimizer))),
    ]
    expected = tag(model, optimizer, range(10, 17))
    assert all(tag(*pair, range(10, 17)).equal(expected) for pair in copies)


def test_a_gradient_that_is_not_finite_is_refused_and_leaves_no_trace():
    model, optimizer = tagger()
    for number in range(3):
        with pytest.raises(im.NonFiniteError):
            tag(model, optimizer, [number], factor=torch.inf)
        tag(model, optimizer, [number])
    assert flat(model).equal(tag(*tagger(), range(3)))


@pytest.mark.parametrize("line_search", [False, True])
def test_a_batch_may_be_observed_within_the_closure(line_search):
    def train(inside):
        model, optimizer = tagger(line_search=line_search, reduction="mean")
        for tokens in TOKENS[:4].split(2):

            def loss(tokens=tokens):
                if inside:
                    optimizer.observe(tokens)
                return tagging_loss(model, tokens)

            if not inside:
                optimizer.observe(tokens)
            optimizer.step(closure_of(optimizer, loss))
        return flat(model)

    assert train(inside=True).equal(train(inside=False))


@pytest.mark.parametrize("structure", [None, "kfac"])
def test_the_batch_of_a_step_that_the_scaler_skips_is_forgotten(structure):
    def train(factors):
        torch.manual_seed(0)
        model, inputs, labels = nn.Linear(4, 3), torch.randn(8, 4), torch.randint(3, (8,))
        optimizer = NaturalGradient(model, "categorical", structure=structure)
        scaler = torch.amp.GradScaler("cpu")
        for factor in factors:
            optimizer.observe(factor * inputs)
            model.zero_grad()
            scaler.scale(cross_entropy(model(factor * inputs), labels)).backward()
            scaler.step(optimizer)
            scaler.update()
        return flat(model)

    assert train([torch.inf, 1, 1e37, 1]).equal(train([1, 1]))


@pytest.mark.parametrize("options", [{}, {"structure": "kfac", "max_divergence": torch.inf}])
def test_each_group_has_its_own_rate(options):
    def moves(rate):
        groups = [{"params": ["head.*"], "lr": rate}, {"params": "*"}]
        model, optimizer = tagger(params=groups, lr=1e-2, reduction="mean", **options)
        before = flat(model.head), flat(model.cell)
        tag(model, optimizer, [0])
        return flat(model.head) - before[0], flat(model.cell) - before[1]

    head, cell = moves(1e-2)
    assert head.any()
    for share in (0, 0.25):
        torch.testing.assert_close(moves(share * 1e-2), (share * head, cell))


def test_frozen_tensors_are_left_out_and_can_join_later():
    model = Tagger()
    model.cell.requires_grad_(False)
    optimizer = NaturalGradient(model, "categorical", params=model.parameters())
    before = flat(model.cell)
    tag(model, optimizer, range(2))
    assert flat(model.cell).equal(before)
    optimizer.add_param_group({"params": model.cell.requires_grad_().parameters(), "lr": 0.05})
    tag(model, optimizer, range(2))
    assert not flat(model.cell).equal(before)


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_hooks_run_once_in_a_step(register):
    (model, optimizer), calls = tagger(), []
    with register(optimizer, lambda *_: calls.append(None)):
        tag(model, optimizer, [0])
    assert len(calls) == 1


def test_hooks_run_once_in_the_step_of_a_subclass():
    class Subclass(NaturalGradient):
        def step(self, closure=None):
            return super().step(closure)

    model, calls = Tagger(), []
    optimizer = Subclass(model, "categorical")
    optimizer.register_step_post_hook(lambda *_: calls.append(None))
    tag(model, optimizer, [0])
    assert len(calls) == 1


def test_the_profiler_sees_a_step():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tag(*tagger(), [0])
    assert "Optimizer.step#NaturalGradient.step" in {event.name for event in profile.events()}


def test_the_state_follows_a_model_that_is_cast():
    model, optimizer = tagger()
    tag(model, optimizer, range(2))
    cast = tag(model.float(), optimizer, range(2, 4))
    torch.testing.assert_close(cast.double(), tag(*tagger(), range(4)), rtol=0, atol=1e-3)


def divergences_of_steps():
    """The KL divergence of each step on counts with outliers, by torch.distributions."""
    torch.manual_seed(0)
    model, teacher = tasks.network(4, 32, 32, 1)(), nn.Linear(4, 1)
    optimizer = NaturalGradient(model, "poisson")

    def predict(batch):
        return distributions.Poisson(model(batch).exp(), validate_args=False)

    for batch in torch.randn(25, 32, 4) ** 3:
        before = distributions.Poisson(predict(batch).rate.detach(), validate_args=False)
        counts = torch.poisson((3 * teacher(batch).tanh()).exp().detach())
        step(optimizer, batch, lambda batch=batch, counts=counts: -predict(batch).log_prob(counts).mean())
        yield distributions.kl_divergence(before, predict(batch)).mean().item()


def test_checks_bound_the_real_divergence_of_a_step(monkeypatch):
    assert max(divergences_of_steps()) < 0.05
    monkeypatch.setattr(Checks, "is_due", lambda *_: False)
    assert any(divergence > 0.5 for divergence in divergences_of_steps())


def test_the_divergence_of_steps_that_are_held_back_falls_with_the_schedule(monkeypatch):
    monkeypatch.setattr(Checks, "is_due", lambda *_: True)
    model, divergences = nn.Linear(8, 4), []
    optimizer = NaturalGradient(model, "categorical", lr=10.0)
    for batch in torch.randn(220, 64, 8):
        before = distributions.Categorical(logits=model(batch).detach())
        step(optimizer, batch, lambda batch=batch: cross_entropy(model(batch), torch.randint(4, (64,))))
        after = distributions.Categorical(logits=model(batch).detach())
        divergences.append(distributions.kl_divergence(before, after).mean())
    for middle in (80, 200):
        typical = torch.stack(divergences[middle - 20 : middle + 20]).median()
        assert typical == pytest.approx(0.17 / (1 + middle / 200), rel=0.2)


def test_a_model_that_takes_derivatives_itself_is_checked_and_trained():
    class Force(nn.Sequential):
        def forward(self, places):
            places = places.detach().requires_grad_()
            return -torch.autograd.grad(super().forward(places).sum(), places, create_graph=True)[0]

    model, places = Force(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1, bias=False)), torch.randn(32, 2)
    optimizer = NaturalGradient(model, "gaussian")
    for _ in range(30):
        step(optimizer, places, lambda: mse_loss(model(places), -places))
    assert mse_loss(model(places), -places) < 0.1


def test_a_check_leaves_recurrent_layers_fused():
    model, optimizer = tagger()
    runs = set()
    model.register_forward_hook(lambda *_: runs.add((torch.is_grad_enabled(), torch.backends.cudnn.enabled)))
    tag(model, optimizer, [0])
    assert (False, True) in runs


def test_the_model_is_run_on_few_steps_beyond_the_training_passes():
    model, calls = tasks.network(5, 16, 1)(), []
    model.register_forward_hook(lambda module, *_: calls.append(module.training))
    optimizer = NaturalGradient(model, "gaussian")
    for batch in torch.randn(300, 32, 5):
        step(optimizer, batch, lambda batch=batch: mse_loss(model(batch), batch[:, :1].sin()))
    assert 0 < calls.count(False) < calls.count(True) / 4


def test_steps_that_the_checks_have_shortened_recover_without_a_budget():
    checks, broke = Checks(checked_length=1.0), Account(credit=1, debt=2)
    limit = Limit.of(im.families.Categorical(), is_energetic=False)
    checks.record(50, 1.0, ratio=100.0)
    checks.record(51, 1.0, ratio=0.001)
    for number in range(52, 56):
        if checks.is_due(limit, number, 1.0, False, broke):
            checks.record(number, 1.0, ratio=0.1 * checks.scale**2)
    assert checks.scale == 1
    assert not checks.is_due(limit, 56, 1.0, False, broke)


@pytest.mark.parametrize("examples", [300, 3000])
def test_the_size_of_the_training_set_is_estimated_from_repeats(examples):
    data, repeats, fresh = torch.randn(examples, 3), Repeats(), Repeats()
    for rows in torch.randint(examples, (20, 64)):
        repeats.add(hash_examples({"inputs": data[rows], "mask": torch.ones(64, 3)}))
        fresh.add(hash_examples(data[rows] + torch.randn(64, 3) / 100))
    assert repeats.population == pytest.approx(examples, rel=0.2)
    assert fresh.population == torch.inf


@pytest.mark.parametrize("batches", [8, 12, 16, 24, 31, 48, 100])
def test_the_size_of_data_that_is_not_shuffled_is_estimated_too(batches):
    repeats, number = Repeats(), 1
    while number < 5000:
        repeats.add({(number % batches, row) for row in range(4)})
        number = next_capture(number)
    assert repeats.population == pytest.approx(4 * batches, rel=0.35)


@pytest.mark.cuda
@pytest.mark.parametrize("features", [600, 700])
def test_a_model_that_moves_to_a_gpu_takes_the_same_kind_of_steps(features):
    layers = nn.Linear(features, 40), nn.LayerNorm(40), nn.Tanh(), nn.Linear(40, 2)
    model = nn.Sequential(*layers)
    optimizer = NaturalGradient(model, "gaussian")
    model.cuda()
    inputs = torch.randn(32, features, device="cuda")
    targets = 100 * inputs[:, :2] + 1000
    for number in range(25):
        step(optimizer, inputs, lambda: mse_loss(model(inputs), targets))
        if number == 10:
            optimizer.load_state_dict(optimizer.state_dict())
    assert mse_loss(model(inputs), targets) < 0.5 * targets.var()
    assert optimizer.metric.layout.device.type == "cuda"


@pytest.mark.cuda
@pytest.mark.parametrize("features", [5, 700])
def test_most_steps_wait_for_the_host_once(simulation, features):
    model, inputs = tasks.network(features, 16, 3)().cuda(), torch.randn(60, 16, features, device="cuda")
    optimizer, waits = NaturalGradient(model, "categorical"), []
    for batch in inputs:
        optimizer.zero_grad()
        cross_entropy(model(batch), batch[:, :3].argmax(1)).backward()
        with simulation.host_waits() as places:
            optimizer.observe(batch)
            optimizer.step()
        waits.append(places.total())
    assert waits.count(1) > len(waits) / 2

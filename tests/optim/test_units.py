"""By default, targets in other units are fitted about as well as standardised ones, or are refused."""

import copy
import io

import pytest
import torch
from torch import distributions, nn
from torch.nn.functional import l1_loss, mse_loss, normalize

import infometric as im
from benchmarks.optimizer.units import CASES, HEADS, SOFT_NORMAL, Case, unexplained
from infometric.optim import NaturalGradient
from infometric.optim.minibatch.opening import Opening
from infometric.optim.minibatch.search import Search
from tests.optim.steps import flat, step

HETEROSCEDASTIC = im.families.HeteroscedasticGaussian()


def gaussian_loss(outputs, targets):
    return -distributions.Normal(outputs[:, :1], outputs[:, 1:].exp()).log_prob(targets).mean()


def network(outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs))


def open_heads(model, family, loss):
    """Train until the first layer moves. Returns the parameters before that, and the steps so far."""
    optimizer, first = NaturalGradient(model, family), flat(model[0])
    for steps, inputs in enumerate(torch.randn(60, 64, 3).to(first)):
        before = flat(model)
        step(optimizer, inputs, lambda inputs=inputs: loss(model(inputs), inputs))
        if not flat(model[0]).equal(first):
            return before, steps
    raise AssertionError("The opening has not ended.")


@pytest.mark.parametrize(
    "name",
    [
        "Times 1,000, beside a classifier, with a weighted loss",
        "Plus 1,000, absolute error",
        "House prices, clipped gradients",
        "Times 0.001, dropout",
        "Plus 1,000, batch norm",
        "Times 1,000, no bias",
        "Times 1,000, a loss that ignores the predicted std",
        "House prices, through an exponential",
        "House prices, CRPS",
        "Times 0.001, `Normal` with a softplus",
        "House prices, `StudentT`",
        "Poisson counts of 400,000, and of 7",
    ],
)
def test_the_signal_is_learnt_in_any_units(name):
    assert unexplained(CASES[name], seed=1, steps=48) < 0.15


def test_without_the_opening_it_is_not(monkeypatch):
    monkeypatch.setattr(Opening, "step", lambda *_: False)
    assert unexplained(CASES["Times 1,000, no bias"], seed=1, steps=48) > 0.9


def test_an_opening_that_was_misled_is_repeated(monkeypatch):
    def conclude_that_all_is_standard(search, matrix, reading):
        monkeypatch.undo()
        search.unit = torch.ones_like(search.unit)
        return search.start

    monkeypatch.setattr(Search, "finish", conclude_that_all_is_standard)
    assert unexplained(Case(1e4), seed=0, steps=110) < 0.1


@pytest.mark.parametrize("outputs", [1, 20])
def test_standardised_targets_lose_two_steps(outputs):
    model, mixing = network(outputs), normalize(torch.randn(3, outputs), dim=0)
    assert open_heads(model, "gaussian", lambda outputs, inputs: mse_loss(outputs, inputs @ mixing))[1] == 2


@pytest.mark.parametrize("scale", [1e-2, 1e3])
@pytest.mark.parametrize("family", ["gaussian", HETEROSCEDASTIC])
def test_a_model_that_fits_leaves_the_opening_as_it_was(family, scale):
    model = network(2 if family is HETEROSCEDASTIC else 1)
    with torch.no_grad():
        model[2].weight[0] *= 5 * scale
        model[2].weight[1:] = 0
        model[2].bias[1:] = torch.tensor(0.1 * scale).log()
    teacher = copy.deepcopy(model)

    def loss(outputs, inputs):
        targets = teacher(inputs)[:, :1].detach() + 0.1 * scale * torch.randn(len(inputs), 1)
        return (gaussian_loss if family is HETEROSCEDASTIC else mse_loss)(outputs, targets)

    assert open_heads(model, family, loss)[0].equal(flat(teacher))


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_a_trained_model_that_fits_is_probed_gently(scale):
    model = network()
    model[0].weight.data += 1  # a pattern, as from training
    model[2].weight.data = scale * model[2].weight.abs()
    teacher, errors = copy.deepcopy(model), []

    def loss(outputs, inputs):
        means = teacher(inputs).detach()
        errors.append((outputs.detach() - means).square().mean() / means.var())
        return mse_loss(outputs, means + 0.1 * means.std() * torch.randn_like(means))

    assert open_heads(model, "gaussian", loss)[0].equal(flat(teacher))
    assert 0 < max(errors) < 0.1


@pytest.mark.parametrize("loss", [mse_loss, l1_loss, lambda *pair: mse_loss(*pair) / 1e8])
def test_a_gradient_that_is_mostly_noise_gives_the_units_of_large_targets(loss):
    model, mixing = nn.Linear(200, 12), normalize(torch.randn(200, 12), dim=0)
    optimizer = NaturalGradient(model, "gaussian")
    for inputs in torch.randn(45, 32, 200):
        step(optimizer, inputs, lambda inputs=inputs: loss(model(inputs), 1e4 * inputs @ mixing))
    assert model(torch.randn(500, 200)).std(0).min() > 500


@pytest.mark.parametrize("scale", [1.0, 1e3])
def test_a_head_without_a_bias_finds_its_unit_on_many_centred_inputs(scale):
    model, teacher = nn.Linear(400, 1, bias=False), normalize(torch.randn(400, 1), dim=0)
    optimizer = NaturalGradient(model, "gaussian")
    for inputs in torch.randn(80, 32, 400):
        step(optimizer, inputs, lambda inputs=inputs: mse_loss(model(inputs), scale * inputs @ teacher))
    assert (model.weight / scale - teacher.T).square().sum() < 0.2


def test_standardised_outputs_do_not_hide_a_large_one_whose_error_is_weighted_down():
    scales = torch.tensor([1, 1, 1e3])
    for seed in range(6):
        model = network(3)
        torch.manual_seed(seed)
        open_heads(model, "gaussian", lambda outputs, inputs: mse_loss(outputs / scales, inputs))
        assert model(torch.randn(64, 3))[:, 2].std() > 10


def test_a_constant_target_is_not_taken_for_one_in_other_units():
    model = network(2)
    open_heads(model, "gaussian", lambda outputs, inputs: mse_loss(outputs, inputs[:, :2] * torch.eye(2)[0]))
    assert model(torch.randn(8, 3))[:, 1].abs().max() < 1e-3


def fit(model, targets_of, steps, optimizer=None):
    optimizer = optimizer or NaturalGradient(model, "gaussian")
    for inputs in torch.randn(steps, 32, 3):
        step(optimizer, inputs, lambda inputs=inputs: mse_loss(model(inputs), targets_of(inputs)))
    return optimizer


def unexplained_by(model, targets_of):
    targets = targets_of(inputs := torch.randn(2000, 3))
    return (model(inputs) - targets).square().mean(0) / targets.var(0)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_target_that_is_zero_at_first_is_learnt_once_it_varies(outputs):
    model = network(outputs)
    optimizer = fit(model, lambda inputs: inputs[:, :outputs] * torch.arange(outputs), 45)
    fit(model, lambda inputs: inputs[:, :outputs], 50, optimizer)
    assert unexplained_by(model, lambda inputs: inputs[:, :outputs]).max() < 0.1


def test_rare_events_are_not_taken_for_small_targets():
    def targets_of(inputs):
        return torch.stack([10 * (inputs[:, 0] - 2.3).relu(), inputs[:, 1]], 1)

    for seed in range(6):
        model = network(2)
        torch.manual_seed(seed)
        fit(model, targets_of, 25)
        assert model(torch.randn(200, 3))[:, 0].std() > 0.005


def test_a_picture_on_a_dark_ground_is_not_refused():
    model, mixing = network(48), normalize(torch.randn(3, 48), dim=0)
    mixing[:, 20:] *= 1e-3
    fit(model, lambda inputs: inputs @ mixing, 60)
    assert unexplained_by(model, lambda inputs: inputs @ mixing)[:20].max() < 0.2


@pytest.mark.parametrize("outputs", [2, 20])
def test_a_refusal_leaves_the_model_as_it_was_given(outputs):
    model, mixing = network(outputs), normalize(torch.randn(3, outputs), dim=0)
    start, optimizer = flat(model), NaturalGradient(model, "gaussian")
    with pytest.raises(im.ArgumentError, match="would learn nothing"):
        fit(model, lambda inputs: inputs @ mixing * (1 + 1e3 * torch.eye(outputs)[0]), 30, optimizer)
    assert flat(model).equal(start)
    fit(model, lambda inputs: inputs @ mixing, 40, optimizer)
    assert unexplained_by(model, lambda inputs: inputs @ mixing).max() < 0.2


def test_a_loss_that_ignores_the_offset_leaves_it_alone():
    model = network()
    start = flat(model)
    after, steps = open_heads(model, "gaussian", lambda outputs, inputs: (outputs - inputs[:, :1]).var())
    assert after.equal(start)
    assert steps <= 4


def test_a_move_that_leaves_the_domain_of_the_loss_is_taken_back():
    model = network()
    nn.init.constant_(model[2].weight, 0.02)
    nn.init.constant_(model[2].bias, 0.85)  # the first move is 0.9
    open_heads(
        model, "gaussian", lambda outputs, inputs: (outputs.sqrt() - 0.8 - inputs[:, :1] / 9).square().mean()
    )
    assert model(torch.randn(64, 3)).mean().item() == pytest.approx(0.7, abs=0.3)


@pytest.mark.parametrize(
    ("std", "weights", "outputs"),
    [
        (1.0, torch.float32, torch.float32),
        (0.01, torch.float32, torch.float32),  # rounding swallows the noise
        (1.0, torch.float16, torch.float16),
        (1.0, torch.float32, torch.float16),  # as under autocast
    ],
)
def test_a_gradient_of_pure_noise_leaves_the_head_as_it_was(std, weights, outputs):
    def policy_loss(means, inputs):
        means = means.to(outputs).float()
        actions = means.detach() + std * torch.randn_like(means)
        return (torch.randn_like(means) * ((actions - means) / std).square() / 2).mean()

    model = network(2).to(weights)
    start = flat(model)
    assert open_heads(model, "gaussian", policy_loss)[0].equal(start)


def test_a_probe_that_overflows_float16_does_not_stall_a_grad_scaler():
    model = network(2)
    first, head = flat(model[0]), flat(model[2])
    optimizer, scaler = NaturalGradient(model, "gaussian"), torch.amp.GradScaler("cpu", init_scale=64.0)
    for inputs in torch.randn(40, 64, 3):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            means = model(inputs).float()
        actions = means.detach() + torch.randn_like(means)
        scaler.scale((torch.randn_like(means) * (actions - means).square() / 2).mean()).backward()
        optimizer.observe(inputs)
        scaler.step(optimizer)
        scaler.update()

    assert scaler.get_scale() < 64
    assert not flat(model[0]).equal(first)
    assert (flat(model[2]) - head).abs().max() < 1


def test_importance_ratios_that_fade_leave_the_head_as_it_was():
    model = network(3)
    old = copy.deepcopy(model)

    def surrogate_loss(means, inputs):
        noise = torch.randn_like(means)
        actions = old(inputs).detach() + noise / 2
        ratios = ((noise.square() - (2 * (actions - means)).square()) / 2).sum(1).exp()
        return (ratios * torch.randn_like(ratios)).mean()

    assert open_heads(model, "gaussian", surrogate_loss)[0].equal(flat(old))


def test_a_policy_whose_noise_grows_with_its_cost_is_not_sent_far_off():
    def policy_loss(means, inputs):
        actions = means.detach() + 0.1 * torch.randn_like(means)
        costs = (actions - inputs[:, :2] / 2).square().sum(1, keepdim=True)
        return ((costs.mean() - costs) * (actions - means).square()).mean() / 0.1**2

    models = [nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 2)) for _ in range(12)]
    opened = [open_heads(model, im.families.Gaussian(0.1), policy_loss)[0] for model in models]
    assert torch.stack(opened).abs().max() < 10


def test_a_run_on_small_batches_resumes_in_the_opening():
    model, batches = network(), torch.randn(26, 4, 3)

    def train(model, optimizer, batches):
        for inputs in batches:
            step(optimizer, inputs, lambda inputs=inputs: mse_loss(model(inputs), 4 + inputs[:, :1]))

    optimizer, twin = NaturalGradient(model, "gaussian"), copy.deepcopy(model)
    train(model, optimizer, batches)
    optimizer = NaturalGradient(twin, "gaussian")
    for some in batches.split(7):
        train(twin, optimizer, some)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer = NaturalGradient(twin, "gaussian")
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert flat(twin).equal(flat(model))
    assert not flat(model[0]).equal(flat(network()[0]))
    assert model(batches).mean().item() == pytest.approx(4, abs=1)


def test_the_opening_leaves_the_running_statistics_to_training():
    model, inputs = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), 5 + torch.randn(32, 3)
    step(NaturalGradient(model, "gaussian"), inputs, lambda: model(inputs).square().mean())
    torch.testing.assert_close(model[0].running_mean, 0.1 * inputs.mean(0))
    assert model[0].momentum == 0.1


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case((1e3, 1), signals=2, width=2), "nothing for row 1 of 3.weight"),
        (Case((1e3, 1), **HEADS), "nothing for the logits"),
        (Case((1e-3, 1), **HEADS), "nothing for row 0"),
        (Case(1e3, **SOFT_NORMAL), "softplus is linear"),
    ],
)
def test_what_the_heads_cannot_mend_is_refused(case, message):
    with pytest.raises(im.ArgumentError, match=message):
        unexplained(case, seed=0, steps=30)


def test_outputs_in_other_units_are_accepted_if_they_share_no_layer():
    class Pair(nn.ModuleList):
        def forward(self, inputs):
            return torch.cat([each(inputs) for each in self], 1)

    model, scales = Pair([network(), network()]), torch.tensor([1e3, 1])
    optimizer = NaturalGradient(model, "gaussian")
    for inputs in torch.randn(45, 64, 3):
        step(optimizer, inputs, lambda inputs=inputs: mse_loss(model(inputs), scales * inputs[:, :2]))
    assert mse_loss(model(inputs) / scales, inputs[:, :2]) < 0.1

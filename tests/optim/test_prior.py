"""The default regularisation: what it spares, what it prevents, and what it is blind to."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.optimizer.tasks import network
from infometric.model.batches import tensors_in
from infometric.optim import NaturalGradient
from infometric.optim.minibatch.new_weights import looks_random
from tests.optim.steps import flat, step


def fit(model, inputs, targets, steps, factor=1, optimizer=None, **options):
    family, loss = ("gaussian", mse_loss) if targets.is_floating_point() else ("categorical", cross_entropy)
    optimizer = optimizer or NaturalGradient(model, family, **options)
    for rows in torch.randint(len(inputs), (steps, 32), generator=torch.Generator().manual_seed(0)):
        step(optimizer, inputs[rows], lambda rows=rows: factor * loss(model(inputs[rows]), targets[rows]))
    return optimizer


def held_out_error(noise, scale=1.0, **options):
    """The squared error against the true function, after 200 noisy examples with irrelevant inputs."""
    torch.manual_seed(0)
    inputs = torch.randn(1200, 8)
    truth = scale * (inputs[:, :1] - inputs[:, 1:2]).tanh()
    model = network(8, 32, 32, 1, activation=nn.Tanh)()
    fit(model, inputs[:200], truth[:200] + scale * noise * torch.randn(200, 1), 300, **options)
    return mse_loss(model(inputs[200:]), truth[200:]).item() / scale**2


@pytest.mark.parametrize("scale", [1.0, 1000.0])
def test_noise_is_not_learnt_in_any_units(scale):
    assert held_out_error(0.3, scale) < 0.5 * held_out_error(0.3, scale, decoupled_decay=0.0)


def test_targets_without_noise_are_fitted_closely():
    assert held_out_error(0.0) < 0.002


def test_a_factor_on_the_loss_does_not_change_the_prior():
    def trained(factor, **options):
        torch.manual_seed(0)
        model, inputs = network(4, 6, 3)().double(), torch.randn(100, 4).double()
        fit(model, inputs, inputs[:, :3].argmax(1), 40, factor, **options)
        return flat(model)

    torch.testing.assert_close(trained(1024), trained(1))
    assert not trained(1).allclose(trained(1, decoupled_decay=0.0), atol=0.01)


def test_what_a_model_knew_is_spared_but_random_weights_are_not():
    def unused_rows(is_pretrained, **options):
        torch.manual_seed(0)
        model, tokens = nn.Sequential(nn.Embedding(80, 8), nn.Linear(8, 2)), torch.arange(80)
        if is_pretrained:
            fit(model, tokens, tokens % 2, 30)
        before = model[0].weight[40:].norm().item()
        fit(model, tokens[:40], tokens[:40] % 2, 20, **options)
        return model[0].weight[40:].norm().item() / before

    assert unused_rows(is_pretrained=True) == 1
    assert unused_rows(is_pretrained=False) < 0.95
    assert unused_rows(is_pretrained=True, decoupled_decay=0.5) < 0.9


@pytest.mark.parametrize("scales", [(1.0,), (1.0, 10.0)])
def test_a_run_with_a_prior_resumes_bit_for_bit(scales):
    model, inputs = network(4, 16, len(scales))(), torch.randn(60, 4)
    targets = (inputs[:, :1] + torch.randn(60, 1) / 3) * torch.tensor(scales)
    optimizer, twin = fit(model, inputs, targets, 25), copy.deepcopy(model)
    state = optimizer.state_dict()
    for _ in range(8):
        resumed = NaturalGradient(twin, "gaussian")
        resumed.load_state_dict(state)
        state = fit(twin, inputs, targets, 2, optimizer=resumed).state_dict()
        fit(model, inputs, targets, 2, optimizer=optimizer)
    assert flat(twin).equal(flat(model))


def test_a_trained_model_may_have_a_vector_for_its_last_weight():
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.weight = nn.Linear(4, 16), nn.Parameter(torch.randn(16) / 4)

        def forward(self, inputs):
            return self.trunk(inputs).tanh() @ self.weight

    model, inputs = Scorer(), torch.randn(60, 4)
    model.trunk.weight.data += 0.5  # a pattern, as from training
    fit(model, inputs, inputs[:, 0], 30)
    assert mse_loss(model(inputs), inputs[:, 0]) < 0.3


def test_batches_of_one_sequence_get_a_prior():
    def trained(**options):
        torch.manual_seed(0)
        model, sequences = network(4, 8, 1)(), torch.randn(4, 1, 32, 4)
        optimizer = NaturalGradient(model, "gaussian", **options)
        for inputs in sequences.repeat(30, 1, 1, 1):  # the search for units takes about half
            step(optimizer, inputs, lambda inputs=inputs: mse_loss(model(inputs), inputs[..., :1]))
        return flat(model)

    assert not trained().equal(trained(decoupled_decay=0.0))


@pytest.mark.parametrize(
    "draw", [nn.init.kaiming_uniform_, nn.init.normal_, nn.init.orthogonal_, nn.init.zeros_]
)
@pytest.mark.parametrize("shape", [(1, 30), (300, 20), (16, 8, 3, 3)])
def test_new_weights_look_random_until_they_gain_a_pattern(draw, shape):
    weight = draw(torch.empty(shape))
    assert looks_random(weight)
    if len(weight) > 1:
        assert not looks_random(weight + (weight.std() + 1e-3) * torch.randn(shape[1:]))


@pytest.mark.parametrize("is_observed_once", [False, True])
def test_few_states_or_one_standing_batch_are_not_taken_for_a_small_training_set(is_observed_once):
    def trained(**options):
        torch.manual_seed(0)
        model, states = network(3, 16, 2)(), torch.randn(32 if is_observed_once else 4, 3)
        optimizer = NaturalGradient(model, "categorical", **options)
        optimizer.observe(states)
        for rows in torch.randint(len(states), (20, 32)):
            if not is_observed_once:
                optimizer.observe(states[rows])
            optimizer.zero_grad()
            cross_entropy(model(states[rows]), torch.randint(2, (32,))).backward()
            optimizer.step()
        return flat(model)

    assert trained().equal(trained(decoupled_decay=0.0))


def test_a_run_under_a_gradient_scaler_gets_the_same_prior():
    def trained(is_scaled, **options):
        torch.manual_seed(0)
        model, inputs = network(4, 16, 3)(), torch.randn(60, 4)
        optimizer = NaturalGradient(model, "categorical", **options)
        scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
        for batch in inputs[torch.randint(60, (12, 32))]:
            optimizer.zero_grad()
            scaler.scale(cross_entropy(model(batch), batch[:, :3].argmax(1))).backward()
            optimizer.observe(batch)
            scaler.step(optimizer)
            scaler.update()
        return flat(model)

    assert trained(is_scaled=True).equal(trained(is_scaled=False))
    assert not trained(is_scaled=True).equal(trained(is_scaled=True, decoupled_decay=0.0))


def patterned_classifier():
    """A model that does not look new, with its inputs and labels."""
    torch.manual_seed(0)
    model, inputs = network(4, 16, 3)(), torch.randn(60, 4)
    model[0].weight.data += 0.5
    return model, inputs, inputs[:, :3].argmax(1)


@pytest.mark.parametrize(("decays", "copies"), [((0.0, 0.1), 0), ((0.1, None), 1)])
def test_the_weights_are_copied_only_if_some_group_has_the_prior(decays, copies):
    model, inputs, labels = patterned_classifier()
    given = model[2].weight.detach().clone()
    groups = [{"params": "0.*", "decoupled_decay": decays[0]}, {"params": "*", "decoupled_decay": decays[1]}]
    tensors = tensors_in(fit(model, inputs, labels, 2, params=groups).state_dict())
    assert sum(tensor.equal(given) for tensor in tensors) == copies


@pytest.mark.parametrize("decays", [(0.0, None, None), (None, 0.1, None)])
def test_a_run_whose_decay_changes_resumes_bit_for_bit(decays):
    def trained(decays, resumes):
        model, inputs, labels = patterned_classifier()
        optimizer = NaturalGradient(model, "categorical")
        for decay in decays:
            if resumes:
                state, optimizer = optimizer.state_dict(), NaturalGradient(model, "categorical")
                optimizer.load_state_dict(state)
            optimizer.param_groups[0]["decoupled_decay"] = decay
            fit(model, inputs, labels, 9, optimizer=optimizer)
        return flat(model)

    expected = trained(decays, resumes=False)
    assert trained(decays, resumes=True).equal(expected)
    assert not trained([*decays[:2], 0.0], resumes=False).equal(expected)

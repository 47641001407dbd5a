"""The default step on a layer that reads very many features."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize

import infometric as im
from infometric.optim import NaturalGradient
from infometric.optim.minibatch import wide_layer
from infometric.optim.minibatch.checks import Checks
from infometric.optim.minibatch.subspace import Subspace
from tests.optim.steps import flat, step

FEATURES = 675  # three channels of 15 x 15


def planted(count, strength=4.0, rank=3):
    """Noise of unit variance, and a few stronger directions. Returns the inputs and those directions."""
    directions = torch.linalg.qr(torch.randn(FEATURES, rank)).Q
    return torch.randn(count, FEATURES) + strength * torch.randn(count, rank) @ directions.T, directions


def test_a_subspace_finds_the_leading_directions_through_gradients():
    inputs, directions = planted(100 * 16)
    subspace = Subspace(inputs, FEATURES, rank=8)
    subspace.start(torch.randn(4, FEATURES))
    for batch in inputs.split(16):
        errors = torch.randn(16, 16) * torch.logspace(0, -1, 16)
        gradient = 1e-6 * errors.T @ batch
        subspace.follow(gradient, gradient @ subspace.vectors)
        before = subspace.vectors.clone()
        carry = subspace.turn(torch.zeros(16, FEATURES))

    torch.testing.assert_close(subspace.vectors.T @ subspace.vectors, torch.eye(8))
    assert torch.linalg.svdvals(directions.T @ subspace.vectors).min() > 0.8
    assert carry.diagonal().min() > 0.5  # no direction has flipped or changed places
    coordinates = torch.randn(8)
    torch.testing.assert_close(coordinates @ carry, before @ coordinates @ subspace.vectors)


def test_a_wide_layer_learns_the_signal_and_little_of_the_noise():
    inputs, directions = planted(2000)
    signal = inputs @ directions[:, :1] / 4
    targets = signal + torch.randn_like(signal)
    model = nn.Sequential(nn.Linear(FEATURES, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = NaturalGradient(model, "gaussian")
    for rows in torch.randint(1000, (150, 32)):
        step(optimizer, inputs[rows], lambda rows=rows: mse_loss(model(inputs[rows]), targets[rows]))

    least_squares = inputs[1000:] @ torch.linalg.lstsq(inputs[:1000], targets[:1000]).solution
    assert mse_loss(model(inputs[1000:]), signal[1000:]) < mse_loss(least_squares, signal[1000:]) / 4


@pytest.mark.parametrize("loud", [0, 10])
def test_what_lies_outside_the_leading_directions_is_learnt_too(loud):
    scales = torch.ones(FEATURES)
    scales[:loud] = 30
    teacher, model = torch.randn(FEATURES, 1) / FEATURES**0.5, nn.Linear(FEATURES, 1)
    optimizer = NaturalGradient(model, "gaussian")
    for batch in torch.randn(300, 64, FEATURES):
        step(optimizer, batch * scales, lambda batch=batch: mse_loss(model(batch * scales), batch @ teacher))
    assert (model.weight * scales - teacher.T).square().sum() < 0.03


def test_every_output_of_a_wide_head_learns_large_targets():
    teacher, model = torch.randn(FEATURES, 10) / FEATURES**0.5, nn.Linear(FEATURES, 10)
    optimizer = NaturalGradient(model, "gaussian")
    for batch in torch.randn(250, 32, FEATURES):
        step(optimizer, batch, lambda batch=batch: mse_loss(model(batch), 1e4 * batch @ teacher))
    assert (model.weight / 1e4 - teacher.T).square().sum(1).max() < 0.3


def test_two_outliers_do_not_stall_the_rest():
    teacher, model = torch.randn(FEATURES, 4) / FEATURES**0.5, nn.Linear(FEATURES, 4)
    optimizer = NaturalGradient(model, "gaussian")
    for number, batch in enumerate(torch.randn(300, 64, FEATURES)):
        targets = batch @ teacher + 1e6 * (number in (20, 30))
        step(optimizer, batch, lambda batch=batch, targets=targets: mse_loss(model(batch), targets))
    assert (model.weight - teacher.T).square().sum() / 4 < 0.015


def test_the_rest_of_a_faint_feature_moves_less_but_that_of_a_rare_one_does_not():
    inputs = torch.randn(48, 64, FEATURES).sign()
    inputs[..., :100] *= 0.25
    inputs[..., 100:200] *= torch.rand(48, 64, 100) < 0.1
    model = nn.Linear(FEATURES, 8)
    optimizer = NaturalGradient(model, "categorical", lr=1e-3)
    for batch in inputs:
        before = model.weight.detach().clone()
        step(optimizer, batch, lambda batch=batch: cross_entropy(model(batch), torch.randint(8, (64,))))
    faint, rare, usual = (moves.std().item() for moves in (model.weight - before).tensor_split([100, 200], 1))
    assert faint / usual == pytest.approx(0.25, rel=0.2)
    assert rare / usual == pytest.approx(1, rel=0.2)


def test_the_metric_has_the_fishers_trace_and_its_leading_directions():
    inputs, directions = planted(64, strength=30)
    model = nn.Linear(FEATURES, 1)
    optimizer = NaturalGradient(model, "gaussian")
    while optimizer.metric is None:  # the first steps move only the head
        step(optimizer, inputs, lambda: mse_loss(model(inputs), inputs[:, :1]))

    rows = torch.cat([inputs, torch.ones(64, 1)], 1)
    fisher, metric = rows.T @ rows / 64, optimizer.metric.to_dense()
    torch.testing.assert_close(metric.trace(), fisher.trace())
    along = [(directions.T @ each[:-1, :-1] @ directions).diagonal() for each in (metric, fisher)]
    torch.testing.assert_close(*along, rtol=0.01, atol=0)


class Transposed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = nn.Parameter(linear.weight.detach().T.contiguous()), linear.bias

    def forward(self, inputs):
        return torch.addmm(self.bias, inputs, self.weight)


def channels_last(linear):
    convolution = nn.Conv2d(3, 8, 15).double()
    convolution.load_state_dict({"weight": linear.weight.view(8, 3, 15, 15), "bias": linear.bias})
    convolution.to(memory_format=torch.channels_last)
    return nn.Sequential(nn.Unflatten(1, (3, 15, 15)), convolution, nn.Flatten())


INPUTS = torch.randn(5, 48, FEATURES, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def classifier(form=lambda linear: linear, **options):
    torch.manual_seed(0)
    first, last = nn.Linear(FEATURES, 8).double(), nn.Linear(8, 3).double()
    model = nn.Sequential(form(first), nn.Tanh(), last)
    return model, NaturalGradient(model, "categorical", **options)


def train(model, optimizer, steps=range(18), change=lambda loss: loss):
    """The outputs after some steps, which by default include one of the rest."""
    for number in steps:
        batch = INPUTS[number % 5]
        step(
            optimizer, batch, lambda batch=batch: change(cross_entropy(model(batch), batch[:, :3].argmax(1)))
        )
    return model(INPUTS[0]).detach()


@pytest.mark.parametrize("form", [Transposed, channels_last])
def test_the_weights_layout_does_not_matter(form):
    torch.testing.assert_close(train(*classifier(form)), train(*classifier()), rtol=0, atol=1e-4)


def test_a_factor_on_the_loss_does_not_matter():
    scaled = train(*classifier(), change=lambda loss: 1e-6 * loss)
    torch.testing.assert_close(scaled, train(*classifier()), rtol=0, atol=1e-4)


def test_weight_decay_is_a_penalty_in_the_loss_and_leaves_the_gradient_alone():
    model, optimizer = classifier()

    def penalised(loss):
        return loss + 0.1 / 2 * sum(parameter.square().sum() for parameter in model.parameters())

    expected = train(model, optimizer, change=penalised)
    model, optimizer = classifier(weight_decay=0.1)
    torch.testing.assert_close(train(model, optimizer), expected, rtol=0, atol=1e-4)

    gradient = model[0].weight.grad.clone()
    optimizer.step()
    assert model[0].weight.grad.equal(gradient)


def test_a_run_resumes_bit_for_bit_within_a_stride():
    model, optimizer = classifier()
    train(model, optimizer, range(35))
    with pytest.raises(im.NonFiniteError):
        train(model, optimizer, [35], change=lambda loss: torch.inf * loss)
    loaded = NaturalGradient(twin := copy.deepcopy(model), "categorical")
    loaded.load_state_dict(optimizer.state_dict())
    runs = [(twin, loaded), pickle.loads(pickle.dumps((model, optimizer))), (model, optimizer)]

    expected = train(*classifier(), range(48))
    assert all(train(*run, range(35, 48)).equal(expected) for run in runs)


def test_a_weight_that_moves_in_strides_goes_as_far_as_in_single_steps(monkeypatch):
    def moves():
        model, optimizer = classifier(lr=1e-4, decoupled_decay=0.0)
        weights = []
        for number in range(128):
            train(model, optimizer, [number])
            weights.append(model[0].weight.detach().clone())
        leading = optimizer._minibatch._basis.layers[-1]._subspace.vectors
        return torch.stack(weights[63:]).diff(dim=0) @ leading

    strides = moves()
    monkeypatch.setattr(wide_layer, "_DOUBLINGS", ())
    steps = moves()
    assert strides.flatten(1).any(1).tolist() == 16 * [False, False, False, True]
    assert (strides.sum(0).norm() / steps.sum(0).norm()).item() == pytest.approx(1, abs=0.3)


def test_the_checks_hold_a_strides_move_near_the_target():
    inputs, directions = planted(2000, strength=30)
    targets = inputs @ directions / 30 + 0.3 * torch.randn(2000, 3)
    model = nn.Linear(FEATURES, 3)
    optimizer = NaturalGradient(model, "gaussian", lr=2.0, decoupled_decay=0.0)
    outputs = []
    for rows in torch.randint(2000, (560, 32)):
        step(optimizer, inputs[rows], lambda rows=rows: mse_loss(model(inputs[rows]), targets[rows]))
        outputs.append(model(inputs[:64]).detach())
    divergences = torch.stack(outputs[-129:]).diff(dim=0).square().mean((1, 2)) / 2
    assert divergences.topk(16).values.median() < 0.06  # the target has fallen to 0.03


def test_a_surprise_within_a_stride_counts_at_its_end():
    checks = Checks()
    steps = [(True, False), (False, False), (False, True), (False, True)]
    assert [checks.carry_surprise(*each) for each in steps] == [True, False, True, False]


def test_a_prior_that_comes_within_a_stride_draws_the_leading_directions_in():
    def leading_norm(penalty):
        model, optimizer = classifier(momentum=0.0, decoupled_decay=0.0)
        train(model, optimizer, range(65))
        layer = optimizer._minibatch._basis.layers[-1]
        load = layer.load
        layer.load = lambda gradient: (load(gradient), layer.add_prior(model[0].weight.detach(), penalty))
        train(model, optimizer, [65])
        layer.load = load
        train(model, optimizer, [66, 67])
        return (model[0].weight @ layer._subspace.vectors).norm()

    assert leading_norm(1.0) < 0.98 * leading_norm(0.0)


def test_a_weight_without_a_gradient_stays():
    model, optimizer = classifier()
    train(model, optimizer, range(14))
    before = flat(model[0]), flat(model[2])
    for batch in INPUTS:
        optimizer.observe(batch)
        optimizer.zero_grad()
        cross_entropy(model(batch), batch[:, :3].argmax(1)).backward(inputs=list(model[2].parameters()))
        optimizer.step()
    assert flat(model[0]).equal(before[0])
    assert not flat(model[2]).equal(before[1])


def test_the_rest_of_a_weight_that_has_a_gradient_in_every_other_step_moves():
    model, optimizer = classifier(decoupled_decay=0.0)
    start = model[0].weight.detach().clone()
    for number, batch in enumerate(INPUTS.repeat(2, 1, 1)):
        optimizer.observe(batch)
        optimizer.zero_grad()
        trained = model[2] if number % 2 else model
        cross_entropy(model(batch), batch[:, :3].argmax(1)).backward(inputs=list(trained.parameters()))
        optimizer.step()
        if number == 0:
            leading = optimizer._minibatch._basis.layers[-1]._subspace.vectors.clone()
    move = model[0].weight - start
    assert (move - move @ leading @ leading.T).norm() > 0.5 * move.norm()


def test_a_weight_whose_rate_is_zero_in_every_other_step_moves():
    model, optimizer = classifier(params=[{"params": "0.*"}, {"params": "*"}], decoupled_decay=0.0)
    train(model, optimizer, range(32))
    before = model[0].weight.detach().clone()
    for number in range(4):
        optimizer.param_groups[0]["lr"] = 0.0 if number % 2 else 0.1
        train(model, optimizer, [number])
    assert not model[0].weight.equal(before)


def test_targets_in_very_large_units_do_not_overflow_the_rest():
    model = nn.Linear(FEATURES, 1)
    optimizer = NaturalGradient(model, "gaussian")
    inputs, directions = planted(64)
    targets = 1e9 * (inputs @ directions[:, :1] + 12)
    while optimizer.metric is None:
        step(optimizer, inputs, lambda: mse_loss(model(inputs), targets))
    for _ in range(24):
        step(optimizer, inputs, lambda: mse_loss(model(inputs), targets))
    state = optimizer.state_dict()["state"][0]["natural"][0]["minibatch"]["basis"]
    assert all(tensor.isfinite().all() for tensor in [*state["buffers"], *state["layers"][0]["tensors"]])


def test_a_step_under_autocast_keeps_its_own_precision():
    def weights(is_on):
        model, optimizer = classifier()
        model.float().forward = torch.autocast("cpu", enabled=False)(model.forward)
        for batch in INPUTS.float().repeat(4, 1, 1):
            optimizer.observe(batch)
            optimizer.zero_grad()
            cross_entropy(model(batch), batch[:, :3].argmax(1)).backward()
            with torch.autocast("cpu", enabled=is_on):
                optimizer.step()
        return flat(model)

    assert weights(True).equal(weights(False))


@pytest.mark.parametrize("features", [200, FEATURES])
def test_a_linear_classifier_learns_from_rows_of_unit_length(features):
    labels = torch.randint(4, (150, 32))
    centres = torch.randn(4, features) / features**0.5
    inputs = normalize(5 * centres[labels] + torch.randn(150, 32, features), dim=-1)
    model = nn.Linear(features, 4)
    optimizer = NaturalGradient(model, "categorical")
    for batch, classes in zip(inputs[:100], labels, strict=False):
        step(optimizer, batch, lambda batch=batch, classes=classes: cross_entropy(model(batch), classes))
    assert cross_entropy(model(inputs[100:].flatten(0, 1)), labels[100:].flatten()) < 0.1

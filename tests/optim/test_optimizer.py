import copy
import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import infometric as im
from infometric.distances import Ordinal
from infometric.optim import NaturalGradient
from tests import oracle
from tests.optim.steps import closure_of, flat, step

STRUCTURES = ["dense", "kfac", "implicit", "diagonal"]


class Task:
    """A small classifier whose labels are the bins of a linear function."""

    def __init__(self, *middle):
        self.model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), *middle, nn.Linear(6, 4)).double()
        self.inputs = torch.randn(96, 3, dtype=torch.float64)
        self.labels = torch.bucketize(self.inputs.sum(1), torch.tensor([-1.0, 0, 1]))

    def loss(self, rows=slice(None), distance=None):
        logits, labels = self.model(self.inputs[rows]), self.labels[rows]
        return im.losses.energy_score(logits, labels, distance) if distance else cross_entropy(logits, labels)

    def train(self, optimizer, steps, closure=False, distance=None):
        for number in steps:
            rows = slice(number % 3, None, 3)
            step(optimizer, self.inputs[rows], lambda rows=rows: self.loss(rows, distance), closure)


@pytest.fixture
def task():
    return Task()


@pytest.mark.parametrize("structure", ["dense", "implicit", "diagonal"])
def test_a_free_step_is_the_damped_solve(task, structure):
    matrix, before = oracle.fisher(task.model, task.inputs), flat(task.model)
    matrix = matrix.diag().diag() if structure == "diagonal" else matrix
    gradient = oracle.jacobian(task.loss(), list(task.model.parameters())) + 0.02 * before
    damped = matrix + (0.5 * matrix.diag().mean() + 0.02) * torch.eye(len(matrix))
    options = {"lr": 0.3, "relative_damping": 0.5, "max_divergence": math.inf, "weight_decay": 0.02}
    optimizer = NaturalGradient(
        task.model, "categorical", structure=structure, estimator=im.Exact(), **options
    )
    step(optimizer, task.inputs, task.loss)
    expected = 0.3 * torch.linalg.solve(damped, gradient)
    assert oracle.distance(before - flat(task.model), expected) < (5e-3 if structure == "implicit" else 1e-7)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("distance", [None, Ordinal()], ids=["Fisher", "energetic"])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_defaults_learn_from_minibatches(task, structure, distance, closure):
    optimizer = NaturalGradient(task.model, "categorical", distance=distance, structure=structure)
    before, steps = task.loss(distance=distance).item(), 4 if structure == "implicit" else 20
    task.train(optimizer, range(steps), closure, distance)
    assert task.loss(distance=distance) < (0.9 if structure == "implicit" else 0.6) * before


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_a_closure_finds_the_ridge_solution_at_any_scale(scale):
    model, inputs = nn.Linear(3, 1, bias=False).double(), torch.randn(20, 3).double()
    targets = scale * (inputs.sum(1, keepdim=True) + torch.randn(20, 1))
    optimizer = NaturalGradient(model, "gaussian", weight_decay=0.3)
    for _ in range(12):
        step(optimizer, inputs, lambda: mse_loss(model(inputs), targets), closure=True)
    expected = torch.linalg.solve(inputs.T @ inputs / 10 + 0.3 * torch.eye(3), inputs.T @ targets / 10)
    assert oracle.distance(flat(model), expected[:, 0]) < 1e-5


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("distance", [None, Ordinal([0, 10, 20, 50])], ids=["Fisher", "energetic"])
def test_the_trust_region_is_in_the_metrics_own_divergence(task, distance, closure):
    options = {"distance": distance, "max_divergence": 1e-11, "relative_damping": 1e-5}
    optimizer = NaturalGradient(task.model, "categorical", **options)
    p = task.model(task.inputs).softmax(1)
    step(optimizer, task.inputs, task.loss, closure)
    q = task.model(task.inputs).softmax(1)
    moved = (
        im.distances.squared_energy_distance(p, q, distance) if distance else im.distances.kl_divergence(p, q)
    )
    assert 0.8e-11 < moved.mean() < 1.001e-11


@pytest.mark.parametrize("structure", ["kfac", "diagonal"])
def test_the_trust_region_holds_for_entries_that_the_structure_leaves_out(structure):
    model = nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 4)).double()
    inputs, labels = torch.rand(50, 20).double(), torch.zeros(50).long()
    options = {"structure": structure, "max_divergence": 1e-8, "estimator": im.Exact()}
    before = model(inputs).softmax(1)
    step(
        NaturalGradient(model, "categorical", **options), inputs, lambda: cross_entropy(model(inputs), labels)
    )
    assert im.distances.kl_divergence(before, model(inputs).softmax(1)).mean().item() == pytest.approx(
        1e-8, 0.01
    )


def test_weights_count_as_copies_of_the_examples(task):
    twin, counts = copy.deepcopy(task), torch.tensor([0, 1, 2]).repeat(32)
    rows, options = torch.arange(96).repeat_interleave(counts), {"max_divergence": 1e-4}
    weighted = NaturalGradient(task.model, "categorical", weights=lambda batch: batch[2], **options)
    step(weighted, (task.inputs, task.labels, counts), lambda: task.loss(rows))
    step(NaturalGradient(twin.model, "categorical", **options), twin.inputs[rows], lambda: twin.loss(rows))
    torch.testing.assert_close(flat(task.model), flat(twin.model))


def test_the_units_of_a_distance_change_nothing():
    ends = []
    for unit in (1, 1e6):
        torch.manual_seed(0)
        task, distance = Task(), Ordinal(unit * np.arange(4))
        task.train(NaturalGradient(task.model, "categorical", distance=distance), range(4), distance=distance)
        ends.append(flat(task.model))
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize(("closure", "kept"), [(False, 0.9), (True, 0)])
def test_the_running_average_and_several_batches_in_a_step(task, closure, kept):
    optimizer = NaturalGradient(task.model, "categorical", structure=None if closure else "dense")
    first = oracle.fisher(task.model, task.inputs[:4])
    step(optimizer, task.inputs[:4], task.loss, closure)
    second = oracle.fisher(task.model, task.inputs[4:12])
    optimizer.observe(task.inputs[4:6])
    step(optimizer, task.inputs[6:12], task.loss, closure)
    torch.testing.assert_close(optimizer.metric.to_dense(), (kept * 4 * first + 8 * second) / (kept * 4 + 8))


def test_kfac_is_the_default_for_larger_models_and_is_measured_ever_less_often():
    model, inputs = nn.Linear(100, 10), torch.randn(8, 100)
    optimizer, metrics = NaturalGradient(model, "gaussian", max_divergence=0.5, reduction="sum"), [None]
    for _ in range(30):
        step(optimizer, inputs, lambda: model(inputs).square().sum(1).mean())
        metrics.append(optimizer.metric)
    assert optimizer.metric.structure == "kfac"
    measured = [number for number in range(30) if metrics[number + 1] is not metrics[number]]
    assert measured == [0, 1, 3, 9, 19, 29]


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_saved_state_goes_on_bit_for_bit(task, structure, closure):
    optimizer = NaturalGradient(task.model, "categorical", structure=structure, seed=3, weight_decay=0.01)
    count = 1 if structure == "implicit" else 5
    task.train(optimizer, range(count), closure)
    twin, state, file = copy.deepcopy(task), optimizer.state_dict(), io.BytesIO()
    task.train(optimizer, range(count, 2 * count), closure)
    torch.save(state, file)
    resumed = NaturalGradient(twin.model, "categorical", structure=structure)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    twin.train(resumed, range(count, 2 * count), closure)
    assert torch.equal(flat(twin.model), flat(task.model))


def test_a_deep_copy_trains_its_own_model(task):
    optimizer = NaturalGradient(task.model, "categorical", structure="kfac")
    task.train(optimizer, range(2))
    twin, copied = copy.deepcopy((task, optimizer))
    task.train(optimizer, range(2))
    twin.train(copied, range(2))
    assert torch.equal(flat(twin.model), flat(task.model))


@pytest.mark.parametrize("closure", [False, True])
def test_a_scheduler_sets_the_length_of_the_step(closure):
    model, inputs = nn.Linear(1, 1, bias=False).double(), torch.ones(1, 1).double()
    optimizer = NaturalGradient(model, "gaussian", lr=0.5, relative_damping=1e-9, max_divergence=math.inf)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for lr in (0.5, 0.25, 0.125):
        before = model.weight.item()
        step(optimizer, inputs, lambda: model(inputs).square().sum() / 2, closure)
        scheduler.step()
        assert model.weight.item() == pytest.approx((1 - lr) * before)


def test_a_schedule_holds_where_it_passes_the_default_lr():
    model, inputs = nn.Linear(1, 1, bias=False).double(), torch.ones(1, 1).double()
    optimizer, before = NaturalGradient(model, "gaussian", relative_damping=1e-9), model.weight.item()
    torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    step(optimizer, inputs, lambda: model(inputs).square().sum() / 2, closure=True)
    assert model.weight.item() == pytest.approx(0.9 * before)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_search_under_autocast_sees_its_trials(task, structure):
    task.model, task.inputs = task.model.float(), task.inputs.float()
    before, gains = task.loss().item(), []
    for mixed in (False, True):
        twin = copy.deepcopy(task)
        optimizer = NaturalGradient(twin.model, "categorical", structure=structure, relative_damping=0.1)
        with torch.autocast("cpu", enabled=mixed):
            step(optimizer, twin.inputs, twin.loss, closure=True)
        gains.append(before - twin.loss().item())
    assert gains[1] == pytest.approx(gains[0], rel=0.05)


def test_trials_see_the_same_dropout_and_never_raise_the_loss():
    task = Task(nn.Dropout(0.5))
    optimizer = NaturalGradient(task.model, "categorical", lr=50.0, max_divergence=math.inf)
    for seed in range(4):
        torch.manual_seed(seed)
        before = step(optimizer, task.inputs, task.loss, closure=True)
        torch.manual_seed(seed)
        assert task.loss() < before
    assert task.model.training


def test_a_trial_outside_the_loss_domain_is_shortened():
    model, inputs = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    nn.init.constant_(model.weight, 0.5)
    optimizer = NaturalGradient(model, "gaussian")
    for _ in range(10):
        step(optimizer, inputs, lambda: (10 * model(inputs) - model(inputs).log()).sum(), closure=True)
    assert model.weight.item() == pytest.approx(0.1, rel=1e-2)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("fault", ["gradient", "batch"])
def test_a_non_finite_step_is_refused_and_leaves_no_trace(task, fault, closure):
    optimizer = NaturalGradient(task.model, "categorical", structure=None if closure else "dense")
    task.train(optimizer, range(2), closure)
    twin, untouched = copy.deepcopy((task, optimizer))
    inputs, factor = (task.inputs * torch.nan, 1) if fault == "batch" else (task.inputs, torch.inf)
    with pytest.raises(im.NonFiniteError):
        step(optimizer, inputs, lambda: factor * task.loss(), closure)
    task.train(optimizer, range(2), closure)
    twin.train(untouched, range(2), closure)
    assert torch.equal(flat(twin.model), flat(task.model))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_model_that_is_right_beyond_the_range_of_float32_stays_put(structure):
    model, inputs, labels = nn.Linear(1, 2, bias=False), torch.ones(1, 1), torch.tensor([0])
    model.weight.data = torch.tensor([[49.0], [0.0]])
    optimizer = NaturalGradient(model, "categorical", distance=Ordinal(), structure=structure)
    step(optimizer, inputs, lambda: im.losses.energy_score(model(inputs), labels, Ordinal()))
    assert model.weight.grad.any()
    assert flat(model).tolist() == [49, 0]


def test_a_step_that_overflows_the_parameters_type_is_refused():
    model, inputs = nn.Linear(1, 1).half(), torch.ones(2, 1).half()
    optimizer, before = NaturalGradient(model, "gaussian", lr=1e6, max_divergence=math.inf), flat(model)
    with pytest.raises(im.NonFiniteError, match="overflow"):
        step(optimizer, inputs, lambda: model(inputs).sum())
    assert torch.equal(flat(model), before)


def test_an_interrupted_search_restores_the_parameters(task):
    before = flat(task.model)

    def loss():
        if not torch.equal(flat(task.model), before):
            raise KeyboardInterrupt
        return task.loss()

    with pytest.raises(KeyboardInterrupt):
        step(NaturalGradient(task.model, "categorical"), task.inputs, loss, closure=True)
    assert torch.equal(flat(task.model), before)


@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_only_selected_parameters_with_a_gradient_move(task, structure):
    task.model.unused = nn.Parameter(torch.ones(2).double())
    before = copy.deepcopy(task.model.state_dict())
    options = {"params": ["2.*", "unused"], "weight_decay": 0.1, "structure": structure}
    task.train(NaturalGradient(task.model, "categorical", **options), range(2))
    moved = [name for name, value in task.model.state_dict().items() if not torch.equal(value, before[name])]
    assert moved == ["2.weight", "2.bias"]


def test_a_convolutional_network_with_normalisation_learns():
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
    model, images, labels = nn.Sequential(*layers), torch.randn(32, 1, 8, 8), torch.randint(4, (32,))
    optimizer = NaturalGradient(model, "categorical")
    for _ in range(20):
        step(optimizer, (images, labels), lambda: cross_entropy(model(images), labels))
    assert cross_entropy(model(images), labels) < 0.3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"structure": "ekfac"}, "structure must be"),
        ({"lr": -1}, "lr must be"),
        ({"relative_damping": 0}, "pseudo-inverse"),
        ({"max_divergence": math.nan}, "max_divergence"),
        ({"weight_decay": math.inf}, "weight_decay"),
        ({"averaging": 1}, "below 1"),
        ({"refresh": 0}, "refresh"),
        ({"structure": "implicit", "averaging": 0.5}, "no matrix"),
        ({"estimator": im.Empirical()}, "cannot use"),
        ({"distance": "ordinal"}, "not a distance"),
    ],
)
def test_bad_settings_are_refused(task, options, reason):
    with pytest.raises(im.ArgumentError, match=reason):
        NaturalGradient(task.model, "categorical", **options)


def test_misuse_is_refused(task):
    optimizer = NaturalGradient(task.model, "categorical")
    other = NaturalGradient(task.model, "categorical", structure="kfac")
    ordered, shuffled = (
        NaturalGradient(task.model, "categorical", distance=Ordinal(values))
        for values in (None, [1, 3, 0, 2])
    )
    misuses = {
        "backward": optimizer.step,
        "observe": lambda: optimizer.step(closure_of(optimizer, task.loss)),
        "Return the mean loss": lambda: optimizer.step(lambda: task.loss().backward()),
        "not a parameter of the model": lambda: optimizer.add_param_group(
            {"params": [nn.Parameter(torch.ones(1))]}
        ),
        "another structure": lambda: optimizer.load_state_dict(other.state_dict()),
        "distance": lambda: ordered.load_state_dict(shuffled.state_dict()),
        "torch.nn.Module": lambda: NaturalGradient(task.model.parameters(), "categorical"),
        "frozen": lambda: NaturalGradient(task.model.requires_grad_(False), "categorical", params="*"),
    }
    for reason, misuse in misuses.items():
        with pytest.raises(im.ArgumentError, match=reason):
            misuse()

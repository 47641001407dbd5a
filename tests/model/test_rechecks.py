"""Mixing is looked for all through a run, and in the gradients as well as in the outputs."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import infometric as im
from infometric.engine import audit
from infometric.engine.gradients import LinearGradient
from tests import oracle
from tests.zoo import Net, lin


def network(middle, dtype=torch.float32, bias=True):
    layers = {"a": nn.Linear(8, 16, bias), "b": nn.Linear(16, 5, bias)}
    return Net(lambda m, x: m.b(middle(m.a(x).tanh(), x)), **layers).to(dtype)


def run(model, batches, **options):
    return im.fisher(model, batches, "categorical", estimator=im.Exact(), **options)


def assert_right(model, inputs):
    info = run(model, inputs, batch_size=4)
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-5
    return info


def with_outliers(first_batch, row, size=6, dtype=torch.float32):
    batches = torch.randn(17, size, 8).clamp(-2, 2)
    batches[first_batch - 1 :, row] *= 30
    return batches.to(dtype).unbind()


def shrinkage(inputs):
    """One for an ordinary batch, and less for a batch with an outlier."""
    return 3 / inputs.abs().max().clamp_min(3)


def scale_gradient(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


def hooked(tensor, hook):
    if tensor.requires_grad:
        tensor.register_hook(hook)
    return tensor


class MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / len(gradient)


@pytest.mark.parametrize(("row", "size"), [(0, 6), (3, 6), (5, 6), (0, 2), (1, 2)])
@pytest.mark.parametrize("first_batch", [2, 5])
def test_outputs_that_mix_in_later_batches(first_batch, row, size):
    with pytest.raises(im.MixingError, match="output depends"):
        run(network(lambda h, x: h * shrinkage(x)), with_outliers(first_batch, row, size))


def test_randomness_in_later_batches():
    model = network(lambda h, x: nn.functional.dropout(h, 0.5 * float(x.abs().max() > 3)))
    with pytest.raises(im.ModelError, match="different outputs"):
        run(model, with_outliers(3, slice(None)))


BY_THE_BATCH = {
    "size, by a hook": lambda h, x: hooked(h, lambda g: g / len(g)),
    "size, by a function": lambda h, x: MeanGradient.apply(h),
    "size, straight through": lambda h, x: scale_gradient(h, h.numel() ** -0.5),
    "late statistic": lambda h, x: scale_gradient(h, shrinkage(x)),
    "late mixing": lambda h, x: hooked(h, lambda g: g.roll(1, 0) if shrinkage(x) < 1 else g),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", BY_THE_BATCH)
def test_gradients_that_depend_on_the_batch(kind, dtype):
    with pytest.raises(im.MixingError, match=r"gradient of a\."):
        run(network(BY_THE_BATCH[kind], dtype), with_outliers(3, row=2, dtype=dtype))


@pytest.mark.parametrize("structure", ["margins", "kfac"])
def test_a_large_weight_without_a_bias_shows_it_too(structure):
    model = Net(
        lambda m, x: m.b(MeanGradient.apply(m.a(x))), a=nn.Linear(200, 99, False), b=nn.Linear(99, 3, False)
    )
    with pytest.raises(im.MixingError, match=r"gradient of a\.weight"):
        run(model, torch.randn(2, 200), structure=structure)


def test_mixing_behind_a_layer_of_zeros():
    """A fresh adapter changes no output, but its gradient has its input in it."""
    model = Net(lambda m, x: m.a(x) + m.b(x - x.mean(0)), a=lin(8, 5), b=lin(8, 5))
    nn.init.zeros_(model.b.weight)
    with pytest.raises(im.MixingError, match=r"gradient of b\.weight"):
        run(model, torch.randn(6, 8))


@pytest.mark.parametrize("hook", [lambda g: g - g.mean(0) / 2, lambda g: g / g.norm(), lambda g: g / 3])
def test_hooks_that_the_audit_sees_or_that_keep_examples_apart(hook, monkeypatch):
    monkeypatch.setattr(audit, "_ALWAYS_CHECKED", 0)
    model, inputs = network(lambda h, x: hooked(h, hook)), torch.randn(12, 8)
    found, alone = (oracle.flat(run(model, inputs, batch_size=size).diagonal()) for size in (4, 1))
    assert oracle.distance(found, alone) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_kinks_in_half_precision_are_no_mixing(seed):
    def rounded_by_shape(hidden, _):
        kernel = torch.Generator().manual_seed(len(hidden) + seed)
        return (hidden + 0.01 * torch.randn(hidden.shape[1], generator=kernel).to(hidden)).relu()

    batches = (0.1 * torch.randn(33, 5, 8)).bfloat16().unbind()
    assert not run(network(rounded_by_shape, torch.bfloat16), batches).notes


@pytest.mark.parametrize("row", range(5))
def test_one_example_at_a_kink_is_no_mixing(row):
    def rounded_by_shape(hidden, inputs):
        rounding = 1e-8 if len(hidden) > 2 else -1e-8
        at_kink = (inputs[:, :1] == 0) & (torch.arange(16) < 4)
        return (hidden - (hidden.detach() * at_kink) + rounding).relu()

    batches = torch.randn(8, 5, 8)
    batches[1:, row, 0] = 0
    assert not run(network(rounded_by_shape), batches.unbind()).notes


def test_a_shared_tensor_that_happens_to_have_the_size_of_a_batch():
    model = nn.Linear(3, 4)
    batches = [(torch.randn(4, length, 3), torch.arange(length) + 1.0) for length in (3, 4, 4, 4, 5)]
    assert not run(model, batches, forward=lambda m, b: m(b[0] * b[1][:, None])).notes


def test_one_example_is_rerun_at_each_power_of_two():
    sizes = []
    run(network(lambda h, x: sizes.append(len(h)) or h), torch.randn(20, 5, 8).unbind())
    assert sizes == [5, 2, 5, 1, 5, 5, 1, *[5] * 4, 1, *[5] * 8, 1, *[5] * 4]


def test_rechecks_leave_the_random_streams_alone():
    def draw():
        return float(torch.rand(())), random.random(), np.random.rand()

    def stream():
        for batch in torch.ones(9, 5, 8):
            drawn.append(draw())
            yield batch

    drawn = []
    model = network(lambda h, x: h + 0 * sum(draw()))
    run(model, stream())
    everything = [draw() for _ in range(100)]  # from the same states, which the run has restored
    assert np.diff([everything.index(values) for values in drawn[1:]]).tolist() == [2] * 7


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("first_batch", [3, 5, 9])
def test_a_checkpointed_block_that_changes_late(first_batch, reentrant):
    def forward(model, inputs):
        model.scale = 2.0 if inputs.abs().max() > 3 else 1.0
        output = checkpoint(lambda x: (model(x) * model.scale).tanh(), inputs, use_reentrant=reentrant)
        model.scale = 1.0
        return output

    batches = [batch[:1] + 4 * (n >= first_batch) for n, batch in enumerate(torch.rand(16, 1, 8), 1)]
    with pytest.raises(im.ModelError, match="does not compute the same"):
        run(nn.Linear(8, 5), batches, forward=forward)


def test_a_nan_fails_the_audit(monkeypatch):
    def tiles(self, like, alignment=1):
        for examples, span, tile in original(self, like, alignment):
            yield examples, span, tile.fill_(torch.nan)

    original = LinearGradient.tiles
    monkeypatch.setattr(LinearGradient, "tiles", tiles)
    paths = assert_right(network(lambda h, x: h), torch.randn(8, 8)).paths
    assert [name for name, path in paths.items() if path == "general"] == ["a.weight", "b.weight"]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_hook_on_one_of_several_like_layers_is_audited(monkeypatch):
    monkeypatch.setattr(audit, "_ALWAYS_CHECKED", 0)
    monkeypatch.setattr(audit, "_SMALL", 0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model[2].register_backward_hook(
        lambda _, grads, __: (*grads[:2], grads[2] if grads[2] is None else 2 * grads[2])
    )
    paths = run(model, torch.randn(3, 4)).paths
    assert [name for name, path in paths.items() if path == "general"] == ["2.weight"]

import copy
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import infometric as im
from tests import oracle
from tests.zoo import Net, Power, around, lin


class Restless(nn.Module):
    """Changes whatever a forward pass can."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(lin(), nn.BatchNorm1d(4), nn.Dropout(), Power(), lin(4, 3))
        self.table = nn.Embedding(2, 4, max_norm=0.1)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(()))
        self.register_buffer("cache", None)
        self.register_buffer("resized", torch.ones(1))
        self.register_buffer("expanded", torch.ones(4).expand(3, 4))

    def forward(self, x):
        self.calls += 1
        self.cache = self.resized.resize_(3).fill_(2)
        self.body[4].bias.data = self.body[4].bias.data.clamp(-0.01, 0.01)
        self.last = torch.rand(()) + random.random() + np.random.rand()
        return self.body(x.mul_(2) + self.table(torch.tensor(0)))


def state(model):
    return {
        "tensors": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "modes": [module.training for module in model.modules()],
        "hooks": [len(m._forward_hooks) + len(m._backward_hooks) for m in model.modules()],
        "flags": [p.requires_grad for p in model.parameters()],
        "gradients": [p.grad if p.grad is None else p.grad.tolist() for p in model.parameters()],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]),
        "switches": (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
    }


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_everything_is_as_it_was(context, fails):
    model = Restless()
    model.body[2].eval()
    model.body[0].bias.requires_grad_(False)
    model.body[4].weight.grad = torch.ones(3, 4)
    expected = im.fisher(copy.deepcopy(model), torch.ones(5, 4), "categorical", params="body.[03].*")
    with context():
        inputs = torch.ones(5, 4)
        before = state(model)
        if fails:
            with pytest.raises(im.NonFiniteError):
                im.fisher(model, [inputs, inputs * torch.nan], "categorical", params="body.[03].*")
        else:
            info = im.fisher(model, inputs, "categorical", params="body.[03].*")
            assert torch.equal(oracle.flat(info.diagonal()), oracle.flat(expected.diagonal()))
        assert state(model) == before
        assert (inputs == 1).all()


def test_a_graph_that_the_caller_holds_survives():
    model, inputs = nn.Sequential(lin(), nn.BatchNorm1d(4), lin()), torch.randn(5, 4)
    loss = model(inputs).square().sum()
    expected = torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0]
    im.fisher(model, inputs, "categorical", params="2.*")
    loss.backward()
    assert torch.equal(model[0].weight.grad, expected)


@pytest.mark.parametrize("params", [None, ["mid.*"]])
def test_reentrant_checkpoints_hide_nothing(params):
    model = around(lambda m, h: checkpoint(m.mid, h, use_reentrant=True), mid=lin()).double()
    inputs = torch.randn(5, 4, dtype=torch.float64)
    info = im.fisher(model, inputs, "categorical", params=params)
    model.function = lambda m, x: m.head(m.mid(m.stem(x)).tanh())
    truth = oracle.fisher(model, inputs, names=list(info.diagonal()))
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-12


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, torch.jit.script])
def test_wrapped_models(wrap):
    model, inputs = (
        nn.Sequential(lin(), nn.Tanh(), nn.Dropout(), lin(4, 3)).double(),
        torch.randn(7, 4).double(),
    )
    info = im.fisher(wrap(model), inputs, "categorical", batch_size=2)
    assert list(info.diagonal()) == [name for name, _ in model.named_parameters()]
    assert (
        oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model.cpu(), inputs).diagonal()) < 1e-12
    )


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    def function(m, x):
        with torch.autocast("cpu", torch.bfloat16) if inside else nullcontext():
            return m.b(m.a(x).tanh()).to(x.dtype)

    model, inputs = Net(function, a=lin(), b=lin(4, 3)), torch.randn(64, 4)
    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        info = im.fisher(model, inputs, "categorical")
    assert set(info.paths.values()) == {"linear"}
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 0.02


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.train()

    def train(self, mode=True):
        self.heat = 2 if mode else 1
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.heat


def test_an_override_of_train_is_honoured_and_undone():
    model, inputs = nn.Sequential(Tempered()).double(), torch.randn(5, 4).double()
    info = im.fisher(model, inputs, "categorical")
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-12
    assert (model[0].heat, model[0].training) == (2, True)


class Merging(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.change, self.merged = nn.Parameter(torch.randn(3, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.change.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.change.T)


def test_an_adapter_is_not_merged_away():
    model = Merging()
    before, info = state(model), im.fisher(model, torch.ones(5, 4), "categorical")
    assert info.diagonal()["change"].min() > 0
    torch.testing.assert_close(info.diagonal()["change"], info.diagonal()["weight"])
    assert state(model) == before
    assert not model.merged


class MergingInto(nn.Module):
    """Merges into a layer that it wraps."""

    def __init__(self):
        super().__init__()
        self.inner, self.change, self.merged = lin(4, 3), nn.Parameter(torch.randn(3, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.inner.weight.data += self.change.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.inner(x) + (0 if self.merged else x @ self.change.T)


@pytest.mark.parametrize("merged", [False, True])
def test_an_adapter_leaves_the_layer_that_it_wraps_as_it_was(merged):
    model = MergingInto().train(not merged)
    before, info = state(model), im.fisher(model, torch.ones(5, 4), "categorical")
    assert (state(model), model.merged) == (before, merged)
    assert merged or info.diagonal()["change"].min() > 0


def test_a_callers_float16_autocast_reaches_only_the_model():
    model, inputs = around(lambda m, h: h), torch.randn(16, 5, 4)
    with torch.autocast("cpu", torch.float16):
        with torch.no_grad():
            model(inputs)  # which leaves casts without a graph in autocast's cache
        info = im.fisher(model, inputs, "categorical", estimator=im.Exact())
    assert (
        1e-6 < oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 0.005
    )


@pytest.mark.parametrize("structure", ["dense", "block", "kfac", "ekfac", "implicit"])
def test_every_structure_under_inference_mode(structure):
    model, inputs = lin(), torch.randn(5, 4)
    expected = im.fisher(model, inputs, "categorical", structure=structure).to_dense()
    with torch.inference_mode():
        found = im.fisher(model, inputs, "categorical", structure=structure).to_dense()
    torch.testing.assert_close(found, expected)


class Caching(nn.Linear):
    """Keeps a function of its bias in eval mode, as LeViT does, and a table that grows, as RoPE does."""

    def __init__(self):
        super().__init__(4, 3)
        self.cache, self.length, self.table = {}, 2, torch.arange(2)

    def train(self, mode=True):
        if mode and self.cache:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        if self.length < 3:
            self.length, self.table = 3, torch.arange(3)
        return x @ self.weight.T + self.cache.setdefault("bias", self.bias.sin()) + self.table


@pytest.mark.parametrize("warm", [False, True])
def test_caches_hide_no_parameter_and_stay_consistent(warm):
    model, inputs = Caching().double().eval(), torch.randn(5, 4).double()
    truth, expected = oracle.fisher(model, inputs), copy.deepcopy(model)(inputs)
    if warm:
        with torch.no_grad():
            model(inputs)
    info = im.fisher(model, inputs, "categorical")
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-12
    assert bool(model.cache) == warm
    assert torch.equal(model(inputs), expected)

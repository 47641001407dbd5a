"""Activation checkpointing saves what it saves in training, and gradients are freed as they are used."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed import _composable
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import infometric as im
from infometric.engine import audit, backward
from tests import oracle
from tests.large.models import assert_same, fisher, llama, texts
from tests.zoo import ZOO, contributions


class Blocks(nn.Module):
    def __init__(self, reentrant=None, nested=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Tanh()) for _ in range(3)
        )
        self.reentrant, self.nested, self.runs = reentrant, nested, []

    def call(self, function, *args):
        return (
            function(*args)
            if self.reentrant is None
            else checkpoint(function, *args, use_reentrant=self.reentrant)
        )

    def one(self, inputs, number):
        self.runs.append(number)
        return inputs + self.blocks[number](inputs)

    def all(self, inputs):
        for number in range(3):
            inputs = self.call(self.one, inputs, number)
        return inputs

    def forward(self, inputs):
        return self.call(self.all, inputs) if self.nested else self.all(inputs)


@pytest.mark.parametrize("structure", ["diagonal", "kfac", "implicit"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_checkpoints_change_nothing(reentrant, nested, structure):
    inputs, options = torch.randn(6, 4).double(), {"structure": structure, "estimator": im.Exact()}
    found = im.fisher(Blocks(reentrant, nested).double(), inputs, "categorical", **options)
    torch.testing.assert_close(
        found.to_dense(), im.fisher(Blocks().double(), inputs, "categorical", **options).to_dense()
    )
    assert "general" not in found.paths.values()


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_block_runs_twice_a_batch(reentrant):
    counts = []
    for batches in (4, 6):  # of which neither of the last two is checked
        im.fisher(
            model := Blocks(reentrant),
            torch.randn(batches, 5, 4).unbind(),
            "categorical",
            estimator=im.Probe(1),
        )
        counts.append(len(model.runs))
    assert counts[1] - counts[0] == 2 * 3 * 2


@pytest.mark.parametrize("size", [1, 3])
def test_torchs_composable_checkpoint_is_honoured(size):
    model, inputs, runs = Blocks().double(), torch.randn(6, 4).double(), []
    expected = oracle.fisher(model, inputs).diagonal()
    _composable.checkpoint(model.blocks[1])
    model.blocks[1][0].register_forward_pre_hook(lambda *_: runs.append(1))
    found = im.fisher(model, inputs.split(size), "categorical", estimator=im.Exact())
    assert oracle.distance(oracle.flat(found.diagonal()), expected) < 1e-9
    assert len(runs) >= model.runs.count(1) + 6 // size
    runs.clear()
    model(inputs).sum().backward()
    assert len(runs) == 2


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("scale", [3.0, 1.01])
@pytest.mark.parametrize("changed", [0, 11])
def test_a_block_that_comes_out_otherwise_is_refused(monkeypatch, changed, scale, size):
    def forward(layers, hidden):
        for number, layer in enumerate(layers):
            layers.scale = scale if number == changed else 1.0
            hidden = checkpoint(lambda x, f: (f(x) * layers.scale).tanh(), hidden, layer, use_reentrant=False)
        layers.scale = 1.0
        return hidden

    monkeypatch.setattr(
        audit, "_ALWAYS_CHECKED", 0
    )  # as in a large model, whose audit reads the last blocks alone
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(12))
    with pytest.raises(im.ModelError, match="does not compute the same"):
        im.fisher(layers, torch.randn(size, 4), "categorical", forward=forward)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_whose_input_is_overwritten_is_refused(reentrant):
    def forward(layers, inputs):
        hidden = layers[0](inputs)
        hidden += 1e-5 * checkpoint(layers[1], hidden, use_reentrant=reentrant)
        return hidden

    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
    with pytest.raises(im.ModelError, match="changed in place afterwards"):
        im.fisher(layers, torch.randn(5, 4), "categorical", forward=forward)


def test_a_block_may_start_with_an_activation_that_works_in_place():
    def forward(model, inputs):
        return checkpoint(model[1:], model[0](inputs), use_reentrant=False)

    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 3)).double()
    inputs = torch.randn(5, 4).double()
    found = im.fisher(model, inputs, "categorical", estimator=im.Exact(), forward=forward)
    assert oracle.distance(oracle.flat(found.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_may_be_torchscript(reentrant):
    def forward(model, inputs):
        return model[2](checkpoint(scripted, model[0](inputs), use_reentrant=reentrant))

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    scripted = torch.jit.script(model[1])
    inputs = torch.randn(5, 4).double()
    info = im.fisher(model, inputs, "categorical", estimator=im.Exact(), forward=forward)
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9


@pytest.mark.parametrize("on_warning", ["ignore", "error"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_may_checkpoint_in_a_worker_thread(reentrant, nested, on_warning):
    def in_worker(inputs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(checkpoint, model[:2], inputs, use_reentrant=reentrant).result()

    def forward(model, inputs):
        hidden = checkpoint(in_worker, inputs, use_reentrant=False) if nested else in_worker(inputs)
        return model[2](hidden)

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    inputs = torch.randn(5, 4).double()
    with warnings.catch_warnings(action=on_warning, category=UserWarning):
        info = im.fisher(model, inputs, "categorical", estimator=im.Exact(), forward=forward)
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9
    assert "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)


def test_a_custom_function_may_checkpoint_in_its_backward_pass():
    def activation(hidden):
        return checkpoint(torch.tanh, hidden, use_reentrant=True)

    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden):
            ctx.save_for_backward(hidden)
            return activation(hidden)

        @staticmethod
        @torch.enable_grad()
        def backward(ctx, gradient):
            hidden = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(activation(hidden), hidden, gradient)

    def forward(model, inputs):
        return model[2](Recomputed.apply(model[0](inputs)))

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    inputs = torch.randn(5, 4).double()
    info = im.fisher(model, inputs, "categorical", estimator=im.Exact(), forward=forward)
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9


@pytest.mark.parametrize("selective", [False, True])
def test_the_contexts_of_a_checkpoint_are_entered(selective):
    @contextmanager
    def steep():
        model[1].beta = 1.0 if selective else 3.0
        try:
            yield
        finally:
            model[1].beta = 1.0

    def forward(model, inputs):
        keeping = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        contexts = keeping if selective else lambda: (steep(), steep())
        return checkpoint(model, inputs, use_reentrant=False, context_fn=contexts)

    model = nn.Sequential(nn.Linear(4, 4), nn.Softplus(), nn.Linear(4, 3)).double()
    inputs = torch.randn(5, 4).double()
    found = im.fisher(model, inputs, "categorical", estimator=im.Exact(), forward=forward)
    with steep():
        assert oracle.distance(oracle.flat(found.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9


def test_hugging_faces_flag_is_honoured_without_dropout():
    model, runs = llama(dropout=0.5), []
    expected = fisher(model, texts())
    model.activation_checkpointing_enable()
    model.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_same(fisher(model, texts()), expected)
    counts = []
    for batches in (4, 5):  # of which the last is not checked
        runs.clear()
        fisher(model, texts()[:1] * batches)
        counts.append(len(runs))
    assert counts[1] - counts[0] == 2
    assert model.training
    assert model.config.use_cache
    assert "forward" not in vars(model.model.layers[0])


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_is_right_when_every_site_is_handed_over_at_once(monkeypatch, name):
    monkeypatch.setattr(backward.FastPath, "_buffer_capacity", lambda self: 0)
    model, inputs = ZOO[name].make()
    info = im.fisher(model, inputs[:4], "categorical", estimator=im.Exact())
    assert oracle.distance(oracle.flat(info.diagonal()), contributions(name)[:4].mean(0).diagonal()) < 1e-9


@pytest.mark.cuda
def test_memory_is_that_of_a_checkpointed_pass_and_a_few_layers(monkeypatch):
    monkeypatch.setattr(backward, "tile_size", lambda device: 2**12)
    model, tokens = llama(hidden=32, layers=16, dtype=torch.float32).cuda(), torch.randint(23, (4, 128))

    def peak(run):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        model.zero_grad()
        return torch.cuda.max_memory_allocated() - before

    whole = peak(lambda: model(tokens.cuda()).logits.sum().backward())
    model.activation_checkpointing_enable()
    plain = peak(lambda: model(tokens.cuda()).logits.sum().backward())
    layer = whole / 16
    assert peak(lambda: fisher(model, [tokens] * 2, structure="margins")) < plain + 3 * layer < whole / 2


def test_in_a_large_model_a_hook_is_noticed_however_deep_it_is(monkeypatch):
    monkeypatch.setattr(audit, "_ALWAYS_CHECKED", 0)
    model = Blocks()
    model.blocks[0][0].weight.register_hook(lambda gradient: gradient.tril())
    paths = im.fisher(model, torch.randn(3, 4).split(1), "categorical").paths
    assert [name for name, path in paths.items() if path == "general"] == ["blocks.0.0.weight"]

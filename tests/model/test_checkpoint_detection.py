"""``torch.utils.checkpoint`` is patched only for a model that calls it, and only for that model's thread."""

import importlib
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint as torch_checkpoint
from torch import nn
from torch.utils.checkpoint import checkpoint as imported_under_another_name

import infometric as im
from infometric.model.checkpoint_detection import CheckpointDetector
from tests import oracle

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)).double()


def batches(*sizes):
    return torch.randn(sum(sizes), 4, generator=torch.Generator().manual_seed(1)).double().split(sizes)


def checkpoint_state():
    functions = {name: value for name, value in vars(torch_checkpoint).items() if callable(value)}
    return functions, dict(vars(torch_checkpoint.CheckpointFunction))


def assert_right(model, data, forward=None):
    info = im.fisher(model, list(data), "categorical", estimator=im.Exact(), forward=forward)
    expected = oracle.fisher(network(), torch.cat(data)).diagonal()
    assert oracle.distance(oracle.flat(info.diagonal()), expected) < 1e-12
    assert "general" not in info.paths.values()


def delete_private_names(monkeypatch):
    importlib.import_module("torch._dynamo")  # a checkpoint imports it, and it imports these names
    for name in list(vars(torch_checkpoint)):
        if name.startswith(("_checkpoint_without_reentrant", "_CachingTorchDispatchMode")):
            monkeypatch.delattr(torch_checkpoint, name)


def test_a_plain_model_needs_no_private_name_and_sees_no_patch(monkeypatch):
    delete_private_names(monkeypatch)
    model, unpatched, seen = network(), checkpoint_state(), []
    model.register_forward_pre_hook(lambda *_: seen.append(checkpoint_state()))
    assert_right(model, batches(3, 3))
    assert seen
    assert all(state == unpatched for state in seen)


def test_a_plain_model_runs_no_more_often_than_without_detection(monkeypatch):
    def count_forward_passes():
        model, passes = network(), []
        model.register_forward_pre_hook(lambda *_: passes.append(1))
        assert_right(model, batches(3, 3))
        return len(passes)

    with_detection = count_forward_passes()
    monkeypatch.setattr(CheckpointDetector, "run", lambda self, forward, intercept: forward())
    assert with_detection == count_forward_passes()


def test_a_model_that_checkpoints_is_told_what_this_torch_lacks(monkeypatch):
    def forward(model, inputs):
        return imported_under_another_name(model, inputs, use_reentrant=True)

    delete_private_names(monkeypatch)
    unpatched = checkpoint_state()
    with pytest.raises(im.ModelError, match="activation checkpointing") as error:
        im.fisher(network(), list(batches(3)), "categorical", forward=forward)
    assert torch.__version__ in str(error.value)
    assert checkpoint_state() == unpatched


@pytest.mark.parametrize("on_warning", ["ignore", "error"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_without_tensor_arguments_is_noticed(reentrant, on_warning):
    def forward(model, inputs):
        return imported_under_another_name(lambda: model(inputs), use_reentrant=reentrant)

    with warnings.catch_warnings(action=on_warning, category=UserWarning):
        assert_right(network(), batches(3, 3), forward)


@pytest.mark.parametrize("torch_tells_of_hooks", [False, True])
def test_a_non_reentrant_checkpoint_is_noticed_in_its_first_pass(monkeypatch, torch_tells_of_hooks):
    def forward(model, inputs):
        patched.append(checkpoint_state() != unpatched)
        return imported_under_another_name(model, inputs, use_reentrant=False)

    if not torch_tells_of_hooks:
        monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    unpatched, patched = checkpoint_state(), []
    assert_right(network(), batches(3), forward)
    assert patched[:2] == [False, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_may_start_to_checkpoint_in_a_later_batch(reentrant):
    def forward(model, inputs):
        passes.append((len(inputs), checkpoint_state() != unpatched))
        if len(inputs) != 5:
            return model(inputs)
        # The inputs need no gradient, so torch's reentrant checkpoint would leave no trace in the graph.
        return model[2](imported_under_another_name(model[:2], inputs, use_reentrant=reentrant))

    unpatched, passes = checkpoint_state(), []
    assert_right(network(), batches(3, 4, 5, 4, 5), forward)
    whole_batches = [(size, patched) for size, patched in passes if size > 2]
    assert whole_batches[-5:] == [(4, False), (5, False), (5, True), (4, True), (5, True)]
    assert checkpoint_state() == unpatched


def test_an_error_within_a_checkpoint_reaches_the_user_and_leaves_torch_unpatched():
    def forward(model, inputs):
        return imported_under_another_name(lambda x: model(x)[1 // 0], inputs, use_reentrant=False)

    unpatched = checkpoint_state()
    with pytest.raises(ZeroDivisionError):
        im.fisher(network(), list(batches(3)), "categorical", forward=forward)
    assert checkpoint_state() == unpatched
    assert_right(network(), batches(3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_another_thread_keeps_torchs_checkpoints(reentrant):
    def train_with_dropout():
        """Torch's checkpoint repeats the dropout mask when it recomputes, and the patch would not."""
        inputs = torch.ones(64, requires_grad=True)
        output = imported_under_another_name(nn.Dropout(0.5), inputs, use_reentrant=reentrant)
        was_reentrant = output.grad_fn.name() == "CheckpointFunctionBackward"
        output.sum().backward()
        return was_reentrant == reentrant and torch.equal(inputs.grad, output)

    def forward(model, inputs):
        if checkpoint_state() != unpatched and not outcomes:
            with ThreadPoolExecutor(1) as pool, torch.random.fork_rng():
                outcomes.append(pool.submit(train_with_dropout).result())
        return imported_under_another_name(model, inputs, use_reentrant=reentrant)

    unpatched, outcomes = checkpoint_state(), []
    assert_right(network(), batches(3), forward)
    assert outcomes == [True]


def checkpointing_in_a_worker(layer, reentrant, from_size, as_module=True, caller_too=False):
    """A forward function that hands one layer to a worker thread, in batches of at least ``from_size``."""

    def forward(model, hidden):
        for index, module in enumerate(model):
            if index == layer and len(hidden) >= from_size:
                function = module if as_module else module.forward
                with ThreadPoolExecutor(1) as pool:
                    task = pool.submit(imported_under_another_name, function, hidden, use_reentrant=reentrant)
                hidden = task.result()
            elif index == 1 and caller_too:
                hidden = imported_under_another_name(module, hidden, use_reentrant=False)
            else:
                hidden = module(hidden)
        return hidden

    return forward


@pytest.mark.parametrize("on_warning", ["ignore", "error"])
@pytest.mark.parametrize("caller_too", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layer", [0, 2])
def test_a_worker_may_start_to_checkpoint_in_a_later_batch(layer, reentrant, caller_too, on_warning):
    forward = checkpointing_in_a_worker(layer, reentrant, from_size=5, caller_too=caller_too)
    model, unpatched = network(), checkpoint_state()
    with warnings.catch_warnings(action=on_warning, category=UserWarning):
        assert_right(model, batches(3, 4, 5, 4), forward)
    assert checkpoint_state() == unpatched
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("on_warning", ["ignore", "default", "error"])
@pytest.mark.parametrize("caller_too", [False, True])
@pytest.mark.parametrize("from_size", [0, 5])
def test_a_workers_checkpoint_that_leaves_no_node_is_found(from_size, caller_too, on_warning):
    forward = checkpointing_in_a_worker(0, True, from_size, as_module=False, caller_too=caller_too)
    with warnings.catch_warnings(record=True, action=on_warning, category=UserWarning):
        for _ in range(2):  # by default, Python shows a warning only once
            assert_right(network(), batches(3, 4, 5), forward)


def test_such_a_checkpoint_is_found_although_its_parameters_are_also_used_outside():
    def forward(model, inputs):
        with ThreadPoolExecutor(1) as pool:
            task = pool.submit(imported_under_another_name, model[0].forward, inputs, use_reentrant=True)
        return model[1:]((model[0](inputs) + task.result()) / 2)

    with warnings.catch_warnings(action="ignore"):
        assert_right(network(), batches(3), forward)


@pytest.mark.parametrize("from_size", [0, 5])
def test_a_workers_checkpoint_that_hides_parameters_is_refused(from_size):
    forward = checkpointing_in_a_worker(2, reentrant=True, from_size=from_size, as_module=False)
    with pytest.raises(im.ModelError, match="checkpoint hides"):
        im.fisher(network(), list(batches(3, 4, 5)), "categorical", forward=forward)


def test_a_workers_checkpoint_is_refused_although_its_parameters_are_also_used_outside():
    def forward(model, inputs):
        with ThreadPoolExecutor(1) as pool:
            leaf = inputs.clone().requires_grad_()
            task = pool.submit(imported_under_another_name, model[0].forward, leaf, use_reentrant=True)
        return model[2](model[0](inputs) + task.result())

    with pytest.raises(im.ModelError, match="checkpoint hides"):
        im.fisher(network(), list(batches(3)), "categorical", forward=forward)


def test_torchs_error_for_a_workers_checkpoint_of_a_function_gets_the_remedy():
    forward = checkpointing_in_a_worker(0, reentrant=False, from_size=0, as_module=False)
    with pytest.raises(torch_checkpoint.CheckpointError, match="call its layers as modules"):
        im.fisher(network(), list(batches(3)), "categorical", forward=forward)


def test_the_model_can_be_pickled_between_batches():
    model, copies = network(), []

    def data():
        for batch in batches(3, 4, 5):
            copies.append(pickle.loads(pickle.dumps(model)))
            yield batch

    im.fisher(model, data(), "categorical")
    assert len(copies) == 3
    assert not any(module._forward_pre_hooks for copy in copies for module in copy.modules())


@pytest.mark.parametrize("count", [3, 40])
def test_scores_are_refused_for_a_graph_with_a_reentrant_checkpoint(count):
    model, (inputs,) = network(), batches(count)
    hidden = imported_under_another_name(model[:2], inputs.requires_grad_(), use_reentrant=True)
    with pytest.raises(im.ModelError, match="reentrant checkpoint hides"):
        im.per_sample_scores(model[2](hidden).log_softmax(1)[:, 0], model)


def test_scores_are_refused_if_a_reentrant_checkpoint_has_left_no_node():
    model, (inputs,) = network(), batches(3)
    with pytest.warns(UserWarning, match="None of the inputs"):
        log_probs = model[2](imported_under_another_name(model[:2], inputs, use_reentrant=True))[:, 0]
    for _ in range(2):
        with pytest.raises(im.ModelError, match=r"graph lacks 0\.weight"):
            im.per_sample_scores(log_probs, model)

    really_unused = im.per_sample_scores(model[:2](inputs)[:, 0], model)
    assert really_unused["0.weight"].any()
    assert not really_unused["2.weight"].any()

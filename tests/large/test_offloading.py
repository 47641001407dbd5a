import accelerate
import pytest
import torch
import transformers
from torch import nn

import infometric as im
from infometric.run.weights import placeholders
from tests.large.models import assert_same, fisher, llama, texts

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def all_weights_are_large(monkeypatch):
    monkeypatch.setattr(placeholders, "_MAX_SAVED_WEIGHT", 0)


def offload(model, where, folder):
    if where == "cpu":
        return accelerate.cpu_offload(model, CPU)
    if where == "disk":
        return accelerate.disk_offload(model, folder, CPU, offload_buffers=True)
    model.save_pretrained(folder / "model")
    places = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.embed_tokens", "lm_head", "model.layers.1", "model.layers.2"], "disk")
    return type(model).from_pretrained(folder / "model", device_map=places, offload_folder=folder / "offload")


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("where", ["cpu", "disk", "device_map"])
def test_an_offloaded_model_gives_what_it_gives_whole(where, used, checkpointing, tmp_path):
    expected, model = fisher(llama(), texts()), offload(llama(), where, tmp_path)
    if checkpointing:
        model.activation_checkpointing_enable()
    if used:
        model.eval()(texts()[0])
    assert_same(fisher(model, texts()), expected)
    assert model.lm_head.weight.is_meta
    torch.testing.assert_close(model.eval()(texts()[0]).logits, llama()(texts()[0]).logits)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_layer_may_use_the_weights_of_a_child_that_it_never_calls(checkpointing):
    config = transformers.MambaConfig(vocab_size=7, hidden_size=8, state_size=2, num_hidden_layers=2)
    model, batches = transformers.MambaForCausalLM(config).double(), [{"input_ids": torch.randint(7, (3, 4))}]
    expected = im.fisher(model, batches, "categorical", estimator=im.Probe(1))
    accelerate.cpu_offload(model, CPU)
    if checkpointing:
        model.activation_checkpointing_enable()
    assert_same(im.fisher(model, batches, "categorical", estimator=im.Probe(1)), expected)
    assert model.backbone.layers[0].mixer.conv1d.weight.is_meta


def test_a_plain_models_tie_outlasts_its_first_call():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Tanh(), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    expected = im.fisher(model, torch.arange(5), "categorical")
    accelerate.cpu_offload(model, CPU)(torch.arange(5))
    assert_same(im.fisher(model, torch.arange(5), "categorical"), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_device_never_holds_all_the_weights(checkpointing):
    model = llama(hidden=128, layers=12, dtype=torch.float32)
    size = 4 * sum(p.numel() for p in model.parameters())
    accelerate.cpu_offload(model, torch.device("cuda", 0))
    if checkpointing:
        model.activation_checkpointing_enable()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    fisher(model, [texts()[0][:1]], structure="margins", params="*layers.0.*")
    assert torch.cuda.max_memory_allocated() - before < size / 3


def test_a_checkpoint_knows_offloaded_weights(tmp_path):
    checkpoint, other = im.Checkpoint(tmp_path, every=0, keep=True), llama()
    other.model.norm.weight.data += 1
    first = fisher(accelerate.cpu_offload(llama(), CPU), texts(), checkpoint=checkpoint)
    assert (
        fisher(accelerate.cpu_offload(llama(), CPU), texts(), checkpoint=checkpoint).trace() == first.trace()
    )
    with pytest.raises(im.CheckpointError, match="weights"):
        fisher(accelerate.cpu_offload(other, CPU), texts(), checkpoint=checkpoint)


def test_what_needs_all_the_weights_is_refused():
    model, inputs = accelerate.cpu_offload(nn.Linear(3, 2), CPU), torch.randn(4, 3)
    for options in ({"structure": "implicit"}, {"estimator": im.NegativeHessian()}):
        with pytest.raises(im.ArgumentError, match="all the weights at once"):
            im.fisher(model, inputs, "categorical", **options)
    with pytest.raises(im.ModelError, match="offloaded"):
        im.variance(model, inputs, "categorical", im.Score())

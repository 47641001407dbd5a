"""How often a batch makes the host wait for a GPU, on transformers of twelve layers."""

import pytest
import torch
import transformers as hf

import infometric as im
from infometric.engine import backward

pytestmark = pytest.mark.cuda
SIZES = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 12, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": 1}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES, num_labels=20)),
}


def waits_per_batch(simulation, name, batches, **options):
    """What a third lot of batches adds to a run, which leaves out its checks and its conclusion."""
    model, mask = MODELS[name]().cuda(), (torch.arange(12) < torch.tensor([[12], [7], [3]])).long().cuda()
    data = [
        {"input_ids": torch.randint(40, mask.shape).cuda(), "attention_mask": mask} for _ in range(batches)
    ]
    counts = []
    for repeats in (2, 3):
        with simulation.host_waits() as waits:
            im.fisher(model, repeats * data, "categorical", **options)
        counts.append(waits)
    return {place: count / batches for place, count in (counts[1] - counts[0]).items()}


@pytest.mark.parametrize("name", MODELS)
def test_a_backward_pass_in_parts(name, simulation, monkeypatch):
    """A large model's is handed over so. Each part is a wait for a diagonal, and none is for margins."""
    monkeypatch.setattr(
        backward.FastPath,
        "_buffer_capacity",
        lambda path: path.elements_per_direction // backward._FLUSHES_PER_PASS,
    )
    diagonal, margins = (waits_per_batch(simulation, name, 1, structure=s) for s in ("diagonal", "margins"))
    assert backward._FLUSHES_PER_PASS <= sum(diagonal.values()) <= 20, diagonal
    copies = sum(count for place, count in margins.items() if place.startswith("core/transfer.py"))
    assert copies <= (name == "llama"), margins  # which uploads the indices of the positions that count
    assert sum(margins.values()) <= 7, margins


def test_adaptive_on_a_classifier(simulation):
    waits = waits_per_batch(simulation, "bert", 4, estimator=im.Adaptive(0.5))
    assert 0 < sum(waits.values()) <= 20, waits

"""How often Kronecker factors make the host wait for a GPU."""

import pytest
import torch
import transformers as hf

import infometric as im
from infometric.engine import backward

SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 12, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": 1}
SIZES |= {"use_cache": False}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES)),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", MODELS)
def test_twelve_layers_wait_at_most_twenty_times_a_batch(name, simulation, monkeypatch):
    """EKFAC's first sweep is KFAC. The backward pass is handed over in parts, as a large model's is."""
    monkeypatch.setattr(
        backward.FastPath,
        "_buffer_capacity",
        lambda path: path.elements_per_direction // backward._FLUSHES_PER_PASS,
    )
    model, mask = MODELS[name]().cuda(), (torch.arange(12) < torch.tensor([[12], [7], [3]])).long()
    batch = {"input_ids": torch.randint(11, mask.shape).cuda(), "attention_mask": mask.cuda()}
    third_batches = []

    class Loader:
        def __iter__(self):
            yield from [batch, batch]  # on which the model is checked
            with simulation.host_waits() as waits:
                yield batch
            third_batches.append(waits)

    im.fisher(model, Loader(), "categorical", structure="ekfac", estimator=im.Probe(1))
    assert len(third_batches) == 2
    for waits in third_batches:
        assert 0 < waits.total() <= 20, waits

"""How many launches a batch takes on a GPU without Triton, beside a training pass."""

import pytest
import torch
import transformers as hf

from benchmarks import launches


@pytest.mark.cuda
@pytest.mark.parametrize("structure", ["margins", "diagonal"])
def test_at_most_twice_those_of_a_training_pass(structure, simulation):
    sizes = {"vocab_size": 40, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=3, use_cache=False))
    model = model.bfloat16().cuda()
    batches = [{"input_ids": torch.randint(40, (4, 12)).cuda()} for _ in range(3)]
    plain, ours = launches.LastBatch(batches), launches.LastBatch(batches)
    launches.plain(model, plain)
    launches.ours(model, structure, ours)
    plain, ours = plain.meter.launches, ours.meter.launches
    assert plain.total() < ours.total() <= 2 * plain.total(), ours

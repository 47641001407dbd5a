"""Hugging Face models on padded batches."""

import pytest
import torch

import infometric as im
from tests import oracle

transformers = pytest.importorskip("transformers")
LENGTHS = [4, 2, 3]


def gpt2():
    config = transformers.GPT2Config(vocab_size=5, n_positions=4, n_embd=4, n_layer=1, n_head=2, n_inner=4)
    return transformers.GPT2LMHeadModel(config), lambda model, ids: model(ids).logits[:, :-1]


def bert():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=5, max_position_embeddings=4, num_labels=3, **sizes)
    return transformers.BertForSequenceClassification(config), lambda model, ids: model(ids).logits


@pytest.mark.parametrize("build", [gpt2, bert])
def test_every_structure_ignores_padding(build):
    model, call = build()
    for parameter in model.double().parameters():
        parameter.data.add_(0.5 * torch.randn_like(parameter))
    ids, mask = torch.randint(1, 5, (3, 4)), (torch.arange(4) < torch.tensor(LENGTHS)[:, None]).long()
    alone = [ids[n, None, :length] for n, length in enumerate(LENGTHS)]
    expected = oracle.fisher(model, alone, call=call)

    def compute(structure, batches=({"input_ids": ids, "attention_mask": mask},)):
        return im.fisher(model, batches, "categorical", structure=structure, estimator=im.Exact())

    implicit, vector = compute("implicit"), torch.randn(len(expected)).double()
    assert oracle.distance(implicit @ vector, expected @ vector) < 1e-9
    assert not implicit.notes  # so it took the quick way
    blocks = compute("block").to_dense()
    assert oracle.distance(blocks, expected * (blocks != 0)) < 1e-9
    for structure in ("kfac", "ekfac"):
        info = compute(structure)
        assert not [name for name in info.unfactored if "attn." in name or "attention.self" in name]
        unpadded = compute(structure, [{"input_ids": row} for row in alone])
        assert oracle.distance(info.to_dense(), unpadded.to_dense()) < 1e-7

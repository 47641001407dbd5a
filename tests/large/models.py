"""Small models of a large one's build."""

import torch
import transformers

import infometric as im


def llama(tied=True, dropout=0.0, hidden=16, layers=3, words=23, dtype=torch.float64):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        attention_dropout=dropout,
        initializer_range=hidden**-0.5,
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


def texts(count=5, length=3):
    return list(torch.randint(23, (count, length), generator=torch.Generator().manual_seed(1)).split(2))


def fisher(model, data, **options):
    batches = (
        ({"input_ids": tokens} for tokens in data) if iter(data) is data else [{"input_ids": t} for t in data]
    )
    return im.fisher(model, batches, "categorical", **{"estimator": im.Probe(1)} | options)


def assert_same(found, expected, rtol=1e-6):
    """The norms of a Llama work in float32."""
    assert found.paths == expected.paths
    assert found.provenance.fingerprint == expected.provenance.fingerprint
    for actual, true in (
        (found.diagonal(), expected.diagonal()),
        (found.stderr() or {}, expected.stderr() or {}),
    ):
        assert list(actual) == list(true)
        for name in true:  # what is truly zero, as for a lone token's query, is all rounding
            size = float(true[name].max()) + 1e-12 * max(float(part.max()) for part in true.values())
            torch.testing.assert_close(actual[name].cpu(), true[name], rtol=rtol, atol=rtol * size)

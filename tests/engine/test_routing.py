"""Rows that each have an owner: experts, packed sequences and attention without padding."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from transformers.integrations import moe
from transformers.modeling_flash_attention_utils import _pad_input, _unpad_input, _upad_input

import infometric as im
from infometric.run import pullback
from tests import oracle
from tests.zoo import ZOO, Net, VariableLengthAttention, around, lin

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
LENGTHS = [4, 2, 3, 4]
SMALL = {"vocab_size": 5, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 2}
SMALL |= {"num_key_value_heads": 1, "intermediate_size": 4, "initializer_range": 0.5, "pad_token_id": 0}
SMALL |= {"bos_token_id": 1, "eos_token_id": 1}
ROUTED = SMALL | {"num_experts_per_tok": 2, "hidden_size": 8, "intermediate_size": 8}
EXPERTS = {
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**ROUTED, num_local_experts=6)),
    "qwen3": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**ROUTED, num_experts=6, moe_intermediate_size=8)
    ),
    "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**ROUTED, num_local_experts=6)),
}


def exact(model, batches, structure="diagonal", **options):
    return im.fisher(model, batches, "categorical", structure=structure, estimator=im.Exact(), **options)


def slow(info):
    return [name for name, path in info.paths.items() if "general" in path or "derived" in path]


def texts(size):
    mask = (torch.arange(4) < torch.tensor(LENGTHS)[:, None]).long()
    ids = torch.randint(1, 5, (4, 4), generator=torch.Generator().manual_seed(0)) * mask
    return [
        {"input_ids": i, "attention_mask": m} for i, m in zip(ids.split(size), mask.split(size), strict=True)
    ]


def diagonal_of(model):
    alone = [batch["input_ids"][:, :length] for batch, length in zip(texts(1), LENGTHS, strict=True)]
    return oracle.fisher(model, alone, call=lambda model, ids: model(ids).logits[:, :-1]).diagonal()


@cache
def reference(name):
    torch.manual_seed(0)
    model = EXPERTS[name]()
    model.set_experts_implementation("eager")
    return model, diagonal_of(model), exact(model, texts(1), "kfac")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm", "fallback"])
@pytest.mark.parametrize("name", EXPERTS)
def test_fused_experts(name, implementation, device, monkeypatch):
    model, diagonal, kfac = reference(name)
    model = copy.deepcopy(model).to(device)
    histc = torch.histc  # which takes integers on a real GPU only
    monkeypatch.setattr(torch, "histc", lambda values, **options: histc(values.float(), **options))
    if implementation == "fallback":  # what grouped_mm becomes on an older GPU
        monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda *_: False)
    model.set_experts_implementation(implementation.replace("fallback", "grouped_mm"))
    info = exact(model, texts(3))  # three texts, and one alone
    assert oracle.distance(oracle.flat(info.diagonal()).cpu(), diagonal) < 1e-5
    assert not [key for key in slow(info) if "sinks" not in key]
    factored = exact(model, texts(3), "kfac")
    assert not [key for key in factored.unfactored if key.endswith(("gate_up_proj", "down_proj"))]
    assert oracle.distance(factored.to_dense().cpu(), kfac.to_dense()) < 1e-5
    assert float(exact(model, texts(3), "ekfac").trace()) == pytest.approx(float(diagonal.sum()), rel=1e-4)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("name", ["mixtral", "qwen3"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_checkpointed_experts_and_their_margins(name, implementation, dtype, tolerance):
    model, diagonal, _ = reference(name)
    model = copy.deepcopy(model).to(dtype)
    model.set_experts_implementation(implementation)
    model.activation_checkpointing_enable()
    info, margins = exact(model, texts(3)), exact(model, texts(3), "margins").margins()
    assert not slow(info)
    assert oracle.distance(oracle.flat(info.diagonal()), diagonal) < tolerance
    for key, expected in info.layout.unflatten(diagonal).items():
        if ".experts." in key:
            assert oracle.distance(margins[key][0], expected.sum(2)) < tolerance
            assert oracle.distance(margins[key][1], expected.sum(1)) < tolerance


def test_experts_to_a_tolerance_and_with_error_bars():
    torch.manual_seed(0)
    model, ids = reference("mixtral")[0], torch.randint(1, 5, (32, 3)).split(16)
    truth = exact(model, ids, error="population")
    for estimator in (im.Adaptive(0.2), im.Adaptive(0.4, per="parameter"), im.Probe(1)):
        info = im.fisher(model, ids, "categorical", estimator=estimator)
        assert not slow(info)
        error = oracle.distance(oracle.flat(info.diagonal()), oracle.flat(truth.diagonal()))
        assert error <= min(getattr(estimator, "rtol", 1), 3 * info.relative_error + 1e-5)
    alone = exact(model, torch.cat(ids).split(1), error="population")
    assert oracle.distance(oracle.flat(truth.stderr()), oracle.flat(alone.stderr())) < 1e-4


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(("size", "grouped"), [(1, False), (2, False), (6, False), (6, True)])
def test_an_experts_factors_are_over_its_own_tokens_that_count(stacked, size, grouped, monkeypatch):
    def route(m, x):
        tokens, out = x.flatten(0, 1), torch.zeros_like(x).flatten(0, 1)
        for number in range(3):
            rows = (tokens.argmax(1) == number).nonzero()[:, 0]
            out = out.index_add(
                0, rows, tokens[rows] @ (m.w[number] if stacked else m.experts[number].weight).T
            )
        return out.view_as(x)[:, :2]  # the last token counts for nothing

    parts = (
        {"w": (3, 3, 3)} if stacked else {"experts": nn.ModuleList(lin(3, 3, bias=False) for _ in range(3))}
    )
    model, inputs = Net(route, **parts).double(), torch.randn(6, 3, 3).double()
    inputs[:2] = 9 * torch.eye(3) + inputs[:2]  # one token for each expert, as if nothing were routed
    if grouped:  # one direction to a chunk
        monkeypatch.setattr(pullback, "tile_size", lambda device: 0)
    found = im.fisher(model, inputs.split(size), "gaussian", structure="kfac", estimator=im.Exact())
    tokens = inputs[:, :2].flatten(0, 1)
    expert_tokens = [tokens[tokens.argmax(1) == number] for number in range(3)]
    expected = torch.block_diag(*(torch.kron(torch.eye(3), rows.T @ rows / 6) for rows in expert_tokens))
    assert oracle.distance(found.to_dense(), expected) < 1e-12


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_have_the_factors_of_padded_ones(kind, device):
    def padded(m, batch):
        return m.head(m.rnn(batch[0])[0][torch.arange(5), batch[1] - 1])

    def packed(m, batch):
        _, state = m.rnn(pack_padded_sequence(batch[0], batch[1].cpu(), True, enforce_sorted=False))
        return m.head((state[0] if kind is nn.LSTM else state)[-1])

    model = Net(None, rnn=kind(3, 2, 2, batch_first=True), head=lin(2, 3)).double().to(device)
    batch = torch.randn(5, 6, 3).double(), torch.tensor([2, 6, 1, 4, 2])
    for structure in ("kfac", "ekfac"):
        expected, found = (exact(model, [batch], structure, forward=f) for f in (padded, packed))
        assert found.unfactored == ()
        assert not slow(found)
        assert oracle.distance(found.to_dense(), expected.to_dense()) < 1e-9


def flash_attention(module, query, key, value, attention_mask, **_):
    """What transformers does around flash attention's kernel."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    examples, length = query.shape[:2]
    query, key, value, rows, ends, _ = _upad_input(query, key, value, attention_mask, length, _unpad_input)
    out = VariableLengthAttention.apply(query, key, value, *(offsets[1:].long() for offsets in ends))
    return _pad_input(out, rows, examples, length), None


def flashing(model):
    hf.AttentionInterface.register("unpadding", flash_attention)
    hf.AttentionMaskInterface.register("unpadding", lambda attention_mask, **_: attention_mask)
    model.set_attn_implementation("unpadding")
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_attention_that_unpads(device):
    model = hf.BertForTokenClassification(hf.BertConfig(**SMALL, max_position_embeddings=4)).double()
    alone = [batch["input_ids"][:, :length] for batch, length in zip(texts(1), LENGTHS, strict=True)]
    expected = oracle.fisher(model, alone, call=lambda model, ids: model(ids).logits).diagonal()
    info = exact(flashing(model).to(device), texts(4))
    assert oracle.distance(oracle.flat(info.diagonal()).cpu(), expected) < 1e-9
    assert "general" not in str(info.paths.values())


@pytest.mark.parametrize("name", ["unpadded_attention", "stacked_experts", "packed_lstm"])
def test_owners_are_told_apart_among_many_examples(name):
    model, inputs = ZOO[name].make()
    inputs = torch.randn(40, *inputs.shape[1:], dtype=inputs.dtype)
    together, alone = exact(model, [inputs]), exact(model, inputs.split(1))
    assert oracle.distance(oracle.flat(together.diagonal()), oracle.flat(alone.diagonal())) < 1e-12
    assert not slow(together)


def test_rows_that_two_examples_take_have_no_owner():
    """Equal examples are computed once, which no rerun of some of them can see."""

    def once(m, h):
        _, first, copies = np.unique(h.detach().numpy(), True, True, axis=0)
        return m.mid(h[torch.from_numpy(first)])[torch.from_numpy(copies.ravel())]

    model, inputs = around(once, mid=lin()).double(), torch.randn(3, 4).double()[[0, 1, 0, 2]]
    info = exact(model, [inputs])
    assert "general" in info.paths["mid.weight"]
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9


def test_a_long_loop_over_the_examples_does_not_pad_each_turn_to_the_whole_batch():
    model = around(lambda m, h: torch.cat([m.mid(row) for row in h.split(1)]), mid=lin()).double()
    inputs = torch.randn(20, 4).double()
    info = exact(model, [inputs])
    assert slow(info) == ["mid.bias"]
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-9


@pytest.mark.parametrize(
    "shares",
    [
        [([0, 2], [0, 1]), ([0, 1, 2, 3], [1, 0, 0, 1])],  # each example has one rank of the first expert
        [([0, 1], [0, 0]), ([0, 1, 2, 3], [1, 1, 0, 1])],  # the first expert serves one example
    ],
)
def test_an_expert_with_few_tokens_leaves_all_on_the_fast_path(shares):
    def forward(model, batch):
        hidden = model["first"](batch).flatten(0, 1)
        weights, mixed = model["router"](hidden).softmax(1), torch.zeros_like(hidden)
        for expert, share in zip(model["experts"], shares, strict=True):
            tokens, ranks = map(torch.tensor, share)
            expert_output = expert(hidden[None, tokens].reshape(-1, 3)) * weights[tokens, ranks, None]
            mixed.index_add_(0, tokens, expert_output)
        return mixed.view(2, 2, 3).sum(1)

    experts = nn.ModuleList(nn.Linear(3, 3) for _ in shares)
    model = nn.ModuleDict({"first": nn.Linear(3, 3), "router": nn.Linear(3, 2), "experts": experts}).double()
    batch = torch.randn(2, 2, 3).double()
    info = im.fisher(model, [batch], "gaussian", forward=forward, estimator=im.Exact())
    assert not any("general" in path for path in info.paths.values())
    outputs = forward(model, batch).flatten()
    for name, parameter in model.named_parameters():
        squares = sum(torch.autograd.grad(output, parameter, retain_graph=True)[0] ** 2 for output in outputs)
        torch.testing.assert_close(info.diagonal()[name], squares / 2)

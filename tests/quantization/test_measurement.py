"""The measured KL, against a copy of the model that has the quantized weights and sees single examples."""

import copy
import logging
import math

import accelerate
import pytest
import torch
import transformers

import infometric as im
from infometric.quantization import substitution
from infometric.quantization.measurement import measure_kl
from tests.quantization.models import build
from tests.quantization.test_api import state_of

# The length of each example, and that of its prompt, which is not scored.
EXAMPLES = [(12, 1), (5, 3), (9, 9), (7, 2), (3, 1)]


def batches():
    ids = torch.randint(256, (len(EXAMPLES), 12), generator=torch.Generator().manual_seed(0))
    lengths, prompts = torch.tensor(EXAMPLES).T[:, :, None]
    mask = torch.arange(12) < lengths
    labels = ids.where(mask & (torch.arange(12) >= prompts), -100)
    whole = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return [{key: values[rows] for key, values in whole.items()} for rows in (slice(3), slice(3, None))]


def variant(model, step):
    """Round all matrices to multiples of a step."""
    names = [name for name, parameter in model.named_parameters() if parameter.ndim > 1]
    return dict.fromkeys(names, lambda weight: (weight.float() / step).round() * step)


@torch.no_grad()
def direct(model, weights):
    """The KL per token, its standard error as that of a ratio, and the number of tokens."""
    original = copy.deepcopy(model).float().eval()
    quantized = copy.deepcopy(original)
    for name, rounded in weights.items():
        quantized.get_parameter(name).copy_(rounded(original.get_parameter(name)))

    totals = []
    counts = []
    rows = torch.cat([batch["input_ids"] for batch in batches()])
    for ids, (length, prompt) in zip(rows, EXAMPLES, strict=True):
        if prompt < length:
            logits = (each(ids[None, :length]).logits[0, prompt - 1 : -1] for each in (original, quantized))
            p, q = (torch.distributions.Categorical(logits=values.double()) for values in logits)
            totals.append(torch.distributions.kl_divergence(p, q).sum())
            counts.append(length - prompt)
    totals, counts = torch.stack(totals), torch.tensor(counts).double()
    kl = totals.sum() / counts.sum()
    stderr = (totals - kl * counts).std() / counts.mean() / math.sqrt(len(counts))
    return {"kl": float(kl), "stderr": float(stderr), "tokens": int(counts.sum()), "held_out": True}


def mamba():
    config = transformers.MambaConfig(
        vocab_size=258, hidden_size=16, state_size=4, num_hidden_layers=1, initializer_range=0.5
    )
    return transformers.MambaForCausalLM(config)


MODELS = {
    "tied and transposed": lambda: build("gpt2"),
    "untied": lambda: build("llama"),
    "routed": lambda: build("experts", num_experts=6, num_experts_per_tok=2),
    "weights used outside their modules": mamba,
    "bfloat16": lambda: build("qwen").bfloat16(),
    "routed in float16": lambda: build("experts", num_experts=6, num_experts_per_tok=2).half(),
}


@pytest.mark.parametrize("name", MODELS)
def test_only_scored_tokens_count_and_the_model_stays_as_it_was(name):
    model = MODELS[name]().train()
    before = state_of(model), copy.deepcopy(model.state_dict())
    variants = [variant(model, 0.03), variant(model, 0.01)]
    for measured, weights in zip(measure_kl(model, batches(), variants, False), variants, strict=True):
        assert vars(measured) == pytest.approx(direct(model, weights), rel=0.02)
    assert state_of(model) == before[0]
    torch.testing.assert_close(model.state_dict(), before[1], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["tied and transposed", "routed in float16"])
def test_offloaded_weights_are_quantized_too(name):
    model = MODELS[name]()
    weights = variant(model, 0.03)
    expected = direct(model, weights)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert vars(measure_kl(model, batches(), [weights], False)[0]) == pytest.approx(expected, rel=1e-3)


def test_weights_are_dequantized_once_as_far_as_there_is_room(monkeypatch):
    model = build("llama")
    names = [f"model.layers.{layer}.self_attn.{kind}_proj.weight" for layer in (0, 1) for kind in "qo"]
    monkeypatch.setattr(substitution, "_KEPT_BYTES", 3 * model.get_parameter(names[0]).nbytes)
    calls = []
    weights = {name: lambda weight, name=name: calls.append(name) or weight.sign() / 10 for name in names}
    (measured,) = measure_kl(model, batches(), [weights], False)
    assert calls == [*names, names[-1]]
    assert vars(measured) == pytest.approx(direct(model, weights), rel=1e-3)


def test_a_model_that_insists_on_half_precision_is_measured_in_it(caplog):
    model = build("qwen").half()
    weights = variant(model, 0.03)
    expected = direct(model, weights)
    model.lm_head.register_forward_pre_hook(lambda module, inputs: inputs[0].half())
    with caplog.at_level(logging.INFO, logger="infometric"):
        (measured,) = measure_kl(model, batches(), [weights], False)
    assert measured.kl == pytest.approx(expected["kl"], rel=0.02)
    assert "does not run in float32" in caplog.text


def test_a_large_error_that_the_held_out_examples_miss_is_counted():
    model = build("llama")
    first, second = batches()
    rare = next(token for token in second["input_ids"][0, 1:6] if token not in first["input_ids"])
    weights = variant(model, 0.01)
    weights["model.embed_tokens.weight"] = lambda weight: weight.index_fill(0, rare, 0.1)
    on_both = direct(model, weights)

    (lucky,) = measure_kl(model, [first], [weights], False, fitted=[second])
    assert vars(lucky) == pytest.approx(on_both | {"held_out": False}, rel=1e-3)
    (unlucky,) = measure_kl(model, [second], [weights], False, fitted=[first])
    assert unlucky.kl > on_both["kl"]
    assert [unlucky] == measure_kl(model, [second], [weights], False)


def test_outputs_that_are_not_finite_do_not_pass_for_a_small_kl():
    model = build("llama")
    broken = {"lm_head.weight": lambda weight: weight * math.nan}
    measured = measure_kl(model, batches(), [broken, variant(model, 0.03)], False)
    assert measured[0].kl == math.inf > measured[1].kl

    model.get_input_embeddings().weight.data[batches()[1]["input_ids"][0, 2]] = math.nan
    with pytest.raises(im.NonFiniteError, match="held-out"):
        measure_kl(model, batches(), [variant(model, 0.03)], False)

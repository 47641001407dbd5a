"""LoRA on a base that bitsandbytes has quantised."""

import pytest
import torch
from torch import nn

import infometric as im
from tests import oracle

bitsandbytes, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")


def adapted(layers):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), nn.Linear(64, 3))
    return peft.inject_adapter_in_model(config, model)


def quantised():
    torch.manual_seed(0)
    return [bitsandbytes.nn.Linear4bit(64, 64, False, quant_type="nf4").to("cpu") for _ in range(2)]


def test_it_equals_the_dequantised_model_and_leaves_the_base_alone():
    layers, plain, inputs = quantised(), [nn.Linear(64, 64, False) for _ in range(2)], torch.randn(5, 64)
    for layer, plain_layer in zip(layers, plain, strict=True):
        plain_layer.weight.data = bitsandbytes.functional.dequantize_4bit(
            layer.weight.data, layer.weight.quant_state
        )
    model = adapted(layers)
    before = model(inputs)
    found, expected = (
        im.fisher(network, inputs, "categorical", estimator=im.Exact()) for network in (model, adapted(plain))
    )
    assert set(found.paths.values()) == {"linear"}
    assert oracle.distance(oracle.flat(found.diagonal()), oracle.flat(expected.diagonal())) < 1e-4
    assert torch.equal(model(inputs), before)


def test_a_base_that_was_repacked_for_inference_is_refused():
    model, inputs = adapted(layers := quantised()).eval(), torch.randn(5, 64)
    if not layers[0].support_avx512bf16_for_cpu:
        pytest.skip("only some CPUs repack")
    with torch.no_grad():
        model(inputs)
    with pytest.raises(im.ModelError, match="repacked the weight of 0"):
        im.fisher(model, inputs, "categorical")

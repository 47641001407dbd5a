"""Files with what llama.cpp's converter writes besides the loaded model's matrices in 16 bits."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from infometric.hf.pretrained import Pretrained
from tests.quantization.conversion import convert
from tests.quantization.models import build, save, tokenizer

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")

LINE = "quantize model texts.txt --gguf f16.gguf -o out.gguf --like Q5_0"
MXFP4 = gguf.GGMLQuantizationType.MXFP4


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@needs_llama_cpp
@pytest.mark.parametrize(("types", "expected"), [("Q4_0,Q5_0,Q8_0", "Q5_0"), ("Q4_0,Q8_0", "Q4_0")])
def test_tensors_that_transformers_drops_get_the_presets_type_or_the_nearest(command, types, expected):
    unused = {"blk.2.nextn.eh_proj.weight": (64, 128), "blk.2.ffn_up.weight": (96, 64)}
    unused |= {"blk.1.attn_k.weight": (32, 64)}
    counts = {"block_count": 3, "nextn_predict_layers": 1, "attention.shared_kv_layers": 1}
    extra = {name: torch.randn(shape) for name, shape in unused.items()}
    save(build("qwen"), change=lambda tensors: tensors | extra, counts=counts)

    assert "gets its type from Q5_0: 4 tensors" in command(f"{LINE} --types {types}").stderr
    assert {tensors_of("out.gguf")[name].tensor_type.name for name in unused} == {expected}


@needs_llama_cpp
def test_other_blocks_and_another_head_are_refused(command):
    extra = {"blk.2.ffn_up.weight": torch.randn(96, 64)}
    save(model := build("qwen"), change=lambda tensors: tensors | extra, counts={"block_count": 3})
    assert "such as blk.2.ffn_up.weight, hold other values" in command.error(LINE)

    convert(model, tokenizer(), "f16.gguf", counts={"nextn_predict_layers": 1})
    assert "it has 1 layer, not 2" in command.error(LINE)

    model = build("qwen", tie_word_embeddings=False)
    save(model, change=lambda tensors: {name: t for name, t in tensors.items() if name != "output.weight"})
    assert "uses the embedding as its head" in command.error(LINE)


@needs_llama_cpp
def test_transposed_experts_are_refused(command):
    name = "blk.1.ffn_down_exps.weight"
    save(build("experts"), change=lambda tensors: tensors | {name: tensors[name].mT.contiguous()})
    assert f"{name} is transposed" in command.error(LINE)


@needs_llama_cpp
def test_experts_in_mxfp4_are_compared_and_kept(command):
    model = build("experts").requires_grad_(False)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), MXFP4), MXFP4)))
    experts = [f"blk.{block}.ffn_{role}_exps.weight" for block in (0, 1) for role in ("gate", "up", "down")]
    save(model, kinds=dict.fromkeys(experts, "MXFP4"))

    summary = command.json(f"{LINE} --types Q4_0,Q8_0")
    before, after = tensors_of("f16.gguf"), tensors_of("out.gguf")
    assert all(np.array_equal(before[name].data, after[name].data) for name in experts)
    assert after["blk.0.attn_q.weight"].tensor_type.name in ("Q4_0", "Q8_0")
    assert summary["size"] == Path("out.gguf").stat().st_size <= summary["limit"]

    model.model.layers[1].mlp.experts.down_proj[2].normal_()
    model.save_pretrained("model")
    assert "such as blk.1.ffn_down_exps.weight, hold other values" in command.error(LINE)


@needs_llama_cpp
def test_q8_0_alone_fits_the_size_of_its_preset(command):
    save(build("qwen"))
    summary = command.json(f"{LINE} --like Q8_0 --types Q8_0 --max-examples 1")
    assert Path("out.gguf").stat().st_size == summary["preset"]["size"]


def test_a_checkpoint_in_mxfp4_is_loaded_as_plain_weights(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.GptOssConfig(**sizes, **heads, num_local_experts=2, num_experts_per_tok=1)
    tensors = transformers.GptOssForCausalLM(config).state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, _, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.full((experts, rows, 1, 16), 0x33, dtype=torch.uint8)  # 1.5, twice
        tensors[f"{name}_scales"] = torch.full((experts, rows, 1), 127 - 2, dtype=torch.uint8)  # 2 ** -2
    save_file(tensors, tmp_path / "model.safetensors")
    saved = config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(saved))

    model, _ = Pretrained(str(tmp_path)).model("causal-lm", None)
    assert model.get_parameter("model.layers.0.mlp.experts.down_proj").eq(0.375).all()

"""The compressed-tensors folder, judged by transformers and by a reader of its bits that is written here."""

import copy
import json
import os
import random
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import infometric as im
from infometric.quantization.formats.compressed_tensors import writing
from tests.quantization.models import build, tokenizer
from tests.quantization.test_api import state_of

_DRAWS = random.Random(0)
TEXTS = ["".join(_DRAWS.choices("abcdefghijklmnopqrstuvwxyz0123456789", k=24)) for _ in range(4)]
TOKENS = torch.arange(40, 60)[None]
TEXT_SIZES = {"vocab_size": 258, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(model, **options):
    model.save_pretrained("model", **options)
    tokenizer().save_pretrained("model")


def build_type(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **TEXT_SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def stored(folder):
    return {
        key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()
    }


def widths(tensors):
    """The bits of a code, for each quantized layer."""
    layers = [key.removesuffix(".weight_packed") for key in tensors if key.endswith(".weight_packed")]
    return {
        layer: 32 * tensors[f"{layer}.weight_packed"].shape[1] // int(tensors[f"{layer}.weight_shape"][1])
        for layer in layers
    }


def dequantized(folder):
    """A folder's tensors as those of a plain model. Codes fill 32-bit words from the low end."""
    tensors = stored(folder)
    for layer, bits in widths(tensors).items():
        rows, columns = tensors.pop(f"{layer}.weight_shape").tolist()
        words = tensors.pop(f"{layer}.weight_packed").numpy().view(np.uint32).astype(np.int64)
        codes = words[:, :, None] >> np.arange(0, 32, bits) & 2**bits - 1
        scales = tensors.pop(f"{layer}.weight_scale").float()
        integers = torch.from_numpy(codes - 2 ** (bits - 1)).view(rows, scales.shape[1], -1)
        tensors[f"{layer}.weight"] = (integers * scales[:, :, None]).view(rows, columns)
    return tensors


def load(folder, auto_class=transformers.AutoModelForCausalLM):
    """The model as transformers loads it, after a pass that makes it unpack its weights."""
    model, problems = auto_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values())
    model(input_ids=TOKENS)
    return model


def assert_quantizes(model, loaded, types):
    """The weights of ``types`` are rounded about as much as their types demand, and all others are exact."""
    rounded = loaded.state_dict()
    for name, weight in model.state_dict().items():
        error = float((rounded[name] - weight).norm() / weight.float().norm().clamp_min(1e-9))
        low, high = {None: (0, 0), "W4A16": (0.05, 0.3), "W8A16": (0.002, 0.02)}[types.get(name)]
        assert low <= error <= high, name


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


@pytest.mark.parametrize(("scheme", "dtype"), [("w4a16", torch.bfloat16), ("W8A16", torch.float16)])
def test_transformers_loads_the_values_that_the_bits_stand_for(command, scheme, dtype, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 60_000)
    model = build("llama").to(dtype)
    model.model.layers[0].mlp.up_proj.weight.data[0] = 0
    model.generation_config.max_new_tokens = 7
    save(model)
    Path("model/chat_template.jinja").write_text("{{ messages[0].content }}")
    Path("model/private.txt").write_text("not for publication")
    Path("texts.txt").write_text("\n".join(TEXTS))

    summary = command.json(f"quantize model texts.txt --scheme {scheme} -o out")
    loaded = load("out")
    assert_quantizes(model, loaded, summary["types"])
    assert len(summary["types"]) == 14
    assert set(summary["types"].values()) == {scheme.upper()}
    for name, values in dequantized("out").items():
        assert loaded.state_dict()[name].equal(values.float()), name

    assert {tensor.dtype for tensor in stored("out").values()} == {dtype, torch.int32, torch.int64}
    assert summary["bits"] == int(scheme[1]) + 16 / 64
    assert summary["size"] == size_of("out") == summary["limit"]
    assert Path("out/model.safetensors.index.json").exists()
    assert not Path("out/private.txt").exists()
    assert loaded.generation_config.max_new_tokens == 7
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == "{{ messages[0].content }}"


def test_a_limit_is_used_and_kept_and_fused_layers_share_their_width():
    model = build("llama")
    keywords = {"tokenizer": tokenizer()}
    by_bits = im.quantize(model, TEXTS, "bits", bits=6.5, **keywords)
    by_size = im.quantize(model, TEXTS, "size", size=by_bits.size - 1, **keywords)
    assert size_of("size") == by_size.size < by_bits.size == size_of("bits")
    assert by_size.predicted_kl > by_bits.predicted_kl

    tensors = stored("bits")
    count = sum(model.get_parameter(name).numel() for name in by_bits.types)
    bits = 8 * sum(tensors[key].nbytes for key in tensors if key.endswith(("_packed", "_scale"))) / count
    assert 6 < by_bits.bits == bits <= 6.5
    assert_quantizes(model, load("bits"), by_bits.types)

    found = widths(tensors)
    assert set(found.values()) == {4, 8}
    for layer, width in found.items():
        fused_with = (
            layer.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj")
        )
        assert found[fused_with] == width

    # This option of transformers knows only one scheme. It must not get wrong values without an error.
    with pytest.raises(RuntimeError), pytest.warns(UserWarning, match="already has"):
        transformers.AutoModelForCausalLM.from_pretrained(
            "bits", quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
        )


@pytest.mark.parametrize(("stacked", "fixed"), [(False, "layers.0.mlp.experts"), (True, "shared_expert.up")])
def test_experts_are_stored_one_by_one_with_one_scheme(stacked, fixed):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    model = build_type("qwen2_moe", num_experts=3, num_experts_per_tok=2, **sizes)
    save(model, save_original_format=not stacked)

    result = im.quantize("model", TEXTS, "out", scheme="W4A16", tensor_type={fixed: "W8A16"})
    assert_quantizes(model, load("out"), result.types)
    found = widths(stored("out"))
    assert [width for layer, width in found.items() if ".experts." in layer] == [4 if stacked else 8] * 18
    assert not [layer for layer in found if layer.endswith("gate")]
    config = json.loads(Path("out/config.json").read_text())
    assert "model.layers.1.mlp.gate" in config["quantization_config"]["ignore"]  # vLLM has it as linear


def test_a_vision_tower_and_tensors_that_are_not_loaded_are_kept():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=TEXT_SIZES, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    save(model)
    extra = {"mtp.layers.0.self_attn.q_proj.weight": torch.randn(64, 64)}
    save_file(stored("model") | extra, "model/model.safetensors")
    Path("model/preprocessor_config.json").write_text("{}")

    result = im.quantize("model", TEXTS[:1], "out", scheme="W4A16", tensor_type="layers.0.self_attn.q=W8A16")
    assert all("language_model" in name for name in result.types)
    assert all(stored("out").pop(key).equal(value) for key, value in extra.items())
    assert Path("out/preprocessor_config.json").exists()
    loaded = transformers.AutoModelForImageTextToText.from_pretrained("out")
    loaded(input_ids=TOKENS)
    assert_quantizes(model, loaded, result.types)


def test_an_adapter_is_merged_and_unties_the_head_that_it_changes():
    save(build("qwen", num_hidden_layers=1).bfloat16())
    base = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    config = peft.LoraConfig(target_modules=["v_proj", "lm_head"], init_lora_weights=False, lora_alpha=64)
    with pytest.warns(UserWarning, match="tie"):
        adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    before = state_of(adapted), copy.deepcopy(adapted.state_dict())

    im.quantize("adapter", TEXTS[:1], "named", scheme="W8A16")
    im.quantize(adapted, TEXTS[:1], "loaded", scheme="W8A16", tokenizer=tokenizer())
    assert state_of(adapted) == before[0]
    torch.testing.assert_close(adapted.state_dict(), before[1], rtol=0, atol=0)

    expected = adapted(input_ids=TOKENS).logits
    for folder, dtype in (("named", torch.bfloat16), ("loaded", torch.float32)):
        assert (load(folder)(input_ids=TOKENS).logits - expected).norm() < 0.05 * expected.norm()
        assert stored(folder)["lm_head.weight"].dtype == dtype
        assert not json.loads(Path(folder, "config.json").read_text())["tie_word_embeddings"]
        assert not list(Path(folder).glob("adapter*"))


def test_an_adapters_tokenizer_is_not_overridden_by_files_of_its_base():
    save(build("qwen", num_hidden_layers=1))
    Path("model/special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    Path("model/chat_template.jinja").write_text("of the base")
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"])).save_pretrained("adapter")
    tuned = tokenizer()
    tuned.eos_token = "ab"
    tuned.chat_template = "tuned"
    tuned.save_pretrained("adapter", save_jinja_files=False)

    im.quantize("adapter", TEXTS[:1], "out", scheme="W4A16")
    written = transformers.AutoTokenizer.from_pretrained("out")
    assert (written.eos_token, written.chat_template) == ("ab", "tuned")


def test_a_tokenizer_keeps_files_of_any_name_and_the_config_loses_its_paths(monkeypatch):
    save(build("qwen", num_hidden_layers=1))
    monkeypatch.setitem(transformers.Qwen2Tokenizer.vocab_files_names, "emoji_file", "emoji.json")
    Path("model/emoji.json").write_text("{}")
    config = json.loads(Path("model/config.json").read_text())
    path = {"_name_or_path": "/home/ada/runs/7"}  # as transformers 4 saved it
    Path("model/config.json").write_text(json.dumps(config | path | {"audio_config": path}))

    im.quantize("model", TEXTS[:1], "out", scheme="W4A16")
    assert Path("out/emoji.json").exists()
    assert "/home/ada" not in Path("out/config.json").read_text()


def test_only_an_earlier_output_is_replaced_and_only_by_a_whole_one(monkeypatch):
    model = build("qwen", num_hidden_layers=1)
    save(model)
    Path("other").mkdir()
    Path("other/notes.txt").touch()
    with pytest.raises(im.ArgumentError, match="is not a quantized model that infometric wrote"):
        im.quantize("model", TEXTS, "other", scheme="W4A16")
    with pytest.raises(im.ArgumentError, match="among this run's inputs"):
        im.quantize("model", TEXTS, "model", scheme="W4A16", overwrite=True)

    with monkeypatch.context() as patch:
        patch.setattr(writing, "SHARD_BYTES", 60_000)
        im.quantize("model", TEXTS[:1], "out", scheme="W8A16")
    size = im.quantize("model", TEXTS[:1], "out", scheme="W4A16").size
    result = im.quantize("model", TEXTS[:1], "out", size=size)
    assert result.size == size == size_of("out")
    assert "lm_head.weight" not in stored("out")
    assert_quantizes(model, load("out"), result.types)

    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "pack_to_int32", fill_disk)
    with pytest.raises(OSError, match="An older file there is unchanged"):
        im.quantize("model", TEXTS[:1], "out", scheme="W8A16")
    assert result.size == size_of("out")
    for quantized, keywords in (("out", {}), (load("out"), {"tokenizer": tokenizer()})):
        with pytest.raises(im.ModelError, match="quantized already"):
            im.quantize(quantized, TEXTS, "again", scheme="W4A16", **keywords)


def test_layers_that_could_not_be_loaded_again_stay_as_they_are():
    odd = build("qwen", intermediate_size=40, num_hidden_layers=1)
    initialized_by_name = build_type("gpt_bigcode", n_inner=64, num_hidden_layers=1)
    for model, left_out in ((odd, "down_proj"), (initialized_by_name, "c_proj")):
        result = im.quantize(
            torch.compile(model, backend="eager"), TEXTS[:1], "out", scheme="W4A16", tokenizer=tokenizer()
        )
        assert not [name for name in result.types if left_out in name]
        assert_quantizes(model, load("out"), result.types)


@pytest.mark.parametrize(
    ("family", "keywords", "message"),
    [
        ("gpt2", {}, "no quantized Conv1D layers.\nWrite a GGUF file"),
        ("granitemoe", {}, "The experts of .* cannot be quantized"),
        ("llama", {"tokenizer": None}, "needs its tokenizer"),
        ("llama", {"bits": 4.4}, r"at least 4\.5 bits"),
        ("llama", {"bits": None, "size": "100kB"}, "The folder takes at least"),
        ("llama", {"types": "Q4_K"}, "Give W4A16 or W8A16"),
        ("llama", {"tensor_type": "lm_head=W8A16"}, "no weight that is quantized"),
        ("llama", {"tensor_type": ["q_proj=W8A16", "k_proj=W4A16"]}, "cannot have different schemes"),
    ],
)
def test_what_cannot_be_written_is_refused(family, keywords, message):
    model = build_type(family) if family == "granitemoe" else build(family)
    with pytest.raises(im.InfometricError, match=message):
        im.quantize(model, TEXTS, "out", **{"bits": 5, "tokenizer": tokenizer()} | keywords)
    assert not os.listdir()


@pytest.mark.cuda
@pytest.mark.parametrize("free", [10**9, 100])
def test_a_model_may_run_on_a_gpu_or_be_offloaded_from_it(monkeypatch, free):
    model = build("experts", num_hidden_layers=1)
    save(model)
    monkeypatch.setattr("infometric.hf.placement.free_memory", lambda device: free)
    result = im.quantize("model", TEXTS, "out", bits=6)
    assert 0 < result.measured_kl < 0.1
    assert_quantizes(model, load("out"), result.types)


def test_the_measured_kl_is_that_of_the_folder_and_a_saved_fisher_measures_nothing():
    model = build("llama")
    keywords = {"scheme": "W4A16", "tokenizer": tokenizer()}
    # Whichever examples are held out, they are this text.
    texts = TEXTS[:1] * 4
    result = im.quantize(model, texts, "out", save_fisher="fisher.safetensors", report="out.html", **keywords)
    plain = im.quantize(model, texts, "plain", fisher="fisher.safetensors", **keywords)

    tokens = torch.tensor([tokenizer()(texts[0])["input_ids"]])
    log_p = model(tokens).logits[0, :-1].log_softmax(1)

    def kl(folder):
        log_q = load(folder)(tokens).logits[0, :-1].log_softmax(1)
        return (log_p.exp() * (log_p - log_q)).sum(1).mean().item()

    assert result.error_feedback
    assert result.measured_kl == pytest.approx(kl("out"), rel=0.01)
    assert result.plain.kl == pytest.approx(kl("plain"), rel=0.01)
    assert plain.predicted_kl == pytest.approx(kl("plain"), rel=0.3)
    assert (plain.measured_kl, plain.error_feedback, result.preset) == (None, False, None)
    assert "W4A16" in Path("out.html").read_text()

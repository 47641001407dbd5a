"""``im.quantize``: the command's work from Python. Most of these need llama-quantize on PATH."""

import copy
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers

import infometric as im
from tests.quantization.conversion import convert
from tests.quantization.models import build, save, tokenizer

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")

QUICK = {"gguf": "f16.gguf", "like": "Q5_0", "types": ["Q4_0", "Q8_0"]}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def state_of(model):
    """All that a call could leave changed, apart from the weights' values."""
    parameters = model.named_parameters(remove_duplicate=False)
    return (
        [(name, id(weight), weight.requires_grad, weight.grad) for name, weight in parameters],
        [(name, type(module), module.training) for name, module in model.named_modules()],
        model.config.to_dict(),
    )


@needs_llama_cpp
def test_a_folder_and_a_loaded_model_give_the_file_of_the_command(command, capfd, caplog):
    model = build("qwen")
    save(model, change=lambda tensors: tensors | {"output.weight": tensors["token_embd.weight"]})
    os.rename("texts.txt", "data")  # the file records this name, which is also that of data in memory
    options = "--gguf f16.gguf --size 75kB --types Q4_0,Q8_0 --tensor-type blk.1.ffn=Q4_1"
    summary = command.json(f"quantize model data -o command.gguf {options} --save-fisher fisher.safetensors")
    expected = Path("command.gguf").read_bytes()
    keywords = {"gguf": "f16.gguf", "types": ["Q4_0", "Q8_0"], "tensor_type": {"blk.1.ffn": "Q4_1"}}

    capfd.readouterr()
    with caplog.at_level(logging.INFO, logger="infometric"):
        result = im.quantize(Path("model"), "data", "folder.gguf", size="75kB", **keywords)
    assert Path("folder.gguf").read_bytes() == expected
    assert capfd.readouterr() == ("", "")
    assert caplog.messages[-1] == "Wrote folder.gguf."
    for key in ("size", "bits", "predicted_kl", "predicted_kl_stderr", "limit", "tokens", "types", "verdict"):
        assert getattr(result, key) == summary[key]
    assert (result.measured_kl, vars(result.plain)) == (summary["measured_kl"], summary["plain"])
    assert vars(result.preset) == summary["preset"]
    assert result.files == {"output": Path("folder.gguf")}

    model.train().requires_grad_(False)
    before = state_of(model)
    texts = Path("data").read_text().splitlines()
    keywords |= {"size": 75_000, "tokenizer": tokenizer()}
    im.quantize(model, iter(texts), "loaded.gguf", **keywords)
    assert Path("loaded.gguf").read_bytes() == expected
    assert state_of(model) == before
    assert keywords["tokenizer"].pad_token is None

    saved = im.quantize(model, texts, "saved.gguf", fisher="fisher.safetensors", **keywords)
    # In a thread, where setting a signal handler would fail.
    keywords["fisher"] = 3 * im.load("fisher.safetensors")
    with ThreadPoolExecutor() as pool:
        reused = pool.submit(im.quantize, model, texts, "reused.gguf", **keywords).result()
    assert reused.types == saved.types
    assert reused.predicted_kl == pytest.approx(saved.predicted_kl, rel=1e-4)


@needs_llama_cpp
def test_a_loaded_adapter_is_merged_into_a_copy():
    model = peft.get_peft_model(build("qwen"), peft.LoraConfig(init_lora_weights=False))
    convert(copy.deepcopy(model).merge_and_unload(), tokenizer(), "f16.gguf")
    before = state_of(model)
    weights = copy.deepcopy(model.state_dict())

    result = im.quantize(model, ["a short text"], "out.gguf", tokenizer=tokenizer(), max_length=4, **QUICK)
    assert result.size == os.path.getsize("out.gguf")
    assert "1 text truncated to 4 tokens; max_length sets that." in result.notes
    assert result.verdict.endswith("replicates=16.")
    assert state_of(model) == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)

    with pytest.raises(im.ModelError, match="offloaded, or on the meta device"):
        im.quantize(build("qwen").to("meta"), ["a text"], "out.gguf", tokenizer=tokenizer(), **QUICK)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "Give one of like, size and bits"),
        ({"like": "Q4_K_M", "bits": 4}, "Give one of like, size and bits"),
        (
            {"bits": 4, "fisher": "f.safetensors", "tokens": 9},
            "save_fisher and tokens do not apply with fisher",
        ),
        ({"size": "large"}, "'large' is not a size"),
        ({"size": -1}, "-1 is not a size"),
        ({"bits": float("nan")}, "bits must be a number"),
        ({"like": 4}, "not the name of a preset"),
        ({"bits": 4, "tokens": 0}, "tokens must be a whole number"),
        ({"bits": 4, "batch_size": 0}, "batch_size must be a whole number"),
        ({"bits": 4, "report": True}, "report must be a str or a Path"),
        ({"bits": 4, "llama_quantize": None}, "llama_quantize must be a str or a Path"),
        ({"bits": 4, "files_only": "no"}, "files_only must be True or False"),
        ({"bits": 4, "types": [4]}, "not a string"),
        ({"bits": 4, "tensor_type": "Q8_0"}, "a pattern and a type"),
        ({"bits": 4, "tensor_type": {"(": "Q8_0"}}, "not a regular expression"),
        ({"bits": 4, "tensor_type": {"ffn": None}}, "is not a string such as"),
        ({"bits": 4, "llama_quantize": "nowhere"}, "name it with llama_quantize"),
        pytest.param({"bits": 4, "report": "f16.gguf"}, "would be overwritten", marks=needs_llama_cpp),
        pytest.param({"bits": 4, "save_fisher": "texts.txt"}, "would be overwritten", marks=needs_llama_cpp),
    ],
)
def test_bad_arguments_are_refused_in_the_words_of_python(keywords, message):
    with pytest.raises(im.ArgumentError, match=message):
        im.quantize("model", "texts.txt", "out.gguf", gguf="f16.gguf", **keywords)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("output", "keywords", "message"),
    [
        ("out", {}, "Give one of scheme, size and bits"),
        ("out", {"scheme": "w4a16", "bits": 5}, "Give one of scheme, size and bits"),
        ("out", {"scheme": "W4A8"}, "Give W4A16 or W8A16"),
        ("out", {"scheme": 4}, "4 is not a scheme"),
        ("out", {"scheme": "W4A16", "types": "W8A16"}, "scheme leaves none"),
        ("out", {"bits": 5, "files_only": True}, "files_only is for a GGUF file"),
        ("out", {"bits": 5, "llama_quantize": "bin"}, "llama_quantize is for a GGUF file"),
        ("out", {"scheme": "W4A16", "like": "Q4_K_M"}, "like asks for a GGUF"),
        ("out", {"scheme": "W4A16", "gguf": "f16.gguf"}, "gguf asks for a GGUF"),
        ("out", {"scheme": "W4A16", "converter": "convert.py"}, "converter asks for a GGUF"),
        ("out.GGUF", {"scheme": "W4A16"}, "the name out.GGUF asks for a GGUF"),
        ("out", {"bits": 5, "gguf": "f16.gguf", "converter": "convert.py"}, "only one of them"),
    ],
)
def test_options_that_do_not_apply_to_the_format_are_refused(output, keywords, message):
    with pytest.raises(im.ArgumentError, match=message):
        im.quantize("model", "texts.txt", output, **keywords)
    assert not os.listdir()


def test_ready_made_batches_are_refused():
    batches = im.text_batches(["a b"], transformers.ByT5Tokenizer())
    with pytest.raises(im.ArgumentError, match="makes its own batches"):
        im.quantize("model", batches, "out.gguf", gguf="f16.gguf", bits=4)

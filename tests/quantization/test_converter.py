"""Finding and running llama.cpp's converter. That script is in no package, so a small one stands in."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from transformers import dynamic_module_utils

import infometric as im
from infometric.quantization.formats.gguf import converter, pipeline
from tests.quantization.conversion import convert
from tests.quantization.models import build, save, tokenizer

SCRIPT = """
import json, os, shutil, sys
folder, _, output, *options = sys.argv[1:]
cache = os.environ.get("HF_MODULES_CACHE", "")
call = dict(name=os.path.basename(folder), options=options, answer=sys.stdin.readline(), cache=cache)
with open("calls.jsonl", "a") as file:
    print(json.dumps(call | {"cache_is_file": os.path.isfile(cache)}), file=file)
shutil.rmtree("seen", ignore_errors=True)
shutil.copytree(folder, "seen")
source = "f16.gguf"
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scratch").mkdir()


class ConvertedError(Exception):
    """Ends a run once the converter is done."""


def run(model, fault="", data=("abc",), **options):
    """Convert with a script that copies f16.gguf, after the line ``fault``. Gives the script's calls."""
    Path("calls.jsonl").write_text("")
    Path("script.py").write_text(f"{SCRIPT}{fault}\nshutil.copy(source, output)\n")

    def check(request, _):
        assert list(request.gguf.parent.iterdir()) == [request.gguf]
        assert request.gguf.read_bytes() == Path("f16.gguf").read_bytes()
        raise ConvertedError

    with mock.patch.object(pipeline, "find_candidates", check), pytest.raises(ConvertedError):
        im.quantize(
            model, data, "out", bits=5, converter="script.py", llama_quantize=sys.executable, **options
        )
    return [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]


def assert_seen(model):
    ids = torch.arange(8)[None]
    seen = transformers.AutoModelForCausalLM.from_pretrained("seen")
    torch.testing.assert_close(seen(ids).logits, model(ids).logits)
    assert transformers.AutoTokenizer.from_pretrained("seen").get_vocab() == tokenizer().get_vocab()


def test_the_script_is_found_by_its_path_in_its_folder_or_on_path(monkeypatch):
    monkeypatch.setenv("PATH", os.path.abspath("bin"))
    Path("bin").mkdir()
    for name in (None, "bin", "bin/convert_hf_to_gguf.py"):
        with pytest.raises(im.ArgumentError, match=r"git clone .*llama\.cpp.* converter=.* gguf"):
            converter.find_converter(name)

    script = Path("scratch/convert_hf_to_gguf.py").resolve()
    script.touch()
    Path("bin/convert_hf_to_gguf.py").symlink_to(script)
    for name in (None, "scratch", "scratch/convert_hf_to_gguf.py", "convert_hf_to_gguf.py"):
        assert converter.find_converter(name) == script


def test_a_named_model_is_converted_from_its_own_files_unless_they_have_stale_buffers():
    save(model := build("qwen"))
    Path("model/stale").touch()
    (call,) = run("model")
    assert (call["name"], call["options"]) == ("model", ["--outtype", "auto"])
    assert Path("seen/stale").exists()

    fault = "if os.path.exists('seen/stale'): raise ValueError('Can not map tensor h.0.attn.bias')"
    assert len(run("model", fault)) == 2
    assert_seen(model)
    assert Path("model/stale").exists()


def test_an_adapter_is_merged_and_a_loaded_model_is_left_as_it_was():
    save(build("qwen"))
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained("lora")
    run("lora")
    assert_seen(adapted)
    run(adapted, tokenizer=tokenizer())
    assert_seen(adapted)
    assert any("lora_A" in name for name in adapted.state_dict())

    model = build("qwen")
    model.generation_config.temperature = 0.5  # without sampling, which save_pretrained refuses
    before = model.config.to_dict(), model.generation_config.to_dict()
    run(torch.compile(model, backend="eager"), tokenizer=tokenizer())
    assert_seen(model)
    assert (model.config.to_dict(), model.generation_config.to_dict()) == before
    with pytest.raises(im.ArgumentError, match="tokenizer too"):
        run(model, data=[{"input_ids": [1, 2, 3]}])


def test_a_mistake_in_the_data_is_found_before_the_conversion():
    save(build("qwen"))
    with pytest.raises(im.InfometricError, match="no such file"):
        run("model", data="txets.txt")
    assert not Path("calls.jsonl").read_text()


def test_granites_layers_get_the_names_that_the_converter_knows():
    save(build("qwen"))
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "mamba_n_heads": 2, "mamba_d_state": 4}
    sizes |= {"shared_intermediate_size": 32, "num_local_experts": 0, "mamba_chunk_size": 4}
    config = transformers.GraniteMoeHybridConfig(
        vocab_size=258, num_hidden_layers=2, layer_types=["mamba", "attention"], **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    assert "full_attention" in Path("model/config.json").read_text()
    run("model")
    assert json.loads(Path("seen/config.json").read_text())["layer_types"] == ["mamba", "attention"]


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
def test_the_command_goes_from_a_models_folder_to_the_file(command):
    save(build("qwen"))
    Path("script.py").write_text("import shutil, sys; shutil.move('f16.gguf', sys.argv[3])")
    summary = command.json(
        "quantize model texts.txt --converter script.py --like Q4_0 --types Q4_0 -o out.gguf"
    )
    assert summary["size"] == os.path.getsize("out.gguf")
    assert sorted(os.listdir()) == ["model", "out.gguf", "scratch", "script.py", "texts.txt"]


def test_a_saved_model_keeps_its_sentencepiece_file_and_its_added_tokens():
    save(build("qwen"))
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    Path("model/tokenizer.model").write_text("pieces")
    run(model, tokenizer=tokenizer())
    assert Path("seen/tokenizer.model").read_text() == "pieces"
    added = json.loads(Path("seen/tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert added == {"257": {"content": "<|endoftext|>", "special": True}}


@pytest.mark.parametrize("fault", ["assert self.opt_num_mtp_layers", "source = 'empty_block.gguf'"])
def test_multi_token_blocks_without_weights_are_left_out(fault):
    save(model := build("qwen"))
    convert(model, tokenizer(), "empty_block.gguf", counts={"block_count": 3, "nextn_predict_layers": 1})
    calls = run("model", f"if '--no-mtp' not in options: {fault}")
    assert [call["options"][2:] for call in calls] == [[], ["--no-mtp"]]


def test_a_models_code_can_run_only_if_it_is_trusted(monkeypatch):
    save(build("qwen"))
    (call,) = run("model", trust_remote_code=True)
    assert (call["answer"], call["cache_is_file"]) == ("y\n", False)
    (call,) = run("model")
    assert (call["answer"], call["cache_is_file"]) == ("", True)

    # With such a cache, transformers does not run the code even where the real script tells it to.
    barrier = Path(Path(call["cache"]).name)
    barrier.touch()
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(barrier.absolute()))
    Path("seen/words.py").write_text("open('ran', 'w').close()\nclass Words: ...")
    auto_map = {"AutoTokenizer": ["words.Words", None]}
    Path("seen/tokenizer_config.json").write_text(json.dumps({"auto_map": auto_map}))
    Path("seen/config.json").unlink()
    with pytest.raises(OSError, match=barrier.name) as refusal:
        transformers.AutoTokenizer.from_pretrained("seen", trust_remote_code=True)
    assert not Path("ran").exists()
    with pytest.raises(converter.ConverterError, match=r"has not been run.\n.* trust_remote_code=True"):
        run("model", f"raise OSError({str(refusal.value)!r})")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("sys.exit('ERROR:hf-to-gguf:Model X is not supported')", ": Model X is not supported\nTry a newer"),
        ("sys.exit('script.py: error: unrecognized arguments: --no-mtp')", "Set their number to 0"),
        ("import conversion", "the rest of llama.cpp's source"),
        ("import no_such_package", "pip install no_such_package"),
        ("raise OSError(28, os.strerror(28))", "Make room"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("sys.exit()", "has written no file"),
    ],
)
def test_a_failure_is_explained(fault, message):
    save(build("qwen"))
    with pytest.raises(converter.ConverterError, match=message):
        run("model", fault)
    assert Path("model/model.safetensors").exists()

"""``infometric quantize`` with the real llama-quantize, which must be on PATH."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers

import infometric as im
from infometric.core.files import temporary_beside
from infometric.quantization import calibration
from infometric.quantization.formats.gguf import rerounding
from infometric.quantization.measurement import measure_kl
from infometric.quantization.rounding import round_tensor
from tests.quantization.conversion import convert, laid_out
from tests.quantization.models import FAMILIES, build, save, tokenizer

pytestmark = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")

LINE = "quantize model texts.txt --gguf f16.gguf -o out.gguf"
QUICK = f"{LINE} --types Q4_0,Q8_0 --like Q5_0"


def llama(line):
    return subprocess.run(shlex.split(line), check=True, capture_output=True, text=True).stdout


def log_probabilities(model):
    """From llama-perplexity's file. On a busy machine, it exits before its last lines of text are written."""
    llama(f"llama-perplexity -m {model} -f texts.txt -c 32 -b 32 -t 1 --save-all-logits {model}.bin")
    window, words, chunks = map(int, np.fromfile(f"{model}.bin", "i4", 3, offset=8))
    row = [("step", "f4"), ("least", "f4"), ("steps", "u2", words + words % 2)]
    rows = np.fromfile(f"{model}.bin", row, offset=20 + 4 * window * chunks)
    values = rows["least"][:, None] + rows["step"][:, None].astype(float) * rows["steps"][:, :words]
    return values - np.log(np.exp(values).sum(1, keepdims=True))


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_of(path):
    return {n: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for n, t in tensors_of(path).items()}


def kl_by_example(model, examples, path):
    """Each example's sum over its tokens, with the file's weights put back into the model."""
    flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    indices = torch.arange(len(flat)).split([parameter.numel() for parameter in model.parameters()])
    named = {n: span.view(p.shape) for (n, p), span in zip(model.named_parameters(), indices, strict=True)}
    values = values_of(path)
    for name, index in laid_out(model.config, named).items():
        flat[index] = values[name]
    changed = {name: flat[index] for name, index in named.items()}
    totals = []
    with torch.no_grad():
        for ids in examples:
            p, q = model(ids).logits, torch.func.functional_call(model, changed, ids).logits
            p, q = p.double().log_softmax(-1), q.double().log_softmax(-1)
            totals.append(float((p.exp() * (p - q))[:, :-1].sum()))
    return np.array(totals)


def scored_tokens(examples):
    return np.array([ids.numel() - 1 for ids in examples])


def real_kl(model, examples, path):
    return kl_by_example(model, examples, path).sum() / scored_tokens(examples).sum()


@pytest.fixture
def held_out(monkeypatch):
    """The examples that the KL has been measured on."""
    examples = []

    def recording(model, batches, *arguments):
        for batch in batches:
            rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
            examples.extend(ids[mask.bool()][None] for ids, mask in rows)
        return measure_kl(model, batches, *arguments)

    monkeypatch.setattr(calibration, "measure_kl", recording)
    return examples


@pytest.mark.parametrize(("family", "kind"), list(zip(FAMILIES, ["F16", "BF16", "F32", "F16"], strict=True)))
def test_each_family_beats_the_preset_within_its_size_as_predicted(command, held_out, family, kind):
    examples = save(model := build(family), kind=kind)
    summary = command.json(f"{LINE} --like q4_k_m --save-fisher fisher.safetensors")
    assert sorted(os.listdir()) == ["f16.gguf", "fisher.safetensors", "model", "out.gguf", "texts.txt"]
    llama("llama-quantize f16.gguf preset.gguf Q4_K_M")
    assert (
        summary["size"] == os.path.getsize("out.gguf") <= summary["limit"] <= os.path.getsize("preset.gguf")
    )
    assert os.path.getsize("preset.gguf") == summary["preset"]["size"]
    written = {name: tensor.tensor_type.name for name, tensor in tensors_of("out.gguf").items()}
    assert (
        gguf.GGUFReader("out.gguf").fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    )
    assert summary["types"].items() <= written.items()
    assert len(set(summary["types"].values())) > 1

    tokens = scored_tokens(held_out)
    assert (summary["examples"], len(held_out)) == (12, 4)
    assert summary["tokens"] + tokens.sum() == scored_tokens(examples).sum()
    totals = kl_by_example(model, held_out, "out.gguf")
    kl = totals.sum() / tokens.sum()
    stderr = np.std(totals - kl * tokens, ddof=1) / tokens.mean() / len(tokens) ** 0.5
    assert summary["measured_kl"] == pytest.approx(kl, rel=1e-3)
    assert summary["measured_kl_stderr"] == pytest.approx(stderr, rel=1e-2)
    kl = real_kl(model, examples, "out.gguf")
    assert summary["predicted_kl"] == pytest.approx(kl, rel=0.3)
    assert kl < real_kl(model, examples, "preset.gguf")
    assert 0 < summary["predicted_kl_stderr"] < 0.2 * summary["predicted_kl"]
    assert summary["stability"]["tensors"] == len(summary["types"])
    assert summary["stability"]["settled"] is (summary["stability"]["excess_kl"] < 0.02)

    plain = command.json(f"{LINE} --like q4_k_m --fisher fisher.safetensors")
    diagonal = laid_out(model.config, im.load("fisher.safetensors").diagonal())
    before, after = values_of("f16.gguf"), values_of("out.gguf")
    quadratic = sum(
        float((fisher * (after[name] - before[name]) ** 2).sum()) for name, fisher in diagonal.items()
    )
    assert (plain["tokens"], plain["measured_kl"]) == (summary["tokens"], None)
    assert plain["predicted_kl"] == pytest.approx(quadratic / 2 * 12 / plain["tokens"], rel=1e-3)
    kl = real_kl(model, examples, "out.gguf")
    assert plain["predicted_kl"] == pytest.approx(kl, rel=0.3)
    assert kl < real_kl(model, examples, "preset.gguf")
    assert summary["plain"]["kl"] == pytest.approx(real_kl(model, held_out, "out.gguf"), rel=1e-3)
    assert summary["measured_kl"] < summary["plain"]["kl"]


def test_llama_perplexity_agrees_where_the_file_stores_a_tied_head_apart(command):
    save(build("qwen"), change=lambda tensors: tensors | {"output.weight": tensors["token_embd.weight"]})
    summary = command.json(f"{QUICK} --pack --max-length 32")
    before, after = log_probabilities("f16.gguf"), log_probabilities("out.gguf")
    kl = float((np.exp(before) * (before - after)).sum(1).mean())
    assert summary["predicted_kl"] == pytest.approx(kl, rel=0.3)
    assert summary["measured_kl"] == pytest.approx(kl, rel=0.2)
    command("fisher model texts.txt --structure margins")
    assert "treats as tied" in command.error(f"{QUICK} --fisher fisher.safetensors")


def test_changes_of_routing_are_measured_even_on_little_data(command):
    model = build("experts", num_hidden_layers=1, num_experts=12, num_experts_per_tok=2)
    model.model.layers[0].mlp.experts.down_proj.data *= 8  # so that the few changes have most of the KL
    examples = save(model)
    summary = command.json(f"{LINE} --like Q8_0 --types Q5_0,Q8_0")
    assert real_kl(model, examples, "out.gguf") < 1.21 * summary["measured_kl"]
    assert summary["measured_kl"] <= summary["plain"]["kl"]


def test_plain_rounding_is_written_if_feedback_measures_worse(command, held_out, monkeypatch):
    save(model := build("qwen", num_hidden_layers=1))

    def too_large(*arguments):
        rounded = round_tensor(*arguments)
        return rounded._replace(scales=1.25 * rounded.scales)

    monkeypatch.setattr(rerounding, "round_tensor", too_large)
    summary = command.json(f"{QUICK} --save-fisher fisher.safetensors")
    assert not summary["error_feedback"]
    assert ["rounded plainly" in note for note in summary["notes"]] == [True]
    assert summary["measured_kl"] == pytest.approx(real_kl(model, held_out, "out.gguf"), rel=1e-3)

    plain = command.json(f"{QUICK} --fisher fisher.safetensors -o plain.gguf")
    assert Path("out.gguf").read_bytes() == Path("plain.gguf").read_bytes()
    for key in ("size", "types", "predicted_kl"):
        assert summary[key] == plain[key]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("free", "places"), [(10**9, "cuda"), (900_000, "cpu, cuda:0, cuda:1"), (100, "cpu")]
)
def test_a_model_on_gpus_is_measured_with_its_head_apart(command, held_out, monkeypatch, free, places):
    model = build("qwen")
    save(model, change=lambda tensors: tensors | {"output.weight": tensors["token_embd.weight"]})
    monkeypatch.setattr("infometric.hf.placement.free_memory", lambda device: free)
    summary = command.json(f"{QUICK} --max-examples 8 --save-fisher fisher.safetensors")
    assert im.load("fisher.safetensors").provenance.settings["device"] == places

    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    assert summary["measured_kl"] == pytest.approx(real_kl(model, held_out, "out.gguf"), rel=1e-2)
    assert summary["measured_kl"] < summary["plain"]["kl"]


def test_the_two_files_give_the_same_model_within_the_size_or_the_bits(command):
    save(model := build("gpt2"))
    line = f"{LINE} --types Q4_0,Q5_0,Q8_0 --tensor-type blk.1.ffn=q4_1"
    limit = int(9.5 * model.num_parameters() / 8)
    summary = command.json(f"{line} --bits 9.5 --save-fisher fisher.safetensors")
    assert 0.97 * limit < os.path.getsize("out.gguf") <= limit
    assert {summary["types"][f"blk.1.ffn_{role}.weight"] for role in ("up", "down")} == {"Q4_1"}
    summary = command.json(f"{line} --bits 9.5 --fisher fisher.safetensors")
    os.rename("out.gguf", "first.gguf")
    printed = command(f"{line} --size {limit / 1000}kB --fisher fisher.safetensors --files-only").stdout
    assert [path.name for path in sorted(Path().glob("out*"))] == ["out.imatrix.gguf", "out.types.txt"]
    assert re.search(
        rf"out.gguf .* {summary['predicted_kl']:.3g} \+- .*\n.*\n\nPredicted.*\nMore data would", printed
    )
    llama(printed.splitlines()[-1])
    assert os.path.getsize("out.gguf") <= limit
    torch.testing.assert_close(values_of("out.gguf"), values_of("first.gguf"), rtol=0, atol=0)


def test_like_q8_0_is_no_worse_and_no_larger_than_q8_0(command, held_out):
    save(model := build("qwen"))
    summary = command.json(f"{LINE} --like Q8_0 --types Q5_0,Q8_0 --save-fisher fisher.safetensors")
    llama("llama-quantize f16.gguf preset.gguf Q8_0")
    assert os.path.getsize("out.gguf") == os.path.getsize("preset.gguf")
    assert summary["predicted_kl"] < summary["preset"]["predicted_kl"]
    assert summary["measured_kl"] < summary["plain"]["kl"]
    assert summary["plain"]["kl"] == pytest.approx(real_kl(model, held_out, "preset.gguf"), rel=1e-2)

    plain = command.json(f"{LINE} --like Q8_0 --types Q5_0,Q8_0 --fisher fisher.safetensors")
    assert os.path.getsize("out.gguf") == os.path.getsize("preset.gguf")
    assert plain["predicted_kl"] == pytest.approx(plain["preset"]["predicted_kl"])

    ours, stock = (gguf.GGUFReader(name).fields.values() for name in ("out.gguf", "preset.gguf"))
    assert {field.name: field.contents() for field in ours} == {
        field.name: field.contents() for field in stock
    }
    llama("llama-quantize --allow-requantize out.gguf derived.gguf Q4_0")
    llama("llama-quantize --prune-layers 1 f16.gguf pruned.gguf Q8_0")  # which also sets the block count
    for name in ("derived.gguf", "pruned.gguf"):
        assert "pass --overwrite" in command.error(f"{QUICK} -o {name}")


def as_of_an_earlier_release(path):
    info = im.load(path)
    info.provenance = replace(info.provenance, positions=None, fingerprint={})
    info.save(path)


def test_a_saved_fisher_is_scaled_by_the_tokens_that_its_command_read(command):
    save(build("qwen"))
    command("fisher model texts.txt --max-length 4 --max-examples 3")
    summary = command.json(f"{QUICK} --fisher fisher.safetensors")
    assert (summary["examples"], summary["tokens"], summary["stability"]) == (3, 9, None)
    assert "unknown" in summary["verdict"]
    Path("texts.txt").write_text("one text")
    assert command.json(f"{QUICK} --fisher fisher.safetensors")["tokens"] == 9

    as_of_an_earlier_release("fisher.safetensors")
    assert "a mean over 3 examples" in command.error(f"{QUICK} --fisher fisher.safetensors")


def test_an_adapter_a_split_file_odd_rows_a_sample_of_the_data_and_the_report(command):
    save(build("llama", intermediate_size=40))
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained("<b>")
    convert(adapted.merge_and_unload(), tokenizer(), "part.gguf", split_max_tensors=12)
    Path("texts.txt").write_text("\n".join(f"text number {n}" for n in range(100, 200)))
    line = "quantize <b> texts.txt --gguf part-00001-of-00002.gguf -o out.gguf --like Q4_K_M"
    summary = command.json(f"{line} --tokens 300 --report report.html")
    assert (summary["examples"], summary["tokens"]) == (20, 20 * 14)
    assert os.path.getsize("out.gguf") <= summary["limit"]
    assert tensors_of("out.gguf")["blk.0.ffn_down.weight"].tensor_type.name == "F16"
    page = Path("report.html").read_text()
    assert dict(re.findall(r'title="(\S+): .*?">(\w+)', page)) == summary["types"]
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert page.count("<circle") > 3


def test_the_file_of_another_model_is_refused(command):
    save(model := build("qwen"))
    convert(build("qwen"), tokenizer(), "f16.gguf")
    assert "not a conversion of model: 15 of its 15 tensors" in command.error(QUICK)
    name = "blk.1.ffn_up.weight"
    convert(model, tokenizer(), "f16.gguf", change=lambda tensors: tensors | {name: tensors[name] + 0.01})
    assert f"such as {name}" in command.error(QUICK)
    assert "leave out 1 tensor" in command(f"{QUICK} --tensor-type {name}=Q8_0").stderr
    model.config.num_hidden_layers, model.model.layers = 1, model.model.layers[:1]
    convert(model, tokenizer(), "f16.gguf")
    assert "it has 1 layer, not 2" in command.error(QUICK)


def test_what_cannot_work_is_refused_before_the_model_is_loaded(command, monkeypatch):
    save(build("qwen"))
    shutil.rmtree("model")
    llama("llama-quantize f16.gguf small.gguf Q8_0")
    Path("cut.gguf").write_bytes(Path("f16.gguf").read_bytes()[:-5000])
    for options, message in {
        "": "Give one of",
        "--size 1MB --bits 4": "Give one of",
        "--size large": "not a size",
        "--bits 2": "cannot be made as small",
        "--like Q9": "no preset",
        "--like F16": "no preset",
        "--bits 8 --types Q4_K_M": "not the type of a tensor",
        "--bits 8 --types Q4_K": "none of --types fits",
        "--bits 8 --tensor-type lm_head=Q8_0": "matches no tensor",
        "--bits 8 --tensor-type embd=Q6_K": "Q6_K does not fit",
        "--bits 8 --llama-quantize nowhere": "no program nowhere",
        "--bits 8 -o f16.gguf": "among this run's inputs",
        "--bits 8 --gguf none.gguf": "no file none.gguf",
        "--bits 8 --gguf texts.txt": "not a GGUF file",
        "--bits 8 --gguf small.gguf": "quantized already",
        "--bits 8 --gguf cut.gguf": "corrupted or incomplete",
    }.items():
        assert message in command.error(f"{LINE} {options}"), options
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    assert "1 kB are free" in command.error(QUICK)
    assert sorted(os.listdir()) == ["cut.gguf", "f16.gguf", "small.gguf", "texts.txt"]


@pytest.mark.parametrize(("fault", "message"), [("exit 3", "status 3"), ("exit 0", "wrote 5 bytes")])
def test_a_quantizer_that_fails_while_writing_leaves_the_old_output(command, fault, message):
    save(build("qwen"))
    Path("out.gguf").write_text("old")
    script = (
        f'for a; do case "$a" in *.partial) echo half > "$a"; {fault};; esac; done; exec llama-quantize "$@"'
    )
    Path("faulty").write_text(f"#!/bin/sh\n{script}\n")
    Path("faulty").chmod(0o755)
    assert message in command.error(f"{QUICK} --llama-quantize ./faulty --overwrite")
    assert Path("out.gguf").read_text() == "old"
    assert sorted(os.listdir()) == ["f16.gguf", "faulty", "model", "out.gguf", "texts.txt"]


def test_an_adapter_that_was_merged_in_bfloat16(command):
    save(build("qwen").bfloat16())
    base = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained("lora")
    line = QUICK.replace("model", "lora")
    assert "not a conversion" in command.error(line)
    convert(adapted.merge_and_unload(), tokenizer(), "f16.gguf")
    assert command.json(line)["size"] == os.path.getsize("out.gguf")


def test_a_saved_fisher_that_was_pooled_or_is_of_other_data_or_another_family(command):
    save(build("qwen"))
    once = command.json(f"{QUICK} --files-only --save-fisher part.safetensors")
    im.combine([im.load("part.safetensors")] * 2).save("fisher.safetensors")
    Path("twice.txt").write_text("\n".join([Path("texts.txt").read_text()] * 2))
    line = f"{QUICK} --fisher fisher.safetensors"
    assert f" {once['predicted_kl']:.3g} +- " in command(line).stdout
    as_of_an_earlier_release("fisher.safetensors")
    assert "was computed on texts.txt" in command.error(line.replace("texts", "twice"))
    command("fisher model texts.txt --structure margins --family gaussian --passes 1")
    assert "the Fisher of Gaussian" in command.error(f"{QUICK} --fisher fisher.safetensors")


def test_inputs_are_kept_and_a_long_line_is_pointed_to_pack(command):
    save(build("qwen"))
    for options in ("--files-only -o f16.gguf", "-o model/tokenizer.json"):
        assert "among this run's inputs" in command.error(f"{QUICK} {options} --overwrite")
    Path("texts.txt").write_text("one long line " * 50)
    assert "--pack would use all" in command(f"{QUICK} --max-length 64").stderr


def test_only_our_own_model_is_replaced_and_a_killed_runs_scratch_goes(command):
    save(model := build("qwen"))
    convert(model, tokenizer(), "part.gguf", split_max_tensors=20)
    llama("llama-quantize f16.gguf preset.gguf Q8_0")
    split = QUICK.replace("f16", "part-00001-of-00002")
    assert "among this run's inputs" in command.error(f"{split} -o part-00002-of-00002.gguf --overwrite")
    for options in ("-o preset.gguf", "-o preset.gguf --files-only", "--save-fisher preset.gguf"):
        assert "pass --overwrite" in command.error(f"{QUICK} {options}")

    with temporary_beside("other.gguf", folder=True) as scratch:
        pass
    scratch.mkdir()  # as a kill leaves it: without a lock
    (scratch / "sample.gguf").write_text("half")
    command(f"{QUICK} --save-fisher f.st --report r.html")
    assert not list(Path().glob(".*"))

    line = QUICK.replace("model", os.path.abspath("model")).replace("f16", os.path.abspath("f16"))
    command(f"{line} --fisher {os.path.abspath('f.st')} --report r.html")
    assert os.getcwd() not in Path("r.html").read_text()


def test_a_tensor_that_the_data_says_nothing_of_gets_no_type_by_chance(command):
    save(build("qwen"))
    line = f"{QUICK} --max-length 2"  # one position is scored, and it attends only to itself
    assert re.search(r"depends on blk.0.attn_[qk].weight.* --tensor-type", command.error(line))

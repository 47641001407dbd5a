"""Merging models as they are saved: with other heads, under other names, and as adapters."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import infometric as im
from tests.hf.tiny import BERT, save


def weighted(name, states, keys=None):
    first, second = (
        im.load(f"{model}.st").diagonal()[key] for model, key in zip("ab", keys or [name] * 2, strict=True)
    )
    return (first * states[0][name] + second * states[1][name]) / (first + second)


def test_a_head_that_differs_comes_from_the_first_model(command):
    states = [
        save(name, "GPT2ForSequenceClassification", num_labels=n).state_dict()
        for name, n in (("a", 2), ("b", 3))
    ]
    for name in "ab":
        command(f"fisher {name} texts.txt -o {name}.st")
    before = Path("a/model.safetensors").read_bytes()
    assert "leave it out of the metrics with --params" in command.error("merge a a.st b b.st -o out")
    assert "shape: score.weight." in command("merge a a.st b b.st -o out --params transformer.*").stderr
    merged, name = load_file("out/model.safetensors"), "transformer.h.0.mlp.c_fc.weight"
    assert torch.equal(merged["score.weight"], states[0]["score.weight"])
    torch.testing.assert_close(merged[name], weighted(name, states))
    assert Path("a/model.safetensors").read_bytes() == before


@pytest.mark.parametrize("structures", [("kfac", "kfac"), ("diagonal", "kfac"), ("margins", "diagonal")])
def test_other_structures_merge_as_in_the_library(command, structures):
    states = [save(name, "GPT2LMHeadModel").state_dict() for name in "ab"]
    for name, structure in zip("ab", structures, strict=True):
        command(f"fisher {name} texts.txt -o {name}.st --structure {structure}")
    command("merge a a.st b b.st -o out --damping 1")
    merged = transformers.AutoModelForCausalLM.from_pretrained("out").state_dict()
    torch.testing.assert_close(merged, im.merge(states, [im.load("a.st"), im.load("b.st")], damping=1))


def test_weights_that_transformers_renames_and_joins(command):
    config = transformers.MixtralConfig(vocab_size=8, num_key_value_heads=1, num_local_experts=2, **BERT)
    models = [transformers.MixtralForCausalLM(config) for _ in "ab"]
    np.save("ids.npy", np.arange(8).reshape(2, 4))
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(name)
        command(f"fisher {name} ids.npy -o {name}.st")
    name, on_disk = "model.layers.0.mlp.experts.gate_up_proj", load_file("a/model.safetensors")
    assert name not in on_disk
    with pytest.raises(im.ShapeError, match="transformers renames"):
        im.merge([on_disk, on_disk], [im.load("a.st"), im.load("b.st")])
    command("merge a a.st b b.st -o out")
    assert load_file("out/model.safetensors").keys() == on_disk.keys()
    merged = transformers.AutoModelForCausalLM.from_pretrained("out").get_parameter(name)
    torch.testing.assert_close(merged, weighted(name, [model.state_dict() for model in models]))


def adapt(name, **config):
    """Save an adapter of the model in "base", and give the model that it stands for."""
    config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True, task_type="CAUSAL_LM", **config)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)
    model.save_pretrained(name)
    return model.merge_and_unload()


def test_adapters_merge_as_the_models_that_they_stand_for(command):
    save("base", "GPT2LMHeadModel")
    for name, rank, targets in (("a", 1, ["c_attn"]), ("b", 2, ["c_attn", "c_fc"])):
        adapt(name, r=rank, target_modules=targets).save_pretrained(f"whole-{name}")
        transformers.AutoTokenizer.from_pretrained("base").save_pretrained(f"whole-{name}")
        for folder in (name, f"whole-{name}"):
            command(f"fisher {folder} texts.txt -o {folder}.st --params * --estimator exact --dtype float64")
    command("merge whole-a whole-a.st whole-b whole-b.st -o expected")
    expected = load_file("expected/model.safetensors")
    for number, pairs in enumerate(["a a.st b b.st", "whole-a whole-a.st b b.st"]):
        command(f"merge {pairs} -o {number}")
        torch.testing.assert_close(load_file(f"{number}/model.safetensors"), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "options", "way"),
    [({}, "", "--params '*'"), ({"use_dora": True}, "--params *", "merge_and_unload")],
)
def test_a_fisher_that_is_not_that_of_the_changed_weights_is_refused(command, config, options, way):
    save("base", "GPT2LMHeadModel")
    adapt("a", r=1, **config)
    command(f"fisher a texts.txt -o a.st {options}")
    assert way in command.error("merge a a.st a a.st -o out")


def two_models(command, architecture="GPT2LMHeadModel", change=lambda folder: None, **config):
    models = []
    for name in "ab":
        models.append(save(name, architecture, **config).eval())
        change(Path(name))
        command(f"fisher {name} texts.txt -o {name}.st")
    return models


def stored(folder):
    return {
        key: value
        for file in [*Path(folder).glob("model.safetensors"), *Path(folder).glob("model-*-of-*.safetensors")]
        for key, value in load_file(file).items()
    }


def edit(path, change):
    save_file(change({key: value.clone() for key, value in load_file(path).items()}), path, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(model):
    if isinstance(model, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    return model.eval()(input_ids=torch.tensor([[5, 6, 7, 1]])).logits


def test_a_fisher_is_paired_by_its_weights_and_not_by_its_path(command):
    two_models(command)
    assert "other weights than those of b" in command.error("merge a a.st b a.st -o out")
    Path("a").rename("c")
    Path("b").rename("a")
    command("merge c a.st a b.st -o out")

    for name in "ab":
        info = im.load(f"{name}.st")
        info.provenance = replace(info.provenance, fingerprint={}, positions=None)
        info.save(f"{name}.st")
    assert "was computed for a, not c" in command.error("merge c a.st a b.st -o old")
    Path("a").rename("b")
    assert "longer has more say" in command("merge c a.st b b.st -o old").stderr
    torch.testing.assert_close(stored("old"), stored("out"))


def test_each_fisher_counts_per_token(command):
    states = [model.state_dict() for model in two_models(command)]
    command("fisher b texts.txt -o b.st --max-length 2")
    command("merge a a.st b b.st -o out")
    name = "transformer.h.0.mlp.c_fc.weight"
    first, second = im.load("a.st").diagonal()[name] / (1 + 5 + 2), im.load("b.st").diagonal()[name] / 3
    expected = (first * states[0][name] + second * states[1][name]) / (first + second)
    torch.testing.assert_close(stored("out")[name], expected)


@pytest.mark.parametrize("form", ["model-0000{}-of-00002.safetensors", "pytorch_model-0000{}-of-00002.bin"])
def test_every_tensor_and_side_file_is_kept(command, form):
    extras = {}
    side_files = {"LICENSE", "templates/tools.jinja", "adapter_layers.py", "optimizer.py"}

    def rewrite(folder):
        """Two shards without the prefix of the class, with tensors and files that transformers ignores."""
        tensors = {key.removeprefix("transformer."): value.clone() for key, value in stored(folder).items()}
        extras[folder.name] = {
            "mtp.weight": torch.randn(3, 2).half(),
            "steps": torch.tensor(ord(folder.name)),
        }
        extras[folder.name][f"only.{folder.name}"] = torch.ones(2)
        (folder / "model.safetensors").unlink()
        weight_map = {}
        for number, shard in enumerate([extras[folder.name], tensors], start=1):
            (torch.save if form.endswith(".bin") else save_file)(shard, folder / form.format(number))
            weight_map |= dict.fromkeys(shard, form.format(number))
        index = f"{form.partition('-')[0]}{Path(form).suffix}.index.json"
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))

        for name in (*side_files, "onnx/model.onnx", "optimizer.pt", ".git/HEAD"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(folder.name)
        save_file({"weight": torch.full([2], float(ord(folder.name)))}, folder / "model-vision.safetensors")

    states = [model.state_dict() for model in two_models(command, change=rewrite)]
    shutil.copy("a.st", "a/fisher.safetensors")
    shutil.copytree("b", "a/checkpoint-5")
    printed = command("merge a a.st b b.st -o a/out").stderr
    assert "before the merge: fisher.safetensors, onnx/model.onnx, optimizer.pt" in printed

    out = Path("a/out")
    copied = side_files | {"config.json", "generation_config.json"}
    copied |= {"tokenizer.json", "tokenizer_config.json"}
    shards = {f"model-0000{number}-of-00002.safetensors" for number in (1, 2)}
    written = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert written == copied | shards | {"model.safetensors.index.json", "model-vision.safetensors"}
    assert all((out / name).read_bytes() == Path("a", name).read_bytes() for name in copied)
    assert load_file(out / "model-vision.safetensors")["weight"].tolist() == [97.5, 97.5]

    merged = stored(out)
    assert (
        json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].keys() == merged.keys()
    )
    expected = (
        extras["b"]
        | extras["a"]
        | {"mtp.weight": (extras["a"]["mtp.weight"] + extras["b"]["mtp.weight"]) / 2}
    )
    expected |= {
        name.removeprefix("transformer."): weighted(name, states)
        for name in states[0]
        if "lm_head" not in name
    }
    unused = ["wpe.weight", "h.0.attn.c_attn.bias"]  # in part, where this oracle divides by zero
    assert merged.keys() == expected.keys()
    torch.testing.assert_close(
        *({key: part[key] for key in part if key not in unused} for part in (merged, expected))
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert torch.equal(loaded.lm_head.weight, merged["wte.weight"])


def test_a_tensor_that_is_stored_in_a_wider_dtype_keeps_its_precision(command):
    name = "transformer.ln_f.bias"

    def narrow(folder):
        edit(
            folder / "model.safetensors",
            lambda old: {k: v.half() for k, v in old.items()} | {name: torch.randn(4)},
        )
        edit_json(folder / "config.json", dtype="float16")

    two_models(command, change=narrow)
    command("merge a a.st b b.st -o out")
    assert {key: value.dtype for key, value in stored("out").items()} == {
        k: v.dtype for k, v in stored("a").items()
    }
    torch.testing.assert_close(stored("out")[name], weighted(name, [stored("a"), stored("b")]))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("config", "stays_tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["wte"]}, False),
        ({"target_modules": ["c_fc"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["c_fc"]}, True),
    ],
)
def test_an_adapter_on_a_tied_weight_changes_only_its_own_use(command, config, stays_tied):
    save("base", "GPT2LMHeadModel", initializer_range=0.5)
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=1, task_type="CAUSAL_LM", **config))
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter) / 4
    model.save_pretrained("a")
    command("fisher a texts.txt -o a.st --params *")
    command("fisher base texts.txt -o base.st")
    command("merge a a.st base base.st --weight 1 --weight 0 -o first")
    command("merge base base.st a a.st --weight 0 --weight 1 -o second")
    for folder in ("first", "second"):
        torch.testing.assert_close(logits(folder), logits(model))
        assert transformers.AutoConfig.from_pretrained(folder).tie_word_embeddings is stays_tied
        assert ("lm_head.weight" in stored(folder)) is not stays_tied
        assert not [*Path(folder).glob("adapter*"), *Path(folder).glob("README.md")]
        assert transformers.AutoTokenizer.from_pretrained(folder)("a b")["input_ids"] == [5, 6]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_with_new_tokens_and_a_head_of_its_own(command):
    save("base", "GPT2LMHeadModel")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", pad_token_id=0)
    base.resize_token_embeddings(10, mean_resizing=False)
    config = peft.LoraConfig(r=1, task_type="SEQ_CLS", modules_to_save=["wte"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    model.save_pretrained("a")
    command("fisher a texts.txt -o a.st --params *")  # each loading draws another head beneath the adapter's
    command("merge a a.st a a.st -o out")
    merged = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    torch.testing.assert_close(logits(merged), logits(model))

    edit(Path("a/adapter_model.safetensors"), lambda old: {k: v for k, v in old.items() if "lora_A" not in k})
    assert "do not fit its config" in command.error("fisher a texts.txt")


def test_a_tied_model_merges_with_an_untied_one(command):
    states = []
    for name in "ab":
        states.append(save(name, "GPT2LMHeadModel", tie_word_embeddings=name == "a").state_dict())
        command(f"fisher {name} texts.txt -o {name}.st")
    command("merge a a.st b b.st -o out")
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    embedding, head = "transformer.wte.weight", "lm_head.weight"
    torch.testing.assert_close(merged.get_parameter(embedding), weighted(embedding, states))
    torch.testing.assert_close(merged.get_parameter(head), weighted(head, states, [embedding, head]))


def test_rows_of_different_tokens_are_never_merged(command):
    states = [model.state_dict() for model in two_models(command)]
    tokenizer = Path("b/tokenizer.json")
    original = tokenizer.read_text()
    tokenizer.write_text(original.replace('"c"', '"<|reserved_7|>"'))
    command("merge a a.st b b.st -o reserved")

    tokenizer.write_text(original.replace('"c"', '"d"'))
    assert "Token 7 is 'c' in a and 'd' in b" in command.error("merge a a.st b b.st -o out")
    command("merge a a.st b b.st -o out --params transformer.h.*")
    assert torch.equal(stored("out")["transformer.wte.weight"], states[0]["transformer.wte.weight"])


def test_rows_of_different_classes_are_never_merged(command):
    models = two_models(command, "GPT2ForSequenceClassification", id2label={0: "no", 1: "yes"})
    edit_json(Path("b/config.json"), id2label={0: "YES", 1: "NO"})
    assert "Class 0 is 'no' in a and 'yes' in b" in command.error("merge a a.st b b.st -o out")
    command("merge a a.st b b.st -o out --params transformer.*")
    assert torch.equal(stored("out")["score.weight"], models[0].score.weight)

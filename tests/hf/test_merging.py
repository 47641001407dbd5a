"""Merging models as they are saved: with other heads, under other names, and as adapters."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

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

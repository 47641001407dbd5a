"""Text through the folder of a vision-language model, whose processor saved the chat template."""

import json
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import infometric as im
from tests.hf.test_chats import write
from tests.hf.tiny import TEMPLATE, chat, chat_model

LAYER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TEXT = LAYER | {"vocab_size": 8, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.5}
VISION = LAYER | {"image_size": 8, "patch_size": 4}
QWEN_TEXT = TEXT | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8}
CONFIGS = {
    "Mistral3": (TEXT | {"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 8}),
    "Llava": (TEXT | {"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"}),
    "Gemma3": (TEXT, VISION),
    "Qwen3VL": (QWEN_TEXT, QWEN_VISION),
    "Qwen3_5": (QWEN_TEXT | {"layer_types": ["full_attention"]}, QWEN_VISION),
    "PaliGemma": (TEXT | {"model_type": "gemma"}, VISION | {"model_type": "siglip_vision_model"}),
}
IDS = [2, 5, 4, 2, 6, 4]  # [CLS] a [END] [CLS] b [END]
SCORED = {"input_ids": IDS, "completion_mask": [0, 0, 0, 0, 1, 1]}


def save(family):
    text, vision = CONFIGS[family]
    kind = getattr(transformers, f"{family}ForConditionalGeneration")
    model = kind(kind.config_class(text_config=text, vision_config=vision)).eval()
    model.save_pretrained("vl")
    return model


def assert_saved_gradient(model, suffix):
    """The empirical Fisher of one example is its squared gradient."""
    log_probs = model(input_ids=torch.tensor([IDS])).logits[0].log_softmax(-1)
    [parameter] = [
        value for name, value in model.named_parameters() if "vis" not in name and name.endswith(suffix)
    ]
    (gradient,) = torch.autograd.grad(log_probs[[3, 4], [6, 4]].sum(), parameter)
    diagonal = im.load("fisher.safetensors").diagonal()
    [saved] = [value for name, value in diagonal.items() if "vis" not in name and name.endswith(suffix)]
    assert gradient.any()
    torch.testing.assert_close(saved, gradient.square(), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("family", "flags"), [("Mistral3", "--head causal-lm"), ("Gemma3", ""), ("Qwen3VL", ""), ("Qwen3_5", "")]
)
def test_a_folder_loads_for_text(command, family, flags):
    model = save(family)
    write(SCORED)
    command(f"fisher vl d.jsonl --device cpu --estimator empirical {flags}")
    assert_saved_gradient(model, "down_proj.weight")


def test_the_chat_template_of_a_processor(command):
    chat_model("GPT2LMHeadModel")
    tokenizer = transformers.AutoTokenizer.from_pretrained("m")
    tokenizer.chat_template = None
    model = save("Llava")
    tokenizer.save_pretrained("vl")
    Path("vl/chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    write({"messages": chat("a", "b")})
    command("fisher vl d.jsonl --device cpu --estimator empirical")
    assert_saved_gradient(model, "down_proj.weight")

    processor = SimpleNamespace(tokenizer=tokenizer, chat_template=TEMPLATE, apply_chat_template=None)
    [batch] = im.text_batches("d.jsonl", processor)
    assert batch["input_ids"].tolist() == [IDS]
    assert tokenizer.chat_template is None


def test_an_adapter_of_the_whole_model(command):
    model = save("Qwen3_5")  # of which AutoModelForCausalLM loads only a part
    model.name_or_path = "vl"
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=1, target_modules=["down_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained("adapter")
    write(SCORED)
    command("fisher adapter d.jsonl --device cpu --estimator empirical")
    assert_saved_gradient(adapted, "lora_B.default.weight")


def test_a_model_that_sees_later_tokens_is_refused(command):
    model = save("PaliGemma")
    write(SCORED)
    assert "the tokens of a text see those after them" in command.error("fisher vl d.jsonl")
    with pytest.raises(im.ModelError, match="PaliGemmaForConditionalGeneration is not one"):
        im.fisher(model, im.text_batches("d.jsonl", transformers.ByT5Tokenizer()), "categorical")

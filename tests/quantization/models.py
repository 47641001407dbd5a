"""Tiny language models of each family, saved with a tokenizer and converted."""

import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.quantization.conversion import convert

_SHARED = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_SHARED |= {"hidden_size": 64, "intermediate_size": 96}
FAMILIES = {
    "gpt2": ("GPT2", {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_inner": 96}),
    "llama": ("Llama", _SHARED | {"intermediate_size": 256, "tie_word_embeddings": False}),
    "qwen": ("Qwen2", _SHARED | {"tie_word_embeddings": True}),
    "experts": (
        "Qwen3Moe",
        _SHARED | {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    ),
}


def tokenizer():
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "<|endoftext|>"]
    words = Tokenizer(models.BPE({word: number for number, word in enumerate(alphabet)}, [("a", "b")]))
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ends = dict.fromkeys(["bos_token", "eos_token"], alphabet[-1])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **ends)


def build(family, **changes):
    name, sizes = FAMILIES[family]
    common = {"vocab_size": 258, "max_position_embeddings": 64, "bos_token_id": 257, "eos_token_id": 257}
    config = getattr(transformers, f"{name}Config")(**common | sizes | changes, initializer_range=0.08)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(model, **conversion):
    """Writes the folder ``model``, ``f16.gguf`` and ``texts.txt``, and gives the texts' tokens."""
    model.save_pretrained("model")
    tokenizer().save_pretrained("model")
    convert(model, tokenizer(), "f16.gguf", **conversion)
    draws = random.Random(0)
    texts = ["".join(draws.choices("abcdefghijklmnopqrstuvwxyz0123456789", k=16 + 2 * n)) for n in range(16)]
    Path("texts.txt").write_text("\n".join(texts))
    return [torch.tensor([ids]) for ids in tokenizer()(texts)["input_ids"]]

"""Tiny Hugging Face models in folders, and the check of what the command saved for them."""

from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import infometric as im
from tests import oracle

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[MASK]", "[END]", "a", "b", "c"]
TEXTS = ["a b", "c c a b a b", "b a c"]
BERT = {
    "hidden_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 4,
    "initializer_range": 0.5,
}
EXACT = "--estimator exact --dtype float64"
TEMPLATE = "{% for m in messages %}[CLS] {{ m.content }} [END] {% endfor %}"


def save(folder, architecture, **config):
    """A tiny model with its tokenizer. GPT-2's has no padding token, and pads on the left."""
    kind, gpt = getattr(transformers, architecture), architecture.startswith("GPT2")
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 2, "bos_token_id": 4, "eos_token_id": 4} if gpt else BERT
    model = kind(kind.config_class(vocab_size=len(WORDS), **{"max_position_embeddings": 8} | sizes | config))
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"eos_token": "[END]", "padding_side": "left"}
    if not gpt:
        words.post_processor = processors.TemplateProcessing("[CLS] $A", "[CLS] $A $B", [("[CLS]", 2)])
        special = {"pad_token": "[PAD]", "cls_token": "[CLS]", "mask_token": "[MASK]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    Path("texts.txt").write_text("\n".join(TEXTS))
    return model


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def chat_model(architecture):
    model, tokenizer = save("m", architecture), transformers.AutoTokenizer.from_pretrained("m")
    tokenizer.add_special_tokens({"cls_token": "[CLS]", "eos_token": "[END]"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("m")
    return model


def assert_saved(model, examples, information=oracle.categorical, call=lambda model, x: model(x).logits):
    expected = oracle.fisher(model, examples, information, call).diagonal()
    assert oracle.distance(oracle.flat(im.load("fisher.safetensors").diagonal()), expected) < 1e-9

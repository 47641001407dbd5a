"""No text is cut unless the user asks, and what cannot fit is refused before the run."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import infometric as im
from tests.hf.test_chats import write
from tests.hf.tiny import chat, chat_model, save

LONG = "a b " * 256 + "c " * 8  # of which a cut at 512 would leave no "c"
RESUMABLE = "fisher m long.txt --device cpu --batch-size 1 --checkpoint-every 0"


@pytest.fixture
def model(command):
    Path("long.txt").write_text(f"{LONG}\n{LONG}")
    return save("m", "GPT2LMHeadModel", max_position_embeddings=600)


@pytest.fixture
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained("m")


def last_position_with_information(info):
    return int(info.diagonal()["transformer.wpe.weight"].sum(1).nonzero().max())


def test_a_long_text_counts_whole(command, model, tokenizer):
    tokenizer.model_max_length = 512  # the model's config knows better
    tokenizer.save_pretrained("m")
    assert command.json("fisher m long.txt")["truncated"] == 0
    assert last_position_with_information(im.load("fisher.safetensors")) == 518

    with pytest.raises(im.DataError, match=r"row 1: it has 520 tokens.* max_length=512"):
        im.text_batches([LONG], tokenizer)
    tokenizer.model_max_length = int(1e30)
    info = im.fisher(model, im.text_batches([LONG], tokenizer), "categorical")
    assert last_position_with_information(info) == 518


def test_a_text_that_has_grown_since_it_was_measured_is_not_cut(tokenizer):
    texts = ["a b"]
    batches = im.text_batches(texts, tokenizer)
    texts[0] = "a b c"
    with pytest.raises(im.DataError, match="a longer text than when it was first read"):
        list(batches)


def test_windows_keep_their_length(command, model):
    summary = command.json("fisher m long.txt --pack")
    assert (summary["examples"], summary["settings"]["max length"]) == (2, "512")


@pytest.mark.parametrize(
    ("architecture", "short", "long"),
    [
        ("GPT2LMHeadModel", {"text": "a b"}, {"text": "a " * 9}),
        ("GPT2LMHeadModel", {"input_ids": [5, 6]}, {"input_ids": [5] * 9}),
        ("GPT2LMHeadModel", {"messages": chat("a", "b")}, {"messages": chat("a a", "b b b")}),
        ("BertForSequenceClassification", {"text": "a b"}, {"text": "a " * 8}),
    ],
    ids=["text", "ids", "chat", "classifier"],
)
def test_what_is_beyond_the_models_limit_is_refused_unless_it_is_to_be_cut(
    command, architecture, short, long
):
    chat_model(architecture)
    write(short, long, long)
    message = command.error("fisher m d.jsonl")
    assert "row 2: it has 9 tokens, and the model takes 8; 2 of the 3 examples" in message
    assert "--max-length 8" in message
    assert command.json("fisher m d.jsonl --max-length 8")["truncated"] == 2


def test_fisher_refuses_a_late_text_beyond_the_models_limit_at_once(tokenizer):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=8, max_position_embeddings=4, **sizes)
    )
    llama.register_forward_pre_hook(lambda *_: pytest.fail("The run began."))
    with pytest.raises(im.DataError, match=r"A text has 5 tokens(?s:.*)max_length=4"):
        im.fisher(llama, im.text_batches(["a b", "a b c a b"], tokenizer, 1), "categorical")


def test_a_batch_that_cannot_fit_is_refused_with_a_size_that_does(command, model, tokenizer, monkeypatch):
    monkeypatch.setattr("infometric.model.uncut_texts.free_memory", lambda device: 500_000)
    remedy = re.search(r"Use (--batch-size 1)\.", command.error("fisher m long.txt"))[1]
    command(f"fisher m long.txt {remedy}")
    with pytest.raises(im.TooLargeError, match="Use batch_size=1"):
        im.fisher(model, im.text_batches("long.txt", tokenizer), "categorical")

    monkeypatch.setattr("infometric.model.uncut_texts.free_memory", lambda device: 1000)
    assert "cut them with --max-length 512" in command.error("fisher m long.txt --overwrite")


def test_running_out_of_memory_has_a_remedy(command, model, monkeypatch):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", run_out)
    assert "Use a smaller --batch-size" in command.error("fisher m long.txt")


@pytest.mark.parametrize(("flags", "last_position"), [("--max-length 512", 510), ("", 518)])
def test_a_run_resumes_with_the_length_that_it_began_with(command, model, monkeypatch, flags, last_position):
    monkeypatch.setattr("infometric.cli.computation.discard", lambda *_, **__: None)
    command(f"{RESUMABLE} {flags}")  # an earlier release stored the same for its default as for 512
    assert "What differs" in command.error(f"{RESUMABLE} --resume --max-length 515")
    assert "Resuming" in command(f"{RESUMABLE} --resume").stderr
    assert last_position_with_information(im.load("fisher.safetensors")) == last_position

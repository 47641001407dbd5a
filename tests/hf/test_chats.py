"""Chats, completions, token ids and windows, against token ids and masks that are written out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors

import infometric as im
from tests.hf.tiny import EXACT, TEMPLATE, WORDS, assert_saved, chat, chat_model


def write(*records):
    Path("d.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def assert_scored(model, *texts):
    """A star marks each token whose prediction counts."""

    def call(model, text):
        ids = torch.tensor([[WORDS.index(word.rstrip("*")) for word in text.split()]])
        return model(ids).logits[0, [n - 1 for n, word in enumerate(text.split()) if word.endswith("*")]]

    assert_saved(model, texts, call=call)


@pytest.fixture
def model(command):
    return chat_model("GPT2LMHeadModel")


def test_only_answers_are_scored_unless_all_are_asked_for(command, model):
    write({"messages": chat("a b", "c")}, {"messages": chat("c", "b a")})
    assert "Scored: the answers only" in command(f"fisher m d.jsonl {EXACT}").stderr
    assert_scored(model, "[CLS] a b [END] [CLS] c* [END]*", "[CLS] c [END] [CLS] b* a* [END]*")
    summary = command.json(f"fisher m d.jsonl {EXACT} --all-tokens --max-length 4")
    assert_scored(model, "[CLS] a* b* [END]*", "[CLS] c* [END]* [CLS]*")
    assert (summary["settings"]["scored"], summary["truncated"]) == ("all tokens", 2)


def test_answers_that_are_cut_off(command, model):
    write({"messages": chat("a b", "c")}, {"messages": chat("c", "b a")})
    assert "1 example counted as zero" in command.json("fisher m d.jsonl --max-length 5")["notes"][1]
    assert "has an answer to score in its first 4" in command.error("fisher m d.jsonl --max-length 4")


def test_instructions_take_the_template_if_there_is_one(command, model):
    write({"instruction": "a", "input": "b", "output": "c"})
    command(f"fisher m d.jsonl {EXACT}")
    assert_scored(model, "[CLS] a b [END] [CLS] c* [END]*")
    Path("m/chat_template.jinja").unlink()
    assert "Chat template: none" in command(f"fisher m d.jsonl {EXACT}").stderr
    assert_scored(model, "a b c*")
    write({"messages": chat("a", "b")})
    assert "no chat template" in command.error("fisher m d.jsonl")


def test_a_completion_goes_on_from_its_prompt(command, model):
    write({"prompt": "a b", "completion": " c a"}, {"prompt": "b", "completion": "a"})
    command(f"fisher m d.jsonl {EXACT}")
    assert_scored(model, "a b c* a*", "b a*")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"training": "FALSE"}])
def test_an_answer_can_be_marked_as_not_scored(command, model, mark):
    Path("m/chat_template.jinja").write_text(TEMPLATE.replace("[CLS] ", ""))
    messages = chat("a", "b", "a", "c")
    write({"messages": [messages[0], messages[1] | mark, *messages[2:]]})
    command(f"fisher m d.jsonl {EXACT}")
    assert_scored(model, "a [END] b [END] a [END] c* [END]*")


def test_segments_say_themselves_what_is_scored(command, model):
    pieces = [(False, "[CLS] a "), (True, "b [END]"), (False, " c"), (True, " a")]
    write({"segments": [{"label": label, "text": text} for label, text in pieces]})
    command(f"fisher m d.jsonl {EXACT}")
    assert_scored(model, "[CLS] a b* [END]* c a*")
    write({"segments": [{"label": None, "text": "a"}]})
    assert "row 1: 'None' does not say whether a part is scored" in command.error("fisher m d.jsonl")


def test_a_chat_that_the_template_refuses_is_named_before_the_work(command, model):
    Path("m/chat_template.jinja").write_text("{{ raise_exception('Too long') if messages[2] }}" + TEMPLATE)
    write({"messages": chat("a", "b")}, {"messages": chat("a", "b", "c")})
    assert "d.jsonl, row 2: the model's chat template refuses this chat: Too long" in command.error(
        "fisher m d.jsonl"
    )


def test_a_classifier_reads_whole_chats_but_takes_no_column_for_an_answer(command):
    model = chat_model("BertForSequenceClassification")
    write({"messages": chat("a", "b")})
    command(f"fisher m d.jsonl {EXACT}")
    assert_saved(model, [torch.tensor([[2, 5, 4, 2, 6, 4]])])
    write({"prompt": "a b", "completion": "c"})
    command(f"fisher m d.jsonl {EXACT}")
    assert_saved(model, [torch.tensor([[2, 5, 6]])])
    assert "are for a causal-lm" in command.error("fisher m d.jsonl --pack")


def test_token_ids_with_their_masks(command, model):
    for path in Path("m").glob("tokenizer*"):
        path.unlink()
    write(
        {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "labels": [-100, -100, -100, 7]},
        {"input_ids": [5, 6, 7, 5], "completion_mask": [0, 0, 1, 1]},
        {"input_ids": [7, 7]},
    )
    command(f"fisher m d.jsonl {EXACT}")
    assert_scored(model, "a b c*", "a b c* a*", "c c*")
    command(f"fisher m d.jsonl {EXACT} --all-tokens")
    assert_scored(model, "a b* c*", "a b* c* a*", "c c*")
    write([5, 6], [5, 8])
    assert "row 2: the token id 8 is not among the model's 8" in command.error("fisher m d.jsonl")


def test_windows_of_running_text_and_of_ids(command, model):
    Path("wiki.raw").write_text("a b\n\nc c a\nb a c\n")
    np.save("ids.npy", np.array([5, 6, 7, 7, 5, 6, 5, 7], "u2"))
    for name in ("wiki.raw", "ids.npy"):
        assert "the last 2 tokens" in command(f"fisher m {name} {EXACT} --pack --max-length 3").stderr
        assert_scored(model, "a b* c*", "c a* b*")
    assert command.json("fisher m wiki.raw --pack --max-length 2 --max-examples 3")["examples"] == 3
    assert "Join them with --pack" in command.error("fisher m ids.npy")
    Path("wiki.raw").write_text("a b")
    assert "2 tokens fill no window of 8" in command.error("fisher m wiki.raw --pack")


def test_windows_of_documents_start_and_end_as_the_tokenizer_says(command, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained("m")
    tokenizer.bos_token = "[CLS]"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A", None, [("[CLS]", 2)]
    )
    tokenizer.save_pretrained("m")
    write({"text": "a b c a"}, {"text": "c"})
    command(f"fisher m d.jsonl {EXACT} --pack --max-length 4")
    assert_scored(model, "[CLS] a* b* c*", "[CLS] a* [END]* c*")
    assert im.load("fisher.safetensors").provenance.settings["packed"] == "yes"
    write({"prompt": "[CLS] a", "completion": "b"}, {"prompt": "c", "completion": "a"})
    command(f"fisher m d.jsonl {EXACT}")
    assert_scored(model, "[CLS] a b*", "[CLS] c a*")


def test_windows_of_chats_keep_their_answers(command, model):
    write(*[{"messages": chat("a", "b")}] * 3)
    command(f"fisher m d.jsonl {EXACT} --pack")
    assert_scored(model, "[CLS] a [END] [CLS] b* [END]* [CLS] a", "[END] [CLS] b* [END]* [CLS] a [END] [CLS]")

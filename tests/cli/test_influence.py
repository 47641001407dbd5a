"""``infometric influence`` reports the library's scores, under the rows and texts of the user's files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import infometric as im
from tests.hf import tiny

ARRAYS = "influence net.py:build train.npz queries.npz --family categorical"


@pytest.fixture
def arrays(command, script):
    model, inputs = script
    labels = torch.arange(len(inputs)) % 5
    np.savez("train.npz", x=inputs.numpy(), y=labels.numpy())
    np.savez("queries.npz", x=inputs[:2].numpy(), y=labels[:2].numpy())
    im.fisher(model, inputs, "categorical", structure="kfac").save("f.safetensors")
    data = [(inputs, labels)], [(inputs[:2], labels[:2])]
    return im.influence(model, *data, "categorical", metric=im.load("f.safetensors"), top=3)


def assert_lists(printed, found):
    for query, scores, helpful, harmful in zip(
        printed["queries"], found.scores, found.indices, found.harmful_indices, strict=True
    ):
        assert [example["score"] for example in query["helpful"]] == pytest.approx(scores.tolist())
        assert [example["row"] - 1 for example in query["helpful"]] == helpful.tolist()
        assert [example["row"] - 1 for example in query["harmful"]] == harmful.tolist()


def test_a_script_with_a_saved_fisher(command, arrays):
    printed = command.json(f"{ARRAYS} --fisher {Path('f.safetensors').resolve()} --top 3 --recheck --seed 3")
    assert_lists(printed, arrays)
    assert all(0 < query["stability"] <= 1 for query in printed["queries"])
    assert printed["settings"]["Fisher"] == "f.safetensors"


def test_the_report_replaces_nothing_unasked(command, arrays):
    Path("notes.html").write_text("mine")
    assert "--overwrite" in command.error(f"{ARRAYS} --report notes.html")
    for name in ("train.npz", "queries.npz", "net.py", "f.safetensors"):
        assert "inputs" in command.error(f"{ARRAYS} --fisher f.safetensors --report {name} --overwrite")
    command(f"{ARRAYS} --report notes.html --overwrite")
    command(f"{ARRAYS} --report notes.html")


def test_a_table_has_its_lines_and_its_text_stays_text(command):
    tiny.save("m", "BertForSequenceClassification")
    Path("train.csv").write_text('text,label\n"a\nb",0\n,1\nc <b>\x9b,1\nb b a,0\n')
    Path("queries.csv").write_text("text,label\nc <b>\x9b,1\n")
    line = "influence m train.csv queries.csv --batch-size 2"
    (query,) = command.json(line)["queries"]
    listed = {example["row"]: example["text"] for example in query["helpful"] + query["harmful"]}
    assert listed == {2: "a\nb", 5: "c <b>\x9b", 6: "b b a"}
    assert (query["helpful"][0]["row"], query["helpful"][0]["label"]) == (5, "1")

    assert "row 5      [1] c <b>\\x9b" in command(f"{line} --report page.html").stdout
    page = Path("page.html").read_text()
    assert "c &lt;b&gt;" in page
    assert "<b>" not in page


def test_chats_and_windows_are_quoted(command):
    tiny.chat_model("GPT2LMHeadModel")
    chats = [tiny.chat("a", "b"), tiny.chat("c", "c a"), tiny.chat("b", "a")]
    Path("train.jsonl").write_text("\n\n".join(json.dumps({"messages": chat}) for chat in chats))
    Path("queries.jsonl").write_text(json.dumps({"messages": chats[1]}))
    best = command.json("influence m train.jsonl queries.jsonl")["queries"][0]["helpful"][0]
    assert (best["row"], best["text"]) == (3, "user: c\nassistant: c a")

    (query,) = command.json("influence m texts.txt queries.jsonl --pack --max-length 7")["queries"]
    texts = {example["text"] for example in query["helpful"] + query["harmful"]}
    assert texts == {"a b c c a b a"}

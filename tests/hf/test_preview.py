"""``--preview`` shows what a run scores, and needs no weights."""

from pathlib import Path

import pytest
import transformers

from tests.hf.test_chats import write
from tests.hf.tiny import chat, chat_model, save


@pytest.fixture
def folder(command):
    chat_model("GPT2LMHeadModel")
    Path("m/model.safetensors").unlink()


def test_the_first_examples_are_shown_and_all_are_counted(command, folder):
    write(*[{"messages": chat("a", "b c")}] * 4, {"messages": chat("a")})
    before = set(Path().rglob("*"))
    shown = command("fisher m d.jsonl --preview").stdout
    assert shown.count("3 of 7 tokens scored\n[CLS] a [END] [CLS]⟦ b c [END]⟧") == 3
    assert "5 examples: 12 of 31 tokens scored. The longest has 7." in shown
    assert "1 example counted as zero" in shown
    assert set(Path().rglob("*")) == before


def test_json_follows_the_options(command, folder):
    summary = command.json("fisher m texts.txt --preview --max-length 3")
    assert [summary[key] for key in ("examples", "tokens", "scored_tokens", "truncated")] == [3, 8, 5, 1]
    assert summary["first"][1]["pieces"] == [{"text": "c", "scored": False}, {"text": " c a", "scored": True}]


def test_token_ids_without_a_tokenizer(command, folder):
    for path in Path("m").glob("tokenizer*"):
        path.unlink()
    write({"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]})
    assert "5 6⟦ 7⟧" in command("fisher m d.jsonl --preview").stdout


def test_a_masked_language_model_shows_its_masks(command):
    save("m", "BertForMaskedLM")
    assert command("fisher m texts.txt --preview").stdout.count("⟦ [MASK]⟧") == 3


def test_the_datas_text_stays_text(command, folder):
    config = transformers.AutoConfig.from_pretrained("m", vocab_size=384, n_positions=64)
    config.save_pretrained("bytes")
    transformers.ByT5Tokenizer().save_pretrained("bytes")
    write({"text": "a\x1b[2J\r⟧\u202e"})
    assert r"a⟦\x1b[2J\r\u27e7\u202e</s>⟧" in command("fisher bytes d.jsonl --preview").stdout


def test_a_script_has_no_preview(command):
    Path("net.py").write_text("raise SystemExit('It was run.')")
    Path("texts.txt").write_text("a b")
    assert "--preview applies only" in command.error(
        "fisher net.py:Net texts.txt --family categorical --preview"
    )

"""Rows of token ids as trainers save them: packed, padded on either side, and with masks."""

import datasets
import pytest
import transformers

import infometric as im
from tests.hf.test_chats import assert_scored, write
from tests.hf.tiny import EXACT, chat_model

IDS = [5, 6, 7, 7, 5]  # the documents "a b c" and "c a"
ROWS = {
    "position_ids": {"input_ids": IDS, "position_ids": [0, 1, 2, 0, 1]},
    "positions-from-2": {"input_ids": IDS, "position_ids": [2, 3, 4, 2, 3]},
    "seq_lengths": {"input_ids": IDS, "seq_lengths": [3, 2]},
    "cu_seqlens": {"input_ids": IDS, "cu_seqlens": [0, 3, 5]},
    "seq_idx": {"input_ids": IDS, "seq_idx": [0, 0, 0, 1, 1]},
    "numbered-mask": {"input_ids": [*IDS, 0], "attention_mask": [1, 1, 1, 2, 2, 0]},
    "numbered-mask-and-text": {"text": "a b c c a", "input_ids": IDS, "attention_mask": [1, 1, 1, 2, 2]},
    "padded-seq_idx": {"input_ids": [*IDS, 0, 0], "seq_idx": [0, 0, 0, 1, 1, -1, -1]},
    "padded-positions": {"input_ids": [*IDS, 0, 0], "position_ids": [0, 1, 2, 0, 1, 0, 0]},
    "padded-lengths": {"input_ids": [*IDS, 0, 0], "seq_lengths": [3, 2, 0]},
    "left-padded-positions": {
        "input_ids": [0, 0, *IDS],
        "attention_mask": [0, 0, 1, 1, 1, 1, 1],
        "position_ids": [1, 1, 0, 1, 2, 0, 1],
    },
    "left-padded-lengths": {
        "input_ids": [0, *IDS],
        "attention_mask": [0, 1, 1, 1, 1, 1],
        "seq_lengths": [3, 2],
    },
}


@pytest.fixture
def tokenizer():
    return transformers.ByT5Tokenizer()


def documents(row, tokenizer):
    batches = im.text_batches([row], tokenizer, batch_size=1)
    return [(batch["input_ids"][0].tolist(), batch["labels"][0].tolist()) for batch in batches]


@pytest.mark.parametrize("name", ROWS)
def test_each_document_of_a_row_is_an_example(name, tokenizer):
    assert documents(ROWS[name], tokenizer) == [([5, 6, 7], [5, 6, 7]), ([7, 5], [7, 5])]


@pytest.mark.parametrize(
    "scoring",
    [
        {"labels": [-100, -100, 7, -100, 5]},
        {"shift_labels": [-100, 7, -100, 5, -100]},
        {"completion_mask": [0, 0, 1, 0, 1]},
        {"assistant_masks": [False, False, True, False, True]},
    ],
    ids=lambda scoring: next(iter(scoring)),
)
def test_masks_are_cut_with_their_documents(scoring, tokenizer):
    row = datasets.Dataset.from_list([ROWS["seq_lengths"] | scoring])[0]
    assert documents(row, tokenizer) == [([5, 6, 7], [-100, -100, 7]), ([7, 5], [-100, 5])]


def test_a_left_padded_row_with_its_positions_is_one_document(tokenizer):
    row = {"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1], "position_ids": [0, 0, 0, 1]}
    assert documents(row, tokenizer) == [([5, 6], [5, 6])]


@pytest.mark.parametrize("lengths", [[3, 3], [1, 2], [6, -1]])
def test_lengths_that_do_not_add_up_are_refused(lengths, tokenizer):
    with pytest.raises(im.DataError, match="row 1: there are 5 token ids, but the lengths in 'seq_lengths'"):
        documents({"input_ids": IDS, "seq_lengths": lengths}, tokenizer)


def test_the_fisher_is_that_of_the_documents_apart(command):
    model = chat_model("GPT2LMHeadModel")  # which takes 8 tokens, and so not the first row whole
    write({"input_ids": IDS * 2, "seq_lengths": [3, 2, 3, 2]}, ROWS["left-padded-positions"])
    assert "Rows are packed" in command(f"fisher m d.jsonl {EXACT}").stderr
    assert_scored(model, *["a b* c*", "c a*"] * 3)


def test_a_trainers_masks_win_over_a_text_beside_them(tokenizer):
    row = {"text": "a b c", "input_ids": [5, 6, 7], "completion_mask": [0, 0, 1], "seq_lengths": 3}
    assert documents(row, tokenizer) == [([5, 6, 7], [-100, -100, 7])]


@pytest.mark.parametrize(
    ("key", "telling", "idle", "known"),
    [
        ("loss_mask", [0, 0, 1, 1, 1], [1] * 5, "completion_mask"),
        ("segment_ids", [1, 1, 1, 2, 2], [1] * 5, "seq_idx"),
        ("seq_lens", [3, 2], [5], "seq_lengths"),
        ("cu_seq_lens", [0, 3, 5], [0, 5], "cu_seqlens"),
    ],
)
def test_a_column_of_unclear_meaning_is_refused_if_it_matters(key, telling, idle, known, tokenizer):
    with pytest.raises(im.DataError, match=f"not clear what '{key}' means.*rename it to '{known}'"):
        documents({"input_ids": IDS, key: telling}, tokenizer)
    whole = documents({"input_ids": IDS}, tokenizer)
    assert documents({"input_ids": IDS, key: idle}, tokenizer) == whole
    assert documents({"input_ids": IDS, key: telling, known: telling}, tokenizer) != whole

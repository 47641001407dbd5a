"""Data in memory gives the same records as the file that holds it."""

import copy
import itertools
import json
import subprocess
import sys

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch

from infometric.core.errors import ArgumentError, DataError
from infometric.data.columns import ReadOptions
from infometric.data.opening import open_data, replayable

ASKED = {"role": "user", "content": "Who is it"}
ANSWER = {"role": "assistant", "content": "It is me"}


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


RECORDS = {
    "texts": [
        {"text": "Cafe\u0301 noir", "label": 1},
        {"text": "", "label": 0},
        {"text": " b c", "label": 0},
    ],
    "instructions": [
        {"instruction": "Say it", "output": "So it is"},
        {"instruction": "Say it", "input": "in French", "output": "C'est ainsi", "system": "Be kind"},
    ],
    "chats": [
        {"messages": [ASKED, calling(city="Oslo"), ANSWER | {"weight": 0}]},
        {"messages": [ASKED, calling(day=3), ANSWER]},
    ],
    "token ids": [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"input_ids": [8], "labels": [8]}],
}


def as_dataset(records):
    return datasets.Dataset(pa.Table.from_struct_array(pa.array(records)))  # with the keys of every row


class MapStyle(torch.utils.data.Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index % len(self.records)]


CONTAINERS = {
    "list": list,
    "generator": lambda records: (record for record in records),
    "torch Dataset": MapStyle,
    "Dataset": as_dataset,
    "Dataset of arrays": lambda records: as_dataset(records).with_format("numpy"),
    "Dataset of tensors": lambda records: as_dataset(records).with_format("torch"),
    "IterableDataset": lambda records: as_dataset(records).to_iterable_dataset(),
}


def save_jsonl(tmp_path, records):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def assert_same(data, expected):
    assert list(data) == list(data) == list(expected)
    assert (data.count, data.digest) == (expected.count, expected.digest)
    assert (data.reader.kind, data.reader.remarks) == (expected.reader.kind, expected.reader.remarks)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", RECORDS)
def test_records_read_like_a_jsonl_file(tmp_path, name, container):
    records = RECORDS[name]
    wanted = ReadOptions(labelled=name == "texts")
    assert_same(
        open_data(CONTAINERS[container](records), wanted), open_data(save_jsonl(tmp_path, records), wanted)
    )


def test_bare_chats_and_token_ids(tmp_path):
    chats = [record["messages"] for record in RECORDS["chats"]]
    expected = open_data(save_jsonl(tmp_path, chats))
    assert_same(open_data([tuple(chat) for chat in chats]), expected)
    assert_same(open_data(as_dataset(RECORDS["chats"])["messages"]), expected)

    ids = [[1, 2, 3], [4, 5, 6]]
    expected = open_data(save_jsonl(tmp_path, ids))
    for data in (ids, np.array(ids), torch.tensor(ids)):
        assert_same(open_data(data), expected)


@pytest.mark.parametrize("running", [False, True])
def test_strings_read_like_a_txt_file(tmp_path, running):
    strings = ["\ufeff = Title = ", "", "Cafe\u0301 noir", *["some words, " * 900] * 15, "end"]
    path = tmp_path / "a.txt"
    path.write_text("\n".join(strings), encoding="utf-8")
    wanted = ReadOptions(pack=running)
    expected = open_data(str(path), wanted)
    assert expected.count > 1

    column = datasets.Dataset.from_dict({"text": [text or None for text in strings]})["text"]
    for data in (strings, iter(strings), np.array(strings), column):
        assert_same(open_data(data, wanted), expected)

    with path.open(encoding="utf-8") as file:
        data = open_data(file, wanted)
    assert_same(data, expected)


def test_a_string_with_line_breaks_is_one_example():
    assert [record.value for record in open_data(["one\ntwo\n", "three"])] == [("one\ntwo",), ("three",)]


def test_a_row_without_a_text_is_left_out():
    data = open_data(as_dataset([{"text": "a b"}, {"n": 1}, {"text": "c d"}]))
    assert [record.row for record in data] == [1, 3]
    assert "1 row" in data.reader.remarks["empty"]


def test_the_users_objects_are_neither_changed_nor_stripped_of_none():
    call = {"name": "f", "arguments": '{"x": 1}', "description": None}
    chats = [[ASKED, {"role": "assistant", "tool_calls": [call], "weight": 1}]]
    before = copy.deepcopy(chats)
    [record] = open_data(chats)
    assert record.value.messages[1]["tool_calls"][0]["function"] == call | {"arguments": {"x": 1}}
    assert chats == before


def test_an_endless_generator_that_reuses_its_record():
    def generate():
        record = {}
        for number in itertools.count():
            record["text"] = f"line number {number}"
            yield record

    assert [record.value for record in open_data(generate(), limit=2)] == [
        ("line number 0",),
        ("line number 1",),
    ]


def test_an_iterator_can_be_opened_twice_once_it_is_wrapped():
    data = replayable(iter([{"prompt": "Is it", "completion": "yes"}]))
    assert open_data(data).reader.kind == "chats"
    assert [record.value for record in open_data(data, ReadOptions(infer_answer_column=False))] == [
        ("Is it",)
    ]


def test_a_list_is_not_copied_and_is_noticed_to_shrink():
    strings = ["one", "two"]
    data = open_data(strings)
    strings.pop()
    with pytest.raises(DataError, match="has changed"):
        list(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "^data: there are no examples"),
        (["a b", {"text": "c d"}], "^data, row 2: this item is of the type dict"),
        (["a b", float("nan")], "^data, row 2: this item is of the type float"),
        (["a b", "\ud83d"], "^data, row 2: the text holds half"),
        ([{"text": "a b"}, {"id": 1}], "^data, row 2: the record has no key 'text'"),
        ([[ASKED], [{"from": "Bob", "value": "Hi"}]], "^data, row 2: a message has the role 'Bob'"),
        ([("a text", 1)], "^data, row 1: .* Name its parts"),
        ([{"a": "b c", "d": "e f"}], "Choose with text_column, and .* with answer_column"),
        ("Just one text. " * 100, "no such file or folder. Put a single text in a list"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_faulty_items_are_named(data, message):
    with pytest.raises(DataError, match=message):
        open_data(data)


def test_what_would_be_misread_is_refused_with_a_remedy():
    dataset = as_dataset(RECORDS["texts"])
    remedies = [
        (datasets.DatasetDict(train=dataset), r"data\['train'\]"),
        (datasets.IterableDatasetDict(train=dataset.to_iterable_dataset()), r"data\['train'\]"),
        (dataset.to_dict(), "from_dict"),
        (dataset.to_pandas(), "to_dict"),
        (pa.Table.from_pylist(RECORDS["texts"]), "to_pylist"),
        ({"a b", "c d"}, "Pass a list"),
        ([ASKED, ANSWER], r"pass \[data\]"),
        ([__file__, __file__], "Pass one path"),
        (b"a b", "Give a path"),
        (None, "Give a path"),
    ]
    for data, remedy in remedies:
        with pytest.raises(ArgumentError, match=remedy):
            open_data(data)

    for table_format in ("pandas", "arrow"):
        with pytest.raises(DataError, match=r"with_format\(None\)"):
            open_data(dataset.with_format(table_format))


def test_what_only_resembles_such_a_mistake_is_read():
    assert open_data([ASKED, ANSWER], ReadOptions(text_columns=("content",))).count == 2
    assert open_data([__file__, "a b"]).count == 2
    assert open_data({"a b": 1, "c d": 2}.keys()).count == 2


def test_options_that_do_not_apply_are_refused():
    with pytest.raises(ArgumentError, match="encoding is for files"):
        open_data(["a b"], encoding="cp1252")
    with pytest.raises(ArgumentError, match="no_header is for files"):
        open_data(["a b"], header=False)
    with pytest.raises(DataError, match="plain text has no columns"):
        open_data(["a b"], ReadOptions(text_columns=("text",)))


def test_reading_imports_neither_torch_nor_datasets():
    program = (
        "import sys; from infometric.data.opening import open_data; open_data([{'text': 'a b'}]); "
        "assert not {'torch', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

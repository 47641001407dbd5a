import csv
import gzip
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infometric.core.errors import DataError
from infometric.data import json_files
from infometric.data.columns import ReadOptions
from infometric.data.opening import open_data

TEXTS = [{"text": "Café [au] lait", "url": "x"}, {"text": 'He said "no", twice', "url": "y"}]
PAIRS = [{"instruction": "Say it", "input": extra, "output": "So it is"} for extra in ("", "in French")]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def spoken(speaker, value):
    return {"from": speaker, "value": value}


SYSTEM, ASKED, ANSWER = turn("system", "Be kind"), turn("user", "Who is it"), turn("assistant", "It is me")
CHATS = [{"id": 1, "messages": [SYSTEM, ASKED, ANSWER]}, {"id": 2, "messages": [ASKED, ANSWER]}]
SHARED = [spoken("human", "Who is it"), spoken("gpt", "It is me")]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def stream(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(records)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.jsonl", '{"input_ids": [5.0, 1200.0], "labels": ["-100", "7"]}'),
        ("d.csv", 'input_ids,labels\n"[5, 1200]",[-100    7]'),
    ],
)
def test_token_ids_as_pandas_writes_them(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert [record.value for record in open_data(path)] == [{"input_ids": [5, 1200], "labels": [-100, 7]}]
    path.write_text(content.replace("1200", "... 1200" if "csv" in name else "0.5, 1200"))
    with pytest.raises(DataError, match="'input_ids' is not a list of whole numbers"):
        open_data(path)


def test_a_long_record_of_escapes_is_refused_for_its_length(tmp_path):
    (path := tmp_path / "d.json").write_text(json.dumps({"text": "é" * 400_000}))
    with pytest.raises(DataError, match="longer than the limit"):
        open_data(path)


def parquet(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    pa.parquet.write_table(pa.Table.from_pylist(records), path, row_group_size=1)


def dataset(path, records):
    """As save_to_disk() leaves it, after a map()."""
    names = [f"data-0000{n}-of-00002.arrow" for n in range(2)]
    for name, record in zip([*names, "cache-1.arrow"], [*records, records[0]], strict=True):
        stream(path / name, [record])
    (path / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))


def splits(path, records):
    dataset(path / "train", records)
    dataset(path / "test", records[::-1])
    (path / "dataset_dict.json").write_text('{"splits": ["test", "train"]}')


def shards(path, records):
    for name, record in zip(["train-0", "train-1", "test-0"], [*records, records[0]], strict=True):
        parquet(path / "data" / f"{name}.parquet", [record])
    (path / "README.md").write_text("A data set")


def table(path, records):
    with path.open("w", newline="", encoding="utf-8") as file:
        cells = (
            [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in records
        )
        csv.writer(file, delimiter=";").writerows([["Our data"], map(str.title, records[0]), *cells])


SAVINGS = {
    "lines.json": lambda path, records: path.write_text(lines(records)),
    "lines.json.gz": lambda path, records: path.write_bytes(gzip.compress(lines(records).encode())),
    "no suffix": lambda path, records: path.write_text(lines(records)),
    "array.json": lambda path, records: path.write_text(json.dumps(records)),
    "array.jsonl": lambda path, records: path.write_text(json.dumps(records) + "\n"),
    "INDENTED.JSON": lambda path, records: path.write_text(json.dumps(records, indent=2), "utf-16"),
    "in a row.json": lambda path, records: path.write_text("".join(json.dumps(r, indent=1) for r in records)),
    "a.parquet": parquet,
    "a.arrow": stream,
    "a.feather": lambda path, records: pa.feather.write_feather(pa.Table.from_pylist(records), path),
    "a.csv": table,
    "dataset": dataset,
    "splits": splits,
    "shards": shards,
}


@pytest.fixture
def read(tmp_path):
    def read(*records, name="a.jsonl", **wanted):
        (tmp_path / name).write_text(records[0] if isinstance(records[0], str) else lines(records))
        return [record.value for record in open_data(tmp_path / name, ReadOptions(**wanted))]

    return read


@pytest.mark.parametrize("name", SAVINGS)
@pytest.mark.parametrize("records", [TEXTS, PAIRS, CHATS])
def test_records_however_they_were_saved(tmp_path, read, name, records):
    SAVINGS[name](tmp_path / name, records)
    found = [record.value for record in open_data(tmp_path / name)]
    assert found == read(*records)
    assert len(found) == 2


@given(
    st.lists(st.text('a[]{},"\\\n ', max_size=9).map("a {}".format), min_size=1), st.sampled_from([None, 1])
)
def test_an_array_is_read_across_its_pieces(tmp_path_factory, texts, indent):
    path = tmp_path_factory.mktemp("array") / "a.json"
    path.write_text(json.dumps([{"text": text} for text in texts], indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "MAX_CHARACTERS", 45)
        patch.setattr("infometric.data.lines.MAX_CHARACTERS", 45)
        assert [record.value[0] for record in open_data(path)] == texts


def typed(role, text):
    return turn(role, [{"type": "text", "value": text}], loss_weight=float(role == "assistant"))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, ASKED, ANSWER], "label": True, "images": []},
        {"conversations": SHARED, "system": "Be kind", "tools": "[]"},
        {"Conversation": [spoken("System", "Be kind"), *SHARED], "source": "Some forum"},
        {
            "conversations": {"from": ["human", "gpt"], "value": ["Who is it", "It is me"]},
            "system": "Be kind",
        },
        {
            "conversations": SHARED[:1],
            "chosen": SHARED[1],
            "rejected": spoken("gpt", "No"),
            "system": "Be kind",
        },
        {"prompt": "Who is it", "messages": [SYSTEM, ASKED, ANSWER], "chosen": [SYSTEM, ASKED, ANSWER]},
        {"prompt": [SYSTEM, ASKED], "completion": [ANSWER]},
        {"chosen": [SYSTEM, ASKED, ANSWER], "rejected": [SYSTEM, ASKED, turn("assistant", "No")]},
        {
            "chosen_messages": [typed(*message.values()) for message in (SYSTEM, ASKED, ANSWER)],
            "rejected_messages": [ASKED],
        },
        {"messages": [SYSTEM, turn("user", [{"type": "text", "text": "Who is it"}]), ANSWER]},
        {"instruction": "Who is it", "input": None, "output": "It is me", "system": "Be kind", "history": []},
        {"system_prompt": "Be kind", "question": "Who is it", "response": "It is me"},
        {"system": "Be kind", "question": "Who is it", "chosen": "It is me", "rejected": "No it is not"},
        [SYSTEM, ASKED, ANSWER],
    ],
)
def test_one_chat_in_many_spellings(read, record):
    chat, _ = read(record, record)
    assert (chat.messages, chat.answers) == ([SYSTEM, ASKED, ANSWER], [2])


def test_which_turns_are_answers(read):
    [alpaca] = read(PAIRS[1] | {"history": [["Who is it", "It is me"]]})
    assert alpaca.messages[:3] == [ASKED, ANSWER, turn("user", "Say it\nin French")]
    assert (alpaca.form, alpaca.answers) == ("instruction", [1, 3])
    assert read({"messages": [ASKED, ANSWER | {"weight": 0}, ASKED, ANSWER]})[0].answers == [3]
    assert read({"prompt": [ASKED, ANSWER, ASKED], "completion": [ANSWER]})[0].answers == [3]
    assert read({"prompt": "It is", "completion": " me"})[0].form == "completion"
    [named] = read({"a": "Who is it", "b": "It is me"}, text_columns=("a",), answer_column="B")
    assert named.messages == [ASKED, ANSWER]


def test_calls_of_tools(read):
    call, tool = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "description": "Does it"}
    wrapped = {"type": "function", "function": call | {"arguments": '{"x": 1}'}}
    parts = [{"type": "text", "value": "Who is it"}, {"type": "tools", "value": json.dumps([tool])}]
    chats = read(
        {
            "messages": [SHARED[0], spoken("function_call", json.dumps(call)), spoken("observation", "2")],
            "tools": json.dumps([tool]),
        },
        {
            "messages": [ASKED, turn("assistant", None, tool_calls=[wrapped]), turn("tool", "2")],
            "tools": [tool],
        },
        {
            "messages": [
                turn("user", parts),
                turn("assistant", [{"type": "tool_call", "value": json.dumps(call)}]),
                turn("tool", "2"),
            ]
        },
    )
    calling = turn("assistant", "", tool_calls=[{"type": "function", "function": call}])
    for chat in chats:
        assert chat.messages == [ASKED, calling, turn("tool", "2")]
        assert chat.tools == [{"type": "function", "function": tool}]


@pytest.mark.parametrize(
    ("record", "wanted", "expected"),
    [
        ({"text": "a b", "conversations": SHARED, "input_ids": [1]}, {}, ("a b",)),
        ({"question": "Is it", "answer": "yes"}, {}, ("Is it",)),
        ({"prompt": "Is it", "completion": "yes"}, {"infer_answer_column": False}, ("Is it",)),
        (
            {"prompt": "Is it", "completion": "yes"},
            {"text_columns": ("prompt", "completion")},
            ("Is it", "yes"),
        ),
        ({"system": "Be kind", "text": "a b"}, {}, ("a b",)),
        ({"title": "A b", "context": "c d", "question": "e f", "answers": {}}, {}, ("e f", "c d")),
        ({"translation": {"de": "a b", "en": "c d"}}, {"text_columns": ("en", "de")}, ("c d", "a b")),
        ({"input_ids": [1, 2], "labels": [-100, 2], "n": 1}, {}, {"input_ids": [1, 2], "labels": [-100, 2]}),
        ({"text": "a b", "encoded": [1, 2]}, {"text_columns": ("encoded",)}, {"input_ids": [1, 2]}),
        ([1, 2], {}, {"input_ids": [1, 2]}),
    ],
)
def test_records_that_are_no_chats(read, record, wanted, expected):
    assert read(record, record, **wanted) == [expected] * 2


@pytest.mark.parametrize("name", ["wiki.test.raw", "a.md", "text8", "a.TEXT"])
def test_plain_text_under_other_names(read, name):
    assert read(" = One = \n\n[two] {2}\n", name=name) == [("= One =",), ("[two] {2}",)]


def test_running_text_is_whole_and_cut_between_words(read):
    text = " = Title = \n\n" + "some words, " * 100_000 + "\nend"
    pieces = [piece for (piece,) in read(text, name="a.txt", pack=True)]
    assert "".join(pieces) == text
    assert len(pieces) > 1
    assert all(piece.startswith(" words") for piece in pieces[1:])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"},\n{"text": "b"}', "array is never closed"),
        ('[{"text": "a"},\n\n{"text": b}]', r"row 2: not valid JSON \(Expecting value, on line 3\)"),
        ('[{"text": "a"}, {"text": "b', "row 2: not valid JSON"),
        pytest.param(json.dumps(["a b", "x" * 1_000_001]), "row 2: the record is longer", id="long"),
        pytest.param(json.dumps(["a b", "x" * 4_000_000]), "row 2: the record is longer", id="longer"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[]", "no examples"),
        (json.dumps({"data": TEXTS}), "save that list alone"),
        (lines([{"system": "Be kind", "id": 1}]), "none of the columns"),
        (lines([CHATS[0] | {"images": ["1.jpg"]}]), "row 1: the record has 'images'. Only text"),
        (lines([{"messages": [turn("user", [{"type": "image_url"}])]}]), "the type 'image url'. Only text"),
        (lines([CHATS[0], {"messages": [spoken("Bob", "Hi")]}]), "row 2: a message has the role 'Bob'"),
        (lines([CHATS[0], {"messages": ["Hi"]}]), "row 2: a message is not an object"),
        (lines([CHATS[0], {"messages": "Hi"}]), "row 2: 'messages' is not a list of messages"),
        (lines([CHATS[0], {"id": 2}]), "row 2: the record has no key 'messages'"),
        (lines([{"messages": str([ASKED])}]), "not valid JSON. Write it with json.dumps"),
        (lines([{"a": [ASKED], "b": [ASKED]}]), "the chat could be in"),
        (lines([PAIRS[0] | {"history": ["a"]}]), "'history' is not a list of pairs"),
        (lines([{"input_ids": [1]}, {"input_ids": [1.5]}]), "row 2: 'input_ids' is not a list of whole"),
        (lines([{"input_ids": [1, 2], "attention_mask": [1]}]), "2 token ids, but 'attention_mask' has 1"),
    ],
)
def test_broken_records_get_one_line(read, content, message):
    with pytest.raises(DataError, match=rf"^\S*a\.json[^\n]*{message}[^\n]*$"):
        read(content, name="a.json")


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    SAVINGS[name](path := tmp_path / name, TEXTS)
    whole = path.read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(DataError, match=name):
            open_data(path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000-of-00003", "train-00002-of-00003"], "2 of 3 shards, and number 1 is missing"),
        (["train-00000-of-00002-3fa9"], "number 1 is missing"),
        (["data-00001-of-00002"], "number 0 is missing"),
        (["en-train-0-of-1", "de-train-1-of-3", "de-train-3-of-3"], "number 2 is missing"),
        (["0000", "0002"], "number 1 is missing"),
        (["shard_1", "shard_3"], "number 2 is missing"),
        (["part-00000.snappy", "part-00002.snappy"], "number 1 is missing"),
        (["part1", "part2"], None),
        (["data-2019", "data-2021"], None),
        (["train-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"], "several versions"),
        (["train-1-of-2", "train-2-of-2"], None),
        (["train-0-of-2", "train-1-of-2", "test-0-of-9"], None),
        (["news-2019", "news-2021"], None),
    ],
)
def test_a_missing_shard_is_refused(tmp_path, names, message):
    for name in names:
        parquet(tmp_path / f"{name}.parquet", TEXTS)
    if message is None:
        assert open_data(tmp_path).count == 4
    else:
        with pytest.raises(DataError, match=message):
            open_data(tmp_path, limit=1)
    assert open_data(tmp_path / f"{names[0]}.parquet").count == 2


def test_a_listed_shard_must_be_there_and_a_folder_of_texts_is_explained(tmp_path):
    dataset(tmp_path / "saved", TEXTS)
    (tmp_path / "saved/data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"00001-of-00002\.arrow is missing"):
        open_data(tmp_path / "saved", limit=1)
    (tmp_path / "a.txt").write_text("a b")
    with pytest.raises(DataError, match="For text files, name one of them"):
        open_data(tmp_path)


def test_the_split_is_named_or_asked_for(tmp_path):
    splits(tmp_path, TEXTS)
    assert "'train' was read" in open_data(tmp_path).reader.remarks["split"]
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["test", "dev"]}')
    with pytest.raises(DataError, match="Name the folder or file of one"):
        open_data(tmp_path)


@pytest.mark.parametrize("key", ["sys_prompt", "System Instruction"])
def test_a_system_prompt_beside_the_messages_joins_them(read, key):
    assert read({key: "Be kind", "messages": [ASKED, ANSWER]}) == read(CHATS[0])


def test_the_messages_of_one_chat_are_not_taken_for_texts(read):
    with pytest.raises(DataError, match="each record is one message"):
        read(SYSTEM, ASKED, ANSWER)
    assert read(SYSTEM, ASKED, text_columns=("content",)) == [("Be kind",), ("Who is it",)]


@pytest.mark.parametrize("early", [{}, {"input": None}])
def test_an_input_that_only_a_late_record_has(read, early):
    records = [{"instruction": "Say it", "output": "So it is"} | early] * 200
    assert read(*records, PAIRS[1])[-2:] == read(*PAIRS)


def test_parts_of_input_and_output_text(read):
    asked = turn("user", [{"type": "input_text", "text": "Who is it"}])
    answer = turn("assistant", [{"type": "output_text", "text": "It is me"}])
    assert read({"messages": [asked, answer]}) == read(CHATS[1])


def test_a_trainers_mask_wins_over_the_text_beside_it(read):
    ids = {"input_ids": [1, 2], "labels": [-100, 2]}
    assert read({"text": "a b", **ids}) == [ids]


def test_parquet_gives_no_call_the_arguments_of_another(tmp_path, read):
    calls = [{"function": {"name": "f", "arguments": given}} for given in ({"city": "Oslo"}, {"day": 3})]
    records = [{"messages": [ASKED, turn("assistant", "", tool_calls=[call])]} for call in calls]
    parquet(tmp_path / "a.parquet", records)
    assert [record.value for record in open_data(tmp_path / "a.parquet")] == read(*records)

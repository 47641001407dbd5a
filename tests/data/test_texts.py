import csv
import gzip
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infometric.core.errors import ArgumentError, DataError
from infometric.data.columns import ReadOptions
from infometric.data.normalization import to_nfc
from infometric.data.opening import open_data
from infometric.data.records import MAX_CHARACTERS

TEXTS = ["A charming, clever film.", "Café au lait; naïve but “fine”.", 'He said "no" twice', "It costs €5"]


def table(delimiter=",", header=("id", "text", "label"), texts=TEXTS, **options):
    out = io.StringIO()
    rows = [[number, text, "good"] for number, text in enumerate(texts)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


CLEAN = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "a.jsonl": "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS),
    "a.csv": table(),
    "a.tsv": table("\t"),
}
SAVINGS = {
    "utf-8": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32-be": lambda text: ("\ufeff" + text).encode("utf-32-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "separate accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
}


@pytest.fixture
def opened(tmp_path):
    def opened(name, content, *columns, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_data(tmp_path / name, ReadOptions(columns), **options)

    return opened


def texts(data):
    return [text for record in data for text in record.value]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", CLEAN)
def test_however_it_was_saved(opened, name, saving):
    data = opened(name, SAVINGS[saving](CLEAN[name]))
    assert texts(data) == texts(data) == TEXTS
    assert data.digest == opened("clean.txt", CLEAN["a.txt"]).digest


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", CLEAN)
def test_an_encoding_without_a_mark_must_be_named(opened, name, encoding):
    content = CLEAN[name].encode(encoding)
    with pytest.raises(DataError, match=r'row \d: .*such as encoding="'):
        opened(name, content)

    data = opened(name, content, encoding=encoding)
    assert texts(data) == TEXTS
    assert data.digest == opened("clean.txt", CLEAN["a.txt"]).digest


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("column", ["text", "TEXT", " Text ", "remark", "Review Text"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "title", ["", "Reviews\n", "Reviews of May, by date\n\n", "Export{0}{0}\n{0}{0}\n", "sep={0}\n"]
)
def test_a_table_however_it_is_laid_out(opened, title, delimiter, column, named):
    content = title.format(delimiter) + table(delimiter, ("ID", column, "Label"))
    assert texts(opened("A.CSV", content, *[column.strip().lower()] * named)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'text\nwell, well\n"yes, it is"\nno, never\n', ["well, well", "yes, it is", "no, never"]),
        ("a.csv", "Reviews\ntext\ngood film\nbad film\n", ["good film", "bad film"]),
        ("a.csv", "Report, March\ntext,label\ngood film,a\n", ["good film"]),
        ("a.csv", "id,kind,remark\na1,text,Nice one\na2,text,Bad one\n", ["Nice one", "Bad one"]),
        ("a.csv", ",remark\n0,good film\n1,bad film\n", ["good film", "bad film"]),
        ("a.csv", 'text,n\r\n"two\r\nlines",1\r\n', ["two\nlines"]),
        ("a.csv", "text,n\ngood film,1\ntext,n\nbad film,2,\n", ["good film", "bad film"]),
        ("a.csv", "text\ngood review\nbad film\n", ["good review", "bad film"]),
        ("a.csv", "text,label\ngood film,very positive\n", ["good film"]),
        ("a.csv", "内容,n\n这部电影很好看,1\n", ["这部电影很好看"]),
        ("a.tsv", 'sentence\tn\n"Go" he said\t1\n" open quote\t0\n', ['"Go" he said', '" open quote']),
        ("a.csv", "id,text\n1,good film\nID,Text\n2,bad film\n", ["good film", "bad film"]),
        ("a.csv", "text\ngood film\ntext\nbad film\n", ["good film", "bad film"]),
        ("a.csv", "Report:,Reviews,Date:,today\nid,text\n1,good film\n", ["good film"]),
        ("a.csv", "Reviews;\nid;remark\n1;good film\n2;bad film\n", ["good film", "bad film"]),
        ("a.csv", "Our reviews, May;\nid;remark\n1;good film\n2;bad film\n", ["good film", "bad film"]),
        ("a.csv", "Export,,\ntext,,\ngood film,,\nbad film,,\n", ["good film", "bad film"]),
        ("a.csv", "Export,\nreviews,note\ngood film,\nbad film,\n", ["good film", "bad film"]),
        ("a.csv", "Reviews\nwell, well\nso it goes\nno, never\n", ["well, well", "so it goes", "no, never"]),
        ("a.csv", "text,label,label_text\ngood film,1,positive\n", ["good film"]),
        ("a.txt", "one\u2028line\x0cstill\n", ["one\u2028line\x0cstill"]),
        ("a.jsonl", '"bare text"\n" kept as is "\n', ["bare text", " kept as is "]),
        ("a.jsonl", '{"Text": "a b", "url": "x"}\n{"text": "c d"}\n', ["a b", "c d"]),
        ("a.txt.gz", gzip.compress("é b\n".encode(), mtime=0), ["é b"]),
    ],
)
def test_awkward_files(opened, name, content, expected):
    assert texts(opened(name, content)) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (",type,text\n0,image,a car\n1,text,hello\n2,text,bye\n", ["a car", "hello", "bye"]),
        ('id,text\n1,a car\n2,"home | text | about"\n3,bye\n', ["a car", "home | text | about", "bye"]),
        ("text\na car\nsound, text, video\nbye\n", ["a car", "sound, text, video", "bye"]),
    ],
)
def test_a_row_that_holds_the_columns_name_is_not_the_header(opened, content, expected):
    assert texts(opened("a.csv", content, "text")) == expected


def test_an_open_quote_in_a_long_table(opened):
    content = 'id,text\n1,"open\n' + f"2,{'word ' * 200}\n" * 1100
    with pytest.raises(DataError, match=r"row 2: .* close a quote"):
        opened("a.csv", content)
    data = opened("a.tsv", content.replace(",", "\t"))
    assert (data.count, texts(data)[0]) == (1101, '"open')
    assert "read as part of the texts" in data.reader.remarks["quotes"]


def test_quotes_that_may_swallow_rows_of_a_tsv_are_refused(opened):
    with pytest.raises(DataError, match="row 2: quotes join it with the next row"):
        opened("a.tsv", 'id\ttext\n1\t"Stop there\n2\tshe said"\n3\tthe end\n')


@pytest.mark.parametrize(
    "content",
    [
        "ada@example.org,Confidential\nbob@example.org,see you at five\neve@example.org,it came late\n",
        "ham,Ok\nspam,win a prize now\nham,see you at five\n",
        "Hello\nsee you at five\nit came late\n",
        "good review,pos\nbad film,neg\nfine film,pos\n",
        "Thanks,n/a\nsee you at five,3\nit came late,4\n",
        "text,Thanks\ntext,see you at five\nimage,a red car\n",
        "pos,a good film\nneg,comment\npos,a fine film\n",
        "谢谢你的帮助,好\n这部电影很好看,好\n",
        "where is it,question\nit is here,statement\nI see it now,statement\n",
        "answer,I am ill\ngreeting,good day to you\nfarewell,see you soon\n",
        "a3f,I am ill\n17,see you at five\n25,it came late\n",
        "I am ill,unrated\nsee you at five,3\nit came late,4\n",
        "So so,-\nsee you at five,0\nit came late,1\n",
        "No Comment\nsee you at five\nit came late\n",
        pytest.param("Thanks,pos\n" + 15 * "see you at five,pos\nit came late,neg\n", id="a known label"),
        pytest.param("Do come,odd\n" + 15 * "see you at five,pos\nit came late,neg\n", id="a new label"),
    ],
)
def test_a_first_row_that_may_be_data_is_refused_until_the_user_says(opened, content):
    with pytest.raises(DataError, match=r"may be data.* text_column.* no_header=True"):
        opened("a.csv", content)
    rows = content.count("\n")
    assert opened("a.csv", content, "1", header=False).count == rows
    assert opened("a.csv", content, content.splitlines()[0].split(",")[0]).count == rows - 1


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,sentence,label", "{number},{text},{label}"),
        ("Frage;Antwort", "{text};{label}"),
        ("v1,v2", "{label},{text}"),
        ("文本,标签", "{text},{label}"),
        ("No.,Satz", "{number},{text}"),
        ("title,url", "{text},https://example.org/{number}"),
        ("Customer feedback,Stars", "{text},{number}"),
        ("What went wrong,label", "{text},{label}"),
    ],
)
def test_ordinary_headers_need_no_option(opened, header, row):
    expected = [f"see you at {number}" for number in range(30)]
    rows = [
        row.format(number=n, text=text, label="no" if n % 3 else "yes") for n, text in enumerate(expected)
    ]
    assert texts(opened("a.csv", "\n".join([header, *rows]))) == expected


def test_only_a_table_has_a_header(opened):
    with pytest.raises(ArgumentError, match=r"no_header is for \.csv and \.tsv"):
        opened("a.txt", "a b\n", header=False)


@given(
    st.lists(st.text("ab ,;\t|\"'\né", min_size=1).map(lambda text: f"so {text} on"), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, written, delimiter):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_text(table(delimiter, texts=written), encoding="utf-8")
    assert texts(open_data(path)) == written


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title,text\nthe first,a b\n", "row 1: the text could be in 'title', 'text'"),
        ("a.csv", "id,label\n1,good\n", "row 1: none of the columns 'id', 'label' holds text"),
        ("a.csv", "id,text,label\n1,,good\n", "no examples"),
        ("a.csv", "text,Text \na b,c d\n", "row 1: the text could be"),
        ("a.csv", "good film,1\nbad film,0\n", "row 1: this does not look like a header"),
        ("a.csv", "It was great,pos\nIt was dull,neg\n", "row 1: this does not look like a header"),
        ("a.csv", "remark\nwell, well\nno, never\n", "row 2: this does not look like a header"),
        (
            "a.csv",
            "so it goes,pos\ngood review,pos\nbad film,neg\n",
            "row 1: this does not look like a header",
        ),
        ("a.csv", "id,text\n1,a b\n\n2,well, well\n3,c d\n", "row 4: 3 cells for 2 columns"),
        ("a.csv", "Reviews\nid,remark\n1,a b\n2,well, well\n3,c d\n", "row 4: 3 cells for 2 columns"),
        ("a.csv", "id,text,,\n1,a b,,\n2,well, well,\n3,c d,,\n", "row 3: 4 cells for 2 columns"),
        ("a.csv", "Export\nremark\ngood film\n", "row 1: the header could be 'Export' or 'remark'"),
        ("a.csv", "id,text,n\n1,a b,1\n2,cut sh", "row 3: 2 cells for 3 columns"),
        ("a.csv", 'id,text\n1,a b\n2,"open\n3,c d\n', "row 3: a quoted cell is never closed"),
        ("a.csv", "id,text\n", "row 1: there is a header, but no rows"),
        ("a.csv", b"PK\x03\x04 a workbook", "not plain text"),
        ("a.csv", "", "no examples"),
        ("a.txt", " \n\n", "no examples"),
        ("a.txt", "fine\né\n".encode("utf-8-sig") + b"\xe9\n", "row 3: the byte 0xe9 is not valid in utf-8"),
        ("a.txt", "これは日本語です\n".encode("shift_jis"), "row 1: the byte 0x82 is not valid in utf-8"),
        ("a.txt", "a\nbc".encode("utf-16")[:-1], "row 2: the byte 0x63 is not valid in utf-16-le"),
        ("a.txt", "some text\nmore \0 of it, and then some more\n", "row 2: it holds binary data"),
        ("a.txt.gz", gzip.compress(b"text\n", mtime=0)[:-6], "cannot be read"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', "row 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"id": 1}\n', "row 3: the record has no key 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": [1]}\n', "row 2: 'text' is not a string"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "row 1: 'text' holds half"),
        ("a.jsonl", "[1, 2]\n", "row 1: not a JSON object"),
        ("a.xlsx", "", "this kind of file cannot be read"),
    ],
)
def test_a_broken_or_ambiguous_file_gets_one_line(opened, name, content, message):
    with pytest.raises(DataError, match=message) as caught:
        opened(name, content)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.txt", "a b\n{}\n"),
        ("a.jsonl", '"a b"\n"{}"\n'),
        ("a.csv", "text\n{}\n"),
        ("a.tsv", 'text\n"\n{}"\n'),
    ],
)
def test_the_limit_on_a_record(opened, name, template):
    long = "x" * (MAX_CHARACTERS - 3)
    assert texts(opened(name, template.format(long)))[-1] == long
    with pytest.raises(DataError, match=r"row [23]: the record is longer than the limit of 1,000,000"):
        opened(name, template.format(long + "xxxx"))


@given(st.text("ae\u0301\u0316\u0344\u0f73\u0f71\u2260\u0338\u09c7\u09be", min_size=1, max_size=9))
def test_accents_are_composed_as_unicode_says(piece):
    assert to_nfc("a" + piece * 40) == unicodedata.normalize("NFC", "a" + piece * 40)


def test_a_line_of_accents_is_not_sorted_by_insertion(opened):
    found = texts(opened("a.txt", "a" + "\u0301" * 100_000 + "\u0316" * 100_000))
    assert found == ["á" + "\u0316" * 100_000 + "\u0301" * 99_999]


def test_endless_blank_lines_are_refused(opened, monkeypatch):
    monkeypatch.setattr("infometric.data.lines.MAX_BLANK_LINES", 3)
    assert opened("a.txt", "a\n\n\n\n" * 2).count == 2
    with pytest.raises(DataError, match="row 2: over 3 blank lines"):
        opened("a.txt", "a\n\n\n\n\nb")


def test_options_settle_what_is_ambiguous(opened):
    assert texts(opened("a.csv", "title,text\na b,c d\n", "TEXT", "title")) == ["c d", "a b"]
    assert texts(opened("a.csv", "a b;1\nc, d;0\n", header=False)) == ["a b", "c, d"]
    assert texts(opened("a.csv", "a b,c d\n", "2", header=False)) == ["c d"]
    assert texts(opened("a.csv", "remark\nwell, well\nno, never\n", "remark")) == ["well, well", "no, never"]
    assert texts(opened("a.txt", "Привет".encode("cp1251"), encoding="cp1251")) == ["Привет"]
    with pytest.raises(DataError, match=r"no column is named 'txt'\. There are 'id', 'text', 'label'"):
        opened("a.csv", table(), "txt")


def test_what_was_inferred_or_left_out_is_said(opened):
    data = opened("a.csv", "Title\nid,text\n1,café noir\n2,\n3,\n")
    said = " ".join(data.reader.remarks.values())
    assert all(part in said for part in ("column 'text'", "above it: 1 row", "no text: 2 rows"))


def test_a_limit_reads_no_further_and_a_file_that_shrinks_is_noticed(opened):
    data = opened("a.txt", "first line of it\nsecond\nthird \0\n", limit=2)
    assert texts(data) == ["first line of it", "second"]
    data.reader.path.write_text("first\n")
    with pytest.raises(DataError, match="has changed"):
        texts(data)

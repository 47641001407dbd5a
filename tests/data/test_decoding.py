"""Bytes are decoded by their mark, or the named encoding, or as UTF-8, and anything else is refused."""

# ruff: noqa: RUF001

import encodings.aliases
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infometric.core.errors import ArgumentError, DataError
from infometric.data import decoding, lines
from infometric.data.lines import TextFile
from infometric.data.opening import open_data

BLOCK = decoding._BLOCK_BYTES


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None, name="a.txt"):
        (tmp_path / name).write_bytes(content)
        return [text for record in open_data(tmp_path / name, encoding=encoding) for text in record.value]

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Příliš žluťoučký kůň úpěl ďábelské ódy", "iso8859_2"),
        ("To je dobrý film, říká", "cp1250"),
        ("Pijamalı hasta yağız şoföre çabucak güvendi", "cp1254"),
        ("Привет мир", "cp1251"),
        ("Привет мир", "koi8-r"),
        ("これは日本語です", "shift_jis"),
        ("schön, viel Spaß…, CAFÉ”, thé\xa0»", "cp1252"),
        ("It costs €5", "cp1252"),
        ("£3 each", "cp1252"),
        ("Ça a été déçu", "cp1252"),
        ("iPhone macOS eBay ±5 °C", "cp1252"),
    ],
)
def test_a_code_page_is_refused_until_it_is_named(read, text, encoding):
    written = ["plain", text]
    content = "\n".join(written)
    with pytest.raises(DataError, match=r'row 2: the byte 0x.. is not valid in utf-8\. .*encoding="cp1252"'):
        read(content.encode(encoding))
    assert read(content.encode(encoding), encoding) == written
    assert read(content.encode()) == written


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Le café est très bon.\n".encode() * 20 + b"\xa0", "row 21: the byte 0xa0"),
        (b"caf\xe9\n" + "café\n".encode(), "row 1: the byte 0xe9"),
        ("fine\nalso é\n".encode() + b"bad \xe9\n", "row 3: the byte 0xe9"),
        ("fine\ncut sh€".encode()[:-1], "row 2: the byte 0xe2"),
    ],
)
def test_utf8_with_one_invalid_byte_is_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding", "invalid"),
    [
        ("", "utf-8", b"\xe9"),
        ("\ufeff", "utf-8", b"\xe9"),
        ("\ufeff", "utf-16-le", b"\x00\xd8"),
        ("\ufeff", "utf-16-be", b"\xdc\x00"),
        ("\ufeff", "utf-32-le", b"\xff\xff\xff\xff"),
        ("", "cp1252", b"\x81"),
        ("", "shift_jis", b"\xff"),
    ],
)
def test_the_row_of_an_invalid_byte_far_into_a_file(read, mark, encoding, invalid, line_end):
    line = f"it is 5° warmer{line_end}"
    content = (mark + line * 5000).encode(encoding) + invalid + (line * 10).encode(encoding)
    with pytest.raises(DataError, match=f"row 5001: the byte 0x.. is not valid in {encoding}"):
        read(gzip.compress(content), None if mark else encoding, name="a.txt.gz")


@given(st.text("aé😊\n\r", max_size=30), st.sampled_from(["utf-8", "utf-16", "utf-32"]), st.integers(1, 9))
def test_lines_and_rows_do_not_depend_on_where_blocks_end(tmp_path_factory, text, encoding, block_bytes):
    path = tmp_path_factory.getbasetemp() / "blocks.txt"
    expected = io.StringIO(text, newline=None).readlines()
    invalid_row = "".join(expected).count("\n") + 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_BLOCK_BYTES", block_bytes)
        path.write_bytes(text.encode(encoding))
        assert list(TextFile(path)) == list(enumerate(expected, start=1))

        path.write_bytes(text.encode(encoding) + b"\xdc" * 4)
        with pytest.raises(DataError, match=f"row {invalid_row}: the byte 0xdc"):
            list(TextFile(path))


def test_the_pieces_of_a_long_line_share_its_number(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_CHARACTERS", 2)
    (tmp_path / "a.txt").write_text("abcdefghi\nj\n")
    assert list(TextFile(tmp_path / "a.txt").pieces()) == [(1, "abcd"), (1, "efgh"), (1, "i\n"), (2, "j\n")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("shift", range(-4, 2))
def test_the_first_accent_comes_late(read, encoding, shift):
    written = ["plain old words"] * (4 * BLOCK // 16 - 1) + ["o" * (15 + shift) + "é noir", "the end"]
    assert read(gzip.compress("\n".join(written).encode(encoding)), encoding, name="a.txt.gz") == written


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("shift", range(1, 5))
@pytest.mark.parametrize("line", ["好看" + "😊" * 30, "这部电影很好看" * 9, "Привет" * 9])
def test_a_character_across_the_end_of_a_block(read, encoding, shift, line):
    written = ["a" * shift] + [line] * 1000
    assert read("\n".join(written).encode(encoding)) == written


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["Ver\xadsand\xadkos\xadten", "a\u200bb\u200bc", "I\x92m here", "£5"])
def test_utf8_with_invisible_characters(read, text, encoding):
    assert read((f"{text}\n" * 300).encode(encoding)) == [text] * 300


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("written", [["A plain English line"] * 100, ["Привет"]])
def test_utf16_and_utf32_without_a_mark_are_not_taken_for_utf8(read, written, encoding):
    content = "\n".join(written).encode(encoding)
    with pytest.raises(DataError, match=r'row 1: it holds binary data.* encoding="utf-16-le" or "utf-16-be"'):
        read(content)
    assert read(content, encoding) == written


@pytest.mark.parametrize("named", [None, "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_mark_wins_over_the_option(read, encoding, named):
    assert read("\ufeffCafé 😊\nIt costs €5".encode(encoding), named) == ["Café 😊", "It costs €5"]


def test_the_remedy_fits_how_the_encoding_was_chosen(read):
    with pytest.raises(DataError, match="byte-order mark names that encoding"):
        read("é".encode("utf-8-sig") + b"\xe9", "cp1252")
    with pytest.raises(DataError, match=r"0x81 is not valid in cp1252\. .*name another encoding"):
        read(b"\x81", "cp1252")
    with pytest.raises(DataError, match=r"a\.txt.*(cannot be decoded|not valid in utf-16)"):
        read("no mark".encode("utf-16-le"), "utf-16")


def test_names_mean_what_they_do_in_python(read):
    assert read(b"a\x80b", "latin-1") == ["a\x80b"]  # the web's label would give a euro sign
    assert read(b"plain", "locale") == ["plain"]
    with pytest.raises(DataError, match="not valid in ascii"):
        read(b"caf\xe9", "ascii")

    needs_mark = {"utf_16", "utf_32"}
    names = set(encodings.aliases.aliases.values()) - needs_mark
    checked = 0
    for name in sorted(names):
        try:
            content = "a é ř я 日 z".encode(name, errors="replace")
        except LookupError:  # not a text encoding, or not on this platform
            continue
        assert read(content, name) == [content.decode(name)], name
        checked += 1
    assert checked > 80


@pytest.mark.parametrize("name", ["klingon", "hex", "rot13", "a\0", 1252])
def test_an_unknown_encoding_is_refused(read, name):
    with pytest.raises(ArgumentError, match="is not a text encoding"):
        read(b"plain", name)

"""A data set's name on the Hub. `datasets` reads a local folder in the Hub's place."""

import json
from pathlib import Path

import datasets
import pytest

from infometric.core.errors import DataError
from infometric.hf.options import DataOptions

CARD = """---
configs:
- {config_name: en, default: true, data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]}
- {config_name: de, data_files: [{split: dev, path: c.jsonl}, {split: test, path: b.jsonl}]}
---
"""


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Whether each request was for a stream."""
    (repository := tmp_path / "hub/acme/news").mkdir(parents=True)
    (repository / "README.md").write_text(CARD)
    for name in "abc":
        lines = [json.dumps({"id": row, "text": f"{name} {row}"}) for row in range(3)]
        (repository / f"{name}.jsonl").write_text("\n".join(lines))

    requests = []
    load_dataset = datasets.load_dataset

    def load_locally(name, config, **options):
        requests.append(options["streaming"])
        return load_dataset(str(tmp_path / "hub" / name), config, cache_dir=tmp_path / "cache", **options)

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)
    return requests


@pytest.mark.parametrize(
    ("name", "limit", "expected", "streamed"),
    [
        ("acme/news", None, ["a 0", "a 1", "a 2"], False),
        ("acme/news::test", 2, ["b 0", "b 1"], True),
        ("acme/news:de:dev[1:]", 1, ["c 1"], False),
    ],
)
def test_a_name_gives_the_rows_of_one_split(requests, name, limit, expected, streamed):
    data = DataOptions(name, max_examples=limit).open()
    for _ in range(2):
        assert [record.value[0] for record in data] == expected
    assert requests == [streamed]


def test_mistakes_in_a_name(requests):
    for name, message in {
        "acme/news:de": "Name one, as in acme/news:de:dev",
        "acme/news:fr": "'fr' not found.* owner/name:config",
        "acme/olds": "there is no such file or folder, and it cannot be loaded from the Hub",
    }.items():
        with pytest.raises(DataError, match=message):
            DataOptions(name).open()


@pytest.mark.parametrize(
    "name",
    ["hub/missing", "acme/news.jsonl.gz", "news", "and/or a text", "a/b/c", "./acme/news", Path("acme/news")],
)
def test_a_wrong_path_or_a_text_is_not_sent_to_the_hub(requests, name):
    with pytest.raises(DataError, match="there is no such file or folder"):
        DataOptions(name).open()
    assert not requests


def test_the_command_tells_a_name_from_a_path(command, script, requests):
    line = "fisher net.py:with_tokenizer {} --family categorical"
    for path in ("./acme/news", "acme/news/"):
        assert command.error(line.format(path)).endswith("there is no such file or folder.")
    assert not requests
    assert command.json(line.format("acme/news"))["examples"] == 3

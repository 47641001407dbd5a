"""Notice from the names of a data set's files that one of them is missing."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from infometric.data.records import data_error

_WITH_TOTAL = re.compile(r"(?P<series>.*?)(?P<number>\d{1,9})[-_]of[-_](?P<total>\d{1,9}).*")
_NUMBERED = re.compile(r"(?P<series>.*?)(?P<number>\d{1,9})(\.[a-z]+4?)?")  # which may end in a codec
_SHARD_WORD = re.compile(r"(shard|part|chunk|data|train|test|validation)[-_.]?$", re.IGNORECASE)
_FIRST_YEAR = 1000

_REMEDY = "Download or copy it again. To use a part of the data on purpose, name one file."


def check_complete(folder: Path, files: Sequence[Path]) -> None:
    """Refuse shards of which one is absent, by their list or by their numbers."""
    for file in files:
        if not file.is_file():  # such as a link into a cache that has been cleared
            raise data_error(folder, None, f"the shard {file.name} is missing. {_REMEDY}")

    series = defaultdict[tuple[str, bool], list[re.Match[str]]](list)
    for file in files:
        if match := _WITH_TOTAL.fullmatch(file.stem) or _NUMBERED.fullmatch(file.stem):
            series[match["series"], match.re is _WITH_TOTAL].append(match)

    for (_, has_total), shards in series.items():
        numbers = {int(shard["number"]) for shard in shards}
        expected = _range_by_total(folder, shards) if has_total else _range_by_numbers(shards)
        missing = next((number for number in expected if number not in numbers), None)
        if missing is not None:
            cause = f"it has {len(numbers):,} of {len(expected):,} shards, and number {missing} is missing."
            raise data_error(folder, None, f"{cause} {_REMEDY}")


def _range_by_total(folder: Path, shards: list[re.Match[str]]) -> range:
    """The numbers of shards named like ``train-00001-of-00003``. Some writers count from 0, some from 1."""
    numbers = [int(shard["number"]) for shard in shards]
    total, *other_totals = {int(shard["total"]) for shard in shards}
    if other_totals or len(set(numbers)) < len(numbers):
        cause = "it mixes the shards of several versions of the data, so examples would count twice."
        raise data_error(folder, None, f"{cause} Move away all but one version.")
    return range(1, total + 1) if total in numbers else range(total)


def _range_by_numbers(shards: list[re.Match[str]]) -> range:
    """The numbers of shards named like ``part-0001``. Numbers such as years need not be consecutive."""
    numbers = [int(shard["number"]) for shard in shards]
    is_counter = any(re.fullmatch(r"0|0\d\d+", shard["number"]) for shard in shards)
    if _SHARD_WORD.search(shards[0]["series"]) and max(numbers) < _FIRST_YEAR:
        is_counter = True
    if not is_counter or len(shards) == 1:
        return range(0)
    return range(min(*numbers, 1), max(numbers) + 1)

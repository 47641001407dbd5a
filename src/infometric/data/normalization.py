"""Unicode normalization, so that a text gives the same tokens whether its accents are composed or not."""

import re
from itertools import groupby
from unicodedata import combining, normalize

# Every long run of combining marks matches this. So do runs of symbols, which sorting leaves as they are.
_LONG_RUN_OF_MARKS = re.compile(r"[^\w\x00-\x7f]{32,}")


def to_nfc(text: str) -> str:
    """Normalize a text to NFC in O(n log n) time.

    Python orders a run of combining marks by insertion sort, which takes quadratic time. Long runs are
    therefore sorted beforehand.
    """
    if text.isascii():
        return text
    return normalize("NFC", _LONG_RUN_OF_MARKS.sub(_sort_marks, text))


def _sort_marks(match: re.Match[str]) -> str:
    """Decompose the matched characters, and put each run of combining marks in canonical order."""
    decomposed = "".join(normalize("NFD", character) for character in match[0])

    ordered: list[str] = []
    for _, run in groupby(decomposed, key=lambda character: combining(character) > 0):
        ordered += sorted(run, key=combining)
    return "".join(ordered)

"""What ``infometric influence`` found, as plain values, and its HTML page."""

from dataclasses import dataclass

from infometric.data.records import format_count
from infometric.report.page import render_page


@dataclass(frozen=True)
class Example:
    """A record of a data file.

    Attributes:
        row: Where it is, counted from 1: its line in a text file, or else its position.
        text: Its text, or an image's file name. Empty for a row of an array.
        label: Its label, as it was saved.
    """

    row: int
    text: str
    label: str | None


@dataclass(frozen=True)
class ScoredExample(Example):
    """A training example, with its influence on a query."""

    score: float


@dataclass(frozen=True)
class Query(Example):
    """A query, with the training examples of the highest positive and the lowest negative scores.

    Attributes:
        stability: What `Influence.stability` gave; None if the ranking was not checked.
    """

    helpful: list[ScoredExample]
    harmful: list[ScoredExample]
    stability: float | None


@dataclass(frozen=True)
class Explanation:
    """The result for all the queries. ``examples`` counts the training examples."""

    queries: list[Query]
    examples: int
    damping: float
    notes: list[str]
    settings: dict[str, str]


def render_report(found: Explanation) -> bytes:
    """One HTML page that works offline. It quotes the queries and the examples that it lists."""
    queries = "1 query" if len(found.queries) == 1 else f"{len(found.queries):,} queries"
    return render_page(
        "influence.html",
        title=found.settings["model"],
        headline=f"The influence of {format_count(found.examples, 'training example')} on {queries}",
        settings=found.settings | {"damping": f"{found.damping:.3g}"},
        found=found,
        shorten=shorten,
    )


def shorten(text: str, length: int) -> str:
    """Cut a long text in the middle, since a chat's answer is at its end.

    >>> shorten("abcdefghijklmnop", 11)
    'abc ... nop'
    """
    kept = (length - len(" ... ")) // 2
    return text if len(text) <= length else f"{text[:kept]} ... {text[-kept:]}"

"""Text for users: messages that name options, and escaping for terminals.

The same option is ``max_length`` in Python and ``--max-length`` on the command line. The library writes each
message once, as a `Phrase`, and each interface spells it with its own `Vocabulary`.
"""

import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

# Control characters, characters that break lines or reorder text, and the surrogates of undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Option:
    """An option that a `Phrase` mentions, by the name of its Python keyword.

    ====================================  =====================  =====================
    Option                                In Python              On the command line
    ====================================  =====================  =====================
    ``Option("max_length")``              ``max_length``         ``--max-length``
    ``Option("encoding", "cp1252")``      ``encoding="cp1252"``  ``--encoding cp1252``
    ``Option("pack", True)``              ``pack=True``          ``--pack``
    ``Option("header", False)``           ``header=False``       ``--no-header``
    ====================================  =====================  =====================

    A tuple of values lists alternatives, as in ``structure="kfac" or "block"``. A list is one value in
    Python, and a repeated flag on the command line.
    """

    name: str
    value: str | float | tuple[str, ...] | list[str] | None = None


@dataclass(frozen=True)
class Vocabulary:
    """How one interface, Python or the command line, spells the options in a `Phrase`.

    Attributes:
        fixed: The text of the placeholders that any template may use with no keyword argument, such as
            ``{probe}``. They are for wording that differs between the interfaces by more than the spelling of
            one option.
        spell_option: Writes an `Option` as the user would type it.
    """

    fixed: Mapping[str, str]
    spell_option: Callable[[Option], str]

    def spell(self, text: object) -> str:
        """Write a `Phrase` or an `Option` for this interface. Anything else is just converted to a string."""
        if isinstance(text, Phrase):
            return self.format(text.template, text.fills)
        if isinstance(text, Option):
            return self.spell_option(text)
        return str(text)

    def format(self, template: str, fills: Mapping[str, object]) -> str:
        """Replace the placeholders of a `Phrase`'s template."""
        replacements = dict(self.fixed)
        for name, value in fills.items():
            if isinstance(value, tuple):
                value = Option(name, value)
            replacements[name] = self.spell(value)
        return template.format_map(replacements)


class Phrase(str):
    """A message spelled for Python, which keeps its template so that the command can spell it again.

    Each placeholder is a key of `Vocabulary.fixed`, or is filled by a keyword argument: an `Option`, another
    phrase, or any value. Such an argument is a *fill*. A tuple is short for an `Option` that has the
    placeholder's name. Users' text belongs in the fills and never in the template, where its braces would be
    read as placeholders.

    String operations, such as ``+`` and f-strings, give a plain string. To extend a phrase, make it a fill of
    another.

    >>> Phrase("Use {probe}, or {structure}.", structure=("kfac", "block"))
    'Use im.Probe(), or structure="kfac" or "block".'
    >>> Phrase("Join the rows of {file} with {pack}.", file="ids.npy", pack=Option("pack", True))
    'Join the rows of ids.npy with pack=True.'
    """

    template: str
    fills: Mapping[str, object]

    def __new__(cls, template: str, **fills: object) -> Self:
        phrase = super().__new__(cls, PYTHON.format(template, fills))
        phrase.template = template
        phrase.fills = fills
        return phrase

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and pickles are plain strings, so that stored files do not depend on this class.
        return str, (str(self),)


def printable(text: str) -> str:
    r"""Escape the characters that a terminal would interpret, line breaks included.

    >>> print(printable("\x1b[2J[bold]größe\n"))
    \x1b[2J[bold]größe\n
    """
    if not _CONTROLS.search(text):
        return text  # a Phrase stays one
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """Like `printable`, but keep the line breaks."""
    return "\n".join(printable(line) for line in text.split("\n"))


def paragraph(text: str) -> str:
    """Make a text `printable` and wrap it, only at spaces so that no name is split."""
    return textwrap.fill(printable(text), width=100, break_long_words=False, break_on_hyphens=False)


def either(values: Sequence[str]) -> str:
    """Join alternatives, as in ``a, b or c``."""
    *others, last = values
    if not others:
        return last
    return f"{', '.join(others)} or {last}"


def _as_keyword(option: Option) -> str:
    if option.value is None:
        return option.name
    if not isinstance(option.value, str | tuple):
        return f"{option.name}={option.value}"

    values = (option.value,) if isinstance(option.value, str) else option.value
    quoted = either([f'"{value}"' for value in values])
    if option.name == "params":
        return f"params=[{quoted}]"
    return f"{option.name}={quoted}"


#: Spells a `Phrase` for Python. Its counterpart is ``COMMAND_LINE`` in `infometric.cli.vocabulary`.
PYTHON = Vocabulary(
    fixed={
        "probe": "im.Probe()",
        "exact": "im.Exact()",
        "score": "im.Score()",
        "samples": "samples",
        "max_passes": "max_passes",
        "no_limit": "max_passes=None",
        "variance": "im.variance()",
        "params": "params=[...]",
        "forward": "forward=lambda model, batch: ...",
        "forward_with_mask": "forward=lambda model, batch: (output, mask)",
        "select": "info.select(...)",
        "float64": "model.double()",
        "sums_device": 'sums_device="cpu"',
        "replicates": "replicates=16",
        "damping": "damping=...",
        "restart": "delete the folder",
        "give_labels": 'Give batches as (inputs, labels) or with a "labels" key, or say where they are with '
        "labels=lambda batch: ..., as in im.Empirical(labels=...)",
        "other_model": "For any other model, load it yourself and call im.fisher.",
        # The readers of a report may have used either interface.
        "dataset_bars": 'error="dataset" (--error dataset)',
        "population_bars": 'error="population" (--error population)',
    },
    spell_option=_as_keyword,
)

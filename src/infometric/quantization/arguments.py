"""Parse the arguments of ``im.quantize`` and of ``infometric quantize`` that can be written in several ways.

A *type* is the format of one tensor in a GGUF file, such as Q4_K. A *preset* is one of llama.cpp's recipes,
such as Q4_K_M, which gives each tensor a type. A *scheme*, such as W4A16, is a type in a compressed-tensors
folder.
"""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import NamedTuple

from infometric.core.errors import ArgumentError
from infometric.core.wording import either

#: The bits of a weight in each scheme. Activations keep their 16.
SCHEME_BITS = {"W4A16": 4, "W8A16": 8}

_SIZE = re.compile(r"(?P<number>\d{1,15}\.?\d*|\.\d+) ?(?P<prefix>(?:[kmgt]i?)?)b?")
_DECIMAL_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BINARY_PREFIXES = {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

_PRESET_ABBREVIATIONS = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}  # as in llama.cpp


class TypeOverride(NamedTuple):
    """A type that the user has fixed, for the tensors in whose names ``pattern`` is found."""

    pattern: re.Pattern[str]
    type: str


def parse_size(size: str | float | None) -> int | None:
    """A size in bytes, from a number of bytes or a text with a unit.

    >>> parse_size("4.1GB"), parse_size("1.5 KiB"), parse_size(4e9)
    (4100000000, 1536, 4000000000)
    """
    if size is None:
        return None
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            prefixes = _DECIMAL_PREFIXES | _BINARY_PREFIXES
            return int(Decimal(match["number"]) * prefixes[match["prefix"]])
    elif is_number_between(size, 0, math.inf):
        return int(size)
    raise ArgumentError(f"{size!r} is not a size such as 95MB, 4.2GB or 4GiB.")


def parse_preset(name: str | None) -> str | None:
    """The full name of a llama.cpp preset.

    >>> parse_preset("q4_k")
    'Q4_K_M'
    """
    if not isinstance(name, str | None):
        raise ArgumentError(f"{name!r} is not the name of a preset, such as Q4_K_M.")
    if not name:
        return None
    return _PRESET_ABBREVIATIONS.get(name.upper(), name.upper())


def parse_scheme(name: str | None) -> str | None:
    """The name of a scheme, as compressed-tensors writes it.

    >>> parse_scheme("w4a16")
    'W4A16'
    """
    if name is None:
        return None
    if not isinstance(name, str) or name.upper() not in SCHEME_BITS:
        raise ArgumentError(f"{name!r} is not a scheme that can be written. Give {either([*SCHEME_BITS])}.")
    return name.upper()


def parse_types(types: str | Iterable[str] | None) -> tuple[str, ...]:
    """The names of types, from a list of them or from one text.

    >>> parse_types("q4_k,Q6_K"), parse_types(["q8_0"])
    (('Q4_K', 'Q6_K'), ('Q8_0',))
    """
    text = " ".join(_as_strings(types, example="Q4_K"))
    return tuple(text.upper().replace(",", " ").split())


def parse_overrides(overrides: str | Iterable[str] | Mapping[str, str] | None) -> tuple[TypeOverride, ...]:
    """The types that the user has fixed, from texts ``"REGEX=TYPE"`` or a mapping ``{REGEX: TYPE}``."""
    if isinstance(overrides, Mapping):
        patterns = _as_strings(overrides.keys(), example="token_embd")
        type_names = _as_strings(overrides.values(), example="Q8_0")
        overrides = [f"{pattern}={name}" for pattern, name in zip(patterns, type_names, strict=True)]

    parsed = []
    for text in _as_strings(overrides, example="token_embd=Q8_0"):
        pattern, _, type_name = text.rpartition("=")
        if not pattern or not type_name:
            raise ArgumentError("Give a pattern and a type, as in token_embd=Q8_0.")
        try:
            parsed.append(TypeOverride(re.compile(pattern, re.IGNORECASE), type_name.upper()))
        except re.error as error:
            raise ArgumentError(f"{pattern!r} is not a regular expression: {error}.") from None
    return tuple(parsed)


def is_number_between(value: object, low: float, high: float) -> bool:
    """Whether a value is a finite number from ``low`` to ``high``. A bool is not."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return math.isfinite(value) and low <= float(value) <= high


def _as_strings(value: object, example: str) -> list[str]:
    """None, a string or several strings, as a list."""
    if value is None:
        return []
    if isinstance(value, str):
        return [value]
    if isinstance(value, Iterable):
        strings = list(value)
        if all(isinstance(string, str) for string in strings):
            return strings
    raise ArgumentError(f"{value!r} is not a string such as {example!r}, or a list of them.")

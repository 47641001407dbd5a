"""Accumulators by the name of their structure."""

from pkgutil import resolve_name

from infometric.accumulate.base import Accumulator
from infometric.core.structures import STRUCTURES


def accumulator_of(structure: str) -> type[Accumulator]:
    """The class that the table of structures names."""
    found: type[Accumulator] = resolve_name(f"{__package__}.{STRUCTURES[structure].accumulator}")
    return found

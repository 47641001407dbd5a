"""State dicts of wrapped models."""

import re
from collections.abc import Mapping
from typing import Any

from infometric.core.layout import Layout

_WRAPPERS = r"(?:module\.|_orig_mod\.)*"  # data-parallel ones, and torch.compile


def unwrapped(state: Mapping[str, Any], layout: Layout) -> tuple[dict[str, Any], str]:
    """The entries under the names that a metric has, and the prefix that wrappers had put before those."""
    first = next(iter(layout.shapes))
    names = filter(re.compile(_WRAPPERS + re.escape(first)).fullmatch, state)
    prefix = min(names, key=len, default=first).removesuffix(first)
    if not all(name.startswith(prefix) for name in state):
        prefix = ""
    return {name.removeprefix(prefix): value for name, value in state.items()}, prefix

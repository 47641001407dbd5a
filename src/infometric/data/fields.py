"""Look up the fields of one record by name, whatever their letter case and spacing."""

import json
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from infometric.core.errors import DataError
from infometric.data.records import Origin, data_error


@lru_cache(256)
def canonical(name: str) -> str:
    """A name in lower case, with single spaces for its spaces, underscores and hyphens.

    >>> canonical(" Review  Text"), canonical("review_text")
    ('review text', 'review text')
    """
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Fields:
    """The ``values`` of a JSON object or a table's row by name, and where it is, for error messages."""

    path: Origin
    row: int
    values: dict[str, Any]

    def get(self, name: str) -> Any:
        """The value of a field that must exist. An exact match of the name wins over other spellings."""
        if name in self.values:
            return self.values[name]

        keys = self._keys_by_canonical_name.get(canonical(name), [])
        if not keys:
            raise self.error(f"the record has no key {name!r}.")
        if len(keys) > 1:
            raise self.error(f"the record has several keys {name!r}.")
        return self.values[keys[0]]

    def optional(self, name: str) -> Any:
        """The value of a field, or None if the record lacks it."""
        if canonical(name) not in self._keys_by_canonical_name:
            return None
        return self.get(name)

    def first_filled(self, names: tuple[str, ...]) -> str | None:
        """The first of these names whose field exists and is not empty."""
        return next((name for name in names if self.optional(name)), None)

    def text(self, name: str) -> str:
        """The value of a field that must exist and be a string. Null counts as an empty string."""
        return self.check_text(name, self.get(name))

    def check_text(self, name: str, value: Any) -> str:
        """Refuse a value that is neither a valid string nor null. The error calls it ``name``."""
        if value is None:
            return ""

        if not isinstance(value, str):
            message = f"{name!r} is not a string, but {json.dumps(value, default=repr)[:40]}."
            if isinstance(value, list) and value and isinstance(value[0], dict):
                message += " If these are the records, save that list alone."
            raise self.error(message)

        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.error(f"{name!r} holds half of a \\u surrogate pair.") from error
        return value

    def error(self, message: str) -> DataError:
        """Build an error that names this record's file and row."""
        return data_error(self.path, self.row, message)

    @cached_property
    def _keys_by_canonical_name(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key in self.values:
            keys.setdefault(canonical(key), []).append(key)
        return keys

"""Change attributes until an ``ExitStack`` closes."""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

from torch import nn


def set_temporarily(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute that is there already."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def keep_attributes(undo: ExitStack, module: nn.Module) -> None:
    """Undo all that a module notes down: a cache that is put back needs its recorded length back too."""
    tables = [vars(module), *(value for value in vars(module).values() if type(value) in (dict, OrderedDict))]
    undo.callback(_refill, tables, [table.copy() if table else {} for table in tables])


def _refill(tables: list[dict[Any, Any]], copies: list[dict[Any, Any]]) -> None:
    for table, before in zip(tables, copies, strict=True):
        if table or before:
            for key in table.keys() - before.keys():
                del table[key]
            table.update(before)

"""Temporary changes to attributes and context variables, and how to undo a module's changes to its own."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")


def set_temporarily(undo: ExitStack, target: object, name: str, value: object) -> None:
    """Set an existing attribute of ``target`` until ``undo`` closes."""
    undo.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)


@contextmanager
def set_context_variable(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for the duration of a ``with`` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def restore_attributes_on_exit(undo: ExitStack, module: nn.Module) -> None:
    """When ``undo`` closes, restore all of a module's attributes, and the entries of those that are dicts.

    Restoring only its tensors would not do: a cache that is restored needs its recorded length back too.
    """
    attributes = vars(module)
    nested = [value for value in attributes.values() if type(value) in (dict, OrderedDict)]
    tables = [attributes, *nested]
    copies = [table.copy() if table else {} for table in tables]  # most are empty tables of hooks
    undo.callback(_restore_tables, tables, copies)


def _restore_tables(tables: list[dict[Any, Any]], copies: list[dict[Any, Any]]) -> None:
    for table, original in zip(tables, copies, strict=True):
        if table or original:
            for key in table.keys() - original.keys():
                del table[key]
            table.update(original)

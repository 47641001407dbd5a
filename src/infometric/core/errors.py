"""The errors that infometric raises. Each message gives the cause, then the remedy."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

from infometric.core.wording import Phrase, printable_lines


class InfometricError(Exception):
    """The base of every error that infometric raises on purpose.

    The message and the remedy may each be a `Phrase`: a string that keeps track of the options it names, so
    that the command-line tool can show ``max_length`` as ``--max-length``.

    Attributes:
        cause: The message without `remedy`.
        remedy: The message's last line, if it was passed separately.
    """

    def __init__(self, *args: object, remedy: str | None = None, **keywords: Any) -> None:
        self.cause = " ".join(map(str, args))
        if len(args) == 1 and isinstance(args[0], Phrase):
            self.cause = args[0]  # joining would lose its template
        self.remedy = remedy

        if remedy:
            args = (f"{self.cause}\n{remedy}",)
        super().__init__(*args, **keywords)

    @property
    def phrase(self) -> Phrase:
        """The whole message, for quoting in another `Phrase`. ``str(error)`` would lose its template."""
        if self.remedy:
            return Phrase("{cause}\n{remedy}", cause=self.cause, remedy=self.remedy)
        return Phrase("{cause}", cause=self.cause)

    def __str__(self) -> str:
        return printable_lines(super().__str__())  # text quoted from a file may hold control characters


class ArgumentError(InfometricError, ValueError):
    """An argument, or a combination of arguments, makes no sense."""


class DataError(InfometricError, ValueError):
    """The data is empty, malformed or in a form that could be read in two ways."""


class ShapeError(InfometricError, ValueError):
    """A tensor's shape or name does not fit what it is used with."""


class NonFiniteError(InfometricError, ArithmeticError):
    """An output, a gradient or a result is NaN, infinite or outside its domain."""


class ModelError(InfometricError):
    """The model has no well-defined gradient per example."""


class MixingError(ModelError):
    """One example's output depends on the other examples of its batch."""


class TooLargeError(InfometricError):
    """A request needs more memory or more backward passes than are available or allowed."""


class ErrorBarWarning(UserWarning):
    """Error bars were asked for, but the random samples are not enough to estimate them."""


class ErrorLocation(str):
    """A note on an exception that says where in the user's input it arose, such as a file's rows.

    The command-line tool puts these before the message. It shows other notes only in a traceback.
    """


def check_count(name: str, value: object, least: int = 1) -> None:
    """Raise an `ArgumentError` unless the argument ``name`` is a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    """Raise an `ArgumentError` unless the argument ``name`` is one of ``choices``."""
    if not isinstance(value, str | None) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")

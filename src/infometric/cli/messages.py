"""What the commands say on standard error."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from infometric.cli.vocabulary import OPTIONS
from infometric.core.errors import ErrorBarWarning, ErrorLocation, InfometricError
from infometric.core.wording import Phrase, printable, printable_lines


class Place(str):
    """A note on an exception that says where it arose. Other notes are meant for a traceback."""


def is_first_rank() -> bool:
    """Whether this is the one process that writes and speaks: rank 0 under torchrun, or the only one."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Tell the user, once however many ranks there are."""
    if is_first_rank():
        click.echo(_one_line(OPTIONS.spell(message)), err=True)


def describe(error: Exception) -> str:
    """An error with the place that was noted for it. One from other code also gives its type."""
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, InfometricError):
        message = OPTIONS.spell(error.phrase)
    places = [note for note in getattr(error, "__notes__", ()) if isinstance(note, Place | ErrorLocation)]
    return _one_line(": ".join([*places, message]))


def _one_line(message: str) -> str:
    """Also without control characters, which a file's contents could bring to the terminal."""
    return printable(" ".join(filter(None, (line.strip(" \t\r") for line in message.split("\n")))))


def _show_warning(message: Warning | str, *_: object) -> None:
    click.echo(_one_line(f"Warning: {message}"), err=True)  # from any rank, as it may be that one's alone


class _StatusHandler(logging.Handler):
    """Shows the library's log records as status lines."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.msg if isinstance(record.msg, Phrase) else record.getMessage()
        if record.levelno >= logging.WARNING:
            message = Phrase("Warning: {message}", message=message)
        say(message)


@contextmanager
def _showing_status() -> Iterator[None]:
    logger = logging.getLogger("infometric")
    handler = _StatusHandler()
    with ExitStack() as undo:
        undo.callback(logger.removeHandler, handler)
        undo.callback(logger.setLevel, logger.level)
        undo.callback(setattr, logger, "propagate", logger.propagate)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # or a script that configures logging would repeat each line
        yield


class Commands(click.Group):
    """Commands whose errors take one line."""

    def invoke(self, ctx: click.Context) -> Any:
        if hasattr(sys.stdout, "reconfigure"):  # to survive names that the terminal cannot encode
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings(action="ignore", category=ErrorBarWarning):  # the summary repeats it
                warnings.showwarning = _show_warning  # type: ignore[assignment]
                with _showing_status():
                    return super().invoke(ctx)
        except click.ClickException as error:  # which may quote an argument
            error.message = printable_lines(error.message)  # type: ignore[misc]
            raise
        except (click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            say("Interrupted.")
            ctx.exit(130)
        except Exception as error:
            if ctx.params["traceback"]:
                raise
            hint = "" if isinstance(error, InfometricError) else " (infometric --traceback ... shows where)"
            raise click.ClickException(describe(error) + hint) from error

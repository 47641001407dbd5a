"""What the commands write to standard error: status lines, warnings and errors, each on one line."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from typing import Any

import click

from infometric.cli.vocabulary import COMMAND_LINE
from infometric.core.errors import ErrorBarWarning, ErrorLocation, InfometricError
from infometric.core.files import lack_of_room
from infometric.core.wording import Phrase, printable, printable_lines


def is_first_rank() -> bool:
    """Whether this is the process that writes files and messages: rank 0 under torchrun, or the only one."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Write a status line, from the first rank only. The options in a `Phrase` are spelled as flags."""
    if is_first_rank():
        click.echo(_one_line(COMMAND_LINE.spell(message)), err=True)


def describe(error: Exception) -> str:
    """An error as one line, after its `ErrorLocation` notes. One from other code also gives its type."""
    if isinstance(error, InfometricError):
        message = COMMAND_LINE.spell(error.phrase)
    else:
        message = f"{type(error).__name__}: {error}"
    locations = [note for note in getattr(error, "__notes__", ()) if isinstance(note, ErrorLocation)]
    return _one_line(": ".join([*locations, message]))


def prints_to_stderr() -> AbstractContextManager[object]:
    """A context for running the user's model, whose own prints would otherwise spoil --json."""
    return redirect_stdout(sys.stderr)


class Commands(click.Group):
    """A group of commands that shows the library's log, its warnings and its errors as single lines."""

    def invoke(self, ctx: click.Context) -> Any:
        if hasattr(sys.stdout, "reconfigure"):  # to survive names that the terminal cannot encode
            sys.stdout.reconfigure(errors="backslashreplace")

        try:
            with _showing_warnings(), _showing_log():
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
            message = describe(error)
            if not isinstance(error, InfometricError):
                if lack_of_room(error):  # as for a download, or for standard output
                    message = (
                        f"A disk is full, or a quota is used up. Make room, and run this again. ({message})"
                    )
                else:
                    message += " (infometric --traceback ... shows where)"
            raise click.ClickException(message) from error


class _StatusHandler(logging.Handler):
    """Shows log records as status lines."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.msg if isinstance(record.msg, Phrase) else record.getMessage()
        if record.levelno >= logging.WARNING:
            message = Phrase("Warning: {message}", message=message)
        say(message)


@contextmanager
def _showing_log() -> Iterator[None]:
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


@contextmanager
def _showing_warnings() -> Iterator[None]:
    # The printed summary says what an ErrorBarWarning would.
    with warnings.catch_warnings(action="ignore", category=ErrorBarWarning):
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        yield


def _show_warning(message: Warning | str, *_: object) -> None:
    # From every rank, because a warning may arise on one rank only.
    arguments = message.args if isinstance(message, Warning) else ()
    text = arguments[0] if len(arguments) == 1 else message  # which keeps a Phrase's template
    click.echo(_one_line(f"Warning: {COMMAND_LINE.spell(text)}"), err=True)


def _one_line(message: str) -> str:
    """Join a message's lines, and escape the control characters that a file's contents could bring."""
    lines = [line.strip(" \t\r") for line in message.split("\n")]
    return printable(" ".join(line for line in lines if line))

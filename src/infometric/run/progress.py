"""A progress bar on standard error, for runs that turn out to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_PATIENCE = 2.0  # seconds


@contextmanager
def progress_bar(batches: int | None, show: bool | None) -> Iterator[Callable[[], None]]:
    """Give a function to call after each batch.

    Args:
        batches: How many there will be, if that is known.
        show: Whether to show the bar. None shows it in a terminal, once the run has taken two seconds.
    """
    if not (show or (show is None and sys.stderr is not None and sys.stderr.isatty())):
        yield lambda: None
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=not show, redirect_stdout=False)
    task, due = bar.add_task("batches", total=batches), time.monotonic() + _PATIENCE
    with ExitStack() as stack:

        def advance() -> None:
            bar.advance(task)
            if not bar.live.is_started and time.monotonic() > due:
                stack.enter_context(bar)

        if show:
            stack.enter_context(bar)
        yield advance

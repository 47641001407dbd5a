"""Show the progress of a long run on standard error."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_SECONDS_BEFORE_BAR = 2.0
_SECONDS_BETWEEN_LINES = 30.0

# The speed is that of the recent past, as a resumed run skips its first batches. One batch may take minutes.
_RECENT_LINES = 10
_RECENT_SECONDS = 1800.0
_SLOWDOWN = 4  # by this factor shows that the steps before were skipped


@contextmanager
def progress_bar(total: int | None, show: bool | None, unit: str = "batches") -> Iterator[Callable[[], None]]:
    """Give a function to call after each step.

    Progress is a bar in a terminal or notebook, and a line now and then in a log file.

    Args:
        total: The number of steps, if it is known.
        show: Whether to show progress. With None it appears only in a terminal, after two seconds, and is
            erased at the end.
        unit: What the steps are.
    """
    wanted = show
    if show is None:
        wanted = sys.stderr is not None and sys.stderr.isatty()
    if not wanted:
        yield lambda: None
        return

    console = Console(stderr=True)
    can_animate = console.is_interactive or console.is_jupyter
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(
        *columns,
        console=console,
        transient=not show,
        redirect_stdout=False,
        speed_estimate_period=_RECENT_SECONDS,
    )
    task = bar.add_task(unit, total=total)
    next_output = time.monotonic() + (0 if show else _SECONDS_BEFORE_BAR)
    history = deque([(time.monotonic(), 0.0)], maxlen=_RECENT_LINES)

    with ExitStack() as stack:

        def advance() -> None:
            nonlocal next_output
            bar.advance(task)
            if bar.live.is_started:  # it redraws itself
                return
            is_due = time.monotonic() >= next_output or (show and bar.finished)
            if not is_due:
                return

            if can_animate:
                stack.enter_context(bar)
            else:
                history.append((time.monotonic(), bar.tasks[0].completed))
                _forget_skipped(history)
                print(_format_line(unit, total, history), file=sys.stderr, flush=True)
                next_output = time.monotonic() + _SECONDS_BETWEEN_LINES

        if show and can_animate:
            stack.enter_context(bar)
        yield advance


def _seconds_per_step(start: tuple[float, float], end: tuple[float, float]) -> float:
    return (end[0] - start[0]) / (end[1] - start[1])


def _forget_skipped(history: deque[tuple[float, float]]) -> None:
    """Keep only the latest interval if it was much slower than the rest, as after a run has resumed."""
    if _seconds_per_step(history[-2], history[-1]) > _SLOWDOWN * _seconds_per_step(history[0], history[-1]):
        while len(history) > 2:
            history.popleft()


def _format_line(unit: str, total: int | None, history: deque[tuple[float, float]]) -> str:
    """A line such as ``batches: 3/11, about 0:01:20 left``. ``history`` has times, and the steps by then."""
    _, done = history[-1]
    seconds_per_step = _seconds_per_step(history[0], history[-1])
    if total is None:
        return f"{unit}: {done:,.0f}, {seconds_per_step:.3g} s each"

    line = f"{unit}: {done:,.0f}/{total:,}"
    if done < total:
        line += f", about {timedelta(seconds=math.ceil(seconds_per_step * (total - done)))} left"
    return line

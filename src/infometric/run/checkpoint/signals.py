"""Defer Ctrl-C and SIGTERM to the end of a batch, since the sums cannot be saved in the middle of one."""

import signal
import threading
from typing import Any, Self


class DeferredSignals:
    """A context that records SIGINT and SIGTERM, and delivers them on request or on leaving.

    A second Ctrl-C is delivered at once. A second SIGTERM is not, as it often comes twice: a cluster sends
    it to every process, and torchrun forwards the one that it got.

    Attributes:
        pending: The signal that has arrived and is not yet delivered, if any.
    """

    def __init__(self) -> None:
        self.pending: int | None = None
        self._original_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._original_handlers[number] = signal.signal(number, self._defer)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_handlers()
        self.deliver()

    def deliver(self) -> None:
        """Pass the pending signal, if any, to its original handler."""
        number = self.pending
        if number:
            self.pending = None
            self._restore_handlers()
            signal.raise_signal(number)

    def _defer(self, number: int, _frame: object) -> None:
        self.pending = number
        if number == signal.SIGINT:
            signal.signal(number, self._original_handlers.pop(number))

    def _restore_handlers(self) -> None:
        while self._original_handlers:
            number, handler = self._original_handlers.popitem()
            signal.signal(number, handler)

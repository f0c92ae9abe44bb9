"""Graceful shutdown on SIGINT and SIGTERM."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from dapt.console import is_launched_by_accelerate


@contextmanager
def catch_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a signal has arrived, or the launcher has exited."""
    requested = threading.Event()
    # If `accelerate launch` is killed, this process must not continue as an orphan.
    launcher_pid = os.getppid() if is_launched_by_accelerate() else None

    def handle_signal(_signal: int, _frame: FrameType | None) -> None:
        requested.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in signals
    }
    try:
        yield lambda: requested.is_set() or launcher_pid not in (None, os.getppid())
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

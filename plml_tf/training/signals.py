"""Defers SIGINT and SIGTERM until a checkpoint is written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yields a list that collects the received signals, and raises the first of them on exit.

    A second SIGINT interrupts immediately. A second SIGTERM is deferred too, since launchers often
    send two.
    """
    received: list[int] = []
    previous_handlers: dict[int, Any] = {}

    def record_signal(signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            received.clear()
            raise KeyboardInterrupt
        received.append(signal_number)

    if threading.current_thread() is threading.main_thread():  # Only it may install handlers.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield received
    finally:
        for handled_signal, handler in previous_handlers.items():
            signal.signal(handled_signal, handler)
    if received:
        signal.raise_signal(received[0])

"""Handles Ctrl-C and SIGTERM."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_raised_signals: list[int] = []  # received within the current `raise_on_signals` block


class SignalInterrupt(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


@contextmanager
def _install_handler(handler: Callable[[int, object], None]) -> Iterator[None]:
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # background jobs ignore SIGINT
                previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)


def raise_if_signaled() -> None:
    """Raise `SignalInterrupt` again, in case a library or a `__del__` method suppressed it."""
    if _raised_signals:
        raise SignalInterrupt(_raised_signals[0])


@contextmanager
def raise_on_signals() -> Iterator[None]:
    """Raise `SignalInterrupt` when a signal arrives, and again at the end of the block."""

    def raise_interrupt(number: int, _frame: object) -> None:
        _raised_signals.append(number)
        raise SignalInterrupt(number)

    try:
        with _install_handler(raise_interrupt):
            yield
    finally:
        try:
            raise_if_signaled()
        finally:
            _raised_signals.clear()


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect signals in the yielded list, and raise `SignalInterrupt` at the end of the block.

    Only a second Ctrl-C raises immediately.
    """
    received: list[int] = []

    def record_signal(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise SignalInterrupt(number)
        received.append(number)

    with _install_handler(record_signal):
        yield received
    if received:
        raise SignalInterrupt(received[0])


def ignore_signals_in_worker(_worker_id: int) -> None:
    """Make a data loader worker exit only on its parent's signal.

    Terminals and schedulers signal a whole process group, and a dead worker would abort the step.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    parent_pid = getattr(multiprocessing.parent_process(), "pid", None)

    def wait_for_parent() -> None:
        while signal.sigwaitinfo(_SIGNALS).si_pid != parent_pid:
            pass
        os._exit(0)

    threading.Thread(target=wait_for_parent, daemon=True).start()

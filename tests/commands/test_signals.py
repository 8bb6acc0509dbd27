"""Tests that no Ctrl-C or SIGTERM is lost."""

import gc
import random
import signal
from contextlib import suppress

import pytest
import torch

import nopad
from commands import run_nopad
from nopad._cli import convert
from nopad._utils.progress import Progress
from nopad._utils.signals import defer_signals


def test_keyboard_interrupt_propagates_through_bindings():
    received_signals, rng = [], random.Random(0)
    batch = nopad.ImageBatch.from_list([torch.rand(3, 4, 4)])

    def interrupt(*_):
        received_signals.append(True)
        raise KeyboardInterrupt

    def call_until_interrupted():
        received_signals.clear()
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-4, 6e-4))
        while not received_signals:
            batch.with_values(batch.values)

    previous_handler = signal.signal(signal.SIGALRM, interrupt)
    gc.disable()  # Python ignores an exception in a garbage collection callback
    try:
        for _ in range(1000):
            with pytest.raises(KeyboardInterrupt):
                call_until_interrupted()
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, previous_handler)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("next_action", ["continues", "returns", "fails"])
def test_command_stops_when_library_suppresses_interrupt(signal_number, next_action, monkeypatch):
    finished = []

    def suppress_signal_and_proceed(_):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal_number)
        if next_action == "fails":
            raise ValueError("caused by the suppressed interrupt")
        if next_action == "continues":
            with Progress(1) as progress:
                progress.update()
            finished.append(True)
        return 0

    monkeypatch.setattr(convert, "run", suppress_signal_and_proceed)
    result = run_nopad("convert", "a.pth", "--output", "b")
    assert (result.returncode, result.stderr, finished) == (128 + signal_number, "", [])


def test_defer_signals_raises_at_end_of_block():
    completed_steps = []

    def raise_deferred_signal():
        with defer_signals():
            signal.raise_signal(signal.SIGTERM)
            completed_steps.append(True)

    with pytest.raises(KeyboardInterrupt):
        raise_deferred_signal()
    assert completed_steps

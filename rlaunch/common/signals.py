"""Requests to stop."""

import signal
from collections.abc import Iterable

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def catch_signals(numbers: Iterable[int]) -> list[int]:
    """A list that these signals are added to as they come, so that a loop can stop where it is safe."""
    caught: list[int] = []
    for number in numbers:
        signal.signal(number, lambda received, _frame: caught.append(received))
    return caught

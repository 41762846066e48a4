"""Requests to stop."""

import signal
from collections.abc import Iterable

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_deferred: list[int] | None = None


def catch_signals(numbers: Iterable[int]) -> list[int]:
    """A list that these signals are added to as they come, so that a loop can stop where it is safe."""
    caught: list[int] = [] if _deferred is None else _deferred
    for number in numbers:
        signal.signal(number, lambda received, _frame: caught.append(received))
    return caught


def _exit_or_defer(number: int, _frame: object) -> None:
    if _deferred is None:
        raise SystemExit(128 + number)
    _deferred.append(number)


def exit_on_stop_signals() -> None:
    """For a command that starts a run: until `defer_stop_signals`, a signal unwinds it, and leaves no half-made run."""
    for number in (signal.SIGTERM, signal.SIGINT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_or_defer)


def defer_stop_signals() -> None:
    """From here on there is a run to stop in good order, so such a command keeps its signals for `catch_signals`."""
    global _deferred
    if _deferred is None and signal.getsignal(signal.SIGTERM) == _exit_or_defer:
        _deferred = []

"""Telling that something has stopped moving, without comparing clocks."""

import time
from contextlib import suppress
from pathlib import Path

# A supervisor or keeper that has not touched its pulse file for this long is frozen, and is replaced.
FROZEN_SECONDS = 15.0


class Stillness:
    """For how long a value has stayed the same. Time that the observer slept through does not count."""

    def __init__(self) -> None:
        self._value: object = None
        self._seen_at = time.monotonic()
        self._seconds = 0.0

    def observe(self, value: object) -> float:
        now = time.monotonic()
        self._seconds = self._seconds + min(now - self._seen_at, 2.0) if value == self._value else 0.0
        self._value, self._seen_at = value, now
        return self._seconds


def touch(path: Path) -> None:
    with suppress(OSError):
        path.touch()


def modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None

"""Single key presses, for views that `q` quits."""

import os
import select
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LOCAL_FLAGS, _CHARACTERS = 3, 6


def is_ours() -> bool:
    """Whether input is a terminal that may be read now. A background job that reads it is suspended."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def unbuffered() -> Iterator[None]:
    """Keys arrive without Enter and are not echoed. Ctrl-C still works."""
    if not is_ours():
        yield
        return
    before, modes = termios.tcgetattr(0), termios.tcgetattr(0)
    modes[_LOCAL_FLAGS] &= ~(termios.ECHO | termios.ICANON)
    modes[_CHARACTERS][termios.VMIN], modes[_CHARACTERS][termios.VTIME] = 1, 0
    termios.tcsetattr(0, termios.TCSANOW, modes)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal was closed
            if is_ours():
                termios.tcsetattr(0, termios.TCSANOW, before)


def read_keys(seconds: float) -> bytes:
    """What is typed within this time. In a pipeline nothing is read, since a pager may want the keys."""
    if not (is_ours() and sys.stdout.isatty()):
        time.sleep(seconds)
        return b""
    with unbuffered(), suppress(OSError):  # the modes are set each time, since a shell resets them after Ctrl-Z
        if select.select([0], [], [], seconds)[0]:
            return os.read(0, 4096)
    return b""


def asks_to_quit(keys: bytes) -> bool:
    return b"q" in keys or keys == b"Q"  # a capital also ends the sequence that F2 sends

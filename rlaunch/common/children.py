"""Child processes that must not outlive the command that started them."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_PR_SET_PDEATHSIG = 1


def dies_with_us() -> Callable[[], None] | None:
    """A `preexec_fn` with which the kernel kills the child when this process ends, even by SIGKILL (Linux only)."""
    if sys.platform != "linux":
        return None
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    return arrange


@contextmanager
def tied(argv: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """`Popen`, but the child and all that it starts are killed when the block is left or this process dies.

    They run in a process group of their own, so they cannot read the terminal. Its leader is a shell that waits for
    our end of a pipe to close, which even SIGKILL brings about.
    """
    guard = subprocess.Popen(
        ["/bin/sh", "-c", "read line; kill -s KILL 0"], env={}, process_group=0,
        stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
    )  # fmt: skip
    with guard, subprocess.Popen(argv, process_group=guard.pid, **options) as child:
        try:
            yield child
        finally:
            os.killpg(guard.pid, signal.SIGKILL)

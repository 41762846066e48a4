"""A keeper that starts before its run exists, so that its imports overlap with the command's own work."""

import os
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rlaunch.common.own_module import own_module_argv
from rlaunch.runs.marks import KEEPER_MARK

KEEPER_ARGV = own_module_argv("rlaunch.keeper.keeper")
MAX_DESCRIPTORS = 200  # Linux passes at most 253 in one message
_waiting: list[tuple[subprocess.Popen[bytes], socket.socket]] = []


@contextmanager
def spare_keeper() -> Iterator[None]:
    """A spare that gets no run is ended with the block, and exits by itself if this process is killed."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = subprocess.Popen(
                KEEPER_ARGV,
                env={**os.environ, KEEPER_MARK: ""},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        _waiting.append((process, ours))
        try:
            yield
        finally:
            if _waiting:
                _waiting.clear()
                process.kill()
                process.wait()


def assign(run_path: Path, environ: Mapping[str, str], log: int, held: Sequence[int]) -> subprocess.Popen[bytes] | None:
    """Give the run to the spare, if there is one that suits it. It keeps the descriptors in `held` open."""
    if not _waiting or environ != os.environ or len(held) >= MAX_DESCRIPTORS:
        return None
    process, connection = _waiting[0]
    try:
        socket.send_fds(connection, [os.fsencode(run_path)], [log, *held])
    except BrokenPipeError:
        return None
    _waiting.clear()
    return process


def await_run() -> str:
    """In the spare: the folder of its run, or nothing if the command ended without one."""
    with socket.socket(fileno=os.dup(0)) as connection:
        path, descriptors, _, _ = socket.recv_fds(connection, 65536, MAX_DESCRIPTORS)
    if path:
        for stream in (1, 2):
            os.dup2(descriptors[0], stream)
        os.close(descriptors[0])
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.environ[KEEPER_MARK] = os.fsdecode(path)
    return os.fsdecode(path)

"""Files that other processes read while we write them."""

import errno
import fcntl
import hashlib
import json
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

import msgspec

from rlaunch.common.errors import RunError

T = TypeVar("T")
# What a cluster's file system answers where it has no locks, as Lustre does when mounted `noflock`.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
STALE_TRIES = 20


def despite_stale_handles(action: Callable[[], T]) -> T:
    """On NFS, a file that another machine has just replaced fails with ESTALE. Opening it again finds the new one."""
    for attempt in range(STALE_TRIES - 1):
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            time.sleep(0.005 * attempt)
    return action()


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def replacing(path: Path, *, private: bool = False, durable: bool = False) -> Iterator[IO[bytes]]:
    """Write `path` so that a reader sees the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600 if private else 0o666)
        with open(descriptor, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(descriptor)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _try_machine_lock(path: Path) -> IO[bytes] | None:
    """A socket's name can be held by one process on this machine, whatever the file system."""
    if sys.platform != "linux":
        raise RunError(f"The file system of {path.parent} has no locks. Keep runs on another, with RLAUNCH_HOME.")
    folder = os.stat(path.parent)
    name = hashlib.sha256(os.fsencode(f"{folder.st_dev}:{folder.st_ino}:{path.name}")).hexdigest()
    with socket.socket(socket.AF_UNIX) as token:
        try:
            token.bind(f"\0rlaunch-lock-{name}")
        except OSError:
            return None
        return open(token.detach(), "rb")


def try_lock(path: Path) -> IO[bytes] | None:
    """An open file that holds the lock until it is closed, or None if another process holds it."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError as error:
        file.close()
        if error.errno not in _NO_LOCKS:
            raise
        return _try_machine_lock(path)
    return file


def wait_for_lock(path: Path, patience: float = math.inf, refusal: Exception | None = None) -> IO[bytes]:
    """Raises `refusal`, or TimeoutError, if another process still holds it after `patience` seconds."""
    deadline = time.monotonic() + patience
    while not (lock := try_lock(path)):
        if time.monotonic() >= deadline:
            raise refusal or TimeoutError(f"{path} is still locked")
        time.sleep(0.02)
    return lock


class Record(Generic[T]):
    """A JSON file with one typed value. `upgrade` turns an object of an earlier format into today's."""

    def __init__(
        self,
        path: Path,
        kind: type[T],
        *,
        private: bool = False,
        durable: bool = False,
        upgrade: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        self.path, self._kind, self._private, self._durable, self._upgrade = path, kind, private, durable, upgrade

    def read(self) -> T | None:
        """None if the file is missing, or was left unreadable by a power cut."""
        try:
            return self.require()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
            return None

    def require(self) -> T:
        stored = json.loads(despite_stale_handles(self.path.read_bytes))
        if self._upgrade and isinstance(stored, dict):
            try:
                stored = self._upgrade(stored)
            except (LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"{self.path} is damaged") from error
        return msgspec.convert(stored, self._kind)

    def exists(self) -> bool:
        return despite_stale_handles(self.path.exists)

    def write(self, value: T) -> None:
        # Unlike msgspec's encoder, json keeps the undecodable bytes that paths and variables may hold.
        text = json.dumps(msgspec.to_builtins(value), indent=1)
        with replacing(self.path, private=self._private, durable=self._durable) as file:
            file.write(text.encode())

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

"""Files that other processes read while we write them."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Generic, TypeVar

import msgspec

T = TypeVar("T")
# What a cluster's file system answers where it has no locks. Then everyone gets one.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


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


def try_lock(path: Path) -> IO[bytes] | None:
    """An open file that holds the lock until it is closed, or None if another process holds it."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return file


class Record(Generic[T]):
    """A JSON file with one typed value."""

    def __init__(self, path: Path, kind: type[T], *, private: bool = False, durable: bool = False) -> None:
        self.path, self._kind, self._private, self._durable = path, kind, private, durable

    def read(self) -> T | None:
        """None if the file is missing, or was left unreadable by a power cut."""
        try:
            return self.require()
        except (FileNotFoundError, NotADirectoryError, ValueError, msgspec.ValidationError):
            return None

    def require(self) -> T:
        return msgspec.convert(json.loads(self.path.read_bytes()), self._kind)

    def write(self, value: T) -> None:
        # Unlike msgspec's encoder, json keeps the undecodable bytes that paths and variables may hold.
        text = json.dumps(msgspec.to_builtins(value), indent=1)
        with replacing(self.path, private=self._private, durable=self._durable) as file:
            file.write(text.encode())

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

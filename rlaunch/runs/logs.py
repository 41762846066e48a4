"""Bounded logs, and reading them while they grow."""

import os
from contextlib import suppress
from pathlib import Path

from rlaunch.runs.transcript import Transcript

MAX_LOG_BYTES = 10 * 1024 * 1024


def older_part(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def plain(output: bytes) -> str:
    """Terminal output as text: progress bars as they were last drawn, and no colours or other control codes."""
    transcript = Transcript()
    transcript.feed(output)
    return "\n".join(transcript.take_all())


def tail(path: Path, size: int = 16 * 1024) -> list[str]:
    """A log's last lines, in a time that does not grow with it."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(os.fstat(file.fileno()).st_size - size, 0))
            lines = plain(file.read(size)).splitlines()
    except OSError:
        return []
    return lines[1:] if start and len(lines) > 1 else lines


def last_error(output: bytes) -> str:
    """The part of a program's last output that most likely explains its death."""
    text = plain(output).rstrip()
    start = max(text.rfind("Traceback (most recent call last):"), text.rfind("Fatal Python error:"))
    if start < 0:
        return "\n".join(text.splitlines()[-15:])
    lines = text[start:].splitlines()
    return "\n".join(lines if len(lines) <= 60 else [*lines[:20], "...", *lines[-39:]])


class LogWriter:
    """Keeps the current file and one older part. A full disk drops output, and the keeper reports it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("ab", buffering=0)

    def write(self, output: bytes) -> None:
        with suppress(OSError):
            if self._file.tell() + len(output) > MAX_LOG_BYTES:
                self._path.replace(older_part(self._path))
                full, self._file = self._file, self._path.open("ab", buffering=0)
                full.close()
            self._file.write(output)


class LogReader:
    """Each `read` gives what was written since the last, across rotations."""

    def __init__(self, path: Path, skip_existing: bool = False) -> None:
        self._path = path
        self._inode: int | None = None
        self._offset = 0
        with suppress(FileNotFoundError):
            if skip_existing:
                status = path.stat()
                self._inode, self._offset = status.st_ino, status.st_size

    def read(self) -> bytes:
        try:
            with self._path.open("rb") as file:
                inode, missed = os.fstat(file.fileno()).st_ino, b""
                if inode != self._inode or os.fstat(file.fileno()).st_size < self._offset:
                    missed, self._inode, self._offset = self._rest_of_older_part(), inode, 0
                file.seek(self._offset)
                fresh = file.read()
        except FileNotFoundError:
            return b""
        self._offset += len(fresh)
        return missed + fresh

    def _rest_of_older_part(self) -> bytes:
        with suppress(FileNotFoundError), older_part(self._path).open("rb") as file:
            if os.fstat(file.fileno()).st_ino == self._inode:
                file.seek(self._offset)
            return file.read()
        return b""

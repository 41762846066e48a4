"""Finds a run's event files, and keeps those from outside its directory under `tb/`."""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from rlaunch.curves.claims import read_claims
from rlaunch.curves.events import HEAD_BYTES
from rlaunch.curves.unclaimed import ProcessWatch, is_event_file, walk
from rlaunch.runs.rundir import RunDir

COPY_BYTES = 1024 * 1024
MAX_OPEN_SOURCES = 128
MAX_WATCH_PAUSE = 15.0
WALK_PAUSE_PER_ENTRY = 0.003
MAX_FOLDER_DEPTH = 4


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


class Copy:
    """Of a file on another file system. While the source is held open, deleting it loses nothing."""

    def __init__(self, source: Path, target: Path, hold: bool) -> None:
        self._source, self._target = source, target
        self._held = source.open("rb", buffering=0) if hold else None
        target.touch()
        self._size = target.stat().st_size

    def _fresh_bytes(self) -> bytes:
        with suppress(FileNotFoundError), nullcontext(self._held) if self._held else self._source.open("rb") as file:
            return os.pread(file.fileno(), COPY_BYTES, self._size)
        return b""

    def catch_up(self) -> Iterator[None]:
        while fresh := self._fresh_bytes():
            with self._target.open("r+b") as target:
                target.seek(self._size)
                target.write(fresh)
            self._size += len(fresh)
            yield


class EventFiles:
    """`paths` are all inside the run directory."""

    def __init__(self, run: RunDir, skipped: list[Path]) -> None:
        manifest = run.manifest()
        self._run, self._skipped = run, [run.keeper.path.parent, run.token.path.parent, *skipped]
        self._real = run.path.resolve()
        self._cwd, self._born = Path(manifest.cwd).resolve(), manifest.launches[0].time
        self.paths: dict[Path, None] = {}
        self._claims: set[str] = set()
        self._kept: set[tuple[Path, int]] = set()
        self._copies: list[Copy] = []
        self._watch = ProcessWatch()
        self._started = time.monotonic()
        self._next_walk, self._next_watch = 0.0, 0.0

    def _target_folder(self, source: Path) -> Path:
        """Named like the script's own folder, which is what TensorBoard shows."""
        folder = source.parent
        parts = folder.relative_to(self._cwd).parts if folder.is_relative_to(self._cwd) else folder.parts[1:]
        return self._run.events.joinpath(*parts[-MAX_FOLDER_DEPTH:])

    def _keep(self, path: Path, hard_link: Path | None = None) -> None:
        source = Path(os.path.realpath(path))
        if source.is_relative_to(self._real):
            self.paths[self._run.path / source.relative_to(self._real)] = None
            return
        content = hard_link if hard_link and hard_link.exists() else source
        if not content.is_file() or (key := (source, content.stat().st_ino)) in self._kept:
            return
        folder = self._target_folder(source)
        folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            target = folder / (f"{source.name}.{number}" if number else source.name)
            # One that is there already may be this file, kept by an earlier keeper.
            if not target.exists() or target.samefile(content) or _head(target) == _head(content) != b"":
                break
        with suppress(OSError):
            os.link(content, target)
        if not target.exists() or not target.samefile(content):
            self._copies.append(Copy(content, target, hold=len(self._copies) < MAX_OPEN_SOURCES))
        self._kept.add(key)
        self.paths[target] = None

    def _take(self, path: Path | None, hard_link: Path | None = None) -> None:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if path and path not in self.paths:
                self._keep(path, hard_link)

    def _walk_run(self) -> Iterator[None]:
        count = 0
        for entry in walk(self._run.path, self._skipped):
            count += 1
            if is_event_file(entry.name) and (path := Path(entry.path)) not in self.paths:
                with suppress(OSError):
                    # A linked folder may hold the files of earlier runs.
                    is_own = path.resolve().is_relative_to(self._real) or entry.stat().st_mtime >= self._born - 1
                    self._take(path if is_own and entry.is_file() else None)
            yield
        self._next_walk = time.monotonic() + count * WALK_PAUSE_PER_ENTRY

    def _watch_processes(self, supervisors: list[int]) -> Iterator[None]:
        for path in itertools.chain(self._watch.held_open(supervisors), self._watch.named_by_pid()):
            self._take(path)
            yield
        self._watch.forget_old_processes()
        now = time.monotonic()
        self._next_watch = now + min((now - self._started) / 5, MAX_WATCH_PAUSE)

    def refresh(self, supervisors: list[int], thorough: bool) -> Iterator[None]:
        """Yields wherever it can be paused. The costlier searches take turns, unless it is to be `thorough`."""
        for path, hard_link in read_claims(self._run, self._claims):
            self._take(path, hard_link)
            hard_link.unlink(missing_ok=True)
            yield
        if thorough or time.monotonic() >= self._next_walk:
            yield from self._walk_run()
        if thorough or time.monotonic() >= self._next_watch:
            yield from self._watch_processes(supervisors)
        for copy in self._copies:
            yield from copy.catch_up()

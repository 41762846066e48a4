"""Which logs are a run's: those that one of its processes opened for writing, and those in its own folder.

Python reports them through hook/sitecustomize.py. For a program that the hook does not reach, the keeper makes the
same reports from what it can see of the process.
"""

import ast
import glob
import itertools
import os
import re
import socket
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rlaunch.curves.hook.sitecustomize import is_log
from rlaunch.runs import private
from rlaunch.runs.rundir import RunDir

HOOK_VARIABLE = "RLAUNCH_WRITTEN_FILES"
HOOK_FOLDER = str(Path(__file__).with_name("hook"))
COPY_BYTES = 1024 * 1024
# Up to the end of the first event's time, which tells an event file from another of the same name.
HEAD_BYTES = 21
MAX_OPEN_SOURCES = 128
MAX_FOLDER_DEPTH = 4
MAX_SEARCHED_ENTRIES = 5000
MAX_SEARCH_PAUSE = 15.0
SEARCH_CPU_SHARE = 0.002  # once the run is old enough


def with_hook(environ: Mapping[str, str], run: RunDir) -> dict[str, str]:
    """The environment for one of the user's programs."""
    own = [folder for folder in [environ.get("PYTHONPATH")] if folder]
    return {**environ, "PYTHONPATH": os.pathsep.join([HOOK_FOLDER, *own]), HOOK_VARIABLE: str(run.written_files)}


def without_hook(environ: Mapping[str, str]) -> dict[str, str]:
    """The user's own environment, for a command that is called from within a run."""
    own = {name: value for name, value in environ.items() if name != HOOK_VARIABLE}
    if HOOK_FOLDER in (folders := own.get("PYTHONPATH", "").split(os.pathsep)):
        own["PYTHONPATH"] = os.pathsep.join(folder for folder in folders if folder != HOOK_FOLDER)
        if not own["PYTHONPATH"]:
            del own["PYTHONPATH"]
    return own


def interpreters(run: RunDir) -> list[dict[str, Any]]:
    """The `python`, `version` and `path` of each interpreter that has started in this launch, in that order."""
    reports = sorted(run.written_files.glob("*.python"), key=os.path.getmtime)
    return [ast.literal_eval(report.read_text()) for report in reports]


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name


@dataclass
class Log:
    key: str  # in the store's index
    path: Path
    label: str  # the path as the script's author thinks of it
    start: int = 0  # the bytes that it had before this run wrote to it
    opened: float | None = None
    link: Path | None = None  # a hard link, for when the script has deleted it
    is_named: bool = False  # by `metrics.file`
    is_certain: bool = False  # that all of it is the run's, as it is now

    @property
    def is_outside(self) -> bool:
        return os.path.isabs(self.key)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


class _Copy:
    """Of an event file on another file system. While the source is held open, deleting it loses nothing."""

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


def _walk(top: Path) -> Iterator[os.DirEntry[str]]:
    """Breadth first, through links but never in a circle. A folder may vanish at any moment."""
    folders, seen = deque([str(top)]), set()
    while folders:
        folder = folders.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    if entry.is_dir():
                        folders.append(entry.path)
                yield entry


def _descendants(roots: list[int]) -> Iterator[psutil.Process]:
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]) if roots else ():
        children[process.info["ppid"]].append(process)
    while roots:
        for child in children.pop(roots.pop(), []):
            roots.append(child.pid)
            yield child


class Logs:
    """`found` has each by its key. Event files are linked or copied into `tb/`, and other logs are read in place."""

    def __init__(self, run: RunDir) -> None:
        manifest = run.manifest()
        self._run, self._id, self._born = run, manifest.id, manifest.launches[0].time
        copy = manifest.working_copy and Path(manifest.working_copy)  # which is a link once the run has ended
        self._working_copy = str(copy.parent.resolve() / copy.name) if copy else ""
        self._real, self._cwd, self._output = run.path.resolve(), Path(manifest.cwd).resolve(), run.output
        self.found: dict[str, Log] = {}
        self._reports: set[str] = set()
        self._kept: dict[tuple[Path, int], Log] = {}
        self._copies: list[_Copy] = []
        self._marks: set[Path] = set()
        self._lives: dict[int, tuple[float, float]] = {}  # by pid, when it was the run's
        self._folders: set[str] = set()
        self._started, self._next_search = time.monotonic(), 0.0

    def _label(self, path: Path) -> str:
        path = Path(str(path).removeprefix(self._working_copy))
        roots = (self._real / self._run.events.name, self._output.resolve(), self._cwd, Path("/"))
        parts = next(path.relative_to(root) for root in roots if path.is_relative_to(root)).parts
        return "/".join(parts[-MAX_FOLDER_DEPTH - 1 :])

    def _keep_events(self, source: Path, content: Path) -> Log:
        if (identity := (source, content.stat().st_ino)) in self._kept:
            return self._kept[identity]
        first = self._run.events / self._label(source)
        first.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            target = first.with_name(f"{source.name}.{number}") if number else first
            # One that is there already may be this file, kept by an earlier keeper.
            if not target.exists() or target.samefile(content) or _head(target) == _head(content) != b"":
                break
        with suppress(OSError):
            os.link(content, target)
        if not target.exists() or not target.samefile(content):
            self._copies.append(_Copy(content, target, hold=len(self._copies) < MAX_OPEN_SOURCES))
        self._kept[identity] = Log(str(target.relative_to(self._run.path)), target, self._label(source))
        return self._kept[identity]

    def take(self, path: Path, report: Path | None = None) -> Log | None:
        """None if the file is not there, or is one of rlaunch's own."""
        source, link = Path(os.path.realpath(path)), report and report.with_suffix(".data")
        if source.name == "debug.log":
            folder = source.parent.parent
            source = folder / f"run-{re.sub(r'.*?run-[0-9_]+-', '', folder.name, count=1)}.wandb"
        in_copy = bool(self._working_copy) and source.is_relative_to(self._working_copy)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if source.is_relative_to(self._real) and not in_copy:
                key = str(source.relative_to(self._real))
                own = (self._run.metrics.name, self._run.progress.path.name, "metrics-before-resume", "tb/printed/")
                if key.startswith(own) or source.is_relative_to(self._run.code.resolve()):
                    return None
                log = Log(key, self._run.path / key, self._label(source))
            elif is_event_file(source):
                log = self._keep_events(source, link if link and link.exists() else source)
            else:
                log = Log(str(source).removeprefix(self._working_copy), source, self._label(source))
            log = self.found.setdefault(log.key, log)
            if report and is_event_file(source):
                report.with_suffix(".data").unlink(missing_ok=True)
            elif report and (log.opened is None or report.lstat().st_mtime < log.opened):
                log.opened, log.start, log.link = report.lstat().st_mtime, int(report.name.partition("-")[2]), link
            return log
        return None

    def named(self, patterns: list[str], has_ended: bool, until: float, is_certain: bool) -> None:
        """Mark the logs that `metrics.file` means. Unless the user `is_certain`, one that is not known to be the run's
        must have been written between its start and `until`."""
        paths = {Path(os.path.realpath(path)) for pattern in patterns for path in glob.glob(pattern, recursive=True)}
        written = {log.path.resolve() for log in self.found.values()} | {source for source, _ in self._kept}
        is_glob = any(map(glob.has_magic, patterns))
        for path in paths & written or paths:
            with suppress(OSError):
                is_recent = self._born - 1 <= path.stat().st_mtime <= until
                may_be_anothers = is_glob and is_log(str(path)) and not has_ended  # the run's own will be reported
                is_own = is_certain or path in written or (is_recent and not may_be_anothers)
                if is_own and path.is_file() and (log := self.take(path)):
                    log.is_named, log.is_certain = True, is_certain or path not in written

    def other_writer(self, log: Log, inode: int) -> str | None:
        """The name of another live run that writes this same file. Each of them leaves a mark in the home."""
        folder = private.home() / "writing"
        mark = folder / f"{inode}-{log.path.name[:100]}.{self._id}"
        with suppress(OSError):
            if mark not in self._marks:
                folder.mkdir(exist_ok=True)
                mark.unlink(missing_ok=True)
                mark.symlink_to(self._run.path)
                self._marks.add(mark)
            for other in folder.glob(f"{glob.escape(mark.stem)}.*"):
                if other != mark and (run := RunDir(other.readlink())).unended_mark.exists():
                    keeper = run.keeper.read()
                    is_gone = run.outcome.exists() or (keeper and time.time() - run.keeper.path.stat().st_mtime > 60)
                    if not is_gone:
                        return run.name
        return None

    def close(self) -> None:
        while self._marks:
            self._marks.pop().unlink(missing_ok=True)

    def _written_unreported(self, supervisors: list[int]) -> Iterator[Path | None]:
        """The logs that the processes hold open, and the event files that have their pids in their names."""
        for process in _descendants(supervisors):
            with suppress(psutil.Error, OSError):
                # A file's name has whole seconds, and so has the boot time from which a start is counted.
                self._lives[process.pid] = process.create_time() - 2, time.time() + 2 * MAX_SEARCH_PAUSE
                self._folders.add(process.cwd())
                held = (file.path for file in process.open_files() if getattr(file, "mode", "w") != "r")
                yield from map(Path, filter(is_log, held))
            yield None
        name = re.compile(rf"\.tfevents\.(\d+)\.{re.escape(socket.gethostname())}\.(\d+)\.\d")
        for folder in self._folders:
            for entry in itertools.islice(_walk(Path(folder)), MAX_SEARCHED_ENTRIES):
                match = name.search(entry.name)
                start, end = self._lives.get(int(match[2]), (0, -1)) if match else (0, -1)
                yield Path(entry.path) if match and start <= int(match[1]) <= end else None
        self._lives = {pid: life for pid, life in self._lives.items() if life[1] > time.time() - 300}

    def _in_own_folders(self) -> Iterator[Path | None]:
        for entry in itertools.chain(_walk(self._output), _walk(self._run.events)):
            with suppress(OSError):
                # A linked folder may hold the files of earlier runs.
                is_own = is_log(entry.path) and entry.is_file() and (
                    Path(entry.path).resolve().is_relative_to(self._real) or entry.stat().st_mtime >= self._born - 1
                )  # fmt: skip
                yield Path(entry.path) if is_own else None

    def _reported(self) -> Iterator[None]:
        folder = self._run.written_files
        for name in os.listdir(folder) if folder.is_dir() else ():
            if name not in self._reports and "." not in name:
                self.take((folder / name).readlink(), folder / name)
                self._reports.add(name)
                yield

    def refresh(self, supervisors: list[int], thorough: bool) -> Iterator[None]:
        """Yields wherever it can be paused. The search is costly, and so seldom made unless it is `thorough`."""
        paths: list[Path] = []
        if thorough or time.monotonic() >= self._next_search:
            spent, since = 0.0, time.process_time()
            for path in itertools.chain(self._written_unreported(supervisors), self._in_own_folders()):
                paths += [path] if path else []
                spent += time.process_time() - since
                yield
                since = time.process_time()
            age, spent = time.monotonic() - self._started, spent + time.process_time() - since
            self._next_search = time.monotonic() + max(
                min(age / 5, MAX_SEARCH_PAUSE), min(spent / SEARCH_CPU_SHARE, age)
            )
        yield from self._reported()  # last, since a report says more of a file, and is there before the file is
        for path in paths:
            self.take(path)
            yield
        for copy in self._copies:
            yield from copy.catch_up()

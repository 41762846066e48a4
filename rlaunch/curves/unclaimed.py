"""Event files of programs that the hook does not reach: other languages, `python -I`, or a replaced PYTHONPATH."""

import os
import re
import socket
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

MAX_SEARCHED_ENTRIES = 5000
# A pid is taken as the run's for this long after its process was last seen.
PID_SECONDS = 30


def is_event_file(name: str) -> bool:
    return "tfevents" in name


def walk(top: Path, skipped: Iterable[Path] = ()) -> Iterator[os.DirEntry[str]]:
    """Breadth first, through links but never in a circle. A folder may vanish at any moment."""
    folders, seen = deque([str(top)]), {os.path.realpath(folder) for folder in skipped}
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
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process)
    while roots:
        for child in children.pop(roots.pop(), []):
            roots.append(child.pid)
            yield child


class ProcessWatch:
    """Takes a file only on proof that one of the run's processes wrote it."""

    def __init__(self) -> None:
        self._lives: dict[int, tuple[float, float]] = {}
        self._folders: set[str] = set()
        self._name = re.compile(rf"\.tfevents\.(\d+)\.{re.escape(socket.gethostname())}\.(\d+)\.\d")

    def held_open(self, supervisors: list[int]) -> Iterator[Path | None]:
        """The event files that their descendants are writing. None comes between them, as a chance to pause."""
        for process in _descendants(supervisors) if supervisors else ():
            with suppress(psutil.Error, OSError):
                # A file's name has whole seconds, and so has the boot time from which a start is counted.
                self._lives[process.pid] = process.create_time() - 2, time.time() + PID_SECONDS
                self._folders.add(process.cwd())
                for file in process.open_files():
                    if is_event_file(os.path.basename(file.path)) and getattr(file, "mode", "w") != "r":
                        yield Path(file.path)
            yield None

    def named_by_pid(self) -> Iterator[Path | None]:
        """PyTorch's writer keeps no file open, but puts the time, the host and its pid in the name."""
        for folder in self._folders:
            for entry in islice(walk(Path(folder)), MAX_SEARCHED_ENTRIES):
                match = self._name.search(entry.name)
                start, end = self._lives.get(int(match[2]), (0, -1)) if match else (0, -1)
                yield Path(entry.path) if match and start <= int(match[1]) <= end else None

    def forget_old_processes(self) -> None:
        self._lives = {pid: life for pid, life in self._lives.items() if life[1] > time.time() - 10 * PID_SECONDS}

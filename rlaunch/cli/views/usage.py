"""The CPU and memory that programs use, with all that they have started."""

from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    cores: float
    memory_bytes: int


def measure(pids: list[int]) -> dict[int, Usage]:
    """CPU use is measured between two calls, so the first gives 0."""
    known: dict[int, psutil.Process] = {}
    children: dict[int, list[int]] = defaultdict(list)
    for process in psutil.process_iter(["ppid"]) if pids else ():  # it keeps each object, and so its last reading
        known[process.pid] = process
        children[process.info["ppid"]].append(process.pid)
    usage = {}
    for pid in known.keys() & pids:
        family, cores, memory = [pid], 0.0, 0
        for member in family:
            family += children.pop(member, [])
            with suppress(psutil.Error):
                cores += known[member].cpu_percent() / 100
                memory += known[member].memory_info().rss
        usage[pid] = Usage(cores, memory)
    return usage

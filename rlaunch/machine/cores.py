"""The cores and memory that a run may use."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rlaunch.common.errors import UserError


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's control group and each one above it, in version 2's tree and in version 1's of `controller`.

    In a container only the top of a tree may exist, and it then holds the container's limits.
    """
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                tree, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
                yield from (tree / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Empty where the file is missing or sets no limit, which version 2 writes as `max` and version 1 as -1."""
    try:
        return [number for word in path.read_text().split() if (number := int(word)) > 0]
    except (OSError, ValueError):
        return []


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """In bytes."""
    for folder in _cgroup_folders("memory", root):
        yield from _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")


def core_quotas(root: Path = Path("/")) -> Iterator[int]:
    for folder in _cgroup_folders("cpu", root):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [number for name in names for number in _numbers(folder / name)]:
            case [quota, period]:
                yield math.ceil(quota / period)


def usable_core_count(pinned: list[int] | None = None) -> int:
    """A container may see every core of its host, yet have the time of only a few."""
    return min([len(pinned or allowed_cores()), *core_quotas()])


def split_list(value: str | tuple[str, ...]) -> list[str]:
    text = value if isinstance(value, str) else ",".join(value)
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_cores(value: str | tuple[str, ...] | None) -> list[int] | None:
    """`0-2,5` as `[0, 1, 2, 5]`."""
    if value is None:
        return None
    if not hasattr(os, "sched_setaffinity"):
        raise UserError("--cpus: this system cannot pin processes to cores. Leave it out.")
    allowed, chosen = allowed_cores(), set[int]()
    for item in split_list(value) or [""]:
        match = re.fullmatch(r"(\d{1,4})(?:\s*-\s*(\d{1,4}))?", item)
        cores = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not cores:
            raise UserError(f"--cpus: '{item}' is not a core or a range. Write it like 0-5 or 0,2,4.")
        chosen.update(cores)
    if missing := chosen.difference(allowed):
        raise UserError(f"--cpus: core {min(missing)} is not available. Choose from {','.join(map(str, allowed))}.")
    return sorted(chosen)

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


def cgroup_limits(name: str) -> Iterator[list[int]]:
    """The numbers in a limit's file, for this process's control group and each one above it."""
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):
                yield [int(word) for word in (Path("/sys/fs/cgroup") / folder / name).read_text().split()]


def usable_core_count(pinned: list[int] | None = None) -> int:
    """A container may see every core of its host, yet have the time of only a few."""
    quotas = (math.ceil(quota / period) for quota, period in cgroup_limits("cpu.max"))
    return min([len(pinned or allowed_cores()), *quotas])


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

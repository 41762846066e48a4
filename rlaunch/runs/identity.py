"""A process's identity. A pid alone will not do, since pids are reused."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import Struct


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _birth(pid: int) -> str | None:
    """When the process began, in a form that setting the clock does not change. None once it has exited."""
    if sys.platform == "linux":
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return None
        return None if fields[0] in b"ZX" else f"{_boot_id()}:{int(fields[19])}"
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    except psutil.Error:
        return None


class Identity(Struct, frozen=True):
    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> "Identity":
        return cls(pid, _birth(pid) or "")

    @classmethod
    def own(cls) -> "Identity":
        return cls.of(os.getpid())

    def is_alive(self) -> bool:
        return _birth(self.pid) == self.birth

    def is_of_this_boot(self) -> bool:
        return sys.platform == "linux" and self.birth.startswith(_boot_id())

    def signal(self, *numbers: int) -> None:
        for number in numbers:
            if self.is_alive():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(self.pid, number)


def is_alive(identity: Identity | None) -> bool:
    return identity is not None and identity.is_alive()

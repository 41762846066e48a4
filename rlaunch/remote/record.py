"""What this home remembers of its hosts. Local commands read this, so it imports little."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from rlaunch.common.errors import RunError
from rlaunch.runs import home
from rlaunch.runs.files import Record, try_lock

HOST_FORMAT = 1


class HostRecord(Struct, kw_only=True):
    format: int = HOST_FORMAT
    python: str | None = None
    runs: dict[str, dict[str, Any]] = {}  # each one's status when it was last seen
    sweeps: list[str] = []
    # Set before a run is sent, so that the run is found even if the link drops before the answer.
    expects_runs: bool = False
    variables: list[str] = []  # the names of those that the user's profiles have sent there

    def has(self, name: str) -> bool:
        return name in self.runs or name in self.sweeps


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for its turn."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while (lock := try_lock(path)) is None:
        time.sleep(0.02)
    with lock:
        yield


def origin() -> str:
    """The name by which hosts know this home."""
    record = Record(home.hosts_folder() / ".origin.json", str, durable=True)
    with locked(home.hosts_folder() / ".lock"):
        if (name := record.read()) is None:
            record.write(name := secrets.token_hex(6))
    return name


class HostFile:
    def __init__(self, name: str) -> None:
        self._record = Record(home.hosts_folder() / name / "host.json", HostRecord, durable=True)
        self.path = self._record.path

    def read(self) -> HostRecord:
        found = (Record(self.path, dict[str, Any]).read() or {}).get("format")
        if isinstance(found, int) and found > HOST_FORMAT:
            raise RunError(f"{self.path} has format {found}. Upgrade rlaunch to use that host.")
        # The host knows which runs are ours, so a damaged record loses none.
        return self._record.read() or HostRecord(expects_runs=self.path.exists())

    @contextmanager
    def changing(self) -> Iterator[HostRecord]:
        with locked(self.path.with_name(".lock")):
            record = self.read()
            yield record
            self._record.write(record)


def host_names() -> list[str]:
    return [path.parent.name for path in sorted(home.hosts_folder().glob("*/host.json"))]


def hosts_that_have(name: str) -> list[str]:
    """Those on which a run or sweep of this name was last seen."""
    found = []
    for host in host_names():
        with suppress(RunError):
            found += [host] * HostFile(host).read().has(name)
    return found

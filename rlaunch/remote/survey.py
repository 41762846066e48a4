"""The remembered runs: how they stand now, and which of them a name means."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeVar
from urllib.parse import urlparse

import msgspec
from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.remote.hosts import Host
from rlaunch.remote.record import host_names, hosts_that_have
from rlaunch.remote.requests import Survey, Surveyed
from rlaunch.remote.ssh import UnreachableError
from rlaunch.runs import home
from rlaunch.runs.status import RunStatus

UNREACHABLE = "unreachable"
ANSWER_SECONDS = 30
MAX_AT_ONCE = 32

T = TypeVar("T")
Tell = Callable[[str], object]


class Remote(NamedTuple):
    """A run or a sweep on a host."""

    host: Host
    name: str

    def __str__(self) -> str:
        return f"{self.host.name}:{self.name}"


def on_each(hosts: Sequence[Host], action: Callable[[Host], T]) -> list[T]:
    """At once, so that several silent hosts take no longer than one."""
    with ThreadPoolExecutor(MAX_AT_ONCE) as pool:
        return list(pool.map(action, hosts))


def hosts_with_runs(tell: Tell) -> list[Host]:
    found = []
    for name in host_names():
        try:
            record = (host := Host(name)).file.read()
            found += [host] * (record.expects_runs or bool(record.runs))
        except UserError as error:
            tell(str(error))
    return found


def remember(host: Host, statuses: Iterable[RunStatus]) -> None:
    with host.file.changing() as record:
        record.runs |= {status.name: msgspec.to_builtins(status) for status in statuses}


def refresh(host: Host, *also: str) -> dict[str, RunStatus]:
    """Ask the host about its remembered runs, and remember the runs named in `also` from now on."""
    before = host.file.read().runs
    answer = host.ask(Survey(names=[*before, *also]), Surveyed, ANSWER_SECONDS)
    found = {status.name: status for status in answer.runs}
    with host.file.changing() as record:
        added_meanwhile = {name: seen for name, seen in record.runs.items() if name not in before}
        record.runs, record.sweeps = added_meanwhile | msgspec.to_builtins(found), answer.sweeps
    return found


def last_seen(host: Host) -> dict[str, RunStatus]:
    statuses = {}
    for name, seen in host.file.read().runs.items():
        with suppress(msgspec.ValidationError):
            statuses[name] = msgspec.convert(seen, RunStatus)
    return statuses


def _out_of_sight(status: RunStatus, cause: str) -> RunStatus:
    if status.has_ended:
        return status
    processes = [replace(process, state=UNREACHABLE, pid=None) for process in status.processes]
    reason = f"{cause}. It was last seen {status.state}, and may well be going on"
    return replace(status, state=UNREACHABLE, reason=reason, steps_per_second=0, seconds_left=None, processes=processes)


def statuses_on(host: Host, tell: Tell) -> dict[str, RunStatus]:
    """As the host itself gives them. One that cannot be asked has stopped no run, so none is said to have failed."""
    try:
        return refresh(host)
    except UserError as error:
        tell(str(error))
        cause = f"{host.name} cannot be asked" + (f" ({error.cause})" if isinstance(error, UnreachableError) else "")
        return {name: _out_of_sight(status, cause) for name, status in last_seen(host).items()}


def is_listed_here(status: RunStatus) -> bool:
    """Whether this very run is in the local list too, as it is when the machines share a home."""
    run = home.listed_run(status.name)
    manifest = run.manifest_file.read() if run else None
    return bool(run and manifest and (str(run.path), manifest.launches[-1].host) == (status.dir, status.host))


def seen_from_here(host: Host, status: RunStatus) -> RunStatus:
    """Under a name that finds it: HOST:NAME, where the plain one would mean another run too."""
    is_unique = hosts_that_have(status.name) == [host.name] and not home.listed_run(status.name)
    port = urlparse(status.tensorboard).port if status.tensorboard else None
    tunnel = f"ssh -N -L {port}:127.0.0.1:{port} {host.name}" if port else None
    name = status.name if is_unique else str(Remote(host, status.name))
    return replace(status, name=name, host=host.name, tunnel=status.tunnel or tunnel)


def all_statuses(tell: Tell) -> list[tuple[Remote, RunStatus]]:
    hosts = hosts_with_runs(tell)
    by_host = zip(hosts, on_each(hosts, lambda host: statuses_on(host, tell)), strict=True)
    return [
        (Remote(host, name), seen_from_here(host, status))
        for host, statuses in by_host
        for name, status in statuses.items()
        if not is_listed_here(status)
    ]


def find(reference: str, tell: Tell) -> Remote | None:
    """What a name that means nothing on this machine means on a host."""
    host_name, colon, name = reference.partition(":")
    if colon:
        return Remote(Host(host_name), name) if name else None
    if not hosts_that_have(reference):  # it may have started since we last looked
        all_statuses(tell)
    found = [Remote(Host(host), reference) for host in hosts_that_have(reference)]
    if len(found) > 1:
        raise UserError(f"Several hosts have a run named '{reference}'. Name one: {', '.join(map(str, found))}.")
    return found[0] if found else None

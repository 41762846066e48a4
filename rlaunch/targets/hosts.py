"""A host: how to ask its rlaunch something, what this home remembers of it, and which of its runs a name means."""

import glob
import os
import platform
import secrets
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlparse

import msgspec
from msgspec import Struct
from msgspec.structs import replace

import rlaunch
from rlaunch.common.errors import RunError, TryLater, UserError
from rlaunch.runs import home
from rlaunch.runs.files import Record, wait_for_lock
from rlaunch.runs.status import RunStatus
from rlaunch.targets import requests
from rlaunch.targets.ssh import ANSWER_SECONDS, SHELL_SECONDS, Connection, UnreachableError, last_line

HOST_FORMAT = 1
# Where `doctor --host` suggests installing, within the user's home on the host.
USUAL_VENV = ".local/share/rlaunch/venv"
NOT_FOUND = 127
UNREACHABLE = "unreachable"
LIST_SECONDS = 14  # a list of all runs waits less for one host's shell than a command that needs that host
MAX_AT_ONCE = 32

T = TypeVar("T")
Tell = Callable[[str], object]


class NotInstalledError(RunError):
    def __init__(self, host: "Host", said: str = "") -> None:
        where = f" in {host.python}" if host.python else ""
        self.problem = f"{host.name} has no rlaunch{where} that takes commands over ssh" + (said and f" ({said})")
        super().__init__(f"{self.problem}. `rlaunch doctor --host {host.name}` prints the command that installs it.")


class RefusalError(UserError):
    """The host has answered that it cannot do it."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class HostRecord(Struct, kw_only=True):
    format: int = HOST_FORMAT
    python: str | None = None
    runs: dict[str, dict[str, Any]] = {}  # each one's status when it was last seen
    sweeps: list[str] = []
    # Set before a run is sent, so that the run is found even if the link drops before the answer.
    expects_runs: bool = False
    variables: list[str] = []  # the names of those that the user's profiles have sent there


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for its turn."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with wait_for_lock(path):
        yield


def _origin() -> str:
    """The name by which hosts know this home."""
    record = Record(home.hosts_folder() / ".origin.json", str, durable=True)
    with locked(home.hosts_folder() / ".lock"):
        if (name := record.read()) is None:
            record.write(name := secrets.token_hex(6))
    return name


def describe_own() -> requests.Description:
    package, source = Path(rlaunch.__file__).parent, sha256()
    for name in sorted(glob.glob("**/*.py", root_dir=package, recursive=True)):  # unlike Path.glob, it follows links
        source.update(os.fsencode(name) + (package / name).read_bytes())
    return requests.Description(
        version("rlaunch"), source.hexdigest()[:12], sys.executable, platform.python_version(),
        has_rsync=bool(shutil.which("rsync")),
    )  # fmt: skip


class Host:
    def __init__(self, name: str, python: str | None = None, environ: Mapping[str, str] = os.environ) -> None:
        """A `python` that is given is remembered once it has worked. An empty one means the usual places."""
        self.name, self.connection, self._given_python = name, Connection(name, environ), python
        self._file = Record(home.hosts_folder() / name / "host.json", HostRecord, durable=True)

    # What is remembered

    def record(self) -> HostRecord:
        found = (Record(self._file.path, dict[str, Any]).read() or {}).get("format")
        if isinstance(found, int) and found > HOST_FORMAT:
            raise RunError(f"{self._file.path} has format {found}. Upgrade rlaunch to use that host.")
        # The host knows which runs are ours, so a damaged record loses none.
        return self._file.read() or HostRecord(expects_runs=self._file.exists())

    @contextmanager
    def _changing(self) -> Iterator[HostRecord]:
        with locked(self._file.path.with_name(".lock")):
            record = self.record()
            yield record
            self._file.write(record)

    def forget(self) -> None:
        self._file.remove()

    def expect_runs(self, variables: Iterable[str]) -> None:
        with self._changing() as record:
            record.expects_runs, record.variables = True, sorted({*record.variables, *variables})

    def remember(self, statuses: Iterable[RunStatus]) -> None:
        with self._changing() as record:
            record.runs |= {status.name: msgspec.to_builtins(status) for status in statuses}

    def last_seen(self) -> dict[str, RunStatus]:
        statuses = {}
        for name, seen in self.record().runs.items():
            with suppress(msgspec.ValidationError):
                statuses[name] = msgspec.convert(seen, RunStatus)
        return statuses

    # Asking

    @property
    def python(self) -> str | None:
        return self.record().python if self._given_python is None else self._given_python or None

    @property
    def python_variable(self) -> str:
        """Sets $p in sh to the interpreter. It may have been named from ~, or by its environment's folder."""
        python = self.python or ""
        word = f'"$HOME"/{shlex.quote(python[2:])}' if python.startswith("~/") else shlex.quote(python)
        return f'p={word}; [ -d "$p" ] && p="$p/bin/python"'

    def _script(self, *arguments: str) -> str:
        """Runs rlaunch there. ssh starts a shell that has activated no environment, so PATH is the last resort."""
        # sh outlives rlaunch, since ssh reports a death by a signal, as after Ctrl-C, just as it does a lost link.
        words = f"{shlex.join([requests.COMMAND, *arguments])}; exit"
        if self.python:
            check = f'command -v "$p" >/dev/null || exit {NOT_FOUND}'
            return f'{self.python_variable}; {check}; trap : INT; "$p" -P -m rlaunch {words}'
        places = f'"$HOME/{USUAL_VENV}/bin/rlaunch" "$HOME/.local/bin/rlaunch" "$(command -v rlaunch)"'
        return f'trap : INT; for p in {places}; do [ -x "$p" ] || continue; "$p" {words}; done; exit {NOT_FOUND}'

    def _encoded(self, request: requests.Request) -> str:
        return requests.encode(replace(request, origin=_origin()))

    def ask(
        self,
        request: requests.Request,
        kind: type[T],
        seconds: float = ANSWER_SECONDS,
        shell_seconds: float = SHELL_SECONDS,
    ) -> T:
        done = self.connection.run(self._script(), self._encoded(request).encode(), seconds, shell_seconds)
        _, mark, rest = done.stdout.rpartition(requests.ANSWER_MARK.encode())
        if not mark:
            said = last_line(done.stderr)
            if done.returncode in (NOT_FOUND, 2) or "No module named rlaunch" in said:
                raise NotInstalledError(self, said)
            raise RunError(f"rlaunch failed on {self.name}: {said or f'exit status {done.returncode}'}.")
        if self.python != self.record().python:
            with self._changing() as record:
                record.python = self.python
        try:
            answer = requests.decode(rest.partition(b"\n")[0], requests.Answer)
            if answer.error is None:
                return msgspec.convert(answer.value, kind)
        except ValueError as error:
            raise RunError(f"The answer of {self.name} makes no sense ({error}). Upgrade rlaunch there.") from None
        message = f"On {self.name}: {answer.error}"
        raise TryLater(message) if answer.may_pass else RefusalError(message, answer.exit_status or 1)

    def output_of(self, call: requests.Call | requests.StoredCall, seconds: float) -> bytes:
        return self.connection.run(self._script(self._encoded(call)), seconds=seconds).stdout

    def carry_out(self, call: requests.Call | requests.StoredCall, with_input: bool = False) -> int:
        """As if it had been typed there. Returns its exit status.

        Without a terminal, only a command that reads its input gets ours, or ssh would eat a `while read` loop's.
        """
        if isinstance(call, requests.Call) and (self._given_python is not None or not self._file.exists()):
            self.ask(requests.Describe(), requests.Description)  # tells an old or missing rlaunch from a failure
        script = self._script(self._encoded(call))
        if all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
            status = self.connection.in_terminal(script)
        else:
            status = self.connection.relay(script, with_input)
        if status == NOT_FOUND:
            raise NotInstalledError(self)
        return status

    # Its runs

    def refresh(self, *also: str, shell_seconds: float = SHELL_SECONDS) -> dict[str, RunStatus]:
        """Ask about the remembered runs, and remember the runs named in `also` from now on."""
        before = self.record().runs
        answer = self.ask(requests.ListRuns(names=[*before, *also]), requests.Listed, shell_seconds=shell_seconds)
        found = {status.name: status for status in answer.runs}
        with self._changing() as record:
            added_meanwhile = {name: seen for name, seen in record.runs.items() if name not in before}
            record.runs, record.sweeps = added_meanwhile | msgspec.to_builtins(found), answer.sweeps
        return found

    def statuses(self, tell: Tell, shell_seconds: float = SHELL_SECONDS) -> dict[str, RunStatus]:
        """A host that cannot be asked has stopped no run, so none is said to have failed."""
        try:
            return self.refresh(shell_seconds=shell_seconds)
        except UserError as error:
            tell(str(error))
            cause = f"{self.name} cannot be asked" + (
                f" ({error.cause})" if isinstance(error, UnreachableError) else ""
            )
            return {name: _unreachable(status, cause) for name, status in self.last_seen().items()}

    def seen_from_here(self, status: RunStatus, holders: Mapping[str, list[str]] | None = None) -> RunStatus:
        """Under a name that finds it: HOST:NAME, where the plain one would mean another run too."""
        holders = hosts_by_name() if holders is None else holders
        is_unique = holders.get(status.name) == [self.name] and not home.listed_run(status.name)
        port = urlparse(status.tensorboard).port if status.tensorboard else None
        tunnel = f"ssh -N -L {port}:127.0.0.1:{port} {self.name}" if port else None
        name = status.name if is_unique else str(Remote(self, status.name))
        return replace(status, name=name, host=self.name, tunnel=status.tunnel or tunnel)


class Remote(NamedTuple):
    """A run or a sweep on a host."""

    host: Host
    name: str

    def __str__(self) -> str:
        return f"{self.host.name}:{self.name}"


def _unreachable(status: RunStatus, cause: str) -> RunStatus:
    if status.has_ended:
        return status
    processes = [replace(process, state=UNREACHABLE, pid=None) for process in status.processes]
    reason = f"{cause}. It was last seen {status.state}, and may well be going on"
    return replace(status, state=UNREACHABLE, reason=reason, steps_per_second=0, seconds_left=None, processes=processes)


def named_variables(names: Iterable[str]) -> dict[str, str]:
    try:
        return {name: os.environ[name] for name in names}
    except KeyError as error:
        raise UserError(
            f"send_environ names {error.args[0]}, which is not set here. Export it, or take it off the list."
        ) from None


def host_names() -> list[str]:
    return [path.parent.name for path in sorted(home.hosts_folder().glob("*/host.json"))]


def hosts_by_name() -> dict[str, list[str]]:
    """For each name of a run or a sweep, the hosts on which it was last seen."""
    found: dict[str, list[str]] = {}
    for host in host_names():
        with suppress(UserError):
            record = Host(host).record()
            for name in {*record.runs, *record.sweeps}:
                found.setdefault(name, []).append(host)
    return found


def hosts_with_runs(tell: Tell) -> list[Host]:
    found = []
    for name in host_names():
        try:
            record = (host := Host(name)).record()
            found += [host] * (record.expects_runs or bool(record.runs))
        except UserError as error:
            tell(str(error))
    return found


def on_each(hosts: Sequence[Host], action: Callable[[Host], T]) -> list[T]:
    """At once, so that several silent hosts take no longer than one."""
    with ThreadPoolExecutor(MAX_AT_ONCE) as pool:
        return list(pool.map(action, hosts))


def is_listed_here(status: RunStatus) -> bool:
    """Whether this very run is in the local list too, as it is when the machines share a home."""
    run = home.listed_run(status.name)
    manifest = run.manifest_file.read() if run else None
    return bool(run and manifest and (str(run.path), manifest.launches[-1].host) == (status.dir, status.host))


def all_statuses(tell: Tell) -> list[tuple[Remote, RunStatus]]:
    hosts = hosts_with_runs(tell)
    answers, holders = on_each(hosts, lambda host: host.statuses(tell, LIST_SECONDS)), hosts_by_name()
    return [
        (Remote(host, name), host.seen_from_here(status, holders))
        for host, statuses in zip(hosts, answers, strict=True)
        for name, status in statuses.items()
        if not is_listed_here(status)
    ]


def find(reference: str, tell: Tell) -> Remote | None:
    """What a name that means nothing on this machine means on a host."""
    host_name, colon, name = reference.partition(":")
    if colon:
        return Remote(Host(host_name), name) if name else None
    if reference not in hosts_by_name():  # it may have started since the hosts were last asked
        all_statuses(tell)
    found = [Remote(Host(host), reference) for host in hosts_by_name().get(reference, [])]
    if len(found) > 1:
        raise UserError(f"Several hosts have a run named '{reference}'. Name one: {', '.join(map(str, found))}.")
    return found[0] if found else None

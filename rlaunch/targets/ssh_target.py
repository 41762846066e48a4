"""An SSH host as a sweep's target. The sweep's runs go through the host's own queue."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

from msgspec.structs import replace

from rlaunch.common.errors import RunError, TryLater, UserError
from rlaunch.config.schema import Profile
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus
from rlaunch.targets import requests, transfer
from rlaunch.targets.hosts import Host, RefusalError, Tell, named_variables, on_each
from rlaunch.targets.target import Job, Report

START_SECONDS = 300
STOP_SECONDS = 3600
# Each request starts an interpreter on the host, so a full host is not asked all the time.
POLL_SECONDS = 3
FULL_SECONDS = 10


@contextmanager
def _may_pass(*final: type[UserError]) -> Iterator[None]:
    """Only the `final` errors say something about a job. After any other, nothing is known."""
    try:
        yield
    except (UserError, OSError) as error:
        if isinstance(error, (TryLater, *final)):
            raise
        raise TryLater(str(error)) from None


class SshTarget:
    def __init__(
        self, name: str, environ: Mapping[str, str], parcel: transfer.Parcel, kill_after: float | None = None
    ) -> None:
        self._kill_after = kill_after
        self.name, self._host, self._parcel = name, Host(name, environ=environ), parcel
        self._statuses: dict[str, RunStatus | None] = {}
        self._lack: str | None = None
        self._full_until = 0.0
        self._is_filling = False  # it took the last job, so the next should not wait for a poll

    @cached_property
    def _cwd(self) -> str:
        with _may_pass():
            return transfer.deliver(self._host, self._parcel).cwd

    def _as_sent(self, job: Job) -> Job:
        environ = {name: job.environ[name] for name in job.profile.send_environ if name in job.environ}
        return replace(job, cwd=self._cwd, code=None, environ=environ)

    def _note(self, seen: dict[str, requests.Seen]) -> dict[str, Report]:
        self._statuses |= {id: one.status for id, one in seen.items()}
        self._host.remember(one.status for one in seen.values() if one.status)
        if any(one.report.state != "live" for one in seen.values()):
            self._full_until = 0
        return {id: one.report for id, one in seen.items()}

    def lacks(self, job: Job) -> str | None:
        if time.monotonic() > self._full_until:
            with _may_pass(RefusalError):
                lack = self._host.ask(requests.Lacks(self._as_sent(job)), str)
            self._lack, self._full_until = lack or None, time.monotonic() + FULL_SECONDS if lack else 0
        return self._lack

    def start(self, job: Job) -> Report:
        try:
            with _may_pass(RefusalError):
                self._host.expect_runs(job.profile.send_environ)
                seen = self._host.ask(requests.Start(self._as_sent(job)), requests.Seen, START_SECONDS)
                self._is_filling = True
                return self._note({job.id: seen})[job.id]
        except RefusalError:
            # An earlier request may still be on its way, and must not make a run that nobody watches.
            self.stop([job.id], "it could not start", wait=False)
            raise

    def poll(self, ids: Sequence[str]) -> dict[str, Report]:
        request, self._is_filling = requests.Poll(list(ids), 0 if self._is_filling else POLL_SECONDS), False
        with _may_pass():
            return self._note(self._host.ask(request, dict[str, requests.Seen])) if ids else {}

    def stop(self, ids: Sequence[str], reason: str, wait: bool) -> dict[str, Report]:
        request = requests.Stop(list(ids), reason, wait, self._kill_after)
        with _may_pass():
            return self._note(self._host.ask(request, dict[str, requests.Seen], STOP_SECONDS)) if ids else {}

    def fetch(self, id: str, into: RunDir) -> None:
        if id not in self._statuses:
            self.poll([id])
        if (status := self._statuses[id]) and status.state != "queued":
            with _may_pass():
                transfer.copy_run(self._host, status, into, weights=False)


def check_hosts(listed: str, profiles: Sequence[Profile], tell: Tell) -> list[str]:
    """The names in `listed`. A sweep waits for a host that is away, so a mistyped name must show now."""
    if not (names := list(dict.fromkeys(filter(None, (name.strip() for name in listed.split(",")))))):
        raise UserError("--hosts takes the names of machines, such as --hosts lab1,lab2.")
    named_variables(name for profile in profiles for name in profile.send_environ)

    def problem_of(host: Host) -> UserError | None:
        try:
            host.ask(requests.Describe(), requests.Description)
        except UserError as error:
            return error
        return None

    problems = [*filter(None, on_each([Host(name) for name in names], problem_of))]
    if len(problems) == len(names):
        raise RunError("\n".join(map(str, problems)))
    for problem in problems:
        tell(f"{problem} It gets runs once it answers.")
    return names

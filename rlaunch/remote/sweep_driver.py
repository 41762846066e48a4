"""Hands a sweep's runs to the hosts that have room, and fetches their results. One thread talks to each host."""

import secrets
import sys
import threading
import time
from collections.abc import Iterable

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config.schema import Profile
from rlaunch.queue import sweep_control
from rlaunch.queue.sweep import Attempt, SweepDir
from rlaunch.queue.sweep_jobs import SweepJobs
from rlaunch.remote import requests, sending, survey
from rlaunch.remote.hosts import Host, NotInstalledError, RefusalError
from rlaunch.remote.sweep import HostRuns, Placement, has_ended

WATCH_SECONDS = 10
PRUNING_WATCH_SECONDS = 2
START_SECONDS = 300
RETRY_SECONDS = (1, 2, 4, 8, 15)


def _remember(host: Host, runs: Iterable[requests.Seen]) -> None:
    survey.remember(host, [seen.status for seen in runs if seen.status])


class Driver:
    """`_lock` guards all that the threads share, and is never held while a host is asked."""

    def __init__(self, folder: SweepDir, attempt: Attempt) -> None:
        self._folder, self._attempt, self._sweep = folder, attempt, folder.read()
        self._runs = HostRuns(folder).load()
        self._spread = self._runs.spread()
        self._jobs = SweepJobs(folder, attempt, self._runs)
        self._prunes = bool(self._sweep.search and self._sweep.search.prune)
        self._lock = threading.Lock()
        self._refusals: dict[str, str] = {}  # of the next job, by host
        self._unusable: dict[str, str] = {}
        self._silent: dict[str, str] = {}

    def _job(self, index: int, profile: Profile, cwd: str, placement: Placement | None = None) -> requests.Job:
        sweep, environ = self._sweep, self._attempt.environ
        return requests.Job(
            ticket=placement.ticket if placement else "", name=self._folder.run_name(index),
            command=["rlaunch", "sweep", self._folder.name, "--hosts", ",".join(self._spread.hosts)],
            profile=profile, profile_name=sweep.profile, cwd=cwd, mode=self._attempt.mode, log_dir=sweep.log_dir,
            labels=sweep.labels, environ={name: environ[name] for name in profile.send_environ if name in environ},
            resumes=placement.launch if placement else None,
        )  # fmt: skip

    def _advance(self) -> None:
        """Deal with the next jobs that need no offer: those that no host can take, and those that have a host."""
        jobs = self._jobs
        jobs.update()
        while jobs.waiting:
            earlier, refusals = self._runs.placements.get(jobs.waiting[0]), self._unusable | self._refusals
            try:
                if earlier and earlier.launch and earlier.host in self._spread.hosts:
                    if not self._may_add():
                        return
                    self._place(earlier)  # its checkpoints are there, so it waits in that host's queue
                elif refusals.keys() >= set(self._spread.hosts):
                    raise UserError(" ".join(refusals.values()))
                else:
                    jobs.next_job(draw=False)
                    return
            except UserError as error:
                self._refusals.clear()
                jobs.skip(str(error))

    def _may_add(self) -> bool:
        return self._attempt.parallel is None or len(self._jobs.running) < self._attempt.parallel

    def _place(self, placement: Placement) -> None:
        profile = self._jobs.next_job()
        self._runs.put(self._jobs.waiting[0], replace(placement, state="live", unconfirmed=profile))
        self._jobs.started()
        self._refusals.clear()

    def _offer_for(self, host: str) -> int | None:
        self._advance()
        may_take = host in self._spread.hosts and host not in self._refusals
        return self._jobs.waiting[0] if self._jobs.waiting and may_take and self._may_add() else None

    def _confirm(self, host: Host, cwd: str) -> None:
        """Ask until the host answers. It makes one run for a ticket, whichever request gets there."""
        with self._lock:
            live = self._runs.live_on(host.name)
        for index, placement in live.items():
            if placement.unconfirmed:
                try:
                    job = self._job(index, placement.unconfirmed, cwd, placement)
                    seen = host.ask(requests.StartJob(job), requests.Seen, START_SECONDS)
                    _remember(host, [seen])
                    changes = {"run": seen.status.name if seen.status else None}
                except RefusalError as error:
                    self._folder.say(f"{self._folder.run_name(index)} could not start: {error}")
                    # An earlier request may still be on its way, and must not make a run that nobody watches.
                    host.ask(requests.StopJobs([placement.ticket]), requests.Watched, START_SECONDS)
                    changes = {"state": "failed"}
                with self._lock:
                    self._runs.change(index, unconfirmed=None, **changes)

    def _take_turn(self, host: Host, cwd: str) -> None:
        self._confirm(host, cwd)
        with self._lock:
            offered = self._offer_for(host.name)
            offer = None if offered is None else self._job(offered, self._jobs.next_job(draw=False), cwd)
            live = self._runs.live_on(host.name)
        if any(placement.unconfirmed for placement in live.values()):
            return
        if not live and offer is None:
            time.sleep(0.2)
            return
        stops = {placement.ticket: placement.stop for placement in live.values() if placement.stop}
        seconds = PRUNING_WATCH_SECONDS if self._prunes else WATCH_SECONDS
        watch = requests.Watch([placement.ticket for placement in live.values()], offer, seconds, stops)
        watched = host.ask(watch, requests.Watched, seconds + 60)
        _remember(host, watched.runs.values())
        for index, placement in live.items():
            seen = watched.runs[placement.ticket]
            if has_ended(seen) or self._prunes:
                self._runs.fetch(host, index, seen)
            if has_ended(seen):
                with self._lock:
                    self._runs.settle(index, seen)
        with self._lock:
            if offered is not None and self._offer_for(host.name) == offered:  # or another host was quicker
                if watched.refusal:
                    self._refusals[host.name] = f"On {host.name}: {watched.refusal}"
                elif watched.has_room:
                    self._place(Placement(host=host.name, ticket=secrets.token_hex(8)))

    def _note_silence(self, host: str, error: Exception | None) -> None:
        problem = str(error) if error else None
        with self._lock:
            self._unusable.pop(host, None)
            if isinstance(error, NotInstalledError):
                self._unusable[host] = str(error)
            if self._silent.get(host) != problem:
                others = {name: text for name, text in self._silent.items() if name != host}
                self._silent = others | ({host: problem} if problem else {})
                self._runs.silent.write(self._silent)

    def _serve(self, host: Host) -> None:
        cwd, failures = None, 0
        while True:
            try:
                cwd = cwd or sending.deliver(host, self._spread.parcel).cwd
                if failures:
                    survey.refresh(host)  # a turn can be long, and this shows at once that the host is back
                    self._note_silence(host.name, None)
                self._take_turn(host, cwd)
                failures = 0
            except (UserError, OSError) as error:
                self._note_silence(host.name, error)
                time.sleep(RETRY_SECONDS[min(failures, len(RETRY_SECONDS) - 1)])
                failures += 1

    def drive(self) -> None:
        self._runs.silent.remove()
        hosts = {*self._spread.hosts, *(one.host for one in self._runs.placements.values() if one.state == "live")}
        threads = [threading.Thread(target=self._serve, args=[Host(name)], daemon=True) for name in sorted(hosts)]
        for thread in threads:
            thread.start()
        while all(thread.is_alive() for thread in threads):  # one that fails leaves its traceback in the sweep's log
            with self._lock:
                if (attempt := self._folder.attempt.read()) is None or attempt.id != self._attempt.id:
                    return
                self._advance()
                if self._jobs.is_over:
                    break
            time.sleep(0.3)
        sweep_control.announce_end(self._folder, sweep_control.take_attempt(self._folder))


def main(name: str, attempt_id: str) -> None:
    folder = SweepDir(name)
    if (attempt := folder.attempt.read()) and attempt.id == attempt_id:
        try:
            Driver(folder, attempt).drive()
        except Exception:  # or whoever follows the sweep would start us again and again
            sweep_control.announce_end(folder, sweep_control.take_attempt(folder))
            raise


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The process that works through a machine's queue, and exits when it is empty.

It remembers nothing that is not on disk, so it may be killed at any moment.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.common.signals import catch_signals
from rlaunch.config.stored import stored_profile
from rlaunch.launch.supervision import process_tree
from rlaunch.launch.supervision.keeper_start import own_module_argv
from rlaunch.queue import census, sweep_control
from rlaunch.queue.needs import needs_of, sweep_of
from rlaunch.queue.order import Turn, turns
from rlaunch.queue.room import Room
from rlaunch.queue.starting import QueuedSweep, as_caller, problem_of, release
from rlaunch.queue.store import RUNNER, Entry, QueueDir, this_machine
from rlaunch.queue.sweep import SweepDir, live_sweeps
from rlaunch.queue.sweep_jobs import LocalRuns, SweepJobs
from rlaunch.runs import home
from rlaunch.runs.identity import Identity
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live

# The end of a run that we know of is seen within a tick. Other changes, such as a GPU that someone frees, take a round.
TICK_SECONDS = 0.05
ROUND_SECONDS = 2.0
JUDGE_SECONDS = 0.25


class Runner:
    def __init__(self, queue: QueueDir) -> None:
        self._queue = queue
        self._sweeps: dict[str, QueuedSweep] = {}
        self._watched: list[RunDir] = []
        self._seen: list[tuple[bool, bool]] = []
        self._listed = 0

    def adopt_strays(self) -> None:
        """Give an entry to whatever should have one, as after a command that was killed or a damaged file."""
        queue = self._queue
        for folder in live_sweeps():
            attempt = folder.attempt.read()
            if attempt and attempt.host == this_machine() and not queue.record("sweep", folder.name).read():
                queue.append(Entry(kind="sweep", name=folder.name))
        for run in census.waiting_runs():
            is_swept = (name := sweep_of(run)) and SweepDir(name).is_running()
            if not is_swept and not queue.record("run", run.name).read():
                with suppress(UserError, OSError, ValueError):
                    needs = needs_of(stored_profile(run, with_environ=True), run.caller_environ.require())
                    queue.append(Entry(kind="run", name=run.name, needs=needs))

    def _sweep_entry(self, entry: Entry) -> Entry | None:
        folder = SweepDir(entry.name)
        if (attempt := folder.attempt.read()) is None or attempt.host != this_machine():
            return None
        with as_caller(attempt.environ):
            try:
                known = self._sweeps.get(entry.name)
                if known is None or known.jobs.attempt.id != attempt.id:
                    known = self._sweeps[entry.name] = QueuedSweep(
                        folder, SweepJobs(folder, attempt, LocalRuns(folder))
                    )
                jobs = known.jobs
                jobs.update()
                needs = known.needs(draw=False)
                if not jobs.is_over:
                    return replace(
                        sweep_control.entry_for(known.folder, attempt), ticket=entry.ticket, since=entry.since,
                        needs=needs, running=len(jobs.running), left=len(jobs.waiting),
                    )  # fmt: skip
            except Exception as error:
                folder.say(f"{folder.name} cannot go on: {problem_of(error)}")
            with suppress(UserError):
                sweep_control.announce_end(folder, sweep_control.take_attempt(folder))
        return None

    def _current_entries(self) -> list[Entry]:
        """Brought up to date, and without those that have started, ended or been cancelled."""
        entries = []
        for entry in self._queue.entries():
            if entry.kind == "sweep":
                current = self._sweep_entry(entry)
            else:
                current = entry if (run := home.listed_run(entry.name)) and census.is_waiting(run) else None
            if current is None:
                self._queue.drop(entry)
                continue
            if current != entry:
                self._queue.put(current)
            entries.append(current)
        names = {entry.name for entry in entries if entry.kind == "sweep"}
        self._sweeps = {name: sweep for name, sweep in self._sweeps.items() if name in names}
        return entries

    def _start(self, turn: Turn) -> None:
        entry = turn.entry
        assert entry.needs
        if entry.kind == "run":
            run = home.find_run(entry.name, even_broken=True)
            with as_caller(run.caller_environ.read() or dict(os.environ)):
                release(run, entry.needs, turn)
            return
        sweep = self._sweeps[entry.name]
        with as_caller(sweep.jobs.attempt.environ):
            if sweep.needs(draw=True) == entry.needs:  # a trial may need more than its likeness did
                sweep.start_next(turn)
                self._queue.append(entry)  # to the back, so that a long sweep takes turns with the others

    def take_turn(self) -> bool | None:
        """Start the first run that has room. Whether there was one, or None if the queue is empty."""
        with self._queue.locked():
            if not (entries := self._current_entries()):
                self._queue.runner.remove()
                return None
            busy = census.busy_runs()
            local = (sweep for sweep in self._sweeps.values() if not sweep.on_cluster)
            swept = (sweep.folder.run(index) for sweep in local for index in sweep.jobs.running)
            self._watched = list({run.name: run for run in [*busy, *swept] if run}.values())
            self._seen = self._activity()
            room = Room(self._queue.cores(), list(census.claims_of(busy)))
            if turn := next((turn for turn in turns(entries, room) if turn.waits_for is None), None):
                self._start(turn)
            self._listed = self._queue.waiting.stat().st_mtime_ns
            return turn is not None

    def _activity(self) -> list[tuple[bool, bool]]:
        return [(census.holds_resources(run), is_live(run)) for run in self._watched]

    def has_news(self) -> bool:
        return self._queue.waiting.stat().st_mtime_ns != self._listed or self._activity() != self._seen

    def judge_trials(self) -> None:
        for sweep in self._sweeps.values():
            if (search := sweep.folder.read().search) and search.prune:
                with self._queue.locked(), as_caller(sweep.jobs.attempt.environ), suppress(UserError):
                    if sweep.folder.attempt.read() == sweep.jobs.attempt:
                        sweep.jobs.update()


class Standby:
    """A shell that waits on a pipe, and becomes the next runner if this one dies without a word."""

    def __init__(self) -> None:
        self._shell: subprocess.Popen[bytes] | None = None

    def ensure(self) -> None:
        if self._shell is None or self._shell.poll() is not None:
            argv = ["/bin/sh", "-c", 'read _ || exec "$@"', "rlaunch-standby", *own_module_argv(RUNNER)]
            self._shell = subprocess.Popen(argv, stdin=subprocess.PIPE)

    def dismiss(self) -> None:
        if self._shell:
            self._shell.communicate(b"\n")


def _work(queue: QueueDir, signals: list[int], standby: Standby) -> None:
    runner, last_problem = None, ""
    while not signals and queue.path.exists():
        try:
            if runner is None:
                runner = Runner(queue)
                with queue.locked():
                    runner.adopt_strays()
            if (has_started := runner.take_turn()) is None:
                return
            began = judged = time.monotonic()
            while not signals:
                time.sleep(0.02 if has_started else TICK_SECONDS)  # lets a command that waits for the lock have it
                standby.ensure()
                process_tree.reap()
                if has_started or runner.has_news() or time.monotonic() - began > ROUND_SECONDS:
                    break
                if time.monotonic() - judged > JUDGE_SECONDS:
                    runner.judge_trials()
                    judged = time.monotonic()
        except OSError as error:  # a full disk, or a file server that is away
            if str(error) != last_problem:
                with suppress(OSError):
                    print(f"{time.ctime()}: {error}. The queue keeps trying.", flush=True)
            runner, last_problem = None, str(error)
            time.sleep(ROUND_SECONDS)


def main() -> None:
    queue, standby = QueueDir(), Standby()
    signals = catch_signals([signal.SIGTERM, signal.SIGINT])  # so that we stop between two starts
    if not queue.path.exists():
        return
    try:
        standby.ensure()
        with queue.locked():
            if queue.is_running() and queue.runner.read() != Identity.own():
                return
            queue.runner.write(Identity.own())
        _work(queue, signals, standby)
    except UserError as error:
        sys.exit(f"{time.ctime()}: {error}")
    finally:
        standby.dismiss()


if __name__ == "__main__":
    main()

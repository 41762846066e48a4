"""The process that works through a machine's queue, and exits when it is empty.

It remembers nothing that is not on disk, so it may be killed at any moment.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.common.signals import catch_signals
from rlaunch.keeper import process_tree
from rlaunch.queue import census, sweep_control
from rlaunch.queue.order import Turn, turns
from rlaunch.queue.room import Room
from rlaunch.queue.standby import Standby
from rlaunch.queue.starting import QueuedSweep, as_caller, problem_of, release
from rlaunch.queue.store import PULSE_SECONDS, Entry, QueueDir
from rlaunch.queue.sweep import SweepDir
from rlaunch.queue.sweep_jobs import LocalRuns, SweepJobs
from rlaunch.queue.watch import Watch
from rlaunch.runs import home
from rlaunch.runs.identity import Identity

# The end of a run that we know of is seen within a tick. Other changes, such as a GPU that someone frees, take a round.
TICK_SECONDS = 0.05
ROUND_SECONDS = 2.0
JUDGE_SECONDS = 0.25
ADOPT_SECONDS = 10.0


class Runner:
    def __init__(self, queue: QueueDir) -> None:
        self._queue = queue
        self._sweeps: dict[str, QueuedSweep] = {}
        self._watch = Watch()
        self._next_adoption = 0.0

    def _adopt_strays(self) -> None:
        self._next_adoption = time.monotonic() + ADOPT_SECONDS
        for entry in sorted(census.strays(self._queue), key=lambda entry: entry.since):
            self._queue.append(entry)

    def _sweep_entry(self, entry: Entry) -> Entry | None:
        folder = SweepDir(entry.name)
        if (attempt := folder.attempt.read()) is None or attempt.queue != self._queue.name:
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
                        needs=needs, running=jobs.count_busy(), left=len(jobs.waiting),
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
            if time.monotonic() > self._next_adoption:
                self._adopt_strays()
            self._watch = Watch()
            swept = (sweep.folder.run(index) for sweep in self._sweeps.values() for index in sweep.jobs.running)
            # Before they are looked at, so that no change falls in between.
            for run in {run.name: run for run in [*home.unended_runs(), *swept] if run}.values():
                self._watch.add_run(run)
            if not (entries := self._current_entries()):
                self._adopt_strays()
                if not (entries := self._current_entries()):
                    self._queue.runner.remove()
                    return None
            room = Room(self._queue.cores(), list(census.claims_of(census.busy_runs())))
            if turn := next((turn for turn in turns(entries, room) if turn.waits_for is None), None):
                self._start(turn)
            self._watch.add_file(self._queue.waiting)
            return turn is not None

    def has_news(self) -> bool:
        return self._watch.has_news()

    def judge_trials(self) -> None:
        for sweep in self._sweeps.values():
            if sweep.jobs.has_trial_to_judge():
                with self._queue.locked(), as_caller(sweep.jobs.attempt.environ), suppress(UserError):
                    if sweep.folder.attempt.read() == sweep.jobs.attempt:
                        sweep.jobs.update()


def _work(queue: QueueDir, signals: list[int], standby: Standby) -> None:
    runner, last_problem = None, ""
    while not signals and queue.path.exists():
        try:
            runner = runner or Runner(queue)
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


def _pulse(queue: QueueDir) -> None:
    """For the machines that share the home. It has its own thread, since sbatch or nvidia-smi may take a while."""
    while True:
        with suppress(OSError):
            os.utime(queue.runner.path)
        time.sleep(PULSE_SECONDS)


def main(pipe: str | None = None) -> None:
    queue, standby = QueueDir(), Standby(int(pipe) if pipe else None)
    signals = catch_signals([signal.SIGTERM, signal.SIGINT])  # so that we stop between two starts
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)  # a shell's background job ignores it, and so would our runs
    try:
        if not queue.path.exists():
            return
        standby.ensure()
        with queue.locked():
            if queue.is_running() and queue.runner.read() != Identity.own():
                return
            queue.runner.write(Identity.own())
        threading.Thread(target=_pulse, args=[queue], daemon=True).start()
        _work(queue, signals, standby)
    except UserError as error:
        sys.exit(f"{time.ctime()}: {error}")
    finally:
        standby.dismiss()


if __name__ == "__main__":
    main(*sys.argv[1:])

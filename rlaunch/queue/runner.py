"""The one process that works through a machine's queue, feeds its sweeps and sends its runs' notifications.

It remembers nothing that is not on disk, so it may be killed at any moment. It exits when there is nothing left to do.
"""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlaunch.common.errors import RunError, TryLater, UserError
from rlaunch.common.signals import catch_signals
from rlaunch.launch import notifier
from rlaunch.launch.runner_start import RUNNER_LOCK
from rlaunch.machine.gpus import Card, driver_report
from rlaunch.queue import control, submit
from rlaunch.queue.jobs import SweepJobs, problem_of
from rlaunch.queue.line import Entry, Line, Queue, Reservation, turns
from rlaunch.queue.room import is_waiting
from rlaunch.queue.sweep import SweepDir
from rlaunch.runs import home
from rlaunch.runs.liveness import Identity
from rlaunch.runs.rundir import RunDir

# A change to the line, or the end of a run, is seen within this time. Any other, such as a GPU that someone frees,
# is seen by the next round.
WATCH_SECONDS = 0.5
ROUND_SECONDS = (2.0, 10.0)
IDLE_SHARE = 0.005  # of a core, which the rounds of a long line may take
ADOPT_SECONDS = 60.0
RETRY_SECONDS = 5.0
SLOW_START_SECONDS = 10.0  # runs start one after another, unless one takes this long


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (found := path.stat()).st_ino, found.st_mtime_ns
    return None


def _fail(run: RunDir, reason: str) -> None:
    with suppress(UserError, OSError):
        if is_waiting(run):
            run.end("failed", reason)
            run.forget_secrets()
            notifier.note_end(run)


class Runner:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._own = queue, Identity.own()
        self._changed = asyncio.Event()
        self._sweeps: dict[str, SweepJobs] = {}
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._starting: set[str] = set()  # the reservations of single runs
        self._problems: dict[str, tuple[str, float]] = {}  # of single runs, with when to try again
        self._keepers: list[Identity] = []
        self._versions: object = None
        self._next_round = self._next_adoption = self._last_turn = 0.0
        self.is_idle = False

    def _spawn(self, key: str, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self._tasks[key] = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._tasks.pop(key))
        return task

    # Single runs

    async def _start_run(self, name: str, gpus: str | None, reservation: Reservation) -> None:
        run = None
        try:
            if run := home.listed_run(name):
                await asyncio.to_thread(submit.start_held, run, gpus)
        except Exception as error:
            problem = problem_of(error)
            if run and not isinstance(error, TryLater | OSError):
                _fail(run, f"it could not start: {problem}")
            # It is tried again only if it still waits.
            self._problems[name] = problem, time.monotonic() + RETRY_SECONDS + len(self._problems)
        finally:
            self._starting.discard(reservation.id)
            self._changed.set()

    def _start(self, line: Line, entry: Entry, gpus: list[str]) -> None:
        self._starting.add((reservation := line.reserve(entry.claim(gpus))).id)
        value = submit.gpus_value(entry.needs, gpus) if entry.needs else None
        self._spawn(f"start {reservation.id}", self._start_run(entry.name, value, reservation))

    async def _follow(self, predecessor: str) -> None:
        """Let those go on that wait for it, or tell them that it will not finish."""
        failure = None
        with suppress(UserError, OSError):  # the next round tries again
            try:
                while not await asyncio.to_thread(submit.has_finished, predecessor):
                    await asyncio.sleep(WATCH_SECONDS)
            except RunError as error:
                failure = str(error)
            with self._queue.changing() as line:
                for entry in (entry for entry in line.entries if entry.after == predecessor):
                    if not failure:
                        entry.after = None
                    elif jobs := self._sweeps.get(entry.name) if entry.kind == "sweep" else None:
                        jobs.failure = failure
                    elif entry.kind == "run" and (run := home.listed_run(entry.name)):
                        _fail(run, f"it did not start, because {failure}")
            self._changed.set()

    # Sweeps

    def _serve_sweep(self, line: Line, entry: Entry, paused: bool) -> bool:
        """Whether it keeps its place. An error ends only this sweep."""
        jobs = self._sweeps.get(entry.name)
        folder = jobs.folder if jobs else SweepDir(entry.name)
        try:
            attempt = folder.attempt.read()
        except OSError as error:
            entry.problem = str(error)
            return True
        if jobs and (attempt is None or attempt.id != jobs.attempt.id):
            jobs.close()
            if jobs.starting:
                return True
            jobs, folder = None, SweepDir(self._sweeps.pop(entry.name).folder.name)
        if attempt is None or attempt.queue != self._queue.name:
            return False
        try:
            jobs = self._sweeps[entry.name] = jobs or SweepJobs(folder, attempt, line, self._changed.set)
            jobs.describe(entry)
            jobs.allow(not (paused or entry.after))
            if not jobs.is_over:
                return True
            failure = jobs.failure
        except OSError as error:
            entry.problem = str(error)
            return True
        except Exception as error:
            failure = problem_of(error)
        if failure:
            folder.say(f"{folder.name} cannot go on: {failure}")
        self._spawn(f"end {attempt.id}", asyncio.to_thread(control.announce_end, folder, control.take_attempt(folder)))
        return False

    # The line

    def _open_reservations(self) -> set[str | None]:
        turns = (jobs.machine.turn[1].id for jobs in self._sweeps.values() if jobs.machine and jobs.machine.turn)
        return {*self._starting, *turns, *(jobs.starting for jobs in self._sweeps.values())}

    def _update(self, line: Line, paused: bool) -> None:
        self._queue.drop_ended_runs(line)
        if time.monotonic() > self._next_adoption or not line.entries:
            self._next_adoption = time.monotonic() + ADOPT_SECONDS
            line.entries += control.strays(self._queue, line)
        line.entries = [
            entry for entry in line.entries if entry.kind == "run" or self._serve_sweep(line, entry, paused)
        ]
        for name in [name for name in self._sweeps if not line.find("sweep", name)]:
            self._sweeps[name].close()
            if not self._sweeps[name].starting:
                del self._sweeps[name]
        still_open = self._open_reservations()
        line.reservations = [one for one in line.reservations if one.by != self._own or one.id in still_open]
        self._problems = {name: noted for name, noted in self._problems.items() if noted[1] > time.monotonic()}
        names = {entry.name for entry in line.entries}
        for entry in line.entries:
            if entry.kind == "run":
                entry.problem = self._problems[entry.name][0] if entry.name in self._problems else None
            if entry.after and entry.after not in names and f"after {entry.after}" not in self._tasks:
                self._spawn(f"after {entry.after}", self._follow(entry.after))

    def _give_turn(self, line: Line, paused: bool, cards: list[Card] | None, knows_gpus: bool) -> None:
        waiting = [entry for entry in line.entries if not line.is_starting(entry)]
        own = [one.claim for one in line.reservations if one.by == self._own]
        for_slurm = [one for one in waiting if one.kind == "run" and not (one.needs or one.after or one.problem)]
        if for_slurm and not paused and all(claim.cores for claim in own):  # one submission at a time
            self._start(line, for_slurm[0], [])
        room = self._queue.room(line)
        room.cards = cards
        keepers = (RunDir(Path(claim.dir)).keeper.read() for claim in room.live if claim.dir)
        self._keepers = [keeper.identity for keeper in keepers if keeper and keeper.identity.is_alive()]
        if any(claim.cores for claim in own) and time.monotonic() < self._last_turn + SLOW_START_SECONDS:
            return
        for entry, waits_for, gpus in turns(waiting, room, paused):
            if waits_for or not entry.needs or (entry.needs.gpus and not knows_gpus):
                continue
            self._last_turn = time.monotonic()
            if entry.kind == "run":
                self._start(line, entry, gpus)
            elif machine := self._sweeps[entry.name].machine:
                machine.turn = entry.needs, line.reserve(entry.claim(gpus))
                self._sweeps[entry.name].wake()
            return

    async def _ask_driver(self) -> tuple[list[Card] | None, bool]:
        """Only if a GPU is wanted. While nvidia-smi hangs, the runs that need none go on."""
        if not any(entry.needs and entry.needs.gpus and not entry.after for entry in self._queue.read().entries):
            return None, False
        task = self._tasks.get("driver") or self._spawn("driver", asyncio.to_thread(driver_report))
        await asyncio.wait([task], timeout=RETRY_SECONDS)
        return (task.result(), True) if task.done() else (None, False)

    def _watched_versions(self) -> object:
        return _version(self._queue.line_file.path), _version(self._queue.settings_file.path)

    async def take_round(self) -> None:
        self._changed.clear()
        cards, knows_gpus = await self._ask_driver()
        began = time.thread_time()
        with self._queue.locked():
            line, paused = self._queue.read(), self._queue.settings().paused
            self._update(line, paused)
            self._keepers = []
            if line.entries:
                self._give_turn(line, paused, cards, knows_gpus)
            self._queue.write(line)
            self._versions = self._watched_versions()
        is_finishing = bool(self._sweeps) or any(key.startswith(("start", "end")) for key in self._tasks)
        self.is_idle = not (line.entries or is_finishing)
        shortest, longest = ROUND_SECONDS
        seconds = min(max((time.thread_time() - began) / IDLE_SHARE, shortest), longest)
        self._next_round = time.monotonic() + (seconds if line.entries else longest * self.is_idle)

    async def wait_for_news(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), WATCH_SECONDS)
        is_changed = self._changed.is_set() or self._versions != self._watched_versions()
        return is_changed or time.monotonic() > self._next_round or not all(one.is_alive() for one in self._keepers)

    async def finish_starts(self) -> None:
        for jobs in self._sweeps.values():
            jobs.close()
        deadline = time.monotonic() + 30
        while (self._starting or any(jobs.starting for jobs in self._sweeps.values())) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)


def _take_over(queue: Queue) -> bool:
    """The record may name the shell that started us."""
    with queue.locked(RUNNER_LOCK):
        if (other := queue.runner.read()) and other.is_alive() and other.pid not in (os.getpid(), os.getppid()):
            return False
        queue.runner.write(Identity.own())
    return True


async def _notify_until_idle(queue: Queue, runner: Runner) -> None:
    """Serves the runs' hooks and trackers. Returns once there is no work of any kind, and the record is given up."""
    while True:
        owes_notifications = await asyncio.to_thread(notifier.serve_all)
        with suppress(UserError, OSError):
            if runner.is_idle and not owes_notifications and not queue.read().entries:
                queue.runner.remove()
                # Whoever has brought work meanwhile took us to be running.
                if not ((queue.read().entries or notifier.serve_all()) and _take_over(queue)):
                    return
        await asyncio.sleep(1 if owes_notifications else WATCH_SECONDS)


async def _work(queue: Queue) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(256))
    signals = catch_signals([signal.SIGTERM, signal.SIGINT])
    runner, last_problem, has_news = Runner(queue), "", True
    notifying = asyncio.create_task(_notify_until_idle(queue, runner))
    while not (signals or notifying.done()) and queue.path.exists():
        try:
            with suppress(FileNotFoundError):
                os.utime(queue.runner.path)  # the heartbeat, for machines that share the home
            if has_news:
                await runner.take_round()
            last_problem = ""
        except Exception as error:  # such as a full disk, or a file server that is away
            if isinstance(error, UserError) and not isinstance(error, TryLater):
                raise
            if str(error) != last_problem:
                with suppress(OSError):
                    print(f"{time.ctime()}: {problem_of(error)}. The queue keeps trying.", flush=True)
            last_problem = str(error)
            await asyncio.sleep(ROUND_SECONDS[0])
        has_news = await runner.wait_for_news() or bool(last_problem)
    await runner.finish_starts()


def main() -> None:
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)  # a shell's background job ignores it, and so would our runs
    try:
        if (queue := Queue()).path.exists() and _take_over(queue):
            asyncio.new_event_loop().run_until_complete(_work(queue))
    except UserError as error:
        print(f"{time.ctime()}: {error}", file=sys.stderr, flush=True)
    os._exit(0)  # a thread may still wait for a host that is silent


if __name__ == "__main__":
    main()

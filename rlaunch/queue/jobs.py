"""A sweep in progress: handing its jobs to targets, and taking note of how they end.

Each target is served by a task of its own, and is asked in a thread, so one that hangs holds up no other. All else
happens in the runner's one event loop. It is built from what is on disk, so a runner that replaces a killed one goes on
at the same point.
"""

import asyncio
import secrets
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from rlaunch.common.errors import TryLater, UserError
from rlaunch.curves.reading import Curves
from rlaunch.queue import search as searching
from rlaunch.queue.home_targets import HomeTarget, Slurm, ThisMachine
from rlaunch.queue.line import Entry, Line, Queue
from rlaunch.queue.room import is_waiting
from rlaunch.queue.search import Trial
from rlaunch.queue.submit import is_on_cluster, with_one_thread
from rlaunch.queue.sweep import Attempt, Placement, SweepDir, curve_of
from rlaunch.runs.files import is_disk_full
from rlaunch.runs.rundir import RunDir
from rlaunch.targets.ssh_target import SshTarget
from rlaunch.targets.target import Job, Report, Target

# A cluster's controller is shared by everyone, so it is not sent a whole sweep at once.
MAX_SLURM_JOBS = 16
POLL_SECONDS, SLURM_POLL_SECONDS, IDLE_SECONDS = 0.25, 2.0, 5.0
RETRY_SECONDS = (1, 2, 4, 8, 15)


class _Withdrawn(Exception):
    """The sweep has been stopped, or continued by another command."""


def problem_of(error: Exception) -> str:
    if not isinstance(error, UserError | OSError):
        with suppress(OSError):
            traceback.print_exception(error)
    return str(error)


def targets_of(
    folder: SweepDir, mode: str, environ: Mapping[str, str], kill_after: float | None = None
) -> list[Target]:
    """With the hosts that are no longer listed but still have one of its runs."""
    if not folder.is_on_hosts:
        return [(Slurm if is_on_cluster(mode) else ThisMachine)(folder)]
    hosts, busy = folder.read_hosts(), (one.target for one in folder.placements().values() if one.state == "live")
    return [SshTarget(name, environ, hosts.parcel, kill_after) for name in dict.fromkeys([*hosts.hosts, *busy])]


def settled(folder: SweepDir, index: int, placement: Placement, report: Report) -> Placement | None:
    """What to record of a job that is no longer live."""
    if report.state == "removed":
        folder.say(f"{folder.run_name(index)} was removed on {placement.target} before its result was taken.")
        return replace(placement, state="failed", launch=None, is_confirmed=True)
    ended = replace(placement, state=report.state, run=report.name, launch=report.launch, is_confirmed=True)
    return None if report.state == "unstarted" else ended


class SweepJobs:
    def __init__(self, folder: SweepDir, attempt: Attempt, line: Line, on_change: Callable[[], object]) -> None:
        self.folder, self.attempt, self._on_change = folder, attempt, on_change
        self._queue, self._sweep, self._record = Queue(), folder.read(), folder.read_trials()
        self._search, self._hosts = self._sweep.search, folder.hosts()
        if self._search:
            searching.require_optuna()  # another installation may have started the queue
            self._record.full_steps = self._record.full_steps or self._sweep.jobs[0].steps
        self._targets = targets_of(folder, attempt.mode, attempt.environ)
        self._wakers = {target.name: asyncio.Event() for target in self._targets}
        self.machine = first if isinstance(first := self._targets[0], ThisMachine) else None
        self._limit = attempt.parallel or (MAX_SLURM_JOBS if isinstance(first, Slurm) else None)
        self._placed, self._waiting = folder.placements(), list[int]()
        self._restarted: set[int] = set()  # only once, since a run may be what brings the machine down
        self._refusals: dict[int, dict[str, str]] = {}
        self._problems: dict[str, str] = {}
        self._may_start = self._is_closed = False
        self.starting: str | None = None  # the id of the reservation under which a run is being made in this home
        self.failure: str | None = None
        self._find_progress(line)
        self._tasks = [asyncio.create_task(self._serve(target)) for target in self._targets]

    def _find_progress(self, line: Line) -> None:
        self._running: set[int] = set()
        for index, state in enumerate(self.folder.states()):
            trial, run = self._trial(index), None if self._hosts or state == "unstarted" else self.folder.run(index)
            if trial and trial.state != "open":
                continue
            is_held = run is not None and state == "live" and is_waiting(run) and not line.find("run", run.name)
            is_retried = index in self.attempt.retry and state in ("failed", "stopped")
            if (is_held or is_retried or state in ("unstarted", "interrupted")) and not (trial and trial.is_behind):
                self._waiting.append(index)
            elif self._hosts and state != "live":
                self._close_trial(index, state)
            elif run or self._hosts:
                self._running.add(index)
                if run:
                    self._placed[index] = Placement(target=self._targets[0].name, id=run.name, is_confirmed=True)
        self._drop_needless_trials()
        if self._search:
            self.folder.trials.write(self._record)

    # What the runner asks

    @property
    def is_over(self) -> bool:
        return self.failure is not None or not (self._waiting or self._running)

    def describe(self, entry: Entry) -> None:
        entry.parallel, entry.running, entry.left = self._limit, len(self._running), len(self._waiting)
        entry.problem = " ".join(self._problems.values()) or None
        entry.needs = (self.machine.needs or entry.needs) if self.machine and self._waiting else None

    def allow(self, may_start: bool) -> None:
        if may_start != self._may_start:
            self._may_start = may_start
            self.wake()

    def wake(self) -> None:
        for waker in self._wakers.values():
            waker.set()

    def close(self) -> None:
        self._is_closed = True
        self.wake()

    # Records

    @contextmanager
    def _writing(self) -> Iterator[Line]:
        """`down` takes the attempt away under this lock, and nothing is written or started after that."""
        with self._queue.changing() as line:
            if self._is_closed or (current := self.folder.attempt.read()) is None or current.id != self.attempt.id:
                raise _Withdrawn
            yield line
            if self._search:
                self.folder.trials.write(self._record)
        self._on_change()

    def _save_trials(self) -> None:
        with self._writing():
            pass

    def _place(self, index: int, placement: Placement | None) -> None:
        """In this home, the run's own folder is the record."""
        if self._hosts:
            self.folder.place(index, placement)
        if placement:
            self._placed[index] = placement
        else:
            self._placed.pop(index, None)

    def _spend_retry(self, index: int) -> None:
        """So that no later runner starts the job yet again."""
        if index in self.attempt.retry:
            attempt = replace(self.attempt, retry=[other for other in self.attempt.retry if other != index])
            self.folder.attempt.write(attempt)
            self.attempt = attempt

    # Trials

    def _trial(self, index: int) -> Trial | None:
        return self._record.trials[index] if index < len(self._record.trials) else None

    def _judge(self, index: int) -> None:
        search, trial = self._search, self._trial(index)
        if not (search and trial) or (point := searching.next_point(search, self._record, trial)) is None:
            return
        run = RunDir(self.folder.fetched / self.folder.run_name(index)) if self._hosts else self.folder.run(index)
        if run and search.bands and run.manifest_file.read():
            count = point if trial.state == "open" else search.bands[-1]
            curve = list(enumerate(value for _, value in Curves(run).first(search.metric, count + 1)))
        else:  # its progress is cheaper to read than its curve
            is_due = (
                not search.bands
                and run is not None
                and (progress := run.progress.read()) is not None
                and progress.step >= point
            )
            curve = curve_of(run, search.metric) if is_due else []
        searching.judge(search, self._record, trial, curve)

    def _close_trial(self, index: int, state: str, problem: str | None = None) -> None:
        search, trial, run = self._search, self._trial(index), self.folder.run(index)
        if search and trial and (state in ("finished", "failed") or trial.is_behind):
            cause = problem or (outcome.reason if run and (outcome := run.outcome.read()) else None)
            searching.close(search, self._record, trial, curve_of(run, search.metric), state == "finished", cause)
            if trial.state == "finished":
                self._judge(index)  # later trials are compared with it at every point
                self._drop_needless_trials()

    def _drop_needless_trials(self) -> None:
        if self._search:
            count = searching.trial_count(self._search, self._record.trials)
            self._waiting = [index for index in self._waiting if index < count]

    async def _draw(self, index: int) -> None:
        assert self._search
        trials, seed = list(self._record.trials), self._sweep.jobs[0].seed or 0
        trial = await asyncio.to_thread(searching.draw, self._search, trials, seed)
        if index == len(self._record.trials):  # or another host's task was quicker
            with self._writing():
                self._record.trials.append(trial)

    # Runs that have started

    def _note_end(self, index: int, placement: Placement | None, problem: str | None = None) -> None:
        with self._writing():
            self._spend_retry(index)
            self._place(index, placement)
            self._running.discard(index)
            state, trial = placement.state if placement else "unstarted", self._trial(index)
            is_cut_short = state == "interrupted" and index not in self._restarted and not (trial and trial.is_behind)
            if is_cut_short or state == "unstarted":
                self._restarted.add(index)
                self._waiting.insert(0, index)
            else:
                self._close_trial(index, state, problem)
        self.wake()

    def _on(self, target: Target, is_confirmed: bool) -> dict[int, Placement]:
        placed = ((index, self._placed[index]) for index in sorted(self._running))
        return {index: one for index, one in placed if (one.target, one.is_confirmed) == (target.name, is_confirmed)}

    async def _follow(self, target: Target) -> None:
        if not (live := self._on(target, is_confirmed=True)):
            return
        reports = await asyncio.to_thread(target.poll, [one.id for one in live.values()])
        for index, placement in live.items():
            report, trial, search = reports[placement.id], self._trial(index), self._search
            is_judged = search and trial and searching.next_point(search, self._record, trial) is not None
            if self._hosts and (report.state != "live" or is_judged):
                copy = RunDir(self.folder.fetched / self.folder.run_name(index))
                await asyncio.to_thread(target.fetch, placement.id, copy)
            if report.state != "live":
                self._note_end(index, settled(self.folder, index, placement, report))
            elif trial:
                before = len(trial.reports), trial.is_behind
                self._judge(index)
                if before != (len(trial.reports), trial.is_behind):
                    self._save_trials()
                if trial.is_behind:
                    await asyncio.to_thread(target.stop, [placement.id], f"it was pruned: {trial.reason}", False)

    # Runs that have not

    def _job(self, index: int) -> Job:
        """A trial is best drawn at the last moment. Until then, the search's template stands for it."""
        sweep, attempt, trial, earlier = self._sweep, self.attempt, self._trial(index), self._placed.get(index)
        profile = sweep.trial_job(trial.drawn) if trial else sweep.jobs[0 if sweep.search else index]
        name, run = self.folder.run_name(index), None if self._hosts else self.folder.run(index)
        if not self._hosts:
            profile = replace(with_one_thread(profile), python=profile.python or attempt.python)
        return Job(
            id=earlier.id if earlier and self._hosts else run.name if run else name,
            name=name, sweep=self.folder.name, profile=profile, profile_name=sweep.profile, cwd=sweep.cwd,
            mode=attempt.mode, environ=attempt.environ, log_dir=sweep.log_dir, labels=sweep.labels,
            code=str(self.folder.code) if sweep.code else None, resumes=earlier.launch if earlier else None,
        )  # fmt: skip

    def _host_with(self, index: int) -> str | None:
        """The one that has the checkpoints of the job's earlier launch."""
        earlier = self._placed.get(index)
        return earlier.target if earlier and earlier.launch and earlier.target in self._hosts else None

    def _next_for(self, target: Target) -> int | None:
        is_full = self._limit is not None and len(self._running) >= self._limit
        if is_full or not self._may_start or (self._hosts and target.name not in self._hosts):
            return None
        for index in self._waiting:
            if self._search and index > len(self._record.trials):
                break
            if self._host_with(index) in (None, target.name) and target.name not in self._refusals.get(index, {}):
                return index
        return None

    def _give_up(self, index: int, problem: str) -> None:
        """That is reported, and the sweep goes on."""
        self._waiting = [other for other in self._waiting if other != index]
        self.folder.say(f"{self.folder.run_name(index)} could not start: {problem}")
        earlier = self._placed.get(index) or Placement(target="", id="")
        self._note_end(index, replace(earlier, state="failed", is_confirmed=True), problem)

    async def _start(self, target: Target, index: int) -> None:
        """It may be asked again after any failure, since a target makes at most one run for a job's id."""
        try:
            report = await asyncio.to_thread(target.start, self._job(index))
        except Exception as error:
            if isinstance(error, TryLater) or is_disk_full(error):
                raise
            self._give_up(index, problem_of(error))
            return
        with self._writing():
            self._spend_retry(index)
            self._place(index, replace(self._placed[index], run=report.name, is_confirmed=True))

    async def _start_in_home(self, target: HomeTarget, index: int) -> None:
        """The reservation also lets `down` wait for a run that is just being made."""
        with self._writing() as line:
            entry = line.find("sweep", self.folder.name) or Entry(kind="sweep", name=self.folder.name)
            turn = self.machine.turn if self.machine else None
            self.starting = (turn[1] if turn else line.reserve(entry.claim([]))).id
            if not entry.is_urgent:
                line.append(entry)  # to the back, so that a long sweep takes turns with the others
        self._placed[index] = Placement(target=target.name, id=self._job(index).id)
        try:
            await self._start(target, index)
            if index in self._waiting:
                self._waiting.remove(index)
                self._running.add(index)
        finally:
            self.starting = None

    async def _offer(self, target: Target) -> bool:
        """Give the target its next job, if it has room. Whether there may be more to do at once."""
        if (index := self._next_for(target)) is None:
            return False
        is_drawn = not self._search or self._trial(index) is not None
        try:
            lack = None if self._host_with(index) else await asyncio.to_thread(target.lacks, self._job(index))
        except TryLater:
            raise
        except UserError as error:
            if not is_drawn:
                await self._draw(index)
                return True
            refusals = self._refusals[index] = self._refusals.get(index, {}) | {target.name: str(error)}
            if index in self._waiting and refusals.keys() >= set(self._hosts):
                self._give_up(index, " ".join(refusals.values()))
            return True
        if lack:
            return False
        if self._next_for(target) != index:  # another host was quicker
            return True
        if not is_drawn:  # the trial may need more than the template, so it is offered again
            await self._draw(index)
        elif isinstance(target, HomeTarget):
            await self._start_in_home(target, index)
            self._give_up_turn()
        else:
            earlier = (
                self._placed[index]
                if self._host_with(index)
                else Placement(target=target.name, id=secrets.token_hex(8))
            )
            with self._writing():
                self._place(index, replace(earlier, state="live", is_confirmed=False))
                self._waiting.remove(index)
                self._running.add(index)
        return True

    def _give_up_turn(self) -> None:
        if self.machine and self.machine.turn:
            self.machine.turn = None
            self._on_change()

    async def _visit(self, target: Target) -> bool:
        for index in self._on(target, is_confirmed=False):
            await self._start(target, index)
        await self._follow(target)
        turn, needs = (self.machine.turn, self.machine.needs) if self.machine else (None, None)
        has_more = await self._offer(target)
        if not has_more and turn:
            self._give_up_turn()
        if self.machine and self.machine.needs != needs:
            self._on_change()
        return has_more

    def _note_problem(self, target: Target, problem: str | None) -> None:
        if self._problems.pop(target.name, None) != problem:
            self._on_change()
        if problem:
            self._problems[target.name] = problem

    async def _serve(self, target: Target) -> None:
        waker, failures = self._wakers[target.name], 0
        while not (self._is_closed or self.is_over):
            waker.clear()
            try:
                has_more = await self._visit(target)
            except _Withdrawn:
                break
            except (TryLater, OSError) as error:
                self._give_up_turn()
                self._note_problem(target, str(error))
                await asyncio.sleep(RETRY_SECONDS[min(failures, len(RETRY_SECONDS) - 1)])
                failures += 1
                if target is self.machine:  # it gets no turn while it has a problem
                    self._note_problem(target, None)
                continue
            except Exception as error:
                self.failure = problem_of(error)
                break
            failures = 0
            self._note_problem(target, None)
            if not has_more:
                seconds = SLURM_POLL_SECONDS if isinstance(target, Slurm) else POLL_SECONDS
                with suppress(TimeoutError):
                    await asyncio.wait_for(waker.wait(), seconds if self._on(target, True) else IDLE_SECONDS)
        self._give_up_turn()
        self._on_change()

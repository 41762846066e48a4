"""How far a sweep has come: which job is next, which are running, and what a search makes of their results."""

import shlex
import sys
from collections import deque
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config import load
from rlaunch.config.schema import Profile
from rlaunch.queue.census import holds_resources, is_waiting
from rlaunch.queue.search_space import RETURN, as_overrides
from rlaunch.queue.sweep import Attempt, SweepDir
from rlaunch.runs import metrics
from rlaunch.runs.status import is_live, read_status

if TYPE_CHECKING:
    from rlaunch.queue.search import Study

# "unstarted" has no run yet, or one that is held. "interrupted" was cut short by the machine, and not by anyone's wish.
JobState = Literal["unstarted", "live", "finished", "failed", "stopped", "interrupted"]


class Runs(Protocol):
    """The runs of a sweep's jobs, wherever they are."""

    def state(self, index: int) -> JobState: ...

    def stop(self, index: int, reason: str) -> None:
        """Ask the run to save and stop, and do not wait for it."""


class LocalRuns:
    def __init__(self, folder: SweepDir) -> None:
        self._folder = folder

    def state(self, index: int) -> JobState:
        run = self._folder.run(index)
        if run is None or is_waiting(run):
            return "unstarted"
        if is_live(run):
            return "live"
        if outcome := run.outcome.read():
            return "interrupted" if outcome.state == "stopped" and "shutdown" in outcome.reason else outcome.state
        if run.job.exists():  # Slurm ended it
            return "failed" if read_status(run).state == "failed" else "stopped"
        return "interrupted"

    def stop(self, index: int, reason: str) -> None:
        if run := self._folder.run(index):
            run.end("stopped", reason)


def require_optuna() -> None:
    from importlib.util import find_spec

    if find_spec("optuna") is None:
        raise UserError(f"--search needs Optuna. Install it: {shlex.quote(sys.executable)} -m pip install optuna")


def unfinished(folder: SweepDir, runs: Runs) -> list[int]:
    """The jobs to start again when a sweep is continued. A search keeps the result of a trial that has one."""
    sweep = folder.read()
    trials = folder.read_trials().trials
    indices = (i for i, t in enumerate(trials) if t.state == "open") if sweep.search else range(sweep.total)
    return [index for index in indices if runs.state(index) in ("failed", "stopped", "interrupted")]


class SweepJobs:
    """It is built from what is on disk, so a runner that replaces a killed one goes on at the same point."""

    def __init__(self, folder: SweepDir, attempt: Attempt, runs: Runs) -> None:
        self.folder, self.attempt, self._runs, self._sweep = folder, attempt, runs, folder.read()
        self._study: Study | None = None
        if search := self._sweep.search:
            require_optuna()  # another installation may have started the queue
            from rlaunch.queue import search as searching

            template = self._sweep.jobs[0]
            self._study = searching.Study(
                search, folder.trials, folder.read_trials(), template.seed or 0, template.steps
            )
        self.waiting: deque[int] = deque()
        self.running: set[int] = set()
        self._restarted: set[int] = set()  # only once, since a run may be what brings the machine down
        retry, trials = set(attempt.retry), self._study.trials if self._study else []
        for index in range(self._sweep.total):
            trial = trials[index] if index < len(trials) else None
            if trial and trial.state != "open":
                continue
            state = runs.state(index)
            is_wanted = state in ("unstarted", "interrupted") or (index in retry and state in ("failed", "stopped"))
            if is_wanted and not (trial and trial.is_behind):
                self.waiting.append(index)
            else:
                self.running.add(index)
        self.update()

    @property
    def is_over(self) -> bool:
        return not self.waiting and not self.running

    def count_busy(self) -> int:
        """A run on this machine gives up its place as its programs end. A trial keeps it until its result is known."""
        if self._study:
            return len(self.running)
        runs = map(self.folder.run, self.running)
        return sum(run is None or run.job.exists() or holds_resources(run) for run in runs)

    def _curve(self, index: int) -> list[tuple[int, float]]:
        run, search = self.folder.run(index), self._sweep.search
        if run is None or search is None:
            return []
        if search.metric == RETURN:
            return metrics.return_curve(run)
        rows = [*metrics.read_sample(run, metrics.CURVE_POINTS), *filter(None, [run.progress.read()])]
        return sorted({row.step: row.scalars[search.metric] for row in rows if search.metric in row.scalars}.items())

    def _cause(self, index: int) -> str | None:
        run = self.folder.run(index)
        return read_status(run).reason if run else None

    def _is_due(self, index: int) -> bool:
        """Whether the trial has come to a point where it is judged. This is cheaper than reading its curve."""
        step = self._study.next_point(index) if self._study else None
        run = None if step is None else self.folder.run(index)
        progress = run.progress.read() if run else None
        return step is not None and progress is not None and progress.step >= step

    def has_trial_to_judge(self) -> bool:
        return any(map(self._is_due, self.running))

    def update(self) -> None:
        """Take note of the runs that have ended, and stop the trials that have fallen behind."""
        study = self._study
        for index in sorted(self.running):
            state = self._runs.state(index)
            if state != "live":
                self.running.remove(index)
            trial = study.trials[index] if study and index < len(study.trials) else None
            if state == "interrupted" and index not in self._restarted and not (trial and trial.is_behind):
                self._restarted.add(index)
                self.waiting.appendleft(index)
            if not (study and trial):
                continue
            if state == "live":
                if trial.is_behind or (self._is_due(index) and study.judge(index, self._curve(index))):
                    self._runs.stop(index, f"it was pruned: {trial.reason}")
            elif state in ("finished", "failed") or trial.is_behind:
                study.close(index, self._curve(index), state == "finished", self._cause(index))

    def next_job(self, draw: bool = True) -> Profile:
        """The profile of `waiting[0]`. A trial is best drawn at the last moment, so without `draw` it is a likeness."""
        index, study = self.waiting[0], self._study
        if study is None:
            return self._sweep.jobs[index]
        if draw and index == len(study.trials):
            study.draw()
        template = self._sweep.jobs[0]
        return load.amend(template, as_overrides(study.trials[index].drawn)) if index < len(study.trials) else template

    def spend_retry(self) -> None:
        """Call this once the next job's run is held or handed on, so that no later runner starts it yet again."""
        if (index := self.waiting[0]) in self.attempt.retry:
            self.attempt = replace(self.attempt, retry=[other for other in self.attempt.retry if other != index])
            self.folder.attempt.write(self.attempt)

    def started(self) -> None:
        self.spend_retry()
        self.running.add(self.waiting.popleft())

    def skip(self, problem: str) -> None:
        """The next job cannot start. That is reported, and the sweep goes on."""
        self.spend_retry()
        index = self.waiting.popleft()
        self.folder.say(f"{self.folder.run_name(index)} could not start: {problem}")
        if study := self._study:
            if index == len(study.trials):
                study.draw()
            study.close(index, [], has_finished=False, failure=problem)

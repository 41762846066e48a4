"""How a sweep stands, as `wait --json` prints it and its `--on-end` command reads it."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from rlaunch.config import load
from rlaunch.config.notify import NotifySettings
from rlaunch.config.schema import Profile
from rlaunch.queue.search_space import Trial, as_overrides, as_settings, best_trial
from rlaunch.queue.sweep import SweepDir
from rlaunch.queue.sweep_jobs import LocalRuns


class TrialStatus(Struct):
    run: str
    state: str
    value: float | None
    step: int
    settings: dict[str, str]
    reason: str | None


class SweepStatus(Struct):
    name: str
    state: str
    dir: str
    total: int
    finished: int
    pruned: int
    failed: int
    trials: list[TrialStatus]
    best: TrialStatus | None
    best_profile: str | None

    @property
    def left(self) -> int:
        """The runs that continuing the sweep would make or resume. A search does not repeat a trial that failed."""
        return self.total - self.finished - (self.pruned + self.failed if self.trials else 0)

    @property
    def summary(self) -> str:
        counts = [f"{self.finished} of {self.total} runs finished"]
        counts += [f"{count} {state}" for state, count in (("pruned", self.pruned), ("failed", self.failed)) if count]
        best = f". The best is {self.best.run}, with {self.best.value:.4g}" if self.best else ""
        return f"{self.name} {'is running' if self.state == 'running' else self.state}: {', '.join(counts)}{best}"


def _trial_status(folder: SweepDir, index: int, trial: Trial) -> TrialStatus:
    settings = as_settings(trial.drawn)
    return TrialStatus(folder.run_name(index), trial.state, trial.value, trial.step, settings, trial.reason)


def best_profile(folder: SweepDir) -> Profile | None:
    """The best trial's profile, without what only the sweep wanted: a fixed seed, no TensorBoard, and hooks."""
    sweep, trials = folder.read(), folder.read_trials().trials
    if not sweep.search or (best := best_trial(sweep.search, trials)) is None:
        return None
    profile = load.amend(sweep.jobs[0], as_overrides(trials[best].drawn))
    found = " ".join(f"{key}={value}" for key, value in as_settings(trials[best].drawn).items())
    description = f"The best trial of {folder.name}, with {found}."
    return replace(profile, description=description, seed=None, tensorboard=None, htop=None, notify=NotifySettings())


def read_sweep_status(folder: SweepDir) -> SweepStatus:
    """A search has finished once every trial has a result, and one of them is a value."""
    sweep, is_running, runs = folder.read(), folder.is_running(), LocalRuns(folder)
    trials = folder.read_trials().trials
    states: list[str] = [trial.state for trial in trials] if sweep.search else [*map(runs.state, range(sweep.total))]
    counts = Counter(states)
    statuses = [_trial_status(folder, index, trial) for index, trial in enumerate(trials)]
    best = best_trial(sweep.search, trials) if sweep.search else None
    if is_running:
        state = "running"
    elif counts["finished"] + counts["pruned"] + counts["failed"] < sweep.total:
        state = "failed" if folder.log.exists() and folder.log.stat().st_size else "stopped"
    else:
        state = "finished" if best is not None or counts["finished"] == sweep.total else "failed"
    return SweepStatus(
        folder.name, state, str(folder.path), sweep.total, counts["finished"], counts["pruned"], counts["failed"],
        statuses, None if best is None else statuses[best],
        str(folder.best_profile) if folder.best_profile.exists() else None,
    )  # fmt: skip

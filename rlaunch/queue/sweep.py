"""A sweep's folder: the runs to make and how far they have come, kept so that it can go on after any interruption.

The folder holds no secret. The caller's variables, and the profiles' `environ` and hooks, are in its private twin.
"""

import itertools
import json
import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.config import load
from rlaunch.config.notify import NotifySettings
from rlaunch.config.placeholders import split_command
from rlaunch.config.schema import ProcessSettings, Profile
from rlaunch.config.writing import editable_yaml
from rlaunch.curves.reading import Curves
from rlaunch.launch.runner_start import queue_name
from rlaunch.queue import search as searching
from rlaunch.queue.search import RETURN, SEARCH_FORMAT, Search, Trials, Value, as_overrides, as_settings
from rlaunch.queue.wandb_file import with_derived_vars
from rlaunch.runs import home, migrations, private
from rlaunch.runs.files import Record, replacing
from rlaunch.runs.records import Cause, Mode
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live, read_status
from rlaunch.targets.target import JobState
from rlaunch.targets.transfer import Parcel

SWEEP_FORMAT = 3
HOSTS_FORMAT = 2


def completed(job: Profile, choices: Mapping[str, Sequence[str]]) -> Profile:
    """With what follows from its values. A switch that is off is left out, also where it follows an option."""
    job = with_derived_vars(job)
    switches = [key for key, values in choices.items() if all(re.match(r"$|--?[A-Za-z]", value) for value in values)]
    off = {f"{{{key}}}" for key in switches if job.vars.get(key.removeprefix("vars.")) == ""}

    def is_option(word: str) -> bool:
        return word.startswith("-") and "=" not in word

    def without_them(process: ProcessSettings) -> ProcessSettings:
        words = split_command(process.command)
        kept = [word for before, word in itertools.pairwise(["", *words]) if word not in off or not is_option(before)]
        return process if kept == words else replace(process, command=tuple(kept))

    return replace(job, processes={name: without_them(one) for name, one in job.processes.items()}) if off else job


class Sweep(Struct, frozen=True, kw_only=True):
    """A search has one job, which each trial amends."""

    format: int = SWEEP_FORMAT
    profile: str
    cwd: str
    log_dir: str | None
    jobs: list[Profile]
    search: Search | None = None
    metric: str = RETURN  # what its runs are judged by
    minimize: bool = False
    after: str | None = None
    after_dir: str | None = None
    labels: list[str] = []
    code: str | None = None  # the digest of the frozen code, where it runs any of the user's
    python: str | None = None  # that of the shell in which it began, for the jobs that name none
    on_end: str | None = None
    mode: Mode = "nohup"
    lacks_secrets: bool = False  # this is the form that is kept in the sweep's folder

    @property
    def total(self) -> int:
        return self.search.trials if self.search else len(self.jobs)

    def trial_job(self, drawn: dict[str, Value]) -> Profile:
        assert self.search
        choices = {key: one.choices for key, one in self.search.space.items()}
        return completed(load.amend(self.jobs[0], as_overrides(drawn)), choices)

    def samples(self) -> list[Profile]:
        """Few jobs that between them have every listed value, since any of those may name a file of code."""
        jobs, found, seen = self.jobs, [], set[object]()
        if self.search:
            first = {key: one.examples()[0] for key, one in self.search.space.items()}
            listed = ((key, value) for key, one in self.search.space.items() for value in one.choices)
            jobs = [*jobs, *(self.trial_job(first | {key: value}) for key, value in listed)]
        for job, settings in zip(jobs, _differing(jobs), strict=True):
            if new := {(key, str(value)) for key, value in settings.items() if key != "seed"} - seen:
                found.append(job)
                seen |= new
        return found or jobs[:1]

    def is_same_work(self, other: "Sweep") -> bool:
        """A search may be given more trials, and any sweep another mode, hook or label."""

        def work(sweep: Sweep) -> tuple[Any, ...]:
            search = sweep.search and replace(sweep.search, trials=0)
            return sweep.profile, sweep.cwd, sweep.log_dir, sweep.jobs, search, sweep.after

        return work(self) == work(other)


class Attempt(Struct, frozen=True, kw_only=True):
    """Exists from the command that starts or continues a sweep until the sweep ends or is stopped."""

    format: int = SWEEP_FORMAT
    id: str
    host: str
    mode: Mode
    parallel: int | None
    environ: dict[str, str]
    python: str | None  # the caller's, for the jobs that name none
    retry: list[int] = []  # the jobs whose runs had ended unfinished, until each has been started again

    @property
    def queue(self) -> str:
        return queue_name(self.host, self.environ)


class Hosts(Struct, frozen=True, kw_only=True):
    format: int = HOSTS_FORMAT
    hosts: list[str]
    parcel: Parcel


class Placement(Struct, frozen=True, kw_only=True):
    """A job that was given to a target. It is written before a host is asked, since only the host knows the rest."""

    format: int = HOSTS_FORMAT
    target: str
    id: str
    state: JobState = "live"
    run: str | None = None  # its name on the target
    launch: str | None = None  # the id under which it last ended
    is_confirmed: bool = False  # the target has said that it has the run


def state_of(run: RunDir) -> JobState:
    """A run that has had its whole --time-limit has done what was asked of it."""
    try:
        if is_live(run):
            return "live"
        outcome = run.outcome.read()
        if outcome is None:  # Slurm ended it, or else nothing was left to write one
            return (
                "interrupted" if not run.job.exists() else "failed" if read_status(run).state == "failed" else "stopped"
            )
    except UserError:  # it is damaged
        return "failed"
    by_cause: dict[Cause, JobState] = {Cause.SHUTDOWN: "interrupted", Cause.TIME_LIMIT: "finished"}
    return by_cause.get(outcome.cause, outcome.state) if outcome.state == "stopped" else outcome.state


def curve_of(run: RunDir | None, metric: str) -> list[tuple[int, float]]:
    with suppress(UserError):
        return Curves(run).sample(metric) if run else []
    return []


def _without_secrets(job: Profile) -> Profile:
    processes = {name: replace(process, environ={}) for name, process in job.processes.items()}
    return replace(job, environ={}, processes=processes, notify=replace(job.notify, on_end=None, on_stall=None))


class SweepDir:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, home.home() / "sweeps" / name
        self.record = Record(self.path / "sweep.json", Sweep, durable=True, upgrade=migrations.sweep)
        self.trials = Record(self.path / "trials.json", Trials, durable=True)
        self.reruns = Record(self.path / "reruns.json", dict[str, int], durable=True)  # the job that each stands for
        self.making = Record(self.path / "making.json", str)  # the name of the run that was made last
        self.code = self.path / "code"
        self.outputs = self.path / "outputs"
        self.best_profile = self.path / f"{name}-best.yaml"
        self.log, self.hook_log = self.path / "runner.log", self.path / "hooks.log"
        # A sweep over several hosts has no runs of its own here, only the copies that came back.
        self.hosts_file = Record(self.path / "hosts.json", Hosts, durable=True)
        self.fetched, self._placed = self.path / "fetched", self.path / "placed"
        self._private_folder: Path | None = None

    def _private(self, name: str) -> Path:
        """A copy of a sweep has no private folder until it is continued, and so no attempt."""
        if self._private_folder is None and private.is_from_this_home(self.path):
            self._private_folder = private.find(self.path)
        return (self._private_folder or home.home() / "private" / "none") / name

    def make_private_folder(self) -> None:
        self._private_folder = private.claim(self.path)

    @property
    def attempt(self) -> Record[Attempt]:
        return Record(self._private("attempt.json"), Attempt, private=True, durable=True)

    @property
    def variables(self) -> Record[dict[str, str]]:
        """Those that its code reads, as the shell in which it began had them."""
        return Record(self._private("variables.json"), dict[str, str], private=True, durable=True)

    @property
    def parcel(self) -> Path:
        """What is sent to hosts. It may hold a settings file that git ignores."""
        return self._private("parcel")

    @property
    def _whole_record(self) -> Record[Sweep]:
        return Record(self._private("sweep.json"), Sweep, private=True, durable=True, upgrade=migrations.sweep)

    def _damaged(self, path: Path) -> RunError:
        return RunError(
            f"{path} is damaged, or needs a newer rlaunch. Restore it, sweep under another --name, "
            f"or remove the sweep with `rlaunch clean {self.name}`."
        )

    @cached_property
    def _sweep(self) -> Sweep:
        sweep = self.record.read()
        if sweep is None or sweep.format > SWEEP_FORMAT:
            raise self._damaged(self.record.path)
        return (self._whole_record.read() if sweep.lacks_secrets else None) or sweep

    def read(self) -> Sweep:
        """Read once, since 10,000 jobs make a large file."""
        return self._sweep

    def write(self, sweep: Sweep) -> None:
        self.make_private_folder()
        shared = replace(sweep, jobs=[_without_secrets(job) for job in sweep.jobs], on_end=None)
        if shared != sweep:
            self._whole_record.write(sweep)
        self.record.write(replace(shared, lacks_secrets=sweep.lacks_secrets or shared != sweep))
        self._sweep = sweep

    def read_trials(self) -> Trials:
        """A trial that failed has the result of its rerun, once that has finished."""
        record = self.trials.read() if self.trials.exists() else Trials()
        if record is None or record.format > SEARCH_FORMAT:
            raise self._damaged(self.trials.path)
        for index in set((self.reruns.read() or {}).values()).intersection(range(len(record.trials))):
            search, trial, run = self.read().search, record.trials[index], self.run(index)
            if search and trial.state == "failed" and run and state_of(run) == "finished":
                searching.close(search, record, trial, curve_of(run, search.metric), has_finished=True)
        return record

    def say(self, message: str) -> None:
        """Keep a problem for whoever follows the sweep."""
        with suppress(OSError), self.log.open("a", errors="replace") as log:
            print(message, file=log)

    def is_running(self) -> bool:
        """Also while it waits in the queue, and after a reboot that cut it short."""
        return self.attempt.exists()

    # Its hosts

    @property
    def is_on_hosts(self) -> bool:
        return self.hosts_file.exists()

    def read_hosts(self) -> Hosts:
        if (hosts := self.hosts_file.read()) is None or hosts.format > HOSTS_FORMAT:
            raise self._damaged(self.hosts_file.path)
        return hosts

    def hosts(self) -> list[str]:
        return self.read_hosts().hosts if self.is_on_hosts else []

    def _placement(self, index: int) -> Record[Placement]:
        return Record(self._placed / f"{index}.json", Placement, durable=True, upgrade=migrations.placement)

    def placements(self) -> dict[int, Placement]:
        found = {}
        for path in self._placed.glob("[0-9]*.json"):
            if placement := self._placement(int(path.stem)).read():
                found[int(path.stem)] = placement
            elif path.exists():  # to take it for unstarted could make its run twice
                raise RunError(f"{path} is damaged. Delete it to have that run made anew.")
        return dict(sorted(found.items()))

    def place(self, index: int, placement: Placement | None) -> None:
        if placement is None:
            self._placement(index).remove()
        else:
            self._placed.mkdir(exist_ok=True)
            self._placement(index).write(placement)

    # Its runs

    def run_name(self, index: int) -> str:
        return f"{self.name}-{index + 1}"

    def _member(self, name: str) -> RunDir | None:
        """A run that only happens to have one of the sweep's names is not its own."""
        if self.is_on_hosts and (copy := RunDir(self.fetched / name)).outcome.exists():
            return copy
        run = home.listed_run(name)
        with suppress(OSError):
            return run if run and (manifest := run.manifest_file.read()) and manifest.sweep == self.name else None
        return run  # its folder cannot be read for now, so it is not made again

    def run(self, index: int) -> RunDir | None:
        """The run that stands for a job: its latest rerun, or else the one that the sweep made."""
        reruns = [name for name, job in (self.reruns.read() or {}).items() if job == index]
        return next(filter(None, map(self._member, [*reversed(reruns), self.run_name(index)])), None)

    def index_of(self, name: str) -> int | None:
        number = name.removeprefix(f"{self.name}-")
        return (self.reruns.read() or {}).get(name, int(number) - 1 if number.isdecimal() and number != name else None)

    def runs(self) -> list[RunDir]:
        """Found by their names, so that a sweep whose record is damaged can still be stopped and removed."""
        names = [path.name for path in self.fetched.glob("*")] if self.is_on_hosts else home.names()
        numbered = sorted(
            (name for name in names if re.fullmatch(rf"{re.escape(self.name)}-\d+", name)),
            key=lambda name: (len(name), name),
        )
        return [*filter(None, map(self._member, dict.fromkeys([*numbered, *(self.reruns.read() or {})])))]

    def current_runs(self) -> list[RunDir]:
        """Without the unfinished ones whose place a rerun has taken."""
        reruns = self.reruns.read() or {}
        current = {run.name for run in map(self.run, set(reruns.values())) if run}
        replaced = {*reruns, *map(self.run_name, reruns.values())} - current
        return [run for run in self.runs() if run.name not in replaced or state_of(run) == "finished"]

    def add_rerun(self, name: str, original: str) -> None:
        if (index := self.index_of(original)) is not None:
            self.reruns.write((self.reruns.read() or {}) | {name: index})

    def states(self) -> list[JobState]:
        """Of each job."""
        placements = self.placements()
        states: list[JobState] = [
            placements[i].state if i in placements else "unstarted" for i in range(self.read().total)
        ]
        for index in {self.index_of(run.name) for run in self.runs() if run.path.parent != self.fetched}:
            if index is not None and 0 <= index < len(states) and (run := self.run(index)):
                states[index] = state_of(run)
        return states

    def link_outputs(self) -> None:
        """Its `{after.run_dir}` has a link to the `{run_dir}` of each run that has finished."""
        self.outputs.mkdir(exist_ok=True)
        runs = (self.run(index) for index, state in enumerate(self.states()) if state == "finished")
        wanted = {run.name: run.output for run in runs if run}
        for link in self.outputs.iterdir():
            if link.is_symlink() and link.readlink() != wanted.get(link.name):
                link.unlink(missing_ok=True)
        for name, output in wanted.items():
            with suppress(FileExistsError):
                (self.outputs / name).symlink_to(output)

    # Its result

    def best(self) -> Profile | None:
        """The best trial's profile, without what only the sweep wanted: a fixed seed, no TensorBoard, and hooks."""
        sweep, trials = self.read(), self.read_trials().trials
        if not sweep.search or (index := searching.best_trial(sweep.search, trials)) is None:
            return None
        found = " ".join(f"{key}={value}" for key, value in as_settings(trials[index].drawn).items())
        return replace(
            sweep.trial_job(trials[index].drawn), description=f"The best trial of {self.name}, with {found}.",
            seed=None, tensorboard=None, htop=None, notify=NotifySettings(),
        )  # fmt: skip

    def write_best(self) -> None:
        if (profile := self.best()) is None:
            return
        text = editable_yaml(shared := _without_secrets(profile))
        if shared != profile:
            with replacing(whole := self._private("best.yaml"), private=True) as file:
                file.write(editable_yaml(profile).encode(errors="replace"))
            text = f"extend: {json.dumps(str(whole))}  # has the variables, which may be secret\n{text}"
        with replacing(self.best_profile) as file:
            file.write(text.encode(errors="replace"))


# How it stands, as `wait --json` prints it and its `--on-end` command reads it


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


def read_sweep_status(folder: SweepDir) -> SweepStatus:
    """A search has finished once every trial has a result, and one of them is a value."""
    is_running, sweep, trials = folder.is_running(), folder.read(), folder.read_trials().trials
    reruns = {index: name for name, index in (folder.reruns.read() or {}).items()}
    counts = Counter[str]([trial.state for trial in trials] if sweep.search else folder.states())
    total = searching.trial_count(sweep.search, trials) if sweep.search else sweep.total
    statuses = [
        TrialStatus(
            reruns.get(index, folder.run_name(index)),
            one.state,
            one.value,
            one.step,
            as_settings(one.drawn),
            one.reason,
        )
        for index, one in enumerate(trials)
    ]
    best = searching.best_trial(sweep.search, trials) if sweep.search else None
    if is_running or any(run and is_live(run) for run in map(folder.run, reruns)):
        state = "running"
    elif counts["finished"] + counts["pruned"] + counts["failed"] < total:
        state = "failed" if folder.log.exists() and folder.log.stat().st_size else "stopped"
    else:
        state = "finished" if best is not None or counts["finished"] == total else "failed"
    return SweepStatus(
        folder.name, state, str(folder.path), total, counts["finished"], counts["pruned"], counts["failed"],
        statuses, None if best is None else statuses[best],
        str(folder.best_profile) if folder.best_profile.exists() else None,
    )  # fmt: skip


def best_run(folder: SweepDir) -> tuple[RunDir, str]:
    """With the words that say why it is the best."""
    sweep = folder.read()
    index = searching.best_trial(sweep.search, folder.read_trials().trials) if sweep.search else None
    if index is not None and (trial := folder.run(index)):
        return trial, "the best trial"
    curves = {run: curve_of(run, sweep.metric) for run in folder.runs()}
    values = {run: curve[-1][1] for run, curve in curves.items() if curve and math.isfinite(curve[-1][1])}
    if not values:
        name = folder.name
        raise UserError(f"No run of the sweep {name} has a return yet. Name one of those in `rlaunch status {name}`.")
    finished = [run for run in values if state_of(run) == "finished"]
    chosen = (min if sweep.minimize else max)(finished or values, key=lambda run: values[run])
    return chosen, f"the run with the {'lowest' if sweep.minimize else 'highest'} {sweep.metric}"


# Finding sweeps


def existing(name: str) -> SweepDir | None:
    folder = SweepDir(name)
    return folder if "/" not in name and name.strip(".") and os.path.exists(folder.record.path) else None


def named(name: str | None) -> SweepDir | None:
    """The sweep that a command's RUN means. A run of the same name comes first."""
    folder = existing(name) if name else None
    return folder if folder and not home.listed_run(folder.name) else None


def all_sweeps() -> list[SweepDir]:
    return [SweepDir(path.parent.name) for path in sorted((home.home() / "sweeps").glob("*/sweep.json"))]


def live_sweeps() -> list[SweepDir]:
    return [folder for folder in all_sweeps() if folder.is_running()]


def folder_of(run: RunDir) -> SweepDir | None:
    if run.path.parent.name == "fetched" and run.path.parents[2] == home.home() / "sweeps":
        return existing(run.path.parents[1].name)
    with suppress(OSError):
        return existing(manifest.sweep) if (manifest := run.manifest_file.read()) and manifest.sweep else None
    return None


def sweep_of(run: RunDir) -> str | None:
    return folder.name if (folder := folder_of(run)) else None


def going_sweep_of(run: RunDir) -> SweepDir | None:
    """The sweep that made the run, if it is still going and so would make the run again."""
    return folder if (folder := folder_of(run)) and folder.is_running() else None


def runs_named(name: str) -> list[RunDir]:
    """One run, or a sweep's."""
    return folder.current_runs() if (folder := named(name)) else [home.find_run(name)]


def goal_of(name: str) -> tuple[str, bool] | None:
    """What the sweep of this name is judged by, and whether lower is better."""
    with suppress(RunError):
        return (folder.read().metric, folder.read().minimize) if (folder := named(name)) else None
    return None


def _differences(values: Sequence[Any], key: str = "") -> Iterator[tuple[str, Sequence[Any]]]:
    """Each dotted key under which the profiles, or these parts of them, are not all equal."""
    if key.startswith("vars._") or all(value == values[0] for value in values):
        return
    parts = [asdict(value) if isinstance(value, Struct) else value for value in values]
    if all(isinstance(part, dict) for part in parts):
        for name in dict.fromkeys(name for part in parts for name in part):
            yield from _differences([part.get(name) for part in parts], f"{key}.{name}" if key else name)
    else:
        yield key, values


def _differing(jobs: Sequence[Profile]) -> list[dict[str, Any]]:
    columns = dict(_differences(jobs))
    return [{key: values[index] for key, values in columns.items()} for index in range(len(jobs))]


def grid_settings(jobs: Sequence[Profile]) -> list[dict[str, Any]]:
    """Of each job, the settings in which they differ. A variable that is no number may be secret, so it is numbered."""
    settings: list[dict[str, Any]] = msgspec.to_builtins(_differing(jobs))
    for key in (key for key in settings[0] if {"environ", "notify"} & set(key.split("."))):
        texts = list(dict.fromkeys(str(own[key]) for own in settings))
        if not all(re.fullmatch(r"[-+.e\d]{,12}", text) for text in texts):
            for own in settings:
                own[key] = f"<hidden {texts.index(str(own[key])) + 1}>"
    return settings


def varying_settings(runs: Iterable[RunDir]) -> dict[str, dict[str, str]]:
    """For each of these runs that belongs to a sweep, by name, the settings in which that sweep's runs differ."""
    known: dict[str, list[dict[str, Any]]] = {}
    found = {}
    for run in runs:
        with suppress(UserError, OSError, IndexError):
            if (folder := folder_of(run)) and (index := folder.index_of(run.name)) is not None:
                if folder.name not in known:
                    drawn = [as_settings(trial.drawn) for trial in folder.read_trials().trials]
                    known[folder.name] = drawn or grid_settings(folder.read().jobs)
                found[run.name] = {key: str(value) for key, value in known[folder.name][index].items()}
    return found


def forget(folder: SweepDir) -> None:
    """Delete what is left of a sweep once its runs have been removed."""
    if folder.is_running() or folder.runs():
        raise RunError("it still has runs.")
    private.delete(folder.path)
    shutil.rmtree(folder.path)


def find_same(sweep: Sweep, name: str | None, fits: Callable[[SweepDir], bool] = bool) -> SweepDir | None:
    """The latest sweep that an earlier use of the same command made."""
    pattern = re.escape(name) if name else re.escape(f"{home.tidy_name(sweep.profile)}-sweep") + r"\d*"
    folders = (folder for folder in all_sweeps() if re.fullmatch(pattern, folder.name))
    for folder in sorted(folders, key=lambda folder: (len(folder.name), folder.name), reverse=True):
        with suppress(RunError):
            if folder.read().is_same_work(sweep) and fits(folder):
                return folder
    return None


def claim(sweep: Sweep, name: str | None) -> SweepDir:
    """A new, empty folder, under a name that neither a sweep nor a run stands in the way of. Hold the queue's lock."""
    if name is not None:
        home.check_name(name)
        home.check_name(f"{name}-{sweep.total}")
    base, taken = f"{home.tidy_name(sweep.profile)}-sweep", set(home.names())
    for folder in map(SweepDir, [name] if name else (f"{base}{n if n > 1 else ''}" for n in itertools.count(1))):
        if not folder.record.exists() and taken.isdisjoint([folder.name, *map(folder.run_name, range(sweep.total))]):
            private.delete(folder.path)
            shutil.rmtree(folder.path, ignore_errors=True)  # what a killed command left
            folder.path.mkdir(parents=True)
            return folder
    raise UserError(
        f"The name '{name}' is taken by a run, or by a sweep of other settings or variables. Choose another --name."
    )

"""A sweep's folder: the runs to make, kept so that it can go on after any interruption."""

import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.config.schema import Profile
from rlaunch.queue.needs import sweep_of
from rlaunch.queue.search_space import SEARCH_FORMAT, Search, Trials, as_settings
from rlaunch.queue.store import queue_name
from rlaunch.runs import home
from rlaunch.runs.files import Record
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import Mode
from rlaunch.runs.rundir import RunDir

SWEEP_FORMAT = 2


class Sweep(Struct, frozen=True, kw_only=True):
    """A search has one job, which each trial amends."""

    format: int = SWEEP_FORMAT
    profile: str
    cwd: str
    log_dir: str | None
    jobs: list[Profile]
    search: Search | None = None
    labels: list[str] = []
    code: str | None = None  # the digest of the frozen code, where it runs any of the user's
    on_end: str | None = None
    mode: Mode | None = None

    @property
    def total(self) -> int:
        return self.search.trials if self.search else len(self.jobs)

    def is_same_work(self, other: "Sweep") -> bool:
        """A search may be given more trials, and any sweep another mode, hook or label."""

        def work(sweep: Sweep) -> tuple[Any, ...]:
            return sweep.profile, sweep.cwd, sweep.log_dir, sweep.jobs, sweep.search and replace(sweep.search, trials=0)

        return work(self) == work(other)


class Attempt(Struct, frozen=True, kw_only=True):
    """Exists from the command that starts or continues a sweep until the sweep ends or is stopped."""

    id: str
    host: str
    mode: Mode
    parallel: int | None
    environ: dict[str, str]
    python: str
    retry: list[int] = []  # the jobs whose runs had ended unfinished, until each has been started again

    @property
    def queue(self) -> str:
        return queue_name(self.host, self.environ)


class FirstRunner(Struct, frozen=True):
    """A sweep of format 1 had a process of its own."""

    identity: Identity
    mode: Mode


class SweepDir:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, home.home() / "sweeps" / name
        # These hold `environ`.
        self.record = Record(self.path / "sweep.json", Sweep, private=True, durable=True)
        self.attempt = Record(self.path / "attempt.json", Attempt, private=True, durable=True)
        self.trials = Record(self.path / "trials.json", Trials, private=True, durable=True)
        self.making = Record(self.path / "making.json", str)  # the name of the run that was made last
        self.code = self.path / "code"
        # A sweep over several hosts has no runs of its own here, only the copies that came back.
        self.hosts_file, self.fetched = self.path / "hosts.json", self.path / "fetched"
        self.best_profile = self.path / f"{name}-best.yaml"
        self.first_runner = Record(self.path / "runner.json", FirstRunner)
        self.log, self.hook_log = self.path / "runner.log", self.path / "hooks.log"

    @property
    def _way_out(self) -> str:
        return f"Restore it, sweep under another --name, or remove the sweep with `rlaunch clean {self.name}`."

    @cached_property
    def _sweep(self) -> Sweep:
        sweep = self.record.read()
        if sweep is None or sweep.format > SWEEP_FORMAT:
            raise RunError(f"{self.record.path} is damaged, or needs a newer rlaunch. {self._way_out}")
        return sweep

    def read(self) -> Sweep:
        """Read once, since 10,000 jobs make a large file."""
        return self._sweep

    def write(self, sweep: Sweep) -> None:
        self.record.write(sweep)
        self._sweep = sweep

    def read_trials(self) -> Trials:
        trials = self.trials.read() if self.trials.exists() else Trials()
        if trials is None or trials.format > SEARCH_FORMAT:
            raise RunError(f"{self.trials.path} is damaged, or needs a newer rlaunch. {self._way_out}")
        return trials

    def say(self, message: str) -> None:
        """Keep a problem for whoever follows the sweep."""
        with self.log.open("a", errors="replace") as log:
            print(message, file=log)

    def run_name(self, index: int) -> str:
        return f"{self.name}-{index + 1}"

    @property
    def is_on_hosts(self) -> bool:
        return self.hosts_file.exists()

    def run(self, index: int) -> RunDir | None:
        """A run that only happens to have one of the sweep's names is not its own."""
        if self.is_on_hosts:
            copy = RunDir(self.fetched / self.run_name(index))
            return copy if copy.outcome.exists() else None
        run = home.listed_run(self.run_name(index))
        return run if run and sweep_of(run) == self.name else None

    def runs(self) -> list[RunDir]:
        """Found by their names, so that a sweep whose record is damaged can still be stopped and removed."""
        names = [path.name for path in self.fetched.glob("*")] if self.is_on_hosts else home.names()
        numbers = (name.removeprefix(f"{self.name}-") for name in names if name.startswith(f"{self.name}-"))
        indices = sorted({int(number) - 1 for number in numbers if number.isdecimal()})
        return [run for index in indices if (run := self.run(index))]

    def is_running(self) -> bool:
        """Also while it waits in the queue, and after a reboot that cut it short."""
        return self.attempt.exists() or (
            (runner := self.first_runner.read()) is not None and runner.identity.is_alive()
        )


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


def going_sweep_of(run: RunDir) -> SweepDir | None:
    """The sweep that made the run, if it is still going and so would make the run again."""
    try:
        folder = existing(sweep_of(run) or "")
    except OSError:
        return None
    return folder if folder and folder.is_running() else None


def runs_named(name: str) -> list[RunDir]:
    """One run, or a sweep's."""
    return folder.runs() if (folder := named(name)) else [home.find_run(name)]


def _differences(values: Sequence[Any], key: str = "") -> Iterator[tuple[str, Sequence[Any]]]:
    """Each dotted key under which the profiles, or these parts of them, are not all equal."""
    if all(value == values[0] for value in values):
        return
    parts = [asdict(value) if isinstance(value, Struct) else value for value in values]
    if all(isinstance(part, dict) for part in parts):
        for name in dict.fromkeys(name for part in parts for name in part):
            yield from _differences([part.get(name) for part in parts], f"{key}.{name}" if key else name)
    else:
        yield key, values


def varying_settings(runs: Iterable[RunDir]) -> dict[str, dict[str, str]]:
    """For each of these runs that a sweep made, by name, the settings in which that sweep's runs differ."""
    known: dict[str, list[dict[str, str]]] = {}
    found = {}
    for run in runs:
        with suppress(UserError, OSError, ValueError, IndexError):
            if folder := existing(sweep_of(run) or ""):
                if folder.name not in known:
                    jobs = folder.read().jobs
                    columns = [one for one in _differences(jobs) if "environ" not in one[0]]
                    grid = [{key: str(values[index]) for key, values in columns} for index in range(len(jobs))]
                    known[folder.name] = [as_settings(trial.drawn) for trial in folder.read_trials().trials] or grid
                found[run.name] = known[folder.name][int(run.name.rpartition("-")[2]) - 1]
    return found


def forget(folder: SweepDir) -> None:
    """Delete what is left of a sweep once its runs have been removed."""
    if folder.is_running() or folder.runs():
        raise RunError("it still has runs.")
    shutil.rmtree(folder.path)


def _candidates(sweep: Sweep, name: str | None) -> Iterator[SweepDir]:
    base = f"{home.tidy_name(sweep.profile)}-sweep"
    numbered = (f"{base}{number if number > 1 else ''}" for number in itertools.count(1))
    return map(SweepDir, [name] if name else numbered)


def find_same(sweep: Sweep, name: str | None) -> SweepDir | None:
    """The latest sweep that an earlier use of the same command made."""
    pattern = re.escape(name) if name else re.escape(f"{home.tidy_name(sweep.profile)}-sweep") + r"\d*"
    folders = (folder for folder in all_sweeps() if re.fullmatch(pattern, folder.name))
    for folder in sorted(folders, key=lambda folder: (len(folder.name), folder.name), reverse=True):
        with suppress(RunError):
            if folder.read().is_same_work(sweep):
                return folder
    return None


def claim(sweep: Sweep, name: str | None) -> SweepDir:
    """A new, empty folder, under a name that neither a sweep nor a run stands in the way of."""
    if name is not None:
        home.check_name(name)
        home.check_name(f"{name}-{sweep.total}")
    for folder in _candidates(sweep, name):
        names = [folder.name, *map(folder.run_name, range(sweep.total))]
        if not folder.record.exists() and not any(map(home.listed_run, names)):
            shutil.rmtree(folder.path, ignore_errors=True)  # what a killed command left
            folder.path.mkdir(parents=True)
            return folder
    raise UserError(f"The name '{name}' is taken by another sweep or by a run. Choose another --name.")

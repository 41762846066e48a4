"""A sweep's record: the runs to make, kept so that it can go on after any interruption."""

import itertools
import math
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.config import load
from rlaunch.config.schema import Profile
from rlaunch.launch import plan, start
from rlaunch.launch.shutdown import stop_run
from rlaunch.launch.supervision import process_tree
from rlaunch.launch.supervision.keeper_start import own_module_argv
from rlaunch.runs import home
from rlaunch.runs.files import Record, try_lock
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import Mode
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live

SWEEP_FORMAT = 1
MAX_RUNS = 10_000


class Sweep(Struct, frozen=True, kw_only=True):
    format: int = SWEEP_FORMAT
    profile: str
    cwd: str
    log_dir: str | None
    jobs: list[Profile]


class Runner(Struct, frozen=True):
    identity: Identity
    mode: Mode
    parallel: int | None


class SweepDir:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, home.home() / "sweeps" / name
        self.record = Record(self.path / "sweep.json", Sweep, private=True, durable=True)  # holds `environ`
        self.runner = Record(self.path / "runner.json", Runner)
        self.lock, self.log = self.path / "runner.lock", self.path / "runner.log"

    def read(self) -> Sweep:
        sweep = self.record.read()
        if sweep is None or sweep.format > SWEEP_FORMAT:
            raise RunError(f"{self.record.path} is damaged, or needs a newer rlaunch. Use another --name.")
        return sweep

    def run_name(self, index: int) -> str:
        return f"{self.name}-{index + 1}"

    def run(self, index: int) -> RunDir | None:
        try:
            return home.find_run(self.run_name(index))
        except UserError:
            return None

    def runs(self) -> list[RunDir]:
        return [run for index in range(len(self.read().jobs)) if (run := self.run(index))]

    def is_running(self) -> bool:
        runner = self.runner.read()
        return runner is not None and runner.identity.is_alive()


def existing(name: str) -> SweepDir | None:
    folder = SweepDir(name)
    return folder if "/" not in name and os.path.exists(folder.record.path) else None


def runs_named(name: str) -> list[RunDir]:
    """One run, or a sweep's."""
    try:
        return [home.find_run(name)]
    except home.NoSuchRunError:
        if folder := existing(name):
            return folder.runs()
        raise


def stop(folder: SweepDir) -> None:
    if runner := folder.runner.read():
        process_tree.terminate([runner.identity], grace=60)
    for run in filter(is_live, folder.runs()):
        stop_run(run, "its sweep was stopped")


def _axis(grid: str) -> list[load.Override]:
    key, equals, text = grid.partition("=")
    # A comma inside brackets belongs to a list or mapping.
    values = [value.strip() for value in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", text) if value.strip()]
    if not equals or not values:
        raise UserError(f"--grid takes KEY=A,B, such as optimizer.learning_rate=1e-3,3e-3. Got '{grid}'.")
    return [load.parse_assignment(f"{key}={value}", "--grid") for value in dict.fromkeys(values)]


def expand(path: Path, changes: list[load.Override], grids: Sequence[str], seeds: int) -> list[Profile]:
    """Every setting once before any second seed, so that a sweep cut short still compares them all."""
    axes = [_axis(grid) for grid in grids]
    if len({axis[0].key for axis in axes}) < len(axes):
        raise UserError("--grid names one key twice. Give all its values in one: KEY=A,B,C.")
    if (count := math.prod(map(len, axes)) * seeds) > MAX_RUNS:
        raise UserError(f"That makes {count:,} runs, and the limit is {MAX_RUNS:,}. Use a smaller grid.")
    cells = [load.load_profile(path, [*changes, *cell]) for cell in itertools.product(*axes)]
    if any(cell.built_in and cell.steps is None for cell in cells):
        raise UserError("These runs might never end. Give the sweep --steps.")
    return [
        replace(
            cell,
            seed=((cell.seed or 0) + offset) % 2**32,
            tensorboard=bool(cell.tensorboard),
            htop=bool(cell.htop),
        )
        for offset in range(seeds)
        for cell in cells
    ]


def open_sweep(sweep: Sweep, name: str | None, mode: Mode, create: bool) -> SweepDir:
    """The sweep with these same runs if there is one, or else a new one."""
    if name is not None:
        home.check_name(name)
        home.check_name(f"{name}-{len(sweep.jobs)}")
    start.up(start.Request(sweep.jobs[0], sweep.profile, mode=mode), dry_run=True)  # refuses a bad --python now
    base = f"{home.tidy_name(sweep.profile)}-sweep"
    for candidate in [name] if name else (f"{base}{number if number > 1 else ''}" for number in itertools.count(1)):
        folder = SweepDir(candidate)
        if folder.record.read() == sweep:
            return folder
        if not folder.path.exists() and not any(map(folder.run, range(len(sweep.jobs)))):
            if not create:
                raise UserError("No sweep has these settings. Give the sweep's name in place of PROFILE.")
            folder.path.mkdir(parents=True)
            folder.record.write(sweep)
            return folder
    raise UserError(f"The name '{name}' is taken by another sweep or its runs. Choose another --name.")


def ensure_runner(folder: SweepDir, mode: Mode, parallel: int | None) -> None:
    """The runner inherits the lock, so there are never two, and has its own session, so it outlives ours."""
    if lock := try_lock(folder.lock):
        with lock, folder.log.open("wb") as log:
            folder.runner.remove()
            runner = subprocess.Popen(
                own_module_argv("rlaunch.queue.sweep_runner", folder.name),
                env={**plan.caller_environ(), "RLAUNCH_HOME": str(home.home())},
                cwd=cwd if os.path.isdir(cwd := folder.read().cwd) else None,
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[lock.fileno()], start_new_session=True,
            )  # fmt: skip
            folder.runner.write(Runner(Identity.of(runner.pid), mode, parallel))

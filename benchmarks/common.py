"""What the benchmarks share: a private home, the `rlaunch` command, and a meter for CPU time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil

from rlaunch.keeper.process_tree import find_programs
from rlaunch.runs import home
from rlaunch.runs.liveness import KEEPER_MARK
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import read_status

PEERS = Path(__file__).parent / "peers"
RLAUNCH = str(Path(sys.executable).with_name("rlaunch"))
_WORKING = ("worker", "actor", "learner")


@contextmanager
def private_home(keep: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rlaunch-benchmark-") as scratch:
        os.environ["RLAUNCH_HOME"] = str(keep or scratch)
        try:
            yield Path(scratch)
        finally:
            rlaunch("down", "--all")


def rlaunch(*arguments: object) -> str:
    done = subprocess.run([RLAUNCH, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"rlaunch {arguments} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def up(*arguments: object) -> RunDir:
    return home.find_run(json.loads(rlaunch("up", *arguments, "--json"))["name"])


def timed(action: Callable[..., object], *arguments: Any, **options: Any) -> float:
    began = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - began


def processes_of(run: RunDir) -> dict[str, list[psutil.Process]]:
    """All of a run's processes by name. The keeper, supervisors, tmux and overview are `launcher`."""
    run_id, found = run.manifest().id, dict[str, list[psutil.Process]]()
    for name, record in run.records().items():
        for identity in find_programs(run_id, [name], [record.program]):
            with suppress(psutil.NoSuchProcess):
                found.setdefault(name, []).append(psutil.Process(identity.pid))
    programs = {process.pid for group in found.values() for process in group}
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(KEEPER_MARK) == str(run.path) and process.pid not in programs:
            found.setdefault("launcher", []).append(process)
    return found


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """With the children that they have already waited for."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Reading(NamedTuple):
    time: float
    step: int
    cpu: dict[str, float]


def read_meter(run: RunDir) -> Reading:
    """Taken just as the step count is written, so that steps and CPU time belong together."""
    processes, before, deadline = processes_of(run), run.progress.require(), time.monotonic() + 2
    while (progress := run.progress.require()) == before and time.monotonic() < deadline:
        time.sleep(0.01)
    return Reading(time.monotonic(), progress.step, {name: cpu_seconds(group) for name, group in processes.items()})


class Speed(NamedTuple):
    per_second: float
    per_cpu_second: float
    overhead: float | None = None  # the share of CPU time outside the workers


def speed_between(first: Reading, last: Reading) -> Speed:
    spent = {name: seconds - first.cpu.get(name, 0) for name, seconds in last.cpu.items()}
    total, steps = sum(spent.values()), last.step - first.step
    overhead = sum(seconds for name, seconds in spent.items() if not name.startswith(_WORKING)) / total
    return Speed(steps / (last.time - first.time), steps / total, overhead)


def measure_speed(run: RunDir, seconds: float) -> Speed:
    time.sleep(3)
    first = read_meter(run)
    time.sleep(seconds)
    return speed_between(first, read_meter(run))


class Training(NamedTuple):
    score: float
    cpu_seconds: float  # of all the run's processes, start-up included
    worker_mib: float  # the most that its workers, or its actors and learner, held together
    steps: int


def train(*arguments: object) -> Training:
    """A whole run, with no TensorBoard or tmux."""
    run = up(*arguments, "--mode=nohup", "--set=tensorboard=false")
    processes, spent, peak = processes_of(run), dict[psutil.Process, float](), 0
    loading = sum(sum(p.cpu_times()[2:4]) for p in processes["launcher"])  # the loader has exited by now
    workers = [p for name, group in processes.items() if name.startswith(_WORKING) for p in group]
    while any(worker.is_running() for worker in workers):
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(worker.memory_info().rss for worker in workers))
            spent |= {p: sum(p.cpu_times()[:2]) for group in processes.values() for p in group}
        time.sleep(0.25)
    status = read_status(run)
    if run.outcome.require().state != "finished" or status.mean_return is None:
        sys.exit(f"{run.name} ended early: {status.reason}")
    return Training(status.mean_return, sum(spent.values()) + loading, peak / 2**20, status.step)


def measure_peer(
    argv: list[str], environ: dict[str, str], seconds: float, copies: int = 1
) -> tuple[Speed, float | None]:
    """The speed from its first thousand steps on, and the mean of its last 20 games."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        steps, scores = Path(folder, "steps"), Path(folder, "scores")
        steps.touch()
        scores.touch()
        env = os.environ | environ | {"PEER_FOLDER": folder}
        roots = [psutil.Popen(argv, env=env, stdout=log, stderr=log) for _ in range(copies)]

        def everyone() -> list[psutil.Process]:
            if any(root.poll() is not None for root in roots):
                sys.exit(f"{argv} ended:\n{Path(log.name).read_text()[-3000:]}")
            return [process for root in roots for process in (root, *root.children(recursive=True))]

        try:
            while everyone() and steps.stat().st_size < 1000:
                time.sleep(0.2)
            first_step, first_cpu = steps.stat().st_size, cpu_seconds(everyone())
            time.sleep(seconds)
            done, cpu = steps.stat().st_size - first_step, cpu_seconds(everyone()) - first_cpu
        finally:
            for root in roots:
                for process in [*root.children(recursive=True), root] if root.poll() is None else []:
                    process.kill()
                root.wait()
        last_games = [float(line) for line in scores.read_text().split()][-20:]
    return Speed(done / seconds, done / cpu), fmean(last_games) if last_games else None

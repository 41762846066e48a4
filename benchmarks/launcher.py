"""The launcher's own costs, each beside a baseline from the same run. With tmuxp, it is timed too."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil
from common import private_home, rlaunch, timed, up

from rlaunch.runs import metrics
from rlaunch.runs.records import Progress
from rlaunch.runs.status import read_status

REPEATS = 5
SHELLS = {"tmuxp, login shell": "", "tmuxp, bare shell": "bash --norc --noprofile"}


def typical(action: Callable[..., object], *arguments: object) -> float:
    return median(timed(action, *arguments) for _ in range(REPEATS))


def report(label: str, seconds: float, baseline_label: str, baseline: float) -> None:
    print(f"{label:32} {seconds:6.2f} s   {baseline_label:24} {baseline:6.2f} s   ratio {seconds / baseline:5.2f}")


def life_cycle(profile: Path, count: int, repeats: int) -> dict[str, float]:
    rounds = []
    for _ in range(repeats):
        # A process just started marks the moment on the clock that start times are given in.
        with psutil.Popen(["sleep", "0"]) as marker:
            began, began_at = time.perf_counter(), marker.create_time()
        run = up(profile, "--workers", count)
        returned, name = time.perf_counter() - began, run.path.name
        started = max(psutil.Process(p.pid).create_time() for p in read_status(run).processes) - began_at
        rounds.append((started, returned, timed(rlaunch, "status", name), timed(rlaunch, "down", name)))
    return dict(zip(("started", "up", "status", "down"), map(median, zip(*rounds, strict=True)), strict=True))


def tmuxp_seconds(tmuxp: str, scratch: Path, count: int, shell: str) -> float:
    """A window for each process, as rlaunch makes. tmuxp returns once it has typed the commands."""
    windows = [{"window_name": f"job-{index}", "panes": ["sleep 600"]} for index in range(count)]
    workspace, socket = scratch / "workspace.json", str(scratch / "tmux")
    workspace.write_text(json.dumps({"session_name": "benchmark", "windows": windows}))
    (scratch / "tmux.conf").write_text(f"set -g default-command '{shell}'\n")
    command = [tmuxp, "load", "-d", "-S", socket, "-f", scratch / "tmux.conf", workspace]
    try:
        return timed(subprocess.run, command, check=True, capture_output=True)
    finally:
        subprocess.run(["tmux", "-S", socket, "kill-server"])
        time.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tmuxp", default="tmuxp")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    options = parser.parse_args()
    with private_home() as scratch:
        profile = scratch / "sleepers.yaml"
        profile.write_text("processes: {job: {command: sleep 600, count: '{workers}'}}")
        ten, few, many = (life_cycle(profile, count, options.repeats) for count in (10, 8, 80))
        report("status", ten["status"], "import torch", typical(subprocess.run, [sys.executable, "-c", "import torch"]))
        for label, shell in SHELLS.items() if shutil.which(options.tmuxp) else ():
            baseline = median(tmuxp_seconds(options.tmuxp, scratch, 10, shell) for _ in range(3))
            report("10 processes have started", ten["started"], label, baseline)
            report("up has also seen them stay alive", ten["up"], label, baseline)
        for command in ("up", "status", "down"):
            report(f"{command}, 80 processes", many[command], "8 processes", few[command])

        run = up("cartpole-a3c", "--mode", "child", "--steps", 20_000)
        scalars, costs = run.progress.require().scalars, []
        for rows in (3_000, 30_000):  # eight hours, and eighty
            run.metrics.unlink()
            metrics.append(run, (Progress(step, step, 1, step, step**0.5, scalars) for step in range(rows)))
            costs.append({command: typical(rlaunch, command, run.path.name) for command in ("status", "top")})
        for command in costs[0]:
            report(f"{command}, a curve of 80 hours", costs[1][command], "8 hours", costs[0][command])


if __name__ == "__main__":
    main()

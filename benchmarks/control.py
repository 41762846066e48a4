"""Continuous control: a profile's returns, CPU time and memory, beside Stable-Baselines3 PPO with RL-Zoo3's settings.

A return is the mean of a run's last `return_window` training episodes, with sampled actions. rlaunch's CPU time is that
of all the run's processes, start-up included. The peer's is that of its training alone, scaled up to as many steps.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import psutil
from common import PEERS, private_home, processes_of, up

from rlaunch.runs.status import read_status

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")


class Result(NamedTuple):
    score: float
    cpu_seconds: float
    worker_mib: float
    steps: float


def train(profile: str, task: str, seed: int, steps: int, settings: list[str]) -> Result:
    with private_home():
        changes = (f"--set={setting}" for setting in ["tensorboard=false", *settings])
        run = up(profile, "-e", task, "--seed", seed, "--steps", steps, "--mode=nohup", *changes)
        processes, spent, peak = processes_of(run), dict[psutil.Process, float](), 0
        workers = [p for name, group in processes.items() if name.startswith("worker") for p in group]
        while any(worker.is_running() for worker in workers):
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, *(worker.memory_info().rss for worker in workers))
                spent |= {p: sum(p.cpu_times()[:2]) for group in processes.values() for p in group}
            time.sleep(0.25)
        progress, target = run.progress.require(), run.profile.require().get("target_return")
        has_reached_target = target is not None and progress.mean_return is not None and progress.mean_return >= target
        if (progress.step < steps and not has_reached_target) or progress.mean_return is None:
            sys.exit(f"{task}, seed {seed}, ended early: {read_status(run).reason}")
        return Result(progress.mean_return, sum(spent.values()), peak / 2**20, progress.step)


def peer_seconds_per_step(task: str, steps: int) -> float:
    argv = [sys.executable, PEERS / "run_sb3_zoo.py", task, str(steps), "0"]
    result = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    return result["cpu_seconds"] / result["steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="mujoco-ppo")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--peer-steps", type=int, default=20_480, help="0 leaves the peer out")
    parser.add_argument("--set", action="append", default=[], help="a change to the profile")
    options = parser.parse_args()
    for task in options.tasks:
        results = []
        for seed in options.seeds:
            results.append(result := train(options.profile, task, seed, options.steps, options.set))
            figures = f"{result.steps:,} steps, {result.cpu_seconds:.0f} CPU-s, worker {result.worker_mib:.0f} MiB"
            print(f"{task}, seed {seed}: return {result.score:,.2f}, {figures}", flush=True)
        score, seconds, *_ = map(median, zip(*results, strict=True))
        line = f"{task}: median return {score:,.2f} in {seconds:.0f} CPU-s"
        if options.peer_steps:
            theirs = options.steps * peer_seconds_per_step(task, options.peer_steps)
            line += f", {seconds / theirs:.2f} of Stable-Baselines3's {theirs:,.0f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()

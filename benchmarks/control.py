"""Continuous control: a profile's returns, CPU time and memory, beside Stable-Baselines3 PPO with RL-Zoo3's settings.

A return is the mean of a run's last `return_window` training episodes, with sampled actions. rlaunch's CPU time is that
of all the run's processes, start-up included. The peer's is that of its training alone, scaled up to as many steps.
"""

import argparse
import json
import subprocess
import sys
from statistics import median

from common import PEERS, Training, private_home, train

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")


def train_once(profile: str, task: str, seed: int, steps: int, settings: list[str]) -> Training:
    with private_home():
        return train(profile, "-e", task, "--seed", seed, "--steps", steps, *(f"--set={one}" for one in settings))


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
            results.append(result := train_once(options.profile, task, seed, options.steps, options.set))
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

"""The GPU tests, and then each loop's speed on a GPU against the same machine's CPU.

It plays the built-in maze with the shipped networks, so it needs no emulator, tmux or network.
"""

import argparse
import os
import sys
from pathlib import Path

import pytest
import torch
from common import measure_speed, private_home, rlaunch, up

PROFILES = ["pong-feudal", "pong-vtrace", "pong-r2d2", "procgen-ppo", "procgen-ppo-paper"]
SETTINGS = ["env.id=rlaunch/SparseMaze-v0", "tensorboard=false", "htop=false"]


def steps_per_second(profile: str, device: str, workers: int, seconds: float) -> float:
    settings = [f"--set={setting}" for setting in (*SETTINGS, f"device={device}")]
    if "r2d2" in profile:
        settings.append("--set=replay.warm_up=1000")
    if profile == "procgen-ppo-paper":  # a whole rollout takes a CPU minutes to learn from
        settings.append("--set=agent.rollout=16")
    run = up(profile, "--mode=nohup", "--workers", workers, *settings, *(["--gpus", 0] if device == "cuda" else []))
    speed = measure_speed(run, seconds).per_second
    rlaunch("down")
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiles", nargs="+", default=PROFILES)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu checks this script itself")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch can use no GPU here. `rlaunch doctor` says why.")
    os.environ["RLAUNCH_TEST_DEVICE"] = options.device
    outcome = pytest.main([str(Path(__file__).parents[1] / "tests" / "gpu")])
    with private_home():
        for profile in options.profiles:
            cpu, other = (
                steps_per_second(profile, device, options.workers, options.seconds)
                for device in ("cpu", options.device)
            )
            ratio = f"{other / cpu:.2f} times the CPU" if cpu else "and no update on the CPU; give more --seconds"
            print(f"{profile}: {other:,.0f} steps/s with {options.device}, {ratio}", flush=True)
    sys.exit(outcome)


if __name__ == "__main__":
    main()

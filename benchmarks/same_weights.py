"""Whether another version of rlaunch trains the same weights as this one, with one worker and one seed.

Each version uses its own copy of the profiles, so a changed default shows too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from common import RLAUNCH

from rlaunch.train import checkpoint

PROFILES = ("cartpole-a3c", "pong-feudal", "cartpole-ppo")


def train(executable: str, profile: str, steps: int, settings: list[str]) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as home:
        command = [executable, "up", profile, "--workers=1", "--seed=1", f"--steps={steps}", "--mode=child"]
        command += ["--name=run", *(f"--set={setting}" for setting in ["tensorboard=false", "threads=1", *settings])]
        done = subprocess.run(
            command, cwd=home, env=os.environ | {"RLAUNCH_HOME": home}, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{executable} failed on {profile}:\n{done.stdout}{done.stderr}")
        return checkpoint.load(max(Path(home, "runs/run/checkpoints").glob("step-*.pt"))).weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the other version's `rlaunch` executable")
    parser.add_argument("--profiles", nargs="+", default=PROFILES)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--set", action="append", default=[], help="a setting for both versions")
    parser.add_argument("--tolerance", type=float, default=0, help="the largest difference that passes")
    options = parser.parse_args()
    all_same = True
    for profile in options.profiles:
        ours, theirs = (
            train(executable, profile, options.steps, options.set) for executable in (RLAUNCH, options.other)
        )
        shared = [name for name in ours if name in theirs and ours[name].shape == theirs[name].shape]
        gap = max((float((ours[name] - theirs[name]).abs().max()) for name in shared), default=0.0)
        unshared = sorted({*ours, *theirs}.difference(shared))
        all_same &= gap <= options.tolerance and not unshared
        verdict = "the same" if gap == 0 else f"different, by up to {gap:.3g}"
        print(f"{profile}: {len(shared)} tensors are {verdict}" + f"; not in both: {unshared}" * bool(unshared))
    sys.exit(not all_same)


if __name__ == "__main__":
    main()

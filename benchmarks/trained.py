"""Trains a profile with each seed, and gives the CPU time, the memory and the final checkpoint's score.

Any other arguments go to `rlaunch up`.
"""

import argparse
import json
from pathlib import Path

from common import private_home, rlaunch, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("profile")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--episodes", type=int, default=30)
    parser.add_argument("--home", type=Path, help="keeps the runs")
    options, others = parser.parse_known_args()
    with private_home(options.home):
        for seed in options.seeds:
            name = f"{options.profile}-{seed}"
            result = train(options.profile, "--name", name, "--seed", seed, *others)
            played = json.loads(rlaunch("eval", name, "--episodes", options.episodes, "--json"))
            spent = f"{result.steps:,} steps in {result.cpu_seconds / 60:.1f} CPU-minutes, {result.worker_mib:.0f} MiB"
            print(f"{name}: {played['mean_return']:.1f} in evaluation, {result.score:.1f} in training; {spent}")


if __name__ == "__main__":
    main()

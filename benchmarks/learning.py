"""Steps and CPU time until the mean score over 20 games of deterministic Pong is +18.

One run at a time has the whole machine.
The CPU time is also given in steps of the bare emulator, which is timed before and after each run.
"""

import argparse
from pathlib import Path
from statistics import fmean, median

from common import private_home, rlaunch, train
from speed import measure_emulator

from rlaunch.machine.cores import usable_core_count

TARGET = 18


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiles", nargs="+", default=["pong-vtrace", "pong-r2d2"])
    parser.add_argument("--workers", type=int, default=usable_core_count())
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--emulator-seconds", type=float, default=5)
    parser.add_argument("--home", type=Path, help="keeps the runs")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    with private_home(options.home):
        speeds = [measure_emulator(options.emulator_seconds).per_cpu_second]
        for profile in options.profiles:
            costs = []
            for seed in options.seeds:
                name, goal = f"{profile}-w{options.workers}-s{seed}", ("--steps=1.5e6", f"--set=target_return={TARGET}")
                result = train(profile, "--name", name, "--workers", options.workers, "--seed", seed, *goal)
                speeds.append(measure_emulator(options.emulator_seconds).per_cpu_second)
                cost = result.cpu_seconds * fmean(speeds[-2:])
                costs.append(cost if result.score >= TARGET else float("inf"))
                spent = f"{result.cpu_seconds:.0f} CPU-s, in which the emulator makes {cost:,.0f}"
                print(f"{name}: {result.score:.1f} at {result.steps:,} steps, after {spent}", flush=True)
            print(f"{profile}: a median of {median(costs):,.0f} emulator steps", flush=True)
        print(rlaunch("compare", "--threshold", TARGET, *(["--plot", options.plot] if options.plot else [])))


if __name__ == "__main__":
    main()

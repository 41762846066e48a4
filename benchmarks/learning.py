"""Steps and time until Pong's mean score over 20 games is +18, one run at a time on the whole machine."""

import argparse
from pathlib import Path

from common import private_home, rlaunch, up

from rlaunch.machine.cores import usable_core_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiles", nargs="+", default=["pong-a3c", "pong-feudal"])
    parser.add_argument("--workers", type=int, nargs="+", default=[usable_core_count(), 8])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--home", type=Path, required=True, help="keeps the runs, so that it can be done in parts")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    with private_home(options.home):
        for seed in options.seeds:
            for workers in options.workers:
                for profile in options.profiles:
                    name = f"{profile}-w{workers}-s{seed}"
                    if not (options.home / "runs" / name).exists():
                        goal = ("--steps", "1.5e6", "--set", "target_return=18")
                        run = up(profile, "--name", name, "--workers", workers, "--seed", seed, *goal)
                        rlaunch("wait", name)
                        seconds = run.outcome.require().time - run.manifest().launches[0].time
                        print(f"{name}: {run.outcome.require().reason}, {seconds:.0f} s after `up`", flush=True)
        print(rlaunch("compare", "--threshold", 18, *(["--plot", options.plot] if options.plot else [])))


if __name__ == "__main__":
    main()

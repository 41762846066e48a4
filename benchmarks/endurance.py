"""Memory and open files of every process over a long Pong run, late against early."""

import argparse
import time
from pathlib import Path

from common import private_home, processes_of, up

from rlaunch.runs.rundir import RunDir


def usage(run: RunDir) -> dict[str, tuple[float, int]]:
    return {
        name: (sum(p.memory_info().rss for p in group) / 2**20, sum(p.num_fds() for p in group))
        for name, group in processes_of(run).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `rlaunch up`.")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--profile", default="pong-feudal")
    parser.add_argument("--home", type=Path, help="keep the run here")
    options, passed_on = parser.parse_known_args()
    with private_home(options.home):
        run, samples = up(options.profile, "--steps", "1e9", *passed_on), []
        for _ in range(6):
            time.sleep(options.minutes * 10)
            samples.append(usage(run))
        print(f"{run.progress.require().step:,} steps. Resident MiB / open files after each sixth of the time:")
    for name in sorted(samples[0]):
        cells = "".join(f"{sample[name][0]:7.1f} /{sample[name][1]:3}" for sample in samples)
        print(f"{name:10}{cells}   memory x{samples[-1][name][0] / samples[0][name][0]:.3f}")


if __name__ == "__main__":
    main()

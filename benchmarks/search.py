"""How many steps a pruned search needs to match the best result of an unpruned random search.

The task, the ranges and the budgets were fixed before any search was run. The two searches train on the same seed and
draw from different ones. Every step counts, also those that a trial takes between being judged and stopping, and those
of trials that were still running when the match was found.
"""

import argparse
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from common import private_home, rlaunch

from rlaunch.runs import home

STEPS = 30_000
RANDOM_TRIALS, PRUNED_TRIALS = 24, 48
SPACE = {
    "rate": "loguniform(1e-4,1)",
    "gamma": "uniform(0.8,1)",
    "hidden": "logint(4,128)",
    "episodes": "logint(1,32)",
}
# A real trial takes minutes, and stopping it a second or two. The learner sleeps so that the ratio is less far off.
TRIAL_SECONDS = 30
PATTERN = r"step=(?P<step>\d+) return=(?P<value>\S+)"


def search(name: str, seed: int, draws: int, seconds: float, *flags: object) -> list[dict[str, Any]]:
    space = [f"--search=vars.{key}={distribution}" for key, distribution in SPACE.items()]
    command = ["python", Path(__file__).with_name("reinforce.py"), *(f"--{key}={{vars.{key}}}" for key in SPACE)]
    command += [f"--steps={STEPS}", f"--seed={seed}", f"--seconds={seconds}"]
    settings = ["--set", f"metrics.pattern={PATTERN}", "--set", "metrics.window=1", "--seed", draws]
    answer = rlaunch("sweep", "--name", name, *space, *settings, *flags, "--json", "--", *command)
    return json.loads(answer)["search"]["trials"]


def steps_to_match(trials: list[dict[str, Any]], target: float) -> float:
    """Of every trial that had begun when the first to match the target finished."""
    runs = [home.find_run(trial["run"]) for trial in trials]
    matches = (run for run, t in zip(runs, trials, strict=True) if t["state"] == "finished" and t["value"] >= target)
    found = min((run.outcome.require().time for run in matches), default=None)
    if found is None:
        return math.inf
    return sum(t["step"] for run, t in zip(runs, trials, strict=True) if run.manifest().launches[0].time < found)


def repeat(seed: int) -> float:
    plain = search(f"random{seed}", seed, 100 + seed, 0, "--sampler=random", "--trials", RANDOM_TRIALS, "--parallel=1")
    pruned = search(
        f"pruned{seed}", seed, 200 + seed, TRIAL_SECONDS, "--prune", "--trials", PRUNED_TRIALS, "--parallel=2"
    )
    target, budget = max(trial["value"] for trial in plain), sum(trial["step"] for trial in plain)
    needed, finished = steps_to_match(pruned, target), [t["value"] for t in pruned if t["state"] == "finished"]
    print(
        f"seed {seed}: random search's best is {target:.1f} in {budget:,} steps "
        f"(it first appeared after {steps_to_match(plain, target):,}). "
        f"The pruned search matched it after {needed:,} steps: {needed / budget:.2f}. "
        f"In all it took {sum(t['step'] for t in pruned):,} steps, pruned {len(pruned) - len(finished)} of "
        f"{len(pruned)} trials, and its best is {max(finished):.1f}.",
        flush=True,
    )
    return needed / budget


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--keep", type=Path, help="A home to keep the runs in.")
    options = parser.parse_args()
    with private_home(options.keep), ThreadPoolExecutor() as pool:
        ratios = list(pool.map(repeat, options.seeds))
    print(f"Median: {median(ratios):.2f} of the random search's steps. The aim is at most 0.50.")


if __name__ == "__main__":
    main()

"""Does FeUdal's manager matter? It meets A3C, with and without a bonus, and an untrained manager, at the same steps.

Each final checkpoint plays with its own goals, and a trained manager's also with constant and with shuffled ones.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from common import private_home, rlaunch

from rlaunch.common.intervals import half_width
from rlaunch.machine.cores import usable_core_count
from rlaunch.runs import home, metrics

SOLVED = 0.5
EPISODES = 50
# A3C had as many tuning trials as FeUdal, and learned in none. This setting was the only one that ever met a reward.
A3C = ["agent.name=a3c", "agent.normalise_advantages=true"]
# With FeUdal's own entropy weight and lambda, A3C did not follow the bonus far enough.
BONUS = [
    "agent.curiosity.count_weight=0.1", "agent.normalise_rewards=true", "agent.entropy_weight=0.003",
    "agent.gae_lambda=0.95",
]  # fmt: skip
PROFILES = ["rooms-feudal", "minigrid-feudal"]
VARIANTS = {
    "feudal": [],
    "a3c": A3C,
    "a3c-bonus": [*A3C, *BONUS],
    "untrained": ["agent.feudal.manager_weight=0"],
    # The best of six trials, in the rooms.
    "untrained-paid": ["agent.feudal.manager_weight=0", "agent.feudal.game_weight=100", "agent.gae_lambda=0.95"],
    "random": ["agent.name=random", "steps=1"],
}


def measure(profile: str, variant: str, seed: int, folder: Path) -> dict[str, float]:
    name = f"{profile}-{variant}-{seed}"
    if (kept := folder / f"{name}.json").exists():
        return dict(json.loads(kept.read_text()))
    settings = [f"--set={setting}" for setting in ["tensorboard=false", *VARIANTS[variant]]]
    rlaunch("up", profile, "--name", name, "--seed", seed, "--mode=child", *settings)
    play = ("eval", name, "--episodes", EPISODES, "--json")
    if variant == "feudal":
        constant, shuffled = (json.loads(rlaunch(*play, "--goals", goals)) for goals in ("constant", "shuffled"))
        result = {"return": constant["own_goals"]["mean_return"]}
        result |= {"constant": constant["mean_return"], "shuffled": shuffled["mean_return"]}
    else:
        result = {"return": json.loads(rlaunch(*play))["mean_return"]}
    rows = metrics.read_all(home.find_run(name))
    last_tenth = [row.scalars for row in rows if row.step >= 0.9 * rows[-1].step]
    if followed := [scalars["intrinsic_reward"] for scalars in last_tenth if "intrinsic_reward" in scalars]:
        result["intrinsic"] = fmean(followed)
    kept.write_text(json.dumps(result))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiles", nargs="+", default=PROFILES)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5, 10), help="none of these was tuned on")
    parser.add_argument("--parallel", type=int, default=usable_core_count())
    parser.add_argument("--home", type=Path, required=True, help="keeps the runs, so that it can be done in parts")
    options = parser.parse_args()
    with private_home(options.home), ThreadPoolExecutor(options.parallel) as pool:
        jobs = {
            (profile, variant): [pool.submit(measure, profile, variant, seed, options.home) for seed in options.seeds]
            for profile in options.profiles
            for variant in options.variants
        }
        for (profile, variant), futures in jobs.items():
            results = [future.result() for future in futures]
            print(f"{profile} {variant}: solved {sum(result['return'] >= SOLVED for result in results)}")
            for name in results[0]:
                values = [result[name] for result in results]
                each = " ".join(f"{value:.2f}" for value in values)
                print(f"  {name:10} {fmean(values):.2f} ± {half_width(values) or 0:.2f}  ({each})", flush=True)


if __name__ == "__main__":
    main()

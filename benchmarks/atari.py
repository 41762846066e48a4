"""The `atari` profile on six games at 1M steps, and Stable-Baselines3 PPO with the same CPU time.

A score is the mean of a run's last 20 training games, as the published ones are training scores. CPU time is that of
all a run's processes, start-up included. Results are kept in --results, so the set can be made in parts.
"""

import argparse
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

from common import PEERS, Training, private_home, train
from speed import PEER_VENVS, peer_python

from rlaunch.envs.families import normalised_score
from rlaunch.envs.settings import EnvSettings
from rlaunch.machine.cores import usable_core_count

# The better of DreamerV3's PPO and Dopamine's DQN at 1M steps, with sticky actions.
PUBLISHED = {"Pong": -6.8, "Breakout": 24, "Boxing": 16, "SpaceInvaders": 415, "Qbert": 747, "Enduro": 549}


class Results:
    def __init__(self, folder: Path, agent: str) -> None:
        self._folder, self._agent = folder, agent

    def ours(self, game: str, seed: int) -> Training:
        if not (file := self._folder / f"{game}-{seed}-{self._agent}.json").exists():
            agent = f"--set=agent.name={self._agent}"
            result = train("atari", "-e", f"ALE/{game}-v5", "--seed", seed, "--name", file.stem, agent)
            file.write_text(json.dumps(result._asdict()))
        return Training(**json.loads(file.read_text()))

    def peer(self, python: str, game: str, seed: int) -> Training:
        if not (file := self._folder / f"{game}-{seed}-sb3.json").exists():
            argv = [python, PEERS / "run_sb3_atari.py", game, str(self.ours(game, seed).cpu_seconds), str(seed)]
            file.write_bytes(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
        return Training(**json.loads(file.read_text()))


def describe(result: Training) -> str:
    score, seconds, mib, steps = result
    return f"score {score:.1f}, {steps:,} steps in {seconds:.0f} CPU-s ({steps / seconds:.0f} a second), {mib:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True, help="a folder, which also keeps the runs")
    parser.add_argument("--agent", default="ppo", choices=["ppo", "dqn"])
    parser.add_argument("--games", nargs="+", default=list(PUBLISHED))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--peer-games", nargs="*", default=["Breakout", "Boxing"])
    parser.add_argument("--parallel", type=int, default=usable_core_count())
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    results = Results(options.results, options.agent)
    runs = [(game, seed) for seed in options.seeds for game in options.games]
    with private_home(options.results), ThreadPoolExecutor(options.parallel) as pool:
        for (game, seed), result in zip(runs, pool.map(lambda run: results.ours(*run), runs), strict=True):
            print(f"{game}, seed {seed}: {describe(result)}", flush=True)
        python = peer_python("sb3", PEER_VENVS) if options.peer_games else ""
        peers = pool.map(lambda game: results.peer(python, game, options.seeds[0]), options.peer_games)
        for game, result in zip(options.peer_games, peers, strict=True):
            print(f"{game}, Stable-Baselines3: {describe(result)}", flush=True)
    normalised = []
    for game in options.games:
        score = fmean(results.ours(game, seed).score for seed in options.seeds)
        normalised.append(normalised_score(EnvSettings(f"ALE/{game}-v5"), score))
        print(f"{game}: {score:.1f} (published: {PUBLISHED.get(game)}), human-normalised {normalised[-1]:.2f}")
    print(f"The median human-normalised score is {median(normalised):.2f}.")


if __name__ == "__main__":
    main()

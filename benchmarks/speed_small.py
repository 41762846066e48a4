"""Small tasks, beside Stable-Baselines3 and sbx-rl. All times are CPU-seconds, imports aside.

ppo    steps a CPU-second with the same settings and environments on every side
sac    the same for SAC on HalfCheetah, each with its own defaults
solve  the time that `rlaunch train` needs for a target, and Stable-Baselines3's PPO with RL-Zoo3's settings

For sbx-rl, give --sbx the Python of a venv that has it.
"""

import argparse
import ctypes
import json
import os
import resource
import subprocess
import sys
from contextlib import suppress
from statistics import median
from typing import Any, NamedTuple

from common import PEERS, private_home, rlaunch

from rlaunch.config.stored import stored_profile
from rlaunch.runs import home

PR_SET_CHILD_SUBREAPER = 36
KEYS = ("n_envs", "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "learning_rate")


def zoo(*values: object, **others: object) -> dict[str, Any]:
    return dict(zip(KEYS, values, strict=True)) | others


# The target, the steps and the settings, from hyperparams/ppo.yml of DLR-RM/rl-baselines3-zoo. A target is the task's
# threshold, or the Zoo's score where that is lower or there is none. The Zoo has no FrozenLake, which gets
# Stable-Baselines3's defaults, and DoorKey-6x6 gets the settings of DoorKey-5x5.
TASKS = {
    "CartPole-v1": (475, 1e5, zoo(8, 32, 256, 20, 0.98, 0.8, "lin_0.001", clip_range="lin_0.2")),
    "Acrobot-v1": (-100, 1e6, zoo(16, 256, 64, 4, 0.99, 0.94, 3e-4, normalize=True)),
    "LunarLander-v3": (200, 1e6, zoo(16, 1024, 64, 4, 0.999, 0.98, 3e-4, ent_coef=0.01)),
    "Pendulum-v1": (-172, 1e5, zoo(4, 1024, 64, 10, 0.9, 0.95, 1e-3, use_sde=True, sde_sample_freq=4)),
    "BipedalWalker-v3": (288, 5e6, zoo(32, 2048, 64, 10, 0.999, 0.95, 3e-4, clip_range=0.18, normalize=True)),
    "FrozenLake-v1": (0.7, 1e6, zoo(1, 2048, 64, 10, 0.99, 0.95, 3e-4)),
    "MiniGrid-DoorKey-6x6-v0": (0.9, 1e6, zoo(8, 128, 64, 10, 0.99, 0.95, 2.5e-4, normalize=True)),
}


class Result(NamedTuple):
    steps: int
    seconds: float
    score: float | None
    has_reached: bool

    def __str__(self) -> str:
        return f"{self.steps:,} steps in {self.seconds:.1f} s" + (
            "" if self.score is None else f", return {self.score:.4g}"
        )


def _whole_run(*arguments: object) -> tuple[Result, int]:
    """With the CPU time of all its processes, which this one adopts, and its window of returns."""
    with private_home():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        rlaunch("train", *arguments, "--mode=child", "--name=run", "--set=tensorboard=false")
        with suppress(ChildProcessError):
            while os.wait():
                pass
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        run = home.find_run("run")
        progress, profile = run.progress.require(), stored_profile(run)
    score, target = progress.mean_return, profile.target_return
    return Result(progress.step, seconds, score, None not in (score, target) and score >= target), profile.return_window


def ours(*arguments: object, first_steps: int = 1, steps: int | None = None) -> tuple[Result, int]:
    """Less what the same run takes for its `first_steps`."""
    start, _ = _whole_run(*arguments, "--steps", first_steps)
    whole, window = _whole_run(*arguments, *(["--steps", steps] if steps else []))
    return whole._replace(steps=whole.steps - start.steps, seconds=whole.seconds - start.seconds), window


def peer(python: str, library: str, algorithm: str, task: str, **given: object) -> Result:
    request = json.dumps({"library": library, "algorithm": algorithm, "task": task, "seed": 0} | given)
    printed = subprocess.run([python, PEERS / "run_small.py", request], stdout=subprocess.PIPE, check=True).stdout
    return Result(**json.loads(printed.splitlines()[-1]))


def report_speeds(task: str, own: Result, options: argparse.Namespace, algorithm: str, **given: object) -> None:
    speed = own.steps / own.seconds
    print(f"{task}: rlaunch makes {speed:,.0f} steps a CPU-second", flush=True)
    for python, library in [(sys.executable, "stable_baselines3"), *[(options.sbx, "sbx")] * bool(options.sbx)]:
        theirs = peer(python, library, algorithm, task, steps=10**9, seconds=options.seconds, **given)
        other = theirs.steps / theirs.seconds
        print(f"  {library} makes {other:,.0f}, so rlaunch is {speed / other:.2f} times as fast", flush=True)


def same_ppo(options: argparse.Namespace) -> None:
    for task in options.tasks or ("CartPole-v1", "Pendulum-v1"):
        settings = {key: TASKS[task][2][key] for key in KEYS} | {"learning_rate": 1e-3}
        batch = settings["n_envs"] * settings["n_steps"]
        same = {
            "workers": 1, "threads": 1, "target_return": "null", "env.batch": settings["n_envs"],
            "agent.rollout": settings["n_steps"], "agent.gamma": settings["gamma"], "agent.dense": "[64,64]",
            "agent.gae_lambda": settings["gae_lambda"], "agent.activation": "tanh", "agent.normalise": False,
            "agent.normalise_rewards": False, "agent.layer_norm": False, "agent.ppo.epochs": settings["n_epochs"],
            "agent.ppo.minibatches": batch // settings["batch_size"], "agent.ppo.separate_critic": True,
            "agent.ppo.value_clip": "null", "optimizer.name": "adam", "optimizer.learning_rate": 1e-3,
        }  # fmt: skip
        flags = [f"--set={key}={value}" for key, value in same.items()]
        own, _ = ours(task, "--agent=ppo", "--seed=0", *flags, steps=options.steps or 80_000)
        report_speeds(task, own, options, "PPO", settings=settings, warm_up=2 * batch)


def sac(options: argparse.Namespace) -> None:
    """Each is timed once it has begun to learn. The peers update once a step, and rlaunch as its defaults say."""
    for task in options.tasks or ("HalfCheetah-v5",):
        own, _ = ours(task, "--agent=sac", "--seed=0", first_steps=12_000, steps=12_000 + (options.steps or 12_000))
        report_speeds(task, own, options, "SAC", settings={"learning_starts": 300}, warm_up=400)


def solve(options: argparse.Namespace) -> None:
    for task in options.tasks or TASKS:
        (target, steps, settings), sides = TASKS[task], {"rlaunch": list[Result](), "Stable-Baselines3": list[Result]()}
        for seed in options.seeds:
            own, window = ours(task, "--seed", seed, f"--set=target_return={target}")
            given = {"seed": seed, "steps": int(steps), "target": target, "window": window}
            given["seconds"] = options.limit * own.seconds
            theirs = peer(sys.executable, "stable_baselines3", "PPO", task, settings=settings, **given)
            for (name, results), result in zip(sides.items(), (own, theirs), strict=True):
                results.append(result)
                print(f"{task}, seed {seed}, {name}: {result}{'' if result.has_reached else ', short of the target'}")
        own_time, their_time = (median(result.seconds for result in results) for results in sides.values())
        counts = " and ".join(str(sum(result.has_reached for result in results)) for results in sides.values())
        bound = "" if all(result.has_reached for result in sides["Stable-Baselines3"]) else "at most "
        times = f"{own_time:.1f} s against {their_time:.1f} s, or {bound}{own_time / their_time:.2f}"
        print(f"{task}: medians {times}; {counts} of {len(options.seeds)} seeds reached {target}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["ppo", "sac", "solve"])
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="for solve")
    parser.add_argument(
        "--limit", type=float, default=10, help="the multiple of rlaunch's time at which the peer gives up"
    )
    parser.add_argument("--steps", type=int, help="over which rlaunch's speed is timed")
    parser.add_argument("--seconds", type=float, default=20, help="over which a peer's speed is timed")
    parser.add_argument("--sbx", metavar="PYTHON")
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    {"ppo": same_ppo, "sac": sac, "solve": solve}[options.what](options)


if __name__ == "__main__":
    main()

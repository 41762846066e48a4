"""PPO's steps per CPU-second beside Stable-Baselines3's, and the cost of each augmentation. Keep the machine idle."""

import argparse
import subprocess
import sys
import time
import timeit
from functools import partial
from typing import get_args

from common import PEERS, private_home, read_meter, rlaunch, speed_between, up

from rlaunch.config.stored import stored_profile
from rlaunch.envs.augment import make_augmenter
from rlaunch.envs.make import make_env
from rlaunch.envs.settings import Augmentation, EnvSettings
from rlaunch.runs.rundir import RunDir

# Both get Adam, which is all that Stable-Baselines3 has. The paper's batch is cut so that one takes seconds.
CASES = {
    "procgen-ppo": (12, ["workers=2", "optimizer.name=adam"]),
    "procgen-ppo-paper": (1, ["workers=2", "agent.rollout=32"]),
}


def over_whole_batches(run: RunDir, batches: int) -> float:
    """From the start of one batch's updates to that of a later one's."""
    ppo, readings = stored_profile(run).agent.ppo, []
    each = ppo.epochs * ppo.minibatches
    first = run.progress.require().updates // each + 1
    for batch in (first, first + batches):
        while run.progress.require().updates <= batch * each:
            time.sleep(0.02)
        readings.append((read_meter(run), run.progress.require().updates))
    (before, updates_before), (after, updates_after) = readings
    profile = stored_profile(run)
    steps = (updates_after - updates_before) / each * profile.workers * profile.env.batch * profile.agent.rollout
    return speed_between(before._replace(step=0), after._replace(step=steps)).per_cpu_second


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    ours = {}
    with private_home():
        for profile, (batches, settings) in CASES.items():
            ours[profile] = over_whole_batches(up(profile, *(f"--set={s}" for s in settings)), batches)
            rlaunch("down")
            peer = [sys.executable, PEERS / "run_sb3_ppo.py", profile, str(max(batches // 3, 1)), *settings]
            theirs = float(subprocess.run(peer, stdout=subprocess.PIPE, check=True).stdout)
            print(f"{profile}: {ours[profile]:,.0f} steps/CPU-s, {ours[profile] / theirs:.2f}x SB3's {theirs:,.0f}")
    frames = make_env(EnvSettings("fruitbot", frames=1), range(16)).observations
    for name in set(get_args(Augmentation)) - {"none", "random", "recenter"}:
        seconds = timeit.timeit(partial(make_augmenter(name, 0, True), frames), number=200) / 200 / len(frames)
        print(f"{name}: {seconds * ours['procgen-ppo']:.1%} of a step of procgen-ppo")


if __name__ == "__main__":
    main()

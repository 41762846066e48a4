"""Whether envpool's Procgen plays as `procgen` 0.10.7 does: the same level and actions in all 16 games."""

import argparse
import subprocess
import tempfile

import numpy as np
from common import PEERS

from rlaunch.envs.make import make_env
from rlaunch.envs.protocols import PROCGEN_SCORES
from rlaunch.envs.settings import EnvSettings, ProcgenSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of a Python 3.10 environment with procgen==0.10.7 and numpy<2")
    parser.add_argument("--steps", type=int, default=1100)
    parser.add_argument("--level", type=int, default=7)
    options = parser.parse_args()
    actions = np.random.default_rng(0).integers(15, size=options.steps)
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/actions.npy", actions)
        subprocess.run(
            [options.python, PEERS / "run_procgen.py", str(options.level), folder, *PROCGEN_SCORES], check=True
        )
        for game in PROCGEN_SCORES:
            env = make_env(EnvSettings(game, frames=1, procgen=ProcgenSettings(1, options.level)), [0])
            played = [((step := env.step([a])).observations[0].copy(), step.rewards[0]) for a in actions.tolist()]
            frames, rewards = map(np.stack, zip(*played, strict=True))
            theirs = np.load(f"{folder}/{game}.npz")
            gaps = abs(frames.astype(np.int16) - theirs["frames"]).max(-1)
            print(
                f"{game:10} {(rewards != theirs['rewards']).sum()} rewards differ; {gaps.any((1, 2)).mean():.1%} of "
                f"frames and {(gaps > 0).mean():.3%} of pixels differ, {(gaps > 8).mean():.3%} by more than 8"
            )


if __name__ == "__main__":
    main()

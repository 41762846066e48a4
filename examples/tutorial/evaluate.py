"""Plays ten episodes with each policy that train.py saved in a subfolder of the folder that is given."""

import sys
from pathlib import Path

import gymnasium
import numpy as np

env = gymnasium.make("CartPole-v1")
for path in sorted(Path(sys.argv[1]).glob("*/weights.npy")):
    weights, total = np.load(path), 0.0
    for seed in range(10):
        (observation, _), done = env.reset(seed=seed), False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(int(np.argmax(weights @ observation)))
            total, done = total + float(reward), terminated or truncated
    print(f"The policy of {path.parent.name} scores {total / 10:.0f}.")

"""Plays recorded actions in the original `procgen` package, and saves the frames and rewards. Runs on Python 3.10."""

import sys

import numpy as np
from procgen import ProcgenGym3Env

level, folder = int(sys.argv[1]), sys.argv[2]
for game in sys.argv[3:]:
    env, frames, rewards = ProcgenGym3Env(1, game, num_levels=1, start_level=level, distribution_mode="easy"), [], []
    for action in np.load(f"{folder}/actions.npy"):
        env.act(np.array([action]))
        reward, observation, _ = env.observe()
        frames.append(observation["rgb"][0])
        rewards.append(reward[0])
    np.savez(f"{folder}/{game}.npz", frames=frames, rewards=rewards)

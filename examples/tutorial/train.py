"""REINFORCE with a linear policy on CartPole. It knows nothing of rlaunch, and has a typo that the tutorial finds."""

import argparse
import csv
from pathlib import Path

import gymnasium
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.003)
parser.add_argument("--baseline", choices=["none", "mean"], default="none")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--out", type=Path, default=Path("results"))
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)

env, random = gymnasium.make("CartPole-v1"), np.random.default_rng(arguments.seed)
env.reset(seed=arguments.seed)
weights, step = np.zeros((2, 4)), 0
with open(arguments.out / "episodes.csv", "w", newline="", buffering=1) as file:
    log = csv.writer(file)
    log.writerow(["step", "episode_return"])
    while step < arguments.steps:
        (observation, _), gradients, done = env.reset(), [], False
        while not done:
            odds = np.exp(weights @ observation)
            policy = odds / odds.sum()
            action = random.choice(2, p=policy)
            gradients.append(np.outer(np.eye(2)[action] - policy, observation))
            observation, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
        returns = (1 - 0.99 ** np.arange(len(gradients), 0, -1)) / 0.01  # every step pays 1
        if arguments.baseline == "mean":
            returns -= returns.maen()
        weights += arguments.lr * np.tensordot(returns, gradients, 1)
        step += len(gradients)
        log.writerow([step, len(gradients)])
np.save(arguments.out / "weights.npy", weights)

"""REINFORCE on CartPole in NumPy: a real learner that costs a second, for benchmarks/search.py to tune."""

import argparse
import time
from collections import deque

import gymnasium
import numpy as np

REPORT_EVERY = 250
WINDOW = 20


def discounted(length: int, gamma: float) -> np.ndarray:
    """The return from each step of an episode. CartPole pays 1 for each."""
    return np.cumsum(gamma ** np.arange(length))[::-1]


class Policy:
    """One tanh layer, and the probability of pushing right. Adam trains it."""

    def __init__(self, hidden: int, rate: float, random: np.random.Generator) -> None:
        self.weights = [random.normal(0, 0.5, (4, hidden)), np.zeros(hidden), np.zeros(hidden)]
        self._moments = [np.zeros((2, *weight.shape)) for weight in self.weights]
        self._rate, self._updates = rate, 0

    def __call__(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features = np.tanh(observations @ self.weights[0] + self.weights[1])
        return features, 0.5 + 0.5 * np.tanh(features @ self.weights[2] / 2)

    def learn(self, observations: np.ndarray, actions: np.ndarray, returns: np.ndarray) -> None:
        features, right = self(observations)
        by_logit = (actions - right) * (returns - returns.mean()) / (returns.std() + 1e-8) / len(actions)
        by_unit = np.outer(by_logit, self.weights[2]) * (1 - features**2)
        gradients = [observations.T @ by_unit, by_unit.sum(0), features.T @ by_logit]
        self._updates += 1
        for weight, moments, gradient in zip(self.weights, self._moments, gradients, strict=True):
            moments[0] += 0.1 * (gradient - moments[0])
            moments[1] += 0.001 * (gradient**2 - moments[1])
            mean, square = moments[0] / (1 - 0.9**self._updates), moments[1] / (1 - 0.999**self._updates)
            weight += self._rate * mean / (np.sqrt(square) + 1e-8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, kind in {
        "rate": float,
        "gamma": float,
        "hidden": int,
        "episodes": int,
        "steps": int,
        "seed": int,
    }.items():
        parser.add_argument(f"--{flag}", type=kind, required=True)
    parser.add_argument("--seconds", type=float, default=0, help="Sleep so that the whole run takes this long.")
    options = parser.parse_args()
    random, env = np.random.default_rng(options.seed), gymnasium.make("CartPole-v1")
    policy, scores = Policy(options.hidden, options.rate, random), deque[int](maxlen=WINDOW)
    observations, actions, returns, length = [], [], [], 0
    (observation, _), began = env.reset(seed=options.seed), time.monotonic()
    for step in range(1, options.steps + 1):
        observations.append(observation)
        actions.append(int(random.random() < policy(observation)[1]))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        length += 1
        if terminated or truncated:
            scores.append(length)
            returns.append(discounted(length, options.gamma))
            (observation, _), length = env.reset(), 0
            if len(returns) == options.episodes:
                policy.learn(np.array(observations), np.array(actions), np.concatenate(returns))
                observations, actions, returns = [], [], []
        if step % REPORT_EVERY == 0 and scores:
            print(f"step={step} return={np.mean(scores):.2f}", flush=True)
            time.sleep(max(0, began + options.seconds * step / options.steps - time.monotonic()))


if __name__ == "__main__":
    main()

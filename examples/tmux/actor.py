"""Plays CartPole with the learner's weights, until the learner hangs up. It knows nothing of rlaunch."""

import argparse
import json
import math
import random
import socket
from contextlib import suppress

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
random.seed(args.seed)


def play(weights: list[float]) -> dict:
    """One episode. `score` is the gradient of its actions' log-probability."""
    x, speed, angle, spin = (random.uniform(-0.05, 0.05) for _ in range(4))
    score, entropy, steps = [0.0] * 4, 0.0, 0
    while abs(x) < 2.4 and abs(angle) < 0.21 and steps < 500:
        state = (x, speed, angle, spin)
        logit = sum(weight * value for weight, value in zip(weights, state, strict=True))
        chance = 0.5 + 0.499 * math.tanh(logit / 2)
        goes_right = random.random() < chance
        score = [part + (goes_right - chance) * value for part, value in zip(score, state, strict=True)]
        entropy -= chance * math.log(chance) + (1 - chance) * math.log(1 - chance)
        push = ((10 if goes_right else -10) + 0.05 * spin**2 * math.sin(angle)) / 1.1
        turn = (9.8 * math.sin(angle) - math.cos(angle) * push) / (0.5 * (4 / 3 - math.cos(angle) ** 2 / 11))
        x, speed = x + 0.02 * speed, speed + 0.02 * (push - turn * math.cos(angle) / 22)
        angle, spin, steps = angle + 0.02 * spin, spin + 0.02 * turn, steps + 1
    return {"return": steps, "score": score, "entropy": entropy / steps}


with socket.create_connection(("127.0.0.1", args.port)) as learner, suppress(ConnectionError):
    for count, line in enumerate(learner.makefile(), 1):
        episode = play(json.loads(line))
        learner.sendall(json.dumps(episode).encode() + b"\n")
        if count % 500 == 0:
            print(f"episode {count:,}: {episode['return']} steps", flush=True)

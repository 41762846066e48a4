"""The CPU time of one acting step with `agent.trace`, beside plain torch and the deprecated `torch.jit.trace`."""

import argparse
import time
import warnings
from statistics import median

import torch
from torch import Tensor, nn

from rlaunch.algos.agent import Agent
from rlaunch.algos.make import make_agent
from rlaunch.config import load
from rlaunch.envs.make import make_env
from rlaunch.train.hardware import tune_process
from rlaunch.train.traced import TracedStep
from rlaunch.train.weights import FlatWeights

PROFILES = ("cartpole-a3c", "cartpole-ppo", "pong-a3c", "pong-feudal", "pong-r2d2", "pong-a3c-classic")


class Acting(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, observations: Tensor, starts: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        outputs, after = self.agent.act(observations, starts, state)
        return outputs, *after


def microseconds(profile_name: str, rounds: int, steps: int) -> dict[str, float]:
    """Medians over rounds in which the three take turns. The games step in between, and so use the caches."""
    profile = load.load_profile(load.locate(profile_name), [])
    env = make_env(profile.training_env, range(profile.training_env.batch))
    agent, batch = make_agent(env.spaces, profile.agent), len(env.observations)
    FlatWeights(agent)
    plain = Acting(agent)
    inputs = (torch.from_numpy(env.observations.copy()), torch.zeros(batch, dtype=torch.bool))
    inputs += agent.initial_state(batch)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        ways = {"plain": plain, "jit": torch.jit.trace(plain, inputs, check_trace=False)}
    ways["replayed"] = TracedStep(plain, agent)
    times, actions = {name: list[float]() for name in ways}, torch.zeros(batch, dtype=torch.int64).numpy()
    with torch.inference_mode():
        for _ in range(rounds):
            for name, act in ways.items():
                spent = 0.0
                for _ in range(steps):
                    env.step(actions)
                    began = time.thread_time()
                    act(*inputs)
                    spent += time.thread_time() - began
                times[name].append(1e6 * spent / steps)
    env.close()
    return {name: median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiles", nargs="+", default=PROFILES)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tune_process()
    print(f"{'microseconds':20}{'plain':>10}{'jit.trace':>12}{'agent.trace':>14}{'of jit.trace':>14}")
    for name in options.profiles:
        plain, jit, replayed = microseconds(name, options.rounds, options.steps).values()
        print(f"{name:20}{plain:10.0f}{jit:12.0f}{replayed:14.0f}{replayed / jit:14.2f}", flush=True)


if __name__ == "__main__":
    main()

"""An actor of the central loop: steps environments with the learner's actions. It never imports torch."""

import secrets
from pathlib import Path

import numpy as np

from rlaunch.config.stored import stored_profile
from rlaunch.envs.base import Array, Step
from rlaunch.runs.rundir import RunDir
from rlaunch.train.environments import WorkerEnvs
from rlaunch.train.heartbeat import Heart
from rlaunch.train.transport import Actions, ClientEnd, Observed, server_address


def with_final_observations(step: Step) -> Array:
    finals = step.final_observations
    return np.stack([*step.observations, *(finals[slot] for slot in sorted(finals))]) if finals else step.observations


def main(path: str, number: str) -> None:
    run, index, name = RunDir(Path(path)), int(number), f"actor-{number}"
    profile = stored_profile(run)
    envs, heart, life = WorkerEnvs(run, profile, name, index), Heart(run, name, None), secrets.randbits(32)
    end = ClientEnd(server_address(run, profile), run.token.require(), Actions)
    request, observations = Observed(index, life, 0, [], [], [], []), envs.env.observations
    while True:
        message = (request, observations.data)
        answer, _ = end.exchange(message, message, heart)
        step = envs.step(answer.actions)
        envs.observe(answer.step)
        outcome = (step.rewards.tolist(), (step.terminated | step.truncated).tolist(), step.truncated.tolist())
        request = Observed(index, life, answer.serial + 1, *outcome, step.episodes)
        observations = with_final_observations(step)
        heart.beat("environment")

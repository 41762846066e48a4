"""An actor: steps environments with the learner's actions. It never imports torch."""

import secrets
from pathlib import Path

from rlaunch.config.stored import stored_profile
from rlaunch.runs.rundir import RunDir
from rlaunch.train.reporting.heartbeat import Heart
from rlaunch.train.rollout.worker_envs import WorkerEnvs
from rlaunch.train.transport.messages import Actions, Observed
from rlaunch.train.transport.sockets import ClientEnd, server_address


def main(path: str, number: str) -> None:
    run, index, name = RunDir(Path(path)), int(number), f"actor-{number}"
    profile = stored_profile(run)
    stage, heart, life = WorkerEnvs(run, profile, name, index), Heart(run, name, None), secrets.randbits(32)
    end = ClientEnd(server_address(run, profile), run.token.require(), Actions)
    request = Observed(index, life, 0, [], [], [], [])
    while True:
        message = (request, stage.env.observations.data)
        answer, _ = end.exchange(message, message, heart)
        step = stage.env.step(answer.actions)
        stage.observe(answer.step)
        outcome = (step.rewards.tolist(), (step.terminated | step.truncated).tolist(), step.truncated.tolist())
        request = Observed(index, life, answer.serial + 1, *outcome, step.episodes)
        heart.beat("environment")

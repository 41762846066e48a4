"""The playing half of a worker that has both the environments and the network."""

import time

import torch

from rlaunch.algos.agent import Agent
from rlaunch.algos.make import make_agent
from rlaunch.algos.normalisation import RunningStatistics
from rlaunch.config.schema import Profile
from rlaunch.envs.base import Episode
from rlaunch.runs.rundir import RunDir
from rlaunch.train.reporting.heartbeat import Heart
from rlaunch.train.rollout.buffer import RolloutBuffer
from rlaunch.train.rollout.player import Player
from rlaunch.train.rollout.worker_envs import WorkerEnvs


class Collector:
    def __init__(self, run: RunDir, profile: Profile, index: int, device: str, agent: Agent | None = None) -> None:
        name, self.device = f"worker-{index}", device
        self._envs = WorkerEnvs(run, profile, name, index)
        torch.manual_seed(self._envs.seed)
        self.agent = agent or make_agent(self._envs.env.spaces, profile.agent).to(device)
        self.player = Player(self.agent, self._envs.env, self._envs.seed)
        self.statistics = RunningStatistics(self.agent, profile.agent.gamma)
        self.heart = Heart(run, name, self.device)
        self._began = (time.perf_counter(), time.process_time())

    def new_buffer(self) -> RolloutBuffer:
        player = self.player
        return RolloutBuffer(self.agent.settings.rollout, player.env.observations, player.starts, player.state)

    @torch.inference_mode()
    def play(self, buffer: RolloutBuffer, steps: int, global_step: int) -> list[Episode]:
        player, episodes = self.player, []
        self._began = (time.perf_counter(), time.process_time())
        for _ in range(steps):
            choice = player.choose()
            self.heart.beat("inference")
            step = player.step(choice)
            outcome = (player.rewards, step.truncated, step.observations, player.starts, step.final_observations)
            buffer.add(choice.actions, choice.outputs, *outcome)
            episodes += step.episodes
            self._envs.observe(global_step)
            self.heart.beat("environment")
        return episodes

    def cpu_share(self) -> float:
        """Of a core, since the latest `play` began."""
        return (time.process_time() - self._began[1]) / (time.perf_counter() - self._began[0])

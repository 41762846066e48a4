"""A worker: pulls weights, plays a rollout in a batch of environments, and pushes its gradient."""

import os
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlaunch.algos.agent import Rollout, make_agent
from rlaunch.basics import RunError
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.envs.base import Episode
from rlaunch.envs.make import make_env
from rlaunch.runs.rundir import RunDir
from rlaunch.train.clips import ClipRecorder
from rlaunch.train.flat import FlatWeights
from rlaunch.train.heartbeat import Heart
from rlaunch.train.player import Player, derive_seeds
from rlaunch.train.transport import Reply, Request, WorkerEnd
from rlaunch.train.tuning import tune_process

ASK_AGAIN_SECONDS = 1.0


def choose_device(profile: Profile) -> str:
    assigned = profile.gpus is not None and bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if profile.device == "cpu" or (profile.device == "auto" and not assigned):
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if profile.device == "cuda":
        raise RunError("The profile says `device: cuda`, but torch can use no GPU. `rlaunch doctor` says why.")
    print("torch cannot use the assigned GPU, so this worker trains on the CPU.")
    return "cpu"


class Worker:
    def __init__(self, run: RunDir, profile: Profile, index: int) -> None:
        self._settings, self._index = profile.agent, index
        name, device = f"worker-{index}", choose_device(profile)
        manifest, record = run.manifest(), run.record(name).read()
        # A restarted or resumed worker must not replay its earlier episodes.
        life = (len(manifest.launches), record.restarts if record else 0)
        seed, *game_seeds = derive_seeds(profile.training_env.batch + 1, manifest.seed, index, *life)
        torch.manual_seed(seed)
        clip_seconds = profile.clip_every_seconds if index == 0 and manifest.tensorboard else None
        env = make_env(profile.training_env, game_seeds, render=clip_seconds is not None)
        self._clips = ClipRecorder(run.clips, env.games[0], clip_seconds) if clip_seconds else None
        self.agent = make_agent(env.spaces, profile.agent).to(device)
        self.weights = FlatWeights(self.agent)
        self.player = Player(self.agent, env, seed)
        self.heart = Heart(run, name, device)
        self._end = WorkerEnd(manifest.ports["ps"], run.token.require())

        length, batch = profile.agent.rollout, len(env.games)
        self._observations = np.empty((length + 1, *env.observations.shape), env.observations.dtype)
        self._starts = np.empty((length + 1, batch), bool)
        self._actions = np.empty((length, batch), np.int64)
        self._rewards = np.empty((length, batch), np.float32)
        self._truncated = np.empty((length, batch), bool)

    def exchange(self, request: Request, gradient: Tensor | None) -> Reply:
        """Wait for weights for as long as it takes: a dead server is its own supervisor's concern."""
        while True:
            was_sent = self._end.send(request, gradient)
            answer = self._end.receive(request.serial, ASK_AGAIN_SECONDS if was_sent else 0.05)
            self.heart.beat("waiting")
            if answer:
                self.weights.values.copy_(answer[1])
                return answer[0]
            request, gradient = Request(self._index, request.serial), None

    def play(self, global_step: int) -> tuple[Rollout, list[Episode]]:
        player, episodes = self.player, []
        state = tuple(part.clone() for part in player.state)
        with torch.inference_mode():
            for t in range(len(self._actions)):
                self._observations[t], self._starts[t] = player.env.observations, player.starts
                self._actions[t] = actions = player.choose()
                self.heart.beat("inference")
                step = player.step(actions)
                self._rewards[t], self._truncated[t] = step.rewards, step.truncated
                episodes += step.episodes
                if self._clips:
                    self._clips.observe(global_step)
                self.heart.beat("environment")
        self._observations[-1], self._starts[-1] = player.env.observations, player.starts
        rewards = self._rewards.clip(-1, 1) if self._settings.clip_rewards else self._rewards
        arrays = (self._observations, self._starts, self._actions, rewards * self._settings.reward_scale)
        observations, starts, taken, scaled, truncated = map(player.tensor, (*arrays, self._truncated))
        return Rollout(observations, starts, taken, scaled, truncated, state), episodes

    def learn(self, rollout: Rollout) -> dict[str, float]:
        loss, scalars = self.agent.loss(rollout)
        self.weights.gradient.zero_()
        (loss * rollout.actions.numel() if self._settings.reduction == "sum" else loss).backward()
        if not loss.isfinite():  # or one bad observation would poison the memory for good
            self.player.state = self.agent.initial_state(len(self.player.starts))
        return {name: value.item() for name, value in scalars.items()}

    def work(self) -> None:
        reply = self.exchange(Request(self._index, 0), None)
        tune_process()
        while True:
            began, cpu_began = time.perf_counter(), time.process_time()
            rollout, episodes = self.play(reply.step)
            scalars = self.learn(rollout)
            self.heart.beat("learning")
            scalars["cpu_share"] = (time.process_time() - cpu_began) / (time.perf_counter() - began)
            results = [(episode.score, episode.length) for episode in episodes]
            request = Request(
                self._index,
                reply.serial + 1,
                reply.server,
                reply.version,
                self._actions.size,
                results,
                scalars,
            )
            reply = self.exchange(request, self.weights.gradient)


def main(path: str, index: str) -> None:
    run = RunDir(Path(path))
    Worker(run, stored_profile(run), int(index)).work()

"""The process that owns a run's weights, whichever loop trains them: it loads, reports, saves and ends the run."""

import math
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from rlaunch.algos.agent import Agent
from rlaunch.algos.make import check_trainable, make_agent
from rlaunch.algos.normalisation import Normaliser
from rlaunch.common.errors import RunError
from rlaunch.common.signals import STOP_SIGNALS, catch_signals
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.envs.base import Array
from rlaunch.envs.batch import Env
from rlaunch.envs.make import make_env, survey
from rlaunch.runs.files import is_disk_full
from rlaunch.runs.records import END_STATES
from rlaunch.runs.rundir import RunDir
from rlaunch.train import checkpoint
from rlaunch.train.checkpoint import Checkpoint, Tally
from rlaunch.train.hardware import tune_process
from rlaunch.train.heartbeat import Heart
from rlaunch.train.logger import MetricsLogger
from rlaunch.train.weights import Updater

CALIBRATION_STEPS = 1000
# A slow environment gets fewer steps. The tighter limit is in CPU time, so that a busy machine changes no seeded run.
CALIBRATION_CPU_SECONDS, CALIBRATION_SECONDS = 5.0, 30.0
MAX_BAD_GRADIENTS_IN_A_ROW = 200


class TrainingOver(Exception):
    """The goal is reached, or we were told to stop."""


def calibrate(agent: Agent, env: Env, seed: int) -> None:
    """Measure the observations that random play gives."""
    random, samples = np.random.default_rng(seed), list[Array]()
    deadline, cpu_deadline = time.monotonic() + CALIBRATION_SECONDS, time.process_time() + CALIBRATION_CPU_SECONDS
    while len(samples) < CALIBRATION_STEPS:
        if len(samples) >= 2 and (time.monotonic() > deadline or time.process_time() > cpu_deadline):
            break
        samples.append(env.step(env.random_actions(random)).observations[0].copy())
    for module in agent.modules():
        if isinstance(module, Normaliser):
            module.calibrate(torch.from_numpy(np.stack(samples)))


class Optimizers(Protocol):
    def state_dict(self) -> dict[str, Any]: ...


class ReplayMemory(Protocol):
    def contents(self) -> dict[str, Any]: ...
    def restore(self, contents: dict[str, Any]) -> None: ...


class BaseLeader(ABC):
    """All but the updating of the weights."""

    def __init__(self, run: RunDir, profile: Profile, device: str = "cpu") -> None:
        self.run, self.profile = run, profile
        assert profile.seed is not None
        torch.manual_seed(profile.seed)
        env = make_env(profile.training_env, [profile.seed])
        self.agent, self.frames = make_agent(env.spaces, profile.agent), env.frames
        check_trainable(self.agent)
        saved = checkpoint.load_latest(run, print)
        origin = saved or (checkpoint.load(run.inherited_checkpoint) if run.inherited_checkpoint.exists() else None)
        curiosity = profile.agent.curiosity.variant
        if profile.agent.normalise and (origin is None or origin.settings().agent.curiosity.variant != curiosity):
            calibrate(self.agent, env, profile.seed)
        found = survey(env)  # after calibrating, since it may play
        env.close()
        run.survey.write(found)
        print(*found.lines(), sep="\n")
        if origin:
            checkpoint.restore_weights(self.agent, origin, profile.training_env.id)
            print(f"Loaded the weights of step {origin.tally.step:,}.")
        self.agent.to(device)
        self._optimizer = self._make_optimizer(saved)
        self._replays: dict[str, ReplayMemory] = {}
        self.tally = saved.tally if saved else Tally()
        self.logger = MetricsLogger(run, profile, self.agent, self.tally)
        self.signals: list[int] = []

    @abstractmethod
    def _make_optimizer(self, saved: Checkpoint | None) -> Optimizers:
        """Called once the agent has its weights and is on its device."""

    def keep_replay(self, name: str, replay: ReplayMemory) -> None:
        """Fills the buffer as the latest orderly stop left it, and saves it at the next. It is too large for more."""
        self._replays[name] = replay
        try:
            if contents := checkpoint.load_replay(self.run, self.profile, self.tally.step).get(name):
                replay.restore(contents)
                print("Loaded the replay buffer.")
        except ValueError as error:
            print(f"The saved replay buffer is not used, since {error}.")

    def save_replays(self) -> None:
        contents = {name: replay.contents() for name, replay in self._replays.items()}
        try:
            checkpoint.save_replay(self.run, self.profile, self.tally.step, contents)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter, and the weights are safe
            with suppress(OSError):  # the terminal may be gone
                print(f"The replay buffer could not be saved, and will fill again after a resume: {error}")

    def require_finite_weights(self) -> None:
        overflowed = not all(parameter.isfinite().all() for parameter in self.agent.parameters())
        if overflowed or any(buffer.isnan().any() for buffer in self.agent.buffers()):
            raise RunError("The weights became NaN or infinite, so they were not saved. Lower optimizer.learning_rate.")

    def save(self) -> None:
        self.require_finite_weights()
        self.logger.save(self._optimizer.state_dict())

    def save_if_behind(self) -> None:
        if self.logger.has_unsaved_steps:
            self.save()

    def report_and_save(self, may_finish: bool = True, may_save: bool = True) -> None:
        """A loop calls this often. It raises `TrainingOver`."""
        if self.signals or (may_finish and self.logger.goal_reached()):
            raise TrainingOver  # before printing, which raises after SIGHUP
        self.logger.publish()
        if may_save and self.logger.checkpoint_is_due:
            self.save()

    def _await_test_return(self) -> bool:
        """A finished run's `test_return` is that of its final checkpoint. Whether it came."""
        run, scorer = self.run, self.run.record("holdout")
        heart = Heart(run, next(member.name for member in run.manifest().members if member.main), None)
        while not ((held_out := run.held_out.read()) and held_out.step == self.tally.step):
            if self.signals or not run.spec("holdout").exists() or ((its := scorer.read()) and its.state in END_STATES):
                return False
            heart.beat("waiting")
            time.sleep(0.1)
        return True

    def lead(self, loop: Callable[[], object]) -> int:
        """Run the loop until `report_and_save` ends it. Returns the exit status."""
        self.signals = catch_signals(STOP_SIGNALS)
        tune_process()
        if not self.run.saved_steps():
            self.save()
        try:
            loop()
        except TrainingOver:
            self.save()
            if self._replays:
                self.save_replays()
        if self.profile.holdout.episodes and self.logger.goal_reached() and self._await_test_return():
            self.logger.repeat_row()
        self.logger.publish(force=True)
        print(f"Saved step {self.tally.step:,}.")
        if reason := self.logger.goal_reached():
            self.run.end("finished", reason)
            return 0
        return 128 + self.signals[0]


class Leader(BaseLeader):
    """Leads a loop that computes gradients, and applies them with the profile's optimizer."""

    _bad_in_a_row = 0

    def _make_optimizer(self, saved: Checkpoint | None) -> Optimizers:
        self.updater = Updater(self.agent, self.profile.optimizer, self.profile.steps)
        if saved:
            then = saved.settings()
            self.updater.resume(saved.optimizer, saved.tally.step, then.steps if then.optimizer.anneal else None)
        return self.updater

    def note_update(self, norm: float, source: str) -> dict[str, float]:
        """Count what `Updater.apply` did, and give the scalars to log."""
        is_bad = not math.isfinite(norm)
        self.tally.updates += not is_bad
        self._bad_in_a_row = self._bad_in_a_row + 1 if is_bad else 0
        if self._bad_in_a_row == 1:
            print(f"Dropped a NaN or infinite gradient from {source}.")
        if self._bad_in_a_row >= MAX_BAD_GRADIENTS_IN_A_ROW:
            self.run.end(
                "failed",
                f"{self._bad_in_a_row} gradients in a row were NaN or infinite. Check the environment's "
                "observations and rewards, or lower optimizer.learning_rate",
            )
        rate = self.updater.learning_rate(self.tally.step)
        return {"grad_global_norm": norm, "non_finite_share": is_bad, "learning_rate": rate}


def run_as_leader(path: str, work: Callable[[RunDir, Profile], int]) -> None:
    run = RunDir(Path(path))
    try:
        code = work(run, stored_profile(run))
    except OSError as error:
        if is_disk_full(error):
            run.end_on_full_disk()
        raise
    sys.stdout.flush()
    os._exit(code)  # unloading torch takes half a second, and all is saved

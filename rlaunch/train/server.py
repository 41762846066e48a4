"""The parameter server: applies each worker's gradient as it arrives, and hands out the newest weights."""

import math
import os
import secrets
import sys
import time
from pathlib import Path

import numpy as np
import torch

from rlaunch.algos.agent import Agent, make_agent
from rlaunch.algos.networks import Normaliser
from rlaunch.algos.optimizers import learning_rate_at, make_optimizer
from rlaunch.basics import STOP_SIGNALS, RunError, catch_signals
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.envs.base import Array, Env
from rlaunch.envs.make import make_env
from rlaunch.machine.cores import usable_core_count
from rlaunch.runs.files import is_disk_full
from rlaunch.runs.rundir import RunDir
from rlaunch.train import checkpoint
from rlaunch.train.checkpoint import Tally
from rlaunch.train.flat import FlatWeights
from rlaunch.train.heartbeat import Heart
from rlaunch.train.journal import Journal
from rlaunch.train.transport import Received, Reply, ServerEnd
from rlaunch.train.tuning import tune_process
from rlaunch.train.turns import Turns

CALIBRATION_STEPS = 1000
CALIBRATION_SECONDS = 5.0
MAX_BAD_GRADIENTS_IN_A_ROW = 200


def calibrate(agent: Agent, env: Env, seed: int) -> None:
    """Measure the observations that random play gives."""
    random, samples = np.random.default_rng(seed), list[Array]()
    deadline = time.monotonic() + CALIBRATION_SECONDS
    while len(samples) < CALIBRATION_STEPS and (len(samples) < 2 or time.monotonic() < deadline):
        samples.append(env.step([int(random.integers(env.spaces.actions))]).observations[0].copy())
    for module in agent.modules():
        if isinstance(module, Normaliser):
            module.calibrate(torch.from_numpy(np.stack(samples)))


class Server:
    def __init__(self, run: RunDir, profile: Profile) -> None:
        self.run, self.profile = run, profile
        assert profile.seed is not None
        torch.manual_seed(profile.seed)
        env = make_env(profile.training_env, [profile.seed])
        agent = make_agent(env.spaces, profile.agent)
        saved = checkpoint.load_latest(run, print)
        if saved or run.inherited_checkpoint.exists():
            origin = saved or checkpoint.load(run.inherited_checkpoint)
            checkpoint.restore_weights(agent, origin, profile.training_env.id)
            print(f"Loaded the weights of step {origin.tally.step:,}.")
        elif profile.agent.normalise:
            calibrate(agent, env, profile.seed)
        env.close()
        self.weights = FlatWeights(agent)
        shapes = [parameter.shape for parameter in self.weights.parameters]
        self.optimizer = make_optimizer(self.weights.trainable, profile.optimizer, shapes)
        trained = [(name, parameter) for name, parameter in agent.named_parameters() if parameter.requires_grad]
        self._rates = torch.cat([torch.full((p.numel(),), float(agent.relative_rate(name))) for name, p in trained])
        if saved:
            self.optimizer.load_state_dict(saved.optimizer)
        self.journal = Journal(run, profile, agent, saved.tally if saved else Tally())
        self.end = ServerEnd(run.manifest().ports["ps"], run.token.require(), len(self.weights.gradient))
        self.turns = Turns(profile.server.rollouts_in_flight or usable_core_count())
        # Gradients from before a restart were taken on weights that this server never had.
        self._incarnation = secrets.token_hex(4)
        self._askers: dict[int, tuple[bytes, int]] = {}
        self._bad_in_a_row = 0

    def _apply(self, received: Received) -> None:
        request, gradient, tally = received.request, received.gradient, self.journal.tally
        assert gradient is not None
        age, norm = tally.updates - request.version, float(torch.linalg.vector_norm(gradient))
        is_stale = age > self.profile.server.max_gradient_age
        if not math.isfinite(norm):
            self._reject_non_finite(request.worker)
        elif not is_stale:
            self._bad_in_a_row = 0
            settings = self.profile.optimizer
            clipped = gradient * min(1.0, settings.max_gradient_norm / (norm + 1e-6))
            self.optimizer.step(clipped, self._rates * learning_rate_at(tally.step, settings))
            tally.updates += 1
        health = {"gradient_age": age, "stale_share": is_stale, "non_finite_share": not math.isfinite(norm)}
        self.journal.count(request.steps, request.episodes, request.scalars | health | {"grad_global_norm": norm})

    def _reject_non_finite(self, worker: int) -> None:
        self._bad_in_a_row += 1
        if self._bad_in_a_row == 1:
            print(f"Dropped a NaN or infinite gradient from worker-{worker}.")
        if self._bad_in_a_row >= MAX_BAD_GRADIENTS_IN_A_ROW:
            self.run.end(
                "failed",
                f"{self._bad_in_a_row} gradients in a row were NaN or infinite. Check the environment's "
                "observations and rewards, or lower optimizer.learning_rate",
            )

    def serve_once(self) -> None:
        for received in self.end.receive(0.1):
            request = received.request
            if received.gradient is not None and request.server == self._incarnation:
                self._apply(received)
            self._askers[request.worker] = (received.address, request.serial)
            self.turns.ask(request.worker, time.monotonic())
        tally = self.journal.tally
        for worker in self.turns.grant(time.monotonic()):
            address, serial = self._askers[worker]
            self.end.send(address, Reply(serial, self._incarnation, tally.updates, tally.step), self.weights.values)

    def save(self) -> None:
        if not self.weights.values.isfinite().all():
            raise RunError("The weights overflowed, so they were not saved. Lower optimizer.learning_rate.")
        self.journal.save(self.optimizer.state_dict())


def _serve(run: RunDir) -> int:
    server = Server(run, stored_profile(run))
    journal, heart, signals = server.journal, Heart(run, "ps", "cpu"), catch_signals(STOP_SIGNALS)
    tune_process()
    if not run.saved_steps():
        server.save()
    while not signals and not journal.goal_reached():
        heart.beat()
        server.serve_once()
        if not signals:  # after SIGHUP, printing would raise before we have saved
            journal.publish()
        if journal.checkpoint_is_due:
            server.save()
    server.save()
    journal.publish(force=True)
    print(f"Saved step {journal.tally.step:,}.")
    if reason := journal.goal_reached():
        run.end("finished", reason)
        return 0
    return 128 + signals[0]


def main(path: str) -> None:
    run = RunDir(Path(path))
    try:
        code = _serve(run)
    except OSError as error:
        if is_disk_full(error):
            run.end_on_full_disk()
        raise
    sys.stdout.flush()
    os._exit(code)  # unloading torch takes half a second, and all is saved

"""The only process of a standalone run: it plays a rollout, lets the agent learn from it, and leads the run."""

import math
from collections.abc import Mapping

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from rlaunch.algos.agent import with_normalised_rewards
from rlaunch.algos.standalone import StandaloneAgent
from rlaunch.common.errors import UserError
from rlaunch.config.schema import Profile
from rlaunch.runs.rundir import RunDir
from rlaunch.train.devices import choose_device
from rlaunch.train.leader import BaseLeader, run_as_leader
from rlaunch.train.rollout.collector import Collector
from rlaunch.train.standalone.training_state import TrainingState

REPORT_EVERY = 64


def _as_numbers(scalars: Mapping[str, Tensor | float] | None) -> dict[str, float]:
    try:
        return {name: float(v.detach() if isinstance(v, Tensor) else v) for name, v in (scalars or {}).items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"An agent's `update` must return a dict of single numbers to log: {error}") from None


class StandaloneWorker(BaseLeader):
    agent: StandaloneAgent

    def __init__(self, run: RunDir, profile: Profile) -> None:
        device = choose_device(run, profile)
        super().__init__(run, profile, device)
        self._collector = Collector(run, profile, 0, device, self.agent)

    def _make_optimizer(self) -> TrainingState:
        self._weight_names = set(self.agent.state_dict())
        self.agent.begin_training(self.profile.optimizer)
        self._refuse_new_weights()
        return TrainingState(self.agent)

    def _refuse_new_weights(self) -> None:
        """`eval` and `resume` load the weights into an agent that has only been constructed."""
        if added := sorted(self.agent.state_dict().keys() - self._weight_names):
            raise UserError(
                f"{self.profile.agent.name} made '{added[0]}' once training had begun, so its checkpoints could not "
                "be loaded. Make every module, parameter and buffer in `__init__`."
            )

    def save(self) -> None:
        self._refuse_new_weights()
        super().save()

    def _after_optimizer_step(self, *_: object) -> None:
        """A long update thus shows that it makes progress, and can be stopped."""
        self.tally.updates += 1
        self._collector.heart.beat("learning")
        self.report_and_save(may_finish=False, may_save=False)

    def play_and_learn(self) -> None:
        collector, tally = self._collector, self.tally
        buffer = collector.new_buffer()
        while steps := min(buffer.steps_left, REPORT_EVERY):
            episodes = collector.play(buffer, steps, tally.step)
            self.logger.count(steps * len(collector.player.starts), episodes, {})
            self.report_and_save(may_finish=False, may_save=False)
        rollout = buffer.rollout(collector.device)
        if collector.statistics.size:
            collector.statistics.add(collector.statistics.measure(rollout))
        updates = tally.updates
        with register_optimizer_step_post_hook(self._after_optimizer_step):
            scalars = _as_numbers(self.agent.update(with_normalised_rewards(self.agent, rollout), tally.step))
        collector.heart.beat("learning")
        if scalars:
            tally.updates = max(tally.updates, updates + 1)  # it may have learned without an optimizer
            scalars["non_finite_share"] = not all(map(math.isfinite, scalars.values()))
            if scalars["non_finite_share"]:
                self.require_finite_weights()  # the supervisor then starts again from the last checkpoint
        self.logger.count(0, [], scalars | {"cpu_share": collector.cpu_share()})
        self.report_and_save()

    def train(self) -> None:
        while True:
            self.play_and_learn()


def _lead(run: RunDir, profile: Profile) -> int:
    worker = StandaloneWorker(run, profile)
    return worker.lead(worker.train)


def main(path: str, index: str) -> None:
    run_as_leader(path, _lead)

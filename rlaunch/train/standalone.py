"""The loop of an agent that owns its update, such as DQN or SAC: one process plays and learns in turn."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from rlaunch.algos.agent import with_normalised_rewards
from rlaunch.algos.standalone import ReplayBuffer, StandaloneAgent
from rlaunch.common.errors import UserError
from rlaunch.config.schema import Profile
from rlaunch.runs.rundir import RunDir
from rlaunch.train.checkpoint import Checkpoint, portable
from rlaunch.train.hardware import choose_device
from rlaunch.train.leader import BaseLeader, run_as_leader
from rlaunch.train.player import Collector

REPORT_EVERY = 64
NUMBERS = "plain numbers"  # no attribute has this name


def _attributes(agent: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those of the agent and its modules, and the items of their lists and dicts. Deeper down lies only data."""
    for prefix, module in agent.named_modules():
        for attribute, value in vars(module).items():
            yield (name := f"{prefix}.{attribute}".lstrip(".")), value
            if isinstance(value, dict | list | tuple):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((f"{name}.{key}", part) for key, part in items)


def _groups(part: Any) -> list[dict[str, Any]]:
    return part.param_groups if isinstance(part, torch.optim.Optimizer) else []


def _settings(part: Any) -> list[dict[str, Any]]:
    """An optimizer's learning rates and the like, for each group of parameters."""
    return [
        portable({key: value for key, value in group.items() if key != "params" and not isinstance(value, Tensor)})
        for group in _groups(part)
    ]


class TrainingState:
    """An agent's optimizers, schedulers and counters, for its checkpoints. Make it once `begin_training` has run."""

    def __init__(self, agent: nn.Module) -> None:
        self._agent = agent
        self._first_settings = {name: _settings(part) for name, part in self._parts().items()}
        self._first_numbers = self._numbers()

    def _numbers(self) -> dict[str, float]:
        return {name: value for name, value in vars(self._agent).items() if type(value) in (int, float)}

    def _parts(self) -> dict[str, Any]:
        """They are looked up each time, since an agent may replace an optimizer as it trains."""
        in_weights = set(map(id, self._agent.modules()))
        return {
            name: part
            for name, part in _attributes(self._agent)
            if hasattr(part, "state_dict") and hasattr(part, "load_state_dict") and id(part) not in in_weights
        }

    def _loose_tensors(self, part: Any) -> list[Tensor]:
        """What an optimizer trains beside the agent's weights, such as a temperature that is a plain tensor."""
        weights = set(map(id, self._agent.parameters()))
        return [tensor for group in _groups(part) for tensor in group["params"] if id(tensor) not in weights]

    def state_dict(self) -> dict[str, Any]:
        # A number that training has left alone may come from a setting, which a resume can change.
        changed = {name: value for name, value in self._numbers().items() if value != self._first_numbers.get(name)}
        return {NUMBERS: changed} | {
            name: {
                "state": part.state_dict(),
                "tensors": self._loose_tensors(part),
                "first_settings": self._first_settings.get(name, []),
            }
            for name, part in self._parts().items()
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        parts = self._parts()
        vars(self._agent).update(saved.get(NUMBERS, {}))
        for name in sorted(saved.keys() - parts.keys() - {NUMBERS}):
            print(f"The saved state of '{name}' is not restored, since `begin_training` does not make it.")
        for name, part in parts.items():
            if name in saved:
                self._restore(name, part, saved[name])
            else:
                print(f"The checkpoint has no state for '{name}', which starts afresh.")

    def _restore(self, name: str, part: Any, saved: dict[str, Any]) -> None:
        part.load_state_dict(saved["state"])
        for tensor, value in zip(self._loose_tensors(part), saved["tensors"], strict=True):
            tensor.detach().copy_(value)
        # torch restores the learning rate too. That suits a schedule, but would undo `resume --set`.
        for group, now, before in zip(_groups(part), self._first_settings[name], saved["first_settings"], strict=False):
            group.update({key: value for key, value in now.items() if before.get(key) != value})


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
        buffers = {id(part): (name, part) for name, part in _attributes(self.agent) if isinstance(part, ReplayBuffer)}
        for name, buffer in buffers.values():
            self.keep_replay(name, buffer)

    def _make_optimizer(self, saved: Checkpoint | None) -> TrainingState:
        self._weight_names = set(self.agent.state_dict())
        self.agent.begin_training(self.profile.optimizer)
        self._refuse_new_weights()
        state = TrainingState(self.agent)
        if saved:
            state.load_state_dict(saved.optimizer)
        return state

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

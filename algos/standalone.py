"""The base of an agent that owns its update."""

from collections.abc import Mapping

from torch import Tensor

from rlaunch.algos.agent import Agent, Rollout
from rlaunch.algos.settings import OptimizerSettings


class StandaloneAgent(Agent):
    """One process plays a rollout and hands it to `update`. Nothing but the agent itself changes its weights.

    A checkpoint holds the weights and buffers, and every other attribute that has a `state_dict` and a
    `load_state_dict`, such as an optimizer or a scheduler, alone or in a list or dict.
    """

    def begin_training(self, optimizer: OptimizerSettings) -> None:
        """Make what only training needs, such as optimizers and a replay buffer.

        The weights are loaded and on their device by now. `optimizer` is the profile's section of that name.
        """

    def update(self, rollout: Rollout, step: int) -> Mapping[str, Tensor | float]:
        """Learn from a new rollout, which ends at the run's `step`. Returns scalars to log, or none while it waits."""
        raise NotImplementedError

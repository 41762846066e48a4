"""What a training loop asks of an agent."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlaunch.algos import losses
from rlaunch.algos.distributions import make_distribution
from rlaunch.algos.normalisation import RewardNormaliser
from rlaunch.algos.rollout import Rollout, State
from rlaunch.algos.settings import AgentSettings, ExplorationSettings
from rlaunch.common.errors import UserError
from rlaunch.envs.base import Array, Spaces

FORBIDDEN = -1e9  # finite, so that its share of an entropy is 0 and not NaN
# Sums a tensor over all the synchronous workers, in place.
Total = Callable[[Tensor], Tensor]


class Agent(nn.Module):
    # Where this is set, `act` gives action values, and the best is taken but for this share of steps.
    epsilon: float | None = None
    # Whether `act` depends on nothing but its arguments and the weights, so that `agent.trace` may replay it.
    traceable = False
    # Whether it corrects for the older policy of an earlier rollout, so that `agent.replays` may give it such ones.
    replayable = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A parent cannot vouch for what its subclass adds.
        cls.traceable, cls.replayable = (vars(cls).get(name, False) for name in ("traceable", "replayable"))

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__()
        self.spaces, self.settings = spaces, settings
        # Turns the outputs of `act` into actions, in training, evaluation and export alike. An agent may replace it.
        self.action_distribution = make_distribution(spaces)
        self.reward_normaliser = RewardNormaliser(settings.scaled_reward_limit) if settings.normalises_rewards else None

    def initial_state(self, batch: int) -> State:
        """The recurrent state before any observation."""
        return ()

    def relative_rate(self, parameter: str) -> float:
        """A factor on the learning rate of the parameter with this name."""
        return 1.0

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        """The parameters of `action_distribution` for one step of observations `[B, ...]`, and the next state.

        They are logits `[B, actions]`, or for Box actions the means and then the log standard deviations. Any further
        columns come back in `Rollout.outputs`.
        """
        raise NotImplementedError

    def legal(self, scores: Tensor, observations: Tensor) -> Tensor:
        """Logits or action values `[..., actions]`, with those that the observations' masks forbid far below all."""
        if not self.spaces.masked:
            return scores
        return scores.masked_fill(observations[..., -self.spaces.actions :] == 0, FORBIDDEN)

    def remember(self, state: State, actions: Array, rewards: Array) -> State:
        """The state once the actions have been taken and have earned their rewards."""
        return state

    @property
    def remembers(self) -> tuple[str, ...]:
        """Which of its two inputs `remember` reads. A user of the trained policy has to hand it any rewards."""
        return () if type(self).remember is Agent.remember else ("actions", "rewards")

    def after_update(self, updates: int) -> None:
        """Called where the optimizer is, after each of its steps."""

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        """The scalar to minimise, and scalars to log."""
        raise NotImplementedError


@torch.no_grad()
def with_ratios(agent: Agent, rollout: Rollout, parameters: Tensor) -> Rollout:
    """`parameters` are those of the present policy's action distributions at the rollout's steps."""
    assert rollout.outputs is not None
    distribution = agent.action_distribution
    acted = distribution.log_probability(rollout.outputs[..., : distribution.size], rollout.actions)
    return rollout._replace(ratios=(distribution.log_probability(parameters, rollout.actions) - acted).exp())


def importance(agent: Agent, rollout: Rollout) -> Tensor | float:
    """V-trace's rho, the weight of each action's advantage. Apply it after standardising the advantages.

    Otherwise their mean would go on pushing at actions that the policy has given up, until it had no entropy left.
    """
    return 1.0 if rollout.ratios is None else rollout.ratios.clamp(max=agent.settings.vtrace.rho_clip)


def errors_and_advantages(
    agent: Agent, rollout: Rollout, values: Tensor, gamma: float, trace_lambda: float
) -> tuple[Tensor, Tensor]:
    """How far each value is from its target, and the advantage of each action.

    Both are generalised advantages, unless the rollout has `ratios`, with which V-trace corrects them.
    """
    ended = rollout.starts[1:]
    if rollout.ratios is None:
        advantages = losses.advantages(rollout.rewards, values, ended, rollout.truncated, gamma, trace_lambda)
        return advantages, advantages
    rho, c = importance(agent, rollout), rollout.ratios.clamp(max=agent.settings.vtrace.trace_clip)
    return losses.vtrace(rollout.rewards, values, gamma * ~ended, rollout.truncated, rho, c, trace_lambda)


def with_normalised_rewards(agent: Agent, rollout: Rollout) -> Rollout:
    """Rewards are normalised when they are learned from, so that a replay buffer never holds an outdated scale."""
    return rollout if agent.reward_normaliser is None else agent.reward_normaliser(rollout)


class SynchronousAgent(Agent):
    """An agent whose workers each play a rollout, and then learn from all of them together in minibatches."""

    @property
    def epochs(self) -> int:
        return self.settings.ppo.epochs

    @property
    def minibatches(self) -> int:
        return self.settings.ppo.minibatches

    @property
    def sequence_length(self) -> int:
        """A minibatch comes in runs of this many steps of one environment. It divides the rollout's length."""
        return 1

    @property
    def widest_layer(self) -> int:
        """The most values that a layer has for one step. On a CPU, wide layers get a minibatch in parts."""
        return 1

    def before_rollout(self, augmentation: str) -> None:
        """Called in each worker before it plays. `augmentation` is the profile's `env.augment`."""

    def after_rollout(self, rollout: Rollout, total: Total) -> None:
        """Called in each worker once it has played, before any bonus or normalisation changes the rewards."""

    def prepare(self, rollout: Rollout, total: Total) -> tuple[Any, dict[str, Tensor]]:
        """The batch that `sample_loss` gets in every epoch, and scalars to log."""
        return rollout, {}

    def before_minibatch(self, batch: Any, times: Tensor, columns: Tensor, total: Total) -> Any:
        """The batch that `sample_loss` gets for each part of the minibatch with these steps."""
        return batch

    def sample_loss(self, batch: Any, times: Tensor, columns: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss of the steps `[times[i], columns[i]]`, and scalars to log."""
        raise NotImplementedError


class ReplayAgent(Agent):
    """An agent that a central learner trains on sequences from a prioritised replay buffer.

    Among the scalars of its `loss` may be `priorities` `[B]`, the new priority of each sequence.
    """

    @property
    def burn_in(self) -> int:
        """The steps that a sequence has before the `settings.rollout` steps that are learned from."""
        return 0

    @property
    def evaluation_envs(self) -> int:
        """How many of each actor's environments give the run's score, and are not learned from."""
        return 0

    def exploration_rates(self, count: int) -> Array:
        """The epsilon of each of the `count` environments that are learned from, if the agent has an `epsilon`."""
        return np.full(count, self.epsilon)

    def exploration_share(self, step: int) -> float:
        """A factor on those rates at this step of the run."""
        return 1.0

    def first_priorities(self, sequence: Rollout) -> Tensor:
        """`[B]`, for new sequences. They come without their observations."""
        return torch.ones(sequence.rewards.shape[1])


class ValueAgent(ReplayAgent):
    """An agent whose `act` gives action values. Each environment has an exploration rate of its own, as in Ape-X."""

    def __init__(self, spaces: Spaces, settings: AgentSettings, exploration: ExplorationSettings) -> None:
        super().__init__(spaces, settings)
        if spaces.action_kind != "discrete":
            kind = spaces.action_kind.title().replace("_", "")
            raise UserError(
                f"{settings.name} learns a value for each action, so it needs Discrete actions, and this environment "
                f"has {kind} actions. Choose another agent, such as that of pendulum-ppo."
            )
        self._exploration, self.epsilon = exploration, exploration.evaluation_epsilon

    @property
    def evaluation_envs(self) -> int:
        return self._exploration.evaluation_envs

    def exploration_rates(self, count: int) -> Array:
        """Environment i of N explores with epsilon^(1 + spread i / (N - 1))."""
        return self._exploration.epsilon ** (1 + self._exploration.epsilon_spread * np.linspace(0, 1, count))


class RandomAgent(Agent):
    """The baseline that learns nothing."""

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        self.unused = nn.Parameter(torch.zeros(1))  # a loop needs something to optimise

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        return self.legal(torch.zeros(len(starts), self.action_distribution.size), observations), state

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        return 0 * self.unused.sum(), {}

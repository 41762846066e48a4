"""The steps that an agent learns from."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

State = tuple[Tensor, ...]


class Spliced(NamedTuple):
    """A rollout's observations, with each final observation inserted at the end of its episode.

    An agent that is unrolled over these from the rollout's state meets each one with the right memory.
    """

    observations: Tensor  # [rows, B, ...]
    starts: Tensor  # [rows, B]
    sources: tuple[Tensor, Tensor]  # indexes a `[T+1, B]` tensor into these rows; a final observation has time t + 1
    finals: tuple[Tensor, Tensor]  # indexes these rows, and gives one entry for each final observation


class Rollout(NamedTuple):
    """T steps of B environments, time first."""

    observations: Tensor  # [T+1, B, ...]
    starts: Tensor  # [T+1, B], true at an episode's first observation
    actions: Tensor  # [T, B, *spaces.action_shape]
    rewards: Tensor  # [T, B], clipped and scaled as the profile says
    truncated: Tensor  # [T, B], true where a time limit ended the episode
    state: State  # before the first observation
    outputs: Tensor | None = None  # [T, B, ...], what `act` gave
    weights: Tensor | None = None  # [B], importance weights from a replay buffer
    game_rewards: Tensor | None = None  # [T, B], where curiosity or normalisation has changed `rewards`
    # [N, ...], what each of the N truncated steps led to, ordered like `rewards[truncated]`. None if there is none.
    final_observations: Tensor | None = None
    # [T, B], where an older policy played: how many times as likely the present one is to take each action.
    ratios: Tensor | None = None

    @property
    def terminated(self) -> Tensor:
        """`[T, B]`, true where the episode came to its own end, so that no more reward can follow."""
        return self.starts[1:] & ~self.truncated

    def next_observations(self) -> Tensor:
        """`[T, B, ...]`, what each step led to. After a terminated step, it is the next episode's first one."""
        if self.final_observations is None:
            return self.observations[1:]
        return self.observations[1:].index_put((self.truncated,), self.final_observations)

    def with_rewards(self, rewards: Tensor) -> "Rollout":
        """With other rewards to learn from. `game_rewards` keeps those that the agent saw when it acted."""
        seen = self.rewards if self.game_rewards is None else self.game_rewards
        return self._replace(rewards=rewards, game_rewards=seen)

    def bootstrapped(self, final_values: Tensor, gamma: float, detach: bool = True) -> "Rollout":
        """Each truncated step becomes an ordinary last step with the reward r + gamma V(final observation).

        `final_values` is `[N]`, like `final_observations`.
        """
        rewards = self.rewards.clone()
        rewards[self.truncated] += gamma * (final_values.detach() if detach else final_values)
        return self.with_rewards(rewards)._replace(truncated=torch.zeros_like(self.truncated), final_observations=None)

    def spliced(self) -> Spliced | None:
        """None if no step was truncated."""
        if self.final_observations is None:
            return None
        length, width = self.starts.shape
        times, columns = (torch.arange(size, device=self.starts.device) for size in (length, width))
        inserted = torch.cat([torch.zeros_like(self.truncated[:1]), self.truncated]).cumsum(0)
        rows = times[:, None] + inserted  # where each observation moves to
        cut_times, cut_columns = self.truncated.nonzero(as_tuple=True)
        finals = (rows[cut_times, cut_columns] + 1, cut_columns)
        sources = rows.new_zeros(int(rows.max()) + 1, width)
        sources[rows, columns], sources[finals] = times[:, None], cut_times + 1
        needed = (sources[: int(finals[0].max()) + 1], columns)
        observations, starts = self.observations[needed], self.starts[needed]
        observations[finals], starts[finals] = self.final_observations, False
        return Spliced(observations, starts, needed, finals)

    def observations_at(self, times: Tensor, columns: Tensor) -> Tensor:
        """The same as `observations[times, columns]`, which copies byte by byte and takes ten times as long."""
        rows = times * self.observations.shape[1] + columns
        return self.observations.flatten(0, 1).index_select(0, rows.to(self.observations.device))

    def transitions(self, times: Tensor, columns: Tensor) -> "Rollout":
        """The steps `[times[i], columns[i]]` side by side, as a rollout of one step with no recurrent state."""
        observations = torch.stack([self.observations_at(times, columns), self.observations_at(times + 1, columns)])
        actions, rewards, truncated = (part[times, columns][None] for part in self[2:5])
        starts = self.starts[torch.stack([times, times + 1]), columns]
        return Rollout(observations, starts, actions, rewards, truncated, ())

    def columns(self, chosen: slice | Tensor) -> "Rollout":
        """Some of the environments, for an agent whose state has the batch first."""
        observations, starts, actions, rewards, truncated = (part[:, chosen] for part in self[:5])
        outputs = None if self.outputs is None else self.outputs[:, chosen]
        state, finals = tuple(part[chosen] for part in self.state), None
        if self.final_observations is not None and truncated.any():
            numbers = self.truncated.flatten().cumsum(0).view_as(self.truncated) - 1
            finals = self.final_observations[numbers[:, chosen][truncated]]
        return Rollout(observations, starts, actions, rewards, truncated, state, outputs, final_observations=finals)


def side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    """The reverse of `Rollout.columns`."""
    timed = (torch.cat(parts, 1) for parts in zip(*(rollout[:5] for rollout in rollouts), strict=True))
    observations, starts, actions, rewards, truncated = timed
    outputs = torch.cat([rollout.outputs for rollout in rollouts if rollout.outputs is not None], 1)
    state, finals = join_states([rollout.state for rollout in rollouts]), None
    if parts := [rollout.final_observations for rollout in rollouts if rollout.final_observations is not None]:
        times = torch.cat([rollout.truncated.nonzero()[:, 0] for rollout in rollouts])
        finals = torch.cat(parts)[times.argsort(stable=True)]
    return Rollout(observations, starts, actions, rewards, truncated, state, outputs, final_observations=finals)


def join_states(states: Sequence[State]) -> State:
    return states[0] if len(states) == 1 else tuple(map(torch.cat, zip(*states, strict=True)))

"""FeUdal networks (Vezhnevets et al. 2017, arXiv 1703.01161).

A manager sets goals: directions in a latent state space. A worker is rewarded for following them.
The recurrent state keeps the last `horizon` steps of the manager, oldest first. With default settings this is the
paper's algorithm; `feudal_additions` has the parts that a profile can put in.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from rlaunch.algos import losses
from rlaunch.algos.agent import Agent, errors_and_advantages, importance, with_ratios
from rlaunch.algos.distributions import ActionNoise
from rlaunch.algos.feudal_additions import PerceptManager, RandomGoals, StepDistances, novelty
from rlaunch.algos.goal_space import (
    LatentSpace,
    ManagerLayout,
    Outputs,
    episode_ages,
    goal_alignment,
    intrinsic_rewards,
    window_sum,
    window_weights,
)
from rlaunch.algos.networks import Encoder, Memory, orthogonal
from rlaunch.algos.rollout import Rollout, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Array, Spaces


class FeudalState(NamedTuple):
    worker_hidden: Tensor  # [B, memory]
    worker_cell: Tensor
    slot_hidden: Tensor  # [horizon, B, manager_memory or goal_size], like the next one
    slot_cell: Tensor
    latents: Tensor  # [horizon, B, goal_size], like the next one
    goals: Tensor
    age: Tensor  # [B], of the latest step


class FeUdal(Agent):
    traceable = replayable = True

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        feudal = settings.feudal
        goal_size, embedding, self.horizon = feudal.goal_size, feudal.embedding, feudal.horizon
        self.encoder = Encoder(spaces, settings)
        self.space = (StepDistances if feudal.distance_weight else LatentSpace)(settings)
        self.layout = layout = (PerceptManager if feudal.manager_memory else ManagerLayout)(feudal, self.encoder.size)

        self.latent = orthogonal(nn.Linear(self.encoder.size, goal_size), self.space.gain)
        self.manager = nn.LSTMCell(layout.input_size, layout.hidden_size)
        self.manager_critic = orthogonal(nn.Linear(layout.input_size + layout.hidden_size, 1), 0.1)
        self.goal_head = layout.goal_head()

        self.worker = Memory(self.encoder.size + spaces.actions * feudal.last_action, settings.memory_size)
        self.action_embeddings = orthogonal(nn.Linear(settings.memory_size, spaces.actions * embedding), 0.1)
        self.goal_projection = orthogonal(nn.Linear(goal_size, embedding, bias=False), 1.0)
        self.worker_critics = orthogonal(nn.Linear(settings.memory_size, 2), 1.0)
        self.action_noise = ActionNoise(spaces, settings.initial_std)
        self.goal_outlet = nn.Identity()  # where `eval --goals` reads and replaces the goals
        self.random_goals = RandomGoals(feudal) if feudal.random_goals else None

    def initial_state(self, batch: int) -> State:
        """Only a state that is made for training counts episodes, and only such a state gets random goals."""
        slots = self.latent.weight.new_zeros(2, self.horizon, batch, self.manager.hidden_size)
        history = self.latent.weight.new_zeros(2, self.horizon, batch, self.latent.out_features)
        age = torch.full((batch,), -1, device=history.device)
        episodes = [self.random_goals.first_episodes(batch)] if self.random_goals and self.training else []
        actions = [history.new_zeros(batch, self.spaces.actions)] if self.settings.feudal.last_action else []
        return *self.worker.initial_state(batch), *slots, *history, age, *episodes, *actions

    @property
    def remembers(self) -> tuple[str, ...]:
        if type(self).remember is not FeUdal.remember:
            return super().remembers
        return ("actions",) if self.settings.feudal.last_action else ()

    def remember(self, state: State, actions: Array, rewards: Array) -> State:
        if not self.settings.feudal.last_action:
            return state
        return *state[:-1], self.action_distribution.as_input(torch.as_tensor(actions)).to(state[-1])

    def relative_rate(self, parameter: str) -> float:
        """A change in the goals also changes the worker's policy, so the manager may have to learn more slowly."""
        is_managers = parameter.startswith(("latent.", "manager.", "goal_head."))
        return self.settings.feudal.manager_rate if is_managers else 1.0

    def after_update(self, updates: int) -> None:
        if self.random_goals:
            self.random_goals.anneal(updates)

    def _dilated(self, seen: Tensor, ages: Tensor, state: FeudalState) -> tuple[Tensor, Tensor]:
        """The slots' hidden and cell states `[horizon + T, B, D]`: step t continues step t - horizon.

        Any `horizon` steps in a row use different slots, so they go through the cell as one batch.
        """
        hidden, cell = [state.slot_hidden], [state.slot_cell]
        slot_is_used = (ages >= self.horizon).unsqueeze(-1)
        for inputs, keep in zip(seen.split(self.horizon), slot_is_used.split(self.horizon), strict=True):
            before = tuple((part[-1][: len(inputs)] * keep).flatten(0, 1) for part in (hidden, cell))
            new_hidden, new_cell = self.manager(inputs.flatten(0, 1), before)
            hidden.append(new_hidden.unflatten(0, inputs.shape[:2]))
            cell.append(new_cell.unflatten(0, inputs.shape[:2]))
        return torch.cat(hidden), torch.cat(cell)

    def forward(self, observations: Tensor, starts: Tensor, state: State) -> Outputs:
        """With `last_action`, the state ends in the action before each step: `[T, B, ...]`, or `[B, ...]` for one."""
        kept, end = len(FeudalState._fields), len(state) - self.settings.feudal.last_action
        before, episodes, actions, horizon = FeudalState(*state[:kept]), state[kept:end], state[end:], self.horizon
        ages = episode_ages(starts, before.age)
        weights = window_weights(ages, horizon)
        percepts = self.encoder(observations)

        new_latents = self.latent(percepts)
        slot_hidden, slot_cell = self._dilated(self.layout.inputs(percepts, new_latents), ages, before)
        pooled = window_sum(slot_hidden, weights)
        manager_features = self.layout.features(pooled, percepts)
        new_goals = self.goal_outlet(normalize(self.goal_head(pooled), dim=-1))
        if self.random_goals and episodes:
            numbers = episodes[0] + starts.cumsum(0)
            new_goals, episodes = self.random_goals(new_goals, numbers, ages), (numbers[-1],)
        latents, goals = torch.cat([before.latents, new_latents]), torch.cat([before.goals, new_goals])

        seen = torch.cat([percepts, actions[0] * ~starts.unsqueeze(-1)], -1) if actions else percepts
        features, hidden, cell = self.worker(seen, starts, before.worker_hidden, before.worker_cell)
        embeddings = self.action_embeddings(features).unflatten(-1, (self.spaces.actions, -1))
        direction = self.goal_projection(window_sum(goals.detach(), weights * (2 / horizon)))
        logits = self.action_noise(self.legal((embeddings @ direction.unsqueeze(-1)).squeeze(-1), observations))

        histories = (history[-horizon:] for history in (slot_hidden, slot_cell, latents, goals))
        after = FeudalState._make((hidden, cell, *histories, ages[-1]))
        state = (*after, *episodes, *actions) if episodes or actions else after
        return Outputs(logits, features, manager_features, latents, goals, ages, state)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        outputs = self(observations[None], starts[None], state)
        return outputs.logits[0], outputs.state

    def _first_state(self, rollout: Rollout, steps: slice | tuple[Tensor, Tensor] = slice(None)) -> State:
        """What `forward` needs for these of the rollout's observations."""
        if not self.settings.feudal.last_action:
            return rollout.state
        *others, first = rollout.state
        return *others, torch.cat([first[None], self.action_distribution.as_input(rollout.actions)])[steps]

    def _values(self, out: Outputs) -> tuple[Tensor, Tensor, Tensor]:
        """The manager's values, and the worker's of the environment's and the intrinsic reward. Each is `[T, B]`."""
        pooled, percepts = out.manager_features.tensor_split([self.manager.hidden_size], -1)
        seen = self.layout.inputs(percepts, out.latents[self.horizon :])
        manager_values = self.manager_critic(torch.cat([seen, pooled / self.horizon], -1)).squeeze(-1)
        game_values, intrinsic_values = self.worker_critics(out.worker_features).unbind(-1)
        return manager_values, game_values, intrinsic_values

    def _with_novelty(self, rollout: Rollout, out: Outputs) -> Rollout:
        """The manager's bonus for exploring fades with the random goals."""
        if not (weight := self.settings.feudal.novelty_weight):
            return rollout
        share = self.random_goals.share if self.random_goals else 1
        bonus = weight * share * novelty(out.latents[self.horizon + 1 :])
        return rollout.with_rewards(rollout.rewards + bonus)

    def _critique(self, rollout: Rollout, out: Outputs) -> Iterator[tuple[Tensor, Tensor]]:
        """The advantages and the loss of each of the three critics, in the order of `_values`."""
        settings, feudal, values = self.settings, self.settings.feudal, self._values(out)
        gammas = (feudal.manager_gamma, settings.gamma, feudal.intrinsic_gamma)
        manager_lambda = settings.gae_lambda if feudal.manager_lambda is None else feudal.manager_lambda
        lambdas = (manager_lambda, settings.gae_lambda, settings.gae_lambda)
        # Action t is credited with the intrinsic reward of step t + 1, the first that it can affect.
        following = rollout.with_rewards(self.space.worker_rewards(out)[1:])
        rewarded = [self._with_novelty(rollout, out), rollout, following]
        if spliced := rollout.spliced():
            out = self(spliced.observations, spliced.starts, self._first_state(rollout, spliced.sources))
            following.rewards[rollout.truncated] = self.space.worker_rewards(out)[spliced.finals]
            critics = zip(rewarded, self._values(out), gammas, strict=True)
            rewarded = [own.bootstrapped(final[spliced.finals], gamma, detach=False) for own, final, gamma in critics]
        for own, own_values, gamma, gae_lambda in zip(rewarded, values, gammas, lambdas, strict=True):
            errors, advantages = errors_and_advantages(self, own, own_values, gamma, gae_lambda)
            through_finals = losses.bootstrap_loss(own.rewards, errors, own.starts, gamma * gae_lambda)
            yield advantages, losses.critic_loss(own_values, errors) + through_finals

    def _manager_terms(self, out: Outputs, advantage: Tensor) -> dict[str, Tensor]:
        """The transition policy gradient, -A_t cos(s_{t+c} - s_t, g_t).

        The manager's own goal is judged also where a random one stood in: it learns from where that one led.
        """
        credit = losses.standardised(advantage) if self.settings.normalise_advantages else advantage
        outputs = self.goal_head(out.manager_features[..., : self.manager.hidden_size])
        latents, goals = out.latents[self.horizon :], self.layout.judged_goals(outputs)
        loss = -(credit * goal_alignment(latents, goals, out.ages, self.horizon, self.space.least_move)).mean()
        spread = 1 - normalize(outputs.detach(), dim=-1).mean((0, 1)).norm()
        return {"manager_loss": loss + self.layout.penalty(outputs), "goal_spread": spread}

    def loss_terms(self, rollout: Rollout) -> dict[str, Tensor]:
        """Every loss and diagnostic, each a scalar."""
        out: Outputs = self(rollout.observations, rollout.starts, self._first_state(rollout))
        rollout = with_ratios(self, rollout, out.logits[:-1]) if self.settings.replays else rollout
        advantages, value_losses = zip(*self._critique(rollout, out), strict=True)
        manager_advantage, game_advantage, intrinsic_advantage = advantages
        manager_value_loss, value_loss, intrinsic_value_loss = value_losses
        credit = self.space.worker_credit(game_advantage, intrinsic_advantage) * importance(self, rollout)
        policy_loss, entropy = losses.policy_loss_and_entropy(
            out.logits[:-1], rollout.actions, credit, self.action_distribution
        )
        return {
            "policy_loss": policy_loss,
            "entropy": entropy,
            "value_loss": value_loss,
            "intrinsic_value_loss": intrinsic_value_loss,
            "manager_value_loss": manager_value_loss,
            # The paper's, whichever the worker learns from, so that it means the same in every run.
            "intrinsic_reward": intrinsic_rewards(out.latents, out.goals, out.ages, self.horizon)[1:].mean(),
            **self._manager_terms(out, manager_advantage),
            **self.space.losses(out.latents[self.horizon :], rollout.starts),
        }

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        settings, feudal, terms = self.settings, self.settings.feudal, self.loss_terms(rollout)
        value_weight = settings.value_weight
        manager_value_weight = value_weight if feudal.manager_value_weight is None else feudal.manager_value_weight
        total = (
            terms["policy_loss"]
            + feudal.manager_weight * terms["manager_loss"]
            + value_weight * (terms["value_loss"] + terms["intrinsic_value_loss"])
            + manager_value_weight * terms["manager_value_loss"]
            + feudal.distance_weight * terms.get("distance_loss", 0)
            - settings.entropy_weight * terms["entropy"]
        )
        return total, terms

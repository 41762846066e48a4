"""A policy's whole step as one torch module with no state of its own: from an observation to the action."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlaunch.algos.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical
from rlaunch.common.errors import UserError
from rlaunch.play.policy import TrainedPolicy
from rlaunch.play.preprocessing import Part, recenter

OUTPUT_NAMES = ["action", "outputs", "next_state"]
_TINY = 1e-7


def _uniform_like(values: Tensor) -> Tensor:
    return torch.rand_like(values).clamp(_TINY, 1 - _TINY)


class PolicyGraph(nn.Module):
    """Takes each part of one observation, the last reward if the agent reads it, and the state.

    The state is one float32 vector, all zero at an episode's start. It holds a flag that the episode is under way,
    the earlier frames, the last action where the agent reads it, and the agent's own state.
    """

    def __init__(self, policy: TrainedPolicy, sample: bool) -> None:
        super().__init__()
        self._policy, self._sample, self.agent = policy, sample, policy.agent
        self._readers, spaces = policy.observer.readers, policy.agent.spaces
        self.parts = nn.ModuleList(map(Part, self._readers))
        own = [reader.part for reader in self._readers]
        frame = (sum(part.size for part in own),) if policy.observer.is_packed else own[0].shape
        self._first_state = [part.detach().clone() for part in policy.agent.initial_state(1)]
        self._shapes = {
            "under_way": (1,),
            **({"frames": (*frame[:-1], frame[-1] * (policy.frames - 1))} if policy.frames > 1 else {}),
            **({"action": (1, *spaces.action_shape)} if policy.takes_rewards else {}),
            **{f"agent {index}": tuple(part.shape) for index, part in enumerate(self._first_state)},
        }
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self._mapping = [torch.from_numpy(part).float() for part in policy.action_space.mapping]
        names = [f"observation.{reader.name}" if reader.key else "observation" for reader in self._readers]
        self.input_names = [*names, *["reward"] * policy.takes_rewards, "state"]

    def inputs(self, observation: Any, reward: float = 0.0, state: Any = None) -> dict[str, Any]:
        """As arrays, by name."""
        values = [np.array(reader.pick(observation), reader.dtype).reshape(reader.shape) for reader in self._readers]
        values += [np.array(reward, np.float32)] * self._policy.takes_rewards
        values.append(np.zeros(sum(self._sizes), np.float32) if state is None else state)
        return dict(zip(self.input_names, values, strict=True))

    def _perturbed(self, outputs: Tensor) -> Tensor:
        """Outputs whose greedy action is a sample of the given ones."""
        distribution, epsilon = self.agent.action_distribution, self.agent.epsilon
        if epsilon is not None:
            return torch.where(torch.rand_like(outputs[:, :1]) < epsilon, torch.rand_like(outputs), outputs)
        if isinstance(distribution, Gaussian):
            means, log_stds = outputs.chunk(2, -1)
            return torch.cat([means + log_stds.exp() * torch.randn_like(means), log_stds], -1)
        if isinstance(distribution, Bernoulli):
            uniform = _uniform_like(outputs)
            return outputs + uniform.log() - (1 - uniform).log()
        if isinstance(distribution, Categorical | MultiCategorical):
            return outputs - (-_uniform_like(outputs).log()).log()
        raise UserError(f"A {type(distribution).__name__} cannot be sampled in an exported file. Leave --sample out.")

    def _native(self, action: Tensor) -> Tensor:
        space, (scale, offset, low, high) = self._policy.action_space, self._mapping
        values = torch.minimum(torch.maximum(action.flatten().float() * scale + offset, low), high)
        values = values if space.dtype.startswith("float") else values.round()
        return values.to(getattr(torch, space.dtype)).reshape(space.shape)

    def _agent_state(self, kept: dict[str, Tensor], starts: Tensor, reward: Tensor) -> tuple[Tensor, ...]:
        agent, settings = self.agent, self.agent.settings
        state = tuple(kept[f"agent {index}"].to(first.dtype) for index, first in enumerate(self._first_state))
        if self._policy.takes_rewards:
            rewards = (reward.clamp(-1, 1) if settings.clip_rewards else reward)[None] * settings.reward_scale
            actions = kept["action"] if agent.spaces.action_kind == "box" else kept["action"].long()
            state = agent.remember(state, actions, rewards)  # type: ignore[arg-type]
        return tuple(torch.where(starts[0], *pair) for pair in zip(self._first_state, state, strict=True))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        policy, agent = self._policy, self.agent
        pieces = zip(self._shapes.items(), inputs[-1].split(self._sizes), strict=True)
        kept = {name: piece.reshape(shape) for (name, shape), piece in pieces}
        starts = kept["under_way"] == 0

        read = [part(value) for part, value in zip(self.parts, inputs, strict=False)]
        stack = frame = torch.cat([part.flatten() for part in read]) if policy.observer.is_packed else read[0]
        if policy.frames > 1:
            earlier = torch.where(starts[0], torch.cat([frame] * (policy.frames - 1), -1), kept["frames"])
            stack = torch.cat([earlier, frame], -1)
        seen = recenter(stack) if policy.env_settings.augment == "recenter" else stack
        seen = seen.to(torch.uint8) if agent.spaces.is_image else seen

        outputs, state = agent.act(seen[None], starts, self._agent_state(kept, starts, inputs[-2]))
        outputs = outputs[:, : agent.action_distribution.size]
        action = agent.action_distribution.mode(self._perturbed(outputs) if self._sample else outputs)

        after = {"under_way": torch.ones(1), "frames": stack[..., frame.shape[-1] :], "action": action}
        after |= {f"agent {index}": part for index, part in enumerate(state)}
        return self._native(action), outputs[0], torch.cat([after[name].flatten().float() for name in self._shapes])

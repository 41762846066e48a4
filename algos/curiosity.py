"""The intrinsic curiosity module (Pathak et al. 2017, arXiv 1705.05363), for any agent.

The bonus is the error in predicting what an action leads to. `action` predicts features that are learned by
guessing the action from them, so they leave out what the agent cannot affect. The other two predict pixels.
"""

import math

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional

from rlaunch.algos.agent import Agent, SynchronousAgent, with_normalised_rewards
from rlaunch.algos.distributions import make_distribution
from rlaunch.algos.networks import Encoder, orthogonal
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import AgentSettings, Convolution
from rlaunch.envs.base import Spaces

MODULE_NAME = "curiosity"
COLUMNS_AT_ONCE = 4  # of a synchronous batch, whose features would otherwise outgrow the cache
_PAPER_BONUS_WEIGHTS = {"action": 0.01, "state": 0.5, "stateAenc": 0.5}


def _two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(orthogonal(nn.Linear(inputs, hidden)), nn.ReLU(), orthogonal(nn.Linear(hidden, outputs), 0.1))


class Decoder(nn.Module):
    """An encoder's convolutions in reverse: `[N, features]` to `[N, pixels]`."""

    def __init__(self, shapes: list[tuple[int, ...]], convolutions: tuple[Convolution, ...]) -> None:
        super().__init__()
        self._shapes = shapes[::-1]
        self.layers = nn.ModuleList(
            nn.ConvTranspose2d(layer.channels, shape[2], layer.reach, layer.hop, layer.padding)
            for layer, shape in zip(convolutions[::-1], self._shapes[1:], strict=True)
        )

    def forward(self, features: Tensor) -> Tensor:
        images = features.unflatten(1, self._shapes[0]).permute(0, 3, 1, 2)
        for layer, shape in zip(self.layers, self._shapes[1:], strict=True):
            images = layer(functional.elu(images), output_size=shape[:2])
        return images.permute(0, 2, 3, 1).flatten(1)


class Curiosity(nn.Module):
    def __init__(self, spaces: Spaces, agent: AgentSettings) -> None:
        super().__init__()
        self.settings = settings = agent.curiosity
        self._distribution, self._clips_rewards = make_distribution(spaces), agent.clip_rewards
        convolutions = settings.convolutions or agent.convolutions or AgentSettings().convolutions
        is_picture = spaces.is_image and not spaces.parts
        dense = () if is_picture else (settings.hidden,)
        layers = replace(agent, convolutions=convolutions, impala=(), keypoints=False, global_pool=False, dense=dense)
        self.encoder = Encoder(spaces, layers)
        size, self.bottleneck = self.encoder.size, nn.Sequential()
        if settings.variant == "action" and settings.features:
            # A few features of fixed length, so that the error reflects novelty and not a picture's contrast.
            layer, size = orthogonal(nn.Linear(size, settings.features), 1.0), settings.features
            self.bottleneck.extend([layer, nn.LayerNorm(size, elementwise_affine=False)])
        self.forward_model = _two_layers(size + spaces.actions, settings.hidden, size)
        if settings.variant == "action":
            self.inverse_model = _two_layers(2 * size, settings.hidden, spaces.actions)
        elif settings.variant == "stateAenc" and is_picture:
            self.forward_model.append(Decoder(self.encoder.shapes, convolutions))
        else:
            self.forward_model[-1] = orthogonal(nn.Linear(settings.hidden, math.prod(spaces.shape)), 0.1)

    def forward(self, rollout: Rollout) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Each step's prediction error `[T, B]`, the loss, and scalars to log.

        The observation after an episode's last step belongs to the next episode,
        so that step has no error and no loss.
        """
        settings, within = self.settings, ~rollout.starts[1:]
        features, scalars = self.bottleneck(self.encoder(rollout.observations)), {}
        if settings.variant == "action":
            guesses = self.inverse_model(torch.cat([features[:-1], features[1:]], -1))
            misses = self._distribution.prediction_loss(guesses, rollout.actions)
            scalars["inverse_loss"] = (misses * within).mean()
            features = features.detach() if settings.detach_features else features
        # Scaled to about the norm of the features. A smaller input would take long to affect the prediction.
        taken = self._distribution.as_input(rollout.actions) * features.shape[-1] ** 0.5
        predicted = self.forward_model(torch.cat([features[:-1], taken], -1).flatten(0, 1)).unflatten(0, within.shape)
        if settings.variant == "action":
            errors = 0.5 * (predicted - features[1:]).square().sum(-1) * within
            loss = torch.lerp(scalars["inverse_loss"], errors.mean(), settings.forward_share)
        else:
            pixels = self.encoder.normaliser(rollout.observations[1:]).flatten(2)
            errors = 0.5 * (predicted - pixels).square().mean(-1) * within
            loss = errors.mean()
        return errors.detach(), settings.loss_weight * loss, scalars | {"forward_loss": errors.mean()}

    def reward(self, rollout: Rollout, errors: Tensor) -> tuple[Rollout, dict[str, Tensor]]:
        """The rollout with the rewards that the agent learns from."""
        settings, within = self.settings, ~rollout.starts[1:]
        if settings.standardise_bonus and within.any():
            errors = (errors - errors[within].mean()) / (errors[within].std(correction=0) + 1e-8) * within
        weight = _PAPER_BONUS_WEIGHTS[settings.variant] if settings.bonus_weight is None else settings.bonus_weight
        bonus = (weight * errors).clamp(-1, 1) if self._clips_rewards else weight * errors
        game = rollout.rewards if settings.negative_reward else rollout.rewards.clamp(min=0)
        rewards = game + bonus if settings.game_reward else bonus
        return rollout.with_rewards(rewards), {"curiosity_bonus": bonus.abs().mean()}


def curiosity_of(agent: Agent) -> Curiosity | None:
    module = getattr(agent, MODULE_NAME, None)
    return module if isinstance(module, Curiosity) else None


def relative_rate(agent: Agent, parameter: str) -> float:
    """A change in the features raises the prediction error as novelty does, so their encoder may learn slowly."""
    if parameter.startswith((f"{MODULE_NAME}.encoder.", f"{MODULE_NAME}.bottleneck.")):
        return agent.settings.curiosity.encoder_rate
    return agent.relative_rate(parameter)


def whole_loss(agent: Agent, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
    """The agent's loss, with the bonus and the loss of its curiosity if it has any."""
    rollout = with_normalised_rewards(agent, rollout)
    if (curiosity := curiosity_of(agent)) is None:
        return agent.loss(rollout)
    errors, own_loss, own_scalars = curiosity(rollout)
    rewarded, bonus = curiosity.reward(rollout, errors)
    loss, scalars = agent.loss(rewarded)
    return loss + own_loss, scalars | own_scalars | bonus


@torch.no_grad()
def with_bonus(agent: Agent, rollout: Rollout) -> tuple[Rollout, dict[str, Tensor]]:
    """For the synchronous loop: a batch with the bonus of the agent's curiosity, if it has any."""
    if (curiosity := curiosity_of(agent)) is None:
        return rollout, {}
    parts = torch.arange(rollout.rewards.shape[1], device=rollout.rewards.device).split(COLUMNS_AT_ONCE)
    return curiosity.reward(rollout, torch.cat([curiosity(rollout.columns(part))[0] for part in parts], 1))


def whole_sample_loss(
    agent: SynchronousAgent, batch: object, rollout: Rollout, times: Tensor, columns: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The agent's loss on a minibatch, with that of its curiosity if it has any."""
    loss, scalars = agent.sample_loss(batch, times, columns)
    if (curiosity := curiosity_of(agent)) is None:
        return loss, scalars
    _, own_loss, own_scalars = curiosity(rollout.transitions(times, columns))
    return loss + own_loss, scalars | own_scalars

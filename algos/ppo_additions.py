"""What PPO can add to the paper's algorithm. Each part is off unless the profile asks for it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlaunch.algos.agent import Total
from rlaunch.algos.networks import Encoder, Memory
from rlaunch.algos.rollout import Rollout, State

MAX_ENVS = 4096  # the limit of `env.batch`
QUIET_STEPS = 512  # without a reward, after which an environment begins to draw preferences
HELD_STEPS = 256  # on average; once rewards come, a preference fades over as many
ENOUGH_REWARDS = 5000  # new preferences get weaker as the run finds rewards, and end with this many
REWARDS_SEEN = "preferences.rewards_seen"  # its name among PPO's weights
CLEAN_SHARE = 0.1  # of the batches, which get no random convolution


class Recurrence:
    """`agent.memory`: one pass of an LSTM over sequences. The heads read its output beside the encoder's features.

    `act` leaves the state after each step among its outputs, so learning can take a sequence up at any step.
    """

    def __init__(self, memory: Memory, starts: Tensor, state: State) -> None:
        """`starts` is `[length, sequences]`."""
        self._memory, self._starts, self.state = memory, starts, state

    @staticmethod
    def _states(memory: Memory, rollout: Rollout) -> Tensor:
        assert rollout.outputs is not None
        return rollout.outputs[..., -1 - 2 * memory.cell.hidden_size : -1]

    @classmethod
    def after(cls, memory: Memory, rollout: Rollout, steps: Tensor | int, starts: Tensor | None) -> "Recurrence":
        """One more step after those that index the rollout. Without `starts`, their episodes go on."""
        states = cls._states(memory, rollout)[steps]
        starts = states.new_zeros(len(states), dtype=torch.bool) if starts is None else starts
        return cls(memory, starts[None], states.chunk(2, -1))

    @classmethod
    def over(cls, memory: Memory, rollout: Rollout, times: Tensor, columns: Tensor, length: int) -> "Recurrence":
        """A minibatch's steps, which come in runs of `length`."""
        firsts, envs = times[::length].to(rollout.starts.device), columns[::length]
        carried, initial = cls._states(memory, rollout)[firsts - 1, envs], torch.cat(rollout.state, -1)[envs]
        states = torch.where(firsts[:, None] == 0, initial, carried)
        return cls(memory, rollout.starts[times, columns].view(-1, length).T, states.chunk(2, -1))

    def __call__(self, features: Tensor) -> Tensor:
        """`[N, size]`, one sequence after the other, to `[N, memory]`."""
        inputs = features.unflatten(0, (-1, len(self._starts))).transpose(0, 1)
        outputs, hidden, cell = self._memory(inputs, self._starts, *self.state)
        self.state = (hidden, cell)
        return outputs.transpose(0, 1).flatten(0, 1)


class RandomPreferences(nn.Module):
    """An environment that has long paid nothing prefers some actions for a while, chosen at random.

    Independent random actions cancel out, so they never find a reward that takes one action held for long. A preference
    is added to the policy's logits, in acting and in learning alike, so the steps stay on-policy. Evaluation has none.
    """

    offsets: Tensor
    rewards_seen: Tensor

    def __init__(self, actions: int, deviation: float) -> None:
        super().__init__()
        self._deviation, self._quiet = deviation, torch.zeros(())
        self._next: Tensor | None = None
        self.register_buffer("offsets", torch.zeros(MAX_ENVS, actions), persistent=False)
        self.register_buffer("rewards_seen", torch.zeros(1, dtype=torch.float64))

    def forward(self, parameters: Tensor, envs: Tensor | slice) -> Tensor:
        """The action distribution's parameters, as these environments prefer them."""
        if not self.training:
            return parameters
        offsets = self.offsets[envs]
        return parameters + functional.pad(offsets, (0, parameters.shape[1] - offsets.shape[1]))

    def observe(self, rollout: Rollout, total: Total) -> None:
        """Choose the preferences of the next rollout. This one's still hold while it is learned from."""
        (length, width), rewarded = rollout.rewards.shape, rollout.rewards != 0
        self.rewards_seen += total(rewarded.sum().double()[None])
        self._quiet = (self._quiet + length) * ~rewarded.any(0)
        held, is_quiet = self.offsets[:width], (self._quiet >= QUIET_STEPS)[:, None]
        kept_share = max(1 - length / HELD_STEPS, 0)
        drawn = torch.randn_like(held) * self._deviation * max(1 - self.rewards_seen.item() / ENOUGH_REWARDS, 0)
        while_quiet = torch.where(torch.rand_like(held[:, :1]) < kept_share, held, drawn)
        self._next = torch.where(is_quiet, while_quiet, held * kept_share)

    def begin_rollout(self) -> None:
        if self._next is not None:
            self.offsets[: len(self._next)] = self._next


class RandomConvolution:
    """`env.augment: random` (Lee et al. 2020, arXiv 1910.05396): each batch is seen through a fresh 3x3 convolution."""

    def __init__(self, channels: int, like: Tensor) -> None:
        self._kernel = nn.init.xavier_normal_(like.new_empty(channels, channels, 3, 3))

    @classmethod
    def draw(cls, channels: int, like: Tensor) -> "RandomConvolution | None":
        convolution = cls(channels, like)
        return None if torch.rand(()) < CLEAN_SHARE else convolution

    def __call__(self, images: Tensor) -> Tensor:
        return functional.conv2d(images.permute(0, 3, 1, 2), self._kernel, padding=1).permute(0, 2, 3, 1)


def feature_matching_loss(encoder: Encoder, observations: Tensor, features: Tensor) -> Tensor:
    """Pulls the `features` of randomised observations towards those of the clean ones."""
    with torch.no_grad():
        clean = encoder.encode(encoder.normaliser(observations))
    return functional.mse_loss(features, clean)

"""What FeUdal can add to the paper's algorithm. Each part is off unless the profile asks for it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from rlaunch.algos.goal_space import LatentSpace, ManagerLayout, Outputs, window_weights, windows
from rlaunch.algos.losses import standardised
from rlaunch.algos.networks import orthogonal
from rlaunch.algos.settings import AgentSettings, FeudalSettings

STEP_LENGTH = 0.05  # how far apart `distance_loss` puts the latent states of two steps in a row
NEIGHBOURHOOD = 3 * STEP_LENGTH  # the width of the kernel with which `novelty` counts a state's neighbours
NOVELTY_SAMPLE = 256
FULL_GOAL_LENGTH = 3.0
OUTPUT_DECAY = 1e-4  # keeps the goal head's output near the length at which it can still turn
DRAWS = 4093
_EPISODE_STRIDE = 97  # with a prime number of draws, episodes begin at every one in turn


class PerceptManager(ManagerLayout):
    """`manager_memory`: the manager's LSTM reads the percept, and a linear layer makes a goal of its output.

    Goals can then have few dimensions, and the manager's critic no longer reshapes the latent space.
    """

    def __init__(self, settings: FeudalSettings, percept_size: int) -> None:
        assert settings.manager_memory
        self.input_size, self.hidden_size, self.goal_size = percept_size, settings.manager_memory, settings.goal_size

    def goal_head(self) -> nn.Module:
        return orthogonal(nn.Linear(self.hidden_size, self.goal_size), 1.0)

    def inputs(self, percepts: Tensor, latents: Tensor) -> Tensor:
        return percepts

    def features(self, pooled: Tensor, percepts: Tensor) -> Tensor:
        return torch.cat([pooled, percepts], -1)

    def judged_goals(self, outputs: Tensor) -> Tensor:
        """Scaled to unit length, the first small outputs would turn with every noisy advantage."""
        return normalize(outputs, dim=-1, eps=FULL_GOAL_LENGTH)

    def penalty(self, outputs: Tensor) -> Tensor:
        return OUTPUT_DECAY * outputs.square().sum(-1).mean()


@torch.no_grad()
def progress_rewards(latents: Tensor, goals: Tensor, ages: Tensor, horizon: int) -> Tensor:
    """r_t = (s_t - s_{t-1}) . (the mean of g_{t-c} to g_{t-1}), in steps. Shapes are as for `intrinsic_rewards`."""
    moves = (latents[horizon:] - latents[horizon - 1 : -1]) / STEP_LENGTH
    pooled = (windows(goals[:-1], horizon) @ window_weights(ages - 1, horizon)).squeeze(-1) / horizon
    return (moves * pooled).sum(-1).clamp(-1, 1)


def distance_loss(latents: Tensor, starts: Tensor) -> Tensor:
    """Pushes states apart, and pulls those that are one step apart to within `STEP_LENGTH`.

    A distance between latent states then counts the steps between them, so that a direction means the same all
    along a way. `latents` are [T+1, B, D] and `starts` [T+1, B].
    """
    steps = (latents[1:] - latents[:-1]).norm(dim=-1) / STEP_LENGTH
    too_long = ((steps - 1).relu().square() * ~starts[1:]).mean()
    # States of the next environment, of another time, and of both.
    others = torch.stack([latents.roll(1, 1), latents.flip(0), latents.flip(0).roll(2, 1)])
    return too_long - (1 + (latents - others).norm(dim=-1) / STEP_LENGTH).log().mean()


class StepDistances(LatentSpace):
    """`distance_weight`: latent distances count steps, and the worker is paid for those along its goals."""

    gain = 0.1

    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings)
        # A worker that went nowhere says little about any direction.
        self.least_move = settings.feudal.horizon * STEP_LENGTH / 2

    def worker_rewards(self, out: Outputs) -> Tensor:
        """Their return is between -1 and 1."""
        feudal = self.settings.feudal
        return (1 - feudal.intrinsic_gamma) * progress_rewards(out.latents, out.goals, out.ages, feudal.horizon)

    def worker_credit(self, game: Tensor, intrinsic: Tensor) -> Tensor:
        """The intrinsic advantage is standardised, so that its weight says how much the worker feels it."""
        feudal, game = self.settings.feudal, standardised(game) if self.settings.normalise_advantages else game
        return feudal.game_weight * game + feudal.intrinsic_weight * standardised(intrinsic)

    def losses(self, latents: Tensor, starts: Tensor) -> dict[str, Tensor]:
        return {"distance_loss": distance_loss(latents, starts)}


@torch.no_grad()
def novelty(latents: Tensor) -> Tensor:
    """`[T, B]`: how much less crowded each of the states `[T, B, D]` is than they are on average, in nats."""
    states = latents.flatten(0, 1)
    sample = states[:: 1 + len(states) // NOVELTY_SAMPLE]
    crowding = (-torch.cdist(states, sample).square() / (2 * NEIGHBOURHOOD**2)).exp().sum(1).add(1).log()
    return (crowding.mean() - crowding).view(latents.shape[:2])


class RandomGoals(nn.Module):
    """Exploration: for some steps in a row, the worker gets one random goal in place of the manager's.

    Training must see the goals that acting saw, so they are drawn once and looked up by episode and time.
    """

    share: Tensor
    _directions: Tensor
    _ranks: Tensor

    def __init__(self, settings: FeudalSettings) -> None:
        super().__init__()
        self._settings, generator = settings, torch.Generator().manual_seed(0)
        directions = normalize(torch.randn(DRAWS, settings.goal_size, generator=generator), dim=-1)
        # Only float32 travels with the weights, and of these three only the share ever changes.
        self.register_buffer("_directions", directions.half(), persistent=False)
        self.register_buffer("_ranks", torch.randperm(DRAWS, generator=generator), persistent=False)
        self.register_buffer("share", torch.tensor(settings.random_goals), persistent=False)

    def first_episodes(self, batch: int) -> Tensor:
        """`[B]`, a number for each environment to count its episodes from."""
        return torch.randint(DRAWS, (batch,)).to(self._ranks)

    def anneal(self, updates: int) -> None:
        if half_life := self._settings.random_goal_half_life:
            self.share.fill_(self._settings.random_goals * 0.5 ** (updates / half_life))

    def forward(self, goals: Tensor, episodes: Tensor, ages: Tensor) -> Tensor:
        """`goals` and the result are `[T, B, D]`. `episodes` and the steps since they began are `[T, B]`."""
        draws = (episodes * _EPISODE_STRIDE + ages // self._settings.random_goal_steps) % DRAWS
        is_random = self._ranks[draws] + 0.5 < self.share * DRAWS
        return torch.where(is_random.unsqueeze(-1), self._directions[draws].float(), goals)

"""The `agent` and `optimizer` sections of a profile."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from rlaunch.algos.algorithms import ALGORITHMS, algorithm_of
from rlaunch.common.errors import suggest
from rlaunch.common.fields import Fraction, Positive, Section, Size, Weight

BUILT_IN_AGENTS = {name: algorithm.agent for name, algorithm in ALGORITHMS.items() if not algorithm.is_base}
Loop = str
Momentum = Annotated[float, Meta(ge=0, lt=1)]


class Convolution(Section, frozen=True):
    channels: Size
    kernel: Size
    stride: Size = 1
    padding: Annotated[int, Meta(ge=0, le=100)] = 0
    pool: Size = 1

    @property
    def reach(self) -> int:
        """The side of the square that one output sees, pooling included."""
        return self.kernel + (self.pool - 1) * self.stride

    @property
    def hop(self) -> int:
        return self.stride * self.pool


class FeudalSettings(Section, frozen=True):
    goal_size: Size = 64
    horizon: Size = 10
    embedding: Size = 16
    intrinsic_weight: Weight = 0.02
    intrinsic_gamma: Fraction = 0.95
    manager_gamma: Fraction = 0.99
    manager_weight: Weight = 1.0
    manager_rate: Weight = 1.0
    manager_lambda: Fraction | None = None
    manager_value_weight: Weight | None = None
    manager_memory: Size | None = None
    game_weight: Weight = 1.0
    standardise_intrinsic: bool = False
    distance_weight: Weight = 0.0
    novelty_weight: Weight = 0.0
    random_goals: Fraction = 0.0
    random_goal_steps: Size = 40
    random_goal_half_life: Annotated[int, Meta(ge=1)] | None = None


class CuriositySettings(Section, frozen=True):
    variant: Literal["none", "action", "state", "stateAenc"] = "none"
    convolutions: tuple[Convolution, ...] | None = None
    features: Size | None = None
    hidden: Size = 256
    loss_weight: Weight = 10.0
    forward_share: Fraction = 0.2
    detach_features: bool = False
    encoder_rate: Weight = 1.0
    bonus_weight: Weight | None = None
    standardise_bonus: bool = False
    game_reward: bool = True
    negative_reward: bool = True


class PpoSettings(Section, frozen=True):
    epochs: Size = 3
    minibatches: Size = 8
    clip: Positive = 0.2
    value_clip: Positive | None = 0.2
    scale_rewards: bool = True
    separate_critic: bool = False
    feature_matching_weight: Weight = 0.002
    critic_lambda: Fraction | None = None
    scale_gamma: Fraction | None = None
    normalise_over: Literal["batch", "minibatch"] = "batch"
    bootstrap_time_limits: bool = True
    random_preferences: Weight = 0.0


class R2d2Settings(Section, frozen=True):
    burn_in: Annotated[int, Meta(ge=0, le=10_000)] = 40
    n_step: Size = 5
    head: Size = 512
    recurrent: bool = True
    target_every: Size = 2500
    priority_max_share: Fraction = 0.9
    epsilon: Fraction = 0.4
    epsilon_spread: Weight = 7.0
    evaluation_envs: Annotated[int, Meta(ge=0, le=4096)] = 1
    evaluation_epsilon: Fraction = 0.001


class VTraceSettings(Section, frozen=True):
    rho_clip: Positive = 1.0
    trace_clip: Positive = 1.0


class AgentSettings(Section, frozen=True):
    name: str = "a3c"
    convolutions: tuple[Convolution, ...] = (Convolution(16, 6, 3), Convolution(32, 3, 2))
    dense: tuple[Size, ...] = (128,)
    activation: Literal["relu", "elu", "tanh"] = "relu"
    memory: Size = 128
    normalise: bool | Literal["running"] = True
    normalise_rewards: bool = False
    initial_std: Positive = 0.5
    trace: bool = False
    rollout: Size = 20
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.92
    entropy_weight: Weight = 0.01
    value_weight: Weight = 0.25
    clip_rewards: bool = True
    reward_scale: Positive = 1.0
    normalise_advantages: bool = False
    reduction: Literal["mean", "sum"] = "mean"
    feudal: FeudalSettings = FeudalSettings()
    grid_convolutions: tuple[Convolution, ...] = (Convolution(16, 3, 1, 1), Convolution(16, 3, 1, 1))
    impala: tuple[Size, ...] = ()
    curiosity: CuriositySettings = CuriositySettings()
    ppo: PpoSettings = PpoSettings()
    r2d2: R2d2Settings = R2d2Settings()
    vtrace: VTraceSettings = VTraceSettings()
    options: dict[str, Any] = {}
    trains_as: str | None = None  # a user's class: its nearest parent in `ALGORITHMS`, which `up` finds out
    keypoints: bool = False
    layer_norm: bool = False
    initial_weights: Literal["orthogonal", "glorot"] = "orthogonal"
    global_pool: bool = False

    @property
    def loop(self) -> Loop:
        return algorithm_of(self).loop

    def __post_init__(self) -> None:
        if self.name.strip().lower() in BUILT_IN_AGENTS:
            force_setattr(self, "name", self.name.strip().lower())
        if self.name not in BUILT_IN_AGENTS and ":" not in self.name:
            raise ValueError(
                f"name '{self.name}' is neither a built-in agent nor `module:name`. "
                + suggest(self.name, BUILT_IN_AGENTS)
            )
        if self.trains_as is not None and self.trains_as not in ALGORITHMS:
            raise ValueError(f"trains_as '{self.trains_as}' is no algorithm. {suggest(self.trains_as, ALGORITHMS)}")


class OptimizerSettings(Section, frozen=True):
    name: Literal["adam", "soap"] = "adam"
    learning_rate: Weight = 1e-3
    half_rate_step: Annotated[int, Meta(ge=1)] | None = None
    anneal: bool = False
    beta1: Momentum = 0.9
    beta2: Momentum = 0.999
    epsilon: Positive = 1e-5
    max_gradient_norm: Positive = 0.5
    refresh_every: Size = 40

"""The `agent` and `optimizer` sections of a profile."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from rlaunch.algos.algorithms import ALGORITHMS, DEFAULT, Algorithm
from rlaunch.common.errors import suggest
from rlaunch.common.fields import Fraction, Positive, Section, Size, Weight

BUILT_IN_AGENTS = {name: algorithm.agent for name, algorithm in ALGORITHMS.items() if not algorithm.is_base}
Momentum = Annotated[float, Meta(ge=0, lt=1)]


class Convolution(Section, frozen=True):
    channels: Size
    """The number of output channels."""
    kernel: Size
    """The side of the kernel."""
    stride: Size = 1
    """The kernel's stride."""
    padding: Annotated[int, Meta(ge=0, le=100)] = 0
    """The zeros added on each side."""
    pool: Size = 1
    """The side of a max pooling after the convolution, or 1 for none."""

    @property
    def reach(self) -> int:
        """The side of the square that one output sees, pooling included."""
        return self.kernel + (self.pool - 1) * self.stride

    @property
    def hop(self) -> int:
        return self.stride * self.pool


class FeudalSettings(Section, frozen=True):
    goal_size: Size = 64
    """The dimensions of a latent state and of a goal: the paper's d."""
    horizon: Size = 10
    """The steps over which a goal is followed, and the dilation of the manager's LSTM: the paper's c."""
    embedding: Size = 16
    """The size of an action's embedding: the paper's k."""
    intrinsic_weight: Weight = 0.02
    """The weight of the worker's reward for following goals."""
    intrinsic_gamma: Fraction = 0.95
    """The discount of that reward."""
    manager_gamma: Fraction = 0.99
    """The manager's discount."""
    manager_weight: Weight = 1.0
    """The weight of the manager's policy loss. With 0 the manager is not trained."""
    manager_rate: Weight = 1.0
    """A factor on the manager's learning rate."""
    manager_lambda: Fraction | None = None
    """The manager's own `gae_lambda`. By default it has the worker's."""
    manager_value_weight: Weight | None = None
    """The manager's own `value_weight`. By default it has the worker's."""
    manager_memory: Size | None = None
    """The size of a manager's LSTM that reads the encoder's features. Without it, the LSTM reads the latent state."""
    game_weight: Weight = 1.0
    """The weight of the environment's reward for the worker."""
    distance_weight: Weight = 0.0
    """The weight of a loss that makes latent distances count steps. Above 0, the worker is paid for distance too."""
    novelty_weight: Weight = 0.0
    """The weight of the manager's bonus for rare states. It is multiplied by the share of random goals, if any."""
    random_goals: Fraction = 0.0
    """The share of the time in which the worker gets a random goal, in training."""
    random_goal_steps: Size = 40
    """The steps for which a random goal is held."""
    random_goal_half_life: Annotated[int, Meta(ge=1)] | None = None
    """The updates in which the share of random goals halves."""
    last_action: bool = False
    """The worker's LSTM also reads the action that it took last, whose effect may not show yet."""


class CuriositySettings(Section, frozen=True):
    variant: Literal["none", "action", "state", "stateAenc"] = "none"
    """`action` predicts features that an inverse model shapes. `state` predicts pixels with a dense layer, and
    `stateAenc` with a decoder."""
    convolutions: tuple[Convolution, ...] | None = None
    """The layers of its own encoder. By default they are like the agent's."""
    features: Size | None = None
    """Reduces the encoder's output to this many numbers of fixed length."""
    hidden: Size = 256
    """The width of the forward and the inverse model."""
    loss_weight: Weight = 10.0
    """The weight of its loss beside the agent's."""
    forward_share: Fraction = 0.2
    """The forward model's share of that loss. The inverse model has the rest."""
    detach_features: bool = False
    """Only the inverse model shapes the features."""
    encoder_rate: Weight = 1.0
    """A factor on its encoder's learning rate."""
    bonus_weight: Weight | None = None
    """The bonus is this times half the squared error. By default it is 0.01 for features and 0.5 for pixels."""
    standardise_bonus: bool = False
    """First gives a rollout's errors mean 0 and variance 1, so that merely living longer earns nothing."""
    game_reward: bool = True
    """With false, the agent learns from the bonus alone."""
    negative_reward: bool = True
    """With false, the environment's negative rewards are left out."""
    count_weight: Weight = 0.0
    """The bonus for a sight that no episode has had, in the task's units of reward. The other keys are for ICM."""


class PpoSettings(Section, frozen=True):
    epochs: Size = 3
    """The passes over each batch."""
    minibatches: Size = 8
    """The updates in each pass."""
    clip: Positive = 0.2
    """How far the probability ratio may move from 1 and still gain."""
    value_clip: Positive | None = 0.2
    """How far a value may move from the old one and still gain."""
    separate_critic: bool = False
    """The critic has an encoder of its own."""
    feature_matching_weight: Weight = 0.002
    """The weight of the feature-matching loss of `env.augment: random`."""
    critic_lambda: Fraction | None = None
    """The lambda of the critic's targets. By default it is `agent.gae_lambda`."""
    scale_gamma: Fraction | None = None
    """The discount of the returns by which `agent.normalise_rewards` divides. By default it is `agent.gamma`."""
    normalise_over: Literal["batch", "minibatch"] = "batch"
    """Where `agent.normalise_advantages` takes its mean and deviation."""
    bootstrap_time_limits: bool = True
    """With false, a time limit counts as the episode's end."""
    random_preferences: Weight = 0.0
    """The standard deviation of the random offsets that an environment adds to its logits while it pays nothing."""


class ExplorationSettings(Section, frozen=True):
    epsilon: Fraction = 0.4
    """The largest exploration rate."""
    epsilon_spread: Weight = 7.0
    """Environment i of N explores with epsilon^(1 + epsilon_spread * i / (N - 1))."""
    evaluation_envs: Annotated[int, Meta(ge=0, le=4096)] = 1
    """How many of each actor's environments give the run's score. They are not learned from."""
    evaluation_epsilon: Fraction = 0.001
    """The exploration rate of those environments, and of `eval`."""


class R2d2Settings(ExplorationSettings, frozen=True):
    burn_in: Annotated[int, Meta(ge=0, le=10_000)] = 40
    """The steps at the start of a sequence that only warm up the recurrent state."""
    n_step: Size = 5
    """The rewards that a target sums before it bootstraps."""
    head: Size = 512
    """The width of the dueling heads."""
    recurrent: bool = True
    """With false, the recurrent state is cleared at every step."""
    target_every: Size = 2500
    """The updates between copies to the target network."""
    priority_max_share: Fraction = 0.9
    """A sequence's priority is this share of its largest TD error, plus the rest of its mean error."""


class DqnSettings(ExplorationSettings, frozen=True):
    target_rate: Fraction = 0.05
    """The share of the way to the online network that the target network moves at each update. The latter acts."""
    bins: Annotated[int, Meta(ge=1, le=1024)] = 1
    """Above 1, a value is a histogram of so many bins from -10 to 10, which suits normalised rewards."""
    trace_lambda: Fraction = 1.0
    """The lambda of the targets' returns. With 1 they sum all of a sequence's rewards, and with 0 only the next."""
    gap_weight: Momentum = 0.0
    """A target is lowered by this share of the gap between the best action's value and its own action's."""
    half_epsilon_step: Annotated[int, Meta(ge=1)] | None = None
    """The exploration rates at step n are divided by 1 + n / half_epsilon_step."""


class SacSettings(Section, frozen=True):
    temperature: Positive = 0.01
    """The weight of the entropy at the start, for normalised rewards."""
    target_entropy: Annotated[float, Meta(ge=-100, le=0.69)] = -0.5
    """The entropy of each dimension of the action, which the temperature is tuned to keep."""
    target_rate: Fraction = 0.02
    """The share of the way to the critics that their targets move at each update."""


class VTraceSettings(Section, frozen=True):
    rho_clip: Positive = 1.0
    """The largest importance weight of a step's own error."""
    trace_clip: Positive = 1.0
    """The largest importance weight in the trace, which `agent.gae_lambda` also shortens."""


class AgentSettings(Section, frozen=True):
    name: str = "a3c"
    """`a3c`, `dqn`, `feudal`, `ppo`, `r2d2`, `sac`, `vtrace`, `random`, or your own class as `module:name`."""
    convolutions: tuple[Convolution, ...] = (Convolution(16, 6, 3), Convolution(32, 3, 2))
    """The layers for images."""
    dense: tuple[Size, ...] = (128,)
    """The widths of the encoder's dense layers, which follow any convolutions."""
    activation: Literal["relu", "elu", "tanh"] = "relu"
    """The encoder's activation function."""
    memory: Size | None = None
    """The size of the LSTM. By default it is 128, and PPO has none."""
    grid_convolutions: tuple[Convolution, ...] = (Convolution(16, 3, 1, 1), Convolution(16, 3, 1, 1))
    """The layers for a small grid of cells."""
    impala: tuple[Size, ...] = ()
    """The channels of IMPALA's residual stages, which follow the convolutions."""
    keypoints: bool = False
    """Reduces each channel of an image's last layer to where it is active, and how strongly."""
    global_pool: bool = False
    """Reduces each channel of an image's last layer to its largest value."""
    layer_norm: bool = False
    """Normalises each dense layer before its activation."""
    initial_weights: Literal["orthogonal", "glorot"] = "orthogonal"
    """How the encoder's first weights are drawn. With `glorot`, PPO's critic also starts ten times as large."""
    initial_std: Positive = 0.5
    """The first standard deviation of continuous actions, on a scale where the bounds are -1 and 1."""
    normalise: bool | Literal["running"] = True
    """Centres and scales observations by statistics of random play. With `running`, they follow training."""
    trace: bool = False
    """Records one acting step and replays it, which is faster. Your own class needs `traceable = True` too."""

    clip_rewards: bool | None = None
    """Clips each reward to between -1 and 1 for learning. By default only Atari's are. Reported returns are raw."""
    reward_scale: Positive = 1.0
    """A factor on each reward for learning."""
    normalise_rewards: bool | None = None
    """Divides rewards by the standard deviation of all discounted returns so far. By default PPO, SAC and DQN do."""
    scaled_reward_limit: Positive | None = None
    """Clips the rewards that `normalise_rewards` gives to this size."""

    rollout: Size = 20
    """The steps of each environment in one rollout."""
    gamma: Fraction = 0.99
    """The discount."""
    gae_lambda: Fraction = 0.92
    """The lambda of generalised advantage estimation."""
    entropy_weight: Weight = 0.01
    """The weight of the entropy bonus."""
    value_weight: Weight = 0.25
    """The weight of the critic's loss."""
    normalise_advantages: bool = False
    """Standardises the advantages of each rollout or batch."""
    reduction: Literal["mean", "sum"] = "mean"
    """Whether the loss is the mean or the sum over a rollout's steps."""

    feudal: FeudalSettings = FeudalSettings()
    """FeUdal's manager and goals."""
    ppo: PpoSettings = PpoSettings()
    """PPO's own settings."""
    r2d2: R2d2Settings = R2d2Settings()
    """R2D2's own settings."""
    dqn: DqnSettings = DqnSettings()
    """DQN's own settings."""
    sac: SacSettings = SacSettings()
    """SAC's own settings."""
    vtrace: VTraceSettings = VTraceSettings()
    """V-trace's own settings, which also serve `replays`."""
    curiosity: CuriositySettings = CuriositySettings()
    """The intrinsic curiosity module, which can join any of these agents."""
    options: dict[str, Any] = {}
    """Settings for your own class."""
    trains_as: str | None = None
    """The algorithm that your own class trains as. `up` finds it out, unless the class cannot be imported there."""
    replays: Annotated[int, Meta(ge=0, le=100)] = 0
    """How many earlier rollouts are learned from again after each new one. V-trace corrects for their older policy.
    Your own class needs `replayable = True` too."""

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS.get(self.name) or ALGORITHMS[self.trains_as or DEFAULT]

    @property
    def memory_size(self) -> int:
        """For an agent that always has an LSTM."""
        return self.memory or 128

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_AGENTS

    @property
    def parent_is_unknown(self) -> bool:
        """Whether the agent is a user's class that has not been imported yet."""
        return not self.is_built_in and self.trains_as is None

    @property
    def normalises_rewards(self) -> bool:
        return self.algorithm.normalises_rewards if self.normalise_rewards is None else self.normalise_rewards

    def __post_init__(self) -> None:
        if self.name.strip().lower() in BUILT_IN_AGENTS:
            force_setattr(self, "name", self.name.strip().lower())
        if not self.is_built_in and ":" not in self.name:
            raise ValueError(
                f"name '{self.name}' is neither a built-in agent nor `module:name`. "
                + suggest(self.name, BUILT_IN_AGENTS)
            )
        if self.trains_as is not None and self.trains_as not in ALGORITHMS:
            raise ValueError(f"trains_as '{self.trains_as}' is no algorithm. {suggest(self.trains_as, ALGORITHMS)}")


class OptimizerSettings(Section, frozen=True):
    name: Literal["adam", "soap"] = "adam"
    """Adam, or SOAP, which is Adam in the eigenbasis of each weight matrix's gradients."""
    learning_rate: Weight = 1e-3
    """The learning rate at the start."""
    half_rate_step: Annotated[int, Meta(ge=1)] | None = None
    """The rate at step n is divided by 1 + n / half_rate_step."""
    anneal: bool = False
    """The rate falls in a straight line to 0 at `steps`."""
    beta1: Momentum = 0.9
    """The decay of the gradient's running mean."""
    beta2: Momentum = 0.999
    """The decay of the gradient's running square."""
    epsilon: Positive = 1e-5
    """What is added to the root of that square."""
    max_gradient_norm: Positive = 0.5
    """Gradients are clipped to this norm."""

"""The `agent` and `optimizer` sections of a profile."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from rlaunch.basics import suggest
from rlaunch.fields import Fraction, Positive, Section, Size, Weight

BUILT_IN_AGENTS = {"a3c": "rlaunch.algos.a3c:A3C", "feudal": "rlaunch.algos.feudal:FeUdal"}
Momentum = Annotated[float, Meta(ge=0, lt=1)]


class Convolution(Section, frozen=True):
    channels: Size
    kernel: Size
    stride: Size = 1
    padding: Annotated[int, Meta(ge=0, le=100)] = 0


class FeudalSettings(Section, frozen=True):
    goal_size: Size = 64
    horizon: Size = 10
    embedding: Size = 16
    intrinsic_weight: Weight = 0.02
    intrinsic_gamma: Fraction = 0.95
    manager_gamma: Fraction = 0.99
    manager_weight: Weight = 1.0
    manager_rate: Weight = 1.0


class AgentSettings(Section, frozen=True):
    name: str = "a3c"
    convolutions: tuple[Convolution, ...] = (Convolution(16, 6, 3), Convolution(32, 3, 2))
    dense: tuple[Size, ...] = (128,)
    activation: Literal["relu", "elu"] = "relu"
    memory: Size = 128
    normalise: bool = True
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
    options: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.name.strip().lower() in BUILT_IN_AGENTS:
            force_setattr(self, "name", self.name.strip().lower())
        if self.name not in BUILT_IN_AGENTS and ":" not in self.name:
            raise ValueError(
                f"name '{self.name}' is neither a built-in agent nor `module:name`. "
                + suggest(self.name, BUILT_IN_AGENTS)
            )


class OptimizerSettings(Section, frozen=True):
    name: Literal["adam", "soap"] = "adam"
    learning_rate: Weight = 1e-3
    half_rate_step: Annotated[int, Meta(ge=1)] | None = None
    beta1: Momentum = 0.9
    beta2: Momentum = 0.999
    epsilon: Positive = 1e-5
    max_gradient_norm: Positive = 0.5
    refresh_every: Size = 40

"""The headers that processes send each other. An answer carries the `serial` of its request."""

from typing import Any

from msgspec import Struct

from rlaunch.envs.base import Episode


class Gradient(Struct):
    """A worker asks for weights. With a gradient as its payload, it also reports the rollout behind it."""

    worker: int
    serial: int
    server: str = ""
    version: int = 0
    steps: int = 0
    episodes: list[Episode] = []
    scalars: dict[str, float] = {}
    statistics: list[float] = []  # from `RunningStatistics.measure`


class Weights(Struct):
    serial: int
    server: str
    version: int
    step: int


class Observed(Struct, array_like=True):
    """An actor asks for actions, and reports what its last ones led to.

    The payload is its observations, and then the final observation of each episode that was truncated.
    """

    actor: int
    life: int  # tells a restarted actor from its predecessor
    serial: int
    rewards: list[float]
    ended: list[bool]
    truncated: list[bool]
    episodes: list[Episode]


class Actions(Struct, array_like=True):
    serial: int
    actions: list[Any]  # [batch, *spaces.action_shape]
    step: int


class Report(Struct):
    """What one synchronous worker has played and measured since its last report."""

    steps: int = 0
    episodes: list[Episode] = []
    scalars: dict[str, float] = {}
    wants_new_group: bool = False

"""What the launcher knows of each algorithm. No torch here: the command line reads these records.

To add an algorithm, write its agent and give it a record in `ALGORITHMS`, which names the keys that it reads. It needs
a subclass of `Algorithm` only if it has checks or a memory estimate of its own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from rlaunch.envs.settings import EnvSettings

if TYPE_CHECKING:
    from rlaunch.algos.settings import AgentSettings

MIN_GOAL_SPREAD = 0.005
MIN_INTRINSIC_REWARD = 0.1


class ReplayLimits(Protocol):
    @property
    def capacity(self) -> int: ...
    @property
    def warm_up(self) -> int: ...


class Training(Protocol):
    """The parts of a profile that a record reads."""

    @property
    def agent(self) -> "AgentSettings": ...
    @property
    def training_env(self) -> EnvSettings: ...
    @property
    def replay(self) -> ReplayLimits: ...
    @property
    def patience_steps(self) -> int: ...


class Problem(NamedTuple):
    """A setting that the algorithm cannot train with."""

    key: str
    message: str


class Finding(NamedTuple):
    """A line of `doctor`'s report. One with a `fix` is a warning."""

    name: str
    detail: str
    fix: str | None = None


# The recent value of a scalar that the agent logs, if it logs it.
Recent = Callable[[str], float | None]


@dataclass(frozen=True)
class Algorithm:
    agent: str  # its class, as `module:name`
    reads: tuple[str, ...]  # the keys and sections of a profile that it reads, of those in `AGENT_KEYS`
    loop: str = "asynchronous"  # a key of `rlaunch.launch.agent_programs.LOOPS`
    hook: str = "loss"  # the agent's method that the loop learns through
    is_base: bool = False  # a class to subclass, which `agent.name` cannot name
    normalises_rewards: bool = False  # unless the profile says
    acts_on_rewards: bool = False  # whether its policy gets the last reward, so that its weights depend on the scale

    def problems(self, profile: Training) -> Iterator[Problem]:
        if profile.training_env.augment == "random":
            yield Problem("env.augment", "'random' is part of PPO's network. Use `agent.name: ppo`, or another one.")

    def replay_bytes_per_step(self, profile: Training, frame_bytes: int) -> int:
        """0 for an algorithm that does not use the profile's `replay` section."""
        return 0

    def largest_return(self, profile: Training) -> float | None:
        """The bound on what the critic has to predict, if there is one."""
        agent = profile.agent
        is_bounded = agent.clip_rewards and agent.gamma < 1 and not agent.normalises_rewards
        return agent.reward_scale / (1 - agent.gamma) if is_bounded else None

    def findings(self, profile: Training, step: int, recent: Recent) -> Iterator[Finding]:
        return iter(())


class _Feudal(Algorithm):
    def findings(self, profile: Training, step: int, recent: Recent) -> Iterator[Finding]:
        if (spread := recent("goal_spread")) is None or (following := recent("intrinsic_reward")) is None:
            return
        feudal = profile.agent.feudal
        detail = f"their spread is {spread:.4f}, where 0 is one fixed goal and 1 is every direction"
        if spread < MIN_GOAL_SPREAD and step >= profile.patience_steps / 10:
            fix = "rlaunch up PROFILE --set agent.feudal.manager_weight=1 --set agent.feudal.distance_weight=0.1"
            yield Finding("goals", f"constant, which leaves a plain A3C: {detail}", fix)
        else:
            yield Finding("goals", detail)
        detail = f"its intrinsic reward is {following:.2f}, where 0 is chance and 1 is exact"
        if untrained := [key for key in ("manager_weight", "manager_rate") if not getattr(feudal, key)]:
            key = f"agent.feudal.{untrained[0]}"
            yield Finding("manager", f"it is not trained, since {key} is 0", f"rlaunch up PROFILE --set {key}=1")
        elif following >= MIN_INTRINSIC_REWARD:
            yield Finding("manager", f"the worker follows its goals: {detail}")
        elif step >= profile.patience_steps:
            fix = "rlaunch eval RUN --goals constant  # shows what the goals are worth"
            yield Finding("manager", f"the worker does not follow its goals: {detail}", fix)


class _Synchronous(Algorithm):
    def problems(self, profile: Training) -> Iterator[Problem]:
        yield from super().problems(profile)
        yield from _minibatch_problems(profile.agent)


class _Ppo(Algorithm):
    def problems(self, profile: Training) -> Iterator[Problem]:
        return _minibatch_problems(profile.agent)


def _minibatch_problems(agent: "AgentSettings") -> Iterator[Problem]:
    if agent.rollout < agent.ppo.minibatches:
        yield Problem("agent", f"rollout must be at least ppo.minibatches, which is {agent.ppo.minibatches}. Raise it.")


class _Replayed(Algorithm):
    def _burn_in(self, agent: "AgentSettings") -> int:
        return 0

    def _state_bytes(self, agent: "AgentSettings") -> int:
        return 0

    def problems(self, profile: Training) -> Iterator[Problem]:
        yield from super().problems(profile)
        agent, batch = profile.agent, profile.training_env.batch
        for key, exploration in (("agent.r2d2", agent.r2d2), ("agent.dqn", agent.dqn)):
            if key in self.reads and exploration.evaluation_envs >= batch:
                yield Problem(f"{key}.evaluation_envs", f"leaves none to explore. Keep it below {batch}.")
        # Sequences that are still being played must not be overwritten before they are whole.
        least = profile.replay.warm_up + 4 * batch * (agent.rollout + self._burn_in(agent))
        if profile.replay.capacity < least:
            yield Problem("replay.capacity", f"is too small for replay.warm_up and env.batch. Raise it to {least:,}.")

    def replay_bytes_per_step(self, profile: Training, frame_bytes: int) -> int:
        """A frame and its link, and a step's share of its sequences and of their recurrent states."""
        agent = profile.agent
        sequence = 22 * (self._burn_in(agent) + agent.rollout + 1) + self._state_bytes(agent) + 100
        return frame_bytes + 8 + sequence // agent.rollout


class _R2d2(_Replayed):
    def _burn_in(self, agent: "AgentSettings") -> int:
        return agent.r2d2.burn_in

    def _state_bytes(self, agent: "AgentSettings") -> int:
        return 8 * agent.memory_size

    def problems(self, profile: Training) -> Iterator[Problem]:
        yield from super().problems(profile)
        if profile.agent.rollout < 2:
            yield Problem("agent.rollout", "R2D2 needs at least 2 steps.")


class _Standalone(Algorithm):
    def problems(self, profile: Training) -> Iterator[Problem]:
        yield from super().problems(profile)
        if profile.agent.curiosity.variant != "none":
            yield Problem("agent.curiosity.variant", "curiosity cannot join an agent's own update. Set it to none.")

    def largest_return(self, profile: Training) -> float | None:
        return None  # the agent may add rewards of its own, as SAC adds entropy


def _agent(*keys: str) -> tuple[str, ...]:
    return tuple(f"agent.{key}" for key in keys)


_ENCODER = _agent(
    "convolutions", "grid_convolutions", "impala", "keypoints", "global_pool", "dense", "layer_norm", "activation",
    "initial_weights",
)  # fmt: skip
_REWARDS = _agent("clip_rewards", "reward_scale", "normalise_rewards", "scaled_reward_limit", "gamma", "curiosity")
_LEARNS = (*_ENCODER, *_REWARDS, "agent.trace", "optimizer")
_ACTOR_CRITIC = (
    *_LEARNS,
    *_agent("gae_lambda", "entropy_weight", "value_weight", "normalise_advantages", "initial_std"),
)
_ASYNCHRONOUS = ("agent.reduction", "server")
_SYNCHRONOUS = ("learner.precision", "server.host")
_CENTRAL = ("learner", "server.host")

ALGORITHMS: dict[str, Algorithm] = {
    "a3c": Algorithm("rlaunch.algos.a3c:A3C", (*_ACTOR_CRITIC, "agent.memory", *_ASYNCHRONOUS)),
    "feudal": _Feudal("rlaunch.algos.feudal:FeUdal", (*_ACTOR_CRITIC, "agent.memory", "agent.feudal", *_ASYNCHRONOUS)),
    "ppo": _Ppo(
        "rlaunch.algos.ppo:PPO", (*_ACTOR_CRITIC, "agent.memory", "agent.ppo", *_SYNCHRONOUS), "synchronous",
        "sample_loss", normalises_rewards=True,
    ),
    "r2d2": _R2d2(
        "rlaunch.algos.r2d2:R2D2", (*_LEARNS, "agent.memory", "agent.r2d2", "replay", *_CENTRAL), "central",
        acts_on_rewards=True,
    ),
    "sac": _Replayed(
        "rlaunch.algos.sac:SAC", (*_LEARNS, "agent.sac", "replay", *_CENTRAL), "central", normalises_rewards=True
    ),
    "dqn": _Replayed(
        "rlaunch.algos.dqn:DQN", (*_LEARNS, "agent.dqn", "replay", *_CENTRAL), "central", normalises_rewards=True
    ),
    "vtrace": Algorithm(
        "rlaunch.algos.vtrace:VTrace", (*_ACTOR_CRITIC, "agent.memory", "agent.vtrace", *_CENTRAL), "central"
    ),
    "random": Algorithm("rlaunch.algos.agent:RandomAgent", ("server",)),
    "asynchronous": Algorithm("rlaunch.algos.agent:Agent", (*_LEARNS, *_ASYNCHRONOUS), is_base=True),
    "synchronous": _Synchronous(
        "rlaunch.algos.agent:SynchronousAgent", (*_LEARNS, *_SYNCHRONOUS), "synchronous", "sample_loss", is_base=True
    ),
    "standalone": _Standalone(
        "rlaunch.algos.standalone:StandaloneAgent", _LEARNS, "standalone", "update", is_base=True
    ),
}  # fmt: skip
# The keys that not every agent reads.
AGENT_KEYS = tuple(dict.fromkeys(key for algorithm in ALGORITHMS.values() for key in algorithm.reads))
# What a user's class trains as until it has been imported, and in runs that were stored without the answer.
DEFAULT = "asynchronous"


def nearest_parent(agent_class: type) -> str | None:
    """The key of the first class in `ALGORITHMS` that this one inherits from."""
    keys = {algorithm.agent: key for key, algorithm in ALGORITHMS.items()}
    references = (f"{parent.__module__}:{parent.__qualname__}" for parent in agent_class.__mro__)
    return next((keys[reference] for reference in references if reference in keys), None)

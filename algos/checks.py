"""What the launcher and `doctor` check and estimate of an algorithm's settings. No torch here."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.settings import EnvSettings

MIN_GOAL_SPREAD = 0.005
MIN_INTRINSIC_REWARD = 0.1


class ReplayLimits(Protocol):
    @property
    def capacity(self) -> int: ...
    @property
    def warm_up(self) -> int: ...


class Training(Protocol):
    """The parts of a profile that these checks read."""

    @property
    def agent(self) -> AgentSettings: ...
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


def _burn_in(agent: AgentSettings) -> int:
    return agent.r2d2.burn_in if "agent.r2d2" in agent.algorithm.reads else 0


def problems(profile: Training) -> Iterator[Problem]:
    agent, env = profile.agent, profile.training_env
    reads, loop = agent.algorithm.reads, agent.algorithm.loop
    if env.augment == "random" and "agent.ppo" not in reads:
        yield Problem("env.augment", "'random' is part of PPO's network. Use `agent.name: ppo`, or another one.")
    if loop == "synchronous" and agent.rollout < agent.ppo.minibatches:
        yield Problem("agent", f"rollout must be at least ppo.minibatches, which is {agent.ppo.minibatches}. Raise it.")
    if loop == "standalone" and agent.curiosity.variant != "none":
        yield Problem("agent.curiosity.variant", "curiosity cannot join an agent's own update. Set it to none.")
    for key, exploration in (("agent.r2d2", agent.r2d2), ("agent.dqn", agent.dqn)):
        if key in reads and exploration.evaluation_envs >= env.batch:
            yield Problem(f"{key}.evaluation_envs", f"leaves none to explore. Keep it below {env.batch}.")
    if "agent.r2d2" in reads and agent.rollout < 2:
        yield Problem("agent.rollout", "R2D2 needs at least 2 steps.")
    # Sequences that are still being played must not be overwritten before they are whole.
    least = profile.replay.warm_up + 4 * env.batch * (agent.rollout + _burn_in(agent))
    if "replay" in reads and profile.replay.capacity < least:
        yield Problem("replay.capacity", f"is too small for replay.warm_up and env.batch. Raise it to {least:,}.")


def replay_bytes_per_step(agent: AgentSettings, frame_bytes: int, frames: int) -> int:
    """A frame and its link, and a step's share of its sequences and of their recurrent states. 0 without replay."""
    reads = agent.algorithm.reads
    if agent.replays and "agent.replays" in reads:  # rollouts are kept as they were played, with every stack of frames
        return frames * frame_bytes * (agent.rollout + 1) // agent.rollout + 8 * (agent.memory or 0) + 200
    sequence = 22 * (_burn_in(agent) + agent.rollout + 1) + 8 * agent.memory_size * ("agent.memory" in reads) + 100
    return frame_bytes + 8 + sequence // agent.rollout if "replay" in reads else 0


def largest_return(profile: Training) -> float | None:
    """The bound on what the critic has to predict, if there is one. An agent's own update may add rewards."""
    agent = profile.agent
    is_bounded = agent.clip_rewards and not agent.normalises_rewards and agent.algorithm.loop != "standalone"
    return agent.reward_scale / (1 - agent.gamma) if is_bounded and agent.gamma < 1 else None


def findings(profile: Training, step: int, recent: Recent) -> Iterator[Finding]:
    """Whether FeUdal's manager does its part. Other agents do not log these scalars."""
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

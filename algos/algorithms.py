"""What the launcher knows of each algorithm. No torch here: the command line reads these records.

To add an algorithm, write its agent and give it a record in `ALGORITHMS`, which names the keys that it reads.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Algorithm:
    agent: str  # its class, as `module:name`
    reads: tuple[str, ...]  # the keys and sections of a profile that it reads, of those in `AGENT_KEYS`
    loop: str = "asynchronous"  # a key of `rlaunch.launch.agent_programs.LOOPS`
    hook: str = "loss"  # the agent's method that the loop learns through
    is_base: bool = False  # a class to subclass, which `agent.name` cannot name
    normalises_rewards: bool = False  # unless the profile says
    acts_on_rewards: bool = False  # whether its policy gets the last reward, so that its weights depend on the scale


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
_ASYNCHRONOUS = (*_agent("memory", "reduction", "replays", "vtrace"), "replay.capacity", "server")
_SYNCHRONOUS = ("learner.precision", "server.host")
_CENTRAL = ("learner", "server.host")

ALGORITHMS: dict[str, Algorithm] = {
    "a3c": Algorithm("rlaunch.algos.a3c:A3C", (*_ACTOR_CRITIC, *_ASYNCHRONOUS)),
    "feudal": Algorithm("rlaunch.algos.feudal:FeUdal", (*_ACTOR_CRITIC, "agent.feudal", *_ASYNCHRONOUS)),
    "ppo": Algorithm(
        "rlaunch.algos.ppo:PPO", (*_ACTOR_CRITIC, "agent.memory", "agent.ppo", *_SYNCHRONOUS), "synchronous",
        "sample_loss", normalises_rewards=True,
    ),
    "r2d2": Algorithm(
        "rlaunch.algos.r2d2:R2D2", (*_LEARNS, "agent.memory", "agent.r2d2", "replay", *_CENTRAL), "central",
        acts_on_rewards=True,
    ),
    "sac": Algorithm(
        "rlaunch.algos.sac:SAC", (*_LEARNS, "agent.sac", "replay", *_CENTRAL), "central", normalises_rewards=True
    ),
    "dqn": Algorithm(
        "rlaunch.algos.dqn:DQN", (*_LEARNS, "agent.dqn", "replay", *_CENTRAL), "central", normalises_rewards=True
    ),
    "vtrace": Algorithm(
        "rlaunch.algos.vtrace:VTrace", (*_ACTOR_CRITIC, "agent.memory", "agent.vtrace", *_CENTRAL), "central"
    ),
    "random": Algorithm("rlaunch.algos.agent:RandomAgent", ("server",)),
    "asynchronous": Algorithm("rlaunch.algos.agent:Agent", (*_LEARNS, *_ASYNCHRONOUS), is_base=True),
    "synchronous": Algorithm(
        "rlaunch.algos.agent:SynchronousAgent", (*_LEARNS, *_SYNCHRONOUS), "synchronous", "sample_loss", is_base=True
    ),
    "standalone": Algorithm(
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

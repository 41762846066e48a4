"""How much memory a profile needs, and whether this machine has it."""

import psutil

from rlaunch.config.schema import Profile
from rlaunch.envs.families import frame_bytes, identify
from rlaunch.machine.cores import cgroup_limits

MIB, GIB = 2**20, 2**30
# Private memory, a little above what benchmarks/scaling.py measures for the shipped profiles.
SCRIPT_BYTES = 30 * MIB
TORCH_BYTES = 220 * MIB
PROCGEN_BYTES = 480 * MIB
GAME_BYTES = {"doom": 14 * MIB, "mario": 4 * MIB}
OTHER_GAME_BYTES = 2 * MIB


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit for (limit,) in cgroup_limits("memory.max"))])


def bytes_per_process(profile: Profile) -> int:
    """Of a worker or an actor, or of any of the user's own."""
    if not profile.built_in:
        return SCRIPT_BYTES
    env, agent, title = profile.training_env, profile.agent, identify(profile.training_env.id)
    family = title.family if title else ""
    games = SCRIPT_BYTES + env.batch * GAME_BYTES.get(family, OTHER_GAME_BYTES) + PROCGEN_BYTES * (family == "procgen")
    if agent.loop == "central":
        return games
    rollout = env.batch * (agent.rollout + 1) * frame_bytes(env) * env.frames
    return games + TORCH_BYTES + rollout * (2 if agent.loop == "synchronous" else 32)


def replay_bytes_per_step(profile: Profile) -> int:
    """A frame and its link, and a step's share of its sequences and of their recurrent states."""
    agent = profile.agent
    if not profile.built_in or agent.name != "r2d2":
        return 0
    sequence = 22 * (agent.r2d2.burn_in + agent.rollout + 1) + 8 * agent.memory + 100
    return frame_bytes(profile.training_env) + 8 + sequence // agent.rollout


def replay_shortage(profile: Profile) -> tuple[str, int] | None:
    """Where the replay buffer cannot fit: why, and a capacity that would."""
    each, capacity = replay_bytes_per_step(profile), profile.replay.capacity
    if not each:
        return None
    free = max(available_bytes() - 4 * TORCH_BYTES - (profile.workers or 1) * bytes_per_process(profile), 0)
    if each * capacity <= free:
        return None
    problem = f"A replay buffer of {capacity:,} steps takes {each * capacity / GIB:.1f} GiB"
    return f"{problem}, and {free / GIB:.1f} GiB are free beside the processes", int(float(f"{0.8 * free / each:.2g}"))

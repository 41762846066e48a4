"""How much memory a profile needs, and whether this machine has it."""

import psutil

from rlaunch.config.schema import Profile
from rlaunch.launch.agent_programs import TORCH_BYTES
from rlaunch.launch.plan import workload_of
from rlaunch.machine.cores import memory_limits

MIB, GIB = 2**20, 2**30


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *memory_limits()])


def bytes_per_process(profile: Profile) -> int:
    """Of a worker or an actor, or of any of the user's own."""
    return workload_of(profile).bytes_per_process()


def replay_bytes_per_step(profile: Profile) -> int:
    return workload_of(profile).replay_bytes_per_step()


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

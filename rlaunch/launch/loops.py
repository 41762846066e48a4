"""What the launcher knows of each training loop: its processes, and what they need.

To add a loop, write its programs in a folder of `rlaunch.train` and give it a record in `LOOPS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rlaunch.launch.programs import Site

MAX_LEARNER_THREADS = 8


@dataclass(frozen=True)
class Role:
    """A kind of process. Its module's `main` gets the run's path and, for a worker, its index."""

    name: str
    module: str  # within `rlaunch.train`
    # "unused" leaves the caller's GPUs in sight where the run was given none; "hidden" never does.
    gpu: Literal["trains", "unused", "hidden"]
    threads: Callable[[Site], int] = lambda site: 1
    is_busy: bool = True


@dataclass(frozen=True)
class Loop:
    worker: Role  # `workers` of these play the environments
    server: Role | None = None  # holds the weights and listens on the port `ps`; without one, the first worker leads
    # How many times a rollout's observations fit in what a worker needs to learn from it. 0 if it has no network.
    rollout_copies: int = 0
    max_workers: int | None = None

    def worker_names(self, count: int) -> list[str]:
        return [f"{self.worker.name}-{index}" for index in range(count)]

    @property
    def leader(self) -> str:
        return self.server.name if self.server else self.worker_names(1)[0]


def _share_of_cores(site: Site) -> int:
    return max(site.cores // site.workers, 1)


def _spare_cores(site: Site) -> int:
    return min(max((site.cores - site.workers) // site.nodes, 1), MAX_LEARNER_THREADS)


LOOPS: dict[str, Loop] = {
    "asynchronous": Loop(
        Role("worker", "asynchronous.worker", "trains"),
        Role("ps", "asynchronous.server", "unused", is_busy=False),
        rollout_copies=32,
    ),
    "synchronous": Loop(Role("worker", "synchronous.worker", "trains", _share_of_cores), rollout_copies=2),
    "central": Loop(
        Role("actor", "central.actor", "hidden"), Role("learner", "central.learner", "trains", _spare_cores)
    ),
    "standalone": Loop(Role("worker", "standalone.worker", "trains"), rollout_copies=2, max_workers=1),
}

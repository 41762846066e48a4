"""The programs that train a built-in agent, or a user's class, in its algorithm's loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from rlaunch.algos.checks import replay_bytes_per_step
from rlaunch.common.errors import UserError
from rlaunch.config.schema import Profile
from rlaunch.envs.families import family_to_plan_for, frame_bytes, known_spaces, process_bytes
from rlaunch.launch.programs import SCRIPT_BYTES, Program, Site, Spread, Workload
from rlaunch.machine.python import module_argv
from rlaunch.runs.records import Readiness

MAX_DEFAULT_WORKERS = 8
MAX_THREADS = 8
WIDE_LAYER = 512
TIME_TO_SAVE = 30
MIB = 2**20
# The private memory of a process that has imported torch itself, as any may after its supervisor was lost.
TORCH_BYTES = 220 * MIB


@dataclass(frozen=True)
class Role:
    """A kind of process. Its module's `main` gets the run's path and, for a worker, its index."""

    name: str
    module: str
    # "unused" leaves the caller's GPUs in sight where the run was given none; "hidden" never does.
    gpu: Literal["trains", "unused", "hidden"]
    threads: Callable[[Site], int] = lambda site: 1  # for a network that gains from more than one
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
    return site.cores // site.workers


def _spare_cores(site: Site) -> int:
    return (site.cores - site.workers) // site.nodes


LOOPS: dict[str, Loop] = {
    "asynchronous": Loop(
        Role("worker", "rlaunch.train.asynchronous", "trains"),
        Role("ps", "rlaunch.train.asynchronous", "unused", is_busy=False),
        rollout_copies=32,
    ),
    "synchronous": Loop(Role("worker", "rlaunch.train.synchronous", "trains", _share_of_cores), rollout_copies=2),
    "central": Loop(
        Role("actor", "rlaunch.train.actor", "hidden"), Role("learner", "rlaunch.train.central", "trains", _spare_cores)
    ),
    "standalone": Loop(Role("worker", "rlaunch.train.standalone", "trains"), rollout_copies=2, max_workers=1),
}


def _gains_from_threads(profile: Profile) -> bool:
    """Only convolutions over pictures and wide layers take longer than it takes to hand work to a thread."""
    agent, parts = profile.agent, known_spaces(profile.training_env)[0]
    return "image" in (parts or ()) or bool(agent.impala) or max(agent.dense, default=0) >= WIDE_LAYER


class AgentPrograms(Workload):
    reports = True

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._algorithm = profile.agent.algorithm
        self._loop = LOOPS[self._algorithm.loop]

    def default_workers(self, cores: int) -> int:
        return min(cores, self._loop.max_workers or MAX_DEFAULT_WORKERS)

    def port_names(self) -> list[str]:
        return ["ps"] if self._loop.server else []

    def busy_count(self) -> int:
        return self.workers + bool(self._loop.server and self._loop.server.is_busy)

    def gpu_count(self) -> int:
        return int(bool(self.profile.gpus) or self.profile.device == "cuda")

    def bytes_per_process(self) -> int:
        """Of a worker or an actor."""
        env = self.profile.training_env
        rollout = env.batch * (self.profile.agent.rollout + 1) * frame_bytes(env) * env.frames
        copies = self._loop.rollout_copies
        return SCRIPT_BYTES + process_bytes(env) + (TORCH_BYTES + rollout * copies if copies else 0)

    def replay_bytes_per_step(self) -> int:
        env = self.profile.training_env
        return replay_bytes_per_step(self.profile.agent, frame_bytes(env), env.frames)

    def spread(self) -> Spread:
        return Spread(self._loop.worker_names(self.workers), int(self._loop.server is not None))

    def _emulator_modules(self) -> list[str]:
        """Only rlaunch's own: a user's module might start threads or open files that a fork cannot use."""
        family = family_to_plan_for(self.profile.training_env)
        maker = family.make_batch or family.make_game
        return [maker.partition(":")[0]] if isinstance(maker, str) and maker.startswith("rlaunch.") else []

    def _program(self, site: Site, role: Role, name: str, arguments: list[str]) -> Program:
        limits, leads = self.profile.supervision, name == self._loop.leader
        rules = {
            "preloads": [] if self.profile.pdb else [role.module, *self._emulator_modules()],
            "ready": Readiness(heartbeat=True),
            "restart": "on-failure",
            "stall_timeout": limits.stall_timeout,
            "main": leads,
            "stop_timeout": max(limits.stop_timeout, TIME_TO_SAVE * leads),
        }
        argv = module_argv(site.python, role.module, str(site.run.path), *arguments)
        gpus = {"trains": site.training_gpus, "unused": site.no_gpus, "hidden": 0}[role.gpu]
        threads = min(max(role.threads(site), 1), MAX_THREADS) if _gains_from_threads(self.profile) else 1
        # By default OpenMP's threads spin while they wait, and on a busy machine they wait for each other's turn.
        is_shared = (self.profile.threads or threads) > 1 and "OMP_WAIT_POLICY" not in self.profile.environ
        return Program(name, argv, gpus, threads, {"OMP_WAIT_POLICY": "PASSIVE"} if is_shared else {}, rules=rules)

    def programs(self, site: Site) -> Iterator[Program]:
        loop, names = self._loop, self._loop.worker_names(self.workers)
        if loop.max_workers and self.workers > loop.max_workers:
            raise UserError(
                f"The agent '{self.profile.agent.name}' trains in the {self._algorithm.loop} loop, which has at most "
                f"{loop.max_workers} worker(s). Use --workers {loop.max_workers}, and raise env.batch to play more."
            )
        if loop.server:
            yield self._program(site, loop.server, loop.server.name, [])
        for index, name in enumerate(names):
            yield self._program(site, loop.worker, name, [str(index)])

    def companions(self, site: Site) -> Iterator[Program]:
        if self.profile.holdout.episodes and family_to_plan_for(self.profile.training_env).has_levels:
            argv = module_argv(site.python, "rlaunch.play.evaluate", str(site.run.path))
            yield Program("holdout", argv, rules={"after": self.leaders, "restart": "on-failure"})

    def tensorboard(self, site: Site) -> tuple[str, str]:
        return site.python, str(site.run.events)

    @property
    def leaders(self) -> list[str]:
        return [self._loop.leader]

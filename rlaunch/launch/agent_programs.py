"""The programs that train a built-in agent, or a user's class, in its algorithm's loop."""

from collections.abc import Iterator

from rlaunch.algos.algorithms import algorithm_of
from rlaunch.common.errors import UserError
from rlaunch.config.schema import Profile
from rlaunch.envs.families import family_to_plan_for, frame_bytes, process_bytes
from rlaunch.launch.loops import LOOPS, Role
from rlaunch.launch.programs import SCRIPT_BYTES, Program, Site, Spread, Workload
from rlaunch.machine.python import module_argv
from rlaunch.runs.records import Readiness

MAX_DEFAULT_WORKERS = 8
TIME_TO_SAVE = 30
MIB = 2**20
# The private memory of a process that has imported torch itself, as any may after its supervisor was lost.
TORCH_BYTES = 220 * MIB


class AgentPrograms(Workload):
    reports = True

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._algorithm = algorithm_of(profile.agent)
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
        return self._algorithm.replay_bytes_per_step(self.profile, frame_bytes(self.profile.training_env))

    def spread(self) -> Spread:
        return Spread(self._loop.worker_names(self.workers), int(self._loop.server is not None))

    def _emulator_modules(self) -> list[str]:
        """Only rlaunch's own: a user's module might start threads or open files that a fork cannot use."""
        family = family_to_plan_for(self.profile.training_env)
        maker = family.make_batch or family.make_game
        return [maker.partition(":")[0]] if isinstance(maker, str) and maker.startswith("rlaunch.") else []

    def _program(self, site: Site, role: Role, name: str, arguments: list[str]) -> Program:
        limits, leads = self.profile.supervision, name == self._loop.leader
        module = f"rlaunch.train.{role.module}"
        rules = {
            "preloads": [] if self.profile.pdb else [module, *self._emulator_modules()],
            "ready": Readiness(heartbeat=True),
            "restart": "on-failure",
            "stall_timeout": limits.stall_timeout,
            "main": leads,
            "stop_timeout": max(limits.stop_timeout, TIME_TO_SAVE * leads),
        }
        argv = module_argv(site.python, module, str(site.run.path), *arguments)
        gpus = {"trains": site.training_gpus, "unused": site.no_gpus, "hidden": 0}[role.gpu]
        return Program(name, argv, gpus, role.threads(site), rules=rules)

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
            argv = module_argv(site.python, "rlaunch.play.holdout", str(site.run.path))
            yield Program("holdout", argv, rules={"after": self.leaders, "restart": "on-failure"})

    def tensorboard(self, site: Site) -> tuple[str, str]:
        return site.python, str(site.run.events)

    @property
    def leaders(self) -> list[str]:
        return [self._loop.leader]

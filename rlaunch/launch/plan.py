"""A profile becomes a plan: every process with its exact argv, environment, directory and cores."""

import itertools
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config import placeholders
from rlaunch.config.schema import MAX_PROCESSES, ProcessSettings, Profile, Ready
from rlaunch.envs.families import procgen_game
from rlaunch.machine import gpus
from rlaunch.machine.cores import parse_cores, usable_core_count
from rlaunch.machine.python import POST_MORTEM, activated, choose_python, module_argv
from rlaunch.runs.marks import KEEPER_MARK, PROCESS_MARK, RUN_MARK
from rlaunch.runs.records import Manifest, Mode, Process, Readiness
from rlaunch.runs.rundir import RunDir

MAX_DEFAULT_WORKERS = 8
TIME_TO_SAVE = 30
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def caller_environ() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k not in (KEEPER_MARK, PROCESS_MARK, RUN_MARK)}


def resolve(profile: Profile, environ: Mapping[str, str]) -> Profile:
    """Settle what the profile leaves to the machine or to chance, so that a resume repeats it."""
    cores = usable_core_count(parse_cores(profile.cpus))
    return replace(
        profile,
        workers=profile.workers or (min(cores, MAX_DEFAULT_WORKERS) if profile.built_in else 1),
        seed=int.from_bytes(os.urandom(3)) if profile.seed is None else profile.seed,
        python=choose_python(profile.python, environ),
    )


def wants_tensorboard(profile: Profile) -> bool:
    if profile.tensorboard is None:
        return (profile.built_in or profile.metrics is not None) and "tb" not in profile.processes
    return profile.tensorboard and "tb" not in profile.processes


def port_names(profile: Profile) -> list[str]:
    has_server = profile.built_in and profile.agent.loop != "synchronous"
    names = ["ps"] if has_server else placeholders.port_names(profile)
    return list(dict.fromkeys([*names, *profile.ports, *["tb"] * wants_tensorboard(profile)]))


def busy_count(profile: Profile) -> int:
    """How many processes each keep a core busy."""
    workers = profile.workers or 1
    if profile.built_in:
        return workers + (profile.agent.loop == "central")
    return sum(p.instances(workers) for p in profile.processes.values() if not p.optional)


def _with_post_mortem(argv: list[str]) -> list[str]:
    """Insert the debugger after the interpreter's own options."""
    position = 1
    while position < len(argv) and argv[position].startswith("-") and argv[position] not in ("-m", "-c"):
        position += 2 if argv[position] in ("-W", "-X") else 1
    return [*argv[:position], POST_MORTEM, *argv[position:]] if position < len(argv) else argv


@dataclass
class Planner:
    """Plans a resolved profile. `manifest` gives the run's identity, ports and folder of origin."""

    profile: Profile
    run: RunDir
    manifest: Manifest
    caller: Mapping[str, str]
    notices: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        assert self.profile.python and self.profile.workers, "the profile must be resolved"
        self.python, self.workers = self.profile.python, self.profile.workers
        self.mode: Mode = self.manifest.mode
        self.cores = parse_cores(self.profile.cpus)
        self.core_count = self.manifest.cores or usable_core_count(self.cores)
        self._node_count = len(self.manifest.nodes) or 1
        self.nodes = dict(self._placement())
        hosts = {name: placeholders.host_process(self.profile, name) for name in placeholders.host_names(self.profile)}
        self.pinned = set(hosts.values())
        self.values = {
            "workers": str(self.workers),
            "run_dir": str(self.run.path),
            "run_name": self.manifest.name,
            "seed": str(self.profile.seed),
            "steps": str(self.profile.steps),
            "env_id": self.profile.env.id if self.profile.env else "",
            "python": self.python,
            **{f"port.{name}": str(port) for name, port in self.manifest.ports.items()},
            **{f"host.{name}": self._address(name, process) for name, process in hosts.items()},
            **{f"vars.{name}": value for name, value in self.profile.vars.items()},
        }
        self.base = placeholders.overlay(self.caller, self.profile.environ, self.values)
        self.pool = None if self.profile.gpus is None else gpus.select_gpus(self.profile.gpus, self.base)
        self._gpu_turn = itertools.count()

    def _placement(self) -> Iterator[tuple[str, int]]:
        """Counted processes are dealt out, starting beyond the first node if others are there. The rest stay there."""
        if self.profile.built_in:
            loop = self.profile.agent.loop
            spread = [f"{'actor' if loop == 'central' else 'worker'}-{index}" for index in range(self.workers)]
            first = int(loop != "synchronous")
        else:
            counted = [name for name, settings in self.profile.processes.items() if settings.count is not None]
            spread = [instance for name in counted for instance in self._instances(name)]
            first = int(len(counted) < len(self.profile.processes))
        return ((name, index % self._node_count) for index, name in enumerate(spread, first))

    def _address(self, name: str, process: str | None) -> str:
        if process not in self.nodes and process not in self.profile.processes:
            raise UserError(f"{{host.{name}}} names a process that this run does not have. Raise its count.")
        return self.manifest.nodes[self.nodes.get(process, 0)].address if self._node_count > 1 else "127.0.0.1"

    def plan(self) -> list[Process]:
        programs = list(self._built_in() if self.profile.built_in else self._scripts())
        processes = [*programs, *self._helpers()]
        for name, count in Counter(process.name.casefold() for process in processes).items():
            if count > 1:
                raise UserError(f"Two processes would be named '{name}'. Rename one under `processes`.")
        if self.workers > self.core_count:
            self.notices.append(f"{self.workers} workers share {self.core_count} core(s), so they will take turns.")
        return processes

    @cached_property
    def _assignable_gpus(self) -> list[str]:
        return gpus.visible_gpus(self.base) if self.pool is None else self.pool

    def _take_gpus(self, count: int) -> list[str]:
        """The next `count` GPUs in turn. More processes than GPUs share them."""
        pool = self._assignable_gpus if count else []
        notice = f"A process asks for {count} GPU(s) and {len(pool)} can be seen, so it starts with those."
        if count > len(pool) and notice not in self.notices:
            self.notices.append(notice)
        return [pool[next(self._gpu_turn) % len(pool)] for _ in range(min(count, len(pool)))]

    def _process(
        self,
        name: str,
        argv: list[str],
        *,
        gpu_count: int | None,
        own_mask: bool = False,
        threads: int = 1,
        environ: Mapping[str, str] | None = None,
        cwd: str | None = None,
        **rules: Any,
    ) -> Process:
        env = activated(self.python, self.base if environ is None else environ)
        for variable in THREAD_VARIABLES:
            env[variable] = str(self.profile.threads or env.get(variable, env.get("OMP_NUM_THREADS", threads)))
        devices = None if own_mask else self.pool
        if self.mode == "slurm":
            rules["gpus"], devices = gpu_count, [] if gpu_count == 0 else None
        elif gpu_count is not None:
            devices = self._take_gpus(gpu_count)
        if devices is not None:
            if devices and gpus.MASK not in self.base:
                env.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number them as nvidia-smi does
            env[gpus.MASK] = ",".join(devices)
        if rules.get("stall_timeout"):
            env["PYTHONFAULTHANDLER"] = "1"
        env |= {RUN_MARK: self.manifest.id, PROCESS_MARK: name}

        folder = os.path.expanduser(cwd or placeholders.fill(self.profile.cwd or ".", self.values))
        folder = os.path.normpath(os.path.join(self.manifest.cwd, folder))
        if not os.path.isdir(folder) and not folder.startswith(str(self.run.path)) and not rules.get("after"):
            raise UserError(f"{name} would start in {folder}, which is not a folder. Make it, or correct `cwd`.")
        if "PWD" in env and folder != self.manifest.cwd:
            env["PWD"] = folder
        if self.profile.pdb and argv[0] == self.python and not rules.get("optional"):
            argv = _with_post_mortem(argv)
        limits = self.profile.supervision
        rules.setdefault("stop_timeout", limits.stop_timeout)
        return Process(
            name, argv, env, folder, self.cores,
            max_restarts=limits.max_restarts, healthy_after=limits.healthy_after, **rules,
        )  # fmt: skip

    @property
    def _no_gpu(self) -> int | None:
        """Without --gpus, the caller's mask passes through even to processes that use none."""
        return None if self.pool is None and self.mode != "slurm" else 0

    @property
    def _trains_on_gpu(self) -> bool:
        if self.mode == "slurm":
            return self.profile.device != "cpu"
        return bool(self.pool or (self.profile.device == "cuda" and self._assignable_gpus))

    @property
    def _leader(self) -> str:
        return {"asynchronous": "ps", "synchronous": "worker-0", "central": "learner"}[self.profile.agent.loop]

    def _trainer(self, name: str, module: str, *arguments: object, **rules: Any) -> Process:
        limits, leads = self.profile.supervision, name == self._leader
        argv = module_argv(self.python, f"rlaunch.train.{module}", str(self.run.path), *map(str, arguments))
        return self._process(
            name, argv, ready=Readiness(heartbeat=True), restart="on-failure", stall_timeout=limits.stall_timeout,
            main=leads, stop_timeout=max(limits.stop_timeout, TIME_TO_SAVE * leads), **rules,
        )  # fmt: skip

    def _built_in(self) -> Iterator[Process]:
        loop, one_gpu = self.profile.agent.loop, 1 if self._trains_on_gpu else self._no_gpu
        if loop == "asynchronous":
            yield self._trainer("ps", "asynchronous.server", gpu_count=self._no_gpu)
        elif loop == "central":
            spare_cores = (self.core_count - self.workers) // self._node_count
            yield self._trainer("learner", "central.learner", gpu_count=one_gpu, threads=min(max(spare_cores, 1), 8))
        for index in range(self.workers):
            if loop == "central":
                yield self._trainer(f"actor-{index}", "central.actor", index, gpu_count=0)
            elif loop == "synchronous":
                threads = max(self.core_count // self.workers, 1)
                yield self._trainer(f"worker-{index}", "synchronous.worker", index, gpu_count=one_gpu, threads=threads)
            else:
                # Surplus workers load later, so that they do not hold up the first step.
                after = ["ps", "worker-0"] if index >= self.core_count else []
                yield self._trainer(f"worker-{index}", "asynchronous.worker", index, gpu_count=one_gpu, after=after)

    def _instances(self, name: str) -> list[str]:
        settings = self.profile.processes[name]
        return [name] if settings.count is None else [f"{name}-{i}" for i in range(settings.instances(self.workers))]

    def _readiness(self, ready: Ready | None, values: Mapping[str, str]) -> Readiness:
        if ready is None:
            return Readiness()
        port = (self.manifest.ports.get(ready.port) or int(ready.port)) if ready.port else None
        output, file = (text and placeholders.fill(text, values) for text in (ready.output, ready.file))
        return Readiness(port, output, file, ready.exit, timeout=ready.timeout)

    def _script(self, name: str, index: int, settings: ProcessSettings, threads: int) -> Process:
        values = {**self.values, "index": str(index)}
        argv = [placeholders.fill(word, values) for word in placeholders.split_command(settings.command)]
        argv[0] = self.python if argv[0] in ("python", "python3") else os.path.expanduser(argv[0])
        environ = placeholders.overlay(self.caller, self.profile.environ | settings.environ, values)
        return self._process(
            name,
            argv,
            gpu_count=settings.gpus,
            own_mask=gpus.MASK in settings.environ,
            threads=threads,
            environ=environ,
            cwd=placeholders.fill(settings.cwd or self.profile.cwd or ".", values),
            after=[instance for other in settings.after for instance in self._instances(other)],
            ready=self._readiness(settings.ready, values),
            restart=settings.restart,
            stall_timeout=settings.stall_timeout,
            stop_signal=settings.stop_signal,
            main=settings.main,
            optional=settings.optional,
        )

    def _scripts(self) -> Iterator[Process]:
        total = sum(len(self._instances(name)) for name in self.profile.processes)
        if total > MAX_PROCESSES:
            raise UserError(f"This profile makes {total} processes, and the limit is {MAX_PROCESSES}. Use fewer.")
        for name, settings in self.profile.processes.items():
            for index, instance in enumerate(self._instances(name)):
                yield self._script(instance, index, settings, threads=max(1, self.core_count // total))

    def _helpers(self) -> Iterator[Process]:
        profile = self.profile
        rules: dict[str, Any] = {"gpu_count": self._no_gpu, "optional": True, "stop_timeout": 2}
        if wants_tensorboard(profile):
            port = self.manifest.ports["tb"]
            argv = [self.python if profile.built_in else sys.executable, "-P", "-m", "tensorboard.main"]
            argv += ["--logdir", str(self.run.events if profile.built_in else self.run.path)]
            argv += ["--host", profile.tensorboard_host, "--port", str(port)]
            # The fast loader is a second process, with a port of its own.
            argv += ["--load_fast", "false"]
            after = [self._leader] if profile.built_in else []
            ready = Readiness(port=port, timeout=120)
            yield self._process("tb", argv, after=after, ready=ready, restart="on-failure", **rules)
        if profile.built_in and profile.holdout.episodes and procgen_game(profile.training_env.id):
            argv = module_argv(self.python, "rlaunch.play.holdout", str(self.run.path))
            yield self._process("holdout", argv, after=[self._leader], restart="on-failure", **rules)
        wants_htop = (profile.built_in if profile.htop is None else profile.htop) and "htop" not in profile.processes
        htop = shutil.which("htop", path=self.caller.get("PATH"))
        if self.mode != "tmux":
            if profile.visualise:
                self.notices.append(f"--visualise needs tmux. Use `rlaunch watch {self.manifest.name}` instead.")
            return
        if wants_htop and htop:
            yield self._process("htop", [htop, "--delay=30"], full_screen=True, **rules)
        elif wants_htop:
            self.notices.append("htop is not installed, so the run has no htop window.")
        if profile.visualise:
            argv = module_argv(self.python, "rlaunch.play.watch", str(self.run.path), "{}")
            yield self._process("watch", argv, after=[self._leader], full_screen=True, **rules)

"""A profile becomes a plan: every process with its exact argv, environment, directory and cores."""

import itertools
import os
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config import placeholders
from rlaunch.config.agent_keys import with_task_defaults
from rlaunch.config.schema import ProcessSettings, Profile
from rlaunch.curves.discovery import with_hook, without_hook
from rlaunch.launch.agent_programs import AgentPrograms
from rlaunch.launch.executors import executor_for
from rlaunch.launch.programs import Program, ScriptPrograms, Site, Workload, folder_of, own_python
from rlaunch.launch.snapshot import record
from rlaunch.launch.snapshot.listing import folder_with
from rlaunch.machine import gpus
from rlaunch.machine.conda import with_conda
from rlaunch.machine.cores import parse_cores, usable_core_count
from rlaunch.machine.python import POST_MORTEM, activated, choose_python, describe, own_module_argv
from rlaunch.runs.liveness import KEEPER_MARK, PROCESS_MARK, RUN_MARK
from rlaunch.runs.records import Manifest, Process, Readiness
from rlaunch.runs.rundir import RunDir

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def caller_environ() -> dict[str, str]:
    return {k: v for k, v in without_hook(os.environ).items() if k not in (KEEPER_MARK, PROCESS_MARK, RUN_MARK)}


def workload_of(profile: Profile) -> Workload:
    return AgentPrograms(profile) if profile.built_in else ScriptPrograms(profile)


def resolve(profile: Profile, environ: Mapping[str, str], cwd: str = "") -> Profile:
    """Settle what the profile leaves to the machine or to chance, so that a resume repeats it."""
    cores = usable_core_count(parse_cores(profile.cpus))
    return replace(
        with_task_defaults(profile),
        workers=profile.workers or workload_of(profile).default_workers(cores),
        seed=int.from_bytes(os.urandom(3)) if profile.seed is None else profile.seed,
        python=choose_python(profile.python, environ, cwd),
    )


def _source_folders(python: str, command: record.Command, environ: Mapping[str, str]) -> list[str]:
    """Where the interpreters that a command may start would import from."""
    pythons, folders = [python], []
    is_wrapped = command.words[0] not in ("python", "python3", "{python}", python)
    if is_wrapped and (project := folder_with(["pyproject.toml"], os.path.realpath(command.folder))):
        # A wrapper such as `uv run` uses the project's own environment, and may have yet to install the project there.
        own = os.path.join(project, environ.get("UV_PROJECT_ENVIRONMENT", ".venv"), "bin", "python")
        uses_uv = re.search(r"\buv ", " ".join(command.words)) or os.path.exists(os.path.join(project, "uv.lock"))
        if os.path.exists(own):
            pythons.append(own)
        if uses_uv and b"[build-system]" in Path(project, "pyproject.toml").read_bytes():
            folders = [os.path.join(project, "src") if os.path.isdir(os.path.join(project, "src")) else project]
    return [*(f for one in pythons for f in describe(one, environ, command.folder).source_folders()), *folders]


def snapshot_of(profiles: Sequence[Profile], cwd: str, environ: Mapping[str, str]) -> record.Snapshot | None:
    """Today's code of these runs. None where they run none of the user's, as a built-in agent on a known task does."""
    commands, importable = list[record.Command](), dict[tuple[str, ...], list[str]]()
    for profile in profiles:
        values = {"index": "0", "seed": str(profile.seed)} | {f"vars.{k}": v for k, v in profile.vars.items()}
        shared = placeholders.overlay(environ, profile.environ, values)
        python = choose_python(profile.python, environ, cwd)
        own = [process for process in profile.processes.values() if not process.optional]
        for process in own or [ProcessSettings(tuple(workload_of(profile).code_words()))]:
            folder = folder_of(profile, process.cwd, values, cwd)
            words = placeholders.fill_command(placeholders.split_command(process.command), values)
            command = record.Command(folder if os.path.isdir(folder) else cwd, words)
            if words and command not in commands:
                commands.append(command)
                env = placeholders.overlay(shared, process.environ, values)
                chosen = own_python(profile, process, values, cwd, environ) or python
                if (key := (chosen, command.folder, words[0], env.get("PYTHONPATH", ""))) not in importable:
                    importable[key] = _source_folders(chosen, command, env)
    folders = dict.fromkeys(folder for some in importable.values() for folder in some)
    return record.take(cwd, commands, list(folders), environ.get("PATH"))


def wants_tensorboard(profile: Profile) -> bool:
    if profile.tensorboard is None:
        is_useful = workload_of(profile).reports or (profile.metrics is not None and bool(find_spec("tensorboard")))
        return is_useful and "tb" not in profile.processes
    return profile.tensorboard and "tb" not in profile.processes


def port_names(profile: Profile) -> list[str]:
    names = workload_of(profile).port_names()
    return list(dict.fromkeys([*names, *profile.ports, *["tb"] * wants_tensorboard(profile)]))


def busy_count(profile: Profile) -> int:
    """How many processes each keep a core busy."""
    return workload_of(profile).busy_count()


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
        self._executor = executor_for(self.manifest.mode)
        self.cores = parse_cores(self.profile.cpus)
        self.core_count = self.manifest.cores or usable_core_count(self.cores)
        self._node_count = len(self.manifest.nodes) or 1
        self._workload = workload_of(self.profile)
        spread, first_node = self._workload.spread()
        self.nodes = {name: index % self._node_count for index, name in enumerate(spread, first_node)}
        hosts = {name: placeholders.host_process(self.profile, name) for name in placeholders.host_names(self.profile)}
        self.pinned = set(hosts.values())
        self.values = {
            "workers": str(self.workers),
            "run_dir": str(self.run.output),
            "run_name": self.manifest.name,
            "seed": str(self.profile.seed),
            "steps": str(self.profile.steps),
            "env_id": self.profile.env.id if self.profile.env else "",
            "python": self.python,
            "gpus": placeholders.UNDEALT_GPUS,
            "after.run_dir": self.manifest.after_dir or "",
            **{f"port.{name}": str(port) for name, port in self.manifest.ports.items()},
            **{f"host.{name}": self._address(name, process) for name, process in hosts.items()},
            **{f"vars.{name}": value for name, value in self.profile.vars.items()},
        }
        self.callers = {self.python: with_conda(self.python, self.caller)}  # by the interpreter that is activated
        self.base = placeholders.overlay(self.callers[self.python], self.profile.environ, self.values)
        self.pool = None if self.profile.gpus is None else gpus.select_gpus(self.profile.gpus, self.base)
        self._gpu_turn = itertools.count()

    def _address(self, name: str, process: str | None) -> str:
        if process not in self.nodes and process not in self.profile.processes:
            raise UserError(f"{{host.{name}}} names a process that this run does not have. Raise its count.")
        return self.manifest.nodes[self.nodes.get(process, 0)].address if self._node_count > 1 else "127.0.0.1"

    def plan(self) -> list[Process]:
        used = (name for one in self.profile.processes.values() for name in placeholders.used_by(self.profile, one))
        if self.manifest.after_dir is None and "after.run_dir" in used:
            raise UserError("{after.run_dir} has no value. Name the run that this one follows with --after RUN.")
        site = self._site()
        self.notices += placeholders.environ_warnings(self.profile, self.caller)
        processes = [self._process(program) for program in self._workload.programs(site)]
        processes += [self._helper(program) for program in self._helpers(site)]
        for name, count in Counter(process.name.casefold() for process in processes).items():
            if count > 1:
                raise UserError(f"Two processes would be named '{name}'. Rename one under `processes`.")
        if self.workers > self.core_count:
            self.notices.append(f"{self.workers} workers share {self.core_count} core(s), so they will take turns.")
        return processes

    @cached_property
    def _assignable_gpus(self) -> list[str] | None:
        return gpus.known_gpus(self.base) if self.pool is None else self.pool

    def _take_gpus(self, count: int) -> list[str] | None:
        """The next `count` GPUs in turn. More processes than GPUs share them. None leaves the choice to CUDA."""
        if (pool := self._assignable_gpus if count else []) is None:
            return None
        notice = f"A process asks for {count} GPU(s) and {len(pool)} can be seen, so it starts with those."
        if count > len(pool) and notice not in self.notices:
            self.notices.append(notice)
        return [pool[next(self._gpu_turn) % len(pool)] for _ in range(min(count, len(pool)))]

    def _environ(self, program: Program, values: Mapping[str, str], devices: list[str] | None) -> dict[str, str]:
        python = program.python or self.python
        if python not in self.callers:
            self.callers[python] = with_conda(python, self.caller)

        def laid_over(beneath: Mapping[str, str]) -> dict[str, str]:
            shared = placeholders.overlay({**self.callers[python], **beneath}, self.profile.environ, values)
            return placeholders.overlay({**shared, **beneath}, program.environ, values)

        dealt = env = laid_over({})
        if not self._executor.on_cluster or devices is not None:
            dealt = gpus.with_mask(env, devices)
        if devices is not None or self._executor.on_cluster:  # a variable may be built from the mask
            env = laid_over({gpus.MASK: dealt[gpus.MASK] if devices is not None else placeholders.UNDEALT_GPUS})
            env.pop(gpus.MASK, None)
        env = activated(python, env | {name: dealt[name] for name in (gpus.MASK, gpus.ORDER) if name in dealt})
        if python == sys.executable != program.argv[0] and "VIRTUAL_ENV" not in {**self.base, **program.environ}:
            env.pop("VIRTUAL_ENV", None)  # uv and Poetry would take rlaunch's own environment for the project's
        for variable in THREAD_VARIABLES:
            env[variable] = str(self.profile.threads or env.get(variable, env.get("OMP_NUM_THREADS", program.threads)))
        return env

    def _process(self, program: Program) -> Process:
        name, argv, gpu_count, rules = program.name, program.argv, program.gpus, dict(program.rules)
        values = {**self.values, **program.values}
        devices = None if gpus.MASK in program.environ else self.pool
        if self._executor.on_cluster:
            rules["gpus"], devices = gpu_count, [] if gpu_count == 0 else None
        elif gpu_count is not None:
            devices = self._take_gpus(gpu_count)
        env = self._environ(program, values, devices)
        if rules.get("stall_timeout"):
            env["PYTHONFAULTHANDLER"] = "1"
        if program.writes_events:
            env = with_hook(env, self.run)
        env |= {RUN_MARK: self.manifest.id, PROCESS_MARK: name}

        folder = folder_of(self.profile, program.cwd, values, self.manifest.cwd)
        is_made_later = folder.startswith(str(self.run.path)) or rules.get("after") or self.manifest.after
        if not os.path.isdir(folder) and not is_made_later and not self.manifest.frozen_code:
            raise UserError(f"{name} would start in {folder}, which is not a folder. Make it, or correct `cwd`.")
        if "PWD" in env and folder != self.manifest.cwd:
            env["PWD"] = folder
        if self.profile.pdb and argv[0] == (program.python or self.python) and not rules.get("optional"):
            argv = _with_post_mortem(argv)
        limits = self.profile.supervision
        rules.setdefault("stop_timeout", limits.stop_timeout)
        process = Process(
            name, argv, env, folder, self.cores,
            max_restarts=limits.max_restarts, healthy_after=limits.healthy_after, **rules,
        )  # fmt: skip
        if self._executor.on_cluster or placeholders.UNDEALT_GPUS not in repr(process):
            return process
        return placeholders.with_gpus(process, ",".join(gpus.visible_gpus(env)))

    @property
    def _no_gpu(self) -> int | None:
        """Without --gpus, the caller's mask passes through even to processes that use none."""
        return None if self.pool is None and not self._executor.on_cluster else 0

    @property
    def _trains_on_gpu(self) -> bool:
        if self._executor.on_cluster:
            return self.profile.device != "cpu"
        return bool(self.pool or (self.profile.device == "cuda" and self._assignable_gpus != []))

    def _site(self) -> Site:
        return Site(
            run=self.run,
            python=self.python,
            workers=self.workers,
            cores=self.core_count,
            nodes=self._node_count,
            ports=self.manifest.ports,
            values=self.values,
            training_gpus=1 if self._trains_on_gpu else self._no_gpu,
            no_gpus=self._no_gpu,
            cwd=self.manifest.cwd,
            environ=self.caller,
        )

    def _helper(self, program: Program) -> Process:
        """A run does not depend on its helpers, and gives them no GPU."""
        rules = {"optional": True, "stop_timeout": 2, **program.rules}
        return self._process(Program(program.name, program.argv, self._no_gpu, rules=rules))

    def _helpers(self, site: Site) -> Iterator[Program]:
        profile, workload = self.profile, self._workload
        if wants_tensorboard(profile):
            (python, folder), port = workload.tensorboard(site), self.manifest.ports["tb"]
            if not workload.reports and not find_spec("tensorboard"):
                raise UserError(f"TensorBoard is not installed. Run: {shlex.quote(python)} -m pip install tensorboard")
            argv = [python, "-P", "-m", "tensorboard.main", "--logdir", folder]
            argv += ["--host", profile.tensorboard_host, "--port", str(port)]
            # The fast loader is a second process, with a port of its own.
            argv += ["--load_fast", "false"]
            ready = Readiness(port=port, timeout=120)
            yield Program("tb", argv, rules={"after": workload.leaders, "ready": ready, "restart": "on-failure"})
        yield from workload.companions(site)
        wants_htop = (workload.reports if profile.htop is None else profile.htop) and "htop" not in profile.processes
        htop = shutil.which("htop", path=self.caller.get("PATH"))
        if not self._executor.has_panes:
            if profile.visualise:
                self.notices.append(f"--visualise needs tmux. Use `rlaunch watch {self.manifest.name}` instead.")
            return
        if wants_htop and htop:
            yield Program("htop", [htop, "--delay=30"], rules={"full_screen": True})
        elif wants_htop:
            self.notices.append("htop is not installed, so the run has no htop window.")
        if profile.visualise:
            argv = own_module_argv("rlaunch", "watch", str(self.run.path))
            yield Program("watch", argv, rules={"after": workload.leaders, "full_screen": True})

"""What a profile asks the planner to run: the interface of a workload, and that of the user's own scripts."""

import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlaunch.common.errors import UserError
from rlaunch.config import placeholders
from rlaunch.config.command import subject_of
from rlaunch.config.schema import MAX_PROCESSES, Environ, HealthSettings, ProcessSettings, Profile, Ready
from rlaunch.machine.python import choose_python, python_beside
from rlaunch.runs.records import Health, Readiness
from rlaunch.runs.rundir import RunDir

# Private memory of a Python process that has imported nothing heavy.
SCRIPT_BYTES = 30 * 2**20


@dataclass(frozen=True)
class Site:
    """What the planner has settled before it asks for the programs."""

    run: RunDir
    python: str
    workers: int
    cores: int
    nodes: int
    ports: Mapping[str, int]
    values: Mapping[str, str]  # of the placeholders
    training_gpus: int | None  # `Program.gpus` for a process that uses a GPU if the run has one
    no_gpus: int | None  # `Program.gpus` for a process that uses none
    cwd: str = ""  # the caller's
    environ: Mapping[str, str] = field(default_factory=dict)  # the caller's


@dataclass(frozen=True)
class Program:
    """One process, before the planner has given it an environment, a folder and GPUs."""

    name: str
    argv: list[str]
    gpus: int | None = None  # None lets it see all of the run's
    threads: int = 1
    environ: Environ = field(default_factory=dict)  # laid over the profile's
    values: Mapping[str, str] = field(default_factory=dict)  # placeholders of its own
    cwd: str | None = None
    rules: Mapping[str, Any] = field(default_factory=dict)  # fields of `Process`
    writes_events: bool = False  # wherever it likes, so that they must be found
    python: str | None = None  # its own, if it is not the run's


class Spread(NamedTuple):
    """The processes that are dealt out over the nodes. The others stay on the first node."""

    names: list[str]
    first_node: int


class Workload(ABC):
    """The programs of one profile: a built-in agent's, or the user's own."""

    # Whether the programs report to the run directory themselves, so that TensorBoard and htop start by default.
    reports: bool

    def __init__(self, profile: Profile) -> None:
        self.profile, self.workers = profile, profile.workers or 1

    @abstractmethod
    def default_workers(self, cores: int) -> int: ...

    @abstractmethod
    def port_names(self) -> list[str]: ...

    @abstractmethod
    def busy_count(self) -> int:
        """How many processes each keep a core busy."""

    @abstractmethod
    def gpu_count(self) -> int:
        """How many GPUs a run should have to itself."""

    @abstractmethod
    def bytes_per_process(self) -> int: ...

    def replay_bytes_per_step(self) -> int:
        return 0

    @abstractmethod
    def spread(self) -> Spread: ...

    @abstractmethod
    def programs(self, site: Site) -> Iterator[Program]: ...

    def companions(self, site: Site) -> Iterator[Program]:
        """Optional programs that go with these."""
        return iter(())

    @abstractmethod
    def tensorboard(self, site: Site) -> tuple[str, str]:
        """The interpreter that runs TensorBoard, and the folder that it shows."""

    def code_words(self) -> list[str]:
        """The words of the profile that may name the user's own files or modules."""
        profile = self.profile
        references = re.findall(r"([A-Za-z_][\w.]*):[A-Za-z_]", f"{profile.agent.name} {profile.env}")
        return [word for module in references for word in ("-m", module)]

    def task(self) -> str | None:
        """What the run works on, in a word."""
        return self.profile.env.id if self.profile.env else None

    @property
    def leaders(self) -> list[str]:
        """The processes that must be ready before there is anything to look at."""
        return []


def folder_of(profile: Profile, own: str | None, values: Mapping[str, str], cwd: str) -> str:
    """Where a process starts whose `cwd` is `own`."""
    return os.path.normpath(os.path.join(cwd, os.path.expanduser(placeholders.fill(own or profile.cwd or ".", values))))


def own_python(
    profile: Profile, process: ProcessSettings, values: Mapping[str, str], cwd: str, environ: Mapping[str, str]
) -> str | None:
    """The one that it names, or that of the environment which its program lies in."""
    if process.python:
        return choose_python(placeholders.fill(process.python, values), environ, cwd)
    program = os.path.expanduser(placeholders.fill(placeholders.split_command(process.command)[0], values))
    return (
        python_beside(os.path.join(folder_of(profile, process.cwd, values, cwd), program)) if "/" in program else None
    )


def _argv(command: str | tuple[str, ...], values: Mapping[str, str]) -> list[str]:
    program, *arguments = placeholders.fill_command(placeholders.split_command(command), values) or [""]
    return [values["python"] if program in ("python", "python3") else os.path.expanduser(program), *arguments]


def _readiness(ready: Ready | None, ports: Mapping[str, int], values: Mapping[str, str]) -> Readiness:
    if ready is None:
        return Readiness()
    name, output, file, http = (
        t and placeholders.fill(t, values) for t in (ready.port, ready.output, ready.file, ready.http)
    )
    port = (ports.get(name) or int(name)) if name else None
    command = _argv(ready.command, values) if ready.command else None
    return Readiness(port, output, file, ready.exit, timeout=ready.timeout, http=http, command=command)


def _health(health: HealthSettings | None, values: Mapping[str, str]) -> Health | None:
    if health is None:
        return None
    command = _argv(health.command, values) if health.command else None
    return Health(health.http and placeholders.fill(health.http, values), command, health.every)


class ScriptPrograms(Workload):
    reports = False

    def default_workers(self, cores: int) -> int:
        return 1

    def port_names(self) -> list[str]:
        return placeholders.port_names(self.profile)

    @property
    def _needed(self) -> list[ProcessSettings]:
        return [settings for settings in self.profile.processes.values() if not settings.optional]

    def busy_count(self) -> int:
        return sum(settings.instances(self.workers) for settings in self._needed)

    def gpu_count(self) -> int:
        wanted = sum((settings.gpus or 0) * settings.instances(self.workers) for settings in self._needed)
        return wanted or int(bool(self.profile.gpus))

    def bytes_per_process(self) -> int:
        return SCRIPT_BYTES

    def _instances(self, name: str) -> list[str]:
        settings = self.profile.processes[name]
        return [name] if settings.count is None else [f"{name}-{i}" for i in range(settings.instances(self.workers))]

    def spread(self) -> Spread:
        counted = [name for name, settings in self.profile.processes.items() if settings.count is not None]
        names = [instance for name in counted for instance in self._instances(name)]
        return Spread(names, int(len(counted) < len(self.profile.processes)))

    def _program(self, site: Site, name: str, index: int, settings: ProcessSettings, threads: int) -> Program:
        values = {**site.values, "index": str(index)}
        python = own_python(self.profile, settings, values, site.cwd, site.environ)
        own_values = {"index": str(index), "python": python or site.python}
        values |= own_values
        rules = {
            "after": [instance for other in settings.after for instance in self._instances(other)],
            "ready": _readiness(settings.ready, site.ports, values),
            "health": _health(settings.health, values),
            "restart": settings.restart,
            "stall_timeout": settings.stall_timeout,
            "stop_signal": settings.stop_signal,
            "independent": settings.independent,
            "main": settings.main,
            "optional": settings.optional,
        }
        argv = _argv(settings.command, values)
        return Program(
            name, argv, settings.gpus, threads, settings.environ, own_values, settings.cwd, rules, True, python
        )

    def programs(self, site: Site) -> Iterator[Program]:
        total = sum(len(self._instances(name)) for name in self.profile.processes)
        if total > MAX_PROCESSES:
            raise UserError(f"This profile makes {total} processes, and the limit is {MAX_PROCESSES}. Use fewer.")
        for name, settings in self.profile.processes.items():
            for index, instance in enumerate(self._instances(name)):
                yield self._program(site, instance, index, settings, threads=max(1, site.cores // total))

    def code_words(self) -> list[str]:
        commands = (placeholders.split_command(settings.command) for settings in self._needed)
        return [word for command in commands for word in command]

    def task(self) -> str | None:
        if self.profile.env:
            return self.profile.env.id
        return subject_of(self.code_words())

    def tensorboard(self, site: Site) -> tuple[str, str]:
        return sys.executable, str(site.run.path)

"""What a profile asks the planner to run, in terms that do not depend on whose programs they are."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlaunch.config.schema import Environ, Profile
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

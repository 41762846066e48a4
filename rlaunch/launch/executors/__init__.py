"""Where a run's processes are started. Each `--mode` is one executor, and one line in this table."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.references import import_object
from rlaunch.config.schema import Profile
from rlaunch.keeper.pool import SupervisorPool
from rlaunch.runs.liveness import Identity
from rlaunch.runs.records import Manifest
from rlaunch.runs.rundir import RunDir

EXECUTORS = {
    "tmux": "rlaunch.launch.executors.tmux:TmuxExecutor",
    "nohup": "rlaunch.launch.executors.local:LocalExecutor",
    "child": "rlaunch.launch.executors.local:ChildExecutor",
    "slurm": "rlaunch.launch.executors.slurm.executor:SlurmExecutor",
}
DEFAULT_MODE = "tmux"


class Executor(ABC):
    in_foreground = False  # the run ends with the command that started it
    has_panes = False  # programs that need a whole screen, such as htop, can run
    on_cluster = False  # a scheduler chooses the machines, cores and GPUs

    def obstacle(self) -> str | None:
        """Why this machine cannot use this executor."""
        return None

    @abstractmethod
    def fit(self, manifest: Manifest, profile: Profile, notices: list[str], insist: bool) -> Manifest:
        """The manifest with the nodes and cores to plan for. With `insist`, refuse a run that cannot fit now."""

    @abstractmethod
    def start(
        self, run: RunDir, manifest: Manifest, profile: Profile, environ: Mapping[str, str], ports: Sequence[int]
    ) -> None:
        """Hand a stored plan to a keeper. `ports` are the descriptors that hold its ports. Raises `RunError`."""

    @abstractmethod
    def stop(self, run: RunDir) -> list[Identity]:
        """End whatever is left of a run whose outcome is written. Returns what could not be killed."""

    @abstractmethod
    def remove_processes(self, run: RunDir, names: list[str]) -> None:
        """Return once these processes, which the plan no longer has, have stopped."""

    def beside(self, run: RunDir, node: str | None, argv: list[str]) -> list[str]:
        """A command that runs `argv` on the machine of one of the run's processes."""
        return argv

    def pool(self, run: RunDir) -> SupervisorPool:
        """How a keeper on this machine starts supervisors."""
        return SupervisorPool(run)

    def batch_script(self, run: RunDir, manifest: Manifest, profile: Profile) -> str | None:
        """What would be handed to a scheduler, for a dry run."""
        return None


def executor_for(mode: str) -> Executor:
    if mode not in EXECUTORS:
        raise UserError(f"--mode: this rlaunch has no mode '{mode}'. {suggest(mode, EXECUTORS)}")
    return import_object(EXECUTORS[mode])()


def choose_mode(asked: str | None, notices: list[str]) -> str:
    mode = (asked or DEFAULT_MODE).lower()
    if obstacle := executor_for(mode).obstacle():
        notices.append(f"{obstacle}, so the run uses nohup mode.")
        return "nohup"
    return mode

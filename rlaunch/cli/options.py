"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from rlaunch.config import document
from rlaunch.config.load import Override, available, flag_overrides, parse_assignment
from rlaunch.runs import home


def complete_run(incomplete: str) -> list[str]:
    return [run.name for run in home.all_runs() if run.name.startswith(incomplete)]


def complete_profile(incomplete: str) -> list[str]:

    return [name for name in available() if name.startswith(incomplete)]


def complete_either(incomplete: str) -> list[str]:
    return sorted({*complete_run(incomplete), *complete_profile(incomplete)})


_RUN = {"metavar": "RUN", "autocompletion": complete_run, "show_default": False}
Run = Annotated[
    str | None,
    typer.Argument(help="A run's name or directory. Not needed where only one fits.", **_RUN),
]
Runs = Annotated[list[str] | None, typer.Argument(help="Runs' names or directories.", **_RUN)]
ProcessName = Annotated[str | None, typer.Argument(metavar="PROCESS", help="Such as ps or worker-0.")]
ProfileName = Annotated[
    str,
    typer.Argument(
        metavar="PROFILE",
        autocompletion=complete_profile,
        help="A shipped name, one under ./profiles/, or a path.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
Workers = Annotated[
    int | None, typer.Option("--workers", "--num-workers", "-w", min=1, max=1024, help="How many workers.")
]
Steps = Annotated[str | None, typer.Option(metavar="N", help="Stop at this step, such as 2e6.")]
Seed = Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Seed for weights, environments and actions.")]
Mode = Annotated[str | None, typer.Option("--mode", "-m", metavar="tmux|nohup|child|slurm", help="Where it runs.")]
EnvId = Annotated[str | None, typer.Option("--env-id", "-e", metavar="ID", help="The environment.")]
LogDir = Annotated[Path | None, typer.Option("--log-dir", "-l", metavar="DIR", help="Keep the run in DIR/NAME.")]
Gpus = Annotated[
    str | None,
    typer.Option(metavar="0,1|auto", help="GPUs among the visible ones. auto, auto:2 or auto:1/4 takes free ones."),
]
Queue = Annotated[bool, typer.Option("--queue", help="Wait in the machine's queue until there is room.")]
Cpus = Annotated[str | None, typer.Option(metavar="0-5", help="Pin every process to these cores.")]
Python = Annotated[str | None, typer.Option(metavar="PATH", help="The interpreter, or its environment's folder.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a profile key. Repeatable.")
]
OnEnd = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Run this at the end, with the status as JSON on stdin.")
]
Nodes = Annotated[int | None, typer.Option(min=1, max=1024, help="Slurm: how many nodes.")]
Partition = Annotated[str | None, typer.Option(metavar="NAME", help="Slurm: the partition.")]
Account = Annotated[str | None, typer.Option(metavar="NAME", help="Slurm: the account.")]
TimeLimit = Annotated[str | None, typer.Option(metavar="8h", help="Save and stop after this long.")]
JobTime = Annotated[str | None, typer.Option("--time", metavar="4:00:00", help="Slurm: requeue after this long.")]
GpusPerNode = Annotated[str | None, typer.Option(metavar="[TYPE:]N", help="Slurm: GPUs on each node.")]
SlurmOptions = Annotated[
    list[str] | None, typer.Option("--slurm-option", metavar="OPTION", help="Slurm: for sbatch. Repeatable.")
]
Checkpoint = Annotated[str, typer.Option(metavar="best|latest|PATH", help="Which checkpoint plays.")]
Trust = Annotated[
    bool, typer.Option("--trust", help="Let a run that was not made here import its modules and start its commands.")
]
Labels = Annotated[list[str] | None, typer.Option("--label", metavar="TEXT", help="Label the run. Repeatable.")]
Metric = Annotated[
    str | None, typer.Option(metavar="TAG", help="The TensorBoard tag of the return. Default: a usual one.")
]
Greedy = Annotated[bool, typer.Option("--greedy", help="Always take the likeliest action.")]


def overrides(settings: list[str] | None, **flags: object) -> list[Override]:
    """Flags named after their profile keys, and then each --set."""

    keys = {"env_id": "env.id", "on_end": "notify.on_end"}
    by_flag = {f"--{name.replace('_', '-')}": (keys.get(name, name), value) for name, value in flags.items()}
    return [*flag_overrides(by_flag), *map(parse_assignment, settings or [])]


@dataclass(frozen=True)
class RunFlags:
    """The flags of every command that starts runs."""

    workers: Workers = None
    steps: Steps = None
    time_limit: TimeLimit = None
    gpus: Gpus = None
    cpus: Cpus = None
    python: Python = None
    settings: Settings = None
    on_end: OnEnd = None
    nodes: Nodes = None
    partition: Partition = None
    account: Account = None
    job_time: JobTime = None
    gpus_per_node: GpusPerNode = None
    slurm_options: SlurmOptions = None

    def slurm_overrides(self) -> list[Override]:

        values = {"nodes": self.nodes, "partition": self.partition, "account": self.account}
        values |= {"time": self.job_time, "gpus_per_node": self.gpus_per_node}
        named = flag_overrides({f"--{name.replace('_', '-')}": (f"slurm.{name}", v) for name, v in values.items()})
        listed = Override("slurm.options", document.from_value(self.slurm_options, "--slurm-option"), "--slurm-option")
        return [*named, listed] if self.slurm_options else named

    def overrides(self, **more: object) -> list[Override]:
        """`more` are the command's own flags, named after their profile keys."""
        names = ("workers", "steps", "time_limit", "gpus", "cpus", "python", "on_end")
        own = {name: getattr(self, name) for name in names}
        return [*self.slurm_overrides(), *overrides(self.settings, **own, **more)]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer must see it: a parameter that is a dataclass becomes one flag for each of its fields."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    spread = (inspect.signature(p.annotation).parameters.values() if p.name in groups else [p] for p in own)
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for several in spread for p in several]

    def call(**values: Any) -> None:
        built = {name: kind(**{f.name: values.pop(f.name) for f in fields(kind)}) for name, kind in groups.items()}
        command(**values, **built)

    call.__doc__, call.__signature__ = command.__doc__, inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in parameters}
    return call


def absolute(path: Path | None) -> Path | None:
    return path and path.expanduser().absolute()

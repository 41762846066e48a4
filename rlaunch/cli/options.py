"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlaunch.runs import home

if TYPE_CHECKING:
    from rlaunch.config.load import Override


def complete_run(incomplete: str) -> list[str]:
    return [run.path.name for run in home.all_runs() if run.path.name.startswith(incomplete)]


def complete_profile(incomplete: str) -> list[str]:
    from rlaunch.config.load import available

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
Seed = Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Seed for weights, games and actions.")]
Mode = Annotated[str | None, typer.Option("--mode", "-m", metavar="tmux|nohup|child|slurm", help="Where it runs.")]
EnvId = Annotated[str | None, typer.Option("--env-id", "-e", metavar="ID", help="The environment.")]
LogDir = Annotated[Path | None, typer.Option("--log-dir", "-l", metavar="DIR", help="Keep the run in DIR/NAME.")]
Gpus = Annotated[str | None, typer.Option(metavar="0,1", help="GPUs, counted within the visible ones.")]
Cpus = Annotated[str | None, typer.Option(metavar="0-5", help="Pin every process to these cores.")]
Python = Annotated[str | None, typer.Option(metavar="PATH", help="The interpreter, or its environment's folder.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a profile key. Repeatable.")
]
Nodes = Annotated[int | None, typer.Option(min=1, max=1024, help="Slurm: how many nodes.")]
Partition = Annotated[str | None, typer.Option(metavar="NAME", help="Slurm: the partition.")]
Account = Annotated[str | None, typer.Option(metavar="NAME", help="Slurm: the account.")]
TimeLimit = Annotated[str | None, typer.Option("--time", metavar="4:00:00", help="Slurm: requeue after this long.")]
GpusPerNode = Annotated[str | None, typer.Option(metavar="[TYPE:]N", help="Slurm: GPUs on each node.")]
SlurmOptions = Annotated[
    list[str] | None, typer.Option("--slurm-option", metavar="OPTION", help="Slurm: for sbatch. Repeatable.")
]
Checkpoint = Annotated[str, typer.Option(metavar="best|latest|PATH", help="Which checkpoint plays.")]
Greedy = Annotated[bool, typer.Option("--greedy", help="Always take the likeliest action.")]


def overrides(settings: list[str] | None, **flags: object) -> list["Override"]:
    """Flags named after their profile keys, and then each --set."""
    from rlaunch.config.load import flag_overrides, parse_assignment

    by_flag = {f"--{name.replace('_', '-')}": (name.replace("env_id", "env.id"), v) for name, v in flags.items()}
    return [*flag_overrides(by_flag), *map(parse_assignment, settings or [])]


def slurm_overrides(extra: list[str] | None, **flags: object) -> list["Override"]:
    from rlaunch.config import document
    from rlaunch.config.load import Override, flag_overrides

    named = flag_overrides({f"--{name.replace('_', '-')}": (f"slurm.{name}", value) for name, value in flags.items()})
    listed = [Override("slurm.options", document.from_value(extra, "--slurm-option"), "--slurm-option")]
    return named + listed if extra else named


def absolute(path: Path | None) -> Path | None:
    return path and path.expanduser().absolute()

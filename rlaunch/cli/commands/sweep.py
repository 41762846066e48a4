"""`rlaunch sweep`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.cli.views import sweep as sweep_view
from rlaunch.common.errors import UserError
from rlaunch.config import load
from rlaunch.queue import control, definition
from rlaunch.queue import sweep as sweeps

Threshold = Annotated[float | None, typer.Option(help="The return that runs race to. Default: near the best.")]


@dataclass(frozen=True)
class Space:
    """The flags that say which runs to make."""

    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B", help="Values to try. A comma in brackets, or written \\, is part of a value. Repeatable."
        ),
    ] = None
    seeds: Annotated[int, typer.Option(min=1, help="Seeds for each setting.")] = 1
    search: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=DISTRIBUTION",
            help="Draw from loguniform(A,B), uniform(A,B), int(A,B), logint(A,B) or choice(A,...). Repeatable.",
        ),
    ] = None
    trials: Annotated[int | None, typer.Option(min=1, max=10_000, help="How many runs a search makes.")] = None
    prune: Annotated[bool, typer.Option("--prune", help="Stop the trials that fall behind.")] = False
    sampler: Annotated[
        str | None, typer.Option(metavar="tpe|random", help="How a search draws. tpe, the default, learns.")
    ] = None
    minimize: Annotated[bool, typer.Option("--minimize", "--minimise", help="The lowest value is the best.")] = False


def is_command(words: Sequence[str]) -> bool:
    """Typer drops the `--`, so only the whole command line shows whether it was there."""
    after = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if not words or (len(words) > 1 and after != list(words)):
        raise UserError(
            "Give one profile, or a command after `--`, such as: "
            "rlaunch sweep --grid vars.lr=1e-3,1e-4 -- python ppo.py --lr {vars.lr}"
        )
    is_profile = (
        words[0].endswith((".yaml", ".yml", ".json")) or words[0] in load.available() or sweeps.existing(words[0])
    )
    return len(words) > 1 or (bool(after) and not is_profile)


def wanted_sweep(
    words: Sequence[str],
    changes: list[load.Override],
    space: Space,
    metric: str | None,
    log_dir: Path | None,
    after: str | None = None,
) -> sweeps.Sweep:
    asked = definition.Asked(
        space.grid or (), space.seeds, space.search or (), space.trials, space.prune, space.sampler,
        space.minimize, metric,
    )  # fmt: skip
    source = words if is_command(words) else load.locate(words[0])
    return definition.define(source, changes, asked, options.absolute(log_dir), after, output.note)


def _named_sweep(words: Sequence[str], is_changed: bool) -> sweeps.SweepDir | None:
    """A name that is also a profile's means the profile if any setting is given."""
    folder = None if is_command(words) else sweeps.existing(words[0])
    if folder and is_changed:
        try:
            load.locate(folder.name)
        except UserError:
            raise UserError(
                f"{folder.name} is a sweep, and its settings are fixed. "
                f"Continue it with `rlaunch sweep {folder.name}`, or start another from its profile or command."
            ) from None
    return None if is_changed else folder


def sweep(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PROFILE | -- COMMAND...",
            autocompletion=options.complete_profile,
            help="A profile, a Weights & Biases sweep file, or the name of a sweep to continue.",
            show_default=False,
        ),
    ],
    space: Space,
    flags: options.RunFlags,
    name: Annotated[str | None, typer.Option(help="The runs are NAME-1, NAME-2, ...")] = None,
    parallel: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Runs at once, whether or not cores and memory are free. Default: as many as fit, or 16 on Slurm.",
        ),
    ] = None,
    hosts: Annotated[
        str | None, typer.Option(metavar="A,B", help="Hand each run to one of these machines, through ssh.")
    ] = None,
    mode: Annotated[
        str | None, typer.Option("--mode", "-m", metavar="nohup|tmux|slurm", help="Where the runs go. Default: nohup.")
    ] = None,
    after: Annotated[
        str | None,
        typer.Option(
            metavar="RUN", autocompletion=options.complete_run, help="Start once that run or sweep has finished."
        ),
    ] = None,
    env_id: options.EnvId = None,
    log_dir: options.LogDir = None,
    seed: options.Seed = None,
    labels: options.Labels = None,
    metric: Annotated[
        str | None, typer.Option(metavar="TAG", help="What to judge by: a script's tag, or an agent's metric.")
    ] = None,
    threshold: Threshold = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return at once.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop the sweep and its runs.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="List the runs and start nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Queue a grid or a search of runs, and end in their comparison. The same command continues it.

    \b
    Examples:
      rlaunch sweep cartpole-a3c -w 1 --grid optimizer.learning_rate=1e-3,3e-3 --seeds 3
      rlaunch sweep --grid vars.lr=1e-3,1e-4 --seeds 3 -- python ppo.py --lr {vars.lr} --seed {seed}
      rlaunch sweep --search 'vars.lr=loguniform(1e-4,1e-2)' --trials 30 --prune -- python ppo.py --lr {vars.lr}
      rlaunch sweep wandb-sweep.yaml --trials 20
      rlaunch sweep cartpole-a3c-sweep --stop
    """
    words, changes, chosen_mode = words or [], flags.overrides(env_id=env_id, seed=seed), control.asked_mode(mode)
    is_changed = space != Space(trials=space.trials) or any(change.flag != "--on-end" for change in changes)
    if folder := _named_sweep(words, is_changed or after is not None):
        wanted, on_end, trials = folder.read(), flags.on_end, space.trials
    else:
        wanted = wanted_sweep(words, changes, space, metric, log_dir, after)
        wanted = wanted if dry_run or hosts is not None else control.with_parents(wanted)
        on_end, trials = wanted.on_end, wanted.total if wanted.search else None
    if dry_run:
        sweep_view.list_jobs(wanted, as_json)
    elif stop:
        if not (folder := folder or sweeps.find_same(wanted, name)):
            raise UserError("No sweep has these settings. Give the sweep's name in place of PROFILE.")
        sweep_view.stop(folder)
    else:
        host_names = control.find_hosts(wanted, hosts, output.note)
        folder = folder or control.open_sweep(wanted, name, chosen_mode, bool(host_names), output.note)
        control.revise(folder, labels or [], on_end, trials, chosen_mode)
        control.begin(folder, parallel, host_names, output.note)
        if not detach:
            sweep_view.follow(folder, threshold, as_json, metric)

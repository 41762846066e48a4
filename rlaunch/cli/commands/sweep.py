"""`rlaunch sweep`."""

import os
from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError

Threshold = Annotated[float | None, typer.Option(help="The return that runs race to. Default: near the best.")]


def sweep(
    profile: Annotated[
        str,
        typer.Argument(metavar="PROFILE", autocompletion=options.complete_profile, help="Or a sweep's name."),
    ],
    flags: options.RunFlags,
    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try. Repeatable.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Seeds for each setting.")] = 1,
    name: Annotated[str | None, typer.Option(help="The runs are NAME-1, NAME-2, ...")] = None,
    parallel: Annotated[int | None, typer.Option(min=1, help="Runs at once. Default: as many as fit.")] = None,
    mode: Annotated[str | None, typer.Option("--mode", "-m", metavar="nohup|tmux|slurm")] = None,
    env_id: options.EnvId = None,
    log_dir: options.LogDir = None,
    seed: options.Seed = None,
    threshold: Threshold = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return at once.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop the sweep and its runs.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="List the runs and start nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Queue a grid of runs, and end in their comparison. The same command continues it.

    \b
    Examples:
      rlaunch sweep cartpole-a3c -w 1 --grid optimizer.learning_rate=1e-3,3e-3 --seeds 3
      rlaunch sweep cartpole-a3c-sweep --stop
    """
    from rlaunch.cli.views import sweep as sweep_view
    from rlaunch.config import load
    from rlaunch.launch.executors import choose_mode
    from rlaunch.queue import sweep as sweeps

    changes = flags.overrides(env_id=env_id, seed=seed)
    if mode and mode.lower() == "child":
        raise UserError("--mode: a sweep outlives its terminal, so its runs use nohup, tmux or slurm.")
    folder = None if changes or grid or seeds > 1 else sweeps.existing(profile)
    if folder:
        wanted = folder.read()
    else:
        path, logs = load.locate(profile), options.absolute(log_dir)
        jobs = sweeps.expand(path, changes, grid or [], seeds)
        wanted = sweeps.Sweep(profile=path.stem, cwd=os.getcwd(), log_dir=str(logs) if logs else None, jobs=jobs)
    if dry_run:
        sweep_view.list_jobs(wanted, as_json)
        return
    chosen_mode = choose_mode(mode or "nohup", [])
    folder = folder or sweeps.open_sweep(wanted, name, chosen_mode, create=not stop)
    if stop:
        sweeps.stop(folder)
        print(f"Stopped {folder.name}. Continue it: rlaunch sweep {folder.name}")
        return
    earlier = folder.runner.read()  # a sweep that began on a cluster must not go on on its login node
    sweeps.ensure_runner(folder, earlier.mode if earlier and not mode else chosen_mode, parallel)
    output.note(
        f"{folder.name} has {len(wanted.jobs)} runs, and goes on without this terminal. "
        f"Follow or continue it: rlaunch sweep {folder.name}   End it: add --stop"
    )
    if not detach:
        sweep_view.follow(folder, threshold, as_json)

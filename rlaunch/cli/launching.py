"""Commands that start, change and end runs."""

import sys
import time
from typing import Annotated

import typer

from rlaunch.basics import RunError, UserError
from rlaunch.cli import options, output
from rlaunch.runs import home
from rlaunch.runs.status import is_live, read_status


def up(
    profile: options.ProfileName,
    workers: options.Workers = None,
    name: Annotated[str | None, typer.Option(help="Default: the profile's name, numbered if taken.")] = None,
    mode: options.Mode = None,
    env_id: options.EnvId = None,
    log_dir: options.LogDir = None,
    steps: options.Steps = None,
    seed: options.Seed = None,
    gpus: options.Gpus = None,
    cpus: options.Cpus = None,
    python: options.Python = None,
    settings: options.Settings = None,
    nodes: options.Nodes = None,
    partition: options.Partition = None,
    account: options.Account = None,
    time_limit: options.TimeLimit = None,
    gpus_per_node: options.GpusPerNode = None,
    slurm_options: options.SlurmOptions = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="RUN", autocompletion=options.complete_run, help="Start from its weights."),
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open a debugger where a process fails.")] = False,
    visualise: Annotated[
        bool, typer.Option("--visualise", "--visualize", help="Add a window in which the agent plays.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Print the plan and start nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Start a run, and return once it works.

    \b
    Examples:
      rlaunch up pong-feudal --workers 8
      rlaunch up pong-a3c -e BreakoutDeterministic-v4 --set optimizer.learning_rate=5e-4
      rlaunch up my-scripts.yaml --mode child
      rlaunch up pong-feudal --workers 64 --mode slurm --nodes 4
    """
    from rlaunch.cli import foreground, plan_view
    from rlaunch.config import load
    from rlaunch.launch import inherit, start

    path = load.locate(profile)
    changes = options.overrides(
        settings, workers=workers, env_id=env_id, steps=steps, seed=seed, gpus=gpus, cpus=cpus, python=python,
        pdb=pdb, visualise=visualise,
    )  # fmt: skip
    cluster = options.slurm_overrides(
        slurm_options, nodes=nodes, partition=partition, account=account, time=time_limit, gpus_per_node=gpus_per_node
    )
    if cluster and (mode or "").lower() != "slurm":
        raise UserError(f"{cluster[0].flag} is for Slurm. Add --mode slurm, or leave it out.")
    origin = None if source is None else home.find_run(source)
    loaded = load.load_profile(path, [*cluster, *changes], tell=output.note)
    if origin:
        loaded = inherit.with_layers_of(origin, loaded, changes, output.note)
    request = start.Request(loaded, path.stem, name, mode, options.absolute(log_dir), origin)
    planned = start.up(request, dry_run)
    if not dry_run:
        foreground.accompany(planned, as_json)
    elif as_json:
        output.print_json(plan_view.plan_json(planned))
    else:
        for notice in planned.notices:
            output.note(notice)
        print(plan_view.plan_text(planned))


def resume(
    run: options.Run = None,
    steps: options.Steps = None,
    workers: options.Workers = None,
    mode: options.Mode = None,
    gpus: options.Gpus = None,
    cpus: options.Cpus = None,
    python: options.Python = None,
    settings: options.Settings = None,
    nodes: options.Nodes = None,
    partition: options.Partition = None,
    account: options.Account = None,
    time_limit: options.TimeLimit = None,
    gpus_per_node: options.GpusPerNode = None,
    slurm_options: options.SlurmOptions = None,
    as_json: options.Json = False,
) -> None:
    """Continue an ended run from its latest checkpoint.

    \b
    Example:
      rlaunch resume pong-a3c --steps 4e6 --workers 4
    """
    from rlaunch.cli import foreground
    from rlaunch.launch import start

    chosen = home.choose_run(run, prefer=lambda candidate: not is_live(candidate))
    changes = options.overrides(settings, steps=steps, workers=workers, gpus=gpus, cpus=cpus, python=python)
    cluster = options.slurm_overrides(
        slurm_options, nodes=nodes, partition=partition, account=account, time=time_limit, gpus_per_node=gpus_per_node
    )
    foreground.accompany(start.resume(chosen, [*cluster, *changes], mode), as_json)


def scale(run: options.Run = None, workers: options.Workers = None) -> None:
    """Add or remove workers in a live run.

    \b
    Example:
      rlaunch scale pong-a3c --workers 4
    """
    from rlaunch.cli import foreground
    from rlaunch.launch import scaling

    if workers is None:
        raise UserError("Say how many workers to have: --workers N.")
    chosen = home.choose_run(run, prefer=is_live)
    for notice in scaling.scale(chosen, workers).notices:
        output.note(notice)
    while not (status := read_status(chosen)).has_ended:
        if all(p.optional or p.state not in ("waiting", "starting", "restarting") for p in status.processes):
            break
        time.sleep(0.1)
    foreground.finish(status, False, f"workers: {workers}")


def down(
    run: options.Run = None,
    every: Annotated[bool, typer.Option("--all", help="Stop every live run.")] = False,
) -> None:
    """Checkpoint, stop, and leave no process.

    \b
    Example:
      rlaunch down pong-feudal
    """
    from rlaunch.cli import views
    from rlaunch.launch.shutdown import stop_run

    if every and run:
        raise UserError("Name a run or give --all, not both.")
    targets = [r for r in home.all_runs() if is_live(r) or not r.outcome.read()] if every else None
    for chosen in [home.choose_run(run, prefer=is_live)] if targets is None else targets:
        stop_run(chosen, "`rlaunch down` was run")
        status = read_status(chosen)
        output.console().print(views.headline(status), views.progress_line(status), sep="\n", soft_wrap=True)


def wait(
    run: options.Run = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after these seconds; exits 124.")] = None,
    as_json: options.Json = False,
) -> None:
    """Wait for a run to end. Exits with 1 if it failed.

    \b
    Example:
      rlaunch wait pong-a3c && rlaunch eval pong-a3c
    """
    from rlaunch.cli import foreground

    chosen, began = home.choose_run(run, prefer=is_live), time.monotonic()
    while is_live(chosen):
        if timeout is not None and time.monotonic() - began > timeout:
            output.fail(f"{chosen.path.name} is still going after {timeout:g} s.", 124)
        time.sleep(0.2)
    foreground.finish(read_status(chosen), as_json)


def clean(
    runs: options.Runs = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only list them.")] = False,
) -> None:
    """Delete ended runs, after listing them and asking.

    \b
    Examples:
      rlaunch clean
      rlaunch clean pong-a3c-2 --yes
    """
    from rich.filesize import decimal

    from rlaunch.launch.removal import remove_run, size_on_disk

    named = [home.find_run(name, even_broken=True) for name in runs or []]
    if live := [run.path.name for run in named if is_live(run)]:
        raise RunError(f"{live[0]} is live, so nothing was removed. Stop it first: `rlaunch down {live[0]}`.")
    ended = named or [run for run in home.all_runs() if not is_live(run)]
    for run in ended:
        print(f"{run.path}  ({decimal(size_on_disk(run))})")
    if not ended or dry_run:
        print("Nothing was removed." if ended else "There is no ended run to remove.")
        return
    if not yes:
        print(f"Delete these {len(ended)} run(s), checkpoints too? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            print("\nNothing was removed. --yes skips this question.")
            return
    for run in ended:
        remove_run(run)
    print(f"Removed {len(ended)} run(s).")

"""Commands that show how well runs have learned."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from rlaunch.basics import UserError
from rlaunch.cli import options, output
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live

MaxSteps = Annotated[int | None, typer.Option(min=1, help="Cut each episode off after this many steps.")]
Threshold = Annotated[float | None, typer.Option(help="The return that runs race to. Default: near the best.")]


def _player_command(run: RunDir, module: str, python: str | None, **play: Any) -> tuple[list[str], dict[str, str]]:
    """The run's own interpreter where it still exists, since the run may come from another machine."""
    from rlaunch.config.placeholders import overlay
    from rlaunch.config.stored import stored_profile
    from rlaunch.machine.python import choose_python, module_argv

    profile = stored_profile(run, with_environ=os.access(run.profile_environ.path, os.R_OK))
    if not profile.built_in:
        raise UserError(f"{run.path.name} ran your own scripts, whose checkpoints rlaunch cannot play.")
    if python is None:
        python = profile.python if home.is_recorded(run) and os.path.exists(profile.python or "") else sys.executable
    given = json.dumps({name: value for name, value in play.items() if value is not None})
    environ = overlay(os.environ, profile.environ if home.is_recorded(run) else {}, {"run_dir": str(run.path)})
    return module_argv(choose_python(python, environ), module, str(run.path), given), environ


def evaluate(
    run: options.Run = None,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many episodes.")] = 10,
    seed: options.Seed = 0,
    checkpoint: options.Checkpoint = "latest",
    greedy: options.Greedy = False,
    env_id: options.EnvId = None,
    max_steps: MaxSteps = None,
    start_levels: Annotated[
        str | None, typer.Option(metavar="100,1000", help="Procgen: also test on the levels from each of these.")
    ] = None,
    num_levels: Annotated[
        int | None, typer.Option(min=1, max=2**30, help="Levels in each. Default: as many as were trained on.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Also draw those tests to a file.")] = None,
    python: options.Python = None,
    as_json: options.Json = False,
) -> None:
    """Score a checkpoint, with a 95% confidence interval.

    \b
    Examples:
      rlaunch eval pong-a3c --episodes 30 --checkpoint best
      rlaunch eval ./copied-run -e ALE/Pong-v5
      rlaunch eval fruitbot-augment --start-levels 100,1000,5000 --episodes 100 --plot gap.png
    """
    from rlaunch.cli import evaluation_view
    from rlaunch.judge import export, levels

    if start_levels is None and (plot or num_levels):
        raise UserError("--plot and --num-levels go with --start-levels. Add it, such as --start-levels 100,1000.")
    if plot:
        export.check_picture_name(plot)
    starts = None if start_levels is None else levels.parse_start_levels(start_levels)
    with tempfile.NamedTemporaryFile(prefix="rlaunch-eval-") as answer:
        argv, environ = _player_command(
            home.choose_run(run, prefer=is_live), "rlaunch.train.evaluate", python, episodes=episodes, seed=seed,
            checkpoint=checkpoint, greedy=greedy, env_id=env_id, max_steps=max_steps, output=answer.name,
            start_levels=starts, num_levels=num_levels,
        )  # fmt: skip
        with output.console(stderr=True).status(f"Playing {episodes} episodes"):
            # Whatever an environment prints must not get into the JSON.
            done = subprocess.run(argv, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        chatter = done.stdout.decode(errors="replace").strip()
        if done.returncode:
            output.fail(chatter.removeprefix("error: "), 2 if done.returncode == 2 else 1)
        if chatter:
            output.note(chatter)
        result = json.load(answer)
    if plot:
        levels.write_plot(result, plot.expanduser())
    output.print_json(result) if as_json else evaluation_view.show(result)


def watch(
    run: options.Run = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an .mp4 or .gif instead.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Default: until Ctrl-C; 1 for a file or pipe.")] = None,
    seed: options.Seed = 0,
    checkpoint: options.Checkpoint = "latest",
    greedy: options.Greedy = False,
    env_id: options.EnvId = None,
    max_steps: MaxSteps = None,
    fps: Annotated[float, typer.Option(min=0.1, max=1000, help="Steps shown each second.")] = 15,
    python: options.Python = None,
) -> None:
    """See the agent play, in the terminal or as a video.

    \b
    Examples:
      rlaunch watch pong-feudal
      rlaunch watch pong-feudal --video pong.mp4
    """
    video = options.absolute(video)
    if video and video.suffix.lower() not in (".mp4", ".gif"):
        raise UserError("--video: end the file's name in .mp4 or .gif.")
    if video and (video.is_dir() or not os.access(video.parent, os.W_OK)):
        raise UserError(f"--video: cannot write {video}. Make its folder, or choose another.")
    argv, environ = _player_command(
        home.choose_run(run, prefer=is_live), "rlaunch.train.watch", python, seed=seed, checkpoint=checkpoint,
        episodes=episodes or (1 if video or not sys.stdout.isatty() else None), greedy=greedy, env_id=env_id,
        max_steps=max_steps, fps=fps, output=video and str(video),
    )  # fmt: skip
    os.execve(argv[0], argv, environ)


def compare(
    runs: options.Runs = None,
    threshold: Threshold = None,
    metric: Annotated[str, typer.Option(help="What the curves and the threshold measure, such as rooms.")] = "return",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a CSV line for each run.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Also draw the curves to a file.")] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Then serve them in TensorBoard.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compare runs or sweeps, with seeds grouped. With no name, all runs.

    \b
    Examples:
      rlaunch compare pong-a3c pong-feudal --threshold 18 --plot pong.png
      rlaunch compare doom-icm doom-a3c --metric rooms
      rlaunch compare cartpole-a3c-sweep --csv > results.csv
    """
    from rlaunch.cli import comparison_view
    from rlaunch.judge import comparison, export
    from rlaunch.judge.sweep import runs_named

    if as_csv and as_json:
        raise UserError("Choose one of --csv and --json.")
    chosen = (
        list({run.path: run for name in runs or [] for run in runs_named(name)}.values()) if runs else home.all_runs()
    )
    if not chosen:
        raise UserError("There are no runs to compare yet. Start one with `rlaunch up PROFILE`.")
    compared = comparison.compare(chosen, threshold, metric)
    if plot:
        export.write_plot(compared, plot.expanduser())
    if as_csv:
        export.write_csv(compared, sys.stdout)
    else:
        comparison_view.show(compared, as_json)
    if tensorboard:
        sys.stdout.flush()
        export.serve_tensorboard(chosen, output.note)


def sweep(
    profile: Annotated[
        str,
        typer.Argument(metavar="PROFILE", autocompletion=options.complete_profile, help="Or a sweep's name."),
    ],
    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try. Repeatable.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Seeds for each setting.")] = 1,
    name: Annotated[str | None, typer.Option(help="The runs are NAME-1, NAME-2, ...")] = None,
    parallel: Annotated[int | None, typer.Option(min=1, help="Runs at once. Default: as many as fit.")] = None,
    workers: options.Workers = None,
    mode: Annotated[str | None, typer.Option("--mode", "-m", metavar="nohup|tmux|slurm")] = None,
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
    from rlaunch.cli import sweep_view
    from rlaunch.config import load
    from rlaunch.judge import sweep as sweeps
    from rlaunch.launch.start import choose_mode

    changes = options.overrides(
        settings, workers=workers, env_id=env_id, steps=steps, seed=seed, gpus=gpus, cpus=cpus, python=python
    )
    cluster = options.slurm_overrides(
        slurm_options, nodes=nodes, partition=partition, account=account, time=time_limit, gpus_per_node=gpus_per_node
    )
    changes = [*cluster, *changes]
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

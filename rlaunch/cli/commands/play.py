"""`rlaunch eval` and `rlaunch watch`."""

import json
import os
import subprocess
import sys
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rlaunch.cli import options, output, subject
from rlaunch.common.errors import UserError
from rlaunch.runs.rundir import RunDir

MaxSteps = Annotated[int | None, typer.Option(min=1, help="Cut each episode off after this many steps.")]


class Goals(StrEnum):
    CONSTANT = "constant"
    SHUFFLED = "shuffled"


def player_command(
    run: RunDir, module: str, python: str | None, trust: bool, **play: Any
) -> tuple[list[str], dict[str, str]]:
    """With the interpreter and variables of a trusted run, where that interpreter still exists."""
    from rlaunch.config.placeholders import overlay
    from rlaunch.config.stored import stored_profile
    from rlaunch.launch.agent_packages import AGENT_PACKAGES, require_modules
    from rlaunch.machine.conda import with_conda
    from rlaunch.machine.python import choose_python, module_argv
    from rlaunch.runs.trust import is_trusted

    profile = stored_profile(run, with_environ=os.access(run.profile_environ.path, os.R_OK))
    if not profile.built_in:
        raise UserError(f"{run.path.name} ran your own scripts, whose checkpoints rlaunch cannot play.")
    is_own = trust or is_trusted(run)
    if python is None:
        python = profile.python if is_own and os.path.exists(profile.python or "") else sys.executable
    python = choose_python(python, os.environ)
    environ = overlay(with_conda(python, os.environ), profile.environ if is_own else {}, {"run_dir": str(run.path)})
    require_modules("Playing a checkpoint", python, environ, list(AGENT_PACKAGES), None)
    given = json.dumps({name: value for name, value in play.items() if value is not None} | {"trust": trust})
    return module_argv(python, module, str(run.path), given), environ


def run_player(argv: list[str], environ: dict[str, str], activity: str) -> None:
    with output.console(stderr=True).status(activity):
        # Whatever an environment prints must not get into the JSON.
        done = subprocess.run(argv, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    chatter = done.stdout.decode(errors="replace").strip()
    if done.returncode:
        output.fail(chatter.removeprefix("error: "), 2 if done.returncode == 2 else 1)
    if chatter:
        output.note(chatter)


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
    goals: Annotated[
        Goals | None,
        typer.Option(case_sensitive=False, help="FeUdal: replace the manager's goals, to see what they are worth."),
    ] = None,
    python: options.Python = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Score a checkpoint, with a 95% confidence interval.

    \b
    Examples:
      rlaunch eval pong-a3c --episodes 30 --checkpoint best
      rlaunch eval ./copied-run -e ALE/Pong-v5
      rlaunch eval pong-feudal --goals constant
      rlaunch eval fruitbot-augment --start-levels 100,1000,5000 --episodes 100 --plot gap.png
    """
    from rlaunch.cli.views import evaluation as evaluation_view
    from rlaunch.results import export, levels

    if start_levels is None and (plot or num_levels):
        raise UserError("--plot and --num-levels go with --start-levels. Add it, such as --start-levels 100,1000.")
    if goals and start_levels is not None:
        raise UserError("--goals and --start-levels are separate tests. Give one of them.")
    if plot:
        export.check_picture_name(plot)
    starts = None if start_levels is None else levels.parse_start_levels(start_levels)
    with tempfile.NamedTemporaryFile(prefix="rlaunch-eval-") as answer:
        argv, environ = player_command(
            subject.best_run(run), "rlaunch.play.evaluate", python, trust, episodes=episodes, seed=seed,
            checkpoint=checkpoint, greedy=greedy, env_id=env_id, max_steps=max_steps, output=answer.name,
            start_levels=starts, num_levels=num_levels, goals=goals,
        )  # fmt: skip
        run_player(argv, environ, f"Playing {episodes} episodes")
        result = json.load(answer)
    if plot:
        levels.write_plot(result, plot.expanduser())
    output.print_json(result) if as_json else evaluation_view.show(result)


def watch(
    run: options.Run = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an .mp4 or .gif instead.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Default: until q; 1 for a file or pipe.")] = None,
    seed: options.Seed = 0,
    checkpoint: options.Checkpoint = "latest",
    greedy: options.Greedy = False,
    env_id: options.EnvId = None,
    max_steps: MaxSteps = None,
    fps: Annotated[float, typer.Option(min=0.1, max=1000, help="Steps shown each second.")] = 15,
    python: options.Python = None,
    trust: options.Trust = False,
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
    argv, environ = player_command(
        subject.best_run(run), "rlaunch.play.watch", python, trust, seed=seed, checkpoint=checkpoint,
        episodes=episodes or (1 if video or not sys.stdout.isatty() else None), greedy=greedy, env_id=env_id,
        max_steps=max_steps, fps=fps, output=video and str(video),
    )  # fmt: skip
    os.execve(argv[0], argv, environ)

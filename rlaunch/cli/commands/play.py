"""`rlaunch eval`, `watch` and `export`. Each has the run's interpreter do the playing."""

import json
import os
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rlaunch.cli import options, output, subject
from rlaunch.cli.views import evaluation as evaluation_view
from rlaunch.common.errors import RunError, UserError
from rlaunch.config.placeholders import overlay
from rlaunch.config.stored import stored_profile
from rlaunch.launch.agent_packages import AGENT_PACKAGES, require_modules
from rlaunch.machine.conda import with_conda
from rlaunch.machine.python import NoAnswerError, ask, choose_python, module_argv
from rlaunch.runs.trust import is_trusted

EXPORT_MODULES = ["onnx", "onnxscript", "onnxruntime"]
MAX_INTERVALS = 1000
DEFAULT_EXPORT = Path("policy.onnx")

MaxSteps = Annotated[int | None, typer.Option(min=1, help="Truncate each episode after this many steps.")]


class Goals(StrEnum):
    CONSTANT = "constant"
    SHUFFLED = "shuffled"


class Player:
    """The interpreter that plays a run's checkpoint: a trusted run's own, with its variables, if it still exists."""

    def __init__(self, name: str | None, python: str | None, trust: bool, **given: Any) -> None:
        run = subject.best_run(name)
        profile = stored_profile(run, with_environ=os.access(run.profile_environ.path, os.R_OK))
        if not profile.built_in:
            raise UserError(f"{run.path.name} ran your own scripts, whose checkpoints rlaunch cannot play.")
        is_own = trust or is_trusted(run)
        if python is None:
            python = profile.python if is_own and os.path.exists(profile.python or "") else sys.executable
        self.python, self.path = choose_python(python, os.environ), str(run.path)
        variables = profile.environ if is_own else {}
        self.environ = overlay(with_conda(self.python, os.environ), variables, {"run_dir": str(run.output)})
        self.given = {key: value for key, value in given.items() if value is not None} | {"trust": trust}
        require_modules("Playing a checkpoint", self.python, self.environ, list(AGENT_PACKAGES), None)

    def ask(self, activity: str, function: str, *arguments: Any) -> Any:
        function = f"rlaunch.play.{function}"
        try:
            with output.console(stderr=True).status(activity):
                answer = ask(
                    self.python, function, self.path, self.given, *arguments, environ=self.environ, timeout=None
                )
        except NoAnswerError as error:
            raise RunError("\n".join([f"{activity} failed:", *error.lines])) from None
        for note in answer.pop("notes") if isinstance(answer, dict) else []:
            output.note(note)
        return answer


def _file_to_write(flag: str, path: Path, *suffixes: str) -> Path:
    path = path.expanduser().absolute()
    if path.suffix.lower() not in suffixes:
        raise UserError(f"{flag}: end the file's name in {' or '.join(suffixes)}.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"{flag}: cannot write {path}. Make its folder, or choose another.")
    return path


def _start_levels(text: str) -> list[int]:
    words = [word for word in re.split(r"[,\s]+", text) if word]
    if wrong := next((word for word in words or ["''"] if not re.fullmatch(r"0|[1-9][0-9]{0,8}", word)), None):
        raise UserError(f"--start-levels: {wrong} is no level. Write whole numbers, such as 100,1000,10000.")
    if len(words) > MAX_INTERVALS:
        raise UserError(f"--start-levels takes up to {MAX_INTERVALS} levels. Give fewer, and a larger --num-levels.")
    return list(dict.fromkeys(map(int, words)))


def evaluate(
    run: options.Run = None,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many episodes to play.")] = 10,
    seed: options.Seed = 0,
    checkpoint: options.Checkpoint = "latest",
    greedy: options.Greedy = False,
    env_id: options.EnvId = None,
    max_steps: MaxSteps = None,
    start_levels: Annotated[
        str | None,
        typer.Option(metavar="100,1000", help="Procgen: also test on the levels that begin at each of these."),
    ] = None,
    num_levels: Annotated[
        int | None,
        typer.Option(min=1, max=2**30, help="How many levels each test has. Default: as many as in training."),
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
    if start_levels is None and (plot or num_levels):
        raise UserError("--plot and --num-levels go with --start-levels. Add it, such as --start-levels 100,1000.")
    if goals and start_levels is not None:
        raise UserError("--goals and --start-levels are separate tests. Give one of them.")
    plot = plot and _file_to_write("--plot", plot, ".png", ".pdf", ".svg", ".jpg", ".jpeg")
    starts = None if start_levels is None else _start_levels(start_levels)
    result = Player(
        run, python, trust, episodes=episodes, seed=seed, checkpoint=checkpoint, greedy=greedy, env_id=env_id,
        max_steps=max_steps, start_levels=starts, num_levels=num_levels, goals=goals,
    ).ask(f"Playing {episodes} episodes", "evaluate:evaluate")  # fmt: skip
    if plot:
        evaluation_view.plot_intervals(result, plot)
    output.print_json(result) if as_json else evaluation_view.show(result)


def watch(
    run: options.Run = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an .mp4 or .gif file instead.")] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, help="How many. Default: until q is pressed, or one for a file or a pipe.")
    ] = None,
    seed: options.Seed = 0,
    checkpoint: options.Checkpoint = "latest",
    greedy: options.Greedy = False,
    env_id: options.EnvId = None,
    max_steps: MaxSteps = None,
    fps: Annotated[float, typer.Option(min=0.1, max=1000, help="How many steps are shown each second.")] = 15,
    python: options.Python = None,
    trust: options.Trust = False,
) -> None:
    """See the agent play, in the terminal or as a video.

    \b
    Examples:
      rlaunch watch pong-feudal
      rlaunch watch pong-feudal --video pong.mp4
    """
    video = video and _file_to_write("--video", video, ".mp4", ".gif")
    on_screen = not video and sys.stdout.isatty()
    player = Player(
        run, python, trust, seed=seed, checkpoint=checkpoint, episodes=episodes or (None if on_screen else 1),
        greedy=greedy, env_id=env_id, max_steps=max_steps,
    )  # fmt: skip
    if video:
        is_whole = player.ask("Recording", "watch:record", str(video), fps)
        print(
            f"Wrote {video}."
            + " It holds only the first frames, since a GIF is built in memory: try .mp4." * (not is_whole)
        )
    elif on_screen:
        from rlaunch.cli.views.playback import play_in_terminal  # which imports Textual

        argv = module_argv(player.python, "rlaunch.play.watch", player.path, json.dumps(player.given))
        play_in_terminal(argv, player.environ, fps)
    else:
        print(*player.ask("Playing", "watch:last_pictures"), sep="\n")


def export(
    run: options.Run = None,
    file: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.onnx", help="The file to write. Default: policy.onnx."),
    ] = None,
    checkpoint: options.Checkpoint = "latest",
    sample: Annotated[bool, typer.Option("--sample", help="Draw actions as eval does, not the likeliest.")] = False,
    python: options.Python = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Write the policy, with its preprocessing and its memory, as an ONNX file.

    \b
    Examples:
      rlaunch export pendulum-ppo -o policy.onnx
      rlaunch export pong-feudal --checkpoint best --sample -o pong.onnx
    """
    if file is None and DEFAULT_EXPORT.exists():
        raise UserError(f"{DEFAULT_EXPORT} exists. Name another file with -o, or replace it with -o {DEFAULT_EXPORT}.")
    file = _file_to_write("--output", file or DEFAULT_EXPORT, ".onnx")
    player = Player(run, python, trust, checkpoint=checkpoint, greedy=not sample)
    require_modules("Exporting", player.python, player.environ, EXPORT_MODULES, None)
    result = player.ask("Exporting", "export:export", str(file))
    output.print_json(result) if as_json else evaluation_view.show_export(result)

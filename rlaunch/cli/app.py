"""The `rlaunch` command."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from rlaunch.basics import UserError
from rlaunch.cli import inspecting, judging, launching, output

app = typer.Typer(
    name="rlaunch",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "up": launching.up,
    "attach": inspecting.attach,
    "status": inspecting.status,
    "top": inspecting.top,
    "logs": inspecting.logs,
    "doctor": inspecting.doctor,
    "down": launching.down,
    "wait": launching.wait,
    "resume": launching.resume,
    "scale": launching.scale,
    "clean": launching.clean,
    "watch": judging.watch,
    "eval": judging.evaluate,
    "compare": judging.compare,
    "sweep": judging.sweep,
    "profile": inspecting.profile,
    "profiles": inspecting.profiles,
    "import": inspecting.import_file,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rlaunch {version('rlaunch')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Launch, follow and judge reinforcement-learning runs.

    \b
    Example:
      rlaunch up pong-feudal --workers 8
      rlaunch attach
      rlaunch doctor pong-feudal
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="rlaunch")
    except UserError as error:
        output.fail(str(error), error.exit_status)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        output.fail(f"{place}{error.strerror or error}. Check the path, its permissions and free space.", 1)

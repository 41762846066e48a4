"""A Procfile and its .env file, read as `honcho start` reads them in the Procfile's folder."""

import os
import re
import shlex
from pathlib import Path

from rlaunch.common.errors import UserError
from rlaunch.config import document
from rlaunch.config.formats import shell
from rlaunch.config.formats.draft import THREADS_DIFFERENCE, Draft, Entry

FIRST_PORT, PORT_SPACING = "5000", 100


def _numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Without blank lines and comments."""
    try:
        lines = document.read_limited(path).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")]


def _dot_env(path: Path, draft: Draft) -> dict[str, str]:
    """Like honcho, this expands no variable, and drops the spaces that are not quoted."""
    variables = {}
    for number, line in _numbered_lines(path) if path.is_file() else ():
        try:
            tokens = list(shlex.shlex(line, posix=True))
        except ValueError as error:
            raise UserError(f"{path}:{number}: {str(error).lower()}. Correct it.") from None
        match tokens:
            case [name, "=", *parts] if parts and re.match("[A-Za-z_]", name):
                variables[name] = "".join(parts).replace("\\n", "\n").replace("\\t", "\t")
            case _:
                draft.tell(f"{path}:{number} is not NAME=value, so it is left out, as honcho leaves it out.")
    if variables:
        draft.tell(f"The variables of {path} are copied into the profile. Keep it private if they are secrets.")
    return variables


def _commands(draft: Draft) -> dict[str, str]:
    commands, skipped = dict[str, str](), []
    for number, line in _numbered_lines(draft.path):
        if not (match := re.fullmatch(r"([A-Za-z0-9_-]+):\s*(\S.*)", line)):
            skipped.append(number)
        elif match[1] in commands:
            raise UserError(f"{draft.path}:{number}: '{match[1]}' is named twice. Rename one.")
        else:
            commands[match[1]] = match[2]
    if skipped and not commands:
        raise UserError(
            f"{draft.path}:{skipped[0]}: expected `name: command`, as in a Procfile. A tmuxp file needs `windows:`."
        )
    for number in skipped:
        draft.tell(f"{draft.path}:{number} does not begin with `name:`, so it is left out, as honcho leaves it out.")
    return commands


def read(draft: Draft) -> None:
    folder, commands = draft.path.parent.resolve(), _commands(draft)
    variables = _dot_env(draft.path.with_name(".env"), draft)
    port = variables.get("PORT", os.environ.get("PORT", FIRST_PORT)).strip()
    if not re.fullmatch(r"[0-9]{1,5}", port):
        raise UserError(f"PORT is '{port}', in .env or in your environment. Set it to a number.")
    for index, (name, line) in enumerate(commands.items()):
        environ = {"HONCHO_PROCESS_NAME": f"{name}.1", **variables, "PORT": str(int(port) + PORT_SPACING * index)}
        if "PATH" not in environ and (simple := shell.simple_command(line)):
            argv, environ = simple.argv, environ | simple.assignments
        else:
            argv = ["sh", "-c", line + "\nwait" * shell.leaves_work_running(line)]
        draft.add(
            name, Entry(argv, None if folder == Path.cwd() else str(folder), {**environ}, shell.is_viewer([line]))
        )
    if commands and "PORT" not in variables:
        draft.tell(f"PORT is fixed at what honcho would give now, from {port} up. For a free one, write {{port.NAME}}.")
    if len(commands) > 1:
        draft.tell(
            "honcho ends all processes when any one exits. rlaunch does so when one fails, and otherwise waits for "
            "them all. To end the run with one of them, give it `main: true`."
        )
    if commands:
        draft.tell(THREADS_DIFFERENCE)

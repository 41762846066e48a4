"""A profile in the making, with the ways in which it will differ from the file that it comes from."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlaunch.common.errors import UserError
from rlaunch.config.formats import shell
from rlaunch.config.placeholders import escape
from rlaunch.config.schema import MAX_PROCESSES, PROFILE_VERSION

THREADS_DIFFERENCE = "rlaunch sets OMP_NUM_THREADS and its like where they are unset. To choose, set `threads`."


@dataclass
class Entry:
    """A process. Its texts mean just what they say: placeholders are escaped when it is written."""

    argv: list[str]
    cwd: str | None
    environ: dict[str, str | list[str]]
    is_viewer: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


def _escaped(value: str | list[str]) -> str | list[str]:
    return escape(value) if isinstance(value, str) else list(map(escape, value))


class Draft:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.python: str | None = None
        self.entries: dict[str, Entry] = {}
        self.differences: list[str] = []

    def tell(self, difference: str) -> None:
        self.differences.append(difference)

    def add(self, wanted: str, entry: Entry) -> str:
        """Under a valid name that is not taken, which it returns."""
        if len(self.entries) == MAX_PROCESSES:
            raise UserError(f"{self.path} has more than {MAX_PROCESSES:,} commands, the limit. Split it.")
        base = re.sub(r"[^A-Za-z0-9_-]+", "-", wanted).strip("-_")[:50]
        base = base if re.match("[A-Za-z]", base) and base != "overview" else f"process-{base}".rstrip("-")
        name, number, taken = base, len(self.entries), {known.casefold() for known in self.entries}
        while name.casefold() in taken:
            name, number = f"{base}-{number}", number + 1
        self.entries[name] = entry
        return name

    def _check_syntax(self, name: str, argv: list[str]) -> None:
        if argv[1:2] == ["-c"] and argv[0] in ("bash", "sh") and shutil.which(argv[0]):
            parsed = subprocess.run([argv[0], "-n", *argv[1:3]], capture_output=True, text=True, errors="replace")
            if parsed.returncode:
                problem = re.sub(r"^.*?\d: ", "", parsed.stderr.partition("\n")[0])
                self.tell(f"{argv[0]} cannot read the command of '{name}': {problem}. Correct it.")

    def _python_on_path(self) -> str | None:
        """A shell looks on PATH. With no `python` key and no active environment, rlaunch would use its own."""
        commands = (command for entry in self.entries.values() for command in shell.commands_in(_text(entry.argv)))
        used = {command.split()[0] for command in commands}
        names = (name for name in ("python", "python3") if name in used and not os.path.isdir(name))
        return next((name for name in names if shutil.which(name)), None)

    def _shared_environ(self) -> dict[str, str | list[str]]:
        first, *others = (entry.environ for entry in self.entries.values())
        if not others or any(isinstance(value, list) for environ in (first, *others) for value in environ.values()):
            return {}  # a process's list would see the shared variables, where it should see the caller's
        return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}

    def profile(self) -> dict[str, Any]:
        if not self.entries:
            raise UserError(" ".join([f"{self.path} holds no command to run.", *self.differences[:3]]))
        shared, processes, python = self._shared_environ(), {}, self.python or self._python_on_path()
        has_work = any(not entry.is_viewer and "ready" not in entry.settings for entry in self.entries.values())
        for name, entry in self.entries.items():
            if "\0" in "".join(entry.argv):
                raise UserError(f"{self.path}: the command of '{name}' holds a NUL character. Remove it.")
            self._check_syntax(name, entry.argv)
            # rlaunch takes both names for one interpreter, and on this machine they are two.
            is_other = (python, entry.argv[0]) == ("python", "python3") and _found("python") != _found("python3")
            settings = {
                "command": _escaped(["env"] * is_other + entry.argv),
                "cwd": entry.cwd and escape(entry.cwd),
                "environ": {key: _escaped(value) for key, value in entry.environ.items() if key not in shared},
                **entry.settings,
            }
            if entry.is_viewer and has_work:
                settings |= {"optional": True, "independent": False}
                self.tell(f"'{name}' looks like a monitor, editor or prompt, so it is optional: it ends with the run.")
            if "PATH" in entry.environ:
                self.tell("The folder of the run's Python goes in front of the PATH that the file sets.")
            processes[name] = {key: value for key, value in settings.items() if value}
        profile = {
            "version": PROFILE_VERSION,
            "description": f"Imported from {self.path.name}",
            "python": python,
            "environ": {key: _escaped(value) for key, value in shared.items()},
            "processes": processes,
        }
        return {key: value for key, value in profile.items() if value}


def _found(program: str) -> str:
    return os.path.realpath(shutil.which(program) or program)


def _text(argv: list[str]) -> str:
    return argv[2] if argv[0] in ("bash", "sh") and len(argv) == 3 else argv[0]

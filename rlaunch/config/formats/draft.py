"""A profile in the making, with the ways in which it will differ from the file that it comes from."""

import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlaunch.common.errors import UserError
from rlaunch.config.formats import shell
from rlaunch.config.placeholders import escape
from rlaunch.config.schema import MAX_PROCESSES, PROFILE_VERSION

THREADS_DIFFERENCE = "rlaunch sets OMP_NUM_THREADS and its like where they are unset. To choose, set `threads`."
OPEN = "\ue002"  # stands for the brace of a placeholder that is meant as one


def placeholder(name: str) -> str:
    return f"{OPEN}{name}}}"


@dataclass
class Entry:
    """A process. Its texts mean just what they say: placeholders are escaped when it is written."""

    argv: list[str]
    cwd: str | None
    environ: dict[str, str | list[str]]
    is_viewer: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


def _escaped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_escaped, value))
    return value and escape(value).replace(OPEN, "{")


class Draft:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.python: str | None = None
        self.uses_path = False  # any of its commands may look for `python` on PATH, as a script that it calls does
        self.settings: dict[str, Any] = {}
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

    def _python_on_path(self) -> str | None:
        """A shell looks on PATH. With no `python` key and no active environment, rlaunch would use its own."""
        others = (entry for entry in self.entries.values() if not entry.settings.get("python"))
        commands = (command for entry in others for command in shell.commands_in(_text(entry.argv)))
        used = {command.split()[0] for command in commands}
        used = used & {"python", "python3"} or ({"python", "python3"} if self.uses_path else set())
        names = (name for name in sorted(used) if not os.path.isdir(name))
        return next((name for name in names if shutil.which(name)), None)

    def _shared_python(self) -> str | None:
        """A monitor, or a step that makes folders, does as well in any."""
        workers = [it for it in self.entries.values() if not it.is_viewer and it.argv[0] != "mkdir"]
        pythons = {entry.settings.get("python") for entry in workers}
        return pythons.pop() if len(pythons) == 1 else None

    def _shared_environ(self) -> dict[str, str | list[str]]:
        first, *others = [it.environ for it in self.entries.values() if it.argv[0] != "mkdir"] or [{}]
        if not others or any(isinstance(value, list) for environ in (first, *others) for value in environ.values()):
            return {}  # a process's list would see the shared variables, where it should see the caller's
        return {name: value for name, value in first.items() if all(other.get(name, 0) == value for other in others)}

    def profile(self) -> dict[str, Any]:
        if not self.entries:
            raise UserError(" ".join([f"{self.path} holds no command to run.", *self.differences[:3]]))
        shared, processes = self._shared_environ(), {}
        python = self.python or self._shared_python() or self._python_on_path()
        has_work = any(not (it.is_viewer or "exit" in it.settings.get("ready", ())) for it in self.entries.values())
        for name, entry in self.entries.items():
            if "\0" in "".join(entry.argv):
                raise UserError(f"{self.path}: the command of '{name}' holds a NUL character. Remove it.")
            # rlaunch takes both names for one interpreter, and on this machine they are two.
            own = entry.settings.get("python")
            is_other = (own or python, entry.argv[0]) == ("python", "python3") and _found("python") != _found("python3")
            settings = {
                "command": _escaped(["env"] * is_other + entry.argv),
                "cwd": _escaped(entry.cwd),
                "environ": {key: _escaped(value) for key, value in entry.environ.items() if key not in shared},
                **entry.settings,
                "python": own != python and own,
            }
            if entry.is_viewer and has_work:
                settings |= {"optional": True, "independent": False}
                self.tell(f"'{name}' looks like a monitor, editor or prompt, so it is optional: it ends with the run.")
            if "PATH" in entry.environ and not own:
                self.tell("The folder of the run's Python goes in front of the PATH that the file sets.")
            processes[name] = {key: value for key, value in settings.items() if value}
        profile = {
            "version": PROFILE_VERSION,
            "description": f"Imported from {self.path.name}",
            "python": python,
            "environ": {key: _escaped(value) for key, value in shared.items()},
            **self.settings,
            "processes": processes,
        }
        return {key: value for key, value in profile.items() if value}


def _found(program: str) -> str:
    return os.path.realpath(shutil.which(program) or program)


def _text(argv: list[str]) -> str:
    return argv[2] if argv[0] in ("bash", "sh") and len(argv) == 3 else argv[0]

"""A tmuxp workspace, read as `tmuxp load` reads it in the current folder. Each pane becomes a process."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yaml import MappingNode, Node, SequenceNode

from rlaunch.common.errors import UserError
from rlaunch.config import document
from rlaunch.config.formats import shell
from rlaunch.config.formats.draft import THREADS_DIFFERENCE, Draft, Entry
from rlaunch.config.placeholders import variables_in

_EVERY_LEVEL = {"start_directory", "environment", "shell_command_before", "suppress_history"}
_TYPING = {"enter", "sleep_before", "sleep_after"}
_SESSION_KEYS = {*_EVERY_LEVEL, "session_name", "windows", "before_script"}
_WINDOW_KEYS = {*_EVERY_LEVEL, "window_name", "panes", "window_shell"}
_PANE_KEYS = {*_EVERY_LEVEL, *_TYPING, "shell_command", "shell"}

Level = dict[str, Any]


@dataclass
class _Pane:
    name: str
    lines: list[str]
    cwd: str | None
    environ: dict[str, str | list[str]]


def _texts(node: Node) -> Any:
    """Every scalar as it was typed."""
    if isinstance(node, MappingNode):
        return {str(key.value): _texts(value) for layer in document.layers(node) for key, value in layer}
    if isinstance(node, SequenceNode):
        return [_texts(item) for item in node.value]
    return None if document.is_null(node) else node.value


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _is_on(value: Any) -> bool:
    return value is not None and str(value).lower() not in ("false", "no", "off", "0", "")


def _stock_venv(line: str, cwd: str | None) -> str | None:
    """The interpreter of the venv that `line` activates, if that is all that it does."""
    if not (match := re.fullmatch(r"(?:source|\.) +((?:~/)?[\w./-]+)/bin/activate", line.strip())):
        return None
    venv = Path(cwd or ".", os.path.expanduser(match[1]))
    return str(venv / "bin/python") if shell.is_stock_venv(venv) else None


def _absorb(pane: _Pane) -> None:
    """Turn the leading lines that plainly change folder or export variables into settings."""
    while len(pane.lines) > 1:
        match shell.plain_words(pane.lines[0]):
            case ["cd", word] if os.path.isdir(to := os.path.join(pane.cwd or "", shlex.split(word)[0])):
                pane.cwd = os.path.normpath(to)
            case ["export", *words] if len(set_ := shell.assignments(words)) == len(words) and "PATH" not in set_:
                pane.environ |= set_
            case _:
                return
        del pane.lines[0]


class _Workspace:
    def __init__(self, session: Level, draft: Draft) -> None:
        self._session, self._draft, self._tell = session, draft, draft.tell
        self._unknown: list[str] = []
        self._pauses = 0.0  # tmuxp builds the panes in turn, so a pause delays all that follow
        self._home = str(draft.path.absolute().parent)
        self._folder = self._start(session, self._home)

    def _refuse(self, problem: str) -> UserError:
        return UserError(f"{self._draft.path}: {problem}")

    def _text(self, level: Level, key: str) -> str:
        if not isinstance(value := level.get(key) or "", str):
            raise self._refuse(f"`{key}` must be text. If it holds ': ' or brackets, quote it.")
        return value

    def _expanded(self, level: Level, key: str) -> str:
        text = self._text(level, key)
        for name in variables_in(text):
            now = "has the value that it has now" if name in os.environ else "is not set now, and stays as text"
            self._tell(f"${name} in `{key}` {now}, whatever it is when the run starts.")
        return os.path.expandvars(os.path.expanduser(text))

    def _start(self, level: Level, above: str) -> str:
        """Only a path that begins with a dot is taken from `above`."""
        start = self._expanded(level, "start_directory")
        return os.path.realpath(os.path.join(above, start)) if start.startswith(".") else start

    def _environment(self, level: Level, folder: str) -> Iterator[tuple[str, str | list[str]]]:
        """A value with a variable becomes a list, which is expanded at launch and so copies no secret."""
        if not isinstance(variables := level.get("environment") or {}, dict):
            raise self._refuse("`environment` must be lines of NAME: value.")
        for name in variables:
            value = os.path.expanduser(self._text(variables, name))
            if os.path.expandvars(value).startswith("."):
                value = str(Path(folder, value))
            for unset in (used for used in variables_in(value) if not os.environ.get(used)):
                self._tell(f"If ${unset} is still unset or empty at launch, what uses it in {name} is left out.")
            yield name, (value.split(":") if name.endswith("PATH") else [value]) if variables_in(value) else value

    def _commands(self, value: Any) -> list[Level]:
        items = _as_list(value.get("shell_command") if isinstance(value, dict) else value)
        if items in (["blank"], ["pane"], [None]):
            return []
        commands = [item if isinstance(item, dict) else {"cmd": item} for item in items]
        for command in commands:
            if "cmd" not in command:
                raise self._refuse(f"the command `{next(iter(command), '')}: ...` holds ': '. Put it in quotes.")
            self._unknown += command.keys() - {"cmd", *_TYPING}
        return commands

    def _seconds(self, value: Any) -> float:
        if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", str(value or 0)):
            raise self._refuse(f"`sleep_before` and `sleep_after` take seconds, such as 2 or 0.5. Got '{value}'.")
        return float(value or 0)

    def _entered(self, name: str, levels: list[Level]) -> Iterator[str]:
        """The lines that tmuxp types and enters. A command's `enter` and pauses hold for those after it too."""
        commands = [command for level in levels for command in self._commands(level.get("shell_command_before"))]
        commands += self._commands(levels[-1].get("shell_command"))
        space = " " * _is_on(next((lv["suppress_history"] for lv in levels[::-1] if "suppress_history" in lv), True))
        typing, typed, slept = {"enter": True, **levels[-1]}, "", 0.0
        for command in commands:
            typing |= command
            self._pauses += self._seconds(typing.get("sleep_before"))
            typed += space + self._text(command, "cmd") + "\n" * _is_on(typing["enter"])
            entered, _, typed = typed.rpartition("\n")
            if entered.strip():
                if self._pauses > slept:
                    self._tell("The pauses of `sleep_before` and `sleep_after` are `sleep` lines. See also `after`.")
                    yield f"sleep {self._pauses - slept:g}"
                slept = self._pauses
                yield entered.lstrip(" ").rstrip("\n")
            self._pauses += self._seconds(typing.get("sleep_after"))
        if typed.strip():
            self._tell(f"`{typed.strip()}` in '{name}' is left out: with `enter: false`, tmuxp only types it.")

    def _lines(self, name: str, levels: list[Level]) -> list[str]:
        lines = list(self._entered(name, levels))
        program = self._text(levels[2], "shell") or self._text(levels[1], "window_shell")
        if re.fullmatch(r"(\S*/)?(z|fi|da|k|t?c)?sh( -\S+)*", program) and lines:
            self._tell(f"'{name}' runs in bash, and not in {program}.")
        elif program and not re.fullmatch(r"(\S*/)?bash( -\S+)*", program):
            if lines:
                self._tell(f"The lines of '{name}' are the standard input of {program}, and it ends after them.")
            return [shell.with_input(program, lines) if lines else program]
        for index, line in enumerate(lines[:-1]):
            if shell.opens_prompt(line):
                self._tell(f"In '{name}', the lines after `{line}` are its standard input, and it ends after them.")
                return [*lines[:index], shell.with_input(line.rstrip(), lines[index + 1 :])]
        return lines

    def _panes(self, window: Level, title: str) -> Iterator[_Pane]:
        self._unknown += window.keys() - _WINDOW_KEYS
        own_folder = self._start(window, self._folder)
        folder = os.path.join(self._folder, own_folder) if own_folder else self._folder
        items = _as_list(window.get("panes")) or [None]
        for index, item in enumerate(items):
            pane = item if isinstance(item, dict) else {"shell_command": item}
            self._unknown += pane.keys() - _PANE_KEYS
            name = f"{title}-{index}" if len(items) > 1 else title
            environ = dict(self._environment(self._session, self._home))
            # A pane's variables replace its window's, and do not add to them.
            environ |= self._environment(pane if "environment" in pane else window, os.getcwd())
            lines = self._lines(name, [self._session, window, pane])
            if shell.is_idle(lines):
                self._tell(f"'{name}' is left out, since it is only an idle shell.")
            else:
                yield _Pane(name, lines, self._start(pane, own_folder or self._folder) or folder or None, environ)

    def _tell_of_variables(self, pane: _Pane) -> None:
        """tmuxp replaces each `$NAME` that is set where it was called, before any shell has seen the line."""
        script = "\n".join(pane.lines)
        changed = {*pane.environ, *re.findall(r"\b(\w+)(?:=| in )", re.sub(r"\b(\w+)=\S*\$\{?\1\b", "", script))}
        changed |= {"PWD"} if pane.cwd or re.search(r"\bcd\b", script) else set()
        changed |= {"PATH", "VIRTUAL_ENV", "CONDA_PREFIX"} if re.search(r"activate\b", script) else set()
        quoted = variables_in(" ".join(re.findall(r"'[^']*'|\\\$\{?\w+\}?|<<[\s\S]*", script)))
        for name in dict.fromkeys(variables_in(script)):
            if name in os.environ and (
                name in changed or name in quoted or re.search(r"[\s;&|<>()#~$`'\"\\]", os.environ[name])
            ):
                self._tell(f"tmuxp puts in ${name} of '{pane.name}' as it loads the file. Here the shell reads it.")

    def _take_venv(self, panes: list[_Pane]) -> None:
        """The `python` key holds for every process, so it can stand only for a line that they all have."""
        found = {_stock_venv(pane.lines[0], pane.cwd) if len(pane.lines) > 1 else None for pane in panes}
        if len(found) == 1 and (python := found.pop()) and not self._session.get("before_script"):
            self._draft.python = python
            for pane in panes:
                del pane.lines[0]
                _absorb(pane)

    def _entry(self, pane: _Pane) -> Entry:
        simple = shell.simple_command(pane.lines[0]) if len(pane.lines) == 1 and "PATH" not in pane.environ else None
        if simple:
            return Entry(simple.argv, pane.cwd, pane.environ | simple.assignments, shell.is_viewer(pane.lines))
        if any("|" in shell.operators(line) for line in pane.lines) and not shell.can_report_pipes(pane.lines):
            self._tell(f"In '{pane.name}', a crash on the left of a pipe does not count as a failure.")
        if shell.is_viewer(pane.lines[-1:]) and not shell.is_viewer(pane.lines):
            self._tell(f"'{pane.name}' ends with `{pane.lines[-1]}`, so the run will not finish until you close that.")
        if len(pane.lines) > 1 or shell.operators(pane.lines[0]):
            self._tell("As in a pane, the lines after a failed command still run. The process then counts as failed.")
        return Entry(["bash", "-c", shell.bash_script(pane.lines)], pane.cwd, pane.environ, shell.is_viewer(pane.lines))

    def _before_script(self) -> list[str]:
        """Its process's name, if there is one. tmuxp runs it without a shell, and without the session's variables."""
        if not (script := self._expanded(self._session, "before_script")):
            return []
        try:
            argv = shlex.split(str(Path(self._home, script)) if script.startswith(".") else script) or ["true"]
        except ValueError as error:
            raise self._refuse(f"`before_script`: {str(error).lower()}. Correct it.") from None
        ready = {"exit": True}
        return [self._draft.add("before-script", Entry(argv, self._folder or None, {}, settings={"ready": ready}))]

    def read(self) -> None:
        self._unknown += self._session.keys() - _SESSION_KEYS
        panes: list[_Pane] = []
        for number, window in enumerate(_as_list(self._session["windows"])):
            if not isinstance(window, dict):
                raise self._refuse(f"window {number + 1} must have `window_name` and `panes`.")
            panes += self._panes(window, self._text(window, "window_name") or f"window-{number}")
        for pane in panes:
            self._tell_of_variables(pane)
            if pane.cwd and not os.path.isdir(pane.cwd):
                self._tell(f"There is no folder {pane.cwd}. tmux would start elsewhere, and rlaunch will refuse.")
            _absorb(pane)
        self._take_venv(panes)
        after = self._before_script()
        for pane in panes:
            entry = self._entry(pane)
            entry.settings = {"after": after.copy(), "independent": len(panes) > 1}
            self._draft.add(pane.name, entry)
        if self._unknown:
            self._tell(f"These keys are left out: {', '.join(sorted(set(self._unknown)))}.")
        if panes:
            self._tell("No ~/.bashrc is read, so your aliases and functions are unknown.")
            self._tell(THREADS_DIFFERENCE)


def read(root: Node | None, draft: Draft) -> None:
    session = root and _texts(root)
    if not isinstance(session, dict) or "windows" not in session:
        raise UserError(f"{draft.path} has no `windows:`, so it is not a tmuxp file.")
    _Workspace(session, draft).read()

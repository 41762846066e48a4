"""tmuxp files and Procfiles as profiles. Their commands were typed for a shell, and ours run without one."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yaml import MappingNode, Node, SequenceNode

from rlaunch.common.errors import UserError
from rlaunch.config import document
from rlaunch.config.load import bind_profile
from rlaunch.config.schema import PROFILE_VERSION
from rlaunch.config.writing import to_yaml

_PROCFILE_LINE = re.compile(r"\s*([\w-]+)\s*:\s*(\S.*)")
_NEEDS_SHELL = re.compile(r"[|&;<>()$`*?\n#]|\s~|^(source|\.|cd|export|ulimit|exec|module)\s")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VENV = re.compile(r"(?:source|\.)\s+(\S+)/bin/activate")
_CONDA = re.compile(r"(?:conda|mamba|micromamba|source)\s+activate\b.*|workon\s.*")
_SHARED_KEYS = {"start_directory", "environment", "shell_command_before"}


def _texts(node: Node) -> Any:
    """Every scalar as it was typed."""
    if isinstance(node, MappingNode):
        return {str(key.value): _texts(value) for layer in document.layers(node) for key, value in layer}
    if isinstance(node, SequenceNode):
        return [_texts(item) for item in node.value]
    return None if document.is_null(node) else node.value


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


class _Builder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.profile: dict[str, Any] = {
            "version": PROFILE_VERSION,
            "description": f"Imported from {path.name}",
        }
        self.processes: dict[str, dict[str, Any]] = {}
        self.left_out: list[str] = []

    def _unique(self, wanted: str) -> str:
        base = re.sub(r"[^A-Za-z0-9_-]+", "-", wanted).strip("-_")[:50]
        base = base if re.match("[A-Za-z]", base) and base != "overview" else f"process-{base}".rstrip("-")
        name, number, taken = base, len(self.processes), {known.casefold() for known in self.processes}
        while name.casefold() in taken:
            name, number = f"{base}-{number}", number + 1
        return name

    def _absorb(self, line: str, process: dict[str, Any]) -> bool:
        """Turn a line that only prepares the shell into settings."""
        if match := _VENV.fullmatch(line):
            python = str(Path(process.get("cwd", "."), Path(match[1]).expanduser(), "bin/python"))
            return bool(self.profile.setdefault("python", python) == python)
        if _CONDA.fullmatch(line):
            self.left_out.append(f"`{line}`: activate it before `rlaunch up`, or set `python`.")
            return True
        if re.search(r"[|&;<>()$`*?\n#]", line):
            return False
        command, *words = shlex.split(line)
        if command == "cd" and len(words) == 1:
            process["cwd"] = str(Path(process.get("cwd", "."), Path(words[0]).expanduser()))
            return True
        if command == "export" and all(map(_ASSIGNMENT.fullmatch, words)) and "~" not in line:
            process["environ"] |= dict(word.split("=", 1) for word in words)
            return True
        return False

    def add(self, wanted: str, lines: list[str], cwd: str | None, environ: dict[str, str]) -> None:
        name = self._unique(wanted)
        process: dict[str, Any] = {"command": None, "environ": dict(environ), **({"cwd": cwd} if cwd else {})}
        lines = [line.strip() for line in lines if line.strip()]
        try:
            while lines and self._absorb(lines[0], process):
                del lines[0]
            script = "\n".join(lines)
            words = [] if _NEEDS_SHELL.search(script) else shlex.split(script)
        except ValueError as error:
            raise UserError(f"{self.path}: the command of '{wanted}': {str(error).lower()}. Correct it.") from None
        if not script:
            self.left_out.append(f"'{wanted}', which is only an idle shell.")
            return
        while len(words) > 1 and (match := _ASSIGNMENT.fullmatch(words[0])):
            process["environ"][match[1]] = match[2]
            del words[0]
        process["command"] = words or ["bash", "-c", script]
        if re.search(r"\$\{?PORT\b", script):
            process["environ"].setdefault("PORT", f"{{port.{name}}}")
        if re.search(r"(^|\n)(htop|top|nvtop|watch|tensorboard)\b", script):
            process["optional"] = True
        if re.search(r"(^|[\n;&]\s*)sleep\s", script) and not words:
            self.left_out.append(f"the order that `sleep` in '{name}' hints at: it still sleeps; see `after`.")
        self.processes[name] = {key: value for key, value in process.items() if value}

    def _commands(self, value: Any, place: str) -> Iterator[str]:
        for item in _as_list(value):
            if isinstance(item, dict):
                self.left_out += [f"{key} of {place}." for key in item if key not in ("cmd", "shell_command")]
                yield from self._commands(item.get("cmd", item.get("shell_command")), place)
            elif isinstance(item, str) and item not in ("blank", "pane"):
                yield item

    def add_pane(self, name: str, levels: list[dict[str, Any]]) -> None:
        """`levels` are the session, the window and the pane; the inner ones refine the outer."""
        folder, environ, lines = None, dict[str, str](), list[str]()
        for level in levels:
            if start := level.get("start_directory"):
                folder = (folder or self.path.absolute().parent) / Path(str(start)).expanduser()
            variables = level.get("environment") or {}
            if not isinstance(variables, dict):
                raise UserError(f"{self.path}: `environment` must be lines of NAME: value.")
            environ |= {key: value or "" for key, value in variables.items()}
            lines += self._commands(level.get("shell_command_before"), f"'{name}'")
        for text in (str(folder), *environ.values()):
            if "$" in str(text):
                self.left_out.append(f"the expansion of a $variable in the folder or environment of '{name}'.")
        own = list(self._commands(levels[-1].get("shell_command"), f"'{name}'"))
        self.add(name, lines + own if own else [], str(folder) if folder else None, environ)

    def read_tmuxp(self, session: dict[str, Any]) -> None:
        self.left_out += [f"{key}." for key in session if key not in {"windows", "session_name", *_SHARED_KEYS}]
        for number, window in enumerate(_as_list(session["windows"])):
            if not isinstance(window, dict):
                raise UserError(f"{self.path}: window {number + 1} must have `window_name` and `panes`.")
            title, panes = str(window.get("window_name") or f"window-{number}"), _as_list(window.get("panes"))
            known = {"window_name", "panes", *_SHARED_KEYS}
            self.left_out += [f"{key} of window '{title}'." for key in window if key not in known]
            for index, item in enumerate(panes):
                pane = item if isinstance(item, dict) else {"shell_command": item}
                name = f"{title}-{index}" if len(panes) > 1 else title
                self.left_out += [f"{key} of '{name}'." for key in pane if key not in {"shell_command", *_SHARED_KEYS}]
                self.add_pane(name, [session, window, pane])

    def read_procfile(self, text: str) -> None:
        folder = self.path.absolute().parent
        for number, line in enumerate(text.splitlines(), 1):
            if match := _PROCFILE_LINE.fullmatch(line):
                self.add(match[1], [match[2]], None if folder == Path.cwd() else str(folder), {})
            elif line.strip() and not line.lstrip().startswith("#"):
                raise UserError(
                    f"{self.path}:{number}: expected `name: command`, as in a Procfile. A tmuxp file needs `windows:`."
                )
        if (folder / ".env").exists():
            self.left_out.append(".env: export its variables before `rlaunch up`, or put them under `environ`.")


def convert(path: Path) -> tuple[str, list[str]]:
    """The profile's YAML, and what could not be carried over."""
    content, builder = document.read_limited(path), _Builder(path)
    if path.suffix.lower() in (".yaml", ".yml", ".json") or re.search(rb"(?m)^windows:\s*$", content):
        node = document.parse(content, str(path))
        session = node and _texts(node)
        if not isinstance(session, dict) or "windows" not in session:
            raise UserError(f"{path} has no `windows:`, so it is not a tmuxp file.")
        builder.read_tmuxp(session)
    else:
        try:
            builder.read_procfile(content.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise UserError(f"{path}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if not builder.processes:
        raise UserError(f"{path} holds no command to run.")
    text = to_yaml(builder.profile | {"processes": builder.processes})
    converted = document.parse(text.encode(), f"{path}, once converted")
    assert converted
    bind_profile([converted], [])
    return text, list(dict.fromkeys(builder.left_out))

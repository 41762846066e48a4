"""`{placeholders}` in the commands of users' own scripts."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping

from rlaunch.config.schema import Environ, ProcessSettings, Profile

NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"
# ${...} belongs to a shell that the command may start.
_PLACEHOLDER = re.compile(
    rf"(?<!\$)\{{(index|workers|run_dir|run_name|seed|steps|env_id|python|(?:port|host|vars)\.{NAME})\}}"
)
# Stands for "{", unless the profile has a var of this name.
_BRACE = "vars.brace"
VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


def escape(text: str) -> str:
    """What `fill` turns back into `text`."""
    return _PLACEHOLDER.sub(lambda match: f"{{{_BRACE}}}{match[1]}}}", text)


def variables_in(text: str) -> list[str]:
    """The names that `text` writes as `$NAME` or `${NAME}`."""
    return [match[1] or match[2] for match in VARIABLE.finditer(text)]


def has_placeholder(value: str | tuple[str, ...] | None) -> bool:
    return any(map(_PLACEHOLDER.search, value if isinstance(value, tuple) else [value or ""]))


def split_command(command: str | tuple[str, ...]) -> list[str]:
    if isinstance(command, str):
        return shlex.split(command.replace("\\\n", ""))
    return list(command)


def used_by(profile: Profile, process: ProcessSettings) -> Iterator[str]:
    texts = [*split_command(process.command), process.cwd]
    for value in (profile.environ | process.environ).values():
        texts += value if isinstance(value, tuple) else [value]
    if process.ready:
        texts += [process.ready.file, process.ready.output]
    for text in texts:
        yield from (name for name in _PLACEHOLDER.findall(text or "") if name != _BRACE)


def fill(text: str, values: Mapping[str, str]) -> str:
    """One pass, so that a value which looks like a placeholder stays text."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], "{" if match[1] == _BRACE else match[0]), text)


def _joined(items: tuple[str, ...], environ: Mapping[str, str], values: Mapping[str, str]) -> str | None:
    """A search path. An item that needs an unset variable is left out, since an empty item means the current folder."""
    either = re.compile(f"{VARIABLE.pattern}|{_PLACEHOLDER.pattern}", re.ASCII)

    def expand(match: re.Match[str]) -> str:
        return fill(match[0], values) if match[3] else environ[match[1] or match[2]]

    known = [item for item in items if all(map(environ.get, variables_in(item)))]
    return os.pathsep.join(either.sub(expand, os.path.expanduser(item)) for item in known) if known else None


def overlay(environ: Mapping[str, str], changes: Environ, values: Mapping[str, str]) -> dict[str, str]:
    """`environ` with a profile's variables on top. Null unsets one, and a list may build on those beneath it."""
    filled = {
        name: _joined(value, environ, values) if isinstance(value, tuple) else value and fill(value, values)
        for name, value in changes.items()
    }
    return {name: value for name, value in {**environ, **filled}.items() if value is not None}


def _names_after(prefix: str, profile: Profile) -> list[str]:
    used = (name for process in profile.processes.values() for name in used_by(profile, process))
    return list(dict.fromkeys(name.removeprefix(prefix) for name in used if name.startswith(prefix)))


def port_names(profile: Profile) -> list[str]:
    return _names_after("port.", profile)


def host_names(profile: Profile) -> list[str]:
    return _names_after("host.", profile)


def host_process(profile: Profile, name: str) -> str | None:
    """The process that `{host.NAME}` means. Of those with a `count`, the plain name means the first."""
    if name in profile.processes:
        return name if profile.processes[name].count is None else f"{name}-0"
    base, _, index = name.rpartition("-")
    is_counted = base in profile.processes and profile.processes[base].count is not None
    return name if is_counted and index.isdecimal() else None

"""`{placeholders}` in the commands of users' own scripts."""

import re
import shlex
from collections.abc import Iterator, Mapping

from rlaunch.config.schema import Environ, ProcessSettings, Profile

NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"
# ${...} belongs to a shell that the command may start.
_PLACEHOLDER = re.compile(
    rf"(?<!\$)\{{(index|workers|run_dir|run_name|seed|steps|env_id|python|(?:port|host|vars)\.{NAME})\}}"
)


def split_command(command: str | tuple[str, ...]) -> list[str]:
    if isinstance(command, str):
        return shlex.split(command.replace("\\\n", ""))
    return list(command)


def used_by(profile: Profile, process: ProcessSettings) -> Iterator[str]:
    texts = [*split_command(process.command), process.cwd, *(profile.environ | process.environ).values()]
    if process.ready:
        texts += [process.ready.file, process.ready.output]
    for text in texts:
        yield from _PLACEHOLDER.findall(text or "")


def fill(text: str, values: Mapping[str, str]) -> str:
    """One pass, so that a value which looks like a placeholder stays text."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def overlay(environ: Mapping[str, str], changes: Environ, values: Mapping[str, str]) -> dict[str, str]:
    """`environ` with a profile's variables on top. Null unsets one."""
    filled = {name: value and fill(value, values) for name, value in changes.items()}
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

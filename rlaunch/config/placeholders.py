"""`{placeholders}` in the commands of users' own scripts, and `$VARIABLES` under `environ`."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from msgspec import convert, to_builtins

from rlaunch.config.schema import Environ, ProcessSettings, Profile
from rlaunch.runs.records import Process

NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"
# ${...} belongs to a shell that the command may start.
_PLACEHOLDER = re.compile(
    r"(?<!\$)\{(index|workers|run_dir|after\.run_dir|run_name|seed|steps|env_id|python|gpus"
    rf"|(?:(?:port|host)\.{NAME}|vars\.{NAME}(?:\.[\w-]{{1,64}})*)(?:\{{index\}})?)\}}"
)
# What `{gpus}` stands for until they are dealt, which on Slurm only the node can do.
UNDEALT_GPUS = "{gpus of this process}"
# Stands for "{", unless the profile has a var of this name.
_BRACE = "vars.brace"
VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


def escape(text: str) -> str:
    """What `fill` turns back into `text`."""
    return _PLACEHOLDER.sub(lambda match: f"{{{_BRACE}}}{escape(match[1])}}}", text)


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
    """`{port.a-{index}}` counts once for each replica."""
    texts = [*split_command(process.command), process.cwd]
    for value in (profile.environ | process.environ).values():
        texts += value if isinstance(value, tuple) else [value]
    if process.ready:
        texts += [process.ready.file, process.ready.output]
        texts += [process.ready.http, *split_command(process.ready.command or ())]
    if process.health:
        texts += [process.health.http, *split_command(process.health.command or ())]
    replicas = range(max(1, process.instances(profile.workers or 1)))
    for name in (name for text in texts for name in _PLACEHOLDER.findall(text or "") if name != _BRACE):
        yield from dict.fromkeys(name.replace("{index}", str(index)) for index in replicas)


def fill(text: str, values: Mapping[str, str]) -> str:
    """One pass, so that a value which looks like a placeholder stays text."""

    def value_of(match: re.Match[str]) -> str:
        name = match[1].replace("{index}", values.get("index", "{index}"))
        return values.get(name, "{" if name == _BRACE else match[0])

    return _PLACEHOLDER.sub(value_of, text)


def fill_command(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """An empty `{vars.NAME}` is an option's value where it follows one. Elsewhere it is a switch that is off.

    So is, anywhere, one of the `{vars._NAME}` that are derived from another tool's file.
    """

    def is_value(before: str, word: str) -> bool:
        return not word or (bool(re.fullmatch(r"--?[A-Za-z][^=]*", before)) and not word.startswith("{vars._"))

    pairs = zip(["", *words], words, strict=False)
    return [filled for before, word in pairs if (filled := fill(word, values)) or is_value(before, word)]


def with_gpus(process: Process, mask: str) -> Process:
    """The process with `{gpus}` filled in."""

    def filled(value: object) -> object:
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(filled, value)]
        return value.replace(UNDEALT_GPUS, mask) if isinstance(value, str) else value

    return convert(filled(to_builtins(process)), Process)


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


def _environ_warnings(changes: Environ, beneath: Mapping[str, str]) -> Iterator[str]:
    """They quote no value, and no name that could be part of a password."""
    for name, value in changes.items():
        if isinstance(value, tuple):
            for used in variables_in(os.pathsep.join(value)):
                if used not in (name, "CUDA_VISIBLE_DEVICES") and not beneath.get(used):
                    yield f"environ.{name}: ${used} is not set, so the item that uses it is left out."
        elif value:
            for used in variables_in(value):
                if used == name or used in beneath or used in changes or name.endswith("PATH"):
                    example = f"[${used}, /more]" if used == name else f"[${used}/more]"
                    yield (
                        f"environ.{name} holds ${used} as literal text. "
                        f"To expand it, write the value as a list, such as `{name}: {example}`."
                    )


def environ_warnings(profile: Profile, caller: Mapping[str, str]) -> list[str]:
    """About values under `environ` that will not do what they seem to."""
    shared = overlay(caller, profile.environ, {})
    of_processes = (one for p in profile.processes.values() for one in _environ_warnings(p.environ, shared))
    return list(dict.fromkeys([*_environ_warnings(profile.environ, caller), *of_processes]))

"""A run's settings as a tracker may see them."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from rlaunch.config.placeholders import split_command
from rlaunch.config.schema import BUILT_IN_KEYS, SCRIPT_KEYS, Profile
from rlaunch.config.stored import flatten, public_settings

HIDDEN = "<hidden>"
MIN_SECRET_LENGTH = 6
# It ends a name, so that `api_key` is a secret, and `max_tokens` and `key_size` are not.
_SECRET = r"(?:key|token|secret|passw(?:or)?d|(?<![a-z])pass|credentials?|auth|authorization|webhook(?:[_-]url)?)"
_SECRET_NAME = re.compile(rf"{_SECRET}\Z", re.IGNORECASE)
_VALUE = r"""(?:(?:bearer|basic) +)?(?:'[^']*'|"[^"]*"|[^\s'"&]+)"""
_IN_TEXT = re.compile(rf"(?i)({_SECRET}(?:=|: *)|(?<!\S)-[\w.-]{{0,64}}{_SECRET} +){_VALUE}|(://)[^/\s@]+(?=@)")


def _hidden(value: Any, known: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: HIDDEN if _SECRET_NAME.search(str(key)) else _hidden(inner, known) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(inner, known) for inner in value]
    if not isinstance(value, str):
        return value
    for secret in known:
        value = value.replace(secret, HIDDEN)
    return _IN_TEXT.sub(lambda match: (match[1] or match[2]) + HIDDEN, value)


def _command(command: str | tuple[str, ...], known: list[str]) -> str:
    words = split_command(command)
    return shlex.join(
        HIDDEN if before.startswith("-") and _SECRET_NAME.search(before) else _hidden(word, known)
        for before, word in zip(["", *words], words, strict=False)
    )


def shareable_settings(profile: Profile, environ: Mapping[str, str]) -> dict[str, Any]:
    """By dotted key, without `environ` and `notify`, and without what is named like a secret, wherever it recurs."""
    named = [*environ.items(), *profile.vars.items()]
    named += [(name, str(value)) for process in profile.processes.values() for name, value in process.environ.items()]
    known = [value for name, value in named if _SECRET_NAME.search(name) and len(value) >= MIN_SECRET_LENGTH]
    unused = (*SCRIPT_KEYS, "processes") if profile.built_in else BUILT_IN_KEYS
    settings = flatten({key: value for key, value in public_settings(profile).items() if key not in unused})
    commands = {f"processes.{name}.command": _command(p.command, known) for name, p in profile.processes.items()}
    return {key: value for key, value in _hidden(settings, known).items() if value is not None} | commands

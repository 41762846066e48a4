"""Warnings about values under `environ` that will not do what they seem to."""

import os
from collections.abc import Iterator, Mapping

from rlaunch.config.placeholders import overlay, variables_in
from rlaunch.config.schema import Environ, Profile


def _warnings(changes: Environ, beneath: Mapping[str, str]) -> Iterator[str]:
    """They quote no value, and no name that could be part of a password."""
    for name, value in changes.items():
        if isinstance(value, tuple):
            for used in variables_in(os.pathsep.join(value)):
                if used != name and not beneath.get(used):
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
    shared = overlay(caller, profile.environ, {})
    of_processes = (warning for process in profile.processes.values() for warning in _warnings(process.environ, shared))
    return list(dict.fromkeys([*_warnings(profile.environ, caller), *of_processes]))

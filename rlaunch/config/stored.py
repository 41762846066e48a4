"""A profile as it is kept with a run: resolved, and with its `environ` apart, since that may hold secrets."""

import os
from typing import Any

import msgspec

from rlaunch.common.errors import RunError
from rlaunch.config.notify import NotifySettings
from rlaunch.config.schema import Profile
from rlaunch.runs.rundir import RunDir


def public_settings(profile: Profile) -> dict[str, Any]:
    settings = msgspec.to_builtins(profile)
    for section in (settings, *settings["processes"].values()):
        del section["environ"]
    del settings["extend"], settings["notify"]
    return settings


def store_profile(run: RunDir, profile: Profile) -> None:
    run.profile.write(public_settings(profile))
    if profile.notify == NotifySettings():
        run.notify_settings.remove()
    else:
        run.notify_settings.write(msgspec.to_builtins(profile.notify))
    by_process = {name: process.environ for name, process in profile.processes.items()}
    if profile.environ or any(by_process.values()):
        given = (profile.environ, *by_process.values())
        run.environ_names.write(sorted({name for each in given for name in each if each[name] is not None}))
        run.profile_environ.write({"": profile.environ, **by_process})
    else:
        run.environ_names.remove()
        run.profile_environ.remove()


def lost_variables(run: RunDir) -> list[str]:
    """The names in the `environ` of a run that has left its home, where their values stayed."""
    return [] if os.access(run.profile_environ.path, os.R_OK) else run.environ_names.read() or []


def stored_profile(run: RunDir, with_environ: bool = False) -> Profile:
    settings = run.profile.read()
    if settings is None:
        raise RunError(f"{run.profile.path} is missing or damaged. Restore it from a copy.")
    try:
        for name, environ in (run.profile_environ.read() or {} if with_environ else {}).items():
            (settings["processes"][name] if name else settings)["environ"] = environ
        settings["notify"] = (run.notify_settings.read() if with_environ else None) or {}
        return msgspec.convert(settings, Profile)
    except (msgspec.ValidationError, KeyError) as error:
        raise RunError(f"{run.profile.path} is not a valid profile: {error}. Undo any edit.") from None


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat

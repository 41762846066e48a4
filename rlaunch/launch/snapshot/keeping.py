"""Keeping a profile's code with its run."""

import os
from pathlib import Path

from rlaunch.config import placeholders
from rlaunch.config.schema import Profile
from rlaunch.launch.plan import workload_of
from rlaunch.launch.snapshot.frozen import digest_now, limits_of_freezing
from rlaunch.launch.snapshot.record import Snapshot, read_frozen, take


def snapshot_of(profile: Profile, cwd: str) -> Snapshot | None:
    """None where the profile runs no code of the user's, as with a built-in agent on a registered task."""
    own_folders = (process.cwd for process in profile.processes.values() if not process.optional)
    folder = os.path.join(cwd, os.path.expanduser(next(own_folders, None) or profile.cwd or "."))
    values = {f"vars.{name}": value for name, value in profile.vars.items()}
    words = [placeholders.fill(word, values) for word in workload_of(profile).code_words()]
    return take(folder if os.path.isdir(folder) else cwd, words)


def freeze(profile: Profile, cwd: str, into: Path, notices: list[str]) -> Path | None:
    """Copy the code for runs that start later. Returns `into`, or None if there is no code of the user's."""
    if (snapshot := snapshot_of(profile, cwd)) is None:
        return None
    snapshot.write(into, whole=True)
    notices += limits_of_freezing(snapshot.code)
    return into


def keep_code(profile: Profile, cwd: str, frozen: Path | None, into: Path, notices: list[str]) -> str | None:
    """Store the commit and the changed files, and return the digest of the code that will run."""
    if frozen:
        earlier = read_frozen(frozen)
        if frozen != into:
            earlier.write(into)
        return digest_now(earlier.code, frozen, notices)
    if (snapshot := snapshot_of(profile, cwd)) is None:
        return None
    snapshot.write(into)
    notices += [f"{problem}." for problem in snapshot.code.problems]
    return snapshot.code.digest

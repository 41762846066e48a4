"""Earlier names, for callers that have yet to move to `plan.snapshot_of`."""

import os
from pathlib import Path

from rlaunch.config.schema import Profile
from rlaunch.launch import plan
from rlaunch.launch.snapshot.record import Snapshot


def snapshot_of(profile: Profile, cwd: str) -> Snapshot | None:
    return plan.snapshot_of([profile], cwd, os.environ)


def freeze(profile: Profile, cwd: str, into: Path, notices: list[str]) -> Path | None:
    if (snapshot := snapshot_of(profile, cwd)) is None:
        return None
    snapshot.write(into)
    notices += snapshot.limits_of_freezing()
    return into

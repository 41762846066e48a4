"""A back end only starts supervisors, so all modes behave alike."""

from typing import Protocol

from rlaunch.runs.identity import Identity
from rlaunch.runs.records import Manifest
from rlaunch.runs.rundir import RunDir


class BackendError(Exception):
    """The message completes "the run ended because ..."."""


class Backend(Protocol):
    def start(self, names: list[str]) -> dict[str, Identity]:
        """Start a supervisor for each process."""

    def was_closed(self) -> bool:
        """Whether the place where supervisors run has gone."""

    def close(self) -> None:
        """Remove that place, even if the run's directory no longer says where it is."""


def backend_for(run: RunDir, manifest: Manifest) -> Backend:
    if manifest.mode == "tmux":
        from rlaunch.launch.executors.tmux import TmuxBackend

        return TmuxBackend(run, manifest)
    from rlaunch.launch.executors.detached import DetachedBackend

    return DetachedBackend(run)

"""A back end only starts supervisors, so all modes behave alike."""

from typing import Protocol

from rlaunch.runs.identity import Identity


class BackendError(Exception):
    """The message completes "the run ended because ..."."""


class Backend(Protocol):
    def start(self, names: list[str]) -> dict[str, Identity]:
        """Start a supervisor for each process."""

    def was_closed(self) -> bool:
        """Whether the place where supervisors run has gone."""

    def close(self) -> None:
        """Remove that place, even if the run's directory no longer says where it is."""

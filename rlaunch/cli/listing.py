"""Many runs' statuses: choosing among them, where a damaged run must not hide the others."""

import re
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlaunch.common.errors import UserError, suggest
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, read_status

DAMAGED = "damaged"
LIVE_STATES = ("queued", "starting", "running", "stalled", "elsewhere")
STATES = (*LIVE_STATES, "finished", "stopped", "failed", "unreachable", DAMAGED)
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _damaged(run: RunDir, reason: str) -> RunStatus:
    return RunStatus(
        name=run.name, state=DAMAGED, reason=reason, dir=str(run.path), processes=[], profile="", mode="",
        seed=0, step=0, steps=None, steps_per_second=0, episodes=0, mean_return=None, seconds=0, seconds_left=None,
        time_split=None, metrics={}, error=None, tensorboard=None, tmux_socket=None, job=None, tunnel=None,
    )  # fmt: skip


def status_or_damaged(run: RunDir) -> RunStatus:
    try:
        status = read_status(run)
        time.localtime(status.started), float(status.step), float(status.steps or 0)  # these raise if out of range
        return status
    except UserError as error:
        return _damaged(run, str(error))
    except Exception as error:  # a file can be wrong in more ways than could be listed
        return _damaged(run, f"The files in {run.path} cannot be read ({error!r}). Restore them, or delete the folder.")


def newest_first(statuses: Iterable[RunStatus]) -> list[RunStatus]:
    return sorted(statuses, key=lambda status: status.started, reverse=True)


def _age_seconds(flag: str, text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip().lower())):
        raise UserError(f"{flag} takes a number and one of s, m, h, d and w, such as 90m or 2d. Got '{text}'.")
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def _states(texts: Sequence[str]) -> set[str]:
    words = {word.strip().lower() for text in texts for word in text.split(",")}
    for word in sorted(words - {*STATES, "live"}):
        raise UserError(f"--state: no run is ever '{word}'. {suggest(word, ['live', *STATES])}")
    return words | set(LIVE_STATES if "live" in words else ())


class Filter(NamedTuple):
    """A run must have all the labels, and one of the states."""

    labels: set[str]
    states: set[str]
    earliest: float | None
    latest: float | None

    @classmethod
    def parse(cls, labels: Sequence[str], states: Sequence[str], newer: str | None, older: str | None) -> "Filter":
        earliest = None if newer is None else time.time() - _age_seconds("--newer-than", newer)
        latest = None if older is None else time.time() - _age_seconds("--older-than", older)
        return cls(set(labels), _states(states), earliest, latest)

    @property
    def is_empty(self) -> bool:
        return not any(self)

    def admits(self, status: RunStatus) -> bool:
        return (
            self.labels.issubset(status.labels)
            and (not self.states or status.state in self.states)
            and (self.earliest is None or status.started >= self.earliest)
            and (self.latest is None or 0 < status.started <= self.latest)
        )

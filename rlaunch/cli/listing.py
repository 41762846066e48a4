"""Many runs' statuses: choosing among them, where a damaged run must not hide the others."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import typer

from rlaunch.cli import subject
from rlaunch.common.errors import UserError, suggest
from rlaunch.common.fields import seconds_in
from rlaunch.queue.sweep import varying_settings
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, read_status

DAMAGED = "damaged"
SEARCH_SECONDS = 60  # a run may also appear without a new name, as when a link to it is mended
LIVE_STATES = ("queued", "starting", "running", "stalled", "elsewhere")
STATES = (*LIVE_STATES, "finished", "stopped", "failed", "unreachable", DAMAGED)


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
    if (seconds := seconds_in(text)) is None:
        raise UserError(f"{flag} takes a number and one of s, m, h, d and w, such as 90m or 2d. Got '{text}'.")
    return seconds


def _states(texts: Sequence[str]) -> set[str]:
    words = {word.strip().lower() for text in texts for word in text.split(",")}
    for word in sorted(words - {*STATES, "live"}):
        raise UserError(f"--state: no run is ever '{word}'. {suggest(word, ['live', *STATES])}")
    return words | set(LIVE_STATES if "live" in words else ())


@dataclass(frozen=True)
class Filters:
    """The flags that choose among runs. A command takes them all with one parameter of this type."""

    labels: Annotated[
        list[str] | None, typer.Option("--label", metavar="TEXT", help="Only runs with this label. Repeatable.")
    ] = None
    states: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="STATE", help="Only runs in these states, such as live or failed,stopped."),
    ] = None
    newer_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only runs that started within this time, such as 90m or 12h.")
    ] = None
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only runs that started before this time, such as 3d or 2w.")
    ] = None

    def __bool__(self) -> bool:
        return any(value is not None and value != [] for value in vars(self).values())

    def predicate(self) -> Callable[[RunStatus], bool]:
        """A run must have all the labels, and one of the states."""
        labels, states, now = set(self.labels or ()), _states(self.states or ()), time.time()
        earliest = None if self.newer_than is None else now - _age_seconds("--newer-than", self.newer_than)
        latest = None if self.older_than is None else now - _age_seconds("--older-than", self.older_than)
        return lambda status: (
            labels.issubset(status.labels)
            and (not states or status.state in states)
            and (earliest is None or status.started >= earliest)
            and (latest is None or 0 < status.started <= latest)
        )


class Listed(NamedTuple):
    run: RunDir
    status: RunStatus


def pick(names: Sequence[str] | None, filters: Filters) -> list[Listed]:
    """Of these runs and sweeps, or else of all runs in this home, those that pass the filters. Each comes once."""
    passes = filters.predicate()
    runs = [run for name in names for run in subject.find(name).runs()] if names else home.all_runs()
    listed = (Listed(run, status_or_damaged(run)) for run in {run.path: run for run in runs}.values())
    return [it for it in listed if passes(it.status)]


def settings_of(runs: Sequence[RunDir]) -> dict[str, str]:
    """By run, what sets it apart in its sweep, such as `lr=0.01 seed=2`. Keys are as short as they can be."""
    texts = {}
    for name, settings in varying_settings(runs).items():
        endings = Counter(key.rpartition(".")[2] for key in settings)
        texts[name] = " ".join(
            f"{key if endings[ending := key.rpartition('.')[2]] > 1 else ending}={settings[key]}"
            for key in sorted(settings, key=lambda key: key == "seed")
        )
    return texts


def _changed_at(run: RunDir) -> int:
    """Records are written by renaming, which changes their folder."""
    try:
        return os.stat(run.path).st_mtime_ns
    except OSError:
        return 0


class RunList:
    """Runs for a view that asks again and again. One that has ended is read only when it changes."""

    def __init__(self, runs: Callable[[], list[RunDir]] | None) -> None:
        self._find = runs or home.all_runs
        self._names: list[str] | None = None
        self._runs: list[RunDir] = []
        self._next_search = 0.0
        self._known: dict[RunDir, tuple[int, Listed]] = {}
        self.settings: dict[str, str] = {}

    @property
    def unread(self) -> int:
        return len(self._runs) - len(self._known)

    def read(self, most_new: int | None = None) -> list[Listed]:
        """Live ones first, then the newest. Past `most_new`, those that changed longest ago wait for a later call."""
        if (names := home.names()) != self._names or time.monotonic() > self._next_search:
            same = {run.path: run for run in self._runs}
            self._runs = [same.get(run.path, run) for run in self._find()]
            self._names, self._next_search = names, time.monotonic() + SEARCH_SECONDS
        changed = {run: _changed_at(run) for run in self._runs}
        new = sorted(changed.keys() - self._known.keys(), key=changed.__getitem__, reverse=True)[:most_new]
        known = {run: it for run, it in self._known.items() if run in changed}
        stale = [run for run, (then, it) in known.items() if then != changed[run] or not it.status.has_ended]
        self._known = known | {run: (changed[run], Listed(run, status_or_damaged(run))) for run in new + stale}
        self.settings = self.settings | settings_of(new + stale)
        listed = (it for _, it in self._known.values())
        return sorted(listed, key=lambda it: (it.status.state not in LIVE_STATES, -it.status.started, it.run.name))

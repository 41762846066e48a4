"""One per run: keeps a supervisor on each process, and decides when the run works and when it is over."""

import os
import signal
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from rlaunch.common.errors import RunError
from rlaunch.common.signals import STOP_SIGNALS, catch_signals
from rlaunch.curves.follower import ScriptFollower
from rlaunch.keeper import process_tree
from rlaunch.keeper.guard import FolderGuard
from rlaunch.keeper.pool import PaneError
from rlaunch.launch import notifier
from rlaunch.launch.executors import executor_for
from rlaunch.launch.snapshot.tracking import CodeTracker
from rlaunch.machine import ports
from rlaunch.runs.files import is_disk_full
from rlaunch.runs.liveness import KEEPER_MARK, Identity, Stillness, beating
from rlaunch.runs.records import END_STATES, Cause, KeeperRecord, ProcessRecord
from rlaunch.runs.rollback import undo_failed_resume
from rlaunch.runs.rundir import RunDir

GLITCH_SECONDS = 5.0
WATCH_SECONDS = 3.0
# When one process's end brings down another, the two may be recorded in either order, and this far apart.
CHAIN_SECONDS = 1.0

Records = dict[str, ProcessRecord | None]


class Pool(Protocol):
    def replace_missing(self, records: Records) -> None:
        """See that every process has a supervisor."""

    def dismiss(self) -> None:
        """Stop them all, and leave nothing."""


class Keeper:
    def __init__(self, run: RunDir, pool: Pool, record: KeeperRecord) -> None:
        self.run, self.manifest, self._pool, self.record = run, run.manifest(), pool, record
        self._steps, self._failing, self._ends, self._crashes = Stillness(), Stillness(), Stillness(), Stillness()
        self.folder = FolderGuard(run)
        self._in_foreground = executor_for(self.manifest.mode).in_foreground
        self._began = time.monotonic() - record.seconds
        self._next_write = self._next_watch = 0.0
        self._script = None if self.manifest.built_in else ScriptFollower(run)
        self._code = CodeTracker(run)
        self._port_tokens = [ports.reserve(port) for port in self.manifest.ports.values()]

    def _fail(self, crashed: dict[str, ProcessRecord]) -> None:
        (name, first), *others = sorted(crashed.items(), key=lambda item: item[1].lost_peer)
        also = f" ({', '.join(name for name, _ in others)} failed too)" if others else ""
        self.run.end("failed", f"{name} {first.cause}{also}", first.error, cause=Cause.CRASH)

    def _conclude(self, deciding: dict[str, ProcessRecord], needed: dict[str, ProcessRecord]) -> None:
        """The deciding processes have all ended. A learner may well exit with 0 because its actor has crashed."""
        ended = max(record.ended or 0 for record in deciding.values())

        def has_crashed(name: str, record: ProcessRecord) -> bool:
            is_late = (record.error_time or 0) > ended - 2 * CHAIN_SECONDS
            if record.state == "finished" or (is_late and record.lost_peer and name not in deciding):
                return False
            return record.state == "failed" or (is_late and not self.manifest.built_in)

        if crashed := {name: record for name, record in needed.items() if has_crashed(name, record)}:
            self._fail(crashed)
        elif stopped := [name for name, record in deciding.items() if record.held]:
            self.run.end("stopped", f"{stopped[0]} was stopped, and the others finished", cause=Cause.USER)
        else:
            who = next(iter(deciding)) if len(deciding) == 1 else "its processes"
            self.run.end("finished", f"{who} finished", cause=Cause.DONE)

    def _judge_end(self, records: Records) -> None:
        members = [member for member in self.manifest.members if not member.optional]
        needed = {member.name: record for member in members if (record := records[member.name])}
        names = [member.name for member in members if member.main] or [member.name for member in members]
        ended = {name: needed[name] for name in names if name in needed and needed[name].state in END_STATES}
        # While the last to end waits for the user, so does the run.
        is_over = len(ended) == len(names) and not max(ended.values(), key=lambda record: record.ended or 0).held
        over_for = self._ends.observe(is_over)
        if is_over and (over_for >= CHAIN_SECONDS or all(record.state in END_STATES for record in needed.values())):
            self._conclude(ended, needed)
        # A built-in process that dies before training has begun will only die again.
        first_death_counts = self.manifest.built_in and not self.record.working
        # An independent process's failure is reported when the others have ended too.
        dependent = {m.name: needed[m.name] for m in members if not m.independent and m.name in needed}
        crashed = {
            name: record
            for name, record in dependent.items()
            if record.cause and not record.held and (record.state == "failed" or first_death_counts)
        }
        crashed_for = self._crashes.observe(bool(crashed))
        may_be_an_effect = all(record.lost_peer for record in crashed.values())
        if crashed and not (may_be_an_effect and (is_over or crashed_for < 2 * CHAIN_SECONDS)):
            self._fail(crashed)

    def _is_working(self, records: Records) -> bool:
        # Those that wait for a long step, or for a process that the user stopped, may wait for days.
        may_wait = any(it and (it.held or (it.state == "running" and not it.was_ready)) for it in records.values())
        for member in self.manifest.members:
            if (record := records[member.name]) is None:
                return False
            is_up = record.state in ("running", "finished") or (record.was_ready and not record.cause)
            is_excused = record.held or (may_wait and record.state == "waiting")
            if not (is_up or is_excused or ((member.optional or member.independent) and record.cause)):
                return False
        if not self.manifest.built_in:
            return True
        progress = self.run.progress.read()
        return progress is not None and progress.step > self.manifest.launches[-1].first_step

    def _is_stalled(self, debugging: bool) -> bool:
        """Whether the run as a whole has stopped advancing, with no debugger to explain it."""
        progress, timeout = self.run.progress.read(), self.manifest.stall_timeout
        if timeout is None or not self.record.working:
            return False
        return self._steps.observe(object() if debugging else progress and (progress.step, progress.updates)) > timeout

    def _check_despite_glitches(self) -> None:
        """A shared file system may fail for a moment, and the run's folder may be in the middle of a rename."""
        self.folder.check()
        try:
            self._check()
            self._failing.observe(object())
        except PaneError:
            raise
        except (OSError, RunError) as error:
            if is_disk_full(error) or self._failing.observe(None) > GLITCH_SECONDS:
                raise

    def _check(self) -> None:
        run = self.run
        self.manifest = run.manifest()  # `scale` changes its members
        records = {member.name: run.record(member.name).read() for member in self.manifest.members}
        if self._in_foreground and not self.manifest.launches[-1].launcher.is_alive():
            run.end("stopped", "the rlaunch command that ran it in the foreground was killed", cause=Cause.USER)
        self._judge_end(records)
        self.record.seconds = time.monotonic() - self._began
        if (limit := self.manifest.time_limit) and self.record.seconds >= limit:
            run.end("stopped", "it reached its time limit", cause=Cause.TIME_LIMIT)
        if run.outcome.exists():
            return
        with beating(run.keeper.path):  # a large project takes long to copy
            self._code.update()
        self._pool.replace_missing(records)
        debugging = any(record and record.state == "debugging" for record in records.values())
        working = self.record.working or debugging or self._is_working(records)
        if working != self.record.working or time.monotonic() >= self._next_write:
            self._next_write = time.monotonic() + 1
            self.record.working, self.record.stalled = working, self._is_stalled(debugging)
            run.keeper.write(self.record)  # its heartbeat, and how a full disk is noticed
        if time.monotonic() >= self._next_watch:
            self._next_watch = time.monotonic() + WATCH_SECONDS
            notifier.watch(run)
        if self._script:
            self._script.update(records)

    def keep(self, signals: list[int]) -> None:
        """Until the run has an outcome, or a signal comes."""
        run = self.run
        try:
            run.keeper.write(self.record)
            while not signals and not run.outcome.exists():
                self._check_despite_glitches()
                process_tree.reap()
                is_early = not self.record.working and self.record.seconds < 10
                time.sleep(min(0.02 + 0.002 * len(self.manifest.members), 0.25) if is_early else 0.25)
        except PaneError as error:
            run.end("stopped" if self.record.working else "failed", str(error))
        except Exception as error:
            if is_disk_full(error):
                run.end_on_full_disk()
            run.end("failed", f"rlaunch could not keep it running: {error}", traceback.format_exc())

    def close(self) -> None:
        with suppress(OSError):
            self.run.keeper.write(self.record)
        with beating(self.run.keeper.path):
            self._pool.dismiss()
            if self._script:
                self._script.finish()
            self._code.finish()
            undo_failed_resume(self.run)


def main() -> None:
    run, signals = RunDir(Path(os.environ[KEEPER_MARK])), catch_signals(STOP_SIGNALS)
    before = run.keeper.read() or KeeperRecord(Identity.own())
    record = KeeperRecord(Identity.own(), working=before.working, seconds=before.seconds)
    keeper = Keeper(run, executor_for(run.manifest().mode).pool(run), record)
    keeper.keep(signals)
    if signals:
        reason = f"it got {signal.Signals(signals[0]).name} from outside, as at a shutdown"
        run.end("stopped", reason, cause=Cause.SHUTDOWN)
    try:
        keeper.close()
    finally:
        run.forget_secrets()
        keeper.folder.remove_link()


if __name__ == "__main__":
    main()

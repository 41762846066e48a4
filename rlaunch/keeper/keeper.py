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
from rlaunch.keeper import process_tree, spare_keeper
from rlaunch.keeper.anchor import Anchor
from rlaunch.keeper.backend import BackendError
from rlaunch.keeper.liveness import Stillness
from rlaunch.keeper.pool import SupervisorPool
from rlaunch.launch import notifier
from rlaunch.launch.executors import executor_for
from rlaunch.machine import ports
from rlaunch.runs.files import is_disk_full
from rlaunch.runs.identity import Identity
from rlaunch.runs.marks import KEEPER_MARK
from rlaunch.runs.records import KeeperRecord, ProcessRecord
from rlaunch.runs.rollback import undo_failed_resume
from rlaunch.runs.rundir import RunDir

GLITCH_SECONDS = 5.0
WATCH_SECONDS = 3.0


class Pool(Protocol):
    def replace_missing(self, records: dict[str, ProcessRecord | None]) -> None:
        """See that every process has a supervisor."""

    def dismiss(self) -> None:
        """Stop them all, and leave nothing."""


class Keeper:
    def __init__(self, run: RunDir, pool: Pool, record: KeeperRecord) -> None:
        self.run, self.manifest, self._pool, self.record = run, run.manifest(), pool, record
        self._steps, self._failing, self.anchor = Stillness(), Stillness(), Anchor(run)
        self._in_foreground = executor_for(self.manifest.mode).in_foreground
        self._next_write = self._next_watch = 0.0
        self._script = None if self.manifest.built_in else ScriptFollower(run)
        self._port_tokens = [ports.reserve(port) for port in self.manifest.ports.values()]

    def _judge_end(self, records: dict[str, ProcessRecord | None]) -> None:
        needed = [member for member in self.manifest.members if not member.optional]
        states = {name: record.state for name, record in records.items() if record}
        # An independent process's failure is reported when the others have ended too.
        failed = [m.name for m in needed if m.independent and states.get(m.name) == "failed"]
        deciding = [member.name for member in needed if member.main] or [member.name for member in needed]
        if all(states.get(name) == "finished" or name in failed for name in deciding):
            if failed and (first := records[failed[0]]):
                others = f" ({', '.join(failed[1:])} failed too)" if failed[1:] else ""
                self.run.end("failed", f"{failed[0]} {first.cause}{others}", first.error)
            self.run.end("finished", f"{deciding[0]} finished" if len(deciding) == 1 else "its processes finished")
        # A built-in process that dies before training has begun will only die again.
        first_death_counts = self.manifest.built_in and not self.record.working
        for member in needed:
            record = records[member.name]
            if record and record.cause and not member.independent and (record.state == "failed" or first_death_counts):
                self.run.end("failed", f"{member.name} {record.cause}", record.error)

    def _is_working(self, records: dict[str, ProcessRecord | None]) -> bool:
        for member in self.manifest.members:
            if (record := records[member.name]) is None:
                return False
            is_up = record.state in ("running", "finished") or (record.was_ready and not record.cause)
            if not is_up and not ((member.optional or member.independent) and record.cause):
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

    def _look_despite_glitches(self) -> None:
        """A shared file system may fail for a moment, and the run's folder may be in the middle of a rename."""
        self.anchor.hold()
        try:
            self._look()
            self._failing.observe(object())
        except (OSError, RunError) as error:
            if is_disk_full(error) or self._failing.observe(None) > GLITCH_SECONDS:
                raise

    def _look(self) -> None:
        self.manifest = self.run.manifest()  # `scale` changes its members
        records = {member.name: self.run.record(member.name).read() for member in self.manifest.members}
        if self._in_foreground and not self.manifest.launches[-1].launcher.is_alive():
            self.run.end("stopped", "the rlaunch command that ran it in the foreground was killed")
        self._judge_end(records)
        if self.run.outcome.exists():
            return
        self._pool.replace_missing(records)
        debugging = any(record and record.state == "debugging" for record in records.values())
        working = self.record.working or debugging or self._is_working(records)
        if working != self.record.working or time.monotonic() >= self._next_write:
            self._next_write = time.monotonic() + 1
            self.record.working, self.record.stalled = working, self._is_stalled(debugging)
            self.run.keeper.write(self.record)  # its pulse, and how a full disk is noticed
        if time.monotonic() >= self._next_watch:
            self._next_watch = time.monotonic() + WATCH_SECONDS
            notifier.watch(self.run)
        if self._script:
            self._script.update(records)

    def keep(self, signals: list[int]) -> None:
        """Until the run has an outcome, or a signal comes."""
        run = self.run
        try:
            run.keeper.write(self.record)
            while not signals and not run.outcome.exists():
                self._look_despite_glitches()
                process_tree.reap()
                time.sleep(0.25 if self.record.working else 0.005 + 0.002 * len(self.manifest.members))
        except BackendError as error:
            run.end("stopped" if self.record.working else "failed", str(error))
        except Exception as error:
            if is_disk_full(error):
                run.end_on_full_disk()
            run.end("failed", f"rlaunch could not keep it running: {error}", traceback.format_exc())

    def close(self) -> None:
        with suppress(OSError):
            self.run.keeper.write(self.record)
        self._pool.dismiss()
        if self._script:
            self._script.finish()
        undo_failed_resume(self.run)


def main() -> None:
    if not (folder := os.environ[KEEPER_MARK] or spare_keeper.await_run()):
        return
    run, signals = RunDir(Path(folder)), catch_signals(STOP_SIGNALS)
    before = run.keeper.read()
    record = KeeperRecord(Identity.own(), working=bool(before and before.working))
    manifest = run.manifest()
    keeper = Keeper(run, SupervisorPool(run, executor_for(manifest.mode).backend(run, manifest)), record)
    keeper.keep(signals)
    if signals:
        run.end("stopped", f"it got {signal.Signals(signals[0]).name} from outside, as at a shutdown")
    keeper.close()
    keeper.anchor.let_go()


if __name__ == "__main__":
    main()

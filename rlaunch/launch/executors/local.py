"""The `nohup` and `child` modes, and what `tmux` mode shares with them."""

import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.common.signals import defer_stop_signals
from rlaunch.config.schema import Profile
from rlaunch.keeper import process_tree
from rlaunch.keeper.guard import KeeperCommand, start_keeper
from rlaunch.keeper.pool import close_tmux, stop_processes
from rlaunch.launch.executors import Executor
from rlaunch.launch.memory import replay_shortage
from rlaunch.runs.files import try_lock
from rlaunch.runs.liveness import FROZEN_SECONDS, Identity, wait_while
from rlaunch.runs.records import Manifest
from rlaunch.runs.rundir import RunDir

KEEPER_START_SECONDS = 300


@contextmanager
def _after_the_keeper(run: RunDir) -> Iterator[None]:
    """Let the keeper end the run, and then hold its lock, so that no supervisor starts another."""
    lock = None

    def is_locked() -> bool:
        nonlocal lock
        try:
            return run.keeper_lock.exists() and not (lock := try_lock(run.keeper_lock))
        except OSError:  # the folder has gone, or is not ours to write
            return False

    if keeper := run.keeper.read():
        keeper.identity.signal(signal.SIGTERM, signal.SIGCONT)
    wait_while(is_locked, run.keeper.path, FROZEN_SECONDS if keeper else KEEPER_START_SECONDS)
    if (keeper := run.keeper.read() or keeper) and not wait_while(keeper.identity.is_alive, run.keeper.path, 2):
        process_tree.terminate([keeper.identity], 0)
    if lock is None:
        is_locked()
    try:
        yield
    finally:
        if lock:
            lock.close()


class LocalExecutor(Executor):
    def fit(self, manifest: Manifest, profile: Profile, notices: list[str], insist: bool) -> Manifest:
        if insist and (shortage := replay_shortage(profile)):
            raise UserError(f"{shortage[0]}. Add --set replay.capacity={shortage[1]}.")
        return replace(manifest, nodes=[], cores=None)

    def start(
        self, run: RunDir, manifest: Manifest, profile: Profile, environ: Mapping[str, str], ports: Sequence[int]
    ) -> None:
        defer_stop_signals()
        keeper = start_keeper(run, KeeperCommand(dict(environ)), ports)
        deadline = time.monotonic() + KEEPER_START_SECONDS
        while keeper and not run.keeper.exists():
            if (keeper.poll() is not None or time.monotonic() > deadline) and not run.keeper.exists():
                keeper.kill()
                raise RunError(f"its keeper could not start. See {run.keeper_log}")
            time.sleep(0.01)

    def stop(self, run: RunDir) -> list[Identity]:
        """The keeper does all this itself, unless it was killed."""
        with _after_the_keeper(run):
            manifest = run.manifest_file.read()
            survivors = stop_processes(run, manifest.id if manifest else None)
            if tmux := run.tmux.read():
                close_tmux(tmux)
            run.forget_secrets()
        return survivors

    def remove_processes(self, run: RunDir, names: list[str]) -> None:
        stop_processes(run, run.manifest().id, names)


class ChildExecutor(LocalExecutor):
    in_foreground = True

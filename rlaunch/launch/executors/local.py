"""The modes that run on this machine. They differ only in where the output goes."""

import shutil
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.keeper import process_tree
from rlaunch.keeper.backend import Backend
from rlaunch.keeper.clearing import MARGIN_SECONDS, longest_stop, shut_down
from rlaunch.keeper.keeper_start import KeeperCommand, start_keeper
from rlaunch.launch.executors.base import Executor
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import Manifest
from rlaunch.runs.rundir import RunDir

if TYPE_CHECKING:
    from rlaunch.config.schema import Profile


class LocalExecutor(Executor):
    def fit(self, manifest: Manifest, profile: "Profile", notices: list[str], insist: bool) -> Manifest:
        from rlaunch.launch.memory import replay_shortage

        if insist and (shortage := replay_shortage(profile)):
            raise UserError(f"{shortage[0]}. Add --set replay.capacity={shortage[1]}.")
        return replace(manifest, nodes=[], cores=None)

    def start(
        self, run: RunDir, manifest: Manifest, profile: "Profile", environ: Mapping[str, str], ports: Sequence[int]
    ) -> None:
        keeper = start_keeper(run, KeeperCommand(dict(environ)), ports)
        while keeper and not run.keeper.exists():
            if keeper.poll() is not None and not run.keeper.exists():
                raise RunError(f"its keeper could not start. See {run.keeper_log}")
            time.sleep(0.005)

    def stop(self, run: RunDir) -> list[Identity]:
        if keeper := run.keeper.read():
            process_tree.terminate([keeper.identity], 2 * (longest_stop(run) + MARGIN_SECONDS))
        manifest = run.manifest_file.read()
        return shut_down(run, manifest.id if manifest else None)

    def remove_processes(self, run: RunDir, names: list[str], grace: float) -> None:
        run_id, records = run.manifest().id, filter(None, (run.record(name).read() for name in names))
        process_tree.terminate([record.supervisor for record in records], grace + MARGIN_SECONDS)
        process_tree.sweep(lambda: [one for name in names for one in process_tree.find_programs(run_id, name)], grace)


class ChildExecutor(LocalExecutor):
    in_foreground = True


class TmuxExecutor(LocalExecutor):
    has_panes = True

    def obstacle(self) -> str | None:
        return None if shutil.which("tmux") else "tmux is not installed"

    def backend(self, run: RunDir, manifest: Manifest) -> Backend:
        from rlaunch.launch.executors.tmux import TmuxBackend

        return TmuxBackend(run, manifest)

    def remove_processes(self, run: RunDir, names: list[str], grace: float) -> None:
        from rlaunch.launch.executors.tmux import close_windows

        super().remove_processes(run, names, grace)
        if tmux := run.tmux.read():
            close_windows(tmux, names)

"""Ending a run so that no process is left, whatever state it is in."""

import os
from collections.abc import Iterable
from contextlib import suppress

from rlaunch.common.errors import RunError
from rlaunch.launch.supervision import process_tree
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import TmuxRecord
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import read_status

# Beyond a program's own stop_timeout, for its supervisor to clear up after it.
MARGIN_SECONDS = 15.0


def longest_stop(run: RunDir) -> float:
    specs = (run.spec(name).read() for name in run.records())
    return max((spec.stop_timeout for spec in specs if spec), default=10)


def close_tmux(tmux: TmuxRecord) -> None:
    if tmux.server.is_alive():
        panes = process_tree.children_of(tmux.server)
        process_tree.terminate([tmux.server], 2)
        process_tree.wait_until_gone(panes, 2)
    with suppress(OSError):
        os.unlink(tmux.socket)


def shut_down(run: RunDir, run_id: str, also: Iterable[Identity] = ()) -> list[Identity]:
    """Stop the supervisors, then whatever they left, then tmux. Returns what could not be killed."""
    if run.is_copy():
        return []
    if run.job.path.exists():  # its processes are on other machines, and Slurm's to end
        from rlaunch.launch.executors.slurm.submit import end_job

        end_job(run, 2 * (longest_stop(run) + MARGIN_SECONDS))
        run.forget_secrets()
        return []
    grace, tmux, records = longest_stop(run), run.tmux.read(), run.records().values()
    process_tree.terminate(list({*also, *(record.supervisor for record in records)}), grace + MARGIN_SECONDS)
    programs = [record.program for record in records]
    survivors = process_tree.sweep(lambda: process_tree.find_programs(run_id, known=programs), grace)
    run.forget_secrets()
    if tmux:
        close_tmux(tmux)
    return survivors


def stop_run(run: RunDir, reason: str) -> None:
    if run.is_copy():
        return
    manifest, status = run.manifest(), read_status(run)
    if status.has_ended:  # this is kept only where the run vanished without an outcome
        run.end("stopped" if status.state == "stopped" else "failed", status.reason or "")
    else:
        run.end("stopped", reason)
    keeper = run.keeper.read()
    if keeper and manifest.mode != "slurm":
        process_tree.terminate([keeper.identity], 2 * (longest_stop(run) + MARGIN_SECONDS))
    if survivors := shut_down(run, manifest.id):
        pids = ",".join(str(survivor.pid) for survivor in survivors)
        raise RunError(f"Some processes outlived SIGKILL, as a hung driver or disk can cause. See `ps -fp {pids}`.")

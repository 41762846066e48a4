"""Ending every process of a run on this machine, whatever state the run is in."""

import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rlaunch.keeper import process_tree
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import TmuxRecord
from rlaunch.runs.rundir import RunDir

# Beyond a program's own stop_timeout, for its supervisor to clear up after it.
MARGIN_SECONDS = 15.0


def longest_stop(run: RunDir) -> float:
    specs = (run.spec(name).read() for name in run.records())
    return max((spec.stop_timeout for spec in specs if spec), default=10)


def _is_abandoned_socket(path: Path) -> bool:
    """A record could name any file, so only what one of our own tmux servers has left behind qualifies."""
    if not re.fullmatch(r"rlaunch-[0-9a-f]{16}", path.name) or not path.is_socket():
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) != 0


def close_tmux(tmux: TmuxRecord) -> None:
    if tmux.server.is_alive():
        panes = process_tree.children_of(tmux.server)
        process_tree.terminate([tmux.server], 2)
        process_tree.wait_until_gone(panes, 2)
    with suppress(OSError):
        if _is_abandoned_socket(Path(tmux.socket)):
            os.unlink(tmux.socket)


def shut_down(run: RunDir, run_id: str | None, also: Iterable[Identity] = ()) -> list[Identity]:
    """Stop the supervisors, then whatever they left, then tmux. Returns what could not be killed."""
    grace, tmux, records = longest_stop(run), run.tmux.read(), run.records().values()
    process_tree.terminate(list({*also, *(record.supervisor for record in records)}), grace + MARGIN_SECONDS)
    programs = [record.program for record in records]
    survivors = process_tree.sweep(lambda: process_tree.find_programs(run_id, known=programs), grace)
    run.forget_secrets()
    if tmux:
        close_tmux(tmux)
    return survivors

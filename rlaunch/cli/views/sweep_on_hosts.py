"""A sweep over several hosts, in the terminal."""

import time

from rlaunch.cli import output
from rlaunch.cli.views.status import headline
from rlaunch.queue.sweep import SweepDir
from rlaunch.remote.sweep import HostRuns, ensure_driver
from rlaunch.runs.status import read_status


def _report_ends(runs: HostRuns, shown: dict[int, str]) -> None:
    for index, placement in runs.load().placements.items():
        if placement.state != "live" and shown.get(index) == "live" and (run := runs.folder.run(index)):
            output.console(stderr=True).print(f"On {placement.host}:", headline(read_status(run)), soft_wrap=True)
        shown[index] = placement.state


def await_end(folder: SweepDir, timeout: float | None) -> None:
    runs, shown, silent, began = HostRuns(folder), dict[int, str](), dict[str, str](), time.monotonic()
    with output.console(stderr=True).status("Starting") as spinner:
        while folder.is_running():
            if timeout is not None and time.monotonic() - began > timeout:
                output.fail(f"{folder.name} is still going after {timeout:g} s.", 124)
            ensure_driver(folder)
            _report_ends(runs, shown)
            before, silent = silent, runs.silent.read() or {}
            for host in sorted(silent.keys() ^ before.keys()):
                output.note(f"{silent[host]} The sweep keeps trying." if host in silent else f"{host} answers again.")
            going = sum(state == "live" for state in shown.values())
            spinner.update(f"{len(shown) - going} of {folder.read().total} ended, {going} running")
            time.sleep(0.3 + len(shown) / 2000)
        _report_ends(runs, shown)

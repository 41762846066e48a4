"""The dashboard in a run's tmux session. It starts when a client attaches, and exits when the last one has left."""

import os
from contextlib import suppress
from pathlib import Path

from rich.live import Live

from rlaunch.cli.views.dashboard import Dashboard
from rlaunch.common import keyboard
from rlaunch.common.errors import RunError
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.launch.executors.tmux_layout import Arranger
from rlaunch.launch.executors.tmux_server import TmuxServer
from rlaunch.launch.supervision.backend import BackendError
from rlaunch.runs.marks import KEEPER_MARK
from rlaunch.runs.rundir import RunDir


def _panes_that_q_leaves(run: RunDir, profile: Profile) -> list[str]:
    """Those of rlaunch's own programs, where it would do nothing, or end htop for good. Scripts may read keys."""
    records = (run.record(member.name).read() for member in run.manifest().members)
    if any(record and record.state == "debugging" for record in records):
        return []
    return ["*"] if profile.built_in else [name for name in ("tb", "htop") if name not in profile.processes]


def show_while_attached(run: RunDir, server: TmuxServer) -> None:
    arranger, dashboard = Arranger(run, server, os.environ["TMUX_PANE"]), Dashboard(lambda: [run])
    profile, bound = stored_profile(run), None
    with keyboard.unbuffered(), Live(console=dashboard.console, screen=True, auto_refresh=False) as live:
        while (window := arranger.window()).clients:
            if (panes := _panes_that_q_leaves(run, profile)) != bound:
                server.detach_on_q(bound := panes)
            if window.shows_dashboard:
                has_panes = profile.layout == "panes" and arranger.arrange(window)
                live.update(dashboard.picture(*dashboard.console.size, {"q": "detach"}, has_panes), refresh=True)
            if any(map(keyboard.asks_to_quit, dashboard.await_keys())):
                server.attempt(["detach-client"])
        server.detach_on_q([])
        arranger.release()


def main() -> None:
    for name in ("COLUMNS", "LINES"):
        os.environ.pop(name, None)  # the caller's describe another terminal
    socket = os.environ["TMUX"].rsplit(",", 2)[0]
    with suppress(BackendError, RunError):  # the run has ended, or was deleted
        show_while_attached(RunDir(Path(os.environ[KEEPER_MARK])), TmuxServer("-S", socket))
    print("\x1b[H\x1b[2JEnter opens the dashboard.")


if __name__ == "__main__":
    main()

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
from rlaunch.keeper.backend import BackendError
from rlaunch.launch.executors.tmux_layout import Arranger
from rlaunch.launch.executors.tmux_server import TmuxServer
from rlaunch.runs.marks import KEEPER_MARK
from rlaunch.runs.rundir import RunDir


def _reads_keys(run: RunDir, profile: Profile) -> bool:
    """Whether a program may want a q. Among built-in ones it would do nothing, or end htop for good."""
    records = (run.record(member.name).read() for member in run.manifest().members)
    return not profile.built_in or any(record and record.state == "debugging" for record in records)


def show_while_attached(run: RunDir, server: TmuxServer) -> None:
    arranger, dashboard = Arranger(run, server, os.environ["TMUX_PANE"]), Dashboard(lambda: [run])
    profile, q_detaches = stored_profile(run), False
    with keyboard.unbuffered(), Live(console=dashboard.console, screen=True, auto_refresh=False) as live:
        while (window := arranger.window()).clients:
            if _reads_keys(run, profile) == q_detaches:
                server.detach_on_q(q_detaches := not q_detaches)
            if window.shows_dashboard:
                has_panes = profile.layout == "panes" and arranger.arrange(window)
                live.update(dashboard.picture(*dashboard.console.size, {"q": "detach"}, has_panes), refresh=True)
            if any(map(keyboard.asks_to_quit, dashboard.await_keys())):
                server.attempt(["detach-client"])
        if q_detaches:
            server.detach_on_q(False)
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

"""The dashboard's window in a run's tmux session."""

import os
import runpy

from rlaunch.config.stored import stored_profile
from rlaunch.launch.executors.tmux_layout import Arranger
from rlaunch.launch.executors.tmux_server import TmuxServer
from rlaunch.runs.rundir import RunDir


class Overview:
    def __init__(self, run: RunDir) -> None:
        self._server, self._profile = TmuxServer("-S", os.environ["TMUX"].rsplit(",", 2)[0]), stored_profile(run)
        self._arranger = Arranger(run, self._server, os.environ["TMUX_PANE"])

    def tick(self) -> bool | None:
        if not (window := self._arranger.window()).clients:
            return None
        return window.shows_dashboard and self._profile.layout == "panes" and self._arranger.arrange(window)

    def detach(self) -> None:
        self._server.attempt(["detach-client"])

    def close(self) -> None:
        self._arranger.release()


if __name__ == "__main__":
    runpy.run_module("rlaunch.cli.dashboard", run_name="__main__")

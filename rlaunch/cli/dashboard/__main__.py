"""The dashboard in a run's tmux session. It starts when a client attaches, and exits when the last one has left."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from textual import work

from rlaunch.cli.dashboard.app import REFRESH_SECONDS, Dashboard, RunPage, in_thread
from rlaunch.cli.subject import Subject
from rlaunch.common.errors import RunError
from rlaunch.launch.executors.tmux_layout import Overview
from rlaunch.runs.liveness import KEEPER_MARK
from rlaunch.runs.rundir import RunDir


class PaneDashboard(Dashboard):
    is_in_pane = True

    def __init__(self, run: RunDir, overview: Overview) -> None:
        super().__init__(Subject.of(run))
        self._overview = overview

    @work
    async def on_ready(self) -> None:
        with suppress(RunError):  # the run has ended, or was deleted
            while (has_panes := await in_thread(self._overview.tick)) is not None:
                self.is_shown = self._overview.is_shown
                if has_panes != self.is_among_panes:
                    self.is_among_panes = has_panes
                    for page in self.screen_stack:
                        if isinstance(page, RunPage):
                            page.show()
                await asyncio.sleep(REFRESH_SECONDS)
        self.exit()

    async def action_quit(self) -> None:
        with suppress(RunError):
            await in_thread(self._overview.detach)


def main() -> None:
    for name in ("COLUMNS", "LINES"):
        os.environ.pop(name, None)  # the caller's describe another terminal
    run = RunDir(Path(os.environ[KEEPER_MARK]))
    with suppress(RunError):
        PaneDashboard(run, overview := Overview(run)).run()
        overview.close()
    print("\x1b[H\x1b[2JEnter opens the dashboard.")


if __name__ == "__main__":
    main()

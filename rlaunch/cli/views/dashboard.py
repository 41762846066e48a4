"""Choosing one of a sweep's runs."""

from collections.abc import Callable

from rlaunch.cli.dashboard import app
from rlaunch.cli.subject import Subject
from rlaunch.runs.rundir import RunDir


class Dashboard:
    def __init__(self, runs: Callable[[], list[RunDir]]) -> None:
        self._runs = runs

    def run_until_quit(self) -> RunDir | None:
        return app.Dashboard(Subject(self._runs, "of")).run()

"""Going: use `rlaunch.curves.reading`."""

from rlaunch.config.schema import Profile
from rlaunch.curves import reading
from rlaunch.results.reading import Curve, means
from rlaunch.runs.rundir import RunDir


class Curves(reading.Curves):
    def __init__(self, run: RunDir, profile: Profile) -> None:
        super().__init__(run)

    def means(self, name: str) -> Curve:
        return means(self, name)

"""Until its users have moved."""

from rlaunch.train.environments import VisitKeeper  # noqa: F401

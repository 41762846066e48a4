"""Until its users have moved."""

from rlaunch.train.player import Choice, Player, Policy, learning_rewards  # noqa: F401

"""Emulators must leave a process's signals alone."""

import os
import signal
import subprocess
import sys

DRAWS_AND_IS_STOPPED = """
import signal
from rlaunch.envs.make import make_env
from rlaunch.envs.settings import EnvSettings
env = make_env(EnvSettings(id="CartPole-v1"), [0], render=True)
env.envs[0].render()
signal.raise_signal(signal.SIGTERM)
"""


def test_a_process_that_has_drawn_with_pygame_still_ends_at_sigterm():
    environ = {name: value for name, value in os.environ.items() if name != "SDL_NO_SIGNAL_HANDLERS"}
    assert subprocess.run([sys.executable, "-c", DRAWS_AND_IS_STOPPED], env=environ).returncode == -signal.SIGTERM

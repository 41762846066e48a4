"""Earlier names, until their users have moved."""

from rlaunch.queue import control

stop = control.stop

"""A shell that waits on a pipe, and becomes the queue's next runner if this one dies without a word."""

import os
import select
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from rlaunch.common.own_module import own_module_argv

RUNNER = "rlaunch.queue.runner"
STANDBY = ["/bin/sh", "-c", 'read _ || exec "$@"', "rlaunch-standby"]
# Gets the pipe's two ends as its input and output. It leaves a standby reading, and becomes the runner.
_BOTH = """exec 4<&0 3>&1 0</dev/null 1>&2
"$@" <&4 3>&- 4<&- &
shift 4
exec "$@" 3 4<&-"""


def start_runner(environ: Mapping[str, str], log: IO[bytes]) -> int:
    """Its pid. The standby comes first, since Python takes a while to start and may be killed meanwhile."""
    reading, writing = os.pipe()
    try:
        argv = ["/bin/sh", "-c", _BOTH, "rlaunch-queue", *STANDBY, *own_module_argv(RUNNER)]
        return subprocess.Popen(
            argv, env=environ, cwd="/", stdin=reading, stdout=writing, stderr=log, start_new_session=True
        ).pid
    finally:
        os.close(reading)
        os.close(writing)


class Standby:
    """The runner's end of the pipe."""

    def __init__(self, pipe: int | None) -> None:
        self._pipe = pipe
        if pipe is not None:
            os.set_inheritable(pipe, False)

    def _is_waiting(self) -> bool:
        if self._pipe is None:
            return False
        poll = select.poll()
        poll.register(self._pipe, select.POLLOUT)
        return not any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))

    def ensure(self) -> None:
        if not self._is_waiting():
            self.dismiss()
            reading, self._pipe = os.pipe()
            with open(reading, "rb") as shell_input:
                subprocess.Popen([*STANDBY, *own_module_argv(RUNNER)], stdin=shell_input)

    def dismiss(self) -> None:
        if self._pipe is not None:
            with suppress(BrokenPipeError):
                os.write(self._pipe, b"\n")
            os.close(self._pipe)
            self._pipe = None

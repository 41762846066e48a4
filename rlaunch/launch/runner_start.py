"""Starting this machine's queue runner, which any command or keeper may need."""

import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from rlaunch.common.errors import TryLater, UserError
from rlaunch.machine.python import own_module_argv
from rlaunch.runs import home
from rlaunch.runs.files import Record, wait_for_lock
from rlaunch.runs.liveness import KEEPER_MARK, PROCESS_MARK, RUN_MARK, Identity, is_alive

JOB_VARIABLE = "SLURM_JOB_ID"
LOCK_SECONDS = 120
RUNNER_LOCK = "runner.lock"  # held to change the record of who the runner is
# A sweep on hosts or on Slurm has no other process on this machine that could replace a killed runner.
_AGAIN_IF_KILLED = ["/bin/sh", "-c", 'while "$@"; [ $? -gt 128 ]; do sleep 0.2; done', "sh"]


@cache
def this_machine() -> str:
    """Kept, since a laptop's name changes with its network."""
    return socket.gethostname()


def queue_name(host: str, environ: Mapping[str, str]) -> str:
    """A Slurm job has cores and GPUs of its own, and ends all that was started in it. So it has its own queue."""
    job = environ.get(JOB_VARIABLE)
    return home.tidy_name(host) + (f"-job-{home.tidy_name(job)}" if job else "")


class QueueFolder:
    """By default, this machine's."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or queue_name(this_machine(), os.environ)
        self.path: Path = home.home() / "queue" / self.name
        self.runner = Record(self.path / "runner.json", Identity)
        self.log = self.path / "runner.log"

    @contextmanager
    def locked(self, name: str = "queue.lock") -> Iterator[None]:
        """Held only while files are read and written."""
        self.path.mkdir(parents=True, exist_ok=True)
        refusal = TryLater(f"Another rlaunch process has held {self.path / name} for {LOCK_SECONDS} s.")
        with wait_for_lock(self.path / name, LOCK_SECONDS, refusal):
            yield

    def is_running(self) -> bool:
        return is_alive(self.runner.read())


def start_runner() -> None:
    """Unless one lives. Write down its work first: a runner looks once more after it has given up its record."""
    with suppress(OSError, UserError):
        if (queue := QueueFolder()).is_running():
            return
        # The mark keeps a run that queues another from taking the runner for one of its own programs.
        environ = {name: value for name, value in os.environ.items() if name not in (RUN_MARK, PROCESS_MARK)}
        environ |= {"RLAUNCH_HOME": str(home.home()), KEEPER_MARK: ""}
        queue.path.mkdir(parents=True, exist_ok=True)
        with (
            open(os.open(queue.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as log,
            queue.locked(RUNNER_LOCK),
        ):
            if not queue.is_running():
                shell = subprocess.Popen(
                    [*_AGAIN_IF_KILLED, *own_module_argv("rlaunch.queue.runner")],
                    env=environ, cwd="/", stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
                )  # fmt: skip
                queue.runner.write(Identity.of(shell.pid))

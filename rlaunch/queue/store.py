"""An earlier name, until its users have moved."""

from rlaunch.launch.runner_start import start_runner
from rlaunch.queue.line import Queue


class QueueDir(Queue):
    def ensure_runner(self) -> None:
        import threading

        threading.Thread(target=start_runner).start()

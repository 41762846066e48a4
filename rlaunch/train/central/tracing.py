"""A torch profiler trace of the learner's updates, when `rlaunch profile --torch` asks for one."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlaunch.runs.records import TraceRequest
from rlaunch.runs.rundir import RunDir


class Tracer:
    """The profiler sees the thread that started it, so call `poll` in the one that learns."""

    def __init__(self, run: RunDir) -> None:
        self._requests, self._due = run.trace_request, 0.0
        self._active: tuple[Any, TraceRequest] | None = None

    def poll(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.5
        if self._active:
            (profiler, request), self._active = self._active, None
            profiler.stop()
            with suppress(OSError, RuntimeError):  # the command reports a missing file
                Path(request.path).parent.mkdir(parents=True, exist_ok=True)
                profiler.export_chrome_trace(request.path)
            self._requests.remove()
        elif wanted := self._requests.read():
            from torch.profiler import profile

            self._active = profile(record_shapes=True), wanted  # by default CUDA too, where there is any
            self._active[0].start()
            self._due = time.monotonic() + wanted.seconds

"""Checks of a run's state, and of what its processes really got."""

import shlex
from collections.abc import Iterator

import psutil

from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.machine import gpus, ports
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import ProcessStatus, RunStatus


def state_checks(run: RunDir, status: RunStatus) -> Iterator[Check]:
    last_error_line = f": {status.error.splitlines()[-1]}" if status.error else ""
    detail = f"{status.state}: {status.reason}{last_error_line}" if status.reason else status.state
    if status.state == "failed":
        yield fail("run", detail, "rlaunch resume RUN  # once the cause is fixed; `rlaunch logs RUN` has more")
    elif status.state == "stalled":
        yield fail("run", "stalled: its steps have stopped advancing", "rlaunch logs RUN --lines 40")
    else:
        yield ok("run", detail)
    if status.has_ended and (left := [process.name for process in status.processes if process.pid]):
        yield fail("leftovers", f"{', '.join(left)} outlived the run", "rlaunch down RUN")


def _process_check(run: RunDir, process: ProcessStatus) -> Check:
    name, spec = f"process {process.name}", run.spec(process.name).read()
    logs = f"rlaunch logs RUN {shlex.quote(process.name)} --lines 40"
    try:
        if process.pid is None or spec is None:
            raise psutil.NoSuchProcess(0)
        program = psutil.Process(process.pid)
        mask, command = program.environ().get(gpus.MASK), program.cmdline() or [program.exe()]
    except psutil.Error:
        return warn(name, f"{process.state}: it {process.cause}", logs) if process.cause else ok(name, process.state)
    detail = f"pid {process.pid} runs {command[0]} with {gpus.MASK} {'unset' if mask is None else f'= {mask!r}'}"
    detail += f", on {process.device}" if process.device else ""
    if mask != spec.env.get(gpus.MASK):
        detail += f", though it was started with {spec.env.get(gpus.MASK)!r}"
        return warn(name, detail, f"grep -rn {gpus.MASK} {shlex.quote(spec.cwd)}  # a wrapper changes it")
    if process.restarts and process.cause:
        return warn(name, f"{detail}; restarted {process.restarts} time(s), last when it {process.cause}", logs)
    return ok(name, detail)


def process_checks(run: RunDir, status: RunStatus) -> Iterator[Check]:
    for process in status.processes:
        yield _process_check(run, process)
    held = (
        f"{name} {port}: {ports.holder(port) if ports.has_listener(port) else 'nothing listens'}"
        for name, port in run.manifest().ports.items()
    )
    yield ok("ports", "; ".join(held) or "none are used")

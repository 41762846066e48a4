"""Where a live process spends its time: a flame graph by py-spy, or a trace by torch's profiler."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from rlaunch.common.children import tied
from rlaunch.common.errors import RunError, UserError
from rlaunch.doctor.machine import pip
from rlaunch.launch.executors import executor_for
from rlaunch.runs.records import TraceRequest
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import ProcessStatus, is_live, read_status

MARGIN_SECONDS = 120


def _running(run: RunDir, name: str) -> ProcessStatus:
    process = next((p for p in read_status(run).processes if p.name == name and p.pid), None)
    if process is None:
        raise RunError(f"{name} is not running, so it cannot be sampled. See `rlaunch status {run.path.name}`.")
    return process


def record_torch_trace(run: RunDir, name: str, seconds: int, path: Path | None) -> Path:
    if name != "learner" or not run.manifest().built_in:
        raise UserError("--torch traces the learner of an R2D2 or V-trace run. Leave it out for a flame graph.")
    _running(run, name)
    path, deadline = path or run.torch_trace(name, time.strftime("%Y%m%d-%H%M%S")), time.monotonic() + seconds
    run.trace_request.write(TraceRequest(seconds, str(path)))
    while run.trace_request.path.exists():
        if time.monotonic() > deadline + MARGIN_SECONDS or not is_live(run):
            run.trace_request.remove()
            raise RunError("The learner made no update to trace. Try again once it has begun to learn.")
        time.sleep(0.2)
    if not path.is_file():
        raise RunError(f"The learner could not write {path}. Choose another --output.")
    return path


def record_flame_graph(run: RunDir, name: str, seconds: int, path: Path | None) -> Path:
    process = _running(run, name)
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if not (py_spy := shutil.which("py-spy", path=folders)):
        raise RunError(f"py-spy is not installed: {pip(sys.executable, 'py-spy')}")
    path = path or run.flame_graph(name, time.strftime("%Y%m%d-%H%M%S"))
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [py_spy, "record", "--nonblocking", "--idle", "--duration", str(seconds), "--format", "flamegraph"]
    command += ["--output", str(path), "--pid", str(process.pid)]
    command = executor_for(run.manifest().mode).beside(run, process.node, command)
    with tied(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as sampler:
        try:
            printed = sampler.communicate(timeout=seconds + MARGIN_SECONDS)[1]
        except subprocess.TimeoutExpired:
            raise RunError(f"py-spy did not finish within {seconds + MARGIN_SECONDS} s. Try fewer --seconds.") from None
    if sampler.returncode:
        complaint = printed.decode(errors="replace").strip().partition("\n")[0]
        hint = "It needs a Python process that you may trace"
        raise RunError(f"py-spy failed: {complaint}\n{hint}; with rights: sudo {shlex.join(command)}")
    return path

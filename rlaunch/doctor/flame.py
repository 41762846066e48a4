"""A flame graph of a live process, by py-spy."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from rlaunch.basics import RunError
from rlaunch.doctor.interpreter import pip
from rlaunch.runs.rundir import RunDir


def record_flame_graph(run: RunDir, name: str, seconds: int, path: Path | None) -> Path:
    record = run.record(name).read()
    if not (record and record.program and record.program.is_alive()):
        raise RunError(f"{name} is not running, so it cannot be sampled. See `rlaunch status {run.path.name}`.")
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if not (py_spy := shutil.which("py-spy", path=folders)):
        raise RunError(f"py-spy is not installed: {pip(sys.executable, 'py-spy')}")
    path = path or run.flame_graph(name, time.strftime("%Y%m%d-%H%M%S"))
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [
        py_spy,
        "record",
        "--nonblocking",
        "--idle",
        "--duration",
        str(seconds),
        "--format",
        "flamegraph",
    ]
    command += ["--output", str(path), "--pid", str(record.program.pid)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        complaint = done.stderr.strip().partition("\n")[0]
        hint = "It needs a Python process that you may trace"
        raise RunError(f"py-spy failed: {complaint}\n{hint}; with rights: sudo {shlex.join(command)}")
    return path

"""Checks of other machines: a run on Slurm from the login node, and the way to an SSH host."""

import json
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import unquote, urlparse

import rlaunch
from rlaunch.common.errors import RunError, UserError
from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.launch.executors.slurm import executor
from rlaunch.launch.start import Planned
from rlaunch.machine.gpus import MASK
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus
from rlaunch.targets.hosts import USUAL_VENV, Host, NotInstalledError, describe_own
from rlaunch.targets.requests import Describe, Description
from rlaunch.targets.ssh import UnreachableError

_PYTHONS = ("python3", "python3.13", "python3.12", "python3.11", "python3.14")
_IF_RECENT = "import sys; sys.version_info >= (3, 11) or sys.exit(1); print(sys.executable, sys.version.split()[0])"
_SOURCE = ".local/share/rlaunch/source"
_PARTS = ("pyproject.toml", "README.md", "rlaunch", "algos", "envs", "profiles", "light")


def submission_check(planned: Planned) -> Check:
    if job_id := executor.borrowed_job():
        return ok("slurm", f"it would run in the allocation of job {job_id}")
    try:
        script = executor.batch_script(planned.run, planned.manifest, planned.profile)
        executor.sbatch(planned.manifest, planned.profile, os.environ, "--test-only", script=script)
    except RunError as error:
        return fail("slurm", " ".join(str(error).split()), "sinfo -o '%P %D %c %m %G %l'  # then ask for what it has")
    return ok("slurm", f"sbatch accepts the job: {len(planned.manifest.nodes)} node(s), {planned.manifest.cores} cores")


def live_checks(run: RunDir, status: RunStatus) -> Iterator[Check]:
    keeper = run.keeper.read()
    if keeper and keeper.lost_nodes:
        yield warn("nodes", f"{', '.join(keeper.lost_nodes)} lost: the other nodes took the processes", "sinfo -R")
    for process in status.processes:
        name, spec, record = f"process {process.name}", run.spec(process.name).read(), run.record(process.name).read()
        detail = process.state
        if process.pid and spec and record:
            mask = "unset" if record.gpu_mask is None else f"= {record.gpu_mask!r}"
            detail = f"pid {process.pid} on {process.node} was started as {spec.argv[0]} with {MASK} {mask}"
        logs = f"rlaunch logs RUN {shlex.quote(process.name)} --lines 40"
        yield warn(name, f"{detail}; it {process.cause}", logs) if process.cause else ok(name, detail)


def _own_clone() -> str:
    """The folder that this rlaunch was installed from."""
    folders = [Path(rlaunch.__file__).parent.parent]
    with suppress(PackageNotFoundError, ValueError, KeyError):
        url = json.loads(distribution("rlaunch").read_text("direct_url.json") or "")["url"]
        source = Path(unquote(urlparse(url).path))
        folders += [source, source.parent]  # the light install is made from a folder within the clone
    clones = (folder for folder in folders if all((folder / part).exists() for part in _PARTS))
    return str(next(clones, "YOUR_CLONE_OF_RLAUNCH"))


def install_command(host: Host, python: str, is_environment: bool) -> str:
    """rlaunch is on no package index, so the clone is copied over. It goes into `python`, or a venv made with it."""
    copy = shlex.join(["tar", "-C", _own_clone(), "--exclude=__pycache__", "-cf", "-", *_PARTS])
    steps = [f"rm -rf {_SOURCE}", f"mkdir -p {_SOURCE}", f"tar -C {_SOURCE} -xf -"]
    if not is_environment:
        steps.append(shlex.join([python, "-m", "venv", USUAL_VENV]))
    steps.append(shlex.join([python if is_environment else f"{USUAL_VENV}/bin/python", "-m", "pip", "install"]))
    return f"{copy} | ssh {host.name} {shlex.quote(' && '.join(steps) + f' ./{_SOURCE}')}"


def _without_rlaunch(host: Host, problem: str) -> Iterator[Check]:
    each = f'"$p" -c {shlex.quote(_IF_RECENT)} 2>/dev/null && break'
    script = f'{host.python_variable}; for p in "$p"' if host.python else f"for p in {' '.join(_PYTHONS)}"
    answer = host.connection.run(f"{script}; do {each}; done").stdout
    python, _, release = answer.decode(errors="replace").rpartition(" ")
    if python:
        yield ok("interpreter", f"{python} (Python {release.strip()})")
        yield fail("rlaunch", problem, install_command(host, python, is_environment=bool(host.python)))
    else:
        where = f"{host.python} is not" if host.python else "ssh's shell finds no"
        fix = f"rlaunch doctor --host {host.name} --host-python PATH  # such as '~/miniconda3/envs/rl', on that machine"
        yield fail("interpreter", f"{where} Python 3.11 or later", fix)


def host_checks(host: Host) -> Iterator[Check]:
    if not shutil.which("rsync"):
        yield fail("rsync", "not installed on this machine", "sudo apt install rsync  # or your system's equivalent")
    try:
        found = host.ask(Describe(), Description)
    except UnreachableError as error:
        fix = f"ssh {host.name} true  # must work without a prompt. For a key: ssh-copy-id {host.name}"
        yield fail("connection", f"{host.name} is unreachable: {error.cause}", fix)
        return
    except UserError as error:
        yield ok("connection", f"ssh reaches {host.name}")
        yield from _without_rlaunch(host, error.problem if isinstance(error, NotInstalledError) else str(error))
        return
    yield ok("connection", f"ssh reaches {host.name}")
    yield ok("interpreter", f"{found.python} (Python {found.python_version})")
    own = describe_own()
    if found.source == own.source:
        yield ok("rlaunch", f"{found.version}, as on this machine")
    else:
        detail = f"{found.version} ({found.source}) there, and {own.version} ({own.source}) on this machine"
        yield warn("rlaunch", detail, install_command(host, found.python, is_environment=True))
    if not found.has_rsync:
        yield fail("rsync", f"not installed on {host.name}", f"ssh -t {host.name} sudo apt install rsync")

"""Checks of a run on Slurm, from the login node."""

import os
import shlex
from collections.abc import Iterator

from rlaunch.common.errors import RunError
from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.launch.executors.slurm import submit
from rlaunch.launch.start import Planned
from rlaunch.machine.gpus import MASK
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus


def submission_check(planned: Planned) -> Check:
    if job_id := submit.borrowed_job():
        return ok("slurm", f"it would run in the allocation of job {job_id}")
    try:
        script = submit.batch_script(planned.run, planned.manifest, planned.profile)
        submit.sbatch(planned.manifest, planned.profile, os.environ, "--test-only", script=script)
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

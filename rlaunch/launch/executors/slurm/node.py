"""The node runner, one on each node of a job. It keeps a supervisor on each process that is placed there."""

import errno
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import RunError
from rlaunch.common.signals import STOP_SIGNALS, catch_signals
from rlaunch.config import placeholders
from rlaunch.keeper import process_tree
from rlaunch.keeper.pool import SupervisorPool, stop_processes
from rlaunch.keeper.supervisor import Placement, fork_supervisor
from rlaunch.launch.executors.slurm.executor import outside_job
from rlaunch.machine.gpus import MASK, masked_gpus
from rlaunch.runs import private
from rlaunch.runs.liveness import Identity
from rlaunch.runs.records import Member, Node, Process
from rlaunch.runs.rundir import RunDir

# How long the run's files may stay unreadable, as on NFS just after another machine has replaced them.
STALE_SECONDS = 120.0
# The batch script's shell and rlaunch's own processes set these for themselves.
_NOT_OF_THE_JOB = ("_", "PWD", "OLDPWD", "SHLVL", "LC_CTYPE")


def check_shared(run: RunDir, node: str) -> None:
    """The run's folder is shared, or this would not be running. All else that a node needs may not be."""
    manifest, secrets = run.manifest(), private.find(run.path)
    if not (run.caller_environ.exists() and os.access(run.caller_environ.path.parent, os.W_OK)):
        raise RunError(
            f"{node} cannot read and write {secrets or run.path}, which holds the run's variables. "
            "Set RLAUNCH_HOME to a folder that the nodes share"
        )
    # A rerun needs only its copy, since its project may have been deleted.
    for folder in filter(None, (manifest.working_copy, None if manifest.rerun_of else manifest.cwd)):
        if not os.path.isdir(folder):
            raise RunError(f"{node} has no folder {folder}. Start the run from a folder that the nodes share")


def environ_in_job(planned: Mapping[str, str], caller: Mapping[str, str], job: Mapping[str, str]) -> dict[str, str]:
    """What Slurm or a site's prolog has set replaces what came from the login node, but not what the profile sets."""
    planned, submitted = outside_job(planned), outside_job(caller)
    set_here = (name for name, value in job.items() if value != submitted.get(name))
    own = (name for name in set_here if name not in _NOT_OF_THE_JOB and not name.startswith("RLAUNCH_"))
    return planned | {name: job[name] for name in own if planned.get(name) == submitted.get(name)}


def node_of(member: Member, position: int, nodes: list[Node], lost: list[str]) -> str:
    """A lost node's processes are dealt out to the others by their `position` in the run."""
    planned = nodes[member.node % len(nodes)].name
    left = [node.name for node in nodes if node.name not in lost]
    return left[position % len(left)] if planned in lost else planned


class NodePool(SupervisorPool):
    """Gives each process this node's share of the job: its variables, and its GPUs in turn."""

    def __init__(self, run: RunDir, node: str) -> None:
        super().__init__(run)
        self._node = node
        self._gpus: dict[str, list[str]] = {}

    def _mask(self, process: Process) -> dict[str, str]:
        pool = masked_gpus(os.environ) or []
        if process.gpus is None:
            return {MASK: ",".join(pool)} if pool else {}
        first = sum(map(len, self._gpus.values()))
        dealt = [pool[(first + offset) % len(pool)] for offset in range(min(process.gpus, len(pool)))]
        return {MASK: ",".join(self._gpus.setdefault(process.name, dealt))}

    def _placed(self, process: Process) -> Placement:
        env = environ_in_job(process.env, self._run.caller_environ.require(), os.environ) | self._mask(process)
        if env.get(MASK):
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # Slurm's numbering. CUDA's own could pick another job's GPU
        return Placement(self._node, placeholders.with_gpus(replace(process, env=env), env.get(MASK, "")))

    def _start(self, names: list[str]) -> dict[str, Identity]:
        specs = filter(None, (self._run.spec(name).read() for name in names))
        return {spec.name: fork_supervisor(self._run, spec.name, None, self._placed(spec)) for spec in specs}

    def dismiss(self) -> None:
        stop_processes(self._run, self._run_id, list(self.started), self.started)


def _placed_here(run: RunDir, node: str) -> list[str] | None:
    """None once the keeper has given this node up, or is ending the job."""
    manifest, keeper = run.manifest(), run.keeper.read()
    lost = keeper.lost_nodes if keeper else []
    if node in lost or (keeper and keeper.interrupted):
        return None
    return [m.name for i, m in enumerate(manifest.members) if node_of(m, i, manifest.nodes, lost) == node]


def supervise_node(run: RunDir, node: str, supervisors: SupervisorPool, signals: list[int]) -> None:
    """Until the run ends, the keeper gives this node up, or a signal comes."""
    last_read = time.monotonic()
    while not signals:
        try:
            if run.outcome.exists() or (names := _placed_here(run, node)) is None:
                return
            supervisors.replace_missing({name: run.record(name).read() for name in names})
            last_read = time.monotonic()
        except (OSError, RunError) as error:
            may_pass = not isinstance(error, OSError) or error.errno == errno.ESTALE
            if not may_pass or time.monotonic() - last_read > STALE_SECONDS:
                raise
        process_tree.reap()
        time.sleep(0.5)


def main(path: str, node: str) -> None:
    run = RunDir(Path(path))
    try:
        check_shared(run, node)
    except RunError as error:
        run.end("failed", str(error))
        return
    supervisors = NodePool(run, node)
    signals = catch_signals(STOP_SIGNALS)
    process_tree.adopt_orphans()
    try:
        supervise_node(run, node, supervisors, signals)
    finally:
        supervisors.dismiss()


if __name__ == "__main__":
    main(*sys.argv[1:])

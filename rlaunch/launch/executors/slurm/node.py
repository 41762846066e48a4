"""The node runner, one on each node of a job. It keeps a supervisor on each process that is placed there."""

import errno
import os
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import RunError
from rlaunch.common.signals import STOP_SIGNALS, catch_signals
from rlaunch.keeper import process_tree
from rlaunch.keeper.clearing import MARGIN_SECONDS, longest_stop
from rlaunch.keeper.pool import SupervisorPool
from rlaunch.keeper.supervisor import Placement, fork_supervisor
from rlaunch.launch.executors.slurm.allocation import node_of
from rlaunch.launch.executors.slurm.submit import outside_job
from rlaunch.machine.gpus import MASK, masked_gpus
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import Process
from rlaunch.runs.rundir import RunDir

# How long the run's files may stay unreadable, as on NFS just after another machine has replaced them.
STALE_SECONDS = 120.0


class NodeBackend:
    """Gives each process this node's share of the job: Slurm's variables, and its GPUs in turn."""

    def __init__(self, run: RunDir, node: str) -> None:
        self._run, self._node = run, node
        self._gpus: dict[str, list[str]] = {}

    def _mask(self, process: Process) -> dict[str, str]:
        pool = masked_gpus(os.environ) or []
        if process.gpus is None:
            return {MASK: ",".join(pool)} if pool else {}
        first = sum(map(len, self._gpus.values()))
        dealt = [pool[(first + offset) % len(pool)] for offset in range(min(process.gpus, len(pool)))]
        return {MASK: ",".join(self._gpus.setdefault(process.name, dealt))}

    def _placed(self, process: Process) -> Placement:
        of_job = {name: value for name, value in os.environ.items() if name.startswith("SLURM")}
        env = outside_job(process.env) | of_job | self._mask(process)
        if env.get(MASK):
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # Slurm's numbering. CUDA's own could pick another job's GPU
        return Placement(self._node, replace(process, env=env))

    def start(self, names: list[str]) -> dict[str, Identity]:
        specs = filter(None, (self._run.spec(name).read() for name in names))
        return {spec.name: fork_supervisor(self._run, spec.name, None, self._placed(spec)) for spec in specs}

    def was_closed(self) -> bool:
        return False

    def close(self) -> None:
        pass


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


def _time_to_stop(run: RunDir) -> float:
    try:
        return longest_stop(run) + MARGIN_SECONDS
    except OSError:
        return STALE_SECONDS


def main(path: str, node: str) -> None:
    run = RunDir(Path(path))
    run_id, supervisors = run.manifest().id, SupervisorPool(run, NodeBackend(run, node))
    signals = catch_signals(STOP_SIGNALS)
    process_tree.adopt_orphans()
    try:
        supervise_node(run, node, supervisors, signals)
    finally:
        process_tree.terminate(list(supervisors.started.values()), _time_to_stop(run))
        process_tree.sweep(
            lambda: [found for name in supervisors.started for found in process_tree.find_programs(run_id, name)], 2
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

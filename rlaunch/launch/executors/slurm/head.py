"""A job's first process. It plans the run onto the job's nodes, is its keeper, and requeues it in time."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.common.own_module import own_module_argv
from rlaunch.common.signals import STOP_SIGNALS, catch_signals
from rlaunch.keeper import process_tree
from rlaunch.keeper.clearing import MARGIN_SECONDS, longest_stop
from rlaunch.keeper.keeper import Keeper
from rlaunch.launch import notifier, start
from rlaunch.launch.executors.slurm import allocation
from rlaunch.launch.executors.slurm.submit import step_argv, step_environ
from rlaunch.runs import jobs
from rlaunch.runs.identity import Identity
from rlaunch.runs.logs import LogReader, last_error
from rlaunch.runs.records import Job, KeeperRecord, ProcessRecord
from rlaunch.runs.rundir import RunDir

MAX_QUICK_EXITS = 3
QUICK_SECONDS = 30.0


class NodeRunners:
    """The first node's runner is a plain child. As a step, it would be killed with its srun before it had saved."""

    def __init__(self, run: RunDir, job: Job, record: KeeperRecord) -> None:
        self._run, self._job, self._record = run, job, record
        self._nodes = [node.name for node in run.manifest().nodes]
        self._runners: dict[str, tuple[Identity, float]] = {}
        self._quick_exits = Counter[str]()

    def _start(self, node: str) -> None:
        argv, environ = (
            own_module_argv("rlaunch.launch.executors.slurm.node", str(self._run.path), node),
            dict(os.environ),
        )
        if node != self._nodes[0]:
            argv, environ = step_argv(self._job, node, argv), step_environ(self._job, environ)
        runner = subprocess.Popen(argv, env=environ, stdin=subprocess.DEVNULL, start_new_session=True)
        self._runners[node] = Identity.of(runner.pid), time.monotonic()

    def _is_lost(self, node: str) -> bool:
        is_quick = time.monotonic() - self._runners[node][1] < QUICK_SECONDS
        self._quick_exits[node] = self._quick_exits[node] + 1 if is_quick else 0
        with suppress(RunError):
            if node not in allocation.node_names(self._job):
                return True
        return self._quick_exits[node] >= MAX_QUICK_EXITS

    def _give_up(self, node: str) -> None:
        position, members = self._nodes.index(node), self._run.manifest().members
        pinned = [member.name for member in members if member.pinned and member.node == position]
        if position == 0 or not self._record.working:
            error = last_error(LogReader(self._run.keeper_log).read()) or None
            self._run.end("failed", f"nothing starts on {node}. Its Python and run folder must be shared", error)
        elif pinned:
            self._run.end("failed", f"the node {node} was lost, where others expect {pinned[0]}")
        self._record.lost_nodes.append(node)
        print(f"{node} was lost, so its processes move to the other nodes.", flush=True)

    def replace_missing(self, records: dict[str, ProcessRecord | None]) -> None:
        for node in self._nodes:
            if node in self._record.lost_nodes or (node in self._runners and self._runners[node][0].is_alive()):
                continue
            if node in self._runners and self._is_lost(node):
                self._give_up(node)
            else:
                self._start(node)

    def dismiss(self) -> None:
        """The runners stop when they read the outcome or our record. srun would signal their programs too."""
        runners = [runner for runner, _ in self._runners.values()]
        process_tree.terminate(process_tree.wait_until_gone(runners, longest_stop(self._run) + 2 * MARGIN_SECONDS), 2)


def _own_job(run: RunDir, run_id: str) -> Job | None:
    """None if the run has been resumed by another job. `up` records ours just after submitting it."""
    for _ in range(600):
        if run.manifest().id != run_id:
            return None
        if (job := run.job.read()) and job.id == os.environ["SLURM_JOB_ID"]:
            return job
        time.sleep(0.2)
    return None


def _after_interruption(run: RunDir, job: Job, keeper: Keeper, cause: int) -> None:
    if job.borrowed:
        run.end("stopped", f"the allocation of job {job.id} ended, or the run's step was cancelled")
    elif cause == signal.SIGUSR1 and not keeper.record.working:
        run.end("failed", "its time limit came before it had begun to work. Raise --time")
    elif jobs.ask(job).name == "RUNNING":  # otherwise Slurm is cancelling or requeueing it already
        try:
            jobs.command_for(job, "scontrol", "requeue", job.id)
        except RunError as error:
            run.end("stopped", f"its job had to end, and could not be requeued. {error}")


def main(path: str, run_id: str) -> None:
    run, signals = RunDir(Path(path)), catch_signals((*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2))
    if (job := _own_job(run, run_id)) is None:
        return
    try:
        if not run.outcome.exists():
            nodes = allocation.nodes_of(job, own=os.environ["SLURMD_NODENAME"])
            used = nodes[: len(run.manifest().nodes)] if job.borrowed else nodes
            start.settle_on(run, used, allocation.core_count(job) * len(used) // len(nodes))
            record = KeeperRecord(Identity.own())
            keeper = Keeper(run, NodeRunners(run, job, record), record)
            keeper.keep(signals)
            record.interrupted = not run.outcome.exists()
            keeper.close()
            if signals and record.interrupted:
                _after_interruption(run, job, keeper, signals[0])
    except UserError as error:
        run.end("failed", str(error))
    if run.outcome.exists():
        run.forget_secrets()
        run.job.write(replace(job, over=True))
        notifier.note_end(run, linger=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

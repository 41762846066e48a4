"""A job's first process. It plans the run onto the job's nodes, is its keeper, and requeues it in time."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import RunError, TryLater, UserError
from rlaunch.common.signals import STOP_SIGNALS, catch_signals
from rlaunch.config.stored import stored_profile
from rlaunch.keeper import process_tree
from rlaunch.keeper.keeper import Keeper
from rlaunch.launch import notifier, start
from rlaunch.launch.executors.slurm.executor import step_argv, step_environ, warning_seconds
from rlaunch.launch.executors.slurm.node import STALE_SECONDS, check_shared
from rlaunch.machine.network import address_towards
from rlaunch.machine.python import own_module_argv
from rlaunch.runs import jobs
from rlaunch.runs.jobs import SlurmJob
from rlaunch.runs.liveness import Identity, Stillness, last_beat
from rlaunch.runs.logs import LogReader, last_error
from rlaunch.runs.records import Cause, Job, KeeperRecord, Node, ProcessRecord
from rlaunch.runs.rundir import RunDir

MAX_QUICK_EXITS = 3
QUICK_SECONDS = 30.0
# The job has waited long for its nodes, so it does not give them up for a busy controller.
RETRY_SECONDS = 1800.0


class NodeRunners:
    """The first node's runner is a plain child. As a step, it would be killed with its srun before it had saved."""

    def __init__(self, run: RunDir, job: Job, record: KeeperRecord) -> None:
        self._run, self._job, self._record = run, job, record
        self._nodes = [node.name for node in run.manifest().nodes]
        self._runners: dict[str, tuple[Identity, float]] = {}
        self._quick_exits, self._next_try = Counter[str](), 0.0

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
        """Raises `TryLater` while Slurm does not answer, which fails srun on a sound node too."""
        try:
            if node != self._nodes[0] and node not in SlurmJob(self._job).node_names(jobs.STATUS_SECONDS):
                return True
        except TryLater:
            raise
        except RunError:  # the job is ending
            pass
        is_quick = time.monotonic() - self._runners[node][1] < QUICK_SECONDS
        self._quick_exits[node] = self._quick_exits[node] + 1 if is_quick else 0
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
        for node in self._nodes if time.monotonic() > self._next_try else ():
            if node in self._record.lost_nodes or (node in self._runners and self._runners[node][0].is_alive()):
                continue
            try:
                self._give_up(node) if node in self._runners and self._is_lost(node) else self._start(node)
            except TryLater:
                self._next_try = time.monotonic() + jobs.STATUS_SECONDS
                return

    def dismiss(self) -> None:
        """The runners stop when they read the outcome or our record. srun would signal their programs too."""
        runners = [runner for runner, _ in self._runners.values()]
        heartbeats, silence = [self._run.supervisor_heartbeat(name) for name in self._run.records()], Stillness()
        while runners := process_tree.wait_until_gone(runners, 1):  # for as long as a supervisor waits for a save
            if silence.observe(list(map(last_beat, heartbeats))) > STALE_SECONDS:
                break
        process_tree.terminate(runners, 2)


def _own_job(run: RunDir, run_id: str) -> Job | None:
    """None if the run has another job by now. `up` records ours just after submitting it."""
    for _ in range(600):
        if run.manifest().id != run_id:
            return None
        if job := run.job.read():
            return job if job.id == os.environ["SLURM_JOB_ID"] else None
        time.sleep(0.2)
    return None


def _settle(run: RunDir, job: SlurmJob) -> None:
    """Plan the run onto the nodes that Slurm gave. This one comes first."""
    own, addresses = os.environ["SLURMD_NODENAME"], job.addresses()
    names = sorted(addresses, key=lambda name: name != own)
    if others := names[1:]:
        try:
            addresses[own] = address_towards(addresses[others[0]])
        except OSError as error:
            raise RunError(f"{own} finds no way to {addresses[others[0]]}: {error}. Check its NodeAddr") from None
    used = names[: len(run.manifest().nodes)] if job.record.borrowed else names
    cores = int(job.allocated("%C")) * len(used) // len(names)
    start.settle_on(run, [Node(name, addresses[name]) for name in used], cores)


def _requeue(job: SlurmJob) -> None:
    """Unless Slurm is cancelling or requeueing it already. Little time is left, so no answer is waited for long."""
    if job.state(seconds=10).name == "RUNNING":
        job.command("scontrol", "requeue", job.record.id, seconds=10)


def _after_interruption(run: RunDir, job: Job, keeper: Keeper, cause: int) -> None:
    if job.borrowed:
        reason = f"the allocation of job {job.id} ended, or the run's step was cancelled"
        run.end("stopped", reason, cause=Cause.SHUTDOWN)
    elif cause == signal.SIGUSR1 and not keeper.record.working:
        run.end("failed", "its time limit came before it had begun to work. Raise --time")
    else:
        try:
            jobs.patiently(lambda: _requeue(SlurmJob(job)), RETRY_SECONDS)
        except RunError as error:
            run.end("stopped", f"its job had to end, and could not be requeued. {error}")


def _keep(run: RunDir, job: Job, signals: list[int]) -> None:
    check_shared(run, os.environ["SLURMD_NODENAME"])
    earlier = run.keeper.read()  # of the start before a requeue
    if earlier is None and (before := jobs.predecessor(run)) and not jobs.has_succeeded(before):
        raise RunError(f"it did not start, since {before.name} did not finish")
    jobs.patiently(lambda: None if signals or run.outcome.exists() else _settle(run, SlurmJob(job)), RETRY_SECONDS)
    record = KeeperRecord(Identity.own(), seconds=earlier.seconds if earlier else 0)
    keeper = Keeper(run, NodeRunners(run, job, record), record)
    keeper.keep(signals)
    record.interrupted = not run.outcome.exists()
    if not (signals and record.interrupted):
        keeper.close()
        return
    # A job that reaches its limit is not requeued. Asking just before then costs a slow save little of its time.
    wanted = stored_profile(run).slurm
    warning = wanted.warning_seconds or warning_seconds(wanted.time)
    in_time = threading.Timer(max(warning - 15, warning / 2), _after_interruption, [run, job, keeper, signals[0]])
    in_time.daemon = True
    if signals[0] == signal.SIGUSR1:
        in_time.start()
    keeper.close()
    in_time.cancel()
    _after_interruption(run, job, keeper, signals[0])


def main(path: str, run_id: str) -> None:
    """The job succeeds only if the run does, since other jobs may depend on it."""
    run, signals = RunDir(Path(path)), catch_signals((*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2))
    if (job := _own_job(run, run_id)) is None:
        sys.exit(1)
    try:
        if not run.outcome.exists():
            _keep(run, job, signals)
    except UserError as error:
        run.end("failed", str(error))
    has_succeeded = jobs.has_succeeded(run)
    if run.outcome.exists():
        run.forget_secrets()
        run.job.write(replace(job, over=True))
        notifier.note_end(run, linger=True)
    sys.exit(0 if has_succeeded else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])

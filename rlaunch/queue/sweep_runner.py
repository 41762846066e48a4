"""Works through a sweep's queue, within the machine's cores and GPUs."""

import signal
import sys
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.common.signals import catch_signals
from rlaunch.config.load import flag_overrides
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.launch import plan, resuming, start, warm_start
from rlaunch.launch.supervision import process_tree
from rlaunch.machine import gpus
from rlaunch.machine.cores import parse_cores, split_list, usable_core_count
from rlaunch.queue.sweep import Runner, SweepDir
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live

MAX_QUEUED_JOBS = 16


class Lease(NamedTuple):
    run: RunDir
    cores: int
    gpus: list[str]


def needs(profile: Profile) -> tuple[int, int]:
    """The cores and GPUs that a run keeps busy."""
    resolved = plan.resolve(profile, plan.caller_environ())
    cores, workers = plan.busy_count(resolved) * (profile.threads or 1), resolved.workers or 1
    if profile.built_in:
        return cores, int(bool(profile.gpus) or profile.device == "cuda")
    needed = (p for p in profile.processes.values() if not p.optional)
    wanted_gpus = sum((p.gpus or 0) * p.instances(workers) for p in needed)
    return cores, wanted_gpus or int(bool(profile.gpus))


def gpu_pool(profile: Profile) -> list[str]:
    """Values for --gpus."""
    if profile.gpus is not None:
        return split_list(profile.gpus)
    return [str(index) for index in range(len(gpus.visible_gpus(plan.caller_environ())))]


class Queue:
    def __init__(self, folder: SweepDir, runner: Runner) -> None:
        self._folder, self._runner, self._sweep = folder, runner, folder.read()
        self._waiting: deque[int] = deque()
        self._leases: list[Lease] = []
        for index, job in enumerate(self._sweep.jobs):
            run = folder.run(index)
            if run and is_live(run):
                self._leases.append(Lease(run, needs(job)[0], split_list(stored_profile(run).gpus or "")))
            elif not (run and warm_start.is_done(run)):
                self._waiting.append(index)

    def _launch(self, index: int, job: Profile, devices: list[str]) -> RunDir:
        mask, mode = ",".join(devices) or None, self._runner.mode
        if run := self._folder.run(index):
            return resuming.resume(run, flag_overrides({"--gpus": ("gpus", mask)}), mode).run
        log_dir = Path(self._sweep.log_dir) if self._sweep.log_dir else None
        # Left alone, each of a script's runs would start a thread for every core.
        job = replace(job, gpus=mask, threads=job.threads or 1)
        command = ["rlaunch", "sweep", self._folder.name]
        return start.up(
            start.Request(job, self._sweep.profile, self._folder.run_name(index), mode, log_dir, None, command)
        ).run

    def _start_next(self) -> bool:
        job = self._sweep.jobs[self._waiting[0]]
        cores, gpu_count = needs(job)
        on_cluster = self._runner.mode == "slurm"
        pool = gpu_pool(job) if gpu_count and not on_cluster else []
        in_use = [gpu for lease in self._leases for gpu in lease.gpus]
        devices = sorted(pool, key=in_use.count)[:gpu_count]
        if self._runner.parallel or on_cluster:
            fits = len(self._leases) < (self._runner.parallel or MAX_QUEUED_JOBS)
        else:
            busy = sum(lease.cores for lease in self._leases)
            fits = busy + cores <= usable_core_count(parse_cores(job.cpus)) and set(in_use).isdisjoint(devices)
        if self._leases and not fits:
            return False
        index = self._waiting.popleft()
        self._leases.append(Lease(self._launch(index, job, devices), cores, devices))
        return True

    def work(self) -> None:
        signals = catch_signals([signal.SIGTERM])  # so that we never die halfway through starting a run
        while (self._waiting or self._leases) and not signals:
            self._leases = [lease for lease in self._leases if is_live(lease.run)]
            process_tree.reap()
            name = self._folder.run_name(self._waiting[0]) if self._waiting else None
            try:
                if not (name and self._start_next()):
                    time.sleep(0.3)
            except (UserError, OSError) as error:
                print(f"{name} could not start: {error}", flush=True)
                if self._waiting and name == self._folder.run_name(self._waiting[0]):
                    self._waiting.popleft()


def main(name: str) -> None:
    folder = SweepDir(name)
    for _ in range(100):  # our starter writes the record once it knows our pid
        if runner := folder.runner.read():
            Queue(folder, runner).work()
            return
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])

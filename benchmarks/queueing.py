"""Kills the queue again and again under a mixed load, and checks what the runs themselves recorded.

With --gap it instead measures the time from one program's end to the next one's start. With --idle it measures the
runner's share of a core while many runs wait, and counts those that start during `down --all`.
The runs only sleep, so the queue is told that it has four cores, and nvidia-smi is a stand-in with two GPUs.
"""

import argparse
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from common import private_home, rlaunch

from rlaunch.config.command import command_profile
from rlaunch.launch.start import Request
from rlaunch.queue.line import Queue
from rlaunch.queue.submit import up as submit_run
from rlaunch.runs import home
from rlaunch.runs.status import is_live

CORES = 4
NVIDIA_SMI = """#!/bin/sh
case $1 in
--query-gpu=name) printf 'Stand-in\\nStand-in\\n';;
--query-gpu=*) printf '0, GPU-a, 1, 0, Default, [N/A]\\n1, GPU-b, 1, 0, Default, [N/A]\\n';;
esac
"""
# Each run writes what it was given, at its start and at its end.
JOB = """
note() { echo "$(date +%s.%N) $1 $name $OMP_NUM_THREADS ${CUDA_VISIBLE_DEVICES:--} $share" >> events; }
name=$1 share=$2
note start; sleep "$3"; note end
"""


class Event(NamedTuple):
    time: float
    starts: bool
    run: str
    cores: int
    gpus: list[str]
    share: float


def job(seconds: object, share: float = 1) -> list[object]:
    return ["--", "sh", "-c", JOB, "sh", "{run_name}", share, seconds]


def read_events() -> list[Event]:
    rows = map(str.split, Path("events").read_text().splitlines())
    return sorted(
        Event(float(at), kind == "start", run, int(cores), [] if mask == "-" else mask.split(","), float(share))
        for at, kind, run, cores, mask, share in rows
    )


def submit(runs: int, chance: random.Random) -> None:
    each = runs // 8
    for name, flags, share in (
        ("whole", ["--gpus=auto", "--grid=vars.s=0.3,1"], 1),
        ("halves", ["--gpus=auto:1/2", "--grid=vars.s=0.5,2"], 0.5),
        ("plain", ["--set=vars.s=0.7", "--grid=threads=1,3"], 1),
    ):
        rlaunch("sweep", "--detach", "--name", name, "--seeds", each, *flags, *job("{vars.s}", share))
    for number in range(runs - 6 * each):
        flags = [f"--set=threads={chance.randint(1, CORES)}", *chance.choice([[], ["--gpus=auto"], ["--gpus=auto:2"]])]
        rlaunch("run", "--queue", "--mode=nohup", f"--name=single{number}", *flags, *job(chance.choice([0.1, 0.5, 1])))


def kill_runner(for_good: bool) -> bool:
    """Without the shell that restarts it the queue stays dead, as after a reboot, until one command continues it."""
    runner = Queue().runner.read()
    try:
        if runner is None or not runner.is_alive() or (process := psutil.Process(runner.pid)).name() == "sh":
            return False
        if for_good and (shell := process.parent()) and "rlaunch.queue.runner" in shell.cmdline():
            shell.kill()
    except psutil.Error:
        return False
    runner.signal(signal.SIGKILL)
    while runner.is_alive():
        time.sleep(0.01)
    if for_good:
        rlaunch("queue", "--continue")
    return True


def is_busy(submitting: Future[None] | None = None) -> bool:
    is_submitting = submitting is not None and not submitting.done()
    return is_submitting or bool(Queue().read().entries) or any(map(is_live, home.unended_runs()))


def faults(events: list[Event], runs: int) -> list[str]:
    starts = Counter(event.run for event in events if event.starts)
    found = [f"{run} started {count} times" for run, count in starts.items() if count > 1]
    states = Counter(status["state"] for status in json.loads(rlaunch("status", "--json")))
    if len(starts) != runs or len(events) != 2 * runs or states != {"finished": runs}:
        found.append(f"{len(starts)} of {runs} runs started, with {len(events)} events, and they are {dict(states)}")
    load, peak = Counter[str](), Counter[str]()
    for event in events:
        if bool(event.gpus) != event.run.startswith(("whole", "halves")) and not event.run.startswith("single"):
            found.append(f"{event.run} had the GPUs {event.gpus}")
        for resource, amount in {"cores": event.cores, **{f"GPU {gpu}": event.share for gpu in event.gpus}}.items():
            load[resource] += round(2 * amount) * (1 if event.starts else -1)
        peak |= load
    print("Most in use at once:", ", ".join(f"{resource}: {halves / 2:g}" for resource, halves in sorted(peak.items())))
    return found + [
        f"too much of {key}" for key, halves in peak.items() if halves / 2 > (CORES if key == "cores" else 1)
    ]


def stress(runs: int, kills: int, seed: int) -> None:
    chance, killed = random.Random(seed), 0
    rlaunch("queue", "--cores", CORES)
    with ThreadPoolExecutor(1) as pool:
        submitting, changed, seen = pool.submit(submit, runs, random.Random(seed)), time.monotonic(), 0
        while is_busy(submitting):
            time.sleep(chance.uniform(0.02, 0.3))
            if (made := len(read_events()) // 2 if Path("events").exists() else 0) > seen:
                seen, changed = made, time.monotonic()
            if time.monotonic() - changed > 120:
                sys.exit(f"The queue is stuck:\n{rlaunch('queue')}")
            if killed < kills and made >= killed * 0.7 * runs / kills:
                killed += kill_runner(for_good=killed % 2 == 1)
        submitting.result()
    problems = faults(read_events(), runs) + [f"only {killed} kills"] * (killed < kills)
    print(f"{runs} runs, {killed} kills: " + ("; ".join(problems) or "each ran once, within the cores and GPUs."))
    sys.exit(bool(problems))


def queue_singles(runs: int) -> None:
    """The first holds the only core until the rest are queued."""
    rlaunch("run", "--mode=nohup", "--", "sh", "-c", "until [ -e go ]; do sleep 0.1; done")
    for _ in range(runs):
        rlaunch("run", "--queue", *job(1))
    Path("go").touch()


def gap(runs: int) -> None:
    rlaunch("queue", "--cores", 1)
    search = ["--search=vars.s=uniform(1,1.1)", "--trials", runs, "--prune"]
    loads = {
        "a sweep": lambda: rlaunch("sweep", "--detach", "--seeds", runs, *job(1)),
        "a sweep with --parallel 1": lambda: rlaunch("sweep", "--detach", "--seeds", runs, "--parallel=1", *job(1.1)),
        "a search": lambda: rlaunch("sweep", "--detach", *search, *job("{vars.s}")),
        "single runs in tmux": lambda: queue_singles(runs),
    }
    for name, start in loads.items():
        start()
        while is_busy():
            time.sleep(1)
        gaps = [after.time - before.time for before, after in pairwise(read_events()) if after.starts]
        print(f"{name}: {len(gaps)} gaps, with a median of {median(gaps):.2f} s and at most {max(gaps):.2f} s.")
        Path("events").unlink()


def idle(runs: int) -> None:
    rlaunch("queue", "--cores", 1)
    rlaunch("run", "--mode=nohup", "--", "sleep", "3600")
    for number in range(runs):
        submit_run(
            Request(command_profile(["sh", "-c", f"echo {number} >> started"]), "waiting", mode="nohup"), queued=True
        )
    time.sleep(5)
    runner, seconds = psutil.Process(Queue().runner.require().pid), 60
    before = sum(runner.cpu_times()[:4])
    time.sleep(seconds)
    print(
        f"With {runs} runs waiting, the runner takes {(sum(runner.cpu_times()[:4]) - before) / seconds:.1%} of a core."
    )
    rlaunch("down", "--all")
    started = len(Path("started").read_text().split()) if Path("started").exists() else 0
    print(f"{started} of them started during `down --all`.")
    sys.exit(bool(started))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, help="Default: 200, 12 with --gap, or 500 with --idle.")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gap", action="store_true")
    parser.add_argument("--idle", action="store_true")
    parser.add_argument("--keep", type=Path, help="A home to keep the runs in.")
    options = parser.parse_args()
    with private_home(options.keep) as scratch:
        (work := scratch / "work").mkdir()
        (work / "nvidia-smi").write_text(NVIDIA_SMI)
        (work / "nvidia-smi").chmod(0o755)
        os.environ["PATH"] = f"{work}{os.pathsep}{os.environ['PATH']}"
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.chdir(work)
        if options.gap:
            gap(options.runs or 12)
        elif options.idle:
            idle(options.runs or 500)
        else:
            stress(options.runs or 200, options.kills, options.seed)


if __name__ == "__main__":
    main()

"""The part of `soak.py` that strikes users' own scripts: trainers behind shells, which save only on a signal."""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import psutil
from common import private_home, rlaunch, up

from rlaunch.launch.runner_start import QueueFolder
from rlaunch.runs import home
from rlaunch.runs.liveness import Identity
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live, read_status

# It notes every step in `counted`, but goes on only from `saved`. Any difference at a start is work that was lost.
TRAINER = """
import fcntl, os, pathlib, signal, sys, time
folder, goal, stop = pathlib.Path(sys.argv[1]), int(sys.argv[2]), []
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda *_: stop.append(1))
folder.mkdir(exist_ok=True)
def read(name):
    return int((folder / name).read_text()) if (folder / name).exists() else 0
def write(name, value):
    (folder / "draft").write_text(str(value))
    (folder / "draft").replace(folder / name)
lock = open(folder / "lock", "w")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    print(folder, "ran twice at once", file=open("harm", "a"))
if (step := read("saved")) != read("counted"):
    print(folder, "lost", read("counted") - step, "steps", file=open("harm", "a"))
write("pid", os.getpid())
while not stop and step < goal:
    time.sleep(0.1)
    write("counted", step := step + 1)
    print("step", step, flush=True)
print("saving", flush=True)
time.sleep(0.2)
write("saved", step)
sys.exit(step < goal)
"""
WRAPPERS = {
    "script": "./train.sh {folder} {goal}",
    "tee": "set -o pipefail; python trainer.py {folder} {goal} 2>&1 | tee {folder}.log",
    "redirect": "python trainer.py {folder} {goal} > {folder}.log 2>&1; exit $?",
    "background": "python trainer.py {folder} {goal} & wait $!",
}
RELAXED = {"max_restarts": 1000, "healthy_after": 0.2}
RECOVERY_LIMIT_SECONDS = 120
FREEZE_SHARE = 0.03
SWEEP_RUNS = 12
Victim = tuple[str, Identity, int]


def write_project(goal: int, names: list[str]) -> None:
    Path("trainer.py").write_text(TRAINER)
    Path("train.sh").write_text('#!/bin/bash\npython trainer.py "$@"\nexit $?\n')
    Path("train.sh").chmod(0o755)
    processes = {
        name: {
            "command": ["bash", "-c", WRAPPERS[name].format(folder=f"{{run_dir}}/{name}", goal=goal)],
            "restart": "on-failure",
            "stop_signal": "INT" if name == "tee" else None,
        }
        for name in names
    }
    Path("own.yaml").write_text(json.dumps({"tensorboard": False, "supervision": RELAXED, "processes": processes}))


def number_in(path: Path) -> int:
    return int(path.read_text()) if path.exists() else 0


def processes_of_home() -> list[psutil.Process]:
    own = {os.getpid()}
    everyone = psutil.process_iter(["environ", "cmdline"])
    mark = os.environ["RLAUNCH_HOME"]
    return [p for p in everyone if (p.info["environ"] or {}).get("RLAUNCH_HOME") == mark and p.pid not in own]


def victims(run: RunDir, dice: random.Random) -> list[Victim]:
    """A trainer is only ever asked to stop, since none could save after SIGKILL."""

    def strike() -> int:
        return signal.SIGSTOP if dice.random() < FREEZE_SHARE else signal.SIGKILL

    found: list[Victim] = []
    for name, record in sorted(run.records().items()):
        found.append(("supervisor", record.supervisor, strike()))
        if record.program:
            found.append(("shell", record.program, dice.choice([signal.SIGKILL, signal.SIGTERM])))
        pid = number_in(run.output / name / "pid")
        if pid and pid in {process.pid for process in processes_of_home()}:
            found.append(("trainer", Identity.of(pid), signal.SIGTERM))
    keeper = run.keeper.read()
    return [*found, ("keeper", keeper.identity, strike())] if keeper else []


def hit(chosen: list[Victim], counts: Counter[str], dice: random.Random) -> None:
    for kind, identity, number in chosen:
        if identity.is_alive():
            identity.signal(number)
            counts[f"{signal.Signals(number).name} to a {kind}"] += 1
        time.sleep(dice.random() * 0.2)


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + RECOVERY_LIMIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Not within {RECOVERY_LIMIT_SECONDS} s: {what}\n{rlaunch('status')}")
        time.sleep(0.1)


def has_recovered(run: RunDir, struck: list[Victim]) -> bool:
    if any(identity.is_alive() for _, identity, _ in struck):
        return False
    if not is_live(run):
        return True
    keeper, records = run.keeper.read(), run.records().values()
    are_supervised = all(record.supervisor.is_alive() for record in records)
    return bool(keeper and keeper.identity.is_alive() and are_supervised)


def verdict(counts: Counter[str], folders: list[Path]) -> bool:
    harm = Path("harm").read_text().splitlines() if Path("harm").exists() else []
    harm += [f"{one} ended unsaved" for one in folders if number_in(one / "saved") != number_in(one / "counted")]
    wait_for(lambda: not processes_of_home(), "no process is left")
    print(", ".join(f"{count} {fault}" for fault, count in sorted(counts.items())))
    print(f"{sum(number_in(one / 'saved') for one in folders):,} steps were saved. Harm: {harm or 'none'}")
    return not harm


def soak_scripts(total: int, burst: int, seed: int, mode: str) -> bool:
    dice, counts = random.Random(seed), Counter[str]()
    with private_home() as scratch:
        (project := scratch / "project").mkdir()
        with chdir(project):
            write_project(10**9, list(WRAPPERS))
            run = up("own.yaml", "--mode", mode)
            folders = [run.output / name for name in WRAPPERS]
            while (left := total - counts.total()) > 0:
                before = [number_in(folder / "counted") for folder in folders]
                wait_for(
                    lambda before=before: all(
                        number_in(f / "counted") > n + 2 for f, n in zip(folders, before, strict=True)
                    ),
                    "every trainer goes on",
                )
                if dice.random() < 0.1:
                    rlaunch("down")
                    rlaunch("resume")
                    counts["down and resume"] += 1
                    continue
                everyone = victims(run, dice)
                # The keeper and the supervisors replace each other, so one of them must be left.
                spared = dice.choice([victim for victim in everyone if victim[0] == "supervisor"])
                chosen = dice.sample([victim for victim in everyone if victim is not spared], min(left, burst))
                hit(chosen, counts, dice)
                wait_for(lambda chosen=chosen: has_recovered(run, chosen), "the struck processes are replaced")
                print(f"{counts.total()} faults", flush=True)
            rlaunch("down")
            return verdict(counts, folders)


def strike_sweep(name: str, most: int, counts: Counter[str], dice: random.Random) -> None:
    """Until the sweep's runs have all ended, or there have been `most` faults."""
    while counts.total() < most:
        time.sleep(0.1)
        runs = [run for run in home.all_runs() if run.name.startswith(f"{name}-")]
        if len(runs) == SWEEP_RUNS and not any(map(is_live, runs)):
            return
        if not (live := [run for run in runs if is_live(run) and read_status(run).state == "running"]):
            continue
        run, runner = dice.choice(live), QueueFolder().runner.require()
        chosen = [dice.choice([*victims(run, dice), ("queue", runner, signal.SIGKILL)])]
        hit(chosen, counts, dice)
        wait_for(lambda run=run, chosen=chosen: has_recovered(run, chosen), "the victim is replaced")


def soak_sweep(total: int, seed: int, mode: str) -> bool:
    """Its runs are short, so that faults also fall on their starts and ends. The queue is a victim too."""
    dice, counts, goal, states = random.Random(seed), Counter[str](), 40, list[str]()
    with private_home() as scratch:
        (project := scratch / "project").mkdir()
        with chdir(project):
            write_project(goal, ["script"])
            while counts.total() < total:
                name = f"sweep{len(states) // SWEEP_RUNS}"
                rlaunch("sweep", "own.yaml", "--seeds", SWEEP_RUNS, "--name", name, "--mode", mode, "--detach")
                strike_sweep(name, total, counts, dice)
                states += [run["state"] for run in json.loads(rlaunch("sweep", name, "--json"))["runs"]]
                print(f"{counts.total()} faults", flush=True)
            folders = [run.output / "script" for run in home.all_runs()]
            are_whole = len(states) == len(folders) and {number_in(f / "saved") for f in folders} == {goal}
            print(f"{states.count('finished')} of {len(states)} runs finished.")
            return verdict(counts, folders) and are_whole and set(states) == {"finished"}

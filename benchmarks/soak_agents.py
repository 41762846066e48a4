"""The part of `soak.py` that kills and freezes the processes of a built-in agent's run."""

import json
import random
import signal
import sys
import time
from collections import defaultdict
from statistics import median

import psutil
from common import private_home, processes_of, rlaunch, up

from rlaunch.runs.checkpoints import is_sound
from rlaunch.runs.liveness import Identity
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import read_status

# Short timeouts, so that the faults take minutes. A fault every few seconds is rightly a crash loop by default.
SETTINGS = [
    *("target_return=null", "steps=1e9", "tensorboard=false", "htop=false", "checkpoints.every_seconds=1"),
    *("supervision.stall_timeout=4", "supervision.healthy_after=1", "supervision.max_restarts=50"),
]
RECOVERY_LIMIT_SECONDS = 120
LEARNED_RETURN = 400
# The faults are spread over at least this many steps. Back to back, they would leave an agent no time to learn.
LEARNING_STEPS = 300_000


def victims(run: RunDir) -> dict[str, list[Identity]]:
    found, leaders = defaultdict(list), [member.name for member in run.manifest().members if member.main]
    for name, record in sorted(run.records().items()):
        assert record.program
        found["server" if name in leaders else "worker"].append(record.program)
        found["supervisor"].append(record.supervisor)
    return found | {"keeper": [run.keeper.require().identity]}


def recent_speed(run: RunDir) -> float:
    """Between the next two reports of progress."""
    marks = [(0.0, run.progress.require())]
    deadline = time.monotonic() + 2
    while len(marks) < 3 and time.monotonic() < deadline:
        if (progress := run.progress.require()) != marks[-1][1]:
            marks.append((time.monotonic(), progress))
        time.sleep(0.02)
    return (marks[2][1].step - marks[1][1].step) / (marks[2][0] - marks[1][0]) if len(marks) == 3 else 0


def is_frozen(identity: Identity) -> bool:
    """Not merely alive: tmux itself wakes a supervisor that was stopped in one of its panes."""
    try:
        return identity.is_alive() and psutil.Process(identity.pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def await_recovery(run: RunDir, struck: list[Identity], full_speed: float) -> tuple[float, bool]:
    """Seconds until all is back, and whether steps then come at 80% of the first speed."""
    began, slow_tries = time.monotonic(), 0
    while time.monotonic() - began < RECOVERY_LIMIT_SECONDS:
        status = read_status(run)
        if status.has_ended:
            sys.exit(f"The run ended: {status.reason}\n{status.error}")
        are_back = all(p.state == "running" and p.pid for p in status.processes)
        are_tended = all(identity.is_alive() for group in victims(run).values() for identity in group)
        if are_back and are_tended and not any(map(is_frozen, struck)):
            seconds, speed = time.monotonic() - began, recent_speed(run)
            slow_tries += 1
            if speed >= 0.8 * full_speed or (speed > 0 and slow_tries >= 3):
                return seconds, speed >= 0.8 * full_speed
        time.sleep(0.1)
    sys.exit(f"No recovery within {RECOVERY_LIMIT_SECONDS} s:\n{rlaunch('status', run.path.name)}")


def await_step(run: RunDir, step: float) -> None:
    deadline = time.monotonic() + RECOVERY_LIMIT_SECONDS
    while run.progress.require().step < step:
        if time.monotonic() > deadline:
            sys.exit(f"It did not reach step {step:,.0f}:\n{rlaunch('status', run.path.name)}")
        time.sleep(0.1)


def soak_agent(profile: str, total: int, burst: int, seed: int, mode: str) -> bool:
    """Whether no checkpoint was lost, no process was left, and the agent learned all the same."""
    dice, recoveries, counts = random.Random(seed), defaultdict(list), defaultdict[str, int](int)
    with private_home():
        run = up(profile, "--seed", seed, "-m", mode, "-w", 2, *(f"--set={setting}" for setting in SETTINGS))
        full_speed, newest = median(recent_speed(run) for _ in range(3)), 0
        slow_bursts = 0
        first_return = read_status(run).mean_return
        while (left := total - sum(counts.values())) > 0:
            await_step(run, LEARNING_STEPS * min(total - left + burst, total) / total)
            groups = victims(run)
            everyone = [(kind, identity) for kind, group in groups.items() for identity in group]
            weights = [1 if kind in ("supervisor", "keeper") else 3 for kind, _ in everyone]
            chosen = list(dict.fromkeys(dice.choices(everyone, weights, k=2 * burst)))
            chosen = chosen[: min(left, burst)]
            are_all_struck = sum(kind in ("supervisor", "keeper") for kind, _ in chosen) > len(groups["supervisor"])
            # With the keeper and every supervisor gone, no one is left to bring the others back.
            chosen = [victim for victim in chosen if victim != everyone[-1]] if are_all_struck else chosen
            faults = []
            for kind, identity in chosen:
                freezes = dice.random() < 0.15
                identity.signal(signal.SIGSTOP if freezes else signal.SIGKILL)
                faults.append(f"{'frozen' if freezes else 'killed'} {kind}")
                counts[faults[-1]] += 1
                time.sleep(dice.random() * 0.2)
            frozen = {fault.split()[1] for fault in faults if fault.startswith("frozen")}
            worst = "a frozen supervisor or keeper" if frozen & {"supervisor", "keeper"} else "a frozen program"
            seconds, is_fast = await_recovery(run, [identity for _, identity in chosen], full_speed)
            slow_bursts += not is_fast
            print(f"{sum(counts.values())} faults; back after {seconds:.1f} s from {', '.join(faults)}", flush=True)
            recoveries[worst if frozen else "only kills"].append(seconds)
            latest = run.saved_steps()[0]
            if latest < newest or not is_sound(run.checkpoint(latest)):
                sys.exit(f"A checkpoint was lost: step {newest} was saved, and now {latest} is the newest.")
            newest = latest
        rlaunch("down")
        survivors = processes_of(run)
        score = json.loads(rlaunch("eval", "--episodes", 20, "--json"))["mean_return"]
    print(", ".join(f"{count} {fault}" for fault, count in sorted(counts.items())))
    for worst, seconds in recoveries.items():
        print(
            f"{len(seconds)} bursts with {worst}: full speed after {median(seconds):.1f} s, at most {max(seconds):.1f}"
        )
    print(f"After {slow_bursts} bursts the run came back at under 80% of its first speed.")
    print(
        f"Return {first_return or 0:.0f} at the first fault and {score:.0f} at step {newest:,}; left over: {survivors}"
    )
    return not survivors and score >= LEARNED_RETURN

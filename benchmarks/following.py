"""What it costs to follow a log of a million rows while it grows, against one of ten thousand.

The script logs its backlog at once, and then goes on at `--rate` rows a second. A row has a step and ten values. CPU
time is measured from when rlaunch has caught up. A million rows of events need 1 GB of disk.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from common import cpu_seconds, private_home, processes_of, rlaunch

from rlaunch.curves.binary_logs import event_record
from rlaunch.runs import home

TAGS = ["charts/episodic_return", *(f"losses/loss_{number}" for number in range(9))]
FIRST_STEP = 2**21  # from here to 2**28, a step takes four bytes
BLOCK_STEPS = 10_000
SETTLE_SECONDS = 15  # a young run is searched for logs more often
FORMATS = ["csv", "jsonl", "events"]


def scalars_at(step: int) -> list[bytes]:
    summaries = ({"value": [{"tag": tag, "simple_value": 1.5}]} for tag in TAGS)
    return [event_record(wall_time=time.time(), step=step, summary=summary) for summary in summaries]


def log_events(backlog: int, rate: float) -> None:
    """The backlog repeats one step's events with other steps. Their checksums are stale, and rlaunch reads none."""
    records, last = scalars_at(FIRST_STEP), FIRST_STEP + backlog
    block = np.tile(np.frombuffer(b"".join(records), np.uint8), (BLOCK_STEPS, 1))
    # A step follows the record's header, the time and the field's number.
    places = np.cumsum([0, *map(len, records[:-1])]) + 12 + 9 + 1
    with open("events.out.tfevents.benchmark", "wb", buffering=0) as file:
        for first in range(FIRST_STEP, last, BLOCK_STEPS):
            steps = np.arange(first, first + BLOCK_STEPS)[:, None]
            for byte in range(4):
                block[:, places + byte] = (steps >> 7 * byte) & 0x7F | (0x80 if byte < 3 else 0)
            file.write(block[: last - first].tobytes())
        for step in range(last, 2**28):
            file.write(b"".join(scalars_at(step)))
            time.sleep(1 / rate)


def log_text(kind: str, backlog: int, rate: float) -> None:
    values = {tag: number / 7 for number, tag in enumerate(TAGS)}
    if kind == "csv":
        header, before, after = ",".join(["step", *TAGS]) + "\n", "", "".join(f",{value}" for value in values.values())
    else:
        header, before, after = "", '{"step": ', ", " + json.dumps(values)[1:]
    with open(f"benchmark.{kind}", "w") as file:
        file.write(header)
        for step in range(FIRST_STEP, 2**28):
            file.write(f"{before}{step}{after}\n")
            if step >= FIRST_STEP + backlog:
                file.flush()
                time.sleep(1 / rate)


def peak_megabytes(process: psutil.Process) -> float:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def measure(kind: str, backlog: int, rate: float, seconds: float) -> float:
    with private_home() as scratch:
        command = (sys.executable, Path(__file__).resolve(), "--log", backlog, "--rate", rate, "--format", kind)
        flags = ("--json", "-m", "nohup", "--set", f"cwd={scratch}", "--set", "tensorboard=false")
        began = time.monotonic()
        run = home.find_run(json.loads(rlaunch("run", *flags, "--", *command))["name"])
        while not (progress := run.progress.read()) or progress.step < FIRST_STEP + backlog:
            if outcome := run.outcome.read():
                sys.exit(f"The script ended: {outcome.error or outcome.reason}")
            time.sleep(0.5)
        caught_up = time.monotonic() - began
        time.sleep(max(SETTLE_SECONDS - caught_up, 2))
        progress = run.progress.require()
        keeper, launcher = psutil.Process(run.keeper.require().identity.pid), processes_of(run)["launcher"]
        start, own, everyone = time.monotonic(), cpu_seconds([keeper]), cpu_seconds(launcher)
        time.sleep(seconds)
        elapsed, peak = time.monotonic() - start, peak_megabytes(keeper)
        print(
            f"{kind:6} {backlog:>10,} rows: caught up in {caught_up:.0f} s with {own:.1f} CPU-seconds. "
            f"Then the keeper takes {(cpu_seconds([keeper]) - own) / elapsed:.2%} of a core, "
            f"and with the supervisor {(cpu_seconds(launcher) - everyone) / elapsed:.2%}, "
            f"for {(run.progress.require().step - progress.step) / elapsed:.0f} rows a second. "
            f"Its peak memory is {peak:.1f} MiB."
        )
        return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[10_000, 1_000_000], metavar=("FEW", "MANY"))
    parser.add_argument("--rate", type=float, default=100)
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--log", type=int, help="be the script, with this backlog")
    options = parser.parse_args()
    for kind in options.format:
        if options.log is not None:
            log_events(options.log, options.rate) if kind == "events" else log_text(kind, options.log, options.rate)
        few, many = (measure(kind, backlog, options.rate, options.seconds) for backlog in options.rows)
        print(f"{kind:6} memory with many rows is {many / few:.3f} times that with few.")


if __name__ == "__main__":
    main()

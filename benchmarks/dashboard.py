"""How soon `rlaunch top` shows many stored runs, and what it costs while idle, against a home with two."""

import argparse
import fcntl
import os
import pty
import select
import shutil
import struct
import subprocess
import sys
import termios
import time

import psutil
from common import cpu_seconds, private_home, rlaunch
from msgspec.structs import replace

from rlaunch.cli.dashboard.app import RUNS_AT_ONCE
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir

SCRIPT = "for step in range(1, 501): print('step', step, 'return', step ** 0.5)"
PATTERN = r"metrics.pattern=step (?P<step>\d+) return (?P<value>\S+)"


def store_runs(count: int) -> None:
    """One real run, and copies of it that each look as if they were made in their own folder."""
    flags = ("--name", "run-0", "-m", "child", "--set", PATTERN, "--set", "tensorboard=false")
    rlaunch("run", *flags, "--", sys.executable, "-c", SCRIPT)
    first = home.find_run("run-0")
    manifest = first.manifest()
    for number in range(1, count):
        copy = RunDir(shutil.copytree(first.path, first.path.with_name(f"run-{number}"), symlinks=True))
        launch = replace(manifest.launches[0], dir=str(copy.path), time=time.time(), inodes=home.inodes(copy))
        copy.manifest_file.write(replace(manifest, name=copy.name, launches=[launch]))


def read_for(terminal: int, seconds: float, until: bytes | None = None) -> bool:
    seen, deadline = b"", time.monotonic() + seconds
    while select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0]:
        seen += os.read(terminal, 65536)
        if until and until in seen:
            return True
    return False


def measure(count: int, seconds: float) -> float:
    with private_home():
        store_runs(count)
        terminal, inside = pty.openpty()
        fcntl.ioctl(inside, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        began, environ = time.monotonic(), os.environ | {"TERM": "xterm-256color"}
        command = [sys.executable, "-m", "rlaunch", "top"]
        top = subprocess.Popen(command, stdin=inside, stdout=inside, stderr=inside, env=environ)
        try:
            if not read_for(terminal, 60, until=f"run-{count - 1} ".encode()):
                sys.exit("The dashboard never listed the newest run.")
            opened, process = time.monotonic() - began, psutil.Process(top.pid)
            opening = cpu_seconds([process])
            if count > RUNS_AT_ONCE:
                read_for(terminal, 60, until=f"m {count:,} runs".encode())
            whole = time.monotonic() - began
            read_for(terminal, 2)
            before = cpu_seconds([process])
            read_for(terminal, seconds)
            idle, megabytes = (cpu_seconds([process]) - before) / seconds, process.memory_info().rss / 2**20
        finally:
            top.kill()
            top.wait()
    print(
        f"{count:>6,} runs: open in {opened:.2f} s ({opening:.2f} CPU-seconds), "
        f"all read after {whole:.2f} s, then {idle:.2%} of a core and {megabytes:.0f} MiB."
    )
    return opened


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=70, help="how long it idles")
    options = parser.parse_args()
    few, many = measure(2, options.seconds / 5), measure(options.runs, options.seconds)
    print(f"It takes {many / few:.1f} times as long to open.")


if __name__ == "__main__":
    main()

"""Pong's steps per CPU-second: rlaunch beside the bare emulator, classic A3C and two peers.

The peers are installed from PyPI into venvs of their own. Keep the machine idle.
With --against, this version is compared with another version of rlaunch instead.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import median

from ale_py import roms
from common import PEERS, RLAUNCH, Speed, measure_peer, measure_speed, private_home, rlaunch, up

from rlaunch.machine.cores import usable_core_count
from rlaunch.runs.rundir import RunDir

PACKAGES = {
    "sb3": ["stable-baselines3", f"ale-py=={version('ale-py')}", "opencv-python-headless"],
    "sample_factory": ["sample-factory", "gymnasium[atari]==0.29.1", "ale-py==0.8.1", "numpy<2"],
}
LABELS = {
    ("sb3", "usual"): "Stable-Baselines3 A2C, usual 84x84",
    ("sb3", "small"): "Stable-Baselines3 A2C, 42x42, our convolutions",
    ("sample_factory", "usual"): "Sample Factory, usual 84x84",
    ("sample_factory", "small"): "Sample Factory, 42x42, our network",
}
ROM = str(roms.get_rom_path("pong"))
ENVIRON = {"PONG_ROM": ROM}
PEER_VENVS = Path(tempfile.gettempdir(), f"rlaunch-peers-{os.getuid()}")
OURS = ("pong-a3c", "pong-feudal", "pong-vtrace")
# The game and the input that the peers get, where a profile has others.
SAME_INPUT = ("-e", "PongDeterministic-v4", "--set=env={atari_rows: pong-playfield, size: [40, 40], frames: 2}")


def peer_python(peer: str, venvs: Path) -> str:
    python = venvs / peer / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venvs / peer], check=True)
        torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "-q", torch, *PACKAGES[peer]], check=True)
    for folder in (venvs / peer).glob("lib/*/site-packages/ale_py/roms"):
        shutil.copy(ROM, folder)  # ale-py 0.8 ships no games
    return str(python)


def measure_emulator(seconds: float) -> Speed:
    """One on each core."""
    return measure_peer([sys.executable, str(PEERS / "run_emulator.py")], ENVIRON, seconds, usable_core_count())[0]


def speed_of(executable: str, profile: str, seconds: float) -> float:
    """Steps per CPU-second. Each version starts and stops its own run."""
    with private_home() as home:
        try:
            command = [executable, "up", profile, "--seed=0", "--name=run", "--mode=nohup", *SAME_INPUT]
            subprocess.run(command, cwd=home, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            return measure_speed(RunDir(home / "runs/run"), seconds).per_cpu_second
        finally:
            subprocess.run([executable, "down", "--all"], capture_output=True)


def compare_versions(other: str, profiles: list[str], seconds: float, rounds: int) -> None:
    """The versions take turns to go first, so that a machine that drifts favours neither."""
    print(f"{'steps/CPU-s':16} {'this':>8} {'other':>8}   this/other: median (lowest to highest) of {rounds} rounds")
    for profile in profiles:
        ours, theirs = list[float](), list[float]()
        for number in range(rounds):
            for executable, speeds in [(RLAUNCH, ours), (other, theirs)][:: -1 if number % 2 else 1]:
                speeds.append(speed_of(executable, profile, seconds))
        ratios = [mine / others for mine, others in zip(ours, theirs, strict=True)]
        spread = f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"{profile:16} {median(ours):8,.0f} {median(theirs):8,.0f}   {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each speed")
    parser.add_argument("--workers", type=int, help="of rlaunch's runs, in place of each profile's own")
    parser.add_argument("--peer-seconds", type=float, default=420, help="the time that rlaunch needs for +18")
    parser.add_argument("--scored", nargs="*", default=["usual", "small"], help="the variants that get that long")
    parser.add_argument("--venvs", type=Path, default=PEER_VENVS)
    parser.add_argument("--against", metavar="RLAUNCH", help="another version's `rlaunch` executable")
    parser.add_argument("--rounds", type=int, default=4, help="with --against")
    parser.add_argument("--profiles", nargs="+", default=OURS, help="with --against")
    options = parser.parse_args()
    if options.against:
        compare_versions(options.against, options.profiles, options.seconds, options.rounds)
        return
    pythons = {peer: peer_python(peer, options.venvs) for peer in PACKAGES if options.peer_seconds}
    ours: dict[str, Speed] = {}
    workers = ["--workers", options.workers] if options.workers else []
    with private_home():
        for profile in (*OURS, "pong-a3c-classic"):
            same = SAME_INPUT if profile in OURS else ()
            ours[profile] = measure_speed(up(profile, "--seed", 0, *workers, *same), options.seconds)
            rlaunch("down")

    def report(label: str, speed: Speed, score: float | None = None) -> None:
        ratios = "".join(f"{ours[name].per_cpu_second / speed.per_cpu_second:11.2f}x" for name in OURS)
        line = f"{label:48} {speed.per_second:8,.0f} {speed.per_cpu_second:12,.0f}{ratios}"
        line += "" if speed.overhead is None else f"   {speed.overhead:.1%} of its CPU outside workers"
        print(line + ("" if score is None else f"   score {score:.1f} after {options.peer_seconds:.0f} s"), flush=True)

    print(f"{'':48} {'steps/s':>8} {'steps/CPU-s':>12}" + "".join(f"{name:>12}" for name in OURS))
    report("bare emulator, one on each core", measure_emulator(options.seconds))
    for profile, speed in ours.items():
        report(profile, speed)
    for (peer, variant), label in LABELS.items() if pythons else ():
        argv, is_scored = [pythons[peer], str(PEERS / f"run_{peer}.py"), variant], variant in options.scored
        speed, score = measure_peer(argv, ENVIRON, options.peer_seconds if is_scored else 2 * options.seconds)
        report(label, speed, score if is_scored else None)


if __name__ == "__main__":
    main()

"""Checks of the machine against a plan: tools, GPUs, ports, cores, memory and disk."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlaunch.config.schema import Profile
from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.doctor.interpreter import library_fix, pip
from rlaunch.launch import memory
from rlaunch.launch.memory import GIB, MIB
from rlaunch.machine import gpus, ports
from rlaunch.machine.cores import parse_cores, usable_core_count
from rlaunch.runs.logs import MAX_LOG_BYTES

MIN_TMUX = (2, 7)


def _install(package: str) -> str:
    managers = {"apt": "sudo apt install", "dnf": "sudo dnf install", "brew": "brew install"}
    found = next((command for tool, command in managers.items() if shutil.which(tool)), None)
    return f"{found or 'conda install -c conda-forge'} {package}"


def tool_checks() -> Iterator[Check]:
    if not shutil.which("tmux"):
        yield warn("tmux", "not installed, so runs use nohup mode", _install("tmux"))
    else:
        version = subprocess.run(["tmux", "-V"], capture_output=True, text=True).stdout.strip()
        numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
        too_old = not version or (numbers and numbers < MIN_TMUX)
        yield (
            fail("tmux", f"'{version}' is not tmux 2.7 or later", _install("tmux")) if too_old else ok("tmux", version)
        )
    htop = shutil.which("htop")
    yield (ok("htop", htop) if htop else warn("htop", "not installed, so runs have no htop window", _install("htop")))


def gpu_check(python: str, environ: Mapping[str, str], cuda: dict[str, Any] | None, wanted: bool) -> Check:
    """`cuda` is torch's answer, or None where torch is not used."""
    cards, mask = gpus.driver_gpus(), environ.get(gpus.MASK)
    driver = "there is no NVIDIA driver" if cards is None else f"the driver sees {len(cards)} ({', '.join(cards)})"
    seen = f"{driver}; {gpus.MASK} is {'unset' if mask is None else repr(mask)}"
    problem = fail if wanted else warn
    if cuda is not None:
        seen += f"; torch ({'CUDA ' + cuda['build'] if cuda.get('build') else 'CPU build'}) sees {cuda.get('count', 0)}"
        if error := cuda.get("error"):
            return problem(
                "gpus",
                f"{seen}, but using one fails: {error}",
                library_fix(python, error) or pip(python, "--upgrade", "torch"),
            )
        if cuda["count"]:
            return ok("gpus", seen)
    if not cards:
        fix = "nvidia-smi  # must list a GPU; or train on the CPU: leave out --gpus and `device: cuda`"
        return fail("gpus", f"{seen}, and the run asks for a GPU", fix) if wanted else ok("gpus", seen)
    masked = gpus.masked_gpus(environ)
    if masked == [] and not wanted:
        return ok("gpus", seen)
    if masked == [] or any(entry.isdecimal() and int(entry) >= len(cards) for entry in masked or []):
        return problem("gpus", f"{seen}: the mask names no GPU that exists", f"unset {gpus.MASK}")
    if cuda is None:
        return ok("gpus", seen)
    if not cuda["build"]:
        return problem("gpus", seen, pip(python, "--force-reinstall", "torch") + "  # a CUDA build")
    reason = cuda["reason"] or "libcuda.so.1 cannot be loaded"
    fix = library_fix(python, reason) or "nvidia-smi  # install a torch built for the CUDA version that it shows"
    return problem("gpus", f"{seen}: {reason}", fix)


def port_checks(fixed: dict[str, int], chosen: dict[str, int]) -> Iterator[Check]:
    for name, port in fixed.items():
        if not ports.is_usable(port):
            detail = f"{port} (ports.{name}) is held by {ports.holder(port)}"
            yield fail(f"port {name}", detail, f"rlaunch up PROFILE --set ports.{name}=null")
    free = [f"{name} {port}" for name, port in (chosen | fixed).items() if ports.is_usable(port)]
    detail = f"free: {', '.join(free)}" if free else "no other port is needed"
    usual = ports.TENSORBOARD_PORTS[0]
    if "tb" in chosen and "tb" not in fixed and not ports.is_usable(usual):
        detail += f"; {usual} is held by {ports.holder(usual)}"
    yield ok("ports", detail)


def core_check(profile: Profile) -> Check:
    cores, workers = usable_core_count(parse_cores(profile.cpus)), profile.workers or 1
    detail = f"{workers} worker(s) on {cores} core(s)"
    if workers > cores:
        return warn("cores", f"{detail}: they take turns", f"rlaunch up PROFILE --workers {cores}")
    return ok("cores", detail)


def memory_check(profile: Profile, process_count: int) -> Check:
    """A live run, whose `process_count` is 0, has its memory already."""
    if process_count and (shortage := memory.replay_shortage(profile)):
        return fail("memory", shortage[0], f"rlaunch up PROFILE --set replay.capacity={shortage[1]}")
    available, each = memory.available_bytes(), memory.bytes_per_process(profile)
    needed = process_count and each * process_count + memory.replay_bytes_per_step(profile) * profile.replay.capacity
    detail = f"{available / GIB:.1f} GiB available"
    if needed:
        detail += f", {'about' if profile.built_in else 'at least'} {needed / GIB:.1f} GiB needed"
    if needed < 0.8 * available:
        return ok("memory", detail)
    fix = f"rlaunch up PROFILE --workers {max(1, int(0.7 * available / each) - 2)}"
    return (fail if needed > available else warn)("memory", detail, fix)


def disk_check(path: Path, process_count: int) -> Check:
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    free, needed = shutil.disk_usage(existing).free, 100 * MIB + 2 * MAX_LOG_BYTES * process_count
    detail = f"{free / GIB:.1f} GiB free in {existing}; logs and checkpoints may take {needed / GIB:.1f} GiB"
    fix = "rlaunch clean  # or choose another disk with --log-dir"
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return fail("disk", f"{existing} is not a folder that you can write to", "rlaunch up PROFILE --log-dir DIR")
    return ok("disk", detail) if free > needed else (fail if free < 20 * MIB else warn)("disk", detail, fix)

"""Checks of the machine against a plan: its interpreters and packages, tools, GPUs, ports, cores, memory and disk.

Software is tried in the interpreter, variables and folder that a process will really get.
"""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from rlaunch.common.errors import UserError
from rlaunch.config.schema import Profile
from rlaunch.config.stored import public_settings
from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.envs.families import Survey, family_to_plan_for
from rlaunch.launch import memory
from rlaunch.launch.agent_packages import AGENT_PACKAGES
from rlaunch.launch.memory import GIB, MIB
from rlaunch.machine import gpus, ports
from rlaunch.machine.cores import parse_cores, usable_core_count
from rlaunch.machine.python import NoAnswerError, ask, describe
from rlaunch.runs.liveness import RUN_MARK
from rlaunch.runs.logs import MAX_LOG_BYTES
from rlaunch.runs.records import Process

MIN_TMUX = (2, 7)
TIMEOUT_SECONDS = 180
_DISTRIBUTIONS = {**AGENT_PACKAGES, "yaml": "pyyaml", "cv2": "opencv-python", "sklearn": "scikit-learn"}

Answers = dict[str, dict[str, Any]]


def pip(python: str, *arguments: str) -> str:
    return shlex.join([python, "-m", "pip", "install", *arguments])


def _training_modules(profile: Profile) -> list[str]:
    """The packages of an extra are left to `_environment_check`, which names the extra."""
    family = family_to_plan_for(profile.training_env)
    own = ("tensorboard.program" if name == "tensorboard" else name for name in AGENT_PACKAGES)
    return [*own, *(() if family.extra else family.packages)]


def _as_process(process: Process) -> dict[str, Any]:
    environ = {name: value for name, value in process.env.items() if name != RUN_MARK}  # or it is ended with the run
    return {"environ": environ, "cwd": process.cwd if os.path.isdir(process.cwd) else None}


def _python_of(process: Process) -> str | None:
    return process.argv[0] if re.fullmatch(r"(python|pypy)[\d.]*", os.path.basename(process.argv[0])) else None


def _script_of(process: Process) -> Path | None:
    """The .py file that a Python command runs."""
    words = [word for word in process.argv[1:] if word in ("-m", "-c") or not word.startswith("-")]
    return Path(process.cwd, words[0]) if words and words[0].endswith(".py") else None


def _script_imports(script: Path) -> list[str]:
    """The packages that a script imports unconditionally. Its own modules are left out: they might train."""
    names = []
    try:
        statements = ast.parse(script.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []
    for statement in statements:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append(statement.module)
        elif isinstance(statement, ast.Expr) and "sys.path" in ast.unparse(statement):
            break  # later imports may come from anywhere
    tops = dict.fromkeys(name.partition(".")[0] for name in names)
    local = {path.stem for path in script.parent.iterdir()}
    return [name for name in tops if name not in local and name not in sys.stdlib_module_names]


def _try_imports(python: str, process: Process, modules: list[str]) -> Answers:
    try:
        return dict(
            ask(python, "rlaunch.doctor.probe:imports", *modules, **_as_process(process), timeout=TIMEOUT_SECONDS)
        )
    except NoAnswerError as error:
        answers = dict(error.items)
        crashed = next((name for name in modules if name not in answers), "cuda")
        return answers | {crashed: {"error": f"the interpreter crashed: {' '.join(error.lines[-2:])}"}}


def _library_fix(python: str, error: str) -> str | None:
    """The command that supplies a shared library which an error names."""
    match = re.search(r"(lib[\w+-]+)\.so[\d.]*", error)
    if match is None or "undefined symbol" in error:
        return f"env -u LD_LIBRARY_PATH rlaunch doctor  # {match[0]} may be of another version" if match else None
    if match[1] == "libcuda":
        return "sudo apt install nvidia-driver  # or, in a container, start it with --gpus all"
    if match[1].startswith("libQt5"):
        return "sudo apt install libqt5gui5  # or: sudo dnf install qt5-qtbase-gui"
    if re.match(r"lib(cu|nv|nccl)", match[1]):
        return pip(python, "--force-reinstall", "torch") + "  # torch's wheels bring its CUDA libraries"
    return f"apt-file search {match[0]}  # then install that package, or add its folder to LD_LIBRARY_PATH"


def _package_checks(python: str, answers: Answers) -> Iterator[Check]:
    imported = []
    for module, facts in answers.items():
        name = (facts.get("missing") or module).partition(".")[0]
        package, error = _DISTRIBUTIONS.get(name, name.replace("_", "-")), facts.get("error")
        if module == "cuda":
            continue
        if not error:
            imported.append(f"{package} {facts['version']}".strip())
        elif facts.get("missing"):
            yield fail(f"package {package}", f"{python} cannot import {module}: {error}", pip(python, package))
        else:
            clashes_with_numpy = package != "numpy" and re.search(r"(?i)numpy|_ARRAY_API", error)
            reinstall = pip(python, "--upgrade", "--force-reinstall", package, *["numpy"] * bool(clashes_with_numpy))
            detail = f"importing {module} fails: {' '.join(error.split())[:400]}"
            yield fail(f"package {package}", detail, _library_fix(python, error) or reinstall)
    if imported:
        yield ok("packages", f"{', '.join(imported)} import together")


def _environment_check(python: str, process: Process, profile: Profile) -> Check:
    try:
        settings = public_settings(profile)
        answer = ask(
            python, "rlaunch.train.smoke_test:try_step", settings, **_as_process(process), timeout=TIMEOUT_SECONDS
        )
    except UserError as error:
        complaint = error.lines[-1] if isinstance(error, NoAnswerError) else " ".join(str(error).split())
        fix = "rlaunch doctor PROFILE -e ID  # with a correct id, and settings that fit it"
        if "needs the extra" in complaint:
            complaint, _, fix = complaint.partition(": ")
        elif missing := re.search(r"No module named '(\w+)", complaint):
            fix = pip(python, missing[1]) + "  # or start rlaunch in the folder that holds it"
        return fail("environment", complaint, _library_fix(python, complaint) or fix)
    found = msgspec.convert(answer["survey"], Survey)
    if not found.warnings:
        step = f"{profile.agent.name} ({answer['weights']:,} weights) took a step in {profile.training_env.id}"
        return ok("environment", f"{step}. {found.summary}")
    flags = re.findall(r"`(--set [^`]+)`", " ".join(found.warnings))
    fix = f"rlaunch up PROFILE {' '.join(flags) or '--set env.wrappers=[MODULE:NAME]'}"
    return warn("environment", " ".join(found.lines()), fix)


def _command_checks(processes: list[Process]) -> Iterator[Check]:
    problems = {}
    for process in processes:
        program, script = process.argv[0], _script_of(process)
        if not shutil.which(
            os.path.join(process.cwd, program) if "/" in program else program, path=process.env["PATH"]
        ):
            problems[program] = f"{process.name} runs '{program}', which is not an executable program"
        elif _python_of(process) and script and not script.exists():
            problems[str(script)] = f"{process.name} runs {script}, which does not exist"
    for path, problem in problems.items():
        yield fail("command", problem, f"ls -l {shlex.quote(path)}  # then correct `command` or `cwd`")


def software_checks(profile: Profile, processes: list[Process]) -> Iterator[Check]:
    """For each interpreter that a needed process runs, and for the GPUs."""
    by_python: dict[str, list[Process]] = {}
    needed = [process for process in processes if not process.optional]
    for process in needed:
        by_python.setdefault(_python_of(process) or str(profile.python), []).append(process)
    if not profile.built_in:
        yield from _command_checks(needed)
    wanted = bool(profile.gpus) or profile.device == "cuda" or any(p.gpus for p in profile.processes.values())
    for python, own in by_python.items():
        sample = max(own, key=lambda p: (bool(p.env.get(gpus.MASK)), p.name == "learner" or not p.main))
        try:
            version = describe(python, **_as_process(sample)).version
        except UserError as error:
            yield fail("python", str(error), "rlaunch up PROFILE --set python=PATH")
            continue
        if profile.built_in and tuple(map(int, version.split(".")[:2])) < (3, 11):
            detail = f"{python} is Python {version}, and the agents need 3.11"
            yield fail("python", detail, "rlaunch up PROFILE --set python=PATH")
            continue
        yield ok("python", f"{python} (Python {version})")
        scripts = dict.fromkeys(script for process in own if _python_of(process) and (script := _script_of(process)))
        modules = (
            _training_modules(profile) if profile.built_in else [name for s in scripts for name in _script_imports(s)]
        )
        answers = _try_imports(python, sample, list(dict.fromkeys(modules)))
        packages = list(_package_checks(python, answers))
        yield from packages
        if profile.built_in and all(check.status == "ok" for check in packages):
            yield _environment_check(python, sample, profile)
        if sample.gpus is None:  # a login node's GPUs say nothing of those that Slurm will give
            yield gpu_check(python, sample.env, answers.get("cuda"), wanted)


def _install(package: str) -> str:
    managers = {"apt": "sudo apt install", "dnf": "sudo dnf install", "brew": "brew install"}
    found = next((command for tool, command in managers.items() if shutil.which(tool)), None)
    return f"{found or 'conda install -c conda-forge'} {package}"


def tool_checks() -> Iterator[Check]:
    if not shutil.which("tmux"):
        yield warn("tmux", "not installed, so runs use nohup mode", _install("tmux"))
    else:
        version = subprocess.run(["tmux", "-V"], capture_output=True, text=True, timeout=30).stdout.strip()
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
                _library_fix(python, error) or pip(python, "--upgrade", "torch"),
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
    fix = _library_fix(python, reason) or "nvidia-smi  # install a torch built for the CUDA version that it shows"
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
        return warn("cores", f"{detail}: they take turns", f"rlaunch up PROFILE --set workers={cores}")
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
    fix = f"rlaunch up PROFILE --set workers={max(1, int(0.7 * available / each) - 2)}"
    return (fail if needed > available else warn)("memory", detail, fix)


def disk_check(path: Path, process_count: int) -> Check:
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    free, needed = shutil.disk_usage(existing).free, 100 * MIB + 2 * MAX_LOG_BYTES * process_count
    detail = f"{free / GIB:.1f} GiB free in {existing}; logs and checkpoints may take {needed / GIB:.1f} GiB"
    fix = "rlaunch clean  # or choose another disk with --log-dir"
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return fail(
            "disk",
            f"{existing} is not a folder that you can write to",
            f"ls -ld {shlex.quote(str(existing))}  # or choose another with --log-dir",
        )
    return ok("disk", detail) if free > needed else (fail if free < 20 * MIB else warn)("disk", detail, fix)

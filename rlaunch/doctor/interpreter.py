"""Checks that run in the interpreter, environment and folder that a process will really get."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rlaunch.config.schema import Profile
from rlaunch.config.stored import public_settings
from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.envs.families import Survey, family_to_plan_for
from rlaunch.launch.agent_packages import AGENT_PACKAGES
from rlaunch.machine.python import module_argv
from rlaunch.runs.marks import RUN_MARK
from rlaunch.runs.records import Process
from rlaunch.scripts import probe

TRAINING_MODULES = ["numpy", "torch", "gymnasium", "ale_py", "PIL", "zmq", "msgspec", "tensorboard.program"]
_DISTRIBUTIONS = {
    **AGENT_PACKAGES,
    "yaml": "pyyaml",
    "cv2": "opencv-python",
    "sklearn": "scikit-learn",
}
TIMEOUT_SECONDS = 180

Answers = dict[str, dict[str, Any]]


def pip(python: str, *arguments: str) -> str:
    return shlex.join([python, "-m", "pip", "install", *arguments])


def training_modules(profile: Profile) -> list[str]:
    """The packages of an extra are left to `environment_check`, which names the extra."""
    family = family_to_plan_for(profile.training_env)
    own = ("tensorboard.program" if name == "tensorboard" else name for name in AGENT_PACKAGES)
    return [*own, *(() if family.extra else family.packages)]


def _run_like(process: Process, argv: list[str]) -> tuple[bool, str, str]:
    """Success, the output, and the last line of errors."""
    cwd = process.cwd if os.path.isdir(process.cwd) else None
    env = {name: value for name, value in process.env.items() if name != RUN_MARK}  # or it is ended with the run
    try:
        done = subprocess.run(
            argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True,
            errors="replace", timeout=TIMEOUT_SECONDS,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return False, "", f"no answer within {TIMEOUT_SECONDS} s"
    last_lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    return done.returncode == 0, done.stdout, last_lines[-1]


def script_of(process: Process) -> Path | None:
    """The .py file that a Python command runs."""
    words = [word for word in process.argv[1:] if word in ("-m", "-c") or not word.startswith("-")]
    return Path(process.cwd, words[0]) if words and words[0].endswith(".py") else None


def script_imports(script: Path) -> list[str]:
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


def ask(python: str, process: Process, modules: list[str]) -> Answers:
    _, printed, complaint = _run_like(process, [python, probe.__file__, os.devnull, *modules])
    lines = (line.removeprefix(probe.MARK) for line in printed.splitlines() if line.startswith(probe.MARK))
    answers = {facts["subject"]: facts for facts in map(json.loads, lines)}
    expected = [*modules, *["cuda"] * ("version" in answers.get("torch", {}))]
    if crashed := next((name for name in expected if name not in answers), None):
        answers[crashed] = {"error": f"the interpreter crashed: {complaint}"}
    return answers


def library_fix(python: str, error: str) -> str | None:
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


def package_checks(python: str, answers: Answers) -> Iterator[Check]:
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
            yield fail(f"package {package}", detail, library_fix(python, error) or reinstall)
    if imported:
        yield ok("packages", f"{', '.join(imported)} import together")


def environment_check(python: str, process: Process, profile: Profile) -> Check:
    argv = module_argv(python, "rlaunch.train.smoke_test", json.dumps(public_settings(profile)))
    succeeded, printed, complaint = _run_like(process, argv)
    if succeeded:
        *_, encoded, step = printed.strip().splitlines()
        found = msgspec.json.decode(encoded, type=Survey)
        if not found.warnings:
            return ok("environment", f"{step}. {found.summary}")
        flags = re.findall(r"`(--set [^`]+)`", " ".join(found.warnings))
        fix = f"rlaunch up PROFILE {' '.join(flags) or '--set env.wrappers=[MODULE:NAME]'}"
        return warn("environment", " ".join(found.lines()), fix)
    missing = re.search(r"No module named '(\w+)", complaint)
    fix = "rlaunch doctor PROFILE -e ID  # with a correct id, and settings that fit it"
    if "needs the extra" in complaint:
        complaint, _, fix = complaint.removeprefix("error: ").partition(": ")
    elif missing:
        fix = pip(python, missing[1]) + "  # or start rlaunch in the folder that holds it"
    return fail("environment", complaint.removeprefix("error: "), library_fix(python, complaint) or fix)

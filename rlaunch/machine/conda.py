"""What `conda activate` does to the environment, without conda, which a batch job or an ssh command often lacks."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlaunch.common.errors import UserError

TIMEOUT_SECONDS = 120
_UNSET = "***unset***"  # what `conda env config vars unset` leaves
# The shell and the interpreter that reports its variables set these for themselves.
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD", "LC_CTYPE", "__CF_USER_TEXT_ENCODING")
_REPORT = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w'))"


def _configured(prefix: Path) -> dict[str, str]:
    """The variables that packages declare, and then those of `conda env config vars`."""
    variables: dict[str, str] = {}
    state = prefix / "conda-meta" / "state"
    for path in [*sorted(prefix.glob("etc/conda/env_vars.d/*")), *[state] * state.exists()]:
        try:
            content = json.loads(path.read_bytes())
            variables |= content.get("env_vars", {}) if path == state else content
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path} does not hold conda's variables as JSON: {error}. Repair or remove it.") from None
    return {name: str(value) for name, value in variables.items() if value != _UNSET and name != "PATH"}


def _name(prefix: Path) -> str:
    if (prefix / "condabin").is_dir():
        return "base"
    return prefix.name if prefix.parent.name == "envs" else str(prefix)


def _sourced(prefix: Path, folder: str) -> Iterator[str]:
    scripts = sorted((prefix / "etc" / "conda" / folder).glob("*.sh"), reverse=folder == "deactivate.d")
    return (f". {shlex.quote(str(script))}" for script in scripts)


def _script(prefix: Path, environ: Mapping[str, str], level: int) -> Iterator[str]:
    """Conda's steps in its order: the search path, leaving the active environment, the variables, the scripts."""
    active = Path(environ["CONDA_PREFIX"]) if level else None
    folders, own = environ.get("PATH", os.defpath).split(os.pathsep), str(prefix / "bin")
    if active and str(active / "bin") in folders:
        folders[folders.index(str(active / "bin"))] = own
    else:
        folders.insert(0, own)
    yield f"export PATH={shlex.quote(os.pathsep.join(folders))}"
    variables = {"CONDA_PREFIX": str(prefix), "CONDA_SHLVL": str(level + 1), "CONDA_DEFAULT_ENV": _name(prefix)}
    variables["CONDA_PROMPT_MODIFIER"] = f"({_name(prefix)}) "
    if active:
        yield from _sourced(active, "deactivate.d")
        variables[f"CONDA_PREFIX_{level}"] = str(active)
    for name, value in (variables | _configured(prefix)).items():
        yield f"export {shlex.quote(f'{name}={value}')}"
    yield from _sourced(prefix, "activate.d")


def with_conda(python: str, environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` with the interpreter's conda environment activated, if it has one that is not active yet.

    This runs the environment's scripts, so call it once for a launch.
    """
    prefix, depth = Path(python).parent.parent, environ.get("CONDA_SHLVL", "")
    level = int(depth) if depth.isdecimal() and environ.get("CONDA_PREFIX") else 0
    if not (prefix / "conda-meta").is_dir() or (level and Path(environ["CONDA_PREFIX"]).resolve() == prefix.resolve()):
        return dict(environ)
    # Files and not pipes, since a script may leave a daemon that holds its output open.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as printed:
        report = Path(folder, "environ.json")
        last_line = shlex.join(["exec", sys.executable, "-I", "-S", "-c", _REPORT, str(report)])
        Path(folder, "activate").write_bytes(os.fsencode("\n".join([*_script(prefix, environ, level), last_line])))
        try:
            subprocess.run(
                [shutil.which("bash") or "/bin/sh", os.path.join(folder, "activate")],
                env=environ, stdin=subprocess.DEVNULL, stdout=printed, stderr=printed, timeout=TIMEOUT_SECONDS,
            )  # fmt: skip
            after = json.loads(report.read_bytes())
        except (subprocess.TimeoutExpired, OSError, ValueError):
            printed.seek(0)
            said = printed.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(
                f"A script in {prefix}/etc/conda/activate.d exited or hung{f' ({said[:300]})' if said else ''}. "
                f"Correct it, so that `conda activate {prefix}` works."
            ) from None
    kept = {name: environ[name] for name in _OF_THE_SHELL if name in environ}
    return {name: value for name, value in after.items() if name not in _OF_THE_SHELL} | kept

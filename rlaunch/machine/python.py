"""The interpreter that a run's processes use."""

import ast
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import rlaunch
from rlaunch.common.errors import UserError

_PACKAGE = Path(rlaunch.__file__).parent
POST_MORTEM = str(_PACKAGE / "scripts" / "post_mortem.py")


class NoInterpreterError(UserError):
    pass


def _active_python(environ: Mapping[str, str]) -> str | None:
    """Where a venv and a conda environment are both active, the one that leads PATH was activated last."""
    search_path = environ.get("PATH", "").split(os.pathsep)
    folders = [os.path.join(environ[name], "bin") for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if environ.get(name)]
    folders.sort(key=lambda folder: search_path.index(folder) if folder in search_path else len(search_path))
    return shutil.which("python", path=os.pathsep.join(folders)) if folders else None


def choose_python(requested: str | None, environ: Mapping[str, str]) -> str:
    """An absolute path. Links are not resolved, since that would leave a venv."""
    if requested is None:
        return _active_python(environ) or sys.executable
    path = os.path.expanduser(requested)
    if os.path.isdir(path):
        path = os.path.join(path, "bin", "python")
    found = shutil.which(path, path=environ.get("PATH"))
    if found is None:
        raise NoInterpreterError(
            f"There is no Python interpreter at '{requested}'. "
            "Give --python the path of one, or of a venv or conda environment."
        )
    return os.path.abspath(found)


def activated(python: str, environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` with the interpreter's folder leading PATH, and its environment named as the active one."""
    result, folder = dict(environ), Path(python).parent
    search_path = result.get("PATH", os.defpath)
    # conda's scripts may put a compiler or a toolkit in front of the environment, and it stays there.
    is_found = shutil.which(Path(python).name, path=search_path) == python
    is_active = is_found and result.get("CONDA_PREFIX") == str(folder.parent)
    if search_path.split(os.pathsep)[0] != str(folder) and not is_active:
        result["PATH"] = f"{folder}{os.pathsep}{search_path}"
    if (folder.parent / "pyvenv.cfg").exists():
        result["VIRTUAL_ENV"] = str(folder.parent)
    else:
        result.pop("VIRTUAL_ENV", None)
    if (folder.parent / "conda-meta").exists():
        result["CONDA_PREFIX"] = str(folder.parent)
    return result


def module_argv(python: str, module: str, *arguments: str) -> list[str]:
    """Runs one of this copy of rlaunch's modules in any interpreter that has the dependencies."""
    return [python, "-P", str(_PACKAGE / "scripts" / "run_module.py"), module, *arguments]


def installed_packages(python: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Versions by name, from folder names: importlib.metadata takes ten times as long."""
    script = "import sys; print(ascii([sys.version.split()[0], sys.path[1:]]))"
    try:
        answer = subprocess.run(
            [python, "-c", script], env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        version, folders = ast.literal_eval(answer.stdout.splitlines()[-1].decode())
    except (OSError, subprocess.SubprocessError, SyntaxError, TypeError, ValueError, IndexError):
        raise NoInterpreterError(
            f"{python} does not run as a Python interpreter. Try `{python} -V`, or choose another --python."
        ) from None
    packages = {"python": version}
    for folder in folders:
        for info in Path(folder).glob("*.dist-info"):
            name, _, release = info.stem.partition("-")
            packages.setdefault(name.lower().replace("_", "-"), release)
    return dict(sorted(packages.items()))

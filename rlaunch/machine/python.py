"""The interpreter that a run's processes use."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from subprocess import DEVNULL, TimeoutExpired
from typing import Any

from msgspec import Struct, convert

import rlaunch
from rlaunch.common.children import tied
from rlaunch.common.errors import RunError, UserError

_PACKAGE = Path(rlaunch.__file__).parent
_RUN_MODULE = str(_PACKAGE / "scripts" / "run_module.py")
ERROR_LINES = 12
POST_MORTEM = str(_PACKAGE / "scripts" / "post_mortem.py")


class NoInterpreterError(UserError):
    pass


def _active_python(environ: Mapping[str, str]) -> str | None:
    """Where a venv and a conda environment are both active, the one that leads PATH was activated last."""
    search_path = environ.get("PATH", "").split(os.pathsep)
    folders = [os.path.join(environ[name], "bin") for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if environ.get(name)]
    folders.sort(key=lambda folder: search_path.index(folder) if folder in search_path else len(search_path))
    return shutil.which("python", path=os.pathsep.join(folders)) if folders else None


def choose_python(requested: str | None, environ: Mapping[str, str], cwd: str = "") -> str:
    """An absolute path. Links are not resolved, since that would leave a venv."""
    if requested is None:
        return _active_python(environ) or sys.executable
    path = os.path.expanduser(requested)
    if "/" in path or os.path.isdir(os.path.join(cwd, path)):
        path = os.path.join(cwd, path)
        path = os.path.join(path, "bin", "python") if os.path.isdir(path) else path
    found = shutil.which(path, path=environ.get("PATH"))
    if found is None:
        raise NoInterpreterError(
            f"There is no Python interpreter at '{requested}'. "
            "Give --python the path of one, or of a venv or conda environment."
        )
    return os.path.abspath(found)


def python_beside(program: str) -> str | None:
    """The interpreter of the venv or conda environment that holds this program."""
    folder = Path(os.path.abspath(program)).parent
    if not any(os.path.exists(folder.parent / mark) for mark in ("pyvenv.cfg", "conda-meta")):
        return None
    return shutil.which("python", path=folder)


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
        result.pop("PYTHONHOME", None)
    else:
        result.pop("VIRTUAL_ENV", None)
    if (folder.parent / "conda-meta").exists():
        result["CONDA_PREFIX"] = str(folder.parent)
    return result


def module_argv(python: str, module: str, *arguments: str) -> list[str]:
    """Runs one of this copy of rlaunch's modules in any interpreter that has the dependencies."""
    return [python, _RUN_MODULE, module, *arguments]


class NoAnswerError(UserError):
    """The interpreter crashed, hung or did not start."""

    def __init__(self, python: str, lines: list[str], items: list[Any]) -> None:
        super().__init__("\n".join([f"{python} gave no answer:", *lines]))
        self.lines = lines  # the last that it printed, which end with the cause
        self.items = items  # what a generator had yielded by then


def ask(
    python: str,
    function: str,
    *arguments: Any,
    environ: Mapping[str, str],
    cwd: str | None = None,
    timeout: float | None = 60,
) -> Any:
    """Call rlaunch's `module:function` in another interpreter. Its arguments and its answer travel as JSON.

    A generator answers with the list of its items. A `UserError` that is raised there is raised here.
    """
    # Files and not pipes, since an imported module may leave a child that holds its output open.
    with tempfile.NamedTemporaryFile() as answers, tempfile.TemporaryFile() as printed:
        argv = module_argv(python, function, json.dumps(arguments), answers.name)
        try:
            with tied(argv, env=environ, cwd=cwd, stdin=DEVNULL, stdout=DEVNULL, stderr=printed) as child:
                status = child.wait(timeout)
            printed.seek(0)
            lines = printed.read().decode(errors="replace").strip().splitlines()[-ERROR_LINES:]
            lines += [f"It exited with status {status}."] * (status != 1 or not lines)
        except TimeoutExpired:
            lines = [f"It was still busy after {timeout:g} s."]
        except OSError as error:
            lines = [str(error)]
        items: list[Any] = []
        for kind, value in (json.loads(line) for line in answers if line.endswith(b"\n")):
            if kind == "error":
                raise (RunError if value[1] == RunError.exit_status else UserError)(value[0])
            if kind != "item":
                return items if kind == "items" else value
            items.append(value)
    raise NoAnswerError(python, lines, items)


class Interpreter(Struct, frozen=True):
    python: str
    version: str
    path: list[str]
    standard_library: str = ""
    mapped: list[str] = []

    def packages(self) -> dict[str, str]:
        """Versions by name, from folder names: importlib.metadata takes ten times as long."""
        packages = {"python": self.version}
        for folder in filter(os.path.isabs, self.path):
            for info in (*Path(folder).glob("*.dist-info"), *Path(folder).glob("*-*.egg-info")):
                name, release, *_ = *info.stem.split("-"), ""
                packages.setdefault(name.lower().replace("_", "-"), release)
        return dict(sorted(packages.items()))

    def source_folders(self) -> list[str]:
        """Where it imports from, besides what is installed into it: PYTHONPATH and editable installs."""
        folders = [*self.path, *map(os.path.dirname, self.mapped)]
        real = dict.fromkeys(os.path.realpath(folder) for folder in folders if os.path.isdir(folder))
        installed = (os.path.realpath(self.standard_library), os.path.realpath(_PACKAGE.parent))
        return [
            folder
            for folder in real
            if not {"site-packages", "dist-packages"} & set(Path(folder).parts)
            and folder != installed[1]
            and not Path(folder).is_relative_to(installed[0])
        ]


def describe(python: str, environ: Mapping[str, str], cwd: str | None = None) -> Interpreter:
    try:
        return convert(ask(python, "rlaunch.scripts.interpreter:describe", environ=environ, cwd=cwd), Interpreter)
    except NoAnswerError as error:
        raise NoInterpreterError(
            f"{python} does not run as Python 3.6 or later ({error.lines[-1].rstrip('.')}). "
            f"Try `{python} -V`, or choose another --python."
        ) from None


def own_module_argv(module: str, *arguments: str) -> list[str]:
    """Runs one of rlaunch's modules in this interpreter."""
    return [sys.executable, "-P", "-m", module, *arguments]

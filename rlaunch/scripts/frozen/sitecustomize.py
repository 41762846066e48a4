"""Makes Python read the user's source files from a frozen copy. It runs at the start of any Python from 3.8 on.

Modules keep their own `__file__`, so paths that are built from it still lead to the user's folder.
"""

from __future__ import annotations

import importlib.machinery as machinery
import importlib.util
import io
import json
import os
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

FOLDER = os.environ.get("RLAUNCH_FROZEN_CODE", "")
HERE = os.path.dirname(os.path.abspath(__file__))


def _read_root() -> str:
    with open(os.path.join(FOLDER, "code.json"), "rb") as file:
        return os.path.join(json.load(file)["root"], "")


def frozen_path(path: str) -> str | None:
    real = os.path.realpath(path)
    copy = os.path.join(FOLDER, "files", real[len(ROOT) :])
    return copy if real.startswith(ROOT) and real.endswith(".py") and os.path.isfile(copy) else None


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


class DeletedModules:
    """Finds the modules that have been deleted or renamed since they were frozen."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> machinery.ModuleSpec | None:
        for folder in sys.path if path is None else path:
            base = os.path.join(folder, name.rpartition(".")[2])
            for candidate in (os.path.join(base, "__init__.py"), base + ".py"):
                if frozen_path(candidate):
                    return importlib.util.spec_from_file_location(name, os.path.abspath(candidate))
        return None


def _redirect_reading() -> None:
    loader: Any = machinery.SourceFileLoader
    get_code, open_code = loader.get_code, io.open_code

    def get_frozen_code(self: Any, name: str) -> Any:
        copy = frozen_path(self.path)
        return get_code(loader(name, copy) if copy else self, name)

    loader.get_code = get_frozen_code
    io.open_code = lambda path: open_code(frozen_path(path) or path)  # multiprocessing reads the script with this
    sys.meta_path.append(DeletedModules)


def _restart_if_script_changed() -> None:
    """The interpreter opens the main script itself, so one that was edited is run through this file."""
    script = getattr(sys, "argv", [""])[0]
    copy = frozen_path(script)
    if copy and _read(copy) != _read(script):
        options = getattr(sys, "orig_argv", [""])[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, __file__, *sys.argv])


def _run_script() -> None:
    del sys.argv[0]
    script, main = os.path.abspath(sys.argv[0]), types.ModuleType("__main__")
    copy = frozen_path(script) or script
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    main.__file__ = script
    sys.modules["_rlaunch_frozen"], sys.modules["__main__"] = sys.modules["__main__"], main
    exec(compile(_read(copy) or b"", copy, "exec", dont_inherit=True), vars(main))


def _run_hidden_sitecustomize() -> None:
    """The interpreter may have one of its own, which this file hides."""
    sys.path[:] = [entry for entry in sys.path if entry != HERE]
    spec = machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if FOLDER:
    ROOT = _read_root()
if __name__ == "__main__":
    _run_script()
elif __name__ == "sitecustomize":
    if FOLDER:
        _restart_if_script_changed()
        _redirect_reading()
    _run_hidden_sitecustomize()

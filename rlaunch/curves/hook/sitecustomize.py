"""Python imports this as it starts in a run's processes. It tells the keeper which event files they write.

A claim is a symbolic link to the file, with a hard link beside it where the file system allows one. It is made
before the first byte is written, so it does not matter how briefly the process lives or keeps the file open.
The script sees only its user's PYTHONPATH in `os.environ`, and rlaunch's folders are put back for its children.
This runs in users' interpreters, Python 3.8 or later, so it imports nothing of rlaunch and must never raise.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CLAIMS = os.environ.get("RLAUNCH_EVENT_CLAIMS", "")
_HERE = os.path.dirname(os.path.abspath(__file__))
_OURS = (_HERE, os.path.normpath(os.path.join(_HERE, "..", "..", "..", "scripts", "frozen")))
_HOOKS = [folder for folder in _OURS if folder in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
_WRITING = os.O_WRONLY | os.O_RDWR
_claimed: set[tuple[str, int]] = set()


def _claim(path: Any, create: bool) -> None:
    try:
        path = os.path.abspath(os.fsdecode(path))
        if "tfevents" not in os.path.basename(path):
            return
        if create and not os.path.lexists(path):  # a hard link needs the file
            os.close(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666))
        key = (path, os.stat(path).st_ino if os.path.exists(path) else 0)
        if key in _claimed:
            return
        _claimed.add(key)
        name = os.path.join(_CLAIMS, os.urandom(8).hex())
        os.makedirs(_CLAIMS, exist_ok=True)
        try:
            os.link(path, name + ".data")
        finally:
            os.symlink(path, name)
    except (OSError, TypeError, ValueError):
        pass


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and len(arguments) == 3 and isinstance(flags := arguments[2], int) and flags & _WRITING:
        _claim(arguments[0], create=flags & (os.O_CREAT | os.O_EXCL) == os.O_CREAT)


def _claim_open_files() -> None:
    """TensorFlow opens its files in C++, where Python does not see it, and keeps them open."""
    try:
        descriptors = os.listdir("/proc/self/fd")
    except OSError:
        return
    for descriptor in descriptors:
        link = "/proc/self/fd/" + descriptor
        try:
            if os.lstat(link).st_mode & 0o200:
                _claim(os.readlink(link), create=False)
        except OSError:
            continue


def _follow_with_claims(owner: Any, name: str) -> None:
    import functools

    original = getattr(owner, name)

    @functools.wraps(original)
    def claiming(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        _claim_open_files()
        return result

    setattr(owner, name, claiming)


def _put_pid_in_names(module: Any) -> None:
    """tensorboardX names a file by the second and the host alone, so two runs could write over each other."""
    original = module.EventsWriter.__init__

    def with_pid(self: Any, file_prefix: str, filename_suffix: str = "", *arguments: Any, **keywords: Any) -> None:
        original(self, file_prefix, f".{os.getpid()}{filename_suffix}", *arguments, **keywords)

    module.EventsWriter.__init__ = with_pid


def _without_hooks(search_path: str) -> str:
    return os.pathsep.join(folder for folder in search_path.split(os.pathsep) if folder not in _HOOKS)


def _with_hooks(search_path: Any) -> str:
    return os.pathsep.join(filter(None, [*_HOOKS, _without_hooks(os.fsdecode(search_path))]))


def _pass_hooks_on(owner: Any, name: str, position: int) -> None:
    """For a function that starts a program. An environment that was not made from ours is left as it is."""
    original = getattr(owner, name)

    def amended(env: Any) -> Any:
        if env is None or "RLAUNCH_EVENT_CLAIMS" not in list(env):
            return env
        return {**env, "PYTHONPATH": _with_hooks(env.get("PYTHONPATH", ""))}

    def starting(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > position:
            arguments = (*arguments[:position], amended(arguments[position]), *arguments[position + 1 :])
        elif "env" in keywords:
            keywords["env"] = amended(keywords["env"])
        return original(*arguments, **keywords)

    vars(starting).update(__wrapped__=original)  # functools.wraps would slow every start
    starting.__name__, starting.__doc__ = original.__name__, original.__doc__
    setattr(owner, name, starting)


def _hide_hooks() -> None:
    """`os.environ` is a copy. The process's real environment, which children inherit, keeps the hooks."""
    module: Any = os
    putenv, unsetenv = os.putenv, os.unsetenv

    def put(name: Any, value: Any) -> None:
        putenv(name, _with_hooks(value) if os.fsdecode(name) == "PYTHONPATH" else value)

    def unset(name: Any) -> None:
        put(name, "") if os.fsdecode(name) == "PYTHONPATH" else unsetenv(name)

    for owner in (module, module.environ) if hasattr(os.environ, "putenv") else (module,):  # it has in Python 3.8
        owner.putenv, owner.unsetenv = put, unset
    if own := _without_hooks(os.environ["PYTHONPATH"]):
        os.environ["PYTHONPATH"] = own
    else:
        del os.environ["PYTHONPATH"]
    for name in filter(vars(os).get, ("execve", "posix_spawn", "posix_spawnp")):
        _pass_hooks_on(os, name, 2)
    if "subprocess" in sys.modules:  # a .pth file has imported it
        _AFTER_IMPORT["subprocess"](sys.modules["subprocess"])


_AFTER_IMPORT: dict[str, Callable[[Any], None]] = {
    "subprocess": lambda m: _pass_hooks_on(m.Popen, "__init__", 11),
    "tensorboardX.event_file_writer": _put_pid_in_names,
    "tensorflow.python.ops.gen_summary_ops": lambda m: _follow_with_claims(m, "create_summary_file_writer"),
    "tensorflow.python.summary.writer.event_file_writer": lambda m: _follow_with_claims(m.EventFileWriter, "__init__"),
    # PyTorch's writer, which opens its file through TensorFlow if that is installed.
    "tensorboard.summary.writer.event_file_writer": lambda m: _follow_with_claims(m.EventFileWriter, "__init__"),
}


class _Finder:
    """Finds the modules above as Python would have, and amends each once it has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _AFTER_IMPORT:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and type(spec.loader).__name__ == "SourceFileLoader":  # which serves this module alone
            load = spec.loader.exec_module

            def load_and_amend(module: Any) -> None:
                load(module)
                try:
                    _AFTER_IMPORT[name](module)
                except AttributeError:  # a release with other names
                    return

            spec.loader.exec_module = load_and_amend
        return spec


def _import_hidden_module() -> None:
    """This file hides any `sitecustomize` of the user's or the system's, which must still run."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    if _CLAIMS:
        sys.addaudithook(_audit)
        sys.meta_path.insert(0, _Finder())
        if _HOOKS:
            _hide_hooks()
    _import_hidden_module()

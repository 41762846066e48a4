"""Python imports this as it starts in a run's processes. It reports the logs that they open for writing.

A report is a symbolic link to the file, whose name ends in the bytes that the file had before. It is made before the
first write, so it does not matter how briefly the process lives. This runs in users' interpreters, Python 3.6 or
later, so it imports nothing of rlaunch and must never raise.
"""

import os
import sys

_REPORTS = os.environ.get("RLAUNCH_WRITTEN_FILES", "")
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", "/progress.json", "/result.json", "/progress.txt")
_reported: "set[str]" = set()


def is_log(path: str) -> bool:
    """Weights & Biases writes its log in another program, and Python only the `debug.log` beside it."""
    is_wandb = path.endswith(".wandb") or (path.endswith("/logs/debug.log") and "run-" in path)
    return is_wandb or path.lower().endswith(_TABLES) or "tfevents" in os.path.basename(path)


def _report(name: "str | bytes", flags: int) -> None:
    try:
        path = os.path.abspath(os.fsdecode(name))
        if not is_log(path) or (path in _reported and os.path.exists(path)):
            return
        _reported.add(path)
        earlier = os.path.getsize(path) if flags & os.O_APPEND and os.path.exists(path) else 0
        report = os.path.join(_REPORTS, f"{os.urandom(8).hex()}-{earlier}")
        os.makedirs(_REPORTS, exist_ok=True)
        try:
            if "tfevents" in os.path.basename(path):  # a hard link keeps events that the script deletes at once
                if flags & (os.O_CREAT | os.O_EXCL) == os.O_CREAT:
                    os.close(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666))
                os.link(path, report + ".data")
        finally:
            os.symlink(path, report)
    except (OSError, TypeError, ValueError):
        pass


def _put_pid_in_names() -> None:
    """tensorboardX names a file by the second and the host alone, so runs of a sweep could write over each other."""
    writer = getattr(sys.modules.get("tensorboardX.event_file_writer"), "EventsWriter", None)
    if writer and writer.__init__.__module__ != __name__:
        original = writer.__init__

        def with_pid(self: object, file_prefix: str, filename_suffix: str = "") -> None:
            original(self, file_prefix, f".{os.getpid()}{filename_suffix}")

        writer.__init__ = with_pid


def _audit(event: str, arguments: "tuple[object, ...]") -> None:
    if event == "open" and len(arguments) == 3:
        name, _, flags = arguments
        if isinstance(flags, int) and flags & (os.O_WRONLY | os.O_RDWR):
            _report(name, flags)  # type: ignore[arg-type]
    elif event == "os.rename":
        _report(arguments[1], 0)  # type: ignore[arg-type]
    elif event == "import" and str(arguments[0]).startswith("tensorboardX."):  # it goes on to import other parts
        _put_pid_in_names()


def _report_interpreter() -> None:
    """The command may name a wrapper, such as `uv run`, so only the process itself knows which Python it is."""
    try:
        status = os.stat(sys.prefix)
        path = os.path.join(_REPORTS, f"{status.st_ino}-{os.path.basename(sys.executable)}.python")
        if not os.path.exists(path):
            os.makedirs(_REPORTS, exist_ok=True)
            with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as draft:
                draft.write(ascii({"python": sys.executable, "version": sys.version.split()[0], "path": sys.path}))
            os.replace(draft.name, path)
    except (OSError, TypeError):
        pass


def _report_crash(pid: int) -> None:
    """A shell's bare `wait` exits with 0 whatever became of its background jobs, so the supervisor asks here."""
    error = getattr(sys, "last_value", None)
    if isinstance(error, Exception) and os.getpid() == pid:
        try:
            path = os.path.join(_REPORTS, os.environ["RLAUNCH_PROCESS"] + ".crash")
            with open(path, "w", encoding="utf-8", errors="replace") as file:
                file.write(f"{os.path.basename(sys.argv[0])}\n{type(error).__name__}: {error}")
        except Exception:
            pass


def _import_hidden_module() -> None:
    """This file hides any `sitecustomize` of the user's or the system's, which must still run."""
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
    if _REPORTS:
        import _signal  # type: ignore[import-not-found]  # the script may have a signal.py of its own

        # A shell starts `python train.py &` with SIGINT ignored, and a save in `finally` could then never run.
        if _signal.getsignal(_signal.SIGINT) == _signal.SIG_IGN:
            _signal.signal(_signal.SIGINT, _signal.default_int_handler)
            __import__("atexit").register(_report_crash, os.getpid())
        _report_interpreter()
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(_audit)
    _import_hidden_module()

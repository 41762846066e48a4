"""Runs one of the user's hook commands, in a process of its own that bounds it and clears up after it."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from rlaunch.common.signals import STOP_SIGNALS, catch_signals
from rlaunch.keeper import process_tree
from rlaunch.machine.python import module_argv
from rlaunch.runs.liveness import KEEPER_MARK, PROCESS_MARK, RUN_MARK

KILL_GRACE_SECONDS = 2.0


def open_log(path: Path) -> int:
    """A message must go out even where the disk is full or the folder has gone."""
    try:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError:
        return os.open(os.devnull, os.O_WRONLY)


def say(message: str, log: IO[str] | None = None) -> None:
    with suppress(OSError):  # a full disk
        print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}", file=log, flush=True)


def log_line(path: Path, message: str) -> None:
    with suppress(OSError), open(open_log(path), "w") as log:
        say(message, log)


def _as_input(text: str) -> IO[bytes]:
    """A file and not a pipe, so that a reader which never reads blocks nobody."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(text.encode())
    file.seek(0)
    return file


def start_hook(
    key: str,
    command: str,
    status: Mapping[str, Any],
    summary: str,
    *,
    environ: Mapping[str, str],
    cwd: str,
    log: Path,
    timeout: float,
) -> subprocess.Popen[bytes] | None:
    """Start `command` with `status` as JSON on its standard input, and return at once. It never raises.

    `key` is the hook's name in `log`, which never shows the command itself.
    """
    facts = {"RLAUNCH_NAME": status.get("name"), "RLAUNCH_STATE": status.get("state"), "RLAUNCH_SUMMARY": summary}
    own = {name: value for name, value in environ.items() if name not in (KEEPER_MARK, PROCESS_MARK, RUN_MARK)}
    own |= {name: str(value).replace("\0", "") for name, value in facts.items() if value}
    request = {"key": key, "command": command, "status": status, "environ": own, "cwd": cwd, "timeout": timeout}
    # It must outlive the run, so nothing may take it for one of the run's programs.
    unmarked = {name: value for name, value in os.environ.items() if name != RUN_MARK} | {KEEPER_MARK: ""}
    output = open_log(log)
    try:
        with _as_input(json.dumps(request)) as file:
            return subprocess.Popen(
                module_argv(sys.executable, __name__),
                env=unmarked, cwd="/", stdin=file, stdout=output, stderr=output, start_new_session=True,
            )  # fmt: skip
    except OSError as error:
        print(f"{key} could not start: {error}", file=sys.stderr)
        return None
    finally:
        os.close(output)


def _run(key: str, command: str, status: Any, environ: dict[str, str], cwd: str, timeout: float) -> str:
    """How it went. What it leaves in the background has the rest of its time, since mailers deliver that way."""
    mark, deadline = secrets.token_hex(8), time.monotonic() + timeout
    with _as_input(json.dumps(status, indent=2) + "\n") as file:
        shell = subprocess.Popen(
            ["/bin/sh", "-c", command],
            env=environ | {RUN_MARK: mark, PROCESS_MARK: key},
            cwd=cwd if os.path.isdir(cwd) else None, stdin=file, start_new_session=True,
        )  # fmt: skip

    def find() -> list[Any]:
        return process_tree.find_programs(mark, parent=os.getpid())

    while time.monotonic() < deadline:
        if shell.poll() is None:
            time.sleep(0.05)
        elif left := find():
            process_tree.wait_until_gone(left, deadline - time.monotonic())
        else:
            return f"failed with exit status {shell.returncode}" if shell.returncode else "succeeded"
    process_tree.sweep(find, KILL_GRACE_SECONDS)
    return f"was killed after {timeout:g} s. If it needs longer, raise notify.timeout"


def main() -> None:
    catch_signals(STOP_SIGNALS)  # at a shutdown, the message should still go out
    process_tree.adopt_orphans()
    request = json.load(sys.stdin)
    try:
        verdict = _run(**request)
    except (OSError, ValueError) as error:
        verdict = f"could not start: {error}"
    say(f"{request['key']} {verdict}.")

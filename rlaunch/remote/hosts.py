"""A host, and how to ask its rlaunch something."""

import os
import shlex
import sys
from collections.abc import Iterable
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.remote import requests
from rlaunch.remote.record import HostFile, origin
from rlaunch.remote.ssh import Connection, last_line

# Where `doctor --host` suggests installing, within the user's home on the host.
USUAL_VENV = ".local/share/rlaunch/venv"
NOT_FOUND = 127

T = TypeVar("T")


class NotInstalledError(RunError):
    def __init__(self, host: "Host", said: str = "") -> None:
        where = f" in {host.python}" if host.python else ""
        self.problem = f"{host.name} has no rlaunch{where} that takes commands over ssh" + (said and f" ({said})")
        super().__init__(f"{self.problem}. `rlaunch doctor --host {host.name}` prints the command that installs it.")


class RefusalError(UserError):
    """The host has answered that it cannot do it."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Host:
    def __init__(self, name: str, python: str | None = None) -> None:
        """A `python` that is given is remembered once it has worked. An empty one means the usual places."""
        self.name, self.connection = name, Connection(name)
        self.file, self._given_python = HostFile(name), python

    def expect_runs(self, variables: Iterable[str]) -> None:
        with self.file.changing() as record:
            record.expects_runs, record.variables = True, sorted({*record.variables, *variables})

    @property
    def python(self) -> str | None:
        return self.file.read().python if self._given_python is None else self._given_python or None

    @property
    def python_variable(self) -> str:
        """Sets $p in sh to the interpreter. It may have been named from ~, or by its environment's folder."""
        python = self.python or ""
        word = f'"$HOME"/{shlex.quote(python[2:])}' if python.startswith("~/") else shlex.quote(python)
        return f'p={word}; [ -d "$p" ] && p="$p/bin/python"'

    def _script(self, *arguments: str) -> str:
        """Runs rlaunch there. ssh starts a shell that has activated no environment, so PATH is the last resort."""
        # sh outlives rlaunch, since ssh reports a death by a signal, as after Ctrl-C, just as it does a lost link.
        words = f"{shlex.join([requests.COMMAND, *arguments])}; exit"
        if self.python:
            check = f'command -v "$p" >/dev/null || exit {NOT_FOUND}'
            return f'{self.python_variable}; {check}; trap : INT; "$p" -P -m rlaunch {words}'
        places = f'"$HOME/{USUAL_VENV}/bin/rlaunch" "$HOME/.local/bin/rlaunch" "$(command -v rlaunch)"'
        return f'trap : INT; for p in {places}; do [ -x "$p" ] || continue; "$p" {words}; done; exit {NOT_FOUND}'

    def _stamped(self, request: requests.Request) -> str:
        return requests.encode(replace(request, origin=origin()))

    def _remember_python(self) -> None:
        if self._given_python is not None and self.python != self.file.read().python:
            with self.file.changing() as record:
                record.python = self.python

    def ask(self, request: requests.Request, kind: type[T], seconds: float = 60) -> T:
        done = self.connection.run(self._script(), self._stamped(request).encode(), seconds)
        _, mark, rest = done.stdout.rpartition(requests.ANSWER_MARK.encode())
        if not mark:
            said = last_line(done.stderr)
            if done.returncode in (NOT_FOUND, 2) or "No module named rlaunch" in said:
                raise NotInstalledError(self, said)
            raise RunError(f"rlaunch failed on {self.name}: {said or f'exit status {done.returncode}'}.")
        self._remember_python()
        try:
            answer = requests.decode(rest.partition(b"\n")[0], requests.Answer)
            if answer.error is not None:
                raise RefusalError(f"On {self.name}: {answer.error}", answer.exit_status or 1)
            return msgspec.convert(answer.value, kind)
        except ValueError as error:
            raise RunError(f"The answer of {self.name} makes no sense ({error}). Upgrade rlaunch there.") from None

    def output_of(self, command: requests.Command | requests.StoredCommand, seconds: float) -> bytes:
        return self.connection.run(self._script(), self._stamped(command).encode(), seconds).stdout

    def carry_out(self, command: requests.Command | requests.StoredCommand, with_input: bool = False) -> int:
        """As if it had been typed there. Returns its exit status.

        Without a terminal, only a command that reads its input gets ours, or ssh would eat a `while read` loop's.
        """
        if isinstance(command, requests.Command) and (self._given_python is not None or not self.file.path.exists()):
            self.ask(requests.Describe(), requests.Description)  # tells an old or missing rlaunch from a failure
        script = self._script(self._stamped(command))
        if all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
            status = self.connection.in_terminal(script)
        else:
            status = self.connection.relay(script, with_input)
        if status == NOT_FOUND:
            raise NotInstalledError(self)
        return status


def named_variables(names: Iterable[str]) -> dict[str, str]:
    try:
        return {name: os.environ[name] for name in names}
    except KeyError as error:
        raise UserError(
            f"send_environ names {error.args[0]}, which is not set here. Export it, or take it off the list."
        ) from None

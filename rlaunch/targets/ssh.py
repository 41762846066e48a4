"""Running a shell script on a host, and copying files to and from it."""

import hashlib
import os
import re
import select
import shlex
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, TextIO

from rlaunch.common.children import dies_with_us
from rlaunch.common.errors import RunError, TryLater, UserError

CONNECT_SECONDS = 6
# ssh itself notices a dead link. This is for a host's shell, whose start-up files may activate conda over NFS.
SHELL_SECONDS = 120
ANSWER_SECONDS = 120
SHARED_SECONDS = 30
SSH_FAILED = 255
# A host's shell may print anything as it starts. What follows this line is ours.
_START = "rlaunch-starts-here"
_LOST = "the connection was lost"
_ANNOUNCE = f"echo; echo {_START}"
# Login shells quote differently (csh and fish most of all), but they agree on this line and on words of letters and %.
# Without `exec`, some would stay, die of Ctrl-C, and make that look like a lost link.
_DECODER = r"""exec sh -c 'eval "$(printf "$(echo "$0" | tr % "\134")")"'"""


class UnreachableError(TryLater):
    """The host gave no answer. Whatever it was asked to do may or may not have been done."""

    exit_status = SSH_FAILED  # so that a script can tell it from a run that failed

    def __init__(self, host: str, cause: str) -> None:
        super().__init__(f"{host} is unreachable: {cause}. Check that `ssh {host}` works without a prompt.")
        self.cause = cause


def check_host_name(name: str) -> None:
    if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", name, re.ASCII) or len(name) > 200:
        raise UserError(
            f"'{name[:200]}' cannot name a host. Give a name that `ssh` knows, such as lab2 or me@lab2.example.org. "
            "A port or another option belongs in ~/.ssh/config."
        )


def through_login_shell(script: str) -> str:
    """A command line with which any login shell hands `script`, unchanged, to sh."""
    encoded = re.sub(rb"[^A-Za-z0-9]", lambda match: b"%%%03o" % match[0][0], os.fsencode(script))
    return f"{_DECODER} {encoded.decode()}"


def last_line(said: bytes) -> str:
    lines = said.decode(errors="replace").strip().splitlines()
    return lines[-1].strip().rstrip(".") if lines else ""


def _socket_folder(environ: Mapping[str, str]) -> Path | None:
    """Its path must be short, as a socket's is limited, and nobody else may be able to put a socket there."""
    folder = Path(environ.get("XDG_RUNTIME_DIR") or "/tmp") / f"rlaunch-ssh-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return None
    is_private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
    return folder if is_private and re.fullmatch(r"[\w/.-]{1,60}", str(folder), re.ASCII) else None


def _read_some(stream: IO[bytes], deadline: float) -> bytes:
    if not select.select([stream], [], [], max(deadline - time.monotonic(), 0))[0]:
        raise TimeoutError
    return os.read(stream.fileno(), 65536)


def _pass_on(stream: TextIO, output: bytes) -> None:
    stream.buffer.write(output)
    stream.buffer.flush()


class Connection:
    """ssh never prompts, since a prompt would hang a poll. Commands that follow each other share one connection."""

    def __init__(self, host: str, environ: Mapping[str, str] = os.environ) -> None:
        """`environ` leads to the user's ssh and to their agent."""
        check_host_name(host)
        self.host, self._environ = host, environ

    def _ask_ssh(self, *options: str, seconds: float) -> subprocess.CompletedProcess[bytes]:
        argv = ["ssh", *options, "--", self.host]
        return subprocess.run(argv, env=self._environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)

    @cached_property
    def _configured(self) -> dict[str, str]:
        """The user's own settings for this host."""
        try:
            done = self._ask_ssh("-G", seconds=15)
        except subprocess.TimeoutExpired:
            raise UnreachableError(self.host, "ssh hangs as it reads its configuration") from None
        except FileNotFoundError:
            raise RunError("ssh is not installed. Install the OpenSSH client to use other machines.") from None
        if done.returncode:
            raise UnreachableError(self.host, last_line(done.stderr))
        return {key: value for key, _, value in (line.partition(" ") for line in os.fsdecode(done.stdout).splitlines())}

    @property
    def _connect_seconds(self) -> int:
        configured = self._configured.get("connecttimeout", "")
        return (int(configured) if configured.isdecimal() else 0) or CONNECT_SECONDS

    @cached_property
    def _own_socket(self) -> Path | None:
        """None where the user shares connections already."""
        if "controlpath" in self._configured or not (folder := _socket_folder(self._environ)):
            return None
        # ssh's own %C would give one socket to two hosts that have the same address behind different gateways.
        return folder / hashlib.sha256(ascii(self._configured).encode()).hexdigest()[:24]

    def _stop_sharing(self) -> None:
        """A connection that died while this machine slept must not hold up the next command too."""
        if self._own_socket:
            with suppress(subprocess.TimeoutExpired):
                self._ask_ssh("-O", "stop", f"-oControlPath={self._own_socket}", seconds=1)

    def argv(self, terminal: bool = False) -> list[str]:
        """Host keys, users, ports and jump hosts are all left to the user's configuration."""
        # A RemoteCommand or a port forwarding is meant for the user's own logins, and would make ours fail.
        options = ["RemoteCommand=none", "ClearAllForwardings=yes"]
        options += ["BatchMode=yes", f"ConnectTimeout={self._connect_seconds}"]
        if self._configured.get("serveraliveinterval", "0") == "0":
            options.append("ServerAliveInterval=5")
        if self._own_socket:
            options += ["ControlMaster=auto", f"ControlPath={self._own_socket}", f"ControlPersist={SHARED_SECONDS}"]
        mode = ["-t", "-oLogLevel=ERROR"] if terminal else ["-T"]
        return ["ssh", *mode, *(f"-o{option}" for option in options), "--", self.host]

    @contextmanager
    def _session(
        self, script: str, stdin: IO[bytes] | int | None, stderr: IO[bytes] | int, seconds: float = SHELL_SECONDS
    ) -> Iterator[tuple[subprocess.Popen[bytes], bytes | None]]:
        """ssh, once the script has begun, and the first of its output. That is None if ssh ended before then."""
        argv = [*self.argv(), through_login_shell(f"{_ANNOUNCE}; {script}")]
        deadline = time.monotonic() + self._connect_seconds + seconds
        with subprocess.Popen(
            argv, env=self._environ, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, preexec_fn=dies_with_us()
        ) as ssh:
            assert ssh.stdout
            try:
                seen, mark = b"", f"\n{_START}\n".encode()
                while mark not in seen and (more := _read_some(ssh.stdout, deadline)):
                    seen = seen[-len(mark) :] + more
                yield ssh, seen.partition(mark)[2] if mark in seen else None
            except (TimeoutError, subprocess.TimeoutExpired):
                self._stop_sharing()
                raise UnreachableError(self.host, "it does not answer") from None
            finally:
                ssh.kill()

    def run(
        self, script: str, given: bytes = b"", seconds: float = ANSWER_SECONDS, shell_seconds: float = SHELL_SECONDS
    ) -> subprocess.CompletedProcess[bytes]:
        """`given` is its standard input, which unlike a command line is hidden from the host's other users."""
        # Files, since a shared connection outlives this ssh and could hold a pipe open.
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stderr:
            stdin.write(given)
            stdin.seek(0)
            with self._session(script, stdin, stderr, shell_seconds) as (ssh, first):
                assert ssh.stdout
                parts, deadline = [first or b""], time.monotonic() + seconds
                while more := _read_some(ssh.stdout, deadline):
                    parts.append(more)
                status = ssh.wait(seconds)
            stderr.seek(0)
            said = stderr.read()
        if status == SSH_FAILED or first is None:
            raise UnreachableError(self.host, last_line(said) or _LOST)
        return subprocess.CompletedProcess(script, status, b"".join(parts), said)

    def relay(self, script: str, with_input: bool) -> int:
        """Run it for as long as it takes, on this process's output. Returns its exit status."""
        with self._session(script, None if with_input else subprocess.DEVNULL, subprocess.PIPE) as (ssh, first):
            assert ssh.stdout and ssh.stderr
            if first is None:
                ssh.wait(SHELL_SECONDS)
                os.set_blocking(ssh.stderr.fileno(), False)
                raise UnreachableError(self.host, last_line(ssh.stderr.read() or b"") or _LOST)
            _pass_on(sys.stdout, first)
            targets = {ssh.stdout: sys.stdout, ssh.stderr: sys.stderr}
            # A shared connection can hold the pipes open after this ssh has ended.
            while targets:
                has_ended = ssh.poll() is not None
                ready = select.select(targets, [], [], 0 if has_ended else 0.5)[0]
                if has_ended and not ready:
                    break
                for stream in ready:
                    if more := os.read(stream.fileno(), 65536):
                        _pass_on(targets[stream], more)
                    else:
                        del targets[stream]
            return self._answered(ssh.wait(SHELL_SECONDS))

    def in_terminal(self, script: str) -> int:
        """Likewise, with this terminal as its own."""
        self.run("true")  # fails within seconds, and with the cause
        argv = [*self.argv(terminal=True), through_login_shell(script)]
        return self._answered(subprocess.run(argv, env=self._environ, preexec_fn=dies_with_us()).returncode)

    def _answered(self, status: int) -> int:
        if status == SSH_FAILED or status < 0:
            raise UnreachableError(self.host, _LOST)
        return status

    def _rsync(self, folder: str, arguments: Sequence[str]) -> None:
        """`there:.` in the arguments is `folder` on the host.

        rsync's own way to name a folder depends on the login shell, and its protocol breaks on a banner. So its
        remote shell is a script that enters the folder first, and passes on only what follows our mark.
        """
        there = through_login_shell(f'{_ANNOUNCE}; cd {shlex.quote(folder)} && exec "$@"')
        skip_banner = f'while read -r line && [ "$line" != {_START} ]; do :; done; exec cat'
        shell = f'shift; {shlex.join([*self.argv(), there])} "$@" | {{ {skip_banner}; }}'
        # The limit is on silence, since a large copy may rightly take hours.
        options = ["--blocking-io", f"--timeout={SHELL_SECONDS}", """--rsh=sh -c 'eval "$RLAUNCH_RSH"' sh"""]
        with tempfile.TemporaryFile() as said:
            try:
                rsync = subprocess.Popen(
                    ["rsync", *options, *arguments], env={**self._environ, "RLAUNCH_RSH": shell},
                    stdin=subprocess.DEVNULL, stdout=said, stderr=said, process_group=0, preexec_fn=dies_with_us(),
                )  # fmt: skip
            except FileNotFoundError:
                raise RunError("rsync is not installed on this machine. Install it to use other machines.") from None
            try:
                rsync.wait()
            finally:
                if rsync.returncode != 0:  # its ssh may hang on a dead link
                    with suppress(ProcessLookupError):
                        os.killpg(rsync.pid, signal.SIGKILL)
            said.seek(0)
            text = said.read().decode(errors="replace").strip()
        if rsync.returncode not in (0, 24):  # 24: a file vanished, as a live run's old checkpoints do
            self.run("true")  # tells a lost link from a full disk
            raise RunError(f"rsync with {self.host} failed. Check `rlaunch doctor --host {self.host}`.\n{text[-2000:]}")

    def send(self, source: Path, folder: str, *options: str) -> None:
        """Into a `folder` that exists on the host. Two files of one size and time may differ, so it reads them."""
        self._rsync(folder, ["-rlptz", "--checksum", *options, f"{source}/", "there:."])

    def receive(self, folder: str, target: Path, *options: str) -> None:
        self._rsync(folder, ["-rtz", *options, "there:.", f"{target}/"])

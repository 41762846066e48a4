"""What really runs in a tmux session that rlaunch did not start. It only reads."""

import os
import re
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import libtmux
import psutil

from rlaunch.common.errors import RunError, UserError, suggest

TMUX_SECONDS = 20
SCREEN_LINES = 200
_SHELL = re.compile(r"-?(ba|z|da|k|fi|t?c)?sh")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?", re.IGNORECASE)
# Written in Python, but they only start the interpreter that matters.
_STARTERS = ("conda", "mamba", "poetry", "pipenv", "pdm", "hatch")
_FIELDS = ("pane_id", "pane_pid", "pane_dead", "pane_dead_status", "window_index", "pane_index", "window_panes")


@dataclass
class Program:
    """One command of a pane. `python`, `worker_environ` and the ports look through wrappers such as a shell script."""

    pid: int
    argv: list[str]
    cwd: str  # where it was started
    environ: dict[str, str]
    started: float
    is_suspended: bool
    python: str | None
    worker_argv: list[str]
    worker_environ: dict[str, str]
    listens: set[int]
    connects: set[int]  # to ports of this machine
    files: dict[int, tuple[str, bool]]  # where standard streams are files: the path, and whether it appends
    joins_errors: bool  # whether standard error goes where standard output does
    piped_to: "Program | None" = None

    @property
    def is_retitled(self) -> bool:
        """Whether it has overwritten its command line, as setproctitle does. Its variables are then lost too."""
        first = self.argv[0]
        program = os.path.join(self.cwd, first) if "/" in first else first
        return not shutil.which(program, path=self.environ.get("PATH")) or (self.argv[-1] == "" and not self.environ)


@dataclass
class Pane:
    pid: int
    place: str  # as tmux takes it after `-t SESSION:`
    name: str  # its window's, with its number where the window has several
    is_dead: bool  # its own process has ended, and tmux keeps it on show
    exit_status: int | None
    start_command: str
    screen: list[str]  # the last lines that hold text
    programs: list[Program] = field(default_factory=list)
    shell_lines: list[str] = field(default_factory=list)  # the texts of `sh -c` within which its programs run
    is_hidden: bool = False  # its processes are another user's
    is_ours: bool = False  # the command that asks was typed into it


def _shell_text(argv: list[str]) -> str | None:
    """For a shell, its `-c` text, or "" if it reads what is typed. None for a shell script or any other program."""
    if not argv or not _SHELL.fullmatch(os.path.basename(argv[0])):
        return None
    words, has_text = iter(argv[1:]), False
    for word in words:
        if word in ("--rcfile", "--init-file") or re.fullmatch(r"[-+]\w*[oO]", word):
            next(words, None)
        elif not word.startswith(("-", "+")):
            return word if has_text else None
        has_text = has_text or bool(re.fullmatch(r"-\w*c\w*", word))
    return ""


def _stream(process: psutil.Process, number: int) -> str | None:
    """What a standard stream leads to, where the system says so."""
    try:
        return os.readlink(f"/proc/{process.pid}/fd/{number}")
    except OSError:
        return None


def _first_folder(process: psutil.Process, argv: list[str], environ: dict[str, str]) -> str:
    """A program may have changed its folder since, as Hydra does. PWD holds the first, if a shell started it."""
    now, told, parent = process.cwd(), environ.get("PWD", ""), process.parent()
    if not os.path.isabs(told) or not os.path.isdir(told):
        return now
    folders = [told, now] if parent and _SHELL.fullmatch(parent.name()) else [now, told]
    scripts = [word for word in argv[:3] if word.endswith((".py", ".sh"))]
    return next((f for f in folders if all(os.path.exists(os.path.join(f, s)) for s in scripts)), folders[0])


def _interpreter(process: psutil.Process) -> str:
    """By the name that it was started under, since the file itself is shared by all venvs of one Python."""
    argv, environ, real = process.cmdline(), process.environ(), process.exe()
    if "/" in argv[0]:
        named: str | None = os.path.normpath(os.path.join(_first_folder(process, argv, environ), argv[0]))
    else:
        named = shutil.which(argv[0], path=environ.get("PATH", os.defpath))
    if named and os.path.exists(named):
        return os.path.abspath(named)
    # It has rewritten its title, and with it the record of its variables. Its libraries still tell.
    for library in process.memory_maps() if hasattr(process, "memory_maps") else []:
        if (root := re.match(r"(.*)/lib/python[^/]*/site-packages/", library.path)) and (
            found := shutil.which("python", path=f"{root[1]}/bin")
        ):
            return found
    return real


def _program(process: psutil.Process) -> Program:
    argv, environ, worker, python = process.cmdline(), process.environ(), process, None
    listens, connects = set[int](), set[int]()
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error, IndexError):
            if python is None and _PYTHON.fullmatch(os.path.basename(member.exe()).removesuffix(" (deleted)")):
                script = "".join(member.cmdline()[1:2])
                if os.path.basename(script) not in _STARTERS:
                    worker, python = member, _interpreter(member)
            for connection in member.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN and connection.laddr:
                    listens.add(connection.laddr.port)
                elif connection.raddr and connection.laddr and connection.raddr.ip == connection.laddr.ip:
                    connects.add(connection.raddr.port)
    files = {
        file.fd: (file.path, "a" in getattr(file, "mode", "")) for file in process.open_files() if file.fd in (0, 1, 2)
    }
    return Program(
        process.pid, argv, _first_folder(process, argv, environ), environ, process.create_time(),
        process.status() == psutil.STATUS_STOPPED, python, worker.cmdline(), worker.environ(), listens, connects, files,
        joins_errors=_stream(process, 1) is not None and _stream(process, 1) == _stream(process, 2),
    )  # fmt: skip


def _commands(process: psutil.Process, pane: Pane, ours: set[int]) -> Iterator[psutil.Process]:
    """The programs that a pane's shells have started, but not the shells, nor the command that asks."""
    try:
        argv = [] if process.status() == psutil.STATUS_ZOMBIE else process.cmdline()
        text = _shell_text(argv)
        children = [] if text is None else process.children()
    except psutil.NoSuchProcess:
        return
    if text is None and argv and process.pid not in ours:
        yield process
    if text and children:
        pane.shell_lines.append(text)
    for child in children:
        yield from _commands(child, pane, ours)


def _read_processes(pane: Pane) -> None:
    me, found = psutil.Process(), []
    ours = {me.pid, *(parent.pid for parent in me.parents())}
    pane.is_ours = pane.pid in ours
    try:
        processes = list(_commands(psutil.Process(pane.pid), pane, ours))
    except psutil.Error as error:
        pane.is_hidden, processes = isinstance(error, psutil.AccessDenied), []
    for process in processes:
        try:
            if os.getpgid(process.pid) != os.getpgrp() or not pane.is_ours:  # or it is what our output is piped to
                found.append((_program(process), _stream(process, 0), _stream(process, 1)))
        except psutil.AccessDenied:
            pane.is_hidden = True
        except (psutil.NoSuchProcess, ProcessLookupError):
            continue
    readers = {source: program for program, source, _ in found if source and source.startswith("pipe:")}
    for program, _, target in found:
        program.piped_to = readers.get(target or "")
    fed = {program.piped_to.pid for program, _, _ in found if program.piped_to}
    pane.programs = sorted((program for program, _, _ in found if program.pid not in fed), key=lambda p: p.started)


def _ask_tmux(name: str, socket: Path | None) -> list[Pane]:
    server = libtmux.Server(socket_path=socket)  # asked with -u, or it replaces all but ASCII in some locales
    listed = server.cmd("-u", "list-sessions", "-F", "#{session_id} #{session_name}")
    if listed.returncode:
        where = "Correct --socket." if socket else "If its server has a socket of its own, give that as --socket."
        raise UserError(f"tmux has no session '{name}': {' '.join(listed.stderr)}. {where}")
    ids = {line.partition(" ")[2]: line.partition(" ")[0] for line in listed.stdout}
    if name not in ids:  # asked by name, tmux would take any session that begins with it
        raise UserError(f"tmux has no session '{name}'. {suggest(name, ids)}")
    panes = []
    for line in server.cmd(
        "-u", "list-panes", "-s", "-t", ids[name], "-F", ",".join(f"#{{{f}}}" for f in _FIELDS)
    ).stdout:
        pane_id, pid, dead, status, window, index, count = line.split(",")
        title, start = (
            "\n".join(server.cmd("-u", "display-message", "-p", "-t", pane_id, f"#{{{text}}}").stdout)
            for text in ("window_name", "pane_start_command")
        )
        screen = server.cmd("-u", "capture-pane", "-p", "-J", "-S", f"-{SCREEN_LINES}", "-t", pane_id).stdout
        pane = Pane(
            int(pid), f"{window}.{index}", title if count == "1" else f"{title}-{index}", dead == "1",
            int(status) if status else None, start, [text.rstrip() for text in screen if text.strip()],
        )  # fmt: skip
        panes.append(pane)
    return panes


def read_session(name: str, socket: Path | None = None) -> list[Pane]:
    if not shutil.which("tmux"):
        raise UserError("tmux is not on PATH, so there is no session to read.")
    answer: Future[list[Pane]] = Future()

    def ask() -> None:
        try:
            answer.set_result(_ask_tmux(name, socket))
        except Exception as error:
            answer.set_exception(error)

    earlier = set(psutil.Process().children())
    threading.Thread(target=ask, daemon=True).start()  # libtmux has no timeout
    try:
        found = answer.result(TMUX_SECONDS)
    except TimeoutError:
        for client in set(psutil.Process().children()) - earlier:
            with suppress(psutil.Error):
                client.kill()
        raise RunError(f"tmux did not answer within {TMUX_SECONDS} s. See whether its server is suspended.") from None
    for pane in found:
        if not pane.is_dead:
            _read_processes(pane)
    return found

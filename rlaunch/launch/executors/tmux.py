"""The `tmux` mode: a server for each run, with a pane for each process.

A server of its own has no stale environment, no user's options and no neighbour to harm. Panes are started from
argument lists, which no shell reads, and hold none of the user's text. Each starts in a window of its own;
`tmux_layout` moves some beside the dashboard while someone is attached.
"""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

import libtmux
from libtmux.common import TMUX_MIN_VERSION, get_version, has_gte_version
from libtmux.exc import LibTmuxException

from rlaunch.common.errors import RunError
from rlaunch.keeper.pool import PaneError, SupervisorPool, close_tmux
from rlaunch.keeper.terminal import Pane
from rlaunch.launch.executors.local import LocalExecutor
from rlaunch.runs.home import tidy_name
from rlaunch.runs.liveness import Identity, beat
from rlaunch.runs.records import ProcessRecord, TmuxRecord
from rlaunch.runs.rundir import RunDir

OVERVIEW = "overview"  # the dashboard's pane and window. No process may have this name
SESSION = "$0"
# A pane is known by its start command. Its window changes as it moves, and any program can change its title.
PANE_MARK = "RLAUNCH_PANE"
ANSWER_SECONDS = 10
DASHBOARD = "rlaunch.cli.dashboard"

# The dashboard starts at the Enter that a hook types when a client attaches, and exits when the last one leaves.
_ON_EACH_ENTER = 'trap "" INT QUIT TSTP; while read -r line; do "$@"; done'
_OPTIONS = {
    "allow-rename": "off",
    "history-limit": "5000",
    "mouse": "on",
    "status": "2",
    "status-style": "bg=colour236,fg=colour250",
    "window-status-current-style": "bg=colour30,fg=colour231,bold",
    "window-status-format": " #W ",
    "window-status-current-format": " #W#{?window_zoomed_flag, (zoomed),} ",
    "pane-border-style": "fg=colour244",
    "pane-active-border-style": "fg=cyan",
    "status-left": " #[bold]#S#[nobold] ",
    "status-left-length": "30",
    "status-right": "",
    "status-format[1]": " Shift+arrows: move | #{prefix} z: zoom | F12 or #{prefix} d: detach (the run goes on)",
}
# These need no prefix, so they also work inside the user's own tmux.
_KEYS = {
    "S-Left": "previous-window",
    "S-Right": "next-window",
    "S-Up": "select-pane -t :.-",
    "S-Down": "select-pane -t :.+",
    "F12": "detach-client",
}
_KEY_SETTING = re.compile(r"\s*((un)?bind(-key)?\s|set\S*(\s+-\w+)*\s+(prefix2?|mode-keys|mouse)\s)")


@contextmanager
def tmux_errors() -> Iterator[None]:
    try:
        yield
    except (LibTmuxException, ValueError, KeyError) as error:  # the last two from an answer that lacks something
        raise PaneError(f"tmux said: {error}") from None


def connect(socket: str) -> libtmux.Server:
    """libtmux would wait for ever on a frozen server, so that is ruled out first."""
    os.environ.setdefault("TMUX", "")  # with this set, tmux answers in UTF-8 whatever the locale, as libtmux needs
    try:
        subprocess.run(["tmux", "-S", socket, "has-session"], capture_output=True, timeout=ANSWER_SECONDS)
    except subprocess.TimeoutExpired:
        raise PaneError(f"tmux did not answer within {ANSWER_SECONDS} s") from None
    except OSError as error:
        raise PaneError(f"tmux could not be run: {error}") from None
    return libtmux.Server(socket_path=socket)


def name_of(pane: libtmux.Pane) -> str | None:
    """None for one that the user opened."""
    mark = re.search(rf"{PANE_MARK}=([\w-]+)", pane.pane_start_command or "")
    return mark[1] if mark else None


def own_panes(server: libtmux.Server) -> dict[str, libtmux.Pane]:
    return {name: pane for pane in server.panes if (name := name_of(pane))}


def _system_tool(name: str) -> str:
    return shutil.which(name, path=os.defpath) or name


def _open(server: libtmux.Server, how: list[str], name: str, argv: list[str], answer: str) -> str:
    """libtmux's own `new_window` takes the command as one string, which the user's shell would run."""
    with suppress(OSError):
        how = how if os.getcwd().isprintable() else [*how, "-c", "/"]  # libtmux cannot list a path with a line break
    done = server.cmd(*how, "-d", "-n", name, "-P", "-F", answer, _system_tool("env"), f"{PANE_MARK}={name}", *argv)
    if done.stderr or not done.stdout:
        raise LibTmuxException(" ".join(done.stderr))
    return done.stdout[0]


def _open_dashboard(server: libtmux.Server, how: list[str]) -> TmuxRecord:
    argv = [_system_tool("sh"), "-c", _ON_EACH_ENTER, "sh", sys.executable, "-P", "-m", DASHBOARD]
    pane, pid, socket = _open(server, how, OVERVIEW, argv, "#{pane_id} #{pid} #{socket_path}").split(" ", 2)
    server.set_hook("client-attached", f"send-keys -t {pane} Enter", global_=True)
    return TmuxRecord(socket, Identity.of(int(pid)))


def separate(run: RunDir, server: libtmux.Server, names: list[str], select: bool = False) -> None:
    """Give each of these panes a window of its own, at its place in the plan if that is free."""
    order, panes = [OVERVIEW, *(member.name for member in run.manifest().members)], list(server.panes)
    sizes, taken = Counter(pane.window_id for pane in panes), {pane.window_index for pane in panes}
    for pane in panes:
        if (name := name_of(pane)) is None or name not in names:
            continue
        if sizes[pane.window_id] == 1:
            server.cmd("rename-window", name, target=pane.pane_id)
            continue
        places = map(str, chain([order.index(name)] if name in order else [], count(len(order))))
        taken.add(index := next(place for place in places if place not in taken))
        server.cmd("break-pane", *["-d"] * (not select), "-s", pane.pane_id, "-n", name, target=f"{SESSION}:{index}")
        sizes[pane.window_id] -= 1


class TmuxPool(SupervisorPool):
    def __init__(self, run: RunDir) -> None:
        super().__init__(run)
        self._tmux = run.tmux.read()

    def _start_server(self) -> libtmux.Server:
        os.environ.setdefault("TMUX", "")
        server = libtmux.Server(socket_name=f"rlaunch-{self._run_id}", config_file=os.devnull)
        name = tidy_name(self._run.name)  # tmux expands formats in it, and a run from elsewhere may have any name
        self._tmux = _open_dashboard(server, ["new-session", "-s", name])
        self._run.tmux.write(self._tmux)
        for option, value in _OPTIONS.items():
            server.set_option(option, value, global_=True, scope=None)
        for key, command in _KEYS.items():
            server.bind_key(key, command, key_table="root")
        return server

    def _open_panes(self, names: list[str]) -> dict[str, Pane | None]:
        holder = [_system_tool("sleep"), str(2**31 - 1)]  # the supervisor uses the pane's terminal from outside
        panes: dict[str, Pane | None] = {}
        with tmux_errors():
            server = connect(self._tmux.socket) if self._tmux else self._start_server()
            old_panes = own_panes(server)
            for name in names:
                old = old_panes.get(name)
                is_alone = old is not None and old.window_panes == "1"
                how = ["new-window", "-k", "-t", f"{SESSION}:{old.window_index if old and is_alone else ''}"]
                panes[name] = Pane(*_open(server, how, name, holder, "#{pane_tty} #{default-terminal}").split())
                if old and not is_alone:
                    with suppress(LibTmuxException):
                        old.kill()
                beat(self._run.keeper.path)  # a thousand windows take a while
        return panes

    def _is_closed(self) -> bool:
        return self._tmux is not None and not self._tmux.server.is_alive()

    def replace_missing(self, records: dict[str, ProcessRecord | None]) -> None:
        try:
            if not self._is_closed():
                super().replace_missing(records)
        except PaneError:
            if not self._is_closed():
                raise
        if self._is_closed():
            self._run.end("stopped", "its tmux session was closed")

    def dismiss(self) -> None:
        super().dismiss()
        if self._tmux:
            close_tmux(self._tmux)


class TmuxExecutor(LocalExecutor):
    has_panes = True

    def obstacle(self) -> str | None:
        if not shutil.which("tmux"):
            return "tmux is not installed"
        try:
            is_new_enough = has_gte_version(TMUX_MIN_VERSION.rstrip("a"))
        except (LibTmuxException, IndexError, OSError) as error:
            return f"`tmux -V` failed ({error})"
        return None if is_new_enough else f"tmux {get_version()} is too old for libtmux, which needs {TMUX_MIN_VERSION}"

    def pool(self, run: RunDir) -> SupervisorPool:
        return TmuxPool(run)

    def remove_processes(self, run: RunDir, names: list[str]) -> None:
        super().remove_processes(run, names)
        with suppress(PaneError):
            panes = own_panes(connect(tmux.socket)) if (tmux := run.tmux.read()) else {}
            for name in panes.keys() & names:
                with suppress(LibTmuxException):
                    panes[name].kill()


def _users_keys() -> str:
    """Only the keys from the user's configuration: its plugins might restore or overwrite saved sessions."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [path for path in (Path.home() / ".tmux.conf", folder / "tmux/tmux.conf") if path.is_file()]
    lines = (line for path in files for line in path.read_text(errors="replace").replace("\\\n", "").splitlines())
    return "".join(f"{line}\n" for line in lines if _KEY_SETTING.match(line) and not line.rstrip().endswith("{"))


def prepare_attach(run: RunDir, record: TmuxRecord, process: str | None) -> list[str]:
    """Show the dashboard, or the process in a window of its own, and give the command that attaches."""
    try:
        with tmux_errors():
            server = connect(record.socket)
            if OVERVIEW not in (panes := own_panes(server)):
                separate(run, server, list(panes))  # those that stood beside it
                _open_dashboard(server, ["new-window", "-t", f"{SESSION}:"])
            if process:
                separate(run, server, [process], select=True)
            if pane := own_panes(server).get(process or OVERVIEW):
                pane.window.select()
                pane.select()
    except PaneError as error:
        raise RunError(f"Cannot attach: {error}. `rlaunch logs -f` shows the output.") from None
    if keys := _users_keys():
        run.tmux_keys.write_text(keys)
        with suppress(LibTmuxException):
            server.source_file(re.sub(r"([*?\[\\])", r"\\\1", str(run.tmux_keys)), quiet=True)
    return ["tmux", "-S", record.socket, "attach-session"]

"""The `tmux` mode: a server for each run, with a pane for each process.

A server of its own has no stale environment, no user's options and no neighbour to harm. Panes are started
from argument lists, and hold none of the user's text. Each starts in a window of its own; `tmux_layout` moves
some beside the dashboard while someone looks.
"""

import os
import re
from collections import Counter
from pathlib import Path

from rlaunch.common.errors import RunError
from rlaunch.common.own_module import own_module_argv
from rlaunch.keeper.backend import BackendError
from rlaunch.keeper.clearing import close_tmux
from rlaunch.keeper.starter import SupervisorStarter
from rlaunch.keeper.terminal import Pane
from rlaunch.launch.executors.tmux_server import OVERVIEW, SESSION, Command, TmuxServer, by_name, marked, system_tool
from rlaunch.runs.home import tidy_name
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import Manifest, TmuxRecord
from rlaunch.runs.rundir import RunDir

# It only keeps the pane open. The supervisor uses the pane's terminal from outside.
_PANE_HOLDER = [system_tool("sleep"), str(2**31 - 1)]
_PANE_FORMAT = "#{pane_tty} #{default-terminal}"
# The dashboard starts at the Enter that a hook types when a client attaches, and exits when the last one leaves.
_ON_EACH_ENTER = 'trap "" INT QUIT TSTP; while read -r line; do "$@"; done'
_SETUP = [
    ["set", "-g", "allow-rename", "off"],
    ["set", "-g", "history-limit", "5000"],
    ["set", "-g", "mouse", "on"],
    ["set", "-g", "status-style", "bg=colour236,fg=colour250"],
    ["set", "-g", "window-status-current-style", "bg=colour30,fg=colour231,bold"],
    ["set", "-g", "window-status-format", " #W "],
    ["set", "-g", "window-status-current-format", " #W#{?window_zoomed_flag, (zoomed),} "],
    ["set", "-g", "pane-border-style", "fg=colour244"],
    ["set", "-g", "pane-active-border-style", "fg=cyan"],
    ["set", "-g", "status-left", " #[bold]#S#[nobold] "],
    ["set", "-g", "status-left-length", "30"],
    ["set", "-g", "status-right", " Shift+arrows: move | F12: detach "],
    # These need no prefix, so they also work inside the user's own tmux.
    ["bind", "-n", "S-Left", "previous-window"],
    ["bind", "-n", "S-Right", "next-window"],
    ["bind", "-n", "S-Up", "select-pane", "-t", ":.-"],
    ["bind", "-n", "S-Down", "select-pane", "-t", ":.+"],
    ["bind", "-n", "F12", "detach-client"],
]
_HELP = " Shift+arrows: move | #{prefix} z: zoom | F12 or #{prefix} d: detach (the run goes on)"
_HELP_LINE = [["set", "-g", "status", "2"], ["set", "-g", "status-format[1]", _HELP], ["set", "-g", "status-right", ""]]
_KEY_SETTING = re.compile(r"\s*((un)?bind(-key)?\s|set\S*(\s+-\w+)*\s+(prefix2?|mode-keys|mouse)\s)")


def _dashboard_argv() -> list[str]:
    dashboard = own_module_argv("rlaunch.cli.views.overview")
    return marked(OVERVIEW, [system_tool("sh"), "-c", _ON_EACH_ENTER, "sh", *dashboard])


def _wake_on_attach(pane_id: str) -> Command:
    return ["set-hook", "-g", "client-attached", f"send-keys -t {pane_id} Enter"]


class TmuxBackend:
    def __init__(self, run: RunDir, manifest: Manifest) -> None:
        self._run, self._manifest = run, manifest
        self._record, self._starter = run.tmux.read(), SupervisorStarter(run)

    def _start_server(self) -> TmuxRecord:
        server = TmuxServer("-L", f"rlaunch-{self._manifest.id}", "-f", os.devnull)
        name = tidy_name(self._run.name)  # tmux expands formats in it, and a run from elsewhere may have any name
        session = ["new-session", "-d", "-s", name, "-n", OVERVIEW, "-P"]
        session += ["-F", "#{pid} #{socket_path}", *_dashboard_argv()]
        pid, _, socket = server.call([*_SETUP, session, _wake_on_attach("%0")])[0].partition(" ")
        record = TmuxRecord(socket, Identity.of(int(pid)))
        self._run.tmux.write(record)
        return record

    def start(self, names: list[str]) -> dict[str, Identity]:
        is_new = self._record is None
        self._record = self._record or self._start_server()
        server = TmuxServer("-S", self._record.socket)
        existing = [] if is_new else server.panes()
        old_panes, sizes = by_name(existing), Counter(pane.window for pane in existing)
        commands = []
        for name in names:
            old = old_panes.get(name)
            place = f"{SESSION}:{old.window_index if old and sizes[old.window] == 1 else ''}"
            window = ["new-window", "-d", "-k", "-t", place, "-n", name, "-P", "-F", _PANE_FORMAT]
            commands.append([*window, *marked(name, _PANE_HOLDER)])
        panes = [Pane(*line.split()) for line in server.call(commands)]
        for name in old_panes.keys() & names:
            server.attempt(["kill-pane", "-t", old_panes[name].id])  # unless it went with its window
        return self._starter.start(dict(zip(names, panes, strict=True)))

    def was_closed(self) -> bool:
        return self._record is not None and not self._record.server.is_alive()

    def close(self) -> None:
        if self._record:
            close_tmux(self._record)


def close_windows(record: TmuxRecord, names: list[str]) -> None:
    """Close these processes' panes, wherever they are."""
    server = TmuxServer("-S", record.socket)
    for pane in server.panes():
        if pane.name in names:
            server.attempt(["kill-pane", "-t", pane.id])


def _users_keys() -> str:
    """Only the keys from the user's configuration: its plugins might restore or overwrite saved sessions."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [path for path in (Path.home() / ".tmux.conf", folder / "tmux/tmux.conf") if path.is_file()]
    lines = (line for path in files for line in path.read_text(errors="replace").replace("\\\n", "").splitlines())
    return "".join(f"{line}\n" for line in lines if _KEY_SETTING.match(line) and not line.rstrip().endswith("{"))


def _reopen_dashboard(server: TmuxServer, order: list[str]) -> None:
    server.separate(order, order)  # those that stood beside it
    window = ["new-window", "-d", "-t", f"{SESSION}:", "-n", OVERVIEW, "-P", "-F", "#{pane_id}", *_dashboard_argv()]
    server.call([_wake_on_attach(server.call([window])[0])])


def prepare_attach(run: RunDir, record: TmuxRecord, process: str | None) -> list[str]:
    """Show the dashboard, or the process in a window of its own, and give the command that attaches."""
    server, order = TmuxServer("-S", record.socket), [OVERVIEW, *(member.name for member in run.manifest().members)]
    try:
        if OVERVIEW not in by_name(server.panes()):
            _reopen_dashboard(server, order)
        if process:
            server.separate([process], order, select=True)
        if pane := by_name(server.panes()).get(process or OVERVIEW):
            server.attempt(["select-window", "-t", pane.id], ["select-pane", "-t", pane.id])
    except BackendError as error:
        raise RunError(f"Cannot attach: {error}. `rlaunch logs -f` shows the output.") from None
    server.attempt(*_HELP_LINE)  # a second status line needs tmux 2.9
    if keys := _users_keys():
        run.tmux_keys.write_text(keys)
        server.attempt(["source-file", "-q", re.sub(r"([*?\[\\])", r"\\\1", str(run.tmux_keys))])
    return ["tmux", "-S", record.socket, "attach-session"]

"""The `tmux` mode: a server for each run, with a window for each process.

A server of its own has no stale environment, no user's options and no neighbour to harm. Panes are started
from argument lists, never through a shell, and hold none of the user's text.
"""

import os
import re
import shutil
from pathlib import Path

import libtmux
from libtmux.exc import LibTmuxException

from rlaunch.common.errors import RunError
from rlaunch.launch.supervision.backend import BackendError
from rlaunch.launch.supervision.clearing import close_tmux
from rlaunch.launch.supervision.keeper_start import own_module_argv
from rlaunch.launch.supervision.supervisor import fork_supervisor
from rlaunch.launch.supervision.terminal import Pane
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import Manifest, TmuxRecord
from rlaunch.runs.rundir import RunDir

OVERVIEW = "overview"
MAX_CHAIN_BYTES = 12_000  # tmux refuses a command line of more than 16 KiB
# It only keeps the pane open. The supervisor uses the pane's terminal from outside.
_PANE_HOLDER = [shutil.which("sleep", path=os.defpath) or "sleep", str(2**31 - 1)]
_PANE_FORMAT = "#{pane_tty} #{default-terminal}"
_HELP = " Shift+Left/Right: move | #{prefix} w: list | F12 or #{prefix} d: detach (run goes on)"
_SETUP = [
    ["set", "-g", "allow-rename", "off"],
    ["set", "-g", "history-limit", "5000"],
    ["set", "-g", "mouse", "on"],
    ["set", "-g", "status-right", ""],
    ["set", "-g", "status-left-length", "30"],
    ["set", "-g", "status", "2"],
    ["set", "-g", "status-format[1]", _HELP],
    # These need no prefix, so they also work inside the user's own tmux.
    ["bind", "-n", "S-Left", "previous-window"],
    ["bind", "-n", "S-Right", "next-window"],
    ["bind", "-n", "F12", "detach-client"],
]
_KEY_SETTING = re.compile(r"\s*((un)?bind(-key)?\s|set\S*(\s+-\w+)*\s+(prefix2?|mode-keys|mouse)\s)")


def _call(server: libtmux.Server, commands: list[list[str]]) -> list[str]:
    """Run commands in as few calls as tmux allows: a call costs more than a window does."""
    chains: list[list[str]] = [[]]
    for command in commands:
        if sum(len(os.fsencode(word)) + 1 for word in chains[-1] + command) > MAX_CHAIN_BYTES:
            chains.append([])
        chains[-1] += [*(re.sub(";$", r"\;", word) for word in command), ";"]
    output = []
    for chain in chains:
        try:
            answer = server.cmd(*chain[:-1])
        except LibTmuxException as error:
            raise BackendError(f"tmux could not be run: {error}") from None
        if answer.returncode or answer.stderr:
            raise BackendError(f"tmux said: {' '.join(answer.stderr)}")
        output += answer.stdout
    return output


def _windows(server: libtmux.Server) -> dict[str, str]:
    """Window ids by name. A name as a target would also match longer names."""
    lines = _call(server, [["list-windows", "-a", "-F", "#{window_id} #{window_name}"]])
    return {name: window for window, _, name in (line.partition(" ") for line in lines)}


class TmuxBackend:
    def __init__(self, run: RunDir, manifest: Manifest) -> None:
        self._run, self._manifest = run, manifest
        self._record = run.tmux.read()

    def _start_server(self) -> TmuxRecord:
        server = libtmux.Server(socket_name=f"rlaunch-{self._manifest.id}", config_file=os.devnull)
        session = ["new-session", "-d", "-s", self._manifest.name, "-n", OVERVIEW, "-P"]
        session += ["-F", "#{pid} #{socket_path}", *own_module_argv("rlaunch.cli.views.overview")]
        pid, _, socket = _call(server, [*_SETUP, session])[0].partition(" ")
        record = TmuxRecord(socket, Identity.of(int(pid)))
        self._run.tmux.write(record)
        return record

    def start(self, names: list[str]) -> dict[str, Identity]:
        is_new = self._record is None
        self._record = self._record or self._start_server()
        server = libtmux.Server(socket_path=self._record.socket)
        windows = {} if is_new else _windows(server)
        commands = []
        for name in names:
            place = ["-k", "-t", windows[name]] if name in windows else ["-t", "$0:"]
            commands.append(["new-window", "-d", *place, "-n", name, "-P", "-F", _PANE_FORMAT, *_PANE_HOLDER])
        panes = (Pane(*line.split()) for line in _call(server, commands))
        return {name: fork_supervisor(self._run, name, pane) for name, pane in zip(names, panes, strict=True)}

    def was_closed(self) -> bool:
        return self._record is not None and not self._record.server.is_alive()

    def close(self) -> None:
        if self._record:
            close_tmux(self._record)


def close_windows(record: TmuxRecord, names: list[str]) -> None:
    server = libtmux.Server(socket_path=record.socket)
    windows = _windows(server)
    for name in windows.keys() & names:
        server.cmd("kill-window", "-t", windows[name])


def _users_keys() -> str:
    """Only the keys from the user's configuration: its plugins might restore or overwrite saved sessions."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [path for path in (Path.home() / ".tmux.conf", folder / "tmux/tmux.conf") if path.is_file()]
    lines = (line for path in files for line in path.read_text(errors="replace").replace("\\\n", "").splitlines())
    return "".join(f"{line}\n" for line in lines if _KEY_SETTING.match(line) and not line.rstrip().endswith("{"))


def prepare_attach(run: RunDir, record: TmuxRecord, process: str | None) -> list[str]:
    """Show the process's window or the overview, and give the command that attaches."""
    server = libtmux.Server(socket_path=record.socket)
    try:
        if window := _windows(server).get(process or OVERVIEW):
            server.cmd("select-window", "-t", window)
    except BackendError as error:
        raise RunError(f"Cannot attach: {error}. `rlaunch logs -f` shows the output.") from None
    if keys := _users_keys():
        run.tmux_keys.write_text(keys)
        server.cmd("source-file", "-q", re.sub(r"([*?\[\\])", r"\\\1", str(run.tmux_keys)))
    return ["tmux", "-S", record.socket, "attach-session"]

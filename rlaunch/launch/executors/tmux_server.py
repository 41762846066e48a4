"""Talking to a run's tmux server. Every command here works in tmux 2.7."""

import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable
from itertools import chain, count
from typing import NamedTuple

from rlaunch.keeper.pool import PaneError as BackendError

OVERVIEW = "overview"  # the dashboard's pane and window. No process may have this name
SESSION = "$0"
MAX_CHAIN_BYTES = 12_000  # tmux refuses a command line of more than 16 KiB
# A pane is known by its start command. Its window changes as it moves, and any program can change its title.
_PANE_MARK = "RLAUNCH_PANE"
_PANE_FIELDS = ("pane_id", "pane_pid", "pane_active", "window_id", "window_index", "window_name", "pane_start_command")

Command = list[str]


class TmuxPane(NamedTuple):
    id: str
    pid: str
    is_active: bool
    window: str
    window_index: int
    name: str | None  # None for one that the user opened


def system_tool(name: str) -> str:
    return shutil.which(name, path=os.defpath) or name


def marked(name: str, argv: list[str]) -> list[str]:
    """`argv` as the start command of the pane called `name`."""
    return [system_tool("env"), f"{_PANE_MARK}={name}", *argv]


def _parse_pane(line: str) -> TmuxPane:
    pane, pid, active, window, index, window_name, command = line.split("\t", len(_PANE_FIELDS) - 1)
    mark = re.search(rf"{_PANE_MARK}=([\w-]+)", command)
    name = mark[1] if mark else window_name if command else None  # rlaunch 0.1 named only the window
    return TmuxPane(pane, pid, active == "1", window, int(index), name)


class TmuxServer:
    def __init__(self, *options: str) -> None:
        """`options` say which server, such as `-S SOCKET`."""
        self._options = options

    def call(self, commands: Iterable[Command]) -> list[str]:
        """Run commands in as few calls as tmux allows: a call costs more than a window does."""
        chains: list[list[str]] = []
        for command in commands:
            if not chains or sum(len(os.fsencode(word)) + 1 for word in chains[-1] + command) > MAX_CHAIN_BYTES:
                chains.append([])
            chains[-1] += [*(re.sub(";$", r"\;", word) for word in command), ";"]
        output = []
        for words in chains:
            try:
                argv = ["tmux", "-u", *self._options, *words[:-1]]
                answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
            except OSError as error:
                raise BackendError(f"tmux could not be run: {error}") from None
            if answer.returncode or answer.stderr:
                raise BackendError(f"tmux said: {' '.join(os.fsdecode(answer.stderr).split())}")
            output += os.fsdecode(answer.stdout).split("\n")[:-1]
        return output

    def attempt(self, *commands: Command) -> bool:
        """For commands that may find a pane gone, or an option unknown. Whether all of them worked."""
        try:
            self.call(commands)
        except BackendError:
            return False
        return True

    def panes(self) -> list[TmuxPane]:
        fields = "\t".join(f"#{{{field}}}" for field in _PANE_FIELDS)
        lines = self.call([["list-panes", "-s", "-t", SESSION, "-F", fields]])
        return [_parse_pane(line) for line in lines if line.count("\t") >= len(_PANE_FIELDS) - 1]

    def detach_on_q(self, is_wanted: bool) -> None:
        """In rlaunch's panes. In one that the user opened, q is typed as usual."""
        is_ours = f"#{{m:*{_PANE_MARK}=*,#{{pane_start_command}}}}"
        binding = ["bind", "-n", "q", "if-shell", "-F", is_ours, "detach-client", "send-keys q"]
        self.attempt(binding if is_wanted else ["unbind", "-n", "q"])

    def separate(self, names: Iterable[str], order: list[str], select: bool = False) -> None:
        """Give each of these panes a window of its own, at its place in `order` if that is free."""
        panes, wanted = self.panes(), set(names)
        sizes, taken = Counter(pane.window for pane in panes), {pane.window_index for pane in panes}
        for pane in (pane for pane in panes if pane.name in wanted):
            name = str(pane.name)
            if sizes[pane.window] == 1:
                self.attempt(["rename-window", "-t", pane.id, name])
                continue
            places = chain([order.index(name)] if name in order else [], count(len(order)))
            taken.add(index := next(place for place in places if place not in taken))
            move = ["break-pane", *["-d"] * (not select), "-s", pane.id, "-t", f"{SESSION}:{index}", "-n", name]
            sizes[pane.window] -= self.attempt(move)


def by_name(panes: list[TmuxPane]) -> dict[str, TmuxPane]:
    return {pane.name: pane for pane in panes if pane.name}

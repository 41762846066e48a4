"""Stopping all that a program started, so that each process gets one signal and can save its work.

The signal goes first to the processes that do the work. The others get theirs in turn:

- A shell or a launcher that only waits, when its children have exited. It is paused until then, so that it neither
  passes on a second signal nor goes on to its next command.
- A working process's own children, such as its environments or torchrun's ranks, when it has exited. It may need them
  while it saves, or signal them itself.
- The reader of a pipe, such as `tee`, when the writer has exited. Or the writer's next `print` would fail.
"""

import os
import re
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from rlaunch.keeper import process_tree
from rlaunch.runs.liveness import Identity

SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "csh", "tcsh", "fish"}
# These only wait too, though not in a system call that shows it.
WRAPPERS = {"uv", "uvx", "pixi", "tmux", "screen"}
# A process that computes may take this many times its timeout, and one that writes files may take an hour.
BUSY_PATIENCE = 4
MAX_SAVE_SECONDS = 3600.0
# Logs seldom grow by this much within a timeout.
SAVE_BYTES = 2**20
# For processes that ignore every stop signal, and for any after its last warning.
SHORT_SECONDS = 5.0
# For a reader or an orphan to notice that it is alone, and exit by itself.
FLUSH_SECONDS = 0.5


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _pipe(pid: int, descriptor: int) -> str | None:
    with suppress(OSError):
        if (target := os.readlink(f"/proc/{pid}/fd/{descriptor}")).startswith("pipe:"):
            return target
    return None


class Snapshot:
    """What one process was doing when the stop began. Most of it is known only on Linux."""

    def __init__(self, identity: Identity) -> None:
        self.identity, self.pid, self.parent, self.group = identity, identity.pid, 0, 0
        self.words: list[str] = []
        self.rank: str | None = None
        names = set[str]()
        with suppress(psutil.Error, OSError):
            process = psutil.Process(self.pid)
            self.parent, self.group, self.words = process.ppid(), os.getpgid(self.pid), process.cmdline()
            names = {os.path.basename(process.exe()), process.name()}
            self.rank = process.environ().get("LOCAL_RANK")
        self.is_shell, self.is_wrapper = bool(names & SHELLS), bool(names & WRAPPERS)
        self.reads, self.writes = _pipe(self.pid, 0), {_pipe(self.pid, 1), _pipe(self.pid, 2)} - {None}
        self._status = _read(f"/proc/{self.pid}/status")
        # Idle threads, such as NumPy's, sleep on a futex. Any other may serve the children, and must not be paused.
        calls = {_read(str(thread / "wchan")) for thread in self._threads()}
        calls = {call for call in calls if "futex" not in call}
        self.only_waits = bool(calls) and all("do_wait" in call or "sigsuspend" in call for call in calls)
        self.only_reads = bool(calls) and all(re.search("do_wait|pipe_(read|wait)|poll", call) for call in calls)

    def _threads(self) -> list[Path]:
        try:
            return list(Path(f"/proc/{self.pid}/task").iterdir())
        except OSError:
            return []

    def _has(self, field: str, number: int) -> bool:
        mask = self._status.partition(f"\n{field}:")[2].split()[:1]
        return bool(mask and int(mask[0], 16) >> (number - 1) & 1)

    def catches(self, number: int) -> bool:
        return self._has("SigCgt", number)

    def ignores(self, number: int) -> bool:
        return self._has("SigIgn", number)

    @property
    def is_deaf(self) -> bool:
        return self.ignores(signal.SIGTERM) and (self.is_shell or self.ignores(signal.SIGINT))

    @property
    def needs_interrupt(self) -> bool:
        """Python runs `finally` after SIGINT. SIGTERM ends it on the spot, unless it has a handler."""
        if self.is_shell or self.catches(signal.SIGTERM):
            return False
        return self.catches(signal.SIGINT) or self.ignores(signal.SIGTERM) or not self._status

    @property
    def name(self) -> str:
        """Its script, or else its program."""
        scripts = (word for word in self.words[:4] if word.endswith((".py", ".sh")) and " " not in word)
        return os.path.basename(next(scripts, self.words[0].split(" ")[0] if self.words else "a process"))


class Activity:
    """Whether some processes are computing or uploading, or writing something that looks like a save."""

    def __init__(self, identities: Iterable[Identity]) -> None:
        self.computed_at = self.wrote_at = float("-inf")
        self.saving: dict[int, float] = {}  # when each process last added to a file that it had not had open before
        self.file: str | None = None
        self._totals: dict[Identity, tuple[float, int, int]] = {}
        self._wakings: dict[Identity, int] = {}
        self._sizes: dict[str, int] = {}
        self._written, self._sampled_at = 0, time.monotonic()
        self._logs = {path for identity in identities for path in self._open_files(identity)}

    @staticmethod
    def _open_files(identity: Identity) -> list[str]:
        try:
            files = psutil.Process(identity.pid).open_files()
        except (psutil.Error, OSError):
            return []
        return [file.path for file in files if file.fd > 2 and getattr(file, "mode", "w") in ("w", "r+")]

    def _note_files(self, identity: Identity, now: float) -> None:
        for path in set(self._open_files(identity)) - self._logs:
            with suppress(OSError):
                if (size := os.stat(path).st_size) > self._sizes.get(path, -1):
                    self._sizes[path], self.file = size, path
                    self.saving[identity.pid] = self.wrote_at = now

    def sample(self, identities: Iterable[Identity]) -> None:
        now, cpu_seconds = time.monotonic(), 0.0
        if now - self._sampled_at < FLUSH_SECONDS / 2:
            return
        for identity in identities:
            self._note_files(identity, now)
            with suppress(psutil.Error, OSError):
                process = psutil.Process(identity.pid)
                io = process.io_counters() if hasattr(process, "io_counters") else None
                totals = (sum(process.cpu_times()[:2]), io.write_bytes if io else 0, io.write_chars if io else 0)
                before, self._totals[identity] = self._totals.get(identity, totals), totals
                cpu_seconds += totals[0] - before[0]
                # The first counts whole pages, and the second counts pipes and terminals too.
                self._written += min(totals[1] - before[1], totals[2] - before[2])
                # No counter shows what goes into a socket, but a sender keeps waking up.
                wakings = process.num_ctx_switches().voluntary
                has_woken, self._wakings[identity] = wakings > self._wakings.get(identity, wakings), wakings
                if has_woken and any(link.raddr for link in process.net_connections()):
                    self.computed_at = now
        if cpu_seconds > 0.1 * (now - self._sampled_at):
            self.computed_at = now
        if self._written >= SAVE_BYTES:
            self._written, self.wrote_at = 0, now
        self._sampled_at = now


class OrderlyStop:
    """`find` gives the processes that are left, and `pause` waits. Both are called again and again."""

    def __init__(
        self,
        find: Callable[[], list[Identity]],
        timeout: float,
        stop_signal: str | None = None,
        pause: Callable[[float], object] = time.sleep,
    ) -> None:
        self._find, self._timeout, self._stop_signal, self._pause = find, timeout, stop_signal, pause
        self._members: dict[int, Snapshot] = {}
        self._children: dict[int, list[Snapshot]] = defaultdict(list)
        self._alive: set[int] = set()
        self._sent: dict[int, int] = {}
        self._needed_at: dict[int, float] = {}
        self._began = self._signalled_at = time.monotonic()
        self._activity, self._head_start = Activity([]), timeout / 3

    def _survey(self, may_pause: bool) -> None:
        """A shell may start its next command just before it is paused, so ask again until nothing is new."""
        for _ in range(3):
            new = [Snapshot(identity) for identity in self._find() if identity.pid not in self._members]
            for member in new:
                self._members[member.pid] = member
                self._children[member.parent].append(member)
            waiting = [member for member in new if may_pause and (member.is_shell or member.only_waits)]
            for member in waiting:
                member.identity.signal(signal.SIGSTOP)
            if not waiting:
                break
        self._activity = Activity(member.identity for member in self._members.values())

    def _awaited_by(self, parent: Snapshot) -> list[Snapshot]:
        """The children that are signalled before `parent`."""
        children = self._children[parent.pid]
        if parent.is_shell or parent.is_wrapper:
            return children
        # It may have helpers too, which Ctrl-C in a terminal would spare.
        in_front = [one for one in children if one.group == parent.group and not one.ignores(signal.SIGINT)]
        if parent.only_waits:
            return in_front or children
        # It captures their output, as `conda run` does, and so must not be paused.
        return [one for one in in_front if parent.only_reads and one.writes - parent.writes and not one.reads]

    def _reads_a_pipeline(self, member: Snapshot) -> bool:
        """Whether a shell has connected its input to a process that still lives."""
        parent = self._members.get(member.parent)
        if member.reads is None or (parent and not parent.is_shell and member.reads not in parent.writes):
            return False
        return any(member.reads in self._members[pid].writes for pid in self._alive)

    def _waits_for_children(self, member: Snapshot) -> bool:
        def is_at_work(child: Snapshot) -> bool:
            listens = child.pid in self._alive and not child.is_deaf and not self._reads_a_pipeline(child)
            return listens or self._waits_for_children(child)

        return any(map(is_at_work, self._awaited_by(member)))

    def _is_left_to_an_ancestor(self, member: Snapshot, now: float) -> bool:
        # An ancestor that does nothing may be waiting for the Ctrl-C that a terminal sends to its whole group.
        has_idled = now - max(self._began, self._activity.wrote_at) > self._head_start
        child = member
        while parent := self._members.get(child.parent):
            if child not in self._awaited_by(parent):
                if parent.pid in self._alive and not (has_idled and child.group == parent.group):
                    return True
                # A launcher may have passed the signal on before it exited.
                is_launched = child.name.endswith((".py", ".sh")) and child.words != parent.words
                is_saving = now - self._activity.saving.get(member.pid, float("-inf")) < SHORT_SECONDS
                if is_saving or (is_launched and now - self._began < self._head_start):
                    return True
            child = parent
        return False

    def _signal_for(self, member: Snapshot) -> int:
        wants_interrupt = member.needs_interrupt
        # A launcher such as torchrun catches both signals, and passes on the one that it gets.
        children = [child for child in self._children[member.pid] if child.pid in self._alive]
        ranks = [child for child in children if child.rank and child.rank != member.rank]
        if not ranks and len(children) > 1 and all(child.group != member.group for child in children):
            ranks = children
        if ranks and not member.is_shell:
            wants_interrupt |= any(not rank.catches(signal.SIGTERM) for rank in ranks if not rank.is_deaf)
        if self._stop_signal:
            wants_interrupt = self._stop_signal == "INT"
        # A shell starts its background jobs with SIGINT ignored.
        return signal.SIGINT if wants_interrupt and not member.ignores(signal.SIGINT) else signal.SIGTERM

    def _signal_in_turn(self, now: float) -> None:
        for pid in sorted(self._alive - self._sent.keys()):
            member = self._members[pid]
            if self._reads_a_pipeline(member) or self._is_left_to_an_ancestor(member, now):
                self._needed_at[pid] = now
            is_needed = now - self._needed_at.get(pid, float("-inf")) < FLUSH_SECONDS
            if not is_needed and not self._waits_for_children(member):
                self._sent[pid], self._signalled_at = self._signal_for(member), now
                member.identity.signal(self._sent[pid], signal.SIGCONT)

    def _is_overdue(self, left: list[Identity], now: float) -> bool:
        idle = now - max(self._signalled_at, self._activity.wrote_at)
        if all(one.pid in self._alive and self._members[one.pid].is_deaf for one in left):
            return idle > min(self._timeout, 2 * SHORT_SECONDS)
        is_busy = now - self._activity.computed_at < self._timeout
        return idle > self._timeout * (BUSY_PATIENCE if is_busy else 1)

    def _warn_once_more(self, left: list[Identity]) -> bool:
        """A library such as SDL may have swallowed SIGTERM. SIGINT can do no harm that SIGKILL would not."""
        unwarned = [identity for identity in left if self._sent.get(identity.pid) != signal.SIGINT]
        for identity in unwarned:
            member = self._members.get(identity.pid) or Snapshot(identity)
            identity.signal(signal.SIGINT if identity.pid in self._sent else self._signal_for(member), signal.SIGCONT)
            self._sent[identity.pid] = signal.SIGINT
        self._signalled_at, self._timeout = time.monotonic(), min(self._timeout, SHORT_SECONDS)
        return bool(unwarned)

    def _describe(self, left: list[Identity], now: float) -> str:
        if now - self._activity.wrote_at < SHORT_SECONDS:
            return f"is writing {self._activity.file or 'files'}"
        return f"waits for {Snapshot(left[-1]).name} (pid {left[-1].pid}) to exit"

    def run(
        self,
        limit: Callable[[], float | None] = lambda: None,
        report: Callable[[str], object] = lambda _: None,
        is_signalled: bool = False,
    ) -> float | None:
        """Returns the seconds after which force was needed, if it was.

        What the processes start meanwhile, such as an upload, may finish too. `limit` gives the seconds that the user
        allows, once there are any. With `is_signalled`, someone else has sent each process its signal.
        """
        self._survey(may_pause=not is_signalled)
        self._sent = dict.fromkeys(self._members, signal.SIGTERM) if is_signalled else {}
        forced_after, allowed, allowed_at, next_report = None, None, 0.0, self._began + 1
        while left := self._find():
            now = time.monotonic()
            self._alive = {one.pid for one in left if (it := self._members.get(one.pid)) and it.identity == one}
            if (latest := limit()) != allowed:
                allowed, allowed_at, self._head_start = latest, now, min(self._timeout, latest or 0) / 3
            if allowed is not None and now - allowed_at >= allowed:
                forced_after = allowed
                break
            self._activity.sample(left)
            self._signal_in_turn(now)
            is_too_long = now - self._began > max(MAX_SAVE_SECONDS, BUSY_PATIENCE * self._timeout)
            if allowed is None and (is_too_long or self._is_overdue(left, now)):
                if forced_after is not None:
                    break
                forced_after = int(now - self._began) or self._timeout
                if not self._warn_once_more(left):
                    break
            if now >= next_report:
                next_report = now + 1
                report(self._describe(left, now))
            while (pause := now + min(0.02 + (now - self._began) / 10, 0.2) - time.monotonic()) > 0:
                self._pause(pause)
        if left:
            process_tree.sweep(self._find, 0, self._pause)
        return forced_after

"""How one start of a program is doing: whether it is ready, whether it makes progress, and whether it is over."""

import os
import signal
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil

from rlaunch.keeper import process_tree
from rlaunch.keeper.stopping import Snapshot
from rlaunch.keeper.terminal import Terminal
from rlaunch.machine.ports import has_listener
from rlaunch.runs.liveness import Identity, Stillness, last_beat
from rlaunch.runs.records import Health, Process, Readiness
from rlaunch.runs.rundir import RunDir

# With no condition to wait for, a program is ready once its imports are likely over:
# it and all that it started have been asleep for a moment, or it has kept busy for some seconds without dying.
SETTLED_ASLEEP_SECONDS = 0.02
SETTLED_BUSY_SECONDS = 5.0
READY_CHECK_SECONDS = 60
MIN_HEALTH_CHECK_SECONDS = 5
# What a script starts beside its trainers. These never end by themselves.
SERVICES = {
    "Xvfb", "Xorg", "dbus-daemon", "dbus-launch", "ssh-agent", "gpg-agent", "tensorboard", "tensorboard.main",
    "redis-server", "wandb-core", "nvidia-smi", "htop", "top", "nvtop", "watch", "tail", "tee", "tmux", "tmux:",
    "screen", "SCREEN",
}  # fmt: skip
# Another native program, or a leaked worker, is taken for such a service once it has used no CPU for this long.
IDLE_SERVICE_SECONDS = 600
# A shell in a new tmux pane needs a moment to read its start-up files and the keys that were sent to it.
IDLE_SHELL_SECONDS = 3

Find = Callable[[], list[Identity]]


def _cpu_seconds(identities: list[Identity]) -> float:
    total = 0.0
    for identity in identities:
        with suppress(psutil.Error):
            total += sum(psutil.Process(identity.pid).cpu_times()[:4])
    return total


class Check:
    """An HTTP request and a command, tried again and again in a child, since the supervisor must never block."""

    def __init__(self, process: Process, wanted: Readiness | Health, every: float, timeout: float) -> None:
        self._process, self._wanted, self._every, self._timeout = process, wanted, every, timeout
        self.pid: int | None = None
        self.has_passed, self.failures, self._due = False, 0, 0.0

    def __str__(self) -> str:
        http, command = self._wanted.http, self._wanted.command
        return " and ".join([f"answer at {http}"] * bool(http) + [f"pass `{' '.join(command or ())}`"] * bool(command))

    def _try(self) -> None:
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nothing, stream)
        signal.set_wakeup_fd(-1)
        process_tree.close_inherited_files()
        signal.setitimer(signal.ITIMER_REAL, self._timeout)  # it ends a command too
        if self._wanted.http:
            # A cluster's proxy cannot reach a server on this machine.
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self._wanted.http).close()
        if self._wanted.command:
            os.chdir(self._process.cwd)
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            os.execvpe(self._wanted.command[0], self._wanted.command, self._process.env)

    def poll(self, exits: Mapping[int, int]) -> None:
        if self.pid and self.pid in exits:
            passed = exits[self.pid] == 0
            self.has_passed, self.failures = self.has_passed or passed, 0 if passed else self.failures + 1
            self._due = time.monotonic() + self._every
            self.cancel()
        if self.pid is None and time.monotonic() >= self._due:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    self._try()
                    os._exit(0)
                finally:
                    os._exit(1)

    def cancel(self) -> None:
        if self.pid:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self.pid = None


class Probe:
    def __init__(self, run: RunDir, process: Process, terminal: Terminal, find: Find) -> None:
        self._run, self._process, self._terminal, self._find = run, process, terminal, find
        self._started = time.monotonic()
        self._asleep, self._idle = Stillness(), Stillness()
        self.is_ready = False
        ready = process.ready
        self.check = Check(process, ready, 0.25, READY_CHECK_SECONDS) if ready.http or ready.command else None

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    @property
    def failed_checks(self) -> int:
        """In a row, since it became ready."""
        return self.check.failures if self.is_ready and self.check else 0

    def _has_settled(self) -> bool:
        try:
            family = [psutil.Process(identity.pid) for identity in self._find()]
            sleeps = family and all(member.status() == psutil.STATUS_SLEEPING for member in family)
            asleep_for = self._asleep.observe([(it.pid, it.cpu_times()) for it in family] if sleeps else object())
        except psutil.Error:
            return False
        return asleep_for >= SETTLED_ASLEEP_SECONDS or self.age >= SETTLED_BUSY_SECONDS

    def unmet_conditions(self) -> list[str]:
        ready, process = self._process.ready, self._process
        conditions = {}
        if ready.port:
            conditions[f"listen on port {ready.port}"] = has_listener(ready.port)
        if ready.output:
            conditions[f"print '{ready.output}'"] = self._terminal.saw_awaited_output
        if ready.file:
            conditions[f"make {ready.file}"] = os.path.exists(os.path.join(process.cwd, ready.file))
        if self.check:
            conditions[str(self.check)] = self.check.has_passed
        if ready.heartbeat:
            conditions["begin its work"] = self._run.heartbeat(process.name).path.exists()
        if ready.exit:
            conditions["exit"] = False
        if not conditions:
            conditions["settle"] = process.full_screen or self._has_settled()
        return [condition for condition, met in conditions.items() if not met]

    def update(self, exits: Mapping[int, int]) -> None:
        """`exits` has the codes of the supervisor's children that have ended since the last call."""
        if self.check:
            self.check.poll(exits)
        if not self.is_ready and not self.unmet_conditions():
            self.close()
            health, self.is_ready = self._process.health, True
            timeout = max(health.every if health else 0, MIN_HEALTH_CHECK_SECONDS)
            self.check = Check(self._process, health, health.every, timeout) if health else None

    def excuse(self) -> None:
        """It has a good reason to stand still."""
        self._idle.observe(object())
        if self.check:
            self.check.failures = 0

    def idle_seconds(self) -> float:
        """Time without progress. Using the CPU is progress until the program is ready."""
        if not self.is_ready:
            return self._idle.observe(_cpu_seconds(self._find()))
        report = self._run.heartbeat(self._process.name) if self._process.ready.heartbeat else self._run.progress
        return self._idle.observe(last_beat(report.path))

    def close(self) -> None:
        if self.check:
            self.check.cancel()


class Background:
    """What a launch script left running when it exited with 0. Its trainers are the run."""

    def __init__(self, find: Find, argv: list[str]) -> None:
        self._argv = argv
        self._find, self._began, self._idle, self._empty = find, time.monotonic(), Stillness(), Stillness()
        self._known: dict[int, Snapshot] = {}
        self.trainers: list[Snapshot] = []
        self.crash: tuple[str, int] | None = None

    def goes_on(self, exits: Mapping[int, int]) -> bool:
        for pid in exits.keys() & self._known.keys():
            # Just before it exits, a script may well kill its own helpers.
            was_killed = not 0 <= exits[pid] < 128 and time.monotonic() - self._began < 1
            if exits[pid] and not was_killed:
                self.crash = self.crash or (self._known[pid].name, exits[pid])
        left = {identity.pid: Snapshot(identity) for identity in self._find()}
        services = {pid for pid, one in left.items() if self._is_service(one)}
        # A terminal multiplexer's children may be trainers. Another service's are part of it.
        parts = {pid for pid, one in left.items() if one.parent in services and not left[one.parent].is_wrapper}
        self._known = {pid: one for pid, one in left.items() if pid not in services | parts}
        self.trainers = sorted((it for it in self._known.values() if not it.is_shell), key=lambda it: it.is_wrapper)
        cpu = _cpu_seconds([one.identity for one in self._known.values()])
        if self.trainers:
            self._empty.observe(object())
            return self._idle.observe(cpu) < IDLE_SERVICE_SECONDS or any(map(self._may_be_waiting, self.trainers))
        # A pane that has not reached its command yet still looks like tmux.
        may_start_one = bool(self._known) or any(one.is_wrapper for one in left.values())
        return may_start_one and self._empty.observe(cpu) < IDLE_SHELL_SECONDS

    def _may_be_waiting(self, one: Snapshot) -> bool:
        """A script may sleep, or wait for a peer, for any time."""
        is_worker = one.words == self._argv or "multiprocessing" in " ".join(one.words)
        return not is_worker and (one.name.startswith(("python", "sleep")) or one.name.endswith(".py"))

    @staticmethod
    def _is_service(one: Snapshot) -> bool:
        names = [os.path.basename(word).partition(" ")[0] for word in one.words[:3]]
        is_python = bool(names) and names[0].startswith("python")
        programs = names[:1] + ([name for name in names[1:] if not name.startswith("-")][:1] if is_python else [])
        return not SERVICES.isdisjoint(programs)

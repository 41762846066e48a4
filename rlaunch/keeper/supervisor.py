"""Runs one program: in order, in its own terminal, again when it dies, and leaving nothing behind."""

import os
import resource
import signal
import subprocess
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rlaunch.keeper import process_tree
from rlaunch.keeper.anchor import Anchor
from rlaunch.keeper.forking import BecameProgram, Fork, fork_program
from rlaunch.keeper.keeper_start import KeeperCommand, KeeperGuard
from rlaunch.keeper.liveness import modified, touch
from rlaunch.keeper.readiness import ReadinessProbe
from rlaunch.keeper.stopping import OrderlyStop
from rlaunch.keeper.terminal import Pane, Terminal
from rlaunch.machine.gpus import MASK
from rlaunch.runs.files import try_lock
from rlaunch.runs.identity import Identity
from rlaunch.runs.logs import last_error
from rlaunch.runs.marks import RUN_MARK
from rlaunch.runs.records import END_STATES, Process, ProcessRecord, ProcessState
from rlaunch.runs.rundir import RunDir

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
# A stalled program is shown as such at its timeout, and restarted at this multiple of it.
STALL_PATIENCE = 1.5
# Being killed from outside says less about a program than a crash does.
KILL_STRIKE = 0.25
_KILL_CODES = {code for s in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT) for code in (-s, 128 + s)}

Child = subprocess.Popen[bytes] | Fork


class Ending(NamedTuple):
    cause: str
    failed: bool = True
    strike: float = 1.0


class Placement(NamedTuple):
    """A process as it is to run on one node of a Slurm job."""

    node: str
    process: Process


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


class Supervisor:
    def __init__(self, run: RunDir, process: Process, node: str | None, loaders_keeper: KeeperCommand | None) -> None:
        """With `loaders_keeper`, this is a fork of a loader: it has the program's environment and imports."""
        self.run, self.process, self._parent = run, process, os.getppid()
        self._is_loaded = loaders_keeper is not None
        self.terminal = Terminal(run, process)
        self.record = run.record(process.name).read() or ProcessRecord(Identity.own())
        self.record.supervisor = Identity.own()
        self.record.node, self.record.gpu_mask = node, process.env.get(MASK)
        self._keeper = None if node else KeeperGuard(run, loaders_keeper or KeeperCommand(dict(os.environ)))
        self._stop_signal: int | None = None
        self._next_chores = 0.0
        self._child: Child | None = None
        self._has_children = True
        # A user's script must not die unsaved with its supervisor: the next supervisor stops it in good order.
        self._outlives_supervisor = not (process.ready.heartbeat or process.optional)
        self._anchor = Anchor(run)
        self._wake, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._request_stop)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def _request_stop(self, number: int, _frame: object = None) -> None:
        self._stop_signal = self._stop_signal or number

    def _set_state(self, state: ProcessState) -> None:
        self.record.state = state
        with suppress(OSError):  # the keeper reports a full disk
            self.run.record(self.process.name).write(self.record)

    def _pause(self, seconds: float) -> None:
        """Every wait goes through here, so that output flows and the pulse never stops."""
        self.terminal.pump(seconds, self._wake)
        if self.terminal.pane_was_closed:
            self._request_stop(signal.SIGHUP)
        codes, self._has_children = process_tree.reap()
        if self._child and self._child.pid in codes:
            self._child.returncode = codes[self._child.pid]
        if time.monotonic() >= self._next_chores:
            self._next_chores = time.monotonic() + 1
            touch(self.run.pulse(self.process.name))
            self.terminal.resize()
            # On a cluster, a process must not outlive its node's agent: it may be started elsewhere.
            if self._is_dismissed() or (self.record.node and os.getppid() != self._parent):
                self._request_stop(signal.SIGTERM)
            elif self._keeper and not self._stop_signal:
                self._keeper.check()

    def _is_dismissed(self) -> bool:
        """The run is over, or this process was scaled away, or the run's folder was deleted."""
        self._anchor.hold()
        return self.run.outcome.exists() or not self.run.spec(self.process.name).exists()

    def _wait_for_others(self) -> None:
        for name in self.process.after:
            self.terminal.say(f"waiting for {name} to be ready")
            while not self._stop_signal:
                other = self.run.record(name).read()
                if (other and other.was_ready) or not self.run.spec(name).exists():
                    break
                if (
                    other
                    and other.state == "failed"
                    and ((spec := self.run.spec(name).require()).optional or spec.independent)
                ):
                    break
                self._pause(0.1)

    def _prepare_child(self) -> None:
        Terminal.take_foreground()
        if self._outlives_supervisor:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        if self.process.cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self.process.cores)

    def _spawn(self) -> Child:
        env, device = dict(self.process.env), self.terminal.device
        if self.terminal.has_pane:
            env["TERM"] = os.environ.get("TERM", "screen")  # the caller's describes another terminal
        self.run.heartbeat(self.process.name).remove()
        self.terminal.reset()
        if self._is_loaded:
            return fork_program(self.process, device, self._prepare_child)
        return subprocess.Popen(
            self.process.argv, env=env, cwd=self.process.cwd, stdin=device, stdout=device, stderr=device,
            preexec_fn=self._prepare_child, pass_fds=[self.terminal.lifeline] * self._outlives_supervisor,
        )  # fmt: skip

    def _abort(self, program: Identity) -> None:
        """With PYTHONFAULTHANDLER set, SIGABRT makes Python print every thread's stack."""
        with suppress(OSError, AttributeError):
            resource.prlimit(program.pid, resource.RLIMIT_CORE, (0, 0))
        program.signal(signal.SIGABRT, signal.SIGCONT)
        process_tree.wait_until_gone([program], 3, self._pause)

    def _watch(self, child: Child, program: Identity) -> Ending | None:
        """Until the program exits or we are told to stop; an `Ending` if we must end it ourselves."""
        probe = ReadinessProbe(self.run, self.process, self.terminal, child.pid)
        timeout, next_check = self.process.stall_timeout or float("inf"), 0.0
        while child.returncode is None and not self._stop_signal:
            interval = 0.01 + min(probe.age / 15, 0.2) if self.record.state == "starting" else 0.5
            self._pause(interval)
            if probe.age < next_check or child.returncode is not None:
                continue
            next_check = probe.age + interval / 2
            ready, debugging = probe.is_ready(), self.terminal.is_at_debugger_prompt
            idle = probe.idle_seconds() if self.process.stall_timeout else 0
            state: ProcessState = "running" if ready else "starting"
            state = "debugging" if debugging else "stalled" if idle > timeout else state
            if state != self.record.state:
                self.record.was_ready |= ready
                self._set_state(state)
            if ready and not debugging and probe.age - idle > self.process.healthy_after:
                self.record.strikes = 0
            if idle > timeout * STALL_PATIENCE:
                self.terminal.say(f"no progress for {idle:.0f} s. Its stack follows.")
                self._abort(program)
                return Ending(f"made no progress for {idle:.0f} s")
            if not ready and not debugging and probe.age > (self.process.ready.timeout or float("inf")):
                unmet = " and ".join(probe.unmet_conditions())
                return Ending(f"did not {unmet} within {self.process.ready.timeout:g} s (ready.timeout)")
        return None

    def _find_programs(self) -> list[Identity]:
        run_id = self.process.env[RUN_MARK]
        return process_tree.find_programs(run_id, self.process.name, [self.record.program], os.getpid())

    def _find_own_children(self) -> list[Identity]:
        """Orphans come to us, so where we have no child, nothing is left."""
        self._pause(0)
        return self._find_programs() if self._has_children or not process_tree.ADOPTS_ORPHANS else []

    def _stop_all(self, found: list[Identity], find: Callable[[], list[Identity]] | None = None) -> None:
        process, outcome = self.process, self.run.outcome.read()
        stop = OrderlyStop(
            process.stop_signal, bool(outcome and outcome.by_keyboard), process.stop_timeout, self._pause
        )
        if stop.run(found, find or self._find_programs):
            self.record.killed_after = process.stop_timeout
            self.terminal.say(
                f"{process.name} did not stop within {process.stop_timeout:g} s, so it was killed. "
                "For more time to save, raise supervision.stop_timeout."
            )

    def _clear_up(self, child: Child, program: Identity) -> None:
        is_alone = process_tree.child_pids(os.getpid()) == [child.pid] and process_tree.child_pids(child.pid) == []
        self._stop_all([program] if is_alone else self._find_own_children(), self._find_own_children)
        while child.returncode is None:
            self._pause(0.05)
        self.terminal.drain()

    def _run_once(self) -> Ending:
        try:
            self._child = child = self._spawn()
        except (OSError, subprocess.SubprocessError) as error:
            return Ending(f"could not start: {error}. Check its `command` and `cwd`")
        self.record.program = program = Identity.of(child.pid)
        self.record.exit_code = self.record.killed_after = None
        self._set_state("starting")
        ending = self._watch(child, program)
        had_started = self.record.state != "starting"
        self._clear_up(child, program)
        self.record.exit_code = code = child.returncode
        assert code is not None
        was_killed = code in _KILL_CODES and (had_started or self.record.was_ready)
        return ending or Ending(describe_exit(code), code != 0, KILL_STRIKE if was_killed else 1.0)

    def _hand_over(self) -> None:
        """Guard the keeper until it has seen our last record, since no one else may be left to replace it."""
        # The first new pulse may come from a look that began before the record was written.
        pulses = {modified(self.run.keeper.path)}
        while self._keeper and len(pulses) < 3 and not self._stop_signal:
            self._pause(0.1)
            pulses.add(modified(self.run.keeper.path))

    def _goes_on_after(self, ending: Ending) -> bool:
        record, process = self.record, self.process
        if ending.failed:
            record.strikes += ending.strike
            record.cause, record.error_time = ending.cause, time.time()
            record.error = None if process.full_screen else last_error(self.terminal.recent) or None
        else:
            record.was_ready = True
        wanted = process.restart == "always" or (ending.failed and process.restart == "on-failure")
        if wanted and record.strikes > process.max_restarts:
            wanted = False
            record.cause = f"is in a crash loop: after {record.restarts} restarts it {ending.cause}"
        if not wanted:
            self.terminal.say(f"{process.name} {record.cause if ending.failed else ending.cause}")
            self._set_state("failed" if ending.failed else "finished")
            self._hand_over()
            return False
        backoff = min(FIRST_BACKOFF_SECONDS * 2 ** min(max(record.strikes - 1, 0), 10), MAX_BACKOFF_SECONDS)
        self.terminal.say(f"{process.name} {ending.cause}. Restarting in {backoff:.1f} s.")
        self._set_state("restarting")
        deadline = time.monotonic() + backoff
        while not self._stop_signal and time.monotonic() < deadline:
            self._pause(0.1)
        record.restarts += not self._stop_signal
        return True

    def supervise(self) -> None:
        process_tree.adopt_orphans()
        interrupted = self.record.state not in ("waiting", "restarting")
        self._set_state("restarting" if interrupted else self.record.state)
        if self.record.program:
            self._stop_all(self._find_programs())
        if interrupted and not self._goes_on_after(Ending("lost its supervisor", strike=KILL_STRIKE)):
            return
        self._pause(0)
        self._wait_for_others()
        while not self._stop_signal:
            ending = self._run_once()
            if self._stop_signal or self._is_dismissed():
                break
            if not self._goes_on_after(ending):
                return
        # Otherwise someone else stopped us, and the keeper starts a successor, which finds this record.
        if self._is_dismissed():
            self._set_state("stopped")


def _become_supervisor(
    run: RunDir, name: str, pane: Pane | None, placement: Placement | None, loaders_keeper: KeeperCommand | None
) -> None:
    os.setsid()
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the keeper's lock and ports
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"rlaunch:{name}")
    if pane:
        device = os.open(pane.device, os.O_RDWR | os.O_NOCTTY)
        os.dup2(device, 0)
        os.dup2(device, 1)
        os.environ["TERM"] = pane.term
    process, record = run.spec(name).read(), run.record(name).read()
    if process is None or (record and record.state in END_STATES):
        return
    if placement:  # only the node's agent starts supervisors, and a shared file system may have no locks
        Supervisor(run, placement.process, placement.node, None).supervise()
    elif lock := try_lock(run.pulse(name)):
        with lock:
            Supervisor(run, process, None, loaders_keeper).supervise()


def fork_supervisor(
    run: RunDir,
    name: str,
    pane: Pane | None,
    placement: Placement | None = None,
    loaders_keeper: KeeperCommand | None = None,
) -> Identity:
    """A fork of the keeper starts in a millisecond, where a new interpreter takes a hundred."""
    if pid := os.fork():
        return Identity.of(pid)
    try:
        _become_supervisor(run, name, pane, placement, loaders_keeper)
    except BecameProgram:
        raise
    except BaseException:
        with suppress(BaseException):  # whatever happens, a fork must not go on as the keeper
            traceback.print_exc()
    os._exit(0)

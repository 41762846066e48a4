"""Runs one program: in order, in its own terminal, again when it dies or the user asks, and leaving nothing behind."""

import os
import re
import resource
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
import traceback
from contextlib import suppress
from typing import NamedTuple

from setproctitle import setproctitle

from rlaunch.common.errors import UserError
from rlaunch.common.signals import STOP_SIGNALS
from rlaunch.keeper import process_tree
from rlaunch.keeper.guard import FolderGuard, KeeperCommand, KeeperGuard
from rlaunch.keeper.readiness import Background, Find, Probe
from rlaunch.keeper.stopping import OrderlyStop
from rlaunch.keeper.terminal import CTRL_C, ENTER, Pane, Terminal
from rlaunch.launch.snapshot.tracking import note_restart
from rlaunch.machine.gpus import MASK
from rlaunch.runs.files import try_lock
from rlaunch.runs.liveness import RUN_MARK, Identity, beat, beating
from rlaunch.runs.logs import last_error
from rlaunch.runs.records import END_STATES, Process, ProcessRecord, ProcessState, Request
from rlaunch.runs.rundir import RunDir

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
# A stalled program is shown as such at its timeout, and restarted at this multiple of it.
STALL_PATIENCE = 1.5
STALLED_CHECKS, FATAL_CHECKS = 3, 5
# A step that others wait for counts as running after this long, so that `up` need not wait for its end.
LONG_STEP_SECONDS = 5.0
# Being killed from outside says less about a program than a crash does.
KILL_STRIKE = 0.25
_KILL_CODES = {code for number in (signal.SIGKILL, *STOP_SIGNALS) for code in (-number, 128 + number)}
_LOST_PEER = re.compile(r"(Connection\w*|BrokenPipe|EOF)Error|Connection (reset|refused|closed)|Broken pipe")
_EFFECT_OF_A_STOP = re.compile(rf"Interrupt|SystemExit|SignalException|BdbQuit|{_LOST_PEER.pattern}")
_NEW_TMUX_SESSION = re.compile(rb"""\btmux["', ]+(-\w+["', ]+)*new\b""")
HANDLED_SIGNALS = (*STOP_SIGNALS, signal.SIGCHLD)


class Ending(NamedTuple):
    cause: str
    failed: bool = True
    strike: float = 1.0


class Placement(NamedTuple):
    """A process as it is to run on one node of a Slurm job."""

    node: str
    process: Process


class BecameProgram(BaseException):
    """Raised in a fork that is to be the program. It unwinds the supervisor's stack, back to the loader."""

    def __init__(self, process: Process) -> None:
        self.process = process


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def is_pending(run: RunDir, name: str) -> bool:
    """Whether the process's supervisor has yet to carry out what it was last asked."""
    request, record = run.request(name).read(), run.record(name).read()
    return request is not None and (record is None or record.request != request.id)


def _opens_tmux(process: Process) -> bool:
    """Whether its command, or a script that this names, makes a tmux session."""
    texts = [os.fsencode(" ".join(process.argv))]
    for word in " ".join(process.argv).split()[:20] + process.argv[:20]:
        if os.path.isfile(path := os.path.join(process.cwd, word)):
            with suppress(OSError), open(path, "rb") as file:
                texts.append(file.read(2**16))
    return any(map(_NEW_TMUX_SESSION.search, texts))


def set_title(title: str) -> None:
    os.environ["SPT_NOENV"] = "1"  # or the title would overwrite the marks by which processes are found
    setproctitle(title)
    del os.environ["SPT_NOENV"]


class Supervisor:
    """It stays until the run ends, even when its program has, so that the program can be started again."""

    def __init__(self, run: RunDir, process: Process, node: str | None, loaders_keeper: KeeperCommand | None) -> None:
        """With `loaders_keeper`, this is a fork of a loader: it has the program's environment and imports."""
        self.run, self.process, self._parent = run, process, os.getppid()
        self._is_loaded = loaders_keeper is not None
        self.terminal = Terminal(run, process)
        self.record = run.record(process.name).read() or ProcessRecord(Identity.own())
        self.record.supervisor = Identity.own()
        self.record.node, self.record.gpu_mask = node, process.env.get(MASK)
        self._keeper = None if node else KeeperGuard(run, loaders_keeper or KeeperCommand(dict(os.environ)))
        self._folder = FolderGuard(run)
        self._signal: int | None = None
        self._request: Request | None = None
        self._is_started_by_hand = False
        self._born = self._next_chores = self._next_start = time.monotonic()
        # Written by our sitecustomize, for a Python that a shell has started in the background.
        self._crash_report = run.written_files / f"{process.name}.crash"
        self._last_output = b""
        self._sockets: str | None = None
        self._exits: dict[int, int] = {}
        self._child: subprocess.Popen[bytes] | None = None
        # A user's script must not die unsaved with its supervisor: the next supervisor stops it in good order.
        self._is_script = not (process.ready.heartbeat or process.optional)
        self._wake, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, self._leave)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def _leave(self, number: int, _frame: object = None) -> None:
        self._signal = self._signal or number

    @property
    def _is_interrupted(self) -> bool:
        return bool(self._signal or self._request)

    def _save(self, state: ProcessState | None = None) -> None:
        self.record.state = state or self.record.state
        with suppress(OSError):  # the keeper reports a full disk
            self.run.record(self.process.name).write(self.record)

    def _report(self, activity: str | None) -> None:
        if activity != self.record.activity:
            self.record.activity = activity
            self._save()

    def _is_dismissed(self) -> bool:
        """The run is over, or this process was scaled away, or the run's folder was deleted."""
        self._folder.check()
        run = self.run
        return run.outcome.exists() or not (run.spec(self.process.name).exists() and run.manifest_file.exists())

    def _read_request(self) -> None:
        """A key in the pane asks in the same way as `rlaunch restart` and `stop` do."""
        stored = self.run.request(self.process.name)
        if self.terminal.saw_awaited_key:
            self.terminal.saw_awaited_key = False
            with suppress(OSError):
                stored.write(Request(secrets.token_hex(8), "restart" if self.terminal.awaited_key == ENTER else "stop"))
        request = stored.read()
        if request and request.id != self.record.request and request != self._request:
            self._request, self.record.requested = request, time.time()
            self._save()

    def _pause(self, seconds: float) -> None:
        """Every wait goes through here, so that output flows and the heartbeat never stops."""
        self.terminal.pump(seconds, self._wake)
        if self.terminal.pane_was_closed:
            self._leave(signal.SIGHUP)
        self._exits |= process_tree.reap()
        if self._child and self._child.pid in self._exits:
            self._child.returncode = self._exits[self._child.pid]
        if self.terminal.saw_awaited_key or time.monotonic() >= self._next_chores:
            self._next_chores = time.monotonic() + 1
            beat(self.run.supervisor_heartbeat(self.process.name))
            self.terminal.resize()
            self._read_request()
            # On a cluster, a process must not outlive its node runner: it may be started elsewhere.
            if self._is_dismissed() or (self.record.node and os.getppid() != self._parent):
                self._leave(signal.SIGINT)
            if self._keeper:
                self._keeper.check()

    def _find_marked(self) -> list[Identity]:
        run_id = self.process.env[RUN_MARK]
        return process_tree.find_programs(run_id, [self.process.name], [self.record.program], os.getpid())

    def _find(self) -> list[Identity]:
        found = process_tree.own_programs()
        return self._find_marked() if found is None else found

    def _stop(self, find: Find) -> None:
        def limit() -> float | None:
            outcome = self.run.outcome.read()
            return outcome.kill_after if outcome else None

        def report(activity: str) -> None:
            self.terminal.quit_debugger()
            self._report(activity)

        process = self.process
        self.terminal.awaited_key = None  # a second Ctrl-C reaches the program, as it would in a terminal
        stop_signal = "TERM" if process.ready.heartbeat else process.stop_signal
        # Slurm signals every process of a job, and rlaunch itself asks a supervisor with SIGINT.
        is_signalled = self.record.node is not None and self._signal == signal.SIGTERM
        stop = OrderlyStop(find, process.stop_timeout, stop_signal, self._pause)
        self.record.killed_after = seconds = stop.run(limit, report, is_signalled)
        self.record.activity = None
        if seconds is not None:
            advice = " For more time to save, raise supervision.stop_timeout." if limit() is None else ""
            self.terminal.say(f"{process.name} did not stop within {seconds:g} s, so it was killed.{advice}")

    def _await_turn(self) -> None:
        while not self._is_interrupted and time.monotonic() < self._next_start:
            self._pause(0.1)
        for name in self.process.after:
            self.terminal.say(f"waiting for {name} to be ready")
            while not self._is_interrupted:
                other, spec = self.run.record(name).read(), self.run.spec(name).read()
                has_failed = other is not None and other.state == "failed" and not other.held
                is_ready = other is not None and other.was_ready and not is_pending(self.run, name)
                if not spec or is_ready or (has_failed and (spec.optional or spec.independent)):
                    break
                if self._is_started_by_hand:
                    self._report(f"waits for {name} to be ready")
                self._pause(0.1)
        self._report(None)

    def _prepare_child(self) -> None:
        Terminal.take_foreground()
        if self._is_script:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        if self.process.cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self.process.cores)

    def _fork(self) -> int:
        """In the fork, signals stay blocked until the loader has removed our handlers."""
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
        pid = -1
        try:
            pid = os.fork()
        finally:
            if pid:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
        if pid:
            return pid
        for stream in range(3):
            os.dup2(self.terminal.device, stream)
        self._prepare_child()
        raise BecameProgram(self.process)

    def _spawn(self) -> int:
        self.run.heartbeat(self.process.name).remove()
        self.terminal.reset()
        self._exits.clear()
        self._crash_report.unlink(missing_ok=True)
        if self._is_loaded:
            return self._fork()
        env, device = dict(self.process.env), self.terminal.device
        if self.terminal.has_pane:
            env["TERM"] = os.environ.get("TERM", "screen")  # the caller's describes another terminal
        # torchrun would kill its ranks 30 s into their save. When to give up is decided here.
        env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")
        if _opens_tmux(self.process):
            # On the user's own server its trainers would be out of our sight. And if the script started that server,
            # the user's later sessions would end with the run.
            self._sockets = env["TMUX_TMPDIR"] = tempfile.mkdtemp(prefix="rlaunch-", dir="/tmp")
            env.pop("TMUX", None)
            self.terminal.say(f"to see its tmux sessions: TMUX= TMUX_TMPDIR={self._sockets} tmux attach")
        self._child = subprocess.Popen(
            self.process.argv, env=env, cwd=self.process.cwd, stdin=device, stdout=device, stderr=device,
            preexec_fn=self._prepare_child, pass_fds=[self.terminal.lifeline] * self._is_script,
        )  # fmt: skip
        return self._child.pid

    def _abort(self, program: Identity) -> None:
        """With PYTHONFAULTHANDLER set, SIGABRT makes Python print every thread's stack."""
        with suppress(OSError, AttributeError):
            resource.prlimit(program.pid, resource.RLIMIT_CORE, (0, 0))
        program.signal(signal.SIGABRT, signal.SIGCONT)
        process_tree.wait_until_gone([program], 3, self._pause)

    def _check(self, probe: Probe) -> Ending | None:
        """Keep the record's state true. An `Ending` if we must end the program ourselves."""
        process, record, debugging = self.process, self.record, self.terminal.is_at_debugger_prompt
        timeout = process.stall_timeout or float("inf")
        idle = probe.idle_seconds() if process.stall_timeout else 0
        is_stalled = idle > timeout or probe.failed_checks >= STALLED_CHECKS
        # It may be waiting for a process that the user has stopped.
        if debugging or (is_stalled and any(other.held for other in self.run.records().values())):
            probe.excuse()
            idle, is_stalled = 0, False
        is_running = probe.is_ready or (process.ready.exit and probe.age > LONG_STEP_SECONDS)
        state: ProcessState = "running" if is_running else "starting"
        state = "debugging" if debugging else "stalled" if is_stalled else state
        if state != record.state:
            record.was_ready |= probe.is_ready
            self._save(state)
        if probe.is_ready and not debugging and not probe.failed_checks and probe.age - idle > process.healthy_after:
            record.strikes, self._is_started_by_hand = 0, False
        if idle > timeout * STALL_PATIENCE and record.program:
            self.terminal.say(f"no progress for {idle:.0f} s. Its stack follows.")
            self._abort(record.program)
            return Ending(f"made no progress for {idle:.0f} s")
        if probe.failed_checks >= FATAL_CHECKS:
            return Ending(f"did not {probe.check} {probe.failed_checks} times in a row (health)")
        if not probe.is_ready and not debugging and probe.age > (process.ready.timeout or float("inf")):
            unmet = " and ".join(probe.unmet_conditions())
            return Ending(f"did not {unmet} within {process.ready.timeout:g} s (ready.timeout)")
        return None

    def _background_ending(self, background: Background) -> Ending | None:
        if background.crash:
            name, code = background.crash
            return Ending(f"left {name} in the background, which {describe_exit(code)}")
        with suppress(OSError):
            name, _, error = self._crash_report.read_text(errors="replace").partition("\n")
            return Ending(f"ran {name} in the background, which raised {' '.join(error.split())[:200]}")
        return None

    def _watch(self, pid: int, probe: Probe, find: Find) -> Ending | None:
        """Until the program and its trainers have exited, or must be ended."""
        record, next_check, background = self.record, 0.0, None
        longest = min(self.process.health.every, 0.5) if self.process.health else 0.5
        while not self._is_interrupted:
            interval = 0.01 + min(probe.age / 15, 0.2) if record.state == "starting" else longest
            self._pause(interval)
            if probe.age < next_check and pid not in self._exits:
                continue
            next_check, exits, self._exits = probe.age + interval / 2, self._exits, {}
            if record.exit_code is None and pid in exits:
                record.exit_code = exits[pid]
                if record.exit_code or not self._is_script:
                    return None
                background = Background(find, self.process.argv)
            if background and not background.goes_on(exits):
                return self._background_ending(background)
            if background and background.trainers:
                record.program = (first := background.trainers[0]).identity
                self._report(f"waits for {first.name} (pid {first.pid}), which it left in the background")
            probe.update(exits)
            if ending := self._check(probe):
                return ending
        return None

    def _note_code(self) -> None:
        try:
            with beating(self.run.supervisor_heartbeat(self.process.name)):
                self.process = note_restart(self.run, self.process, latest=self._is_started_by_hand)
        except (UserError, OSError) as error:
            self.terminal.say(f"the code that {self.process.name} starts with could not be recorded: {error}")

    def _run_once(self) -> Ending:
        def find() -> list[Identity]:
            checks = probe.check and probe.check.pid
            return [one for one in self._find() if not checks or _session_of(one) != checks]

        record = self.record
        record.restarts += record.state == "restarting"
        # One that waited for others may start days after the launch, with code that has changed since.
        if record.state == "restarting" or (self.process.after and time.monotonic() - self._born > LONG_STEP_SECONDS):
            self._note_code()
        try:
            pid = self._spawn()
        except (OSError, subprocess.SubprocessError) as error:
            self._last_output = b""
            return Ending(f"could not start: {error}. Check its `command` and `cwd`")
        record.program, record.exit_code = Identity.of(pid), None
        self._save("starting")
        probe = Probe(self.run, self.process, self.terminal, find)
        ending = self._watch(pid, probe, find)
        probe.close()
        had_started = record.state != "starting" or record.was_ready
        self.terminal.drain()
        own_output = self.terminal.recent
        self._stop(self._find)
        while record.exit_code is None and pid not in self._exits:
            self._pause(0.05)
        self.terminal.drain()
        # Our own signal makes tracebacks too, and they explain nothing.
        is_ours = ending is not None or b"KeyboardInterrupt" in self.terminal.recent[-2000:]
        self._last_output = own_output if is_ours else self.terminal.recent
        if self._sockets:
            shutil.rmtree(self._sockets, ignore_errors=True)
        record.ended = time.time()
        record.exit_code = code = self._exits[pid] if record.exit_code is None else record.exit_code
        said = last_error(self.terminal.recent)
        is_new = self._is_script and code == 1 and said.startswith("Traceback") and said != last_error(own_output)
        line = said.rpartition("\n")[2][:200]
        record.stop_error = line if is_new and self._is_interrupted and not _EFFECT_OF_A_STOP.search(line) else None
        return ending or Ending(
            describe_exit(code), code != 0, KILL_STRIKE if had_started and code in _KILL_CODES else 1
        )

    def _waits_for_the_user(self) -> bool:
        """Whether a failure may come from what the user did by hand. Then it must not end the other processes."""
        records, now = self.run.records().values(), time.time()
        if any(one.requested and now - one.requested < self.process.healthy_after for one in records):
            return True
        if self.record.lost_peer and any(one.held for one in records):
            return True
        others = [m for m in self.run.manifest().members if not m.optional and m.name != self.process.name]
        return self.record.requested is not None and not self.process.main and bool(others)

    def _end(self, state: ProcessState, message: str, held: bool) -> None:
        self.record.held, self.record.ended = held, time.time()
        how = "Enter or " if self.terminal.has_pane else ""
        hint = f". {how}`rlaunch restart {self.run.name} {self.process.name}` starts it again." if held else ""
        self.terminal.say(f"{self.process.name} {message}{hint}")
        self._save(state)

    def _follow_up(self, ending: Ending) -> None:
        """Apply the restart rule."""
        record, process = self.record, self.process
        if ending.failed:
            record.strikes += ending.strike
            record.cause, record.error_time = ending.cause, time.time()
            record.error = None if process.full_screen else last_error(self._last_output) or None
            record.lost_peer = bool(_LOST_PEER.search((record.error or "").rpartition("\n")[2]))
        else:
            record.was_ready = True
        is_bad_edit = self._is_started_by_hand and ending.failed and ending.strike >= 1 and not record.lost_peer
        again = not is_bad_edit and (process.restart == "always" or (ending.failed and process.restart == "on-failure"))
        if again and record.strikes > process.max_restarts:
            again, record.cause = False, f"is in a crash loop: after {record.restarts} restarts it {ending.cause}"
        if again:
            backoff = min(FIRST_BACKOFF_SECONDS * 2 ** min(max(record.strikes - 1, 0), 10), MAX_BACKOFF_SECONDS)
            self.terminal.say(f"{process.name} {ending.cause}. Restarting in {backoff:.1f} s.")
            self._next_start = time.monotonic() + backoff
            self._save("restarting")
        elif ending.failed:
            self._end("failed", str(record.cause), held=self._waits_for_the_user())
        else:
            self._end("finished", ending.cause, held=False)

    def _carry_out(self, request: Request) -> None:
        """The program is not running by now."""
        record = self.record
        self._request, record.request, record.requested = None, request.id, time.time()
        if request.action == "restart":
            self.terminal.say(f"starting {self.process.name} again")
            record.held, record.strikes, record.cause, record.error, record.error_time = False, 0, None, None, None
            record.was_ready, self._next_start, self._is_started_by_hand = False, 0, True
            self._is_loaded = False  # its imports are the old code
            self._save("restarting")
        elif record.state == "finished":
            self._save()
        else:
            self._end("stopped", "was stopped", held=True)

    def supervise(self) -> None:
        record = self.record
        process_tree.adopt_orphans()
        was_running = record.state not in ("waiting", "restarting", *END_STATES)
        self._save("restarting" if was_running else None)
        if record.program and record.state not in END_STATES:
            self._stop(self._find_marked)
        self._pause(0)
        if was_running and not self._is_interrupted:
            self._follow_up(Ending("lost its supervisor", strike=KILL_STRIKE))
        while not self._signal:
            if self._request:
                self._carry_out(self._request)
            elif record.state in END_STATES:
                self.terminal.awaited_key = ENTER if record.held or self.process.optional else None
                self._pause(0.5)
            else:
                self.terminal.awaited_key = CTRL_C
                self._await_turn()
                if self._is_interrupted:
                    continue
                ending = self._run_once()
                if self._is_dismissed():
                    break
                if not self._is_interrupted:
                    self._follow_up(ending)
        # Otherwise someone else stopped us, and the keeper starts a successor, which finds this record.
        if self._is_dismissed():
            if self.terminal.is_mid_line:  # a printed value counts only once its line is whole
                self.terminal.say(f"{self.process.name} was stopped")
            outcome = self.run.outcome.read()
            outlived_run = record.lost_peer and outcome is not None and outcome.state == "finished"
            is_final = record.state == "finished" or (record.state == "failed" and not outlived_run)
            self._save(None if is_final else "stopped")


def _session_of(identity: Identity) -> int | None:
    try:
        return os.getsid(identity.pid)
    except OSError:
        return None


def _become_supervisor(
    run: RunDir, name: str, pane: Pane | None, placement: Placement | None, loaders_keeper: KeeperCommand | None
) -> None:
    os.setsid()
    process_tree.close_inherited_files()  # the keeper's lock and ports
    set_title(f"rlaunch:{name}")
    if pane:
        device = os.open(pane.device, os.O_RDWR | os.O_NOCTTY)
        os.dup2(device, 0)
        os.dup2(device, 1)
        os.environ["TERM"] = pane.term
    if (process := run.spec(name).read()) is None:
        return
    if placement:  # only the node runner starts supervisors, and a shared file system may have no locks
        Supervisor(run, placement.process, placement.node, None).supervise()
    elif lock := try_lock(run.supervisor_heartbeat(name)):
        with lock:
            Supervisor(run, process, None, loaders_keeper).supervise()


def fork_supervisor(
    run: RunDir,
    name: str,
    pane: Pane | None,
    placement: Placement | None = None,
    loaders_keeper: KeeperCommand | None = None,
) -> Identity:
    """A fork of the keeper starts in a millisecond and shares its memory, where a new interpreter would do neither."""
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

"""What the terminal shows between handing a run to its keeper and returning."""

import shlex
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import typer
from rich.text import Text

from rlaunch.cli import output
from rlaunch.cli.views import status as status_view
from rlaunch.cli.views.following import Follower
from rlaunch.common.errors import UserError, some
from rlaunch.common.signals import STOP_SIGNALS, catch_signals
from rlaunch.launch import notifier
from rlaunch.launch.executors import executor_for
from rlaunch.launch.shutdown import ask_to_stop, stop_run
from rlaunch.launch.start import Planned
from rlaunch.runs import jobs
from rlaunch.runs.rollback import restore_outcome
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, is_live, read_status

QUEUE_PATIENCE_SECONDS = 8


def _activities(runs: Sequence[RunDir]) -> str:
    found = []
    for run in runs:
        with suppress(OSError):
            busy = {name: it.activity for name, it in sorted(run.records().items()) if it.activity}
            found += [f"{f'{run.name}: ' * (len(runs) > 1)}{name} {activity}" for name, activity in busy.items()]
    return some(found, 3) if found else ""


@contextmanager
def showing_waits(runs: Sequence[RunDir], hint: str, tick: Callable[[], object] = lambda: None) -> Iterator[None]:
    """While the block waits for processes to stop, say which and why."""
    console, done = output.console(stderr=True), threading.Event()

    def show() -> None:
        shown, shown_at = "", 0.0
        with suppress(OSError), console.status("Stopping") as spinner:
            while not done.wait(0.25):
                tick()
                if not (text := _activities(runs)) or text == shown:
                    continue
                spinner.update(Text(line := f"{text}. {hint}".strip()))
                if not console.is_terminal and time.monotonic() > shown_at + 5:
                    shown, shown_at = text, time.monotonic()
                    console.print(Text(line), soft_wrap=True)

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _stop(run: RunDir, reason: str, signals: list[int]) -> None:
    """As in a terminal, a second Ctrl-C does not wait. A wrapper that repeats the first one is quicker than that."""
    began, seen = time.monotonic(), len(signals)

    def force_if_asked() -> None:
        nonlocal seen
        if signal.SIGINT in signals[seen:] and time.monotonic() - began > 1:
            with suppress(UserError, OSError):
                ask_to_stop(run, reason, kill_after=0)
        seen = len(signals)

    with showing_waits([run], "Ctrl-C kills it.", force_if_asked):
        stop_run(run, reason)


def finish(status: RunStatus, as_json: bool, *more_lines: str) -> None:
    """Print how the run stands, and exit with 1 if it failed, or was stopped and not all of it could save."""
    failed = status.state == "failed"
    if as_json:
        output.print_json(status)
    if failed or not as_json:
        console = output.console(stderr=failed)
        console.print(status_view.headline(status), soft_wrap=True)
        lines = [status.error, status_view.progress_line(status) if status.step else None, *more_lines]
        for line in filter(None, [*lines, *status_view.advice(status)]):
            console.print(line, soft_wrap=True)
    if failed or (status.state == "stopped" and status.killed):
        raise typer.Exit(1)


def _describe_start(status: RunStatus) -> str:
    if status.reason:
        return f"Starting {status.name}: {status.reason}"
    counts = Counter(process.state for process in status.processes)
    if counts.keys() <= {"running", "finished"}:
        return f"Starting {status.name}: waiting for the first steps"
    return f"Starting {status.name}: " + ", ".join(f"{count} {state}" for state, count in counts.items())


def _await_work(run: RunDir, signals: list[int]) -> RunStatus:
    """Or until it is plain that its job has to wait in Slurm's queue."""
    console, next_line, patience = output.console(stderr=True), 0.0, time.monotonic() + QUEUE_PATIENCE_SECONDS
    with console.status("Starting") as spinner:
        while (status := read_status(run)).state == "starting" and not signals:
            is_held = (job := run.job.read()) is not None and jobs.state_of(run, job).is_held
            if status.reason and (is_held or time.monotonic() > patience):
                break
            spinner.update(_describe_start(status))
            if not console.is_terminal and time.monotonic() > next_line:
                next_line = time.monotonic() + 5
                console.print(_describe_start(status))
            time.sleep(0.03 + 0.002 * len(status.processes))
    return status


def _stay(planned: Planned, as_json: bool, signals: list[int]) -> None:
    run, manifest = planned.run, planned.manifest
    follower = Follower(run, None, sys.stderr if as_json else sys.stdout, len(manifest.launches) > 1)
    is_announced = False
    try:
        while is_live(run) and not signals:
            follower.show()
            if not is_announced and (keeper := run.keeper.read()) and keeper.working:  # only now can it save
                output.note(f"Running {run.name}; Ctrl-C saves and stops it. {manifest.tensorboard or ''}")
                is_announced = True
            follower.pause(interactive=True)
    finally:
        reason = f"it got {signal.Signals(signals[0]).name}" if signals else "its output was closed"
        _stop(run, reason, signals)
    with suppress(OSError):
        follower.show(finish=True)


def accompany(planned: Planned, as_json: bool) -> None:
    run, name = planned.run, shlex.quote(planned.run.name)
    in_foreground = executor_for(planned.manifest.mode).in_foreground
    stops_on_hang_up = in_foreground and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # honour `nohup`
    signals = catch_signals(STOP_SIGNALS if stops_on_hang_up else (signal.SIGINT, signal.SIGTERM))
    for notice in planned.notices:
        output.note(notice)
    if in_foreground:
        _stay(planned, as_json, signals)
        status = read_status(run)
    else:
        status = _await_work(run, signals)
        if signals:
            _stop(run, "its start was interrupted", signals)
            finish(read_status(run), as_json)
            raise typer.Exit(128 + signals[0])
    if status.has_ended:
        notifier.note_end(run, linger=in_foreground)
    if status.state == "failed":
        restore_outcome(run)
    for process in status.processes:
        if process.optional and process.cause:
            output.note(f"{process.name} {process.cause}, and the run does without. See {process.log}")
        elif process.state == "failed" and not status.has_ended:
            output.note(f"{process.name} {process.cause}, and the others go on. See {process.log}")
    if (
        planned.profile.gpus
        and planned.profile.device == "auto"
        and {p.device for p in status.processes} - {None} == {"cpu"}
    ):
        output.note(f"torch cannot use the assigned GPUs, so the CPU trains. `rlaunch doctor {name}` says why.")
    hints = [f"rlaunch attach {name}   rlaunch status {name}   rlaunch down {name}"]
    if status.tensorboard:
        hints.insert(0, f"TensorBoard: {status.tensorboard}" + (f" through {status.tunnel}" if status.tunnel else ""))
    if status.has_ended:
        where = f"Python: {planned.profile.python}   Output: rlaunch logs {name}   Checks: rlaunch doctor {name}"
        hints = [where] if status.state == "failed" else []
    finish(status, as_json, *hints)

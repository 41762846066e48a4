"""A sweep in the terminal."""

import shlex
import time

import msgspec
import typer

from rlaunch.cli import output
from rlaunch.cli.views import comparison as comparison_view
from rlaunch.cli.views import status as status_view
from rlaunch.common.errors import UserError
from rlaunch.config import placeholders
from rlaunch.config.load import Override
from rlaunch.config.stored import flatten, public_settings
from rlaunch.queue import sweep_control
from rlaunch.queue.search_space import RETURN, Search
from rlaunch.queue.store import QueueDir
from rlaunch.queue.submit import waits_for
from rlaunch.queue.sweep import Sweep, SweepDir
from rlaunch.queue.sweep_status import SweepStatus, best_profile, read_sweep_status
from rlaunch.results import comparison
from rlaunch.runs.status import read_status

SHOWN_TRIALS = 10
# Runs start in order, so the first gap of this size is the end of those that have been made.
LOOK_AHEAD = 64
SAY_WAITING_AFTER = 3.0


def _list_search(search: Search, as_json: bool) -> None:
    if as_json:
        output.print_json(search)
        return
    print(f"{search.trials} trials, drawn by {search.sampler}{', and pruned' * search.prune}:")
    for key, one in search.space.items():
        print(f"{key}={one.shape}({','.join(one.choices) or f'{one.low:g},{one.high:g}'})")


def list_jobs(sweep: Sweep, as_json: bool) -> None:
    if sweep.search:
        _list_search(sweep.search, as_json)
        return
    differing = comparison.differing([flatten(public_settings(job)) for job in sweep.jobs])
    jobs = [settings | {"seed": job.seed} for job, settings in zip(sweep.jobs, differing, strict=True)]
    if as_json:
        output.print_json(jobs)
        return
    for number, job in enumerate(jobs, 1):
        print(number, *(f"{key}={value}" for key, value in job.items()))


def begin(folder: SweepDir, parallel: int | None = None, hosts: list[str] | None = None) -> None:
    if not (folder.is_running() or read_sweep_status(folder).left):  # so that its hook does not run again
        output.note(f"{folder.name} has no runs left to make.")
        return
    name = folder.name
    if hosts or folder.is_on_hosts:
        from rlaunch.remote import sweep as on_hosts

        on_hosts.begin(folder, hosts, parallel, output.note)
    elif (attempt := sweep_control.begin(folder, parallel)).queue != QueueDir().name:
        output.note(f"{name} is in the queue of {attempt.queue}. To move it here, stop it and continue it.")
    output.note(
        f"{name} has {folder.read().total} runs, and goes on without this terminal. "
        f"Follow or continue it: rlaunch sweep {name}   End it: rlaunch down {name}"
    )


def resume(folder: SweepDir, changes: list[Override], on_end: str | None, mode: str | None, as_json: bool) -> None:
    if fixed := [change.flag for change in changes if change.flag != "--on-end"]:
        raise UserError(
            f"{fixed[0]}: {folder.name} is a sweep, and its settings are fixed. Start another to change them."
        )
    sweep_control.revise(folder, [], on_end, None, sweep_control.asked_mode(mode))
    begin(folder)
    if as_json:
        output.print_json(read_sweep_status(folder))


def say_stopped(folder: SweepDir) -> None:
    print(f"Stopped {folder.name}. Continue it: rlaunch sweep {folder.name}")


def stop(folder: SweepDir) -> None:
    if folder.is_on_hosts:
        from rlaunch.remote import sweep as on_hosts

        on_hosts.stop(folder)
    else:
        sweep_control.stop(folder)
    say_stopped(folder)


def _keep_queue_running(folder: SweepDir) -> None:
    attempt, queue = folder.attempt.read(), QueueDir()
    if attempt and attempt.queue == queue.name and not queue.is_running():
        with queue.locked():
            queue.ensure_runner()


def _look(folder: SweepDir, shown: dict[int, str]) -> None:
    """Report the runs that have ended since the last look."""
    missing = 0
    for index in range(folder.read().total):
        if shown.get(index) == "finished":
            continue
        if not (run := folder.run(index)):
            if (missing := missing + 1) > LOOK_AHEAD:
                return
            continue
        status, missing = read_status(run), 0
        if status.has_ended and shown.get(index, status.state) != status.state:
            output.console(stderr=True).print(status_view.headline(status), soft_wrap=True)
        shown[index] = status.state


def await_end(folder: SweepDir, timeout: float | None = None) -> SweepStatus:
    if folder.is_on_hosts:
        from rlaunch.cli.views import sweep_on_hosts

        sweep_on_hosts.await_end(folder, timeout)
    shown: dict[int, str] = {}
    began, has_explained = time.monotonic(), False
    with output.console(stderr=True).status("Starting") as spinner:
        while folder.is_running():
            if timeout is not None and time.monotonic() - began > timeout:
                output.fail(f"{folder.name} is still going after {timeout:g} s.", 124)
            _keep_queue_running(folder)
            _look(folder, shown)
            states = list(shown.values())
            going = sum(state not in ("finished", "stopped", "failed") for state in states)
            spinner.update(f"{len(states) - going} of {folder.read().total} ended, {going} running")
            if not (going or has_explained) and time.monotonic() - began > SAY_WAITING_AFTER:
                has_explained = True
                if lack := waits_for("sweep", folder.name):
                    output.note(f"{folder.name} waits for {lack}. See `rlaunch queue`.")
            time.sleep(0.3 + len(states) / 2000)
        _look(folder, shown)
    if folder.log.exists() and (problems := folder.log.read_text(errors="replace").strip()):
        output.note(problems)
    return read_sweep_status(folder)


def _best_command(folder: SweepDir) -> str | None:
    """The command of a script that is the run's only process, where it can be run as it stands."""
    profile = best_profile(folder)
    if profile is None or len(profile.processes) != 1:
        return None
    (process,) = profile.processes.values()
    values = {f"vars.{name}": value for name, value in profile.vars.items()}
    values |= {"seed": str(folder.read().jobs[0].seed), "steps": str(profile.steps)}
    if profile.environ or process.environ or not values.keys() >= set(placeholders.used_by(profile, process)):
        return None
    return shlex.join(placeholders.fill(word, values) for word in placeholders.split_command(process.command))


def _show_search(folder: SweepDir, search: Search, status: SweepStatus) -> None:
    console, sign = output.console(), 1 if search.minimize else -1
    valued = [trial for trial in status.trials if trial.value is not None and trial.state != "failed"]
    valued.sort(key=lambda trial: (trial.state != "finished", sign * (trial.value or 0), trial.step))
    keys = (key.removeprefix("vars.") for key in search.space)
    table = output.table("trial", "state", search.metric, "step", *keys, numeric=("trial", search.metric, "step"))
    for trial in valued[:SHOWN_TRIALS]:
        number = trial.run.rpartition("-")[2]
        table.add_row(number, trial.state, f"{trial.value:.4g}", f"{trial.step:,}", *trial.settings.values())
    if valued:
        console.print(table)
    for trial in status.trials:
        if trial.state == "failed":
            settings = " ".join(f"{key}={value}" for key, value in trial.settings.items())
            console.print(f"{trial.run} failed, with {settings}: {trial.reason}", style="yellow", soft_wrap=True)
    console.print(f"{status.summary}.", soft_wrap=True)
    if status.best_profile:
        if command := _best_command(folder):
            console.print(f"Its command: {command}", soft_wrap=True)
        console.print(f"Run it again: rlaunch up {shlex.quote(status.best_profile)}", soft_wrap=True)


def finish(status: SweepStatus) -> None:
    """Exits with 1 unless the sweep has finished."""
    if status.state != "finished":
        if not status.left:
            output.note(f"No trial finished. See why: rlaunch logs {status.trials[-1].run}")
        else:
            output.note(f"{status.left} run(s) did not finish. Try them again: rlaunch sweep {status.name}")
        raise typer.Exit(1)


def wait(folder: SweepDir, timeout: float | None, as_json: bool) -> None:
    status = await_end(folder, timeout)
    if as_json:
        output.print_json(status)
    else:
        output.console().print(f"{status.summary}.", soft_wrap=True)
    finish(status)


def follow(folder: SweepDir, threshold: float | None, as_json: bool, metric: str | None = None) -> None:
    """Report each run as it ends, and then compare them."""
    status, sweep = await_end(folder), folder.read()
    measured = metric if metric and sweep.jobs[0].built_in else RETURN
    runs = folder.runs()
    if sweep.search and as_json:
        compared = msgspec.to_builtins(comparison.compare(runs, threshold)) if runs else {}
        output.print_json(compared | {"search": status})
    elif sweep.search:
        _show_search(folder, sweep.search, status)
    elif runs:
        comparison_view.show(comparison.compare(runs, threshold, measured), as_json)
    finish(status)

"""A sweep in the terminal."""

import shlex
import time
from contextlib import suppress

import msgspec
import typer

from rlaunch.cli import output
from rlaunch.cli.views import comparison as comparison_view
from rlaunch.cli.views import status as status_view
from rlaunch.common.errors import UserError
from rlaunch.config import placeholders
from rlaunch.config.load import Override
from rlaunch.queue import control
from rlaunch.queue.line import Queue
from rlaunch.queue.search import Search
from rlaunch.queue.sweep import Sweep, SweepDir, SweepStatus, grid_settings, read_sweep_status
from rlaunch.results import comparison
from rlaunch.runs.records import END_STATES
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
    for key, distribution in search.space.items():
        print(f"{key}={distribution}")


def list_jobs(sweep: Sweep, as_json: bool) -> None:
    if sweep.search:
        _list_search(sweep.search, as_json)
        return
    jobs = [settings | {"seed": job.seed} for job, settings in zip(sweep.jobs, grid_settings(sweep.jobs), strict=True)]
    if as_json:
        output.print_json(jobs)
        return
    for number, job in enumerate(jobs, 1):
        print(number, *(f"{key}={value}" for key, value in job.items()))


def resume(folder: SweepDir, changes: list[Override], on_end: str | None, mode: str | None, as_json: bool) -> None:
    control.resume(folder, changes, on_end, mode, output.note)
    if as_json:
        output.print_json(read_sweep_status(folder))


def stop(folder: SweepDir, kill_after: float | None = None) -> None:
    control.stop(folder, kill_after)
    print(control.stopped_message(folder))


def _report_ends(folder: SweepDir, shown: dict[int, str]) -> None:
    """Of the runs that have ended since the last call. `shown` has each job's state at that time."""
    placements, missing = folder.placements(), 0
    for index in range(folder.read().total):
        if shown.get(index) == "finished":
            continue
        placement = placements.get(index)
        if placement and placement.state == "live":
            shown[index], missing = "running", 0
        elif run := folder.run(index):
            with suppress(UserError, OSError):  # a damaged run keeps no other from being reported
                status, missing = read_status(run), 0
                if status.has_ended and shown.get(index, status.state) != status.state:
                    where = [f"On {placement.target}:"] if placement else []
                    output.console(stderr=True).print(*where, status_view.headline(status), soft_wrap=True)
                shown[index] = status.state
        elif (missing := missing + 1) > LOOK_AHEAD:
            return


def await_end(folder: SweepDir, timeout: float | None = None) -> SweepStatus:
    shown: dict[int, str] = {}
    began, has_explained, problem = time.monotonic(), False, None
    with output.console(stderr=True).status("Starting") as spinner:
        while folder.is_running() or (status := read_sweep_status(folder)).state == "running":
            if timeout is not None and time.monotonic() - began > timeout:
                output.fail(f"{folder.name} is still going after {timeout:g} s.", 124)
            entry = control.keep_going(folder)
            if entry and entry.problem and entry.problem != problem:
                output.note(f"{(problem := entry.problem)} The sweep keeps trying.")
            _report_ends(folder, shown)
            going = sum(state not in END_STATES for state in shown.values())
            spinner.update(f"{len(shown) - going} of {folder.read().total} ended, {going} running")
            if entry and not (going or has_explained or problem) and time.monotonic() - began > SAY_WAITING_AFTER:
                has_explained = True
                if entry.left and (lack := Queue().waits_for("sweep", folder.name)):
                    output.note(f"{folder.name} waits for {lack}. See `rlaunch queue`.")
            time.sleep(0.3 + len(shown) / 2000)
        _report_ends(folder, shown)
    if folder.log.exists() and (problems := folder.log.read_text(errors="replace").strip()):
        output.note(problems)
    return status


def _best_command(folder: SweepDir) -> str | None:
    """The command of a script that is the run's only process, where it can be run as it stands."""
    profile = folder.best()
    if profile is None or len(profile.processes) != 1:
        return None
    (process,) = profile.processes.values()
    values = {f"vars.{name}": value for name, value in profile.vars.items()}
    values |= {"seed": str(folder.read().jobs[0].seed), "steps": str(profile.steps)}
    if profile.environ or process.environ or not values.keys() >= set(placeholders.used_by(profile, process)):
        return None
    words = ((word, placeholders.fill(word, values)) for word in placeholders.split_command(process.command))
    return shlex.join(filled for word, filled in words if filled or not word)


def _show_search(folder: SweepDir, search: Search, status: SweepStatus) -> None:
    console = output.console()
    valued = [trial for trial in status.trials if trial.value is not None and trial.state != "failed"]
    valued.sort(key=lambda trial: (trial.state != "finished", search.sign * (trial.value or 0), trial.step))
    keys = (key.removeprefix("vars.") for key in search.space)
    metric = (logged.tag if (logged := folder.read().jobs[0].metrics) else None) or search.metric
    table = output.table("trial", "state", metric, "step", *keys, numeric=("trial", metric, "step"))
    for trial in valued[:SHOWN_TRIALS]:
        number = str(status.trials.index(trial) + 1)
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
    measured = metric if metric and sweep.jobs[0].built_in else sweep.metric
    runs = folder.current_runs()
    if sweep.search and as_json:
        compared = msgspec.to_builtins(comparison.compare(runs, threshold, minimize=sweep.minimize)) if runs else {}
        output.print_json(compared | {"search": status})
    elif sweep.search:
        _show_search(folder, sweep.search, status)
    elif runs:
        comparison_view.show(comparison.compare(runs, threshold, measured, minimize=sweep.minimize), as_json)
    finish(status)

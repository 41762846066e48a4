"""A sweep in the terminal."""

import time

import typer

from rlaunch.cli import output
from rlaunch.cli.views import comparison as comparison_view
from rlaunch.cli.views import status as status_view
from rlaunch.config.stored import flatten, public_settings
from rlaunch.queue.sweep import Sweep, SweepDir
from rlaunch.results import comparison
from rlaunch.runs.status import read_status


def list_jobs(sweep: Sweep, as_json: bool) -> None:
    differing = comparison.differing([flatten(public_settings(job)) for job in sweep.jobs])
    jobs = [settings | {"seed": job.seed} for job, settings in zip(sweep.jobs, differing, strict=True)]
    if as_json:
        output.print_json(jobs)
        return
    for number, job in enumerate(jobs, 1):
        print(number, *(f"{key}={value}" for key, value in job.items()))


def follow(folder: SweepDir, threshold: float | None, as_json: bool) -> None:
    """Report each run as it ends, and then compare them. Exits with 1 unless all finished."""
    console, total = output.console(stderr=True), len(folder.read().jobs)
    shown: dict[int, str] = {}
    with console.status("Starting") as spinner:
        running = True
        while running:
            running = folder.is_running()
            for index in range(total):
                if shown.get(index) != "finished" and (run := folder.run(index)):
                    status = read_status(run)
                    if status.has_ended and shown.get(index, status.state) != status.state:
                        console.print(status_view.headline(status), soft_wrap=True)
                    shown[index] = status.state
            states = list(shown.values())
            spinner.update(f"{states.count('finished')} of {total} finished, {states.count('running')} running")
            time.sleep(0.5 * running)
    if problems := folder.log.read_text(errors="replace").strip():
        output.note(problems)
    if runs := folder.runs():
        comparison_view.show(comparison.compare(runs, threshold), as_json)
    if (finished := states.count("finished")) < total:
        output.note(f"{total - finished} run(s) did not finish. Try them again: rlaunch sweep {folder.name}")
        raise typer.Exit(1)

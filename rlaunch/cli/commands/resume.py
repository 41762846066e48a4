"""`rlaunch resume` and `rerun`: starting a stored run again."""

from typing import Annotated

import typer

from rlaunch.cli import listing, options, output
from rlaunch.cli.views import foreground
from rlaunch.cli.views import sweep as sweep_view
from rlaunch.cli.views.plan import announce_commands
from rlaunch.common.errors import UserError, some
from rlaunch.config.load import Override
from rlaunch.config.stored import stored_profile
from rlaunch.launch import resuming
from rlaunch.launch.executors import executor_for
from rlaunch.launch.start import Planned
from rlaunch.queue import submit, sweep
from rlaunch.queue.room import asked_profile
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live, read_status


def resume(
    flags: options.RunFlags,
    run: options.Run = None,
    mode: options.Mode = None,
    queue: options.Queue = False,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Continue an ended run from its latest checkpoint, or a sweep.

    \b
    Example:
      rlaunch resume pong-a3c --steps 4e6 --workers 4
    """
    if folder := sweep.named(run):
        sweep_view.resume(folder, flags.overrides(), flags.on_end, mode, as_json)
        return
    chosen = home.choose_run(run, prefer=lambda candidate: not is_live(candidate))
    planned = submit.resume(chosen, flags.overrides(), mode, queued=queue, trust=trust, announce=announce_commands)
    foreground.accompany(planned, as_json)


def _without_retried(runs: list[RunDir]) -> list[RunDir]:
    """A failure stays in the list once it has been tried again. Its rerun then stands for it."""
    manifests = filter(None, (run.manifest_file.read() for run in home.all_runs()))
    retries = {one.rerun_of: one for one in sorted(manifests, key=lambda one: one.launches[0].time)}

    def is_retried(run: RunDir) -> bool:
        retry, manifest = retries.get(run.name), run.manifest_file.read()
        is_later = retry and manifest and retry.launches[0].time > manifest.launches[-1].time
        return bool(is_later) and read_status(run).state != "finished"

    if retried := [run for run in runs if is_retried(run)]:
        output.note(f"Left out, having been run again already: {some([run.name for run in retried])}.")
    return [run for run in runs if run not in retried]


def _start(
    run: RunDir, changes: list[Override], name: str | None, mode: str | None, queued: bool, latest: bool, trust: bool
) -> Planned:
    notices = list[str]()
    request = resuming.rerun_request(run, asked_profile(run), changes, latest, trust, notices)
    if mode or (queued and executor_for(run.manifest().mode).in_foreground):
        request.mode = mode
    if name is not None:
        request.name, request.is_numbered = name, False
    planned, before = submit.up(request, queued=queued), run.manifest()
    if packages := resuming.package_changes(before.launches[-1], stored_profile(run).python, planned, request.environ):
        notices.append(f"Packages have changed since {run.name} ran: {some(packages, 20)}.")
    if latest and before.code:
        is_same = planned.manifest.code == before.code
        see = f"See how: rlaunch diff {run.name} {planned.run.name}"
        notices.append("The code is still the same." if is_same else f"The code has changed since {run.name}. {see}")
    planned.notices[:0] = notices
    return planned


def rerun(
    filters: listing.Filters,
    flags: options.RunFlags,
    runs: options.Runs = None,
    name: Annotated[str | None, typer.Option(help="The new run's name. Default: the old one with -rerun.")] = None,
    latest_code: Annotated[
        bool, typer.Option("--latest-code", help="Run the code as it is now, and not as the run kept it.")
    ] = False,
    seed: options.Seed = None,
    mode: options.Mode = None,
    queue: options.Queue = False,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Start a new run with a stored run's code, command, seed and variables. Several go through the queue.

    \b
    Examples:
      rlaunch rerun ppo-3
      rlaunch rerun ppo-3 --set vars.lr=1e-4
      rlaunch rerun --state failed --newer-than 12h --latest-code
    """
    if not runs and not filters:
        raise UserError("Name a run or a sweep, or choose runs as `status` does, such as with --state failed.")
    # The steps of a chain start in their order, so that each finds the rerun that it is to follow.
    listed = sorted(listing.pick(runs, filters), key=lambda it: (not it.run.keeper.exists(), it.status.started))
    chosen, changes = [it.run for it in listed], flags.overrides(seed=seed)
    is_single = not filters and len(chosen) == 1
    chosen = _without_retried(chosen) if filters else chosen
    if name is not None and len(chosen) > 1:
        raise UserError(f"--name names one run, and {len(chosen)} were chosen. Leave it out, or choose one.")
    if is_single:
        foreground.accompany(_start(chosen[0], changes, name, mode, queue, latest_code, trust), as_json)
        return
    started, said, failures = list[RunDir](), set[str](), 0
    for run in chosen:
        try:
            planned = _start(run, changes, name, mode, True, latest_code, trust)
        except (UserError, OSError) as error:
            output.note(f"{run.name} was not run again: {error}")
            failures += 1
            continue
        started.append(planned.run)
        for notice in planned.notices:  # most would be the same for every run
            if (shape := notice.replace(planned.run.name, "").replace(run.name, "")) not in said:
                said.add(shape)
                output.note(notice)
        if not as_json:
            print(f"{run.name} runs again as {planned.run.name}.")
    if as_json:
        output.print_json([read_status(run) for run in started])
    elif not chosen:
        print("No run fits, so none was started.")
    if failures:
        raise typer.Exit(1)

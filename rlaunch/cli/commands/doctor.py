"""`rlaunch doctor`."""

from typing import Annotated, NoReturn

import typer

from rlaunch.cli import options, output, subject
from rlaunch.doctor.check import Check


def report(examined: str, checks: list[Check], as_json: bool, verbose: bool = False) -> NoReturn:
    from rlaunch.cli.views import checks as checks_view

    healthy = all(check.status != "fail" for check in checks)
    if as_json:
        output.print_json({"subject": examined, "ok": healthy, "checks": checks})
    else:
        checks_view.show(examined, checks, verbose)
    raise typer.Exit(0 if healthy else 1)


def doctor(
    target: Annotated[
        str | None, typer.Argument(metavar="[PROFILE or RUN]", autocompletion=options.complete_either)
    ] = None,
    workers: options.Workers = None,
    mode: options.Mode = None,
    env_id: options.EnvId = None,
    log_dir: options.LogDir = None,
    gpus: options.Gpus = None,
    cpus: options.Cpus = None,
    python: options.Python = None,
    settings: options.Settings = None,
    trust: options.Trust = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Shorten no check to fit the screen.")] = False,
    as_json: options.Json = False,
) -> None:
    """Check this machine against a profile, or diagnose a run or a sweep. Exits with 1 on a fault.

    \b
    Examples:
      rlaunch doctor
      rlaunch doctor pong-feudal --workers 8 --python ~/miniconda3/envs/rl
    """
    from rlaunch.doctor.examine import examine, examine_sweep

    changes = options.overrides(settings, workers=workers, env_id=env_id, gpus=gpus, cpus=cpus, python=python)
    with output.console(stderr=True).status("Checking"):
        if target and not changes and (sweep := subject.find_sweep(target)):
            examined, checks = f"sweep {target}", examine_sweep(sweep.runs())
        else:
            examined, checks = examine(target, changes, options.absolute(log_dir), mode, trust)
    report(examined, checks, as_json, verbose)

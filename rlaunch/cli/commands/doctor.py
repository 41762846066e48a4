"""`rlaunch doctor`."""

from typing import Annotated, NoReturn

import typer

from rlaunch.cli import options, output
from rlaunch.doctor.check import Check


def report(subject: str, checks: list[Check], as_json: bool) -> NoReturn:
    from rlaunch.cli.views.status import state_text

    healthy = all(check.status != "fail" for check in checks)
    if as_json:
        output.print_json({"subject": subject, "ok": healthy, "checks": checks})
    else:
        console = output.console()
        console.print(f"Checked {subject}", style="bold")
        for check in checks:
            console.print(state_text(check.status) + " " * (5 - len(check.status)), end="")
            console.print(f"{check.name}: {check.detail}", soft_wrap=True)
            if check.fix:
                console.print(f"     fix: {check.fix}", style="cyan", soft_wrap=True)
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
    as_json: options.Json = False,
) -> None:
    """Check this machine against a profile, or diagnose a run. Exits with 1 on a fault.

    \b
    Examples:
      rlaunch doctor
      rlaunch doctor pong-feudal --workers 8 --python ~/miniconda3/envs/rl
    """
    from rlaunch.doctor.examine import examine

    changes = options.overrides(settings, workers=workers, env_id=env_id, gpus=gpus, cpus=cpus, python=python)
    with output.console(stderr=True).status("Checking"):
        subject, checks = examine(target, changes, options.absolute(log_dir), mode)
    report(subject, checks, as_json)

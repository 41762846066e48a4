"""`rlaunch doctor` and `rlaunch profile`."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rlaunch.cli import options, output, subject
from rlaunch.cli.views import checks as checks_view
from rlaunch.doctor.check import Check
from rlaunch.doctor.examine import examine, examine_sweep
from rlaunch.doctor.flame import record_flame_graph, record_torch_trace


def report(examined: str, checks: list[Check], as_json: bool, verbose: bool = False) -> NoReturn:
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
    changes = options.overrides(settings, workers=workers, env_id=env_id, gpus=gpus, cpus=cpus, python=python)
    with output.console(stderr=True).status("Checking"):
        if target and not changes and (sweep := subject.find_sweep(target)):
            examined, checks = f"sweep {target}", examine_sweep(sweep.runs())
        else:
            examined, checks = examine(target, changes, options.absolute(log_dir), mode, trust)
    report(examined, checks, as_json, verbose)


def profile(
    run: Annotated[str, typer.Argument(metavar="RUN", autocompletion=options.complete_run)],
    process: Annotated[str, typer.Argument(metavar="PROCESS")],
    seconds: Annotated[
        int, typer.Option("--seconds", "--duration", "-d", min=1, help="How many seconds to sample for.")
    ] = 10,
    path: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write. Default: one in the run's directory.")
    ] = None,
    torch: Annotated[bool, typer.Option("--torch", help="Trace the learner's updates, CUDA included.")] = False,
) -> None:
    """Write a flame graph of a live process.

    \b
    Examples:
      rlaunch profile pong-a3c worker-0 --seconds 20
      rlaunch profile pong-r2d2 learner --torch
    """
    chosen, record = subject.live_run(run), record_torch_trace if torch else record_flame_graph
    subject.check_process(subject.Subject.of(chosen), process)
    with output.console(stderr=True).status(f"Sampling for {seconds} s"):
        written = record(chosen, process, seconds, options.absolute(path))
    print(written)

"""`rlaunch doctor` and `rlaunch profile`."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rlaunch.cli import options, output, subject
from rlaunch.cli.views import checks as checks_view
from rlaunch.common.errors import UserError
from rlaunch.doctor.check import Check
from rlaunch.doctor.examine import examine, examine_sweep
from rlaunch.doctor.flame import record_flame_graph, record_torch_trace
from rlaunch.doctor.session import examine_session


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
    session: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Examine a tmux session that rlaunch did not start. It only reads."),
    ] = None,
    socket: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The socket of that session's tmux server, as for `tmux -S`.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Shorten no check to fit the screen.")] = False,
    as_json: options.Json = False,
) -> None:
    """Check this machine against a profile, or diagnose a run, a sweep or a tmux session.

    It exits with 1 if it finds a fault.

    \b
    Examples:
      rlaunch doctor
      rlaunch doctor pong-feudal --workers 8 --python ~/miniconda3/envs/rl
      rlaunch doctor --session a3c
    """
    changes = options.overrides(settings, workers=workers, env_id=env_id, gpus=gpus, cpus=cpus, python=python)
    if session is None and socket:
        raise UserError("--socket goes with --session. Add the session's name.")
    if session is not None and (target or changes or mode or log_dir):
        raise UserError("--session examines a tmux session as it is. Leave out the profile or run, and its flags.")
    with output.console(stderr=True).status("Checking"):
        if session is not None:
            examined, checks = f"session {session}", examine_session(session, options.absolute(socket))
        elif target and not changes and (sweep := subject.find_sweep(target)):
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

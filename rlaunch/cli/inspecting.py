"""Commands that look at runs, profiles and the machine."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from rlaunch.basics import RunError, UserError
from rlaunch.cli import options, output
from rlaunch.runs import home
from rlaunch.runs.status import RunStatus, is_live, read_status


def readable_statuses() -> list[RunStatus]:
    statuses = []
    for run in home.all_runs():
        try:
            statuses.append(read_status(run))
        except RunError as error:
            output.note(str(error))
    return statuses


def status(run: options.Run = None, as_json: options.Json = False) -> None:
    """Show one run's processes and progress, or all runs.

    \b
    Examples:
      rlaunch status
      rlaunch status pong-feudal --json
    """
    found = readable_statuses() if run is None else read_status(home.find_run(run))
    if as_json:
        output.print_json(found)
    elif not found:
        print("There are no runs yet. Start one with `rlaunch up PROFILE`.")
    else:
        from rlaunch.cli import views

        output.console().print(views.runs_table(found) if isinstance(found, list) else views.run_view(found))


def logs(
    run: options.Run = None,
    process: options.ProcessName = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    lines: Annotated[int | None, typer.Option("--lines", "-n", min=0, help="Only each log's last lines.")] = None,
) -> None:
    """Print a run's output, also after it has ended.

    \b
    Example:
      rlaunch logs pong-feudal worker-0 -f
    """
    from rlaunch.cli.following import Follower, choose_run_and_process

    follower = Follower(*choose_run_and_process(run, process), sys.stdout)
    follower.show(lines, finish=not follow)
    if follow:
        follower.follow()


def attach(run: options.Run = None, process: options.ProcessName = None) -> None:
    """Open a run's tmux session. In other modes, follow its logs.

    \b
    Examples:
      rlaunch attach
      rlaunch attach pong-feudal worker-3
    """
    from rlaunch.cli import foreground
    from rlaunch.cli.following import Follower, choose_run_and_process

    chosen, process = choose_run_and_process(run, process)
    tmux = chosen.tmux.read()
    if tmux and tmux.server.is_alive() and sys.stdin.isatty() and sys.stdout.isatty():
        from rlaunch.launch.backends.tmux import prepare_attach

        # Without TMUX, tmux agrees to open inside another tmux.
        environ = {name: value for name, value in os.environ.items() if name != "TMUX"}
        if subprocess.run(prepare_attach(chosen, tmux, process), env=environ).returncode and tmux.server.is_alive():
            raise RunError("tmux could not open the session here. `rlaunch logs -f` shows the output.")
    else:
        if is_live(chosen):
            output.note("There is no tmux session or no terminal, so these are the logs. Ctrl-C leaves the run going.")
        follower = Follower(chosen, process, sys.stdout)
        follower.show(last_lines=20)
        follower.follow(interactive=True)
    foreground.finish(read_status(chosen), False)


def top(
    run: options.Run = None,
    once: Annotated[bool, typer.Option("--once", help="Print one picture and exit, as when piped.")] = False,
) -> None:
    """Show a live dashboard of runs and their processes.

    \b
    Examples:
      rlaunch top
      rlaunch top pong-feudal
    """
    from rlaunch.cli.dashboard import Dashboard

    dashboard = Dashboard(None if run is None else home.find_run(run))
    if once or not (sys.stdin.isatty() and sys.stdout.isatty()):
        dashboard.print_once()
    else:
        dashboard.run_until_quit()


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
    from rlaunch.cli.views import state_text
    from rlaunch.doctor.examine import examine

    changes = options.overrides(settings, workers=workers, env_id=env_id, gpus=gpus, cpus=cpus, python=python)
    with output.console(stderr=True).status("Checking"):
        subject, checks = examine(target, changes, options.absolute(log_dir), mode)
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


def profile(
    run: Annotated[str, typer.Argument(metavar="RUN", autocompletion=options.complete_run)],
    process: Annotated[str, typer.Argument(metavar="PROCESS")],
    seconds: Annotated[int, typer.Option("--seconds", "--duration", "-d", min=1, help="How long to sample.")] = 10,
    path: Annotated[Path | None, typer.Option("--output", "-o", help="Default: in the run's directory.")] = None,
    torch: Annotated[bool, typer.Option("--torch", help="Trace the learner's updates, CUDA included.")] = False,
) -> None:
    """Write a flame graph of a live process.

    \b
    Examples:
      rlaunch profile pong-a3c worker-0 --seconds 20
      rlaunch profile pong-r2d2 learner --torch
    """
    from rlaunch.cli.following import check_process
    from rlaunch.doctor.flame import record_flame_graph, record_torch_trace

    chosen, record = home.find_run(run), record_torch_trace if torch else record_flame_graph
    with output.console(stderr=True).status(f"Sampling for {seconds} s"):
        written = record(chosen, check_process(chosen, process), seconds, options.absolute(path))
    print(written)


def profiles(
    name: Annotated[str | None, typer.Argument(metavar="NAME", autocompletion=options.complete_profile)] = None,
    as_json: options.Json = False,
) -> None:
    """List the profiles, or print one as YAML ready to edit.

    \b
    Example:
      rlaunch profiles pong-a3c > mine.yaml
    """
    from rlaunch.config import load
    from rlaunch.config.stored import public_settings
    from rlaunch.config.writing import editable_yaml

    if name is not None:
        loaded = load.load_profile(load.locate(name))
        output.print_json(public_settings(loaded)) if as_json else print(editable_yaml(loaded), end="")
        return
    entries = []
    for known, path in sorted(load.available().items()):
        try:
            description = load.load_profile(path).description
        except UserError as error:
            description = f"Not valid: {error}"
        entries.append({"name": known, "description": description, "path": str(path)})
    if as_json:
        output.print_json(entries)
        return
    listing = output.table("profile", "description")
    for entry in entries:
        listing.add_row(entry["name"], entry["description"])
    output.console().print(listing)


def import_file(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A tmuxp YAML file or a Procfile.")],
    path: Annotated[Path | None, typer.Option("--output", "-o", help="Write a new file, not to stdout.")] = None,
) -> None:
    """Turn a tmuxp file or a Procfile into a profile.

    \b
    Example:
      rlaunch import session.yaml -o profiles/mine.yaml
    """
    from rlaunch.config.importing import convert

    text, left_out = convert(file.expanduser())
    for item in left_out:
        output.note(f"Not carried over: {item}")
    if path is None:
        print(text, end="")
    elif path.exists():
        raise UserError(f"{path} exists, and was left as it is. Choose another --output.")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}. Check it with `rlaunch up {path} --dry-run`.")

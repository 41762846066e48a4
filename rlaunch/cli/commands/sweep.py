"""`rlaunch sweep`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError, suggest

if TYPE_CHECKING:
    from rlaunch.config.load import Override
    from rlaunch.queue.sweep import Sweep

Threshold = Annotated[float | None, typer.Option(help="The return that runs race to. Default: near the best.")]


@dataclass(frozen=True)
class Space:
    """The flags that say which runs to make."""

    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try. Repeatable.")] = None
    seeds: Annotated[int, typer.Option(min=1, help="Seeds for each setting.")] = 1
    search: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=DISTRIBUTION",
            help="Draw from loguniform(A,B), uniform(A,B), int(A,B), logint(A,B) or choice(A,...). Repeatable.",
        ),
    ] = None
    trials: Annotated[int | None, typer.Option(min=1, max=10_000, help="How many runs a search makes.")] = None
    prune: Annotated[bool, typer.Option("--prune", help="Stop the trials that fall behind.")] = False
    sampler: Annotated[
        str | None, typer.Option(metavar="tpe|random", help="How a search draws. tpe, the default, learns.")
    ] = None
    minimize: Annotated[bool, typer.Option("--minimize", "--minimise", help="Search for the lowest value.")] = False

    def check(self) -> None:
        for_search = {"--trials": self.trials, "--prune": self.prune, "--sampler": self.sampler}
        given = [flag for flag, value in (for_search | {"--minimize": self.minimize}).items() if value]
        if given and not self.search:
            raise UserError(f"{given[0]} is for a search. Add --search KEY=DISTRIBUTION, or leave it out.")
        if self.search and not self.trials:
            raise UserError("--search needs to know when to end. Add --trials N.")
        if self.search and self.grid:
            raise UserError("A search has no --grid. Write its values as --search 'KEY=choice(A,B)'.")
        if self.search and self.seeds > 1:
            raise UserError("A search makes one run for each trial. Give --seeds to a sweep of its best profile.")
        if (self.sampler or "tpe").lower() not in ("tpe", "random"):
            raise UserError(
                f"--sampler: there is no '{self.sampler}'. {suggest(self.sampler or '', ['tpe', 'random'])}"
            )


def is_command(words: Sequence[str]) -> bool:
    """Typer drops the `--`, so only the whole command line shows whether it was there."""
    from rlaunch.config.load import available
    from rlaunch.queue.sweep import existing

    after = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if not words or (len(words) > 1 and after != list(words)):
        raise UserError(
            "Give one profile, or a command after `--`, such as: "
            "rlaunch sweep --grid vars.lr=1e-3,1e-4 -- python ppo.py --lr {vars.lr}"
        )
    is_profile = words[0].endswith((".yaml", ".yml", ".json")) or words[0] in available() or existing(words[0])
    return len(words) > 1 or (bool(after) and not is_profile)


def wanted_sweep(
    words: Sequence[str], changes: list["Override"], space: Space, metric: str | None, log_dir: Path | None
) -> "Sweep":
    from msgspec.structs import replace

    from rlaunch.config import load
    from rlaunch.config.command import command_name, command_profile
    from rlaunch.config.schema import Profile
    from rlaunch.queue import grid, search_space
    from rlaunch.queue.sweep import Sweep

    space.check()
    path = None if is_command(words) else load.locate(words[0])
    tag, notices = load.flag_overrides({"--metric": ("metrics.tag", metric)}), dict[str, None]()

    def profile_with(cell: Sequence["Override"]) -> Profile:
        if path is None:
            return command_profile(words, [*changes, *cell], metric)
        profile = load.load_profile(path, [*changes, *cell], tell=notices.setdefault)
        return load.amend(profile, tag) if tag and not profile.built_in else profile

    search = None
    if space.search and space.trials:
        ranges = search_space.parse_space(space.search)
        jobs = [search_space.template(profile_with, ranges)]
        if jobs[0].target_return is not None and not metric:
            output.note(
                f"Each trial ends at a return of {jobs[0].target_return:g}, so all good ones will look alike. "
                "To tell them apart, add --set target_return=null."
            )
        search = search_space.Search(
            space=ranges, trials=space.trials, prune=space.prune, minimize=space.minimize,
            sampler="random" if (space.sampler or "").lower() == "random" else "tpe",
            metric=metric if metric and jobs[0].built_in else search_space.RETURN,
        )  # fmt: skip
    else:
        jobs = grid.expand(profile_with, space.grid or [], space.seeds)
    grid.warn_of_unused(jobs, space.seeds, [*(space.grid or []), *(space.search or [])], output.note)
    for notice in notices:
        output.note(notice)
    return Sweep(
        profile=path.stem if path else command_name(words),
        cwd=os.getcwd(),
        log_dir=str(options.absolute(log_dir)) if log_dir else None,
        jobs=[replace(job, notify=replace(job.notify, on_end=None)) for job in jobs],
        search=search,
        on_end=jobs[0].notify.on_end,
    )


def sweep(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PROFILE | -- COMMAND...",
            autocompletion=options.complete_profile,
            help="Or a sweep's name.",
            show_default=False,
        ),
    ],
    space: Space,
    flags: options.RunFlags,
    name: Annotated[str | None, typer.Option(help="The runs are NAME-1, NAME-2, ...")] = None,
    parallel: Annotated[int | None, typer.Option(min=1, help="Runs at once. Default: as many as fit.")] = None,
    hosts: Annotated[
        str | None, typer.Option(metavar="A,B", help="Hand each run to one of these machines, through ssh.")
    ] = None,
    mode: Annotated[str | None, typer.Option("--mode", "-m", metavar="nohup|tmux|slurm")] = None,
    env_id: options.EnvId = None,
    log_dir: options.LogDir = None,
    seed: options.Seed = None,
    labels: options.Labels = None,
    metric: Annotated[
        str | None, typer.Option(metavar="TAG", help="What to judge by: a script's tag, or an agent's metric.")
    ] = None,
    threshold: Threshold = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return at once.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop the sweep and its runs.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="List the runs and start nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Queue a grid or a search of runs, and end in their comparison. The same command continues it.

    \b
    Examples:
      rlaunch sweep cartpole-a3c -w 1 --grid optimizer.learning_rate=1e-3,3e-3 --seeds 3
      rlaunch sweep --grid vars.lr=1e-3,1e-4 --seeds 3 -- python ppo.py --lr {vars.lr} --seed {seed}
      rlaunch sweep --search 'vars.lr=loguniform(1e-4,1e-2)' --trials 30 --prune -- python ppo.py --lr {vars.lr}
      rlaunch sweep cartpole-a3c-sweep --stop
    """
    from rlaunch.cli.views import sweep as sweep_view
    from rlaunch.queue import sweep as sweeps
    from rlaunch.queue import sweep_control

    words, changes = words or [], flags.overrides(env_id=env_id, seed=seed)
    chosen_mode = sweep_control.asked_mode(mode)
    folder = None if is_command(words) else sweeps.existing(words[0])
    if folder and (space != Space(trials=space.trials) or any(change.flag != "--on-end" for change in changes)):
        _refuse_unless_profile(folder.name)
        folder = None
    wanted = folder.read() if folder else wanted_sweep(words, changes, space, metric, log_dir)
    if dry_run:
        sweep_view.list_jobs(wanted, as_json)
        return
    on_end = flags.on_end if folder else wanted.on_end
    wanted = wanted if folder or hosts is not None else sweep_control.settled(wanted)
    if stop:
        if not (folder := folder or sweeps.find_same(wanted, name)):
            raise UserError("No sweep has these settings. Give the sweep's name in place of PROFILE.")
        sweep_view.stop(folder)
        return
    host_names = None
    if hosts is not None:
        from rlaunch.remote.sweep import check_on_hosts

        host_names = check_on_hosts(wanted, hosts, output.note)
    if folder is None:
        known = sweeps.find_same(wanted, name)
        if not (host_names or (known and known.is_on_hosts)):
            sweep_control.check(wanted, chosen_mode or (sweep_control.stored_mode(known) if known else "nohup"))
        folder = sweep_control.open_sweep(wanted, name, output.note)
    sweep_control.revise(folder, labels or [], on_end, space.trials, chosen_mode)
    sweep_view.begin(folder, parallel, host_names)
    if not detach:
        sweep_view.follow(folder, threshold, as_json, metric)


def _refuse_unless_profile(name: str) -> None:
    from rlaunch.config.load import locate

    try:
        locate(name)
    except UserError:
        raise UserError(
            f"{name} is a sweep, and its settings are fixed. Continue it with `rlaunch sweep {name}`, "
            "or start another from its profile or command."
        ) from None

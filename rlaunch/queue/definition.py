"""From what was typed to a sweep: a grid, a search, or another tool's file that describes one."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import UserError, suggest
from rlaunch.config import document, load
from rlaunch.config.binding import fold
from rlaunch.config.command import command_name, command_profile
from rlaunch.config.formats import starter_kit
from rlaunch.config.placeholders import used_by
from rlaunch.config.schema import Profile
from rlaunch.launch import chosen
from rlaunch.queue import search as searching
from rlaunch.queue import wandb_file
from rlaunch.queue.search import RETURN, Distribution, Search, Trial, as_overrides, split_values, takes_text
from rlaunch.queue.submit import find_predecessor
from rlaunch.queue.sweep import Sweep, completed

MAX_RUNS = 10_000
MAX_CHECKED = 100

Loader = Callable[[Sequence[load.Override]], Profile]
Tell = Callable[[str], object]


@dataclass(frozen=True)
class Asked:
    """The flags of `sweep` that say which runs to make."""

    grid: Sequence[str] = ()
    seeds: int = 1
    search: Sequence[str] = ()
    trials: int | None = None
    prune: bool = False
    sampler: str | None = None
    minimize: bool = False
    metric: str | None = None


@dataclass
class _Draft:
    """Either `axes` or `search`, whose metric is settled once the profile is known."""

    profile_with: Loader
    axes: dict[str, list[str]] = field(default_factory=dict)
    search: Search | None = None
    minimize: bool = False
    cells: list[dict[str, str]] | None = None  # in place of every combination of the axes


def _by_key(assignments: Sequence[str], flag: str, advice: str) -> dict[str, str]:
    """The names of a user's variables are exact, and a profile's keys may be spelt in several ways."""
    pairs = [(key.strip(), text) for key, _, text in (assignment.partition("=") for assignment in assignments)]
    if len({key if takes_text(key) else fold(key) for key, _ in pairs}) < len(pairs):
        raise UserError(f"{flag} names one key twice. {advice}")
    return dict(pairs)


def parse_axes(assignments: Sequence[str]) -> dict[str, list[str]]:
    texts = _by_key(assignments, "--grid", "Give all its values in one: KEY=A,B,C.")
    axes = {key: split_values(key, text) for key, text in texts.items()}
    for assignment, values in zip(assignments, axes.values(), strict=True):
        if not values:
            raise UserError(f"--grid takes KEY=A,B, such as optimizer.learning_rate=1e-3,3e-3. Got '{assignment}'.")
    return axes


def parse_space(assignments: Sequence[str]) -> dict[str, Distribution]:
    texts = _by_key(assignments, "--search", "Give each key one distribution.")
    return {key: searching.parse_distribution(key, text) for key, text in texts.items()}


def _sampler(asked: Asked, default: searching.Sampler = "tpe") -> searching.Sampler:
    known: dict[str, searching.Sampler] = {"tpe": "tpe", "random": "random"}
    if asked.sampler is not None and asked.sampler.lower() not in known:
        raise UserError(f"--sampler: there is no '{asked.sampler}'. {suggest(asked.sampler, known)}")
    return known[asked.sampler.lower()] if asked.sampler else default


def _from_flags(profile_with: Loader, asked: Asked) -> _Draft:
    for_search = {"--trials": asked.trials, "--prune": asked.prune, "--sampler": asked.sampler}
    if not asked.search:
        if given := [flag for flag, value in for_search.items() if value]:
            raise UserError(f"{given[0]} is for a search. Add --search KEY=DISTRIBUTION, or leave it out.")
        return _Draft(profile_with, parse_axes(asked.grid), minimize=asked.minimize)
    if not asked.trials:
        raise UserError("--search needs to know when to end. Add --trials N.")
    if asked.grid:
        raise UserError("A search has no --grid. Write its values as --search 'KEY=choice(A,B)'.")
    search = Search(
        space=parse_space(asked.search), trials=asked.trials, prune=asked.prune, sampler=_sampler(asked),
        minimize=asked.minimize,
    )  # fmt: skip
    return _Draft(profile_with, search=search, minimize=asked.minimize)


def _from_wandb(
    path: Path, translated: wandb_file.Translated, changes: Sequence[load.Override], asked: Asked
) -> _Draft:
    file, parameters, space = translated.file, translated.parameters, translated.space
    if asked.grid or asked.search:
        raise UserError(f"{path} says what to try, so it takes no --grid or --search. Add them to its `parameters`.")
    metric = asked.metric or (file.metric.name if file.metric else None)
    minimize = asked.minimize or (file.metric is not None and file.metric.goal == "minimize")
    # Weights & Biases judges a run by the last value that it logged.
    own = [
        *(f"environ.{name}={value}" for name, value in translated.environ.items()),
        *["metrics.window=1"] * bool(metric),
    ]
    first = {one.var: str(space[f"vars.{one.var}"].examples()[0]) for one in parameters}
    own += [f"vars.{name}={text}" for name, text in (first | wandb_file.derived_vars(parameters, first)).items()]
    given = [*(load.parse_assignment(assignment, "--set") for assignment in own), *changes]
    fixed = {change.key for change in changes}  # --set takes a parameter out of the sweep
    varying = {key: one for key, one in space.items() if len(one.choices) != 1 and key not in fixed}
    draft = _Draft(lambda cell: command_profile(translated.command, [*given, *cell], metric), minimize=minimize)
    stops_early = file.early_terminate
    search = Search(
        space=varying, trials=0, minimize=minimize, target=file.metric.target if file.metric else None,
        sampler="grid" if file.method == "grid" else _sampler(asked, "tpe" if file.method == "bayes" else "random"),
        prune=asked.prune or stops_early is not None, bands=stops_early.bands() if stops_early else (),
        eta=stops_early.eta if stops_early else 2,
    )  # fmt: skip
    count = asked.trials or file.run_cap or search.size()
    if count > MAX_RUNS:
        cause = "has no end" if math.isinf(count) else f"makes more than {MAX_RUNS:,} runs"
        raise UserError(f"The sweep in {path} {cause}. Add --trials N, or a `run_cap`.")
    search = replace(search, trials=int(count))
    if search.prune or search.target is not None or search.sampler == "tpe" or (metric and search.sampler == "random"):
        draft.search = search
        return draft
    trials: list[Trial] = []  # nothing depends on their results, so they are all known now
    if search.sampler == "random":
        searching.require_optuna()
        for _ in range(int(min(count, search.size()))):
            trials.append(searching.draw(search, trials, draft.profile_with([]).seed or 0))
    drawn = [trial.drawn for trial in trials] or itertools.islice(searching.every_setting(search), int(count))
    draft.cells = [searching.as_settings(one) for one in drawn]
    return draft


def _as_job(profile: Profile, seed_offset: int = 0) -> Profile:
    """A run of a sweep has a known seed, and no TensorBoard or htop unless its profile asks for them."""
    if profile.built_in and profile.steps is None:
        raise UserError("These runs might never end. Give the sweep --steps.")
    seed = ((profile.seed or 0) + seed_offset) % 2**32
    return replace(profile, seed=seed, tensorboard=bool(profile.tensorboard), htop=bool(profile.htop))


def _expand(draft: _Draft, seeds: int) -> list[Profile]:
    """Every setting once before any second seed, so that a sweep cut short still compares them all."""
    axes = draft.axes
    if seeds > 1 and "seed" in map(fold, axes):
        raise UserError("--grid seed=... and --seeds both choose the seeds, so some would run twice. Keep one.")
    if (count := (len(draft.cells) if draft.cells else math.prod(map(len, axes.values()))) * seeds) > MAX_RUNS:
        raise UserError(f"That makes {count:,} runs, and the limit is {MAX_RUNS:,}. Use a smaller grid.")
    cells = draft.cells or [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    profiles = [completed(draft.profile_with(as_overrides(cell, "--grid")), axes) for cell in cells]
    return [_as_job(profile, offset) for offset in range(seeds) for profile in profiles]


def template(profile_with: Loader, space: Mapping[str, Distribution]) -> Profile:
    """The profile that each trial amends. A key that refuses its range is reported now, and not by every trial."""
    examples = {key: distribution.examples() for key, distribution in space.items()}
    first = {key: values[0] for key, values in examples.items()}
    for key, values in examples.items():
        for value in values[1:]:
            profile_with(as_overrides(first | {key: value}))
    return _as_job(profile_with(as_overrides(first)))


def _warn_of_unused(jobs: Sequence[Profile], seeds: int, keys: Sequence[str], tell: Tell) -> None:
    """A script learns of a setting only through a placeholder. Without one, a sweep is one run repeated."""
    if not (samples := [job for job in jobs[:MAX_CHECKED] if not job.built_in]):
        return
    used = {name for job in samples for process in job.processes.values() for name in used_by(job, process)}
    for key in keys:
        if key.startswith("vars.") and key not in used and wandb_file.PARAMETERS not in samples[0].vars:
            tell(f"No command uses {{{key}}}, so its values may change nothing. Add it, as in `--lr {{{key}}}`.")
    if seeds > 1 and "seed" not in used:
        tell("No command uses {seed}, so the script chooses its own seeds. Add it, as in `--seed {seed}`.")


def _draft(source: Path | Sequence[str], changes: Sequence[load.Override], asked: Asked, tell: Tell) -> _Draft:
    if not isinstance(source, Path):
        return _from_flags(lambda cell: command_profile(source, [*changes, *cell], asked.metric), asked)
    if wandb_file.is_sweep_file(root := document.read_mapping(source)):
        return _from_wandb(source, wandb_file.translate(source, root, os.environ), changes, asked)
    tag = load.flag_overrides({"--metric": ("metrics.tag", asked.metric)})

    def profile_with(cell: Sequence[load.Override]) -> Profile:
        profile = load.load_profile(source, [*changes, *cell], tell=tell, choose=chosen.with_choices)
        return load.amend(profile, tag) if tag and not profile.built_in else profile

    draft = _from_flags(profile_with, asked)
    typed = [*(change.key for change in changes), *draft.axes, *(draft.search.space if draft.search else ())]
    listed = starter_kit.grid(root) if starter_kit.is_experiment(root) else {}
    if own := {key: values for key, values in listed.items() if fold(key) not in map(fold, typed)}:
        if draft.search:
            raise UserError(f"{source} has a grid over {', '.join(own)}. In a search, give each a --search or a --set.")
        draft.axes = own | draft.axes
    return draft


def define(
    source: Path | Sequence[str],
    changes: Sequence[load.Override],
    asked: Asked,
    log_dir: Path | None,
    after: str | None,
    tell: Tell,
) -> Sweep:
    """`source` is a profile's file or a command."""
    notices: dict[str, None] = {}  # a profile is loaded once for each setting
    draft = _draft(source, changes, asked, notices.setdefault)
    if (search := draft.search) and asked.seeds > 1:
        raise UserError("A search makes one run for each trial. Give --seeds to a sweep of its best profile.")
    jobs = [template(draft.profile_with, search.space)] if search else _expand(draft, asked.seeds)
    metric = asked.metric if asked.metric and jobs[0].built_in else RETURN
    if draft.minimize:  # so that a table of these runs knows it, wherever they are
        lowest = load.flag_overrides({"--minimize": ("metrics.minimize", "true")})
        jobs = [job if job.built_in else load.amend(job, lowest) for job in jobs]
    if search:
        if search.trials > search.size():
            tell(f"There are only {search.size():.0f} different settings, so the search makes that many trials.")
        search = replace(search, metric=metric, trials=int(min(search.trials, search.size())))
        if jobs[0].target_return is not None and not asked.metric:
            tell(
                f"Each trial ends at a return of {jobs[0].target_return:g}, so all good ones will look alike. "
                "To tell them apart, add --set target_return=null."
            )
    _warn_of_unused(jobs, asked.seeds, [*draft.axes, *(search.space if search else ())], tell)
    for notice in notices:
        tell(notice)
    after, after_dir = find_predecessor(after) if after is not None else (None, None)
    return Sweep(
        profile=source.stem if isinstance(source, Path) else command_name(source), cwd=os.getcwd(),
        log_dir=str(log_dir) if log_dir else None, search=search, metric=metric, minimize=draft.minimize,
        jobs=[replace(job, notify=replace(job.notify, on_end=None)) for job in jobs], on_end=jobs[0].notify.on_end,
        after=after, after_dir=after_dir,
    )  # fmt: skip

"""From `--grid` and `--seeds` to the profile of each run."""

import itertools
import math
import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config import load
from rlaunch.config.binding import fold
from rlaunch.config.placeholders import used_by
from rlaunch.config.schema import Profile

MAX_RUNS = 10_000
MAX_CHECKED = 100

Loader = Callable[[Sequence[load.Override]], Profile]


def split_values(text: str) -> list[str]:
    """A comma inside brackets belongs to a list or mapping."""
    values = (value.strip() for value in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", text))
    return list(dict.fromkeys(filter(None, values)))


def has_repeats(keys: Sequence[str]) -> bool:
    """The names of a user's variables are exact, and a profile's keys may be spelt in several ways."""
    spelt = (key if fold(key.split(".")[0]) == "vars" or "environ" in key.casefold() else fold(key) for key in keys)
    return len(set(spelt)) < len(keys)


def _axis(grid: str) -> list[load.Override]:
    key, equals, text = grid.partition("=")
    if not equals or not (values := split_values(text)):
        raise UserError(f"--grid takes KEY=A,B, such as optimizer.learning_rate=1e-3,3e-3. Got '{grid}'.")
    return [load.parse_assignment(f"{key}={value}", "--grid") for value in values]


def as_job(profile: Profile, seed_offset: int = 0) -> Profile:
    """A run of a sweep has a known seed, and no TensorBoard or htop unless its profile asks for them."""
    if profile.built_in and profile.steps is None:
        raise UserError("These runs might never end. Give the sweep --steps.")
    seed = ((profile.seed or 0) + seed_offset) % 2**32
    return replace(profile, seed=seed, tensorboard=bool(profile.tensorboard), htop=bool(profile.htop))


def expand(profile_with: Loader, grids: Sequence[str], seeds: int) -> list[Profile]:
    """Every setting once before any second seed, so that a sweep cut short still compares them all."""
    axes = [_axis(grid) for grid in grids]
    if has_repeats([axis[0].key for axis in axes]):
        raise UserError("--grid names one key twice. Give all its values in one: KEY=A,B,C.")
    if (count := math.prod(map(len, axes)) * seeds) > MAX_RUNS:
        raise UserError(f"That makes {count:,} runs, and the limit is {MAX_RUNS:,}. Use a smaller grid.")
    cells = [profile_with(cell) for cell in itertools.product(*axes)]
    return [as_job(cell, offset) for offset in range(seeds) for cell in cells]


def warn_of_unused(
    jobs: Sequence[Profile], seeds: int, assignments: Sequence[str], tell: Callable[[str], object]
) -> None:
    """A script learns of a setting only through a placeholder. Without one, a sweep is one run repeated."""
    samples = [job for job in jobs[:MAX_CHECKED] if not job.built_in]
    used = {name for job in samples for process in job.processes.values() for name in used_by(job, process)}
    if not samples:
        return
    for key in (assignment.partition("=")[0].strip() for assignment in assignments):
        if key.startswith("vars.") and key not in used and key[5:] in samples[0].vars:
            tell(f"No command uses {{{key}}}, so its values may change nothing. Add it, as in `--lr {{{key}}}`.")
    if seeds > 1 and "seed" not in used:
        tell("No command uses {seed}, so the script chooses its own seeds. Add it, as in `--seed {seed}`.")

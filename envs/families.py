"""The families of environments. A record imports no emulator, so the command line can read it."""

import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from rlaunch.common.errors import UserError
from rlaunch.common.references import import_object
from rlaunch.envs import protocols
from rlaunch.envs.protocols import PROCGEN_SCORES
from rlaunch.envs.settings import EnvSettings

MIB = 2**20
PROCGEN_SIDE = 64
DOOM_IDS = ("doom-dense", "doom-sparse", "doom-very-sparse")
_MARIO_ID = re.compile(r"(?:mario|supermariobros)-([1-8]-[1-4])(?:-v0)?")
_MINIGRID_ID = re.compile(r"(?:minigrid:)?((?:MiniGrid|BabyAI)-.+)", re.IGNORECASE)
_MUJOCO_TASKS = (
    "Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum", "InvertedPendulum",
    "Pusher", "Reacher", "Swimmer", "Walker2d",
)  # fmt: skip
# Gymnasium's and our own tasks whose observations hold no image or grid.
_VECTOR_ID = re.compile(
    r"(?:(?P<box>BipedalWalker(?:Hardcore)?|LunarLanderContinuous|MountainCarContinuous|Pendulum)|(?P<either>LunarLander)"
    r"|Acrobot|Blackjack|CartPole|CliffWalking|FrozenLake(?:8x8)?|MountainCar|Taxi"
    r"|rlaunch/(?:DelayedWalk|FourRooms|Recall))(?:-v\d+)?",
    re.IGNORECASE,
)
_GYM_KEYS = ("options", "wrappers", "observations", "returns", "action_masks")
_FAMILY_KEYS = (*_GYM_KEYS, "atari", "atari_rows", "mario", "procgen")


def _picture_bytes(settings: EnvSettings) -> int:
    return settings.size[0] * settings.size[1] * (3 if settings.colour else 1)


class Survey(Struct, frozen=True):
    """What a run found out about its environment. It is stored, so that no command has to make one to say it."""

    format: int = 1
    summary: str = ""
    warnings: list[str] = []
    metrics: list[str] = []  # as its family names them

    def lines(self) -> list[str]:
        return [self.summary, *self.warnings]


@dataclass(frozen=True, kw_only=True)
class Family:
    """A maker may be given as `module:name`, so that only the processes that step it import its emulator."""

    name: str
    # The ids to suggest after a typing mistake. Without `parse` they are the only ones, and each is its task's name.
    ids: Sequence[str] = ()
    # From an id to its task's name, or to None for an id of another family.
    parse: Callable[[str], str | None] | None = None

    # One `Game`, from the task's name, the settings, a seed, and whether it will be asked to draw itself.
    make_game: Callable[[str, EnvSettings, int, bool], Any] | str | None = None
    # Or a whole `Env`: from the name, the settings, the seeds, the augmentation and `make_env`'s other keywords.
    make_batch: str | None = None
    # The same task as a Gymnasium environment, for a user's own loop: from its name and the settings.
    make_gymnasium: Callable[[str, EnvSettings], Any] | str | None = None
    keys: tuple[str, ...] = ()  # which of the keys of `env` that only some families have its maker reads

    packages: tuple[str, ...] = ()  # the modules that must be installed
    extra: str | None = None  # the extra of rlaunch that brings them

    metrics: tuple[str, ...] = ()  # the keys of `Game.facts`

    # The keys of `env` that are chosen for all its tasks, in place of fitting a picture's size to each.
    usual_settings: dict[str, Any] = field(default_factory=dict, hash=False)

    # Memory: what the emulator takes once in each process, what each environment takes, and one frame.
    process_bytes: int = 0
    game_bytes: int = 2 * MIB
    frame_bytes: Callable[[EnvSettings], int] = _picture_bytes

    # The scores of a task that count as 0 and 1, or None where there are none.
    reference_scores: Callable[[str, EnvSettings], tuple[float, float] | None] | None = None
    # The rules that a score was earned under, in words. With it, the reference scores are taken as a human's.
    protocol: Callable[[EnvSettings], str] | None = None

    @property
    def has_levels(self) -> bool:
        """Whether `env.procgen` chooses its levels, so that some can be held out."""
        return "procgen" in self.keys

    def task(self, env_id: str) -> str | None:
        if self.parse:
            return self.parse(env_id)
        return next((known for known in self.ids if known.casefold() == env_id.strip().casefold()), None)


def _doom_task(env_id: str) -> str | None:
    folded = env_id.strip().casefold()
    return folded.removeprefix("doom-") if folded in DOOM_IDS else None


def _mario_task(env_id: str) -> str | None:
    match = _MARIO_ID.fullmatch(env_id.strip().casefold())
    return match[1] if match else None


def _minigrid_task(env_id: str) -> str | None:
    match = _MINIGRID_ID.fullmatch(env_id.strip())
    return f"minigrid:{match[1]}" if match else None


_GYM_BATCH, _GYM_ENV = "rlaunch.envs.gym_batch:make_batch", "rlaunch.envs.gym_batch:make_gymnasium_env"
# Gymnasium takes any id, so it comes last.
FAMILIES = (
    Family(
        name="atari", parse=protocols.atari_game, make_game="rlaunch.envs.montezuma:make_game", packages=("ale_py",),
        make_gymnasium="rlaunch.envs.atari:make_gymnasium_env", keys=("atari", "atari_rows"),
        reference_scores=protocols.atari_scores, protocol=protocols.atari_protocol,
        usual_settings=protocols.ATARI_SETTINGS,
    ),
    Family(
        name="doom", ids=DOOM_IDS, parse=_doom_task, make_game="rlaunch.envs.doom:DoomGame",
        packages=("vizdoom",), extra="doom", metrics=("success", "rooms", "cells", "map_share"), game_bytes=14 * MIB,
    ),
    Family(
        name="mario", ids=[f"mario-{world}-{stage}" for world in range(1, 9) for stage in range(1, 5)],
        parse=_mario_task, make_game="rlaunch.envs.mario:make_game", keys=("mario",),
        packages=("gym_super_mario_bros",), extra="mario", metrics=("success", "distance"), game_bytes=4 * MIB,
    ),
    Family(
        name="procgen", ids=list(PROCGEN_SCORES), parse=protocols.procgen_game, keys=("procgen",),
        make_batch="rlaunch.envs.procgen:ProcgenEnv", packages=("envpool",), extra="procgen", process_bytes=480 * MIB,
        frame_bytes=lambda settings: PROCGEN_SIDE**2 * 3 * (2 if settings.augment == "recenter" else 1),
        reference_scores=protocols.procgen_scores,
    ),
    Family(
        name="mujoco", ids=[f"{task}-v{version}" for task in _MUJOCO_TASKS for version in (4, 5)],
        make_batch=_GYM_BATCH, make_gymnasium=_GYM_ENV, keys=_GYM_KEYS,
        packages=("mujoco", "imageio", "gymnasium"), extra="mujoco", process_bytes=40 * MIB,
    ),
    Family(
        name="minigrid", parse=_minigrid_task, make_batch="rlaunch.envs.minigrid:make_batch", make_gymnasium=_GYM_ENV,
        keys=_GYM_KEYS, packages=("minigrid", "gymnasium"), extra="minigrid",
    ),
    Family(
        name="envpool", parse=lambda env_id: env_id if env_id.startswith("envpool:") else None, keys=_GYM_KEYS,
        make_batch=_GYM_BATCH, make_gymnasium=_GYM_ENV, packages=("envpool", "gymnasium"), extra="procgen",
        process_bytes=480 * MIB,
    ),
    Family(
        name="gymnasium", parse=str, make_batch=_GYM_BATCH, make_gymnasium=_GYM_ENV, keys=_GYM_KEYS,
        packages=("gymnasium",),
    ),
)  # fmt: skip


def built_in_family(env_id: str) -> tuple[Family, str]:
    """The family that an id belongs to, and its task's name."""
    return next((family, task) for family in FAMILIES if (task := family.task(env_id)) is not None)


def find_family(settings: EnvSettings) -> tuple[Family, str]:
    """As `built_in_family`, but the user's `env.family` is imported and asked first."""
    if settings.family is None:
        return built_in_family(settings.id)
    family = import_object(settings.family)
    if not isinstance(family, Family):
        raise UserError(f"env.family: '{settings.family}' must be an instance of rlaunch.api.Family.")
    task = family.task(settings.id)
    return built_in_family(settings.id) if task is None else (family, task)


def family_to_plan_for(settings: EnvSettings) -> Family:
    """For the launcher, whose interpreter may lack a module that the workers' has."""
    if settings.family:
        search_path = sys.path
        sys.path = [*search_path, os.getcwd()]
        try:
            with suppress(ImportError):
                return find_family(settings)[0]
        finally:
            sys.path = search_path
    return built_in_family(settings.id)[0]


def known_ids() -> list[str]:
    return [env_id for family in FAMILIES for env_id in family.ids]


def install_command(family: str, python: str = sys.executable) -> str:
    return shlex.join([python, "-m", "pip", "install", f".[{family}]"]) + "  # in your clone of rlaunch"


def require_packages(user: str, packages: Iterable[str], extra: str | None) -> None:
    """Refuses to go on where `user`, such as an id, lacks one of its packages."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        if extra:
            raise UserError(f"{user} needs the extra '{extra}': {install_command(extra)}")
        raise UserError(f"{user} needs {' and '.join(missing)}, which {sys.executable} lacks. Install it there.")


def frame_bytes(settings: EnvSettings) -> int:
    """Of one frame. A family that does not say is taken for one with images."""
    return family_to_plan_for(settings).frame_bytes(settings)


def process_bytes(settings: EnvSettings) -> int:
    """What a worker's batch of environments takes."""
    family = family_to_plan_for(settings)
    return family.process_bytes + settings.batch * family.game_bytes


def can_recenter(settings: EnvSettings) -> bool:
    """Whether `env.augment: recenter` can find the player."""
    return protocols.procgen_game(settings.id) == "fruitbot"


def clips_rewards(settings: EnvSettings) -> bool:
    """Whether the task's protocol has agents learn from clipped rewards. Only Atari's does."""
    return family_to_plan_for(settings).name == "atari"


def known_spaces(settings: EnvSettings) -> tuple[frozenset[str] | None, str | None]:
    """The kinds of an observation's parts and the kind of action, each None unless the id alone tells."""
    family = family_to_plan_for(settings)
    if settings.family or settings.wrappers:
        return None, None
    if family.name in ("atari", "doom", "mario", "procgen"):
        return frozenset({"image"}), "discrete"
    if family.name == "minigrid":
        return frozenset({"grid", "vector"}) if settings.observations == "auto" else None, "discrete"
    if family.name == "mujoco":
        return frozenset({"vector"}), "box"
    if match := _VECTOR_ID.fullmatch(settings.id.strip()):
        return frozenset({"vector"}), "box" if match["box"] else None if match["either"] else "discrete"
    return None, None


def unread_keys(settings: EnvSettings) -> dict[str, str]:
    """The keys of `env` that change nothing in this task, each with the reason."""
    family, (parts, _) = family_to_plan_for(settings), known_spaces(settings)
    unread = {key: f"{settings.id} does not read it" for key in _FAMILY_KEYS if key not in family.keys}
    if family.name == "procgen":
        unread |= dict.fromkeys(("size", "colour"), "Procgen's images are kept as they are, 64x64 and in colour")
    elif parts == frozenset({"vector"}):
        unread |= dict.fromkeys(("size", "colour", "frames", "observations"), f"{settings.id} gives no image or grid")
    elif parts and "image" not in parts:
        unread |= dict.fromkeys(("size", "colour"), f"{settings.id} gives no image")
    return unread


def normalised_score(settings: EnvSettings, score: float) -> float | None:
    """The score on a scale from the family's lower reference score, at 0, to its higher one, at 1."""
    family, task = find_family(settings)
    scores = family.reference_scores(task, settings) if family.reference_scores else None
    return None if scores is None else (score - scores[0]) / (scores[1] - scores[0])


def protocol_of(settings: EnvSettings) -> str | None:
    """The rules that a score was earned under, in a family whose published scores depend on them."""
    family, _ = find_family(settings)
    return family.protocol(settings) if family.protocol else None

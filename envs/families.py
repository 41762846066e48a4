"""The table of environment families. It imports no emulator, so the command line can use it."""

import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from rlaunch.common.errors import UserError
from rlaunch.common.references import import_object
from rlaunch.envs import atari_rules, atari_scores
from rlaunch.envs.family import MIB, Family
from rlaunch.envs.settings import EnvSettings

PROCGEN_SIDE = 64
# The lowest and highest scores in easy and in hard mode, from Cobbe et al. 2020, arXiv 1912.01588, appendix C.
PROCGEN_SCORES = {
    "bigfish": ((1, 40), (0, 40)),
    "bossfight": ((0.5, 13), (0.5, 13)),
    "caveflyer": ((3.5, 12), (2, 13.4)),
    "chaser": ((0.5, 13), (0.5, 14.2)),
    "climber": ((2, 12.6), (1, 12.6)),
    "coinrun": ((5, 10), (5, 10)),
    "dodgeball": ((1.5, 19), (1.5, 19)),
    "fruitbot": ((-1.5, 32.4), (-0.5, 27.2)),
    "heist": ((3.5, 10), (2, 10)),
    "jumper": ((3, 10), (1, 10)),
    "leaper": ((3, 10), (1.5, 10)),
    "maze": ((5, 10), (4, 10)),
    "miner": ((1.5, 13), (1.5, 20)),
    "ninja": ((3.5, 10), (2, 10)),
    "plunder": ((4.5, 30), (3, 30)),
    "starpilot": ((2.5, 64), (1.5, 35)),
}
DOOM_IDS = ("doom-dense", "doom-sparse", "doom-very-sparse")
_PROCGEN_ID = re.compile(r"(?:procgen:)?(?:procgen-)?([a-z]+)(?:-v0)?")
_MARIO_ID = re.compile(r"(?:mario|supermariobros)-([1-8]-[1-4])(?:-v0)?")
_MINIGRID_ID = re.compile(r"(?:minigrid:)?((?:MiniGrid|BabyAI)-.+)", re.IGNORECASE)
_MUJOCO_TASKS = (
    "Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum", "InvertedPendulum",
    "Pusher", "Reacher", "Swimmer", "Walker2d",
)  # fmt: skip


def _doom_game(env_id: str) -> str | None:
    folded = env_id.strip().casefold()
    return folded.removeprefix("doom-") if folded in DOOM_IDS else None


def _mario_game(env_id: str) -> str | None:
    match = _MARIO_ID.fullmatch(env_id.strip().casefold())
    return match[1] if match else None


def procgen_game(env_id: str) -> str | None:
    folded = env_id.strip().casefold()
    match = _PROCGEN_ID.fullmatch(folded)
    # A bare `Maze-v0` is more likely the user's own.
    if match and match[1] in PROCGEN_SCORES and (folded == match[1] or folded.startswith("procgen")):
        return match[1]
    return None


def _procgen_scores(game: str, settings: EnvSettings) -> tuple[float, float] | None:
    mode = settings.procgen.distribution_mode
    return PROCGEN_SCORES[game][mode == "hard"] if mode in ("easy", "hard") else None


def _minigrid_game(env_id: str) -> str | None:
    match = _MINIGRID_ID.fullmatch(env_id.strip())
    return f"minigrid:{match[1]}" if match else None


_GYM_GAME, _GYM_ENV = "rlaunch.envs.gym:make_game", "rlaunch.envs.gym:make_gymnasium_env"
# Gymnasium takes any id, so it comes last.
FAMILIES = (
    Family(
        name="atari", parse=atari_rules.atari_game, make_game="rlaunch.envs.atari:make_game", packages=("ale_py",),
        make_gymnasium="rlaunch.envs.atari:make_gymnasium_env", crops=True,
        reference_scores=atari_scores.reference_scores, protocol=atari_rules.protocol,
    ),
    Family(
        name="doom", ids=DOOM_IDS, parse=_doom_game, make_game="rlaunch.envs.doom:make_game",
        packages=("vizdoom",), extra="doom", metrics=("success", "rooms", "cells", "map_share"), game_bytes=14 * MIB,
    ),
    Family(
        name="mario", ids=[f"mario-{world}-{stage}" for world in range(1, 9) for stage in range(1, 5)],
        parse=_mario_game, make_game="rlaunch.envs.mario_rules:make_game",
        packages=("gym_super_mario_bros",), extra="mario", metrics=("success", "distance"), game_bytes=4 * MIB,
    ),
    Family(
        name="procgen", ids=list(PROCGEN_SCORES), parse=procgen_game, make_batch="rlaunch.envs.procgen:ProcgenEnv",
        packages=("envpool",), extra="procgen", process_bytes=480 * MIB,
        frame_bytes=lambda settings: PROCGEN_SIDE**2 * 3 * (2 if settings.augment == "recenter" else 1),
        reference_scores=_procgen_scores, has_levels=True, recenters=("fruitbot",),
    ),
    Family(
        name="mujoco", ids=[f"{task}-v{version}" for task in _MUJOCO_TASKS for version in (4, 5)],
        make_game=_GYM_GAME, make_gymnasium=_GYM_ENV, keys=("options", "wrappers"),
        packages=("mujoco", "imageio", "gymnasium"), extra="mujoco", process_bytes=40 * MIB,
    ),
    Family(
        name="minigrid", parse=_minigrid_game, make_game="rlaunch.envs.minigrid:make_game", make_gymnasium=_GYM_ENV,
        keys=("options", "wrappers"), packages=("minigrid", "gymnasium"), extra="minigrid",
    ),
    Family(
        name="gymnasium", parse=str, make_game=_GYM_GAME, make_gymnasium=_GYM_ENV, keys=("options", "wrappers"),
        packages=("gymnasium",), similar_rewards=False,
    ),
)  # fmt: skip
EXTRAS = {family.extra: family.packages[0] for family in FAMILIES if family.extra}
METRICS = tuple(dict.fromkeys(name for family in FAMILIES for name in family.metrics))


def built_in_family(env_id: str) -> tuple[Family, str]:
    """The family that an id belongs to, and its game's name."""
    return next((family, game) for family in FAMILIES if (game := family.game(env_id)) is not None)


def find_family(settings: EnvSettings) -> tuple[Family, str]:
    """As `built_in_family`, but the user's `env.family` is imported and asked first."""
    if settings.family is None:
        return built_in_family(settings.id)
    family = import_object(settings.family)
    if not isinstance(family, Family):
        raise UserError(f"env.family: '{settings.family}' must be an instance of rlaunch.api.Family.")
    game = family.game(settings.id)
    return built_in_family(settings.id) if game is None else (family, game)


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


class Title(NamedTuple):
    family: str
    name: str


def identify(env_id: str) -> Title | None:
    """The family and the game of an id that needs an extra."""
    family, game = built_in_family(env_id)
    return Title(family.name, game) if family.extra else None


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
    """What a worker's batch of games takes."""
    family = family_to_plan_for(settings)
    return family.process_bytes + settings.batch * family.game_bytes


def can_recenter(settings: EnvSettings) -> bool:
    family, game = built_in_family(settings.id)
    return game in family.recenters


def normalised_score(settings: EnvSettings, score: float) -> float | None:
    """The score on a scale from the family's lower reference score, at 0, to its higher one, at 1."""
    family, game = find_family(settings)
    scores = family.reference_scores(game, settings) if family.reference_scores else None
    return None if scores is None else (score - scores[0]) / (scores[1] - scores[0])


def protocol_of(settings: EnvSettings) -> str | None:
    """The rules that a score was earned under, in a family whose published scores depend on them."""
    family, _ = find_family(settings)
    return family.protocol(settings) if family.protocol else None

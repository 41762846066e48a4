"""From a profile's `env` section to a batch of environments."""

import importlib.util
from collections.abc import Sequence

import numpy as np

from rlaunch.common.errors import UserError
from rlaunch.envs import atari, families
from rlaunch.envs.augment import make_augmenter
from rlaunch.envs.base import Env, Game
from rlaunch.envs.settings import EnvSettings


def derive_seeds(count: int, *origin: int) -> list[int]:
    """Independent seeds, so that run 0's second worker never repeats run 1's first."""
    return np.random.SeedSequence(origin).generate_state(count).tolist()


def make_env(settings: EnvSettings, seeds: Sequence[int], render: bool = False, training: bool = False) -> Env:
    """One game for each seed. With `render`, the first can draw itself. Masks and noise are for `training` only."""
    rules, (family, name) = atari.parse_id(settings.id), families.identify(settings.id) or ("", "")
    if settings.options and (rules or family):
        raise UserError(f"{settings.id} takes no env.options. Remove them; Procgen's go under env.procgen.")
    if family and importlib.util.find_spec(families.EXTRAS[family]) is None:
        raise UserError(f"{settings.id} needs the extra '{family}': {families.install_command(family)}")
    augment = make_augmenter(settings.augment, seeds[0], training)
    games: Sequence[Game]
    if family == "procgen":
        from rlaunch.envs.procgen import ProcgenEnv

        return ProcgenEnv(name, settings, seeds, augment)
    if family == "doom":
        from rlaunch.envs.doom import DoomGame

        games = [DoomGame(name, settings, seed) for seed in seeds]
    elif family == "mario":
        from rlaunch.envs.mario import MarioGame

        games = [MarioGame(name, settings) for _ in seeds]
    elif rules:
        games = [atari.AtariGame(rules, settings, seed) for seed in seeds]
    else:
        from rlaunch.envs.gym import GymGame

        games = [GymGame(settings, seed, render and slot == 0) for slot, seed in enumerate(seeds)]
    return Env(games, settings.frames, settings.max_steps, augment)

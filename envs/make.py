"""From a profile's `env` section to a batch of environments."""

import os
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.common.references import import_object
from rlaunch.envs.augment import make_augmenter
from rlaunch.envs.base import Env
from rlaunch.envs.families import find_family, require_packages
from rlaunch.envs.settings import EnvSettings


def derive_seeds(count: int, *origin: int) -> list[int]:
    """Independent seeds, so that run 0's second worker never repeats run 1's first."""
    return np.random.SeedSequence(origin).generate_state(count).tolist()


def _loaded(maker: Callable[..., Any] | str) -> Callable[..., Any]:
    return import_object(maker) if isinstance(maker, str) else maker


def make_plain_env(settings: EnvSettings, options: dict[str, Any]) -> Any:
    """A Gymnasium environment with its wrappers and none of rlaunch's preprocessing."""
    family, name = find_family(settings)
    if family.make_gymnasium is None:
        raise UserError(f"rlaunch plays {settings.id} without Gymnasium, so make its environment yourself.")
    return _loaded(family.make_gymnasium)(name, replace(settings, options=settings.options | options))


def make_env(
    settings: EnvSettings, seeds: Sequence[int], render: bool = False, training: bool = False, seed_globals: bool = True
) -> Env:
    """One game for each seed. With `render`, the first can draw itself. Masks and noise are for `training` only.

    Many environments draw from Python's or NumPy's global generator, so the first seed seeds those too.
    """
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or a process that has drawn with pygame ignores SIGTERM
    if seed_globals:
        random.seed(seeds[0])
        np.random.seed(seeds[0] % 2**32)
    family, name = find_family(settings)
    for key in ("options", "wrappers"):
        if getattr(settings, key) and key not in family.keys:
            raise UserError(
                f"{settings.id} takes no env.{key}, since rlaunch plays it without Gymnasium. Remove them. "
                "Procgen's options go under env.procgen, and `ale_py:ALE/Pong-v5` is Atari through Gymnasium."
            )
    require_packages(settings.id, family.packages, family.extra)
    augment = make_augmenter(settings.augment, seeds[0], training)
    maker = family.make_batch or family.make_game
    if maker is None:
        raise UserError(f"The family '{family.name}' has no maker. Give it `make_game`.")
    make = _loaded(maker)
    try:
        if family.make_batch:
            env: Env = make(name, settings, seeds, augment)
        else:
            games = [make(name, settings, seed, render and slot == 0) for slot, seed in enumerate(seeds)]
            env = Env(games, settings.frames, settings.max_steps, augment)
    except ModuleNotFoundError as error:
        fix = "Install it, or work in the folder that holds it."
        if error.name == "gym":
            fix = "It is written for the old gym package: install gym, or change its imports to gymnasium."
        raise UserError(f"{settings.id}: {error}. {fix}") from None
    env.metrics = family.metrics
    if training and settings.stagger:
        env.stagger(settings.stagger)
    return env

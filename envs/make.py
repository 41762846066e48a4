"""From a profile's `env` section to a batch of environments."""

from collections.abc import Sequence

from rlaunch.basics import UserError
from rlaunch.envs import atari
from rlaunch.envs.base import Env, Game
from rlaunch.envs.settings import EnvSettings


def make_env(settings: EnvSettings, seeds: Sequence[int], render: bool = False) -> Env:
    """One game for each seed. With `render`, the first can draw itself."""
    games: Sequence[Game]
    if rules := atari.parse_id(settings.id):
        if settings.options:
            raise UserError("Atari games take their rules from the id. Remove env.options.")
        games = [atari.AtariGame(rules, settings, seed) for seed in seeds]
    else:
        from rlaunch.envs.gym import GymGame

        games = [GymGame(settings, seed, render and slot == 0) for slot, seed in enumerate(seeds)]
    return Env(games, settings.frames, settings.max_steps)

"""Procgen's 16 games (Cobbe et al. 2020), through envpool's build."""

from collections.abc import Callable, Sequence
from typing import Any

import envpool
import numpy as np
from msgspec.structs import asdict

from rlaunch.common.errors import UserError
from rlaunch.envs.base import Array, Step
from rlaunch.envs.batch import Env, Game
from rlaunch.envs.settings import EnvSettings

_QT_FIX = "On Debian or Ubuntu: sudo apt install libqt5gui5"


class _Slot(Game):
    """One environment's share of the pool's latest step."""

    actions = 15

    def __init__(self, pool: Any, index: int) -> None:
        self._pool, self._index = pool, np.array([index], np.int32)
        self.frame: Array
        self.outcome = (0.0, False, False)

    def reset(self) -> Array:
        # Left alone, envpool would spend the next step on this and ignore its action.
        self.frame = self._pool.reset(self._index)[0][0]
        return self.frame

    def step(self, action: int) -> tuple[Array, float, bool, bool]:
        return self.frame, *self.outcome

    def render(self) -> Array:
        return self.frame


def _make_pool(game: str, settings: EnvSettings, seeds: Sequence[int]) -> Any:
    options = asdict(settings.procgen)
    mode, prefix = options.pop("distribution_mode"), game.title()
    modes = [task[len(prefix) : -3].lower() for task in envpool.list_all_envs() if task.startswith(prefix)]
    if mode not in modes:
        known = [name for name in ("easy", "hard", "extreme", "memory", "exploration") if name in modes]
        raise UserError(f"env.procgen.distribution_mode: {game} has no '{mode}'. Choose from: {', '.join(known)}.")
    try:
        return envpool.make_gymnasium(
            f"{prefix}{mode.title()}-v0", num_envs=len(seeds), num_threads=1, channel_first=False,
            seed=[seed % 2**31 for seed in seeds], **options,
        )  # fmt: skip
    except ImportError as error:
        raise UserError(f"Procgen needs the system's Qt 5: {error.__cause__ or error}. {_QT_FIX}") from None


class ProcgenEnv(Env):
    def __init__(
        self, game: str, settings: EnvSettings, seeds: Sequence[int], augment: Callable[[Array], Array] | None,
        **_: Any,
    ) -> None:  # fmt: skip
        self._pool = _make_pool(game, settings, seeds)
        self._slots = [_Slot(self._pool, index) for index in range(len(seeds))]
        super().__init__(self._slots, settings.frames, settings.max_steps, augment)

    def step(self, actions: Sequence[Any] | Array) -> Step:
        frames, rewards, terminated, truncated, info = self._pool.step(np.array(actions, np.int32))
        outcomes = zip(rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
        for index, frame, outcome in zip(info["env_id"].tolist(), frames, outcomes, strict=True):
            self._slots[index].frame, self._slots[index].outcome = frame, outcome
        return super().step(actions)

"""The environments of one worker or actor. No torch here."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from rlaunch.config.schema import Profile
from rlaunch.envs.base import Array, Part, Step
from rlaunch.envs.batch import Game
from rlaunch.envs.families import find_family
from rlaunch.envs.make import derive_seeds, make_env, study
from rlaunch.envs.settings import EnvSettings
from rlaunch.runs.records import Visits
from rlaunch.runs.rundir import RunDir
from rlaunch.train.novelty import Novelty

FIRST_SAVE_SECONDS, SAVE_SECONDS = 1.0, 10.0


def _restore_visits(envs: Sequence[Game], earlier: Visits) -> None:
    for env, counts in zip(envs, earlier.counts, strict=False):  # a resume may change the batch
        if (empty := env.visits()) is not None and len(counts) == empty.size:
            env.add_visits(np.reshape(counts, empty.shape))


class WorkerEnvs:
    def __init__(self, run: RunDir, profile: Profile, name: str, index: int) -> None:
        manifest, record = run.manifest(), run.record(name).read()
        # A restarted or resumed process must not replay its earlier episodes.
        life = (len(manifest.launches), record.restarts if record else 0)
        self.seed, *env_seeds = derive_seeds(profile.training_env.batch + 1, manifest.seed, index, *life)
        clip_seconds = profile.clip_every_seconds if index == 0 and manifest.tensorboard else None
        self.env = make_env(
            profile.training_env, env_seeds, bool(clip_seconds), training=True, state=run.wrapper_state.read()
        )
        self._wrapper_state = run.wrapper_state if index == 0 else None
        self._save_due = time.monotonic() + FIRST_SAVE_SECONDS
        self._visits = run.visits(name) if self.env.envs[0].visits() is not None else None
        if self._visits and (earlier := self._visits.read()):
            _restore_visits(self.env.envs, earlier)
        self._novelty, self._novelty_path = None, run.novelty(name)
        if weight := profile.agent.curiosity.count_weight:
            self._novelty = Novelty(weight, self.env.frame_shape, self.env.observations)
            self._novelty.load(self._novelty_path)
        self._recorder = None
        if clip_seconds:
            from rlaunch.train.events import VideoRecorder  # TensorBoard is slow to import

            self._recorder = VideoRecorder(run.clips, self.env, clip_seconds)

    def step(self, actions: Sequence[Any] | Array) -> Step:
        step = self.env.step(actions)
        return self._novelty.rewarded(step) if self._novelty else step

    def _save_exploration(self) -> None:
        """So that a restart or a resume begins with neither an empty map nor a bonus for everything."""
        if self._visits:
            self._visits.write(Visits([np.ravel(env.visits()).tolist() for env in self.env.envs]))  # type: ignore[arg-type]
        if self._novelty:
            self._novelty.save(self._novelty_path)

    def observe(self, global_step: int) -> None:
        if (now := time.monotonic()) >= self._save_due:
            self._save_due = now + SAVE_SECONDS
            with suppress(OSError):  # the keeper reports a full disk
                self._save_exploration()
        if self._wrapper_state and (state := self.env.wrapper_state_if_moved()):
            with suppress(OSError):  # the keeper reports a full disk
                self._wrapper_state.write(state)
        if self._recorder:
            self._recorder.observe(global_step)


def describe(settings: dict[str, Any]) -> dict[str, Any]:
    """The fields of `chosen.Task`, for the launcher, which imports no environment."""
    given = msgspec.convert(settings, EnvSettings)
    protocol = find_family(given)[0].usual_settings
    found = study(msgspec.convert(settings | protocol, EnvSettings), fits_pictures="size" not in protocol)
    spaces, env = found.spaces, found.settings
    parts = spaces.parts or (Part("", "image" if spaces.is_image else "vector", spaces.shape),)
    picture = next((part.shape[:2] for part in parts if part.kind == "image"), None)
    fitted = {"size": env.size, "colour": env.colour} if picture else {"frames": 1}
    seen = " and ".join(part.describe() for part in parts)
    return {
        "env": fitted | protocol,
        "picture": picture,
        "has_grid": any(part.kind == "grid" for part in parts),
        "frame_bytes": math.prod(spaces.shape) * (1 if spaces.is_image else 4) // (env.frames if picture else 1),
        "action_kind": spaces.action_kind,
        "actions": spaces.actions,
        "summary": f"{seen}; {spaces.describe_actions()}",
        **{key: value for key, value in found._asdict().items() if key not in ("settings", "spaces")},
    }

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
from rlaunch.runs.files import Record
from rlaunch.runs.records import Visits
from rlaunch.runs.rundir import RunDir
from rlaunch.train.novelty import Novelty

FIRST_SAVE_SECONDS, SAVE_SECONDS = 1.0, 10.0


class VisitKeeper:
    """Keeps where the environments have been, so that a restart or a resume does not begin with an empty map."""

    def __init__(self, record: Record[Visits], envs: Sequence[Game]) -> None:
        self._record, self._envs = record, envs
        empty = envs[0].visits()
        self._due = math.inf if empty is None else time.monotonic() + FIRST_SAVE_SECONDS
        if empty is not None and (earlier := record.read()):
            for env, counts in zip(envs, earlier.counts, strict=False):  # a resume may change the batch
                if len(counts) == empty.size:
                    env.add_visits(np.reshape(counts, empty.shape))

    def save_if_due(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + SAVE_SECONDS
            with suppress(OSError):  # the keeper reports a full disk
                self._record.write(Visits([np.ravel(env.visits()).tolist() for env in self._envs]))  # type: ignore[arg-type]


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
        self._visits = VisitKeeper(run.visits(name), self.env.envs)
        self._novelty, self._novelty_path, self._novelty_due = None, run.novelty(name), time.monotonic() + SAVE_SECONDS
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

    def observe(self, global_step: int) -> None:
        self._visits.save_if_due()
        if self._novelty and (now := time.monotonic()) >= self._novelty_due:
            self._novelty_due = now + SAVE_SECONDS
            with suppress(OSError):  # the keeper reports a full disk
                self._novelty.save(self._novelty_path)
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

"""From a profile's `env` section to a batch of environments, and a survey of what the agent will see of them."""

import itertools
import math
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rlaunch.common.errors import UserError
from rlaunch.common.references import import_object
from rlaunch.envs.augment import make_augmenter
from rlaunch.envs.base import Spaces, Step
from rlaunch.envs.batch import Env
from rlaunch.envs.families import Survey, find_family, require_packages
from rlaunch.envs.observations import GridReader, ImageReader, Observer, Reader
from rlaunch.envs.settings import EnvSettings
from rlaunch.envs.wrappers import WrapperState

SURVEY_STEPS = 300
SURVEY_SECONDS = 2.0
# Shrinking any large picture merges a few states that differ by a pixel.
MAX_MERGED_SHARE = 0.1
MAX_SYMBOL = 32
# The longer side of a picture is the first of these at which nearly all pairs of its states still differ clearly.
PICTURE_SIDES = (42, 64, 84, 128, 256)
CLEAR_DIFFERENCE, MAX_BLURRED_SHARE = 8, 0.02


def derive_seeds(count: int, *origin: int) -> list[int]:
    """Independent seeds, so that run 0's second worker never repeats run 1's first."""
    return np.random.SeedSequence(origin).generate_state(count).tolist()


def _loaded(maker: Callable[..., Any] | str) -> Callable[..., Any]:
    return import_object(maker) if isinstance(maker, str) else maker


def make_plain_env(settings: EnvSettings, state: dict[str, Any] | None = None) -> Any:
    """A Gymnasium environment with its wrappers, whose `state` no longer changes, and none of our preprocessing."""
    family, name = find_family(settings)
    if family.make_gymnasium is None:
        raise UserError(f"rlaunch plays {settings.id} without Gymnasium, so make its environment yourself.")
    env = _loaded(family.make_gymnasium)(name, settings)
    WrapperState([env], state, training=False)
    return env


def make_env(
    settings: EnvSettings, seeds: Sequence[int], render: bool = False, training: bool = False,
    seed_globals: bool = True, state: dict[str, Any] | None = None,
) -> Env:  # fmt: skip
    """One environment for each seed. With `render`, the first can draw itself.

    `state` is an earlier `wrapper_state()`. Only in `training` does it change further, and do masks and noise apply.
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
            env: Env = make(name, settings, seeds, augment, render=render, training=training, state=state)
        else:
            envs = [make(name, settings, seed, render and slot == 0) for slot, seed in enumerate(seeds)]
            env = Env(envs, settings.frames, settings.max_steps, augment)
    except ModuleNotFoundError as error:
        fix = "Install it, or work in the folder that holds it."
        if error.name == "gym":
            fix = "It is written for the old gym package: install gym, or change its imports to gymnasium."
        raise UserError(f"{settings.id}: {error}. {fix}") from None
    env.metrics = family.metrics
    if training and settings.stagger:
        env.stagger(settings.stagger)
    return env


def _summary(env: Env) -> str:
    shape = (*env.spaces.shape[:-1], env.spaces.shape[-1] // env.frames)
    observer = env.observer or Observer([Reader(shape=shape)])
    text = f"The agent sees {observer.describe()}" + f", in a stack of the last {env.frames}" * (env.frames > 1)
    text += f", and takes {env.spaces.describe_actions()}."
    if observer.left_out:
        text += f" Left out, as text or of no fixed size: {', '.join(part.name for part in observer.left_out)}."
    return text


def _fingerprint(value: Any) -> Hashable:
    return hash(value.tobytes() if isinstance(value, np.ndarray) else repr(value))


def _sample(env: Env, observer: Observer) -> dict[Reader, list[Any]]:
    """For each part that loses something, the distinct values that random play gives."""
    lossy = [reader for reader in observer.readers if isinstance(reader, ImageReader | GridReader)]
    seen: dict[Reader, dict[Hashable, Any]] = defaultdict(dict)
    generator, deadline, first = np.random.default_rng(0), time.monotonic() + SURVEY_SECONDS, env.envs[0]
    for step in range(SURVEY_STEPS if lossy or observer.left_out else 0):
        if step % 30 == 29 and observer.left_out:  # text tends to change only between episodes
            first.reset()
        env.step(env.random_actions(generator))
        for reader in (*lossy, *observer.left_out):
            value = reader.pick(first.observation)
            seen[reader][_fingerprint(value)] = value.copy() if isinstance(value, np.ndarray) else value
        if time.monotonic() > deadline:
            break
    return {reader: list(values.values()) for reader, values in seen.items()}


def _image_warning(reader: ImageReader, values: list[Any]) -> str | None:
    def count_after(candidate: ImageReader) -> int:
        return len({_fingerprint(candidate.read(value)) for value in values})

    label = f"'{reader.name}'" if reader.key else "the image"
    kept, enough = count_after(reader), (1 - MAX_MERGED_SHARE) * len(values)
    if kept >= enough:
        return None
    if max(np.max(value) for value in values) < MAX_SYMBOL:
        fix = "Its values are all small, like symbols: `--set env.observations=grid` keeps them as they are."
    elif reader.grey and count_after(replace(reader, grey=None)) >= enough:
        fix = "They differ in colour, and the image is made grey: add `--set env.colour=true`."
    else:
        fix = "They differ in detail that is lost in resizing: raise env.size, or add `--set env.observations=grid`."
    return (
        f"Preprocessing makes different states equal: {len(values)} states of {label} reach the agent as {kept}. {fix}"
    )


def survey(env: Env) -> Survey:
    """This may play `env` at random for a moment."""
    warnings = list[str]()
    samples = _sample(env, env.observer) if env.observer and env.envs[0].observation is not None else {}
    for reader, values in samples.items():
        if isinstance(reader, ImageReader):
            warnings += filter(None, [_image_warning(reader, values)])
        elif isinstance(reader, GridReader):
            warnings += any(map(reader.clips, values)) * [
                f"Preprocessing makes different states equal: {reader.name or 'the grid'} holds values outside the "
                "bounds of its space, which are clipped. Correct the bounds, or add `--set env.observations=vector`."
            ]
        elif len(values) > 1:
            warnings.append(
                f"Preprocessing makes different states equal: '{reader.name}' changes, and the agent does not see it. "
                "If the task depends on it, add a wrapper to env.wrappers that turns it into numbers."
            )
    return Survey(summary=_summary(env), warnings=warnings, metrics=list(env.metrics))


class Study(NamedTuple):
    """What there is to know of a task before choosing an agent for it."""

    settings: EnvSettings  # with the size and colour at which its pictures keep its states apart
    spaces: Spaces  # under those settings
    reward_threshold: float | None
    episode_steps: int | None
    batch_multiple: int
    step_seconds: float  # of CPU time
    costs: list[float]  # the distinct rewards of random play, negated


def _random_play(env: Env) -> Iterator[Step]:
    generator, deadline = np.random.default_rng(0), time.process_time() + SURVEY_SECONDS
    while time.process_time() < deadline:
        yield env.step(env.random_actions(generator))


def _difference(first: Any, second: Any) -> int:
    return int(abs(first.astype(np.int16) - second).max())


def _fitted_picture(reader: ImageReader, pictures: list[Any]) -> tuple[tuple[int, int], bool]:
    """Its size, and whether it has colour. Two things of different colours can turn the same grey, so that is kept."""
    colour = reader.length("c") == 3 and any(np.ptp(reader.arranged(one), axis=3).any() for one in pictures)
    whole = (len(range(reader.length("h"))[slice(*reader.rows or (None,))]), reader.length("w"))
    reader = replace(reader, grey=None) if colour else reader
    # States that follow each other differ least.
    pairs = [(n - gap, n) for gap in (1, 7) for n in range(gap, len(pictures))]
    pairs = [(a, b) for a, b in pairs if _difference(pictures[a], pictures[b]) >= CLEAR_DIFFERENCE]
    for side in PICTURE_SIDES:
        height, width = (max(round(length * min(side / max(whole), 1)), 1) for length in whole)
        seen = [replace(reader, size=(height, width)).read(picture) for picture in pictures]
        if sum(_difference(seen[a], seen[b]) < CLEAR_DIFFERENCE for a, b in pairs) <= MAX_BLURRED_SHARE * len(pairs):
            break
    return (height, width), colour


def study(settings: EnvSettings, fits_pictures: bool = True) -> Study:
    """Plays the task at random for a moment."""
    with closing(make_env(settings, [0], seed_globals=False)) as env:
        all_readers = env.observer.readers if env.observer and fits_pictures else ()
        readers = [reader for reader in all_readers if isinstance(reader, ImageReader)]
        pictures: list[list[Any]] = [[] for _ in readers]
        began, steps, costs = time.process_time(), 0, set[float]()
        for step in itertools.islice(_random_play(env), SURVEY_STEPS // 2):
            steps += 1
            costs.add(-float(step.rewards[0]))
            for reader, own in zip(readers, pictures, strict=True):
                own.append(np.array(reader.pick(env.latest_observation(0)), np.uint8))
        seconds, threshold = (
            (time.process_time() - began) / steps / env.batch_multiple,
            env.reward_threshold(_random_play(env)),
        )
    spaces = env.spaces
    if fits := list(map(_fitted_picture, readers, pictures)):
        size = max((size for size, _ in fits), key=math.prod)
        settings = msgspec.structs.replace(settings, size=size, colour=any(colour for _, colour in fits))
        with closing(make_env(settings, [0], seed_globals=False)) as fitted:
            spaces = fitted.spaces
    limit = min(filter(None, (env.episode_steps, settings.max_steps)), default=None)
    return Study(settings, spaces, threshold, limit, env.batch_multiple, seconds, sorted(costs))

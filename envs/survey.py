"""What an agent will see of an environment, and what it will miss."""

import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from rlaunch.envs.base import Env
from rlaunch.envs.family import Survey
from rlaunch.envs.observations import GridReader, ImageReader, Observer, Reader

STEPS = 300
SECONDS = 2.0
# Shrinking any large picture merges a few states that differ by a pixel.
MAX_MERGED_SHARE = 0.1
MAX_SYMBOL = 32


def summary(env: Env) -> str:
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
    random, deadline, game = np.random.default_rng(0), time.monotonic() + SECONDS, env.games[0]
    for step in range(STEPS if lossy or observer.left_out else 0):
        if step % 30 == 29 and observer.left_out:  # text tends to change only between episodes
            game.reset()
        env.step(env.spaces.random_actions(random, len(env.games)))
        for reader in (*lossy, *observer.left_out):
            value = reader.pick(game.observation)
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
    warnings = env.games[0].warnings()
    samples = _sample(env, env.observer) if env.observer and env.games[0].observation is not None else {}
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
    return Survey(summary=summary(env), warnings=warnings, metrics=list(env.metrics))

"""`rlaunch watch`: the pictures of a checkpoint at play, for the terminal or for a video file."""

import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from rlaunch.envs.base import Array
from rlaunch.envs.make import derive_seeds
from rlaunch.play import goals
from rlaunch.play.policy import PlayOptions, Trained, prepare_player
from rlaunch.runs.files import replacing
from rlaunch.runs.rundir import RunDir
from rlaunch.train.events import draw_visits

_SHADES = np.array(list(" .:-=+*#%@"))
MAX_GIF_FRAMES = 1500  # a GIF is built in memory


class Moment(NamedTuple):
    picture: Array
    caption: str
    is_last: bool


def with_map(picture: Array, visits: Array) -> Array:
    """The map goes below the picture, and is at most half as high."""
    image, drawn = Image.fromarray(picture).convert("RGB"), Image.fromarray(draw_visits(visits))
    room = (image.width, min(image.height // 2, image.width * drawn.height // drawn.width))
    return np.concatenate([image, ImageOps.pad(drawn, room, Image.Resampling.NEAREST)])


def moments(run: RunDir, options: PlayOptions) -> Iterator[Moment]:
    """Each episode takes the newest checkpoint, so a live run is seen improving."""
    for number in range(options.episodes) if options.episodes else itertools.count():
        trained = Trained(run, options)
        player = trained.player(derive_seeds(1, options.seed, number), render=True)
        title = f"{run.path.name} at step {trained.saved.tally.step:,}  episode {number + 1}"
        episodes = None
        with closing(player.env):
            while not episodes:
                picture = player.env.envs[0].render()
                with torch.inference_mode():
                    choice = player.choose()
                    cosines = goals.goal_cosines(player.agent, player.env, choice.state)
                    episodes = player.step(choice).episodes
                caption = f"{title}  score {episodes[0].score if episodes else player.env.score(0):g}"
                if cosines is not None:
                    picture, caption = goals.tinted(picture, cosines), f"{caption}  yellow: where the goal points"
                if (visits := player.env.envs[0].visits()) is not None:
                    picture = with_map(picture, visits)
                yield Moment(picture, caption, bool(episodes))


def as_cells(picture: Array, columns: int, rows: int, in_colour: bool) -> list[Any]:
    """Rows of characters, or in colour twice as many rows of 0xRRGGBB, since a cell can show two pixels."""
    image = Image.fromarray(picture).convert("RGB")
    zoom = min(columns / image.width, 2 * rows / image.height)
    width, height = max(1, int(image.width * zoom)), max(1, int(image.height * zoom / 2))
    if in_colour:
        return (
            np.asarray(image.resize((width, 2 * height), Image.Resampling.BOX), int) @ [1 << 16, 1 << 8, 1]
        ).tolist()
    grey = np.asarray(image.convert("L").resize((width, height), Image.Resampling.BOX), int)
    contrast = abs(grey - np.median(grey))
    shades = _SHADES[np.ceil(contrast / max(contrast.max(), 1) * (len(_SHADES) - 1)).astype(int)]
    return ["".join(row) for row in shades]


def last_pictures(path: str, given: dict[str, Any]) -> Iterator[str]:
    """For a pipe: how each episode ends."""
    for moment in moments(*prepare_player(path, given)):
        if moment.is_last:
            yield "\n".join([*as_cells(moment.picture, 80, 23, in_colour=False), moment.caption])


def _write_mp4(pictures: Iterator[Image.Image], path: Path, fps: float) -> None:
    import imageio_ffmpeg

    first = next(pictures)
    zoom = 2 * max(1, 240 // max(first.size))  # H.264 needs even sides
    size = (first.width * zoom, first.height * zoom)
    with closing(imageio_ffmpeg.write_frames(str(path), size, fps=fps, macro_block_size=2)) as writer:
        writer.send(None)
        for picture in itertools.chain([first], pictures):
            writer.send(picture.resize(size, Image.Resampling.NEAREST).tobytes())


def record(path: str, given: dict[str, Any], target: str, fps: float) -> bool:
    """Whether all frames were written. An earlier file stays until the new one is whole."""
    pictures = (Image.fromarray(moment.picture).convert("RGB") for moment in moments(*prepare_player(path, given)))
    with tempfile.TemporaryDirectory(prefix="rlaunch-video-") as folder:
        video = Path(folder, "video" + Path(target).suffix.lower())
        if video.suffix == ".gif":
            first, rest = next(pictures), itertools.islice(pictures, MAX_GIF_FRAMES - 1)
            first.save(video, save_all=True, append_images=rest, duration=1000 / fps, loop=0)
        else:
            _write_mp4(pictures, video, fps)
        with video.open("rb") as source, replacing(Path(target)) as file:
            shutil.copyfileobj(source, file)
    return next(pictures, None) is None


def main(path: str, given: str) -> None:
    """Answers each line `[columns, rows, in_colour]` on standard input with the next step's cells and caption."""
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)  # an environment may print
    for request, moment in zip(requests, moments(*prepare_player(path, json.loads(given))), strict=False):
        print(json.dumps([as_cells(moment.picture, *json.loads(request)), moment.caption]), file=answers, flush=True)

"""`rlaunch watch`: a checkpoint plays in the terminal, or into a video file."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from rich.color import Color
from rich.console import Console, Group
from rich.live import Live
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from rlaunch.common import keyboard
from rlaunch.common.printable import printable
from rlaunch.envs.base import Array
from rlaunch.envs.make import derive_seeds
from rlaunch.play import goal_map
from rlaunch.play.trained import PlayOptions, Trained, prepare_player
from rlaunch.runs.rundir import RunDir

_SHADES = np.array(list(" .:-=+*#%@"))
MAX_GIF_FRAMES = 1500  # a GIF is built in memory


class Moment(NamedTuple):
    picture: Array
    caption: str
    is_last: bool


def moments(run: RunDir, options: PlayOptions) -> Iterator[Moment]:
    """Each episode takes the newest checkpoint, so a live run is seen improving."""
    for number in range(options.episodes) if options.episodes else itertools.count():
        trained = Trained(run, options)
        player = trained.player(derive_seeds(1, options.seed, number), render=True)
        title = f"{printable(run.path.name)} at step {trained.saved.tally.step:,}  episode {number + 1}"
        score, over = 0.0, False
        while not over:
            picture = player.env.envs[0].render()
            with torch.inference_mode():
                choice = player.choose()
                cosines = goal_map.goal_cosines(player.agent, player.env, choice.state)
                step = player.step(choice)
            score, over = score + float(step.rewards[0]), bool(step.episodes)
            caption = f"{title}  score {score:g}"
            if cosines is not None:
                picture, caption = goal_map.tinted(picture, cosines), f"{caption}  yellow: where the goal points"
            yield Moment(picture, caption, over)
        player.env.close()


def as_cells(picture: Array, columns: int, rows: int, in_colour: bool) -> Segments:
    """A character cell shows two pixels, one above the other."""
    image = Image.fromarray(picture).convert("RGB")
    zoom = min(columns / image.width, 2 * rows / image.height)
    width, height = max(1, int(image.width * zoom)), max(1, int(image.height * zoom / 2))
    if not in_colour:
        grey = np.asarray(image.convert("L").resize((width, height), Image.Resampling.BOX), int)
        contrast = abs(grey - np.median(grey))
        shades = _SHADES[np.ceil(contrast / max(contrast.max(), 1) * (len(_SHADES) - 1)).astype(int)]
        return Segments([Segment("".join(row) + "\n") for row in shades])
    pixels = np.asarray(image.resize((width, 2 * height), Image.Resampling.BOX)).tolist()
    segments = []
    for upper, lower in zip(pixels[::2], pixels[1::2], strict=True):
        for (top, bottom), cells in itertools.groupby(zip(upper, lower, strict=True)):
            style = Style.from_color(Color.from_rgb(*top), Color.from_rgb(*bottom))
            segments.append(Segment("▀" * len(list(cells)), style))
        segments.append(Segment.line())
    return Segments(segments)


def show(played: Iterator[Moment], fps: float) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        for moment in played:
            if moment.is_last:
                console.print(Group(as_cells(moment.picture, 80, 23, in_colour=False), moment.caption))
        return
    in_colour = not console.no_color and console.encoding.startswith("utf")
    with keyboard.unbuffered(), Live(console=console, screen=True, auto_refresh=False) as live:
        due = time.monotonic()
        for moment in played:
            cells = as_cells(moment.picture, console.width, console.height - 1, in_colour)
            live.update(Group(cells, Text(moment.caption, no_wrap=True)), refresh=True)
            due = max(due + 1 / fps, time.monotonic())
            if keyboard.asks_to_quit(keyboard.read_keys(max(due - time.monotonic(), 0))):
                break
    console.print(moment.caption)


def record(played: Iterator[Moment], path: Path, fps: float) -> None:
    pictures = (Image.fromarray(moment.picture).convert("RGB") for moment in played)
    first = next(pictures)
    if path.suffix.lower() == ".gif":
        rest = itertools.islice(pictures, MAX_GIF_FRAMES - 1)
        first.save(path, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
        cut = f" Its first {MAX_GIF_FRAMES} frames, that is: an MP4 has no limit." if next(pictures, None) else ""
        print(f"Wrote {path}.{cut}")
        return
    import imageio_ffmpeg

    zoom = 2 * max(1, 240 // max(first.size))  # H.264 needs even sides
    size = (first.width * zoom, first.height * zoom)
    writer = imageio_ffmpeg.write_frames(str(path), size, fps=fps, macro_block_size=2)
    writer.send(None)
    for picture in itertools.chain([first], pictures):
        writer.send(picture.resize(size, Image.Resampling.NEAREST).tobytes())
    writer.close()
    print(f"Wrote {path}.")


def main(path: str, encoded_options: str) -> None:
    run, options = prepare_player(path, encoded_options)
    played = moments(run, options)
    if options.output:
        record(played, Path(options.output), options.fps)
    else:
        show(played, options.fps)

"""Learning curves drawn with characters."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from string import ascii_uppercase

from rich.console import Console
from rich.text import Text

Curve = Sequence[tuple[float, float]]
LABEL_COLUMNS = 12
FRAME_ROWS = 3
MARKS = "+xo*~." + ascii_uppercase


def draw(console: Console, curves: Mapping[str, Curve], width: int, height: int) -> Text:
    """Return against steps, within `width` x `height` cells and one more line for each name if several."""
    drawn = {name: curve for name, curve in curves.items() if curve}
    if not drawn:
        return Text("The return curve starts when an episode has ended." + "\n" * (height - 1), style="dim")
    from uniplot import plot_to_string

    several = len(drawn) > 1
    in_colour = console.is_terminal and not console.no_color
    needs_letters = (several and not in_colour) or not console.encoding.startswith("utf")
    picture = plot_to_string(
        [[y for _, y in curve] for curve in drawn.values()],
        [[x for x, _ in curve] for curve in drawn.values()],
        lines=[len(curve) > 1 for curve in drawn.values()],
        width=max(width - LABEL_COLUMNS, 10),
        height=max(height - FRAME_ROWS, 2),
        character_set="ascii" if needs_letters else "braille",
        force_ascii_characters=list(islice(cycle(MARKS), len(drawn))),  # uniplot fails with fewer marks than curves
        color=in_colour,
        legend_labels=list(drawn) if several else None,
        x_gridlines=[],
        y_gridlines=[],
    )
    return Text.from_ansi(picture, no_wrap=True, overflow="crop")

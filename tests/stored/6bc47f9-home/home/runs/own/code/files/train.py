"""Logs ten returns, and goes on from where it stopped."""

import pathlib
import sys

from tensorboard.summary import Writer

folder, gain = pathlib.Path(sys.argv[1]), float(sys.argv[2])
if pathlib.Path(f"fail-{gain:g}").exists():
    sys.exit(1)
saved = folder / "saved.txt"
first = int(saved.read_text()) if saved.exists() else 0
writer = Writer(str(folder / "events"))
for step in range(first + 1, first + 11):
    writer.add_scalar("score", gain * step, 100 * step)
writer.close()
saved.write_text(str(first + 10))

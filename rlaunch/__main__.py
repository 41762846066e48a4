"""Where the `rlaunch` command begins. Most of a command's time is imports, so this file keeps them cheap."""

import atexit
import gc
import sys
from contextlib import ExitStack


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    atexit.register(gc.freeze)  # nor is there any use in looking for some at the end
    with ExitStack() as stack:
        if sys.argv[1:2] == ["run"]:
            from rlaunch.keeper.spare_keeper import spare_keeper

            stack.enter_context(spare_keeper())
        from rlaunch.cli import app

        app.main()


if __name__ == "__main__":
    main()

"""`post_mortem.py (SCRIPT | -m MODULE | -c CODE) [ARGUMENT...]` opens pdb if the program raises.

Unlike `python -m pdb`, it neither traces the program nor starts it again. It runs on any Python 3.
"""

import os
import runpy
import sys
import traceback


def _put_first_on_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated:
        sys.path[0] = folder


def _run(target: str) -> None:
    if target == "-m":
        _put_first_on_path(os.getcwd())
        sys.argv = sys.argv[2:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif target == "-c":
        _put_first_on_path("")
        code, sys.argv = sys.argv[2], ["-c", *sys.argv[3:]]
        exec(code, {"__name__": "__main__"})
    else:
        _put_first_on_path(os.path.dirname(os.path.realpath(target)))
        sys.argv = sys.argv[1:]
        runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    import pdb

    try:
        _run(sys.argv[1])
    except Exception:
        traceback.print_exc()
        pdb.post_mortem()
        sys.exit(1)

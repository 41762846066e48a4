"""Starting one of rlaunch's modules in this interpreter. `rlaunch run` needs it before any other import."""

import sys


def own_module_argv(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]

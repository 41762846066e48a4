"""What `machine.python.ask` may ask any Python from 3.6 on, even one that has no packages."""

import importlib.util
import os
import sys


def describe() -> "dict[str, object]":
    """`mapped` holds the packages that an editable install finds by a table of its own, and not through `path`."""
    finders = [module for name, module in list(sys.modules.items()) if name.startswith("__editable__")]
    return {
        "python": sys.executable,
        "version": sys.version.split()[0],
        "path": sys.path[:-1],
        "standard_library": os.path.dirname(os.__file__),
        "mapped": [path for finder in finders for path in getattr(finder, "MAPPING", {}).values()],
    }


def missing(*modules: str) -> "list[str]":
    """It imports none of them."""
    return [name for name in modules if not importlib.util.find_spec(name.partition(".")[0])]

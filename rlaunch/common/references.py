"""`module:name` references to users' code."""

import importlib
from typing import Any

from rlaunch.common.errors import UserError, suggest


def import_object(reference: str) -> Any:
    """The object that `module:name` refers to."""
    module_name, _, name = reference.partition(":")
    module = importlib.import_module(module_name)
    if not hasattr(module, name):
        public = (known for known in vars(module) if not known.startswith("_"))
        raise UserError(f"Module '{module_name}' has no '{name}'. {suggest(name, public)}")
    return getattr(module, name)

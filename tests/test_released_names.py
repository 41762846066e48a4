"""Every name that release 0.1.0 defined in `rlaunch.api`, `rlaunch.algos` and `rlaunch.envs` can still be imported."""

import importlib
from pathlib import Path

import pytest

LINES = Path(__file__).with_name("stored").joinpath("names-0.1.0.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in map(str.split, LINES)}


def exists(value, dotted):
    for name in dotted.split("."):
        if not hasattr(value, name):
            return False
        value = getattr(value, name)
    return True


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_module_has_its_names_and_their_methods(module):
    imported = importlib.import_module(module)
    assert [name for name in RELEASED[module] if not exists(imported, name)] == []

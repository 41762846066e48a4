"""The light install is the same package with fewer requirements. `.ci/light` installs and tries it."""

import tomllib

from harness import REPOSITORY


def requirements(project):
    return {*project["dependencies"], *(one for extra in project["optional-dependencies"].values() for one in extra)}


def test_the_light_install_differs_only_by_what_it_leaves_out():
    full, light = (
        tomllib.loads((REPOSITORY / name).read_text()) for name in ("pyproject.toml", "light/pyproject.toml")
    )
    assert requirements(light["project"]) < requirements(full["project"])
    assert light["tool"]["setuptools"] == full["tool"]["setuptools"]
    for key in ("name", "version", "requires-python", "scripts"):
        assert light["project"][key] == full["project"][key]

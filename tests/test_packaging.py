"""How the package is put together. `.ci/light` installs and tries its light form."""

import graphlib
import tomllib

import grimp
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


def test_no_module_imports_in_a_circle():
    graph = grimp.build_graph("rlaunch", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100

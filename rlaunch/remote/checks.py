"""Whether a host can be used: the connection, the interpreter, and rlaunch there."""

import json
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import unquote, urlparse

import rlaunch
from rlaunch.common.errors import UserError
from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.remote.hosts import USUAL_VENV, Host, NotInstalledError
from rlaunch.remote.requests import Describe, Description
from rlaunch.remote.serving import describe
from rlaunch.remote.ssh import UnreachableError

_PYTHONS = ("python3", "python3.13", "python3.12", "python3.11", "python3.14")
_IF_RECENT = "import sys; sys.version_info >= (3, 11) or sys.exit(1); print(sys.executable, sys.version.split()[0])"
_SOURCE = ".local/share/rlaunch/source"
_PARTS = ("pyproject.toml", "README.md", "rlaunch", "algos", "envs", "profiles", "light")


def _own_clone() -> str:
    """The folder that this rlaunch was installed from."""
    folders = [Path(rlaunch.__file__).parent.parent]
    with suppress(PackageNotFoundError, ValueError, KeyError):
        url = json.loads(distribution("rlaunch").read_text("direct_url.json") or "")["url"]
        source = Path(unquote(urlparse(url).path))
        folders += [source, source.parent]  # the light install is made from a folder within the clone
    clones = (folder for folder in folders if all((folder / part).exists() for part in _PARTS))
    return str(next(clones, "YOUR_CLONE_OF_RLAUNCH"))


def install_command(host: Host, python: str, is_environment: bool) -> str:
    """rlaunch is on no package index, so the clone is copied over. It goes into `python`, or a venv made with it."""
    copy = shlex.join(["tar", "-C", _own_clone(), "--exclude=__pycache__", "-cf", "-", *_PARTS])
    steps = [f"rm -rf {_SOURCE}", f"mkdir -p {_SOURCE}", f"tar -C {_SOURCE} -xf -"]
    if not is_environment:
        steps.append(shlex.join([python, "-m", "venv", USUAL_VENV]))
    steps.append(shlex.join([python if is_environment else f"{USUAL_VENV}/bin/python", "-m", "pip", "install"]))
    return f"{copy} | ssh {host.name} {shlex.quote(' && '.join(steps) + f' ./{_SOURCE}')}"


def _without_rlaunch(host: Host, problem: str) -> Iterator[Check]:
    each = f'"$p" -c {shlex.quote(_IF_RECENT)} 2>/dev/null && break'
    script = f'{host.python_variable}; for p in "$p"' if host.python else f"for p in {' '.join(_PYTHONS)}"
    answer = host.connection.run(f"{script}; do {each}; done").stdout
    python, _, release = answer.decode(errors="replace").rpartition(" ")
    if python:
        yield ok("interpreter", f"{python} (Python {release.strip()})")
        yield fail("rlaunch", problem, install_command(host, python, is_environment=bool(host.python)))
    else:
        where = f"{host.python} is not" if host.python else "ssh's shell finds no"
        fix = f"rlaunch doctor --host {host.name} --host-python PATH  # such as '~/miniconda3/envs/rl', on that machine"
        yield fail("interpreter", f"{where} Python 3.11 or later", fix)


def host_checks(host: Host) -> Iterator[Check]:
    if not shutil.which("rsync"):
        yield fail("rsync", "not installed on this machine", "sudo apt install rsync  # or your system's equivalent")
    try:
        found = host.ask(Describe(), Description)
    except UnreachableError as error:
        fix = f"ssh {host.name} true  # must work without a prompt. For a key: ssh-copy-id {host.name}"
        yield fail("connection", f"{host.name} is unreachable: {error.cause}", fix)
        return
    except UserError as error:
        yield ok("connection", f"ssh reaches {host.name}")
        yield from _without_rlaunch(host, error.problem if isinstance(error, NotInstalledError) else str(error))
        return
    yield ok("connection", f"ssh reaches {host.name}")
    yield ok("interpreter", f"{found.python} (Python {found.python_version})")
    own = describe(Describe())
    if found.source == own.source:
        yield ok("rlaunch", f"{found.version}, as on this machine")
    else:
        detail = f"{found.version} ({found.source}) there, and {own.version} ({own.source}) on this machine"
        yield warn("rlaunch", detail, install_command(host, found.python, is_environment=True))
    if not found.has_rsync:
        yield fail("rsync", f"not installed on {host.name}", f"ssh -t {host.name} sudo apt install rsync")

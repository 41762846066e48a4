import gc
import os
import shutil
import tempfile

import psutil
import pytest
from harness import Cli, Pane
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"
for size in ("COLUMNS", "LINES"):  # readline exports these, and they would overrule a pane's own size
    os.environ.pop(size, None)


@pytest.fixture(autouse=True, scope="session")
def _own_home(tmp_path_factory):
    """Code that a test calls in its own process must not touch the user's runs."""
    os.environ["RLAUNCH_HOME"] = str(tmp_path_factory.mktemp("home"))


def pytest_collection_modifyitems(items):
    # Short tests go last, so that no core waits for one long test at the end.
    items.sort(key=lambda item: item.path.parent.name in ("config", "results", "runs"))
    gc.freeze()  # torch and the tests are imported, and need not be searched for garbage again


def _checked_cli(folder):
    """Its runs and tmux sockets are private, and a process that outlives the test fails it."""
    sockets = tempfile.mkdtemp(prefix="rl-")  # short, since a socket's path is limited
    cli = Cli(folder, sockets)
    yield cli
    if cli.leftovers(0) or any(cli.home.glob("runs/*/job.json")):
        cli.run("down", "--all", code=None)
    left = cli.leftovers()
    described = [" ".join(process.info["cmdline"]) for process in left]
    for process in left:
        process.kill()
    psutil.wait_procs(left, 5)
    shutil.rmtree(sockets)
    assert described == []


@pytest.fixture
def cli(tmp_path):
    yield from _checked_cli(tmp_path)


@pytest.fixture(scope="module")
def shared_cli(tmp_path_factory):
    yield from _checked_cli(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def pane():
    """Opens commands in a real terminal: a pane of a tmux server of the test's own."""
    panes = []

    def open_pane(cli, *argv, **options):
        panes.append(Pane(cli, argv, **options))
        return panes[-1]

    yield open_pane
    for opened in panes:
        opened.close()


@pytest.fixture(params=["tmux", "nohup", "child"])
def mode(request):
    return request.param


@pytest.fixture(scope="session")
def swept(tmp_path_factory):
    """Two seeds each of a CartPole agent that learns and one that does not. Its tests are in the group "judging"."""
    for cli in _checked_cli(tmp_path_factory.mktemp("swept")):
        grid = ("--grid", "optimizer.learning_rate=3e-3,0", "--seeds", 2, "--name", "s")
        cli.result = cli.json("sweep", "cartpole-a3c", "-w", 1, "--steps", "40k", "--threshold", 60, *grid)
        yield cli

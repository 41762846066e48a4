"""Workers that are forked from one import of torch must be like any that were started on their own."""

import signal
import sys

import psutil
import pytest
from harness import ENDLESS, eventually

from rlaunch.keeper.process_tree import find_programs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the loader")

# Python imports it at each start. It counts the imports of torch, and can fail the first.
COUNTER = """
import os, sys

class Counter:
    def find_spec(self, name, *_):
        if name == "torch" and "RLAUNCH_KEEPS" in os.environ and os.path.exists("break-the-loader"):
            raise ImportError("broken")
        if name == "torch" and sys.argv[0].endswith("run_module.py") and ":" not in sys.argv[1]:
            with open("imports", "a") as file:
                file.write(".")

sys.meta_path.insert(0, Counter())
"""


def up_counting_imports(cli, mode, workers):
    counter = cli.write("site/sitecustomize.py", COUNTER)
    return cli.up(*ENDLESS, "-w", workers, "--set", f"environ.PYTHONPATH={counter.parent}", mode=mode)


@pytest.mark.parametrize("mode", ["tmux", "nohup"])
def test_one_import_serves_all_and_each_fork_is_a_program_of_its_own(cli, mode):
    up_counting_imports(cli, mode, 2)
    run = cli.dir()
    for name in ("ps", "worker-0", "worker-1"):
        program, spec = psutil.Process(cli.process(name)["pid"]), run.spec(name).require()
        supervisor = psutil.Process(run.record(name).require().supervisor.pid)
        title = " ".join(program.cmdline())
        assert title.startswith(f"{spec.argv[0]} {name} rlaunch.train.") and program.parent() == supervisor
        assert supervisor.name() == f"rlaunch:{name}"
        assert spec.env.items() - {("RLAUNCH_PROCESS", name)} <= program.environ().items()
        found = [identity.pid for identity in find_programs(run.manifest().id)]
        assert program.pid in found and supervisor.pid not in found
        assert not any(file.path == str(run.supervisor_heartbeat(name)) for file in program.open_files())

    cli.until_restarted("worker-1", cli.kill("worker-1", signal.SIGTERM))
    assert "was killed by signal 15" in run.log("worker-1").read_text()
    old = run.keeper.read().identity
    old.signal(signal.SIGKILL)
    new = eventually(lambda: (keeper := run.keeper.read().identity) != old and keeper)
    assert "PYTHONPATH" not in psutil.Process(new.pid).environ().keys() - cli.env.keys()  # not the workers'
    cli.until_advanced()
    assert cli.read("imports") == "."


def test_if_the_loader_fails_each_process_starts_on_its_own(cli):
    cli.write("break-the-loader", "")
    assert up_counting_imports(cli, "tmux", 1)["state"] == "running"
    assert cli.read("imports") == ".." and "ImportError: broken" in cli.dir().keeper_log.read_text()
    assert [process["restarts"] for process in cli.status()["processes"]] == [0, 0]


def test_a_wrapper_around_python_runs_for_each_process(cli):
    wrapper = cli.write("tools/python", f'#!/bin/sh\necho $RLAUNCH_PROCESS >> wrapped\nexec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    cli.up(*ENDLESS, "-w", 1, "--python", wrapper)
    assert {"ps", "worker-0"} <= set(cli.read("wrapped").split())

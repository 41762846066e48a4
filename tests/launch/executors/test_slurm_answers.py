"""Answers that the test cluster cannot give: another cluster's, an older Slurm's, and a network file system's."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest
from harness import SLEEP

from rlaunch.common.errors import RunError
from rlaunch.config import load
from rlaunch.launch import start
from rlaunch.launch.executors.slurm import executor, node
from rlaunch.runs.jobs import SlurmJob
from rlaunch.runs.records import Job
from rlaunch.runs.rundir import RunDir

# Job 7 is pending on the cluster "far". As with the real commands, no other cluster knows it.
STAND_IN = r"""#!/bin/sh
cd "$(dirname "$0")"
case $(basename "$0") in
sbatch) for word; do case $word in --job-name=*) echo "${word#*=}" > label;; esac; done
        echo "$word" > script; echo "Your quota is nearly used"; echo "7;far";;
srun) echo "slurm $(cat version)";;
scancel) echo "$SLURM_CLUSTERS $*" >> cancelled;;
squeue) [ -e silent ] && { echo "Unable to contact slurm controller" >&2; exit 1; }
        [ "$SLURM_CLUSTERS" = far ] || { echo "Invalid job id specified" >&2; exit 1; }
        echo "CLUSTER: far"
        case $* in *%o) echo "7|$(cat script)";; *) echo "7|PENDING|Priority|$(cat label)";; esac;;
esac
"""


@pytest.fixture
def commands(cli, monkeypatch):
    for name in ("sbatch", "srun", "scancel", "squeue"):
        cli.write(f"bin/{name}", STAND_IN).chmod(0o755)
    monkeypatch.setenv("PATH", f"{cli.folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("RLAUNCH_HOME", str(cli.home))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.chdir(cli.folder)
    monkeypatch.setattr(executor, "RETRY_SECONDS", 0)
    executor._slurm_version.cache_clear()
    yield cli.folder / "bin"
    executor._slurm_version.cache_clear()


@pytest.fixture
def pending(cli, commands):
    return start.up(start.Request(load.load_profile(cli.profile(job=SLEEP)), "own", "run", "slurm")).run


def test_a_job_is_asked_for_and_cancelled_on_the_cluster_that_took_it(commands, pending, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "near")
    assert SlurmJob(pending.job.read()).state() == ("PENDING", "Priority")
    executor.end_job(pending)
    assert (commands / "cancelled").read_text() == "far 7\n"


def test_a_run_from_elsewhere_cancels_no_job_that_it_names(commands, pending, tmp_path):
    foreign = RunDir(shutil.copytree(pending.path, tmp_path / "downloaded"))
    assert not SlurmJob(foreign.job.read()).state().has_ended
    executor.end_job(foreign)
    assert not (commands / "cancelled").exists()
    assert SlurmJob(Job("", pending.job.read().label, "me@login", cluster="far")).state().has_ended


def test_a_job_is_left_alone_while_slurm_cannot_say_whose_it_is(commands, pending):
    (commands / "silent").touch()
    with pytest.raises(RunError, match="Slurm does not answer"):
        executor.end_job(pending)
    assert not (commands / "cancelled").exists() and not pending.job.read().over


@pytest.mark.parametrize(
    ("version", "expected"),
    [("22.05.8", {"--overlap"}), ("21.08.8-2", {"--overlap", "--mem=0"}), ("20.02.7", {"--mem=0"})],
)
def test_steps_share_what_each_version_of_slurm_can_share(commands, version, expected):
    (commands / "version").write_text(version)
    argv = executor.step_argv(Job("7", "run", "me@login"), "n1", ["true"])
    assert {"--overlap", "--mem=0"} & set(argv) == expected
    assert ("--immediate=20" in argv) == ("--mem=0" in expected)


def test_a_node_runner_outlasts_stale_files_but_not_other_faults(pending):
    faults = [errno.ESTALE, errno.ESTALE, errno.EACCES]

    def fail(records):
        raise OSError(faults.pop(0), "unreadable")

    with pytest.raises(PermissionError):
        node.supervise_node(pending, "node-0", SimpleNamespace(replace_missing=fail), [])

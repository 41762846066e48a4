"""Answers that the test cluster cannot give: a busy or older Slurm's, another cluster's, and a file system's."""

import errno
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
from harness import SLEEP, Cli, eventually

from rlaunch.common.errors import RunError, TryLater
from rlaunch.config import load
from rlaunch.launch import start
from rlaunch.launch.executors.slurm import executor, head, node
from rlaunch.runs import jobs, private
from rlaunch.runs.jobs import SlurmJob
from rlaunch.runs.liveness import Identity
from rlaunch.runs.records import Job, KeeperRecord
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import read_status

# Job 7 is pending on the cluster "far". As with the real commands, no other cluster knows it. Before a command
# answers, it runs what a test has put in its file `NAME.first`.
STAND_IN = r"""#!/bin/sh
cd "$(dirname "$0")"; name=$(basename "$0")
echo "$SLURM_CLUSTERS $*" >> $name.calls
take() { for word; do case $word in --job-name=*) echo "${word#*=}" > label;; esac; done; echo "$word" > script; }
fail() { echo "$name: error: $1" >&2; exit 1; }
[ -e $name.first ] && . ./$name.first
case $name in
sbatch) take "$@"; echo "Your quota is nearly used"; echo "7;far";;
srun) echo "slurm $(cat version)";;
squeue) [ "$SLURM_CLUSTERS" = far ] || fail "Invalid job id specified"
        echo "CLUSTER: far"; [ -e label ] || exit 0
        case $* in *%o) echo "7|$(cat script)";; *) echo "7|$(cat state || echo PENDING)|Priority|$(cat label)";; esac;;
esac
"""
TIMED_OUT = 'fail "Socket timed out on send/recv operation"'
POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


class StandIns:
    def __init__(self, cli):
        self._cli, self.folder = cli, cli.folder / "bin"
        for name in ("sbatch", "srun", "scancel", "squeue", "scontrol"):
            self.write(name, STAND_IN).chmod(0o755)

    def write(self, name, text):
        return self._cli.write(f"bin/{name}", text)

    def calls(self, name):
        return path.read_text().splitlines() if (path := self.folder / f"{name}.calls").exists() else []

    def up(self, name="run", hold=False, settings=None):
        profile = load.load_profile(self._cli.profile(settings=settings, job=SLEEP))
        return start.up(start.Request(profile, "own", name, "slurm"), hold=hold).run


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    cli = Cli(tmp_path, "")  # no process is started, so none is looked for afterwards
    stand_ins = StandIns(cli)
    monkeypatch.setenv("PATH", f"{stand_ins.folder}:{os.environ['PATH']}")
    monkeypatch.setenv("RLAUNCH_HOME", str(cli.home))
    monkeypatch.setenv("SLURM_CLUSTERS", "far")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.chdir(cli.folder)
    monkeypatch.setattr(executor, "RETRY_SECONDS", 0)
    monkeypatch.setattr(jobs, "ASK_EVERY_SECONDS", 0)
    monkeypatch.setattr(jobs, "STATUS_SECONDS", 60)
    executor._slurm_version.cache_clear()
    yield stand_ins
    executor._slurm_version.cache_clear()


def test_a_job_is_asked_for_and_cancelled_on_the_cluster_that_took_it(slurm, monkeypatch):
    run = slurm.up()
    monkeypatch.setenv("SLURM_CLUSTERS", "near")
    assert jobs.state_of(run, run.job.read()) == ("PENDING", "Priority")
    executor.end_job(run)
    assert slurm.calls("scancel") == ["far 7"]


def test_a_run_from_elsewhere_cancels_no_job_that_it_names(slurm, tmp_path):
    foreign = RunDir(shutil.copytree(slurm.up().path, tmp_path / "downloaded"))
    assert not SlurmJob(foreign.job.read()).state().has_ended
    executor.end_job(foreign)
    assert slurm.calls("scancel") == []
    assert SlurmJob(Job("", foreign.job.read().label, "me@login", cluster="far")).state().has_ended


def test_no_answer_is_not_gone(slurm, monkeypatch, tmp_path):
    def said():
        status = read_status(run)
        assert status.state == "starting"
        return status.reason

    run = slurm.up()
    with monkeypatch.context() as shell:
        shell.setenv("PATH", str(tmp_path))
        assert "pending (Priority)" in said(), "it borrows the PATH of the shell that submitted the job"
        copy = RunDir(shutil.copytree(run.path, tmp_path / "downloaded"))
        assert SlurmJob.of(copy, copy.job.read()).environ["PATH"] == str(tmp_path), "but no foreign run's"
        run.caller_environ.write({})
        assert "squeue is not on PATH" in said()

    slurm.write("squeue.first", TIMED_OUT)
    assert "Socket timed out" in said()
    with pytest.raises(TryLater, match="Slurm does not answer"):
        executor.end_job(run)
    assert slurm.calls("scancel") == [] and not run.job.read().over

    slurm.write("squeue.first", "until [ -e go ]; do sleep 0.05; done")
    monkeypatch.setattr(jobs, "STATUS_SECONDS", 0.1)
    monkeypatch.setattr(jobs, "ASK_EVERY_SECONDS", 60)
    jobs._questions.clear()
    before = len(slurm.calls("squeue"))
    assert "Slurm does not answer" in said() and "Slurm does not answer" in said()
    slurm.write("go", "")
    eventually(lambda: "pending (Priority)" in said())
    assert len(slurm.calls("squeue")) == before + 1, "the late answer was used"


@pytest.mark.parametrize(
    ("script", "may_pass"),
    [
        (TIMED_OUT, True),
        ('fail "Unable to contact slurm controller (connect failure)"', True),
        (f'(fail QOSMaxSubmitJobPerUserLimit); fail "{POLICY}"', True),
        (f'(fail AssocGrpSubmitJobsLimit); fail "{POLICY}"', True),
        (f'fail "{POLICY}"', True),
        (f'(fail QOSMaxWallDurationPerJobLimit); fail "{POLICY}"', False),
        ('fail "invalid partition specified: gpu"', False),
    ],
)
def test_a_refusal_that_passes_is_told_from_one_that_stays(slurm, script, may_pass):
    slurm.write("sbatch.first", script)
    with pytest.raises(RunError) as caught:
        jobs.slurm("sbatch", env=os.environ)
    assert isinstance(caught.value, TryLater) == may_pass


def test_a_run_gets_one_job_whatever_sbatch_says(slurm, monkeypatch):
    run = slurm.up(hold=True)
    slurm.write("sbatch.first", f'(fail QOSMaxSubmitJobPerUserLimit); fail "{POLICY}"')
    with pytest.raises(TryLater, match="no more of your jobs"):
        start.release(run)
    assert read_status(run).state == "queued"

    slurm.write("sbatch.first", f'take "$@"; {TIMED_OUT}')
    monkeypatch.setattr(executor, "RETRY_SECONDS", 60)
    start.release(run)
    assert len(slurm.calls("sbatch")) == 2 and (run.job.read().id, run.job.read().cluster) == ("7", "far")

    slurm.write("sbatch.first", "sleep 60")
    with pytest.raises(TryLater, match="said nothing"):
        jobs.slurm("sbatch", env=os.environ, seconds=0.1)


def test_a_busy_controller_costs_neither_a_node_nor_the_requeue(slurm, monkeypatch):
    run = slurm.up()
    slurm.write("state", "RUNNING")
    for name in ("squeue", "scontrol"):
        slurm.write(f"{name}.first", f"rm {name}.first; {TIMED_OUT}")
    keeper = SimpleNamespace(record=KeeperRecord(Identity.own(), working=True))
    head._after_interruption(run, run.job.read(), keeper, head.signal.SIGUSR1)
    assert slurm.calls("scontrol") == ["far requeue 7"] * 2 and not run.outcome.exists()

    slurm.write("squeue.first", TIMED_OUT)
    monkeypatch.setattr(jobs, "STATUS_SECONDS", 0)
    runners = head.NodeRunners(run, run.job.read(), keeper.record)
    runners._nodes = ["first", "other"]
    runners._runners = {"first": (Identity.own(), 0), "other": (SimpleNamespace(is_alive=bool), float("inf"))}
    for _ in range(head.MAX_QUICK_EXITS + 1):
        runners.replace_missing({})
    assert keeper.record.lost_nodes == [] and not run.outcome.exists()


def test_a_slow_save_does_not_cost_the_requeue(slurm, monkeypatch):
    class SlowKeeper:
        def __init__(self, run, pool, record):
            self.record = record

        def keep(self, signals):
            self.record.working = True

        def close(self):
            eventually(lambda: slurm.calls("scontrol"))
            slurm.write("state", "COMPLETING")

    run = slurm.up(settings={"slurm": {"warning_seconds": 1}})
    slurm.write("state", "RUNNING")
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setattr(head, "Keeper", SlowKeeper)
    head._keep(run, run.job.read(), [head.signal.SIGUSR1])
    assert slurm.calls("scontrol") == ["far requeue 7"] and not run.outcome.exists()


def test_down_waits_for_a_save_however_long_it_takes(slurm, monkeypatch):
    run = slurm.up()
    slurm.write("state", "RUNNING")
    monkeypatch.setattr(executor, "SILENT_SECONDS", 0.5)
    slurm.write("squeue.first", f"[ -e frozen ] || touch {run.keeper.path}")  # the keeper's heartbeat
    run.end("stopped", "test")
    (stopping := threading.Thread(target=executor.end_job, args=[run])).start()
    eventually(lambda: len(slurm.calls("squeue")) > 12)
    assert slurm.calls("scancel") == ["far --batch --signal=USR2 7"]
    slurm.write("frozen", "")
    stopping.join()
    assert slurm.calls("scancel")[1:] == ["far 7"], "a job whose keeper has frozen is cancelled"


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [(None, 90), ("10", 90), ("60", 180), ("60:00", 180), ("2:00:00", 360), ("0-1", 180), ("3-0:0", 600), ("inf", 90)],
)
def test_a_longer_job_leaves_more_time_to_save(limit, seconds):
    assert executor.warning_seconds(limit) == seconds


@pytest.mark.parametrize(
    ("version", "expected"),
    [("22.05.8", {"--overlap"}), ("21.08.8-2", {"--overlap", "--mem=0"}), ("20.02.7", {"--mem=0"})],
)
def test_steps_share_what_each_version_of_slurm_can_share(slurm, version, expected):
    slurm.write("version", version)
    argv = executor.step_argv(Job("7", "run", "me@login"), "n1", ["true"])
    assert {"--overlap", "--mem=0"} & set(argv) == expected
    assert ("--immediate=20" in argv) == ("--mem=0" in expected)


def test_a_process_gets_what_a_prolog_sets_unless_its_profile_sets_it():
    login = {"TMPDIR": "/tmp", "ROCR_VISIBLE_DEVICES": "0", "SLURM_JOB_ID": "1", "CACHE": "/a", "PWD": "/", "X": "x"}
    job = login | {"TMPDIR": "/scratch/7", "SLURM_JOB_ID": "7", "CACHE": "/b", "PWD": "/spool", "LOCAL": "/ssd"}
    expected = job | {"CACHE": "/mine", "PWD": "/"}
    assert node.environ_in_job(login | {"CACHE": "/mine"}, login, job) == expected
    assert "ROCR_VISIBLE_DEVICES" not in node.environ_in_job(login, login, {}), "the login node's GPUs are not here"


def test_a_node_says_which_folder_it_cannot_see(slurm, monkeypatch):
    run = slurm.up()
    node.check_shared(run, "n1")
    shutil.rmtree(folder := private.find(run.path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setattr(head, "catch_signals", lambda numbers: [])
    with pytest.raises(SystemExit, match="1"):
        head.main(str(run.path), run.manifest().id)
    status = read_status(run)
    assert status.state == "failed" and str(folder) in status.reason and "RLAUNCH_HOME" in status.reason


def test_a_node_runner_outlasts_stale_files_but_not_other_faults(slurm):
    faults = [errno.ESTALE, errno.ESTALE, errno.EACCES]

    def fail(records):
        raise OSError(faults.pop(0), "unreadable")

    with pytest.raises(PermissionError):
        node.supervise_node(slurm.up(), "node-0", SimpleNamespace(replace_missing=fail), [])

"""Runs across a real Slurm's nodes, and across a network link."""

import json
import shlex
import sys
import time

import pytest
from cluster import PROGRAMS, Cluster, Namespace, why_no_namespaces
from harness import ENDLESS, LEAN, SLEEP, eventually, python

pytestmark = pytest.mark.xdist_group("slurm")
ON_TWO_NODES = ["--mode", "slurm", "--nodes", 2, "--name", "run"]
# As a user's shell may export them. Each would change a run's job, or hide it.
USERS_HABITS = {
    "SBATCH_JOB_NAME": "mine", "SBATCH_ARRAY_INX": "0-2", "SBATCH_NO_REQUEUE": "1", "SBATCH_WAIT": "1",
    "SBATCH_SIGNAL": "KILL@1", "SBATCH_EXPORT": "NONE", "SBATCH_TIMELIMIT": "77", "SQUEUE_NAMES": "mine",
    "SQUEUE_STATES": "PD", "SQUEUE_PARTITION": "urgent", "SCANCEL_NAME": "mine", "SCANCEL_INTERACTIVE": "true",
}  # fmt: skip


@pytest.fixture(scope="module")
def cluster():
    if reason := why_no_namespaces(*PROGRAMS):
        pytest.skip(reason)
    cluster = Cluster()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def login(cluster, cli):
    """Commands run as on a login node, where no process of a job can be seen."""
    cli.env |= cluster.env | USERS_HABITS
    cli.prefix = [*cluster.network.enter, "unshare", "--pid", "--fork", "--mount-proc"]
    cluster.until_idle()
    return cli


def status_when(login, condition, name="run"):
    return eventually(lambda: condition(status := login.json("status", name)) and status, 90)


def places(status):
    return {process["name"]: process["node"] for process in status["processes"] if process["state"] == "running"}


def advanced(login):
    step = login.dir().progress.read().step
    eventually(lambda: login.dir().progress.read().step > step)


def test_a_dry_run_prints_the_batch_script_without_a_cluster(cli):
    flags = ["--partition", "gpu", "--account", "lab", "--time", "2:00:00", "--gpus-per-node", "a100:2"]
    plan = cli.json(
        "up", "pong-feudal", "--workers", 64, "-m", "slurm", "--nodes", 4, *flags, "--slurm-option=--qos high", "-n"
    )
    expected = [
        "nodes=4",
        "cpus-per-task=16",
        "partition=gpu",
        "account=lab",
        "time=2:00:00",
        "gres=gpu:a100:2",
        "qos high",
    ]
    assert {f"#SBATCH --{option}" for option in expected} <= set(plan["batch_script"].splitlines())
    nodes = [process["node"] for process in plan["processes"]]
    assert nodes[0] == "node-0" and [nodes[1:65].count(f"node-{index}") for index in range(4)] == [16] * 4
    assert "Add --mode slurm" in cli.refused("up", "pong-a3c", "--nodes", 2)
    assert "--account" in cli.refused("up", "pong-a3c", "-m", "slurm", "--account", "a\nrm x", "-n")


def test_slurms_refusals_are_shown_as_it_gave_them(login):
    job = login.profile(job=SLEEP)
    assert "invalid partition specified: nope" in login.refused("up", job, *ON_TWO_NODES, "--partition", "nope", code=1)
    assert "configuration is not available" in login.refused("up", job, *ON_TWO_NODES, "--gpus-per-node", 9, code=1)
    assert login.json("status") == []
    checks = login.json("doctor", job, "--mode", "slurm", "--set", "slurm.nodes=5", code=1)["checks"]
    assert [check["name"] for check in checks if check["status"] == "fail"] == ["slurm"]


def test_training_across_nodes_outlives_its_time_a_preemption_and_a_lost_node_until_cancelled(cluster, login):
    def requeued():
        eventually(lambda: cluster.run("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
        waiting = login.json("status", "run")
        assert waiting["state"] == "starting" and "pending (BeginTime)" in waiting["reason"]
        assert run.saved_steps()[0] == waiting["step"] > 0, "it saved its last step"
        assert {process["exit_code"] for process in waiting["processes"]} <= {None, 0, 143, -15, -9}
        time.sleep(1)  # Slurm fails a job that starts again in the second in which it was requeued
        cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now")
        assert status_when(login, lambda status: status["state"] == "running")["step"] > waiting["step"]

    login.run("up", *ENDLESS, *ON_TWO_NODES, "--workers", 1, "--set", "tensorboard=true", "--time", 60)
    status, run = status_when(login, lambda status: status["state"] == "running"), login.dir()
    job, port = status["job"], run.manifest().ports["tb"]
    assert places(status) == {"ps": "n1", "worker-0": "n2", "tb": "n1"}
    assert f"ssh -N -L {port}:127.0.0.1:{port} -J " in login.run("status", "run").stdout
    assert "on n2" in login.run("doctor", "run").stdout and "n2" in login.run("top").stdout
    assert "steps/s" in login.run("logs", "ps").stdout

    cluster.run("scancel", "--batch", "--signal=USR1", job)  # as Slurm does before the time limit
    requeued()
    cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    requeued()
    cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    try:
        status_when(login, lambda status: places(status).get("worker-0") == "n1")
        advanced(login)
    finally:
        cluster.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    cluster.run("scancel", job)
    ended = login.json("wait")
    assert ended["state"] == "stopped" and "CANCELLED" in ended["reason"] and run.saved_steps()[0] == ended["step"]
    assert login.leftovers() == []


@pytest.mark.parametrize(
    ("profile", "workers", "expected"),
    [
        ("cartpole-ppo", 2, {"worker-0": "n1", "worker-1": "n2"}),
        ("cartpole-r2d2", 1, {"learner": "n1", "actor-0": "n2"}),
    ],
)
def test_the_other_loops_train_across_nodes(cluster, login, profile, workers, expected):
    login.run("up", profile, *LEAN, *ON_TWO_NODES, "--workers", workers, "--set", "target_return=null")
    assert places(status_when(login, lambda status: status["state"] == "running")) == expected
    eventually(lambda: login.dir().progress.read().updates)
    login.run("down")
    assert login.dir().saved_steps()[0] == login.json("status", "run")["step"]
    assert login.leftovers(2) == []


SERVER = """
import socket, sys
server = socket.create_server((sys.argv[1], int(sys.argv[2])))
while True: server.accept()[0].sendall(b"hello")
"""
CLIENT = """
import json, os, socket, sys, time
greeting = socket.create_connection((sys.argv[1], int(sys.argv[2]))).recv(9).decode()
print(json.dumps([greeting, os.environ["SLURMD_NODENAME"], *map(os.getenv, sys.argv[3:])]))
time.sleep(600)
"""


def test_own_scripts_find_each_other_and_share_each_nodes_gpus(cluster, login):
    def said(index):
        lines = eventually(
            lambda: [x for x in login.dir().log(f"actor-{index}").read_text().splitlines() if "hello" in x]
        )
        return json.loads(lines[-1])

    address = ("{host.learner}", "{port.learner}")
    shown = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "MINE", "NODE_SCRATCH")
    profile = login.profile(
        learner={"command": python(SERVER, *address), "gpus": 0, "ready": {"port": "learner"}},
        actor={"command": python(CLIENT, *address, *shown), "count": "{workers}", "gpus": 1, "after": ["learner"]},
    )
    odd, comment = login.folder / 'it\'s %j $(touch x) "here"', 'a "b" \\ # $(c)'
    options = ["--gpus-per-node", 2, "--log-dir", odd, f"--slurm-option=--comment={shlex.quote(comment)}"]
    environ = {"CUDA_VISIBLE_DEVICES": "7", "MINE": "kept", "SBATCH_GRES": "gpu:1", "SBATCH_GPUS_PER_NODE": "1"}
    login.run("up", profile, *ON_TWO_NODES, "-w", 3, *options, env=environ | {"NODE_SCRATCH": "/login"})
    status_when(login, lambda status: status["state"] == "running")
    assert [said(index) for index in range(3)] == [
        ["hello", *place, "PCI_BUS_ID", "kept", f"/scratch/{place[0]}"]
        for place in (("n2", "0"), ("n1", "0"), ("n2", "1"))
    ]
    assert cluster.run("squeue", "-h", "-o", "%k") == comment
    assert cluster.run("squeue", "-h", "-o", "%l") == "1:17:00", "a variable holds where the run asks for nothing"
    assert "Requeue=1" in cluster.run("scontrol", "show", "job", login.dir().job.read().id)
    login.run("scale", "--workers", 1)
    assert places(login.json("status", "run")) == {"learner": "n1", "actor-0": "n2"}
    login.run("down")
    assert login.leftovers(2) == []

    login.run("resume", "--slurm-option=--hold")
    assert "pending (JobHeldUser)" in login.run("status", "run").stdout
    login.run("down")
    assert login.json("status", "run")["state"] == "stopped" and cluster.run("squeue", "-h") == ""


def test_an_existing_allocation_is_used_and_a_sweep_queues_its_runs(cluster, login):
    login.prefix = cluster.network.enter  # what these start must outlive the command
    where = python("import os; print(os.environ['SLURM_JOB_ID'], os.environ['SLURMD_NODENAME'])")
    profile = login.profile(job={"command": where, "count": 2})
    # The last task of an array has the id of the whole array.
    job = cluster.run("sbatch", "--parsable", "--array=0-1", "--nodes=2", "--output=/dev/null", "--wrap=sleep 120")
    try:
        eventually(lambda: cluster.run("squeue", "-h", "-o", "%T").split() == ["RUNNING"] * 2)
        login.run("up", profile, "--mode", "slurm", "--name", "run", env={"SLURM_JOB_ID": job})
        assert login.json("wait")["state"] == "finished"
        assert cluster.run("squeue", "-h", "-o", "%T").split() == ["RUNNING"] * 2
        assert [f"{job} n{index + 1}" in login.dir().log(f"job-{index}").read_text() for index in range(2)] == [
            True
        ] * 2
    finally:
        cluster.run("scancel", job)
    swept = login.json("sweep", profile, "--mode", "slurm", "--seeds", 2)["runs"]
    assert [run["state"] for run in swept] == ["finished"] * 2
    assert len({login.json("status", run["name"])["job"] for run in swept}) == 2


SAVES_AT_THE_END = """
import pathlib, sys, time
saved = pathlib.Path(sys.argv[1], "saved")
try:
    print("began", flush=True)
    time.sleep(0 if saved.exists() else 600)
finally:
    time.sleep(0.5)
    saved.write_text("model")
"""


def test_a_run_follows_another_through_its_requeue_and_never_one_that_was_cancelled(cluster, login):
    def submit(name, *flags, command):
        login.run("run", "-m", "slurm", "--name", name, "--slurm-option=--hold", *flags, "--", *command)
        return login.dir(name).job.require().id

    login.prefix = cluster.network.enter
    first = submit("first", command=python(SAVES_AT_THE_END, "{run_dir}"))
    second = submit("second", "--after", "first", command=["cat", "{after.run_dir}/saved"])
    cancelled = submit("cancelled", command=SLEEP)
    never = submit("never", "--after", "cancelled", command=SLEEP)
    assert f"afterok:{first}" in cluster.run("squeue", "-h", "-j", second, "-o", "%E")
    cluster.run("scancel", cancelled)
    cluster.run("scontrol", "release", f"{first},{second},{never}")

    eventually(lambda: (log := login.dir("first").log("main")).exists() and "began" in log.read_text())
    eventually(lambda: login.dir("first").keeper.read().working)
    cluster.run("scancel", "--batch", "--signal=USR1", first)  # as Slurm does before the time limit
    eventually(lambda: cluster.run("squeue", "-h", "-j", first, "-o", "%T") == "PENDING")
    assert (login.dir("first").output / "saved").exists() and not login.dir("second").keeper.exists()
    time.sleep(1)  # Slurm fails a job that starts again in the second in which it was requeued
    cluster.run("scontrol", "update", f"JobId={first}", "StartTime=now")
    assert login.json("wait", "second")["state"] == "finished"
    assert "model" in login.dir("second").log("main").read_text()
    skipped = login.json("wait", "never", code=1)
    assert "cancelled did not finish" in skipped["reason"] and not login.dir("never").keeper.exists()


def test_a_search_makes_a_job_of_each_trial_and_prunes_there(cluster, login):
    trial = """
        trap 'touch saved; exit' TERM
        echo step=10 return=-${0##*-}
        while [ $0 = s-3 ]; do sleep 0.1; done
        echo step=80 return=-${0##*-}
    """
    flags = ["--search", "vars.x=uniform(0,1)", "--trials", 3, "--prune", "--parallel", 1, "--name", "s"]
    flags += ["--mode", "slurm", "--set", r"metrics.pattern=step=(?P<step>\d+) return=(?P<value>\S+)"]
    search = login.json("sweep", *flags, "--", "sh", "-c", trial, "{run_name}", "{vars.x}")["search"]
    assert [trial["state"] for trial in search["trials"]] == ["finished", "finished", "pruned"]
    assert search["best"]["run"] == "s-1" and (login.folder / "saved").exists()
    assert len({login.dir(f"s-{number}").job.require().id for number in (1, 2, 3)}) == 3
    cluster.until_idle()


@pytest.fixture
def two_networks():
    if reason := why_no_namespaces("ip", "nsenter"):
        pytest.skip(reason)
    near, far = Namespace(), Namespace()
    try:
        near.ip(f"link add wire type veth peer name wire netns {far.pid}")
        for number, network in enumerate((near, far), 1):
            network.ip(f"address add 192.0.2.{number}/24 dev wire")
            network.ip("link set wire up")
        yield near, far
    finally:
        near.close()
        far.close()


def test_a_worker_in_another_network_rejoins_after_its_link_was_cut(two_networks, cli):
    near, far = two_networks
    wrapper = cli.write(
        "tools/python",
        f'#!/bin/sh\ncase "$RLAUNCH_PROCESS" in worker-*) exec {shlex.join(far.enter)} {sys.executable} "$@";; esac\n'
        f'exec {sys.executable} "$@"\n',
    )
    wrapper.chmod(0o755)
    cli.prefix = near.enter
    settings = ["--set", "server.host=192.0.2.1", "--set", "supervision.stall_timeout=12"]
    pid = cli.up(*ENDLESS, "-w", 1, "--python", wrapper, *settings)["processes"][1]["pid"]
    far.ip("link set wire down")
    cli.until(lambda status: status["state"] == "stalled")  # by now both ends have given the connection up
    far.ip("link set wire up")
    assert cli.until_advanced()["by_name"]["worker-0"]["pid"] == pid

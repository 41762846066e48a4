"""The built-in agents with real processes: learning, surviving, and keeping their work."""

import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch
import zmq
from harness import ENDLESS, LEAN, REPOSITORY, RLAUNCH, TESTS, eventually, is_running
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from rlaunch.common.errors import UserError
from rlaunch.runs import metrics
from rlaunch.runs.checkpoints import is_sound
from rlaunch.train import checkpoint

QUICK = ["--set", "checkpoints.every_seconds=0.5", "--set", "supervision.stall_timeout=6"]
ONE = ["--workers", "1"]


@pytest.fixture
def moody(cli):
    """Arguments for a run on an environment that misbehaves on request."""
    shutil.copy(TESTS / "moody.py", cli.folder)
    return [*ENDLESS, *ONE, *QUICK, "-e", "moody:Moody"]


def fetch(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=20) as response:
        return json.load(response)


def latest(cli, name="run"):
    return checkpoint.load_latest(cli.dir(name), print)


def curve_steps(cli):
    events = EventAccumulator(str(cli.dir().events), size_guidance={"tensors": 0})
    events.Reload()
    return [event.step for event in events.Tensors("model/entropy")]


def test_the_main_job_on_real_pong(cli, pane):
    status = cli.up("pong-feudal", "--workers", 3, "--set", "env.batch=2", "--set", "clip_every_seconds=1", mode="tmux")
    names = ["ps", "worker-0", "worker-1", "worker-2", "tb", *["htop"] * bool(shutil.which("htop"))]
    assert [(p["name"], p["state"]) for p in status["processes"]] == [(name, "running") for name in names]
    assert status["step"] > 0 and sum(status["time_split"].values()) == pytest.approx(1, abs=0.01)
    terminal = pane(cli, *RLAUNCH, "attach")
    terminal.shows("run ● running", "─ ps ─", "steps/s", "detach")
    terminal.close()

    board = status["tensorboard"]
    eventually(lambda: "global/episode_reward" in fetch(f"{board}/data/plugin/scalars/tags").get(".", {}), 200)
    curve = fetch(f"{board}/data/plugin/scalars/scalars?run=.&tag=global/episode_reward")
    assert all(-21 <= score <= -15 for _, _, score in curve)
    eventually(lambda: "global/clip" in fetch(f"{board}/data/plugin/images/tags").get("clips", {}))
    sockets = [c for p in cli.leftovers(0) if p.is_running() for c in p.net_connections() if c.status == "LISTEN"]
    assert len(sockets) == 2 and {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}

    graph = Path(cli.run("profile", "run", "worker-0", "--seconds", 2).stdout.strip())
    assert "atari.py" in graph.read_text()
    cli.run("down")
    assert cli.leftovers(0) == [] and latest(cli).tally.step == cli.status()["step"]


def test_workers_and_the_server_come_back_from_kills_and_freezes(cli):
    cli.up(*ENDLESS, *QUICK, "--workers", 2)
    workers = [cli.process(f"worker-{index}")["pid"] for index in range(2)]
    saved = eventually(lambda: cli.dir().saved_steps()[0])
    cli.until_restarted("ps", cli.kill("ps"))
    assert cli.until_advanced()["step"] >= saved  # the step that `status` showed may be older than the checkpoint
    cli.until_advanced()

    frozen = cli.kill("ps", signal.SIGSTOP)
    cli.until(lambda status: status["state"] == "stalled" and status["by_name"]["ps"]["state"] == "stalled")
    cli.until_restarted("ps", frozen)
    assert "asynchronous.py" in cli.run("logs", "ps").stdout.partition("Its stack follows")[2]
    cli.until_advanced()
    assert [cli.process(f"worker-{index}")["pid"] for index in range(2)] == workers, "waiting is no stall"

    cli.run("scale", "--workers", 1)
    assert not is_running(workers[1])
    cli.until_restarted("worker-0", cli.kill("worker-0"))
    cli.until_advanced()
    cli.run("down")
    for steps in ([row.step for row in metrics.read_all(cli.dir())], curve_steps(cli)):
        assert len(steps) > 3 and all(a < b for a, b in pairwise(steps))


def test_many_rollouts_in_flight_make_larger_updates_and_not_older_gradients(cli):
    cli.up(*ENDLESS, "--workers", 4, "--set", "server.rollouts_in_flight=4")
    cli.until_advanced()
    cli.until_advanced()
    before = cli.dir().progress.read()
    after = eventually(lambda: (now := cli.dir().progress.read()).updates > before.updates + 40 and now)
    assert 1.5 < (after.step - before.step) / 256 / (after.updates - before.updates) < 2.2
    assert after.scalars["gradient_age"] < 2.5


def test_a_hung_environment_is_shown_dumped_and_restarted_but_a_debugger_is_left_alone(cli, moody, pane):
    cli.up(*moody, "--pdb", mode="tmux")
    pid = cli.process("worker-0")["pid"]
    cli.write("hang-once", "")
    cli.until(lambda status: status["by_name"]["worker-0"]["state"] == "stalled")
    pid = cli.until_restarted("worker-0", pid)["by_name"]["worker-0"]["pid"]
    assert "moody.py" in cli.process("worker-0")["error"]

    cli.write("raise-once", "")
    cli.until(lambda status: status["by_name"]["worker-0"]["state"] == "debugging")
    time.sleep(5.5)
    assert (cli.process("worker-0")["state"], cli.process("worker-0")["pid"]) == ("debugging", pid)
    assert cli.status()["state"] == "running"
    terminal = pane(cli, *RLAUNCH, "attach", "worker-0")
    terminal.shows("the emulator broke", "(Pdb)")
    terminal.type("q", "Enter")
    cli.until_restarted("worker-0", pid)


@pytest.mark.parametrize("replays", [[], ["--set=agent.replays=20", "--set=replay.capacity=64"]])
def test_nan_never_reaches_the_weights_and_a_run_of_nothing_else_fails(cli, moody, replays):
    cli.up(*moody, "--set", "env.batch=2", "--set", "agent.rollout=4", *replays)
    cli.write("nan-once", "")
    eventually(lambda: "Dropped a NaN" in cli.dir().log("ps").read_text())
    updates = latest(cli).tally.updates
    eventually(lambda: latest(cli).tally.updates > updates + 200)
    assert cli.dir().log("ps").read_text().count("Dropped a NaN") == 1
    cli.write("nan", "")
    assert "NaN or infinite" in cli.json("wait", code=1)["reason"]
    saved = latest(cli)
    tensors = [*saved.weights.values(), *(t for t in saved.optimizer.values() if torch.is_tensor(t))]
    assert all(tensor.isfinite().all() for tensor in tensors)


def test_a_worker_that_dies_on_the_way_up_fails_up_with_its_error(cli, moody):
    cli.write("raise", "")
    failure = cli.run("up", *moody, "--set", "agent.normalise=false", code=1).stderr
    assert "worker-0 exited" in failure and "RuntimeError: the emulator broke" in failure
    assert cli.leftovers() == []


def test_strangers_on_the_training_port_harm_nothing(cli):
    cli.up(*ENDLESS, *ONE)
    port, pid = cli.dir().manifest().ports["ps"], cli.process("ps")["pid"]
    with socket.create_connection(("127.0.0.1", port)), zmq.Context() as context:
        for junk in (b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4096, bytes(range(256)) * 9):
            with socket.create_connection(("127.0.0.1", port)) as stray:
                stray.sendall(junk)
        for password in (None, b"wrong"):
            with context.socket(zmq.DEALER) as stranger:
                stranger.linger, stranger.sndtimeo = 0, 500
                if password:
                    stranger.plain_username, stranger.plain_password = b"worker", password
                stranger.connect(f"tcp://127.0.0.1:{port}")
                stranger.send(b"\x82\xa6worker\x09\xa6serial\x00")  # a well-formed request for weights
                assert not stranger.poll(700)
        assert cli.until_advanced()["by_name"]["ps"]["pid"] == pid


def test_ctrl_c_saves_and_resume_continues_past_a_damaged_checkpoint(cli):
    cli.up(*ENDLESS, *ONE, *QUICK, mode="child")
    run = cli.dir()
    eventually(lambda: run.saved_steps()[-1] > 0)
    cli.foreground.send_signal(signal.SIGINT)
    assert cli.foreground.wait() == 0
    newest, before, _ = run.saved_steps()
    assert newest == cli.status()["step"] and run.best_checkpoint.exists()
    run.best_checkpoint.unlink()  # it may be newer than `before`, and would then be the one to resume from
    earlier = checkpoint.load(run.checkpoint(before))

    content = bytearray(run.checkpoint(newest).read_bytes())
    content[content.index(latest(cli).optimizer["mean"].numpy().tobytes()) + 9] ^= 1
    run.checkpoint(newest).write_bytes(content)
    said = cli.run("resume", "--steps", before + 256 * 40, "--workers", 2).stderr
    assert "is damaged" in said and f"{newest - before:,} steps were lost" in said

    final = latest(cli)
    assert cli.status()["state"] == "finished" and "worker-1" in cli.status()["by_name"]
    assert final.optimizer["updates"] == earlier.optimizer["updates"] + 40
    assert torch.equal(*(saved.weights["encoder.normaliser.shift"] for saved in (final, earlier)))
    assert all(a < b for a, b in pairwise(curve_steps(cli)))
    assert "--steps" in cli.refused("resume")


def test_a_seed_repeats_and_from_inherits_only_what_fits(cli):
    short = ["cartpole-a3c", *LEAN, *ONE, "--steps", 2560, "--mode", "child"]
    for name in "ab":
        cli.run("up", *short, "--seed", 1, "--set", "agent.memory=8", "--name", name)
    heir = cli.run("up", *short, "--from", "a", "--set", "optimizer.learning_rate=0", "--name", "heir")
    assert "Taking agent.memory from a" in heir.stderr
    for other in ("b", "heir"):
        torch.testing.assert_close(latest(cli, "a").weights, latest(cli, other).weights, rtol=0, atol=0)
    assert "'a3c', and this profile trains 'feudal'" in cli.refused("up", "pong-feudal", "--from", "a")
    failure = cli.refused("up", *short, "--from", "a", "-e", "Acrobot-v1", code=1)
    assert "from CartPole-v1, with observations (4,) and 2 actions; Acrobot-v1 has (6,) and 3" in failure


def test_loading_a_checkpoint_unpickles_no_object_and_refuses_a_newer_format(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "weights": Trap()}, tmp_path / "trap.pt", pickle_module=pickle)
    with pytest.raises(UserError, match="not an rlaunch checkpoint"):
        checkpoint.load(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()
    torch.save({"format": 3}, tmp_path / "new.pt")
    with pytest.raises(UserError, match="Upgrade"):
        checkpoint.load(tmp_path / "new.pt")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_a_clear_failure_that_leaves_checkpoints_whole(small_disk, cli):
    cli.up(*ENDLESS, *ONE, *QUICK, "--log-dir", small_disk)
    eventually(lambda: cli.dir().saved_steps()[0])
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=4k"], capture_output=True)
    assert "is full" in cli.json("wait", code=1)["reason"]
    saved = list(cli.dir().checkpoints.iterdir())
    assert saved and all(map(is_sound, saved))
    (small_disk / "filler").unlink()
    assert cli.json("resume")["state"] == "running"


def test_a_users_own_agent_trains_and_is_evaluated_from_another_folder(cli, tmp_path):
    example = (REPOSITORY / "docs/extending.md").read_text()
    cli.write("my_agent.py", example.split("```python\n")[1].split("```")[0])
    profile = cli.write("mine.yaml", example.split("```yaml\n")[1].split("```")[0])
    cli.run("up", profile, *LEAN, *ONE, "--mode", "child", "--seed", 0, "--set", "target_return=100")
    assert cli.json("eval", "mine", cwd=tmp_path)["mean_return"] > 50


NORMALISED = """
from torch import nn
from rlaunch.api import A3C

class Normalised(A3C):
    def __init__(self, spaces, settings):
        super().__init__(spaces, settings)
        self.encoder.dense.append(nn.BatchNorm1d(self.encoder.size))
"""


def test_the_statistics_of_batch_normalisation_reach_the_checkpoint(cli):
    cli.write("mine.py", NORMALISED)
    own = ("--set", "agent.name=mine:Normalised", "--set", "agent.trains_as=a3c")
    cli.run("up", "cartpole-a3c", *own, *LEAN, *ONE, "--mode", "child", "--name", "run", "--steps", 1000)
    means = next(tensor for name, tensor in latest(cli).weights.items() if name.endswith("running_mean"))
    assert means.mean() > 0.02  # they start at 0, and follow a ReLU


def test_doctor_reports_what_a_live_runs_processes_really_got(cli):
    said = cli.run("up", *ENDLESS, *ONE, "--name", "run", "--gpus", 1, env={"CUDA_VISIBLE_DEVICES": "98,99"}).stderr
    assert "the CPU trains" in said
    checks = {check["name"]: check for check in cli.json("doctor", code=1)["checks"]}
    worker = psutil.Process(cli.process("worker-0")["pid"])
    assert f"runs {worker.cmdline()[0]} with CUDA_VISIBLE_DEVICES = '99'" in checks["process worker-0"]["detail"]
    assert "CUDA_VISIBLE_DEVICES = ''" in checks["process ps"]["detail"]
    assert [name for name, check in checks.items() if check["status"] == "fail"] == ["gpus"]

"""Scoring and watching a trained agent."""

import shutil
import signal

import imageio_ffmpeg
import libtmux
import numpy as np
import pytest
from checkpoints import rewrite, run_from_elsewhere
from harness import LEAN, RLAUNCH, eventually, is_running
from PIL import Image

from rlaunch.algos.make import make_agent
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.batch import Env, Game
from rlaunch.play.evaluate import play_episodes
from rlaunch.train.player import Player

pytestmark = pytest.mark.xdist_group("judging")


def test_eval_repeats_exactly_and_works_on_a_copied_directory(swept, tmp_path):
    first = swept.json("eval", "s-1", "--episodes", 13, "--seed", 5)
    returns = np.array(first["returns"])
    assert first["episodes"] == len(returns) == 13 and first["mean_return"] == pytest.approx(returns.mean())
    half = 2.179 * returns.std(ddof=1) / 13**0.5  # Student's t for 12 degrees of freedom; 0 for a perfect agent
    assert first["confidence_interval"] == pytest.approx([returns.mean() - half, returns.mean() + half], abs=0.1)
    assert returns.mean() > 40  # random play gives 22
    copy = shutil.copytree(swept.dir("s-1").path, tmp_path / "from elsewhere")
    for file in (copy / "run.json", copy / "profile.json"):
        file.write_text(file.read_text().replace('"/', '"/another/machine/'))
    elsewhere = {"RLAUNCH_HOME": str(tmp_path / "empty")}
    assert swept.json("eval", copy, "--episodes", 13, "--seed", 5, env=elsewhere)["returns"] == first["returns"]
    other = swept.json("eval", "s-1", "--greedy", "--checkpoint", "best", "-e", "CartPole-v0", "--max-steps", 5)
    assert other["returns"] == [5] * 10  # the pole takes eight steps to fall
    assert (other["env_id"], other["greedy"]) == ("CartPole-v0", True) and other["checkpoint"].endswith("best.pt")
    assert "same shape" in swept.refused("eval", "s-1", "-e", "Acrobot-v1", "--checkpoint", first["checkpoint"])
    assert "sets no goals" in swept.refused("eval", "s-1", "--goals", "constant")


def test_eval_does_not_favour_short_episodes():
    class Lasts(Game):
        actions = 2

        def __init__(self, length):
            self.length = length

        def reset(self):
            self.time = 0
            return np.zeros(1, np.float32)

        def step(self, _action):
            self.time += 1
            return np.zeros(1, np.float32), 1.0, self.time == self.length, False

    env = Env([Lasts(1), Lasts(20)], frames=1)
    episodes = play_episodes(Player(make_agent(env.spaces, AgentSettings()), env, seed=0), 4)
    assert [episode.score for episode in episodes] == [1, 1, 20, 20]


def test_watch_writes_videos_with_no_display(swept):
    for name in ("a.mp4", "a.gif"):
        swept.run("watch", "s-1", "--video", name, "--max-steps", 12, env={"DISPLAY": None})
    assert imageio_ffmpeg.count_frames_and_secs(swept.folder / "a.mp4")[0] == 12
    assert Image.open(swept.folder / "a.gif").n_frames > 5


WITH_A_SIMULATOR = """
import os, pathlib, subprocess, time
def make():
    simulator = subprocess.Popen(["sleep", "600"])
    pathlib.Path("pids.new").write_text(f"{os.getpid()} {simulator.pid}")
    os.rename("pids.new", "pids")
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("command", "number"), [(["eval"], signal.SIGKILL), (["watch", "--video", "a.mp4"], signal.SIGTERM)]
)
def test_a_killed_command_leaves_neither_the_player_nor_its_children(cli, command, number):
    run = run_from_elsewhere(cli.folder / "run", "cartpole-a3c")
    rewrite(run.checkpoint(1), env={"id": "simulated:make"})
    cli.write("simulated.py", WITH_A_SIMULATOR)
    process = cli.spawn(*command, run.path)
    pids = cli.read("pids").split()
    process.send_signal(number)
    eventually(lambda: not any(is_running(int(pid)) for pid in pids))
    assert not (cli.folder / "a.mp4").exists()


def test_visualise_plays_pong_in_colour_in_a_window(cli, pane):
    cli.up("pong-a3c", *LEAN, "-w", 1, "--visualise", mode="tmux")
    terminal, tmux = pane(cli, *RLAUNCH, "attach", "watch"), libtmux.Server(socket_path=cli.status()["tmux_socket"])
    terminal.shows("▀▀▀▀", "episode 1")
    assert "8;5;" in terminal.screen("-e") or "8;2;" in terminal.screen("-e")
    eventually(lambda: "send-keys q" in "".join(tmux.cmd("list-keys").stdout))
    terminal.type("q")
    assert terminal.exit_status() == 0 and cli.process("watch")["state"] == "running"

"""top, watch, eval, compare and sweep, on real runs."""

import csv
import io
import json
import shutil
import signal
import subprocess
import urllib.request
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from harness import LEAN, RLAUNCH, SLEEP, eventually, python
from PIL import Image
from rich.console import Console

from rlaunch.algos.make import make_agent
from rlaunch.algos.settings import AgentSettings
from rlaunch.cli import curves
from rlaunch.envs.base import Env, Game
from rlaunch.runs import metrics
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir
from rlaunch.train.evaluate import play_quotas
from rlaunch.train.player import Player

pytestmark = pytest.mark.xdist_group("judging")
EXAMPLES = Path(__file__).parents[1] / "examples"
# Logs a return of `gain` times the step, and waits from step 4 on while a file `pause<gain>` exists.
LOGGER = """
import os, sys, time
from tensorboard.summary import Writer
writer = Writer(sys.argv[1])
for step in range(1, int(sys.argv[3]) + 1):
    while step > 3 and os.path.exists("pause" + sys.argv[2]):
        time.sleep(0.1)
    writer.add_scalar("score", float(sys.argv[2]) * step, step)
    writer.flush()
    time.sleep(0.1)
"""


def logger_profile(cli, steps, **process):
    command = python(LOGGER, "{run_dir}/events", "{vars.gain}", str(steps))
    settings = {"vars": {"gain": 1}, "metrics": {"tag": "score", "stall_timeout": 3}, "tensorboard": False}
    return cli.profile(settings=settings, job={"command": command, **process})


@pytest.fixture(scope="module")
def swept(shared_cli):
    """Two seeds each of a CartPole agent that learns and one that does not."""
    grid = ("--grid", "optimizer.learning_rate=3e-3,0", "--seeds", 2, "--name", "s")
    shared_cli.result = shared_cli.json("sweep", "cartpole-a3c", "-w", 1, "--steps", "40k", "--threshold", 60, *grid)
    return shared_cli


def test_a_sweep_ends_in_a_comparison_with_seeds_grouped(swept):
    learner, idler = swept.result["groups"]
    assert (learner["runs"], learner["settings"]) == (["s-1", "s-3"], {"optimizer.learning_rate": 0.003})
    finals = [swept.status(name)["mean_return"] for name in learner["runs"]]
    assert learner["final_return"] == pytest.approx(np.mean(finals))
    assert learner["interval"] == pytest.approx(12.706 * abs(finals[0] - finals[1]) / 2)
    assert (learner["reached"], idler["reached"], idler["steps_to_threshold"]) == (2, 0, None)
    assert 0 < learner["steps_to_threshold"] <= 40_192


def test_compare_in_the_terminal_as_csv_and_as_a_picture(swept, pane):
    pane(swept, *RLAUNCH, "compare", "s", size=(100, 40)).shows("learning_rate=0.003", "±", "└──")
    printed = swept.run("compare", "s-1", "s-2", "--csv", "--plot", "curves.png").stdout
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert [(row["name"], row["settings.optimizer.learning_rate"]) for row in rows] == [
        ("s-1", "0.003"),
        ("s-2", "0.0"),
    ]
    assert len(Image.open(swept.folder / "curves.png").getcolors(10**6)) > 50


def test_compare_follows_another_metric(swept):
    result = swept.json("compare", "s-1", "s-2", "--metric", "entropy", "--threshold", 0.69)
    learner, idler = result["groups"]
    assert result["metric"] == "entropy" and idler["reached"] == 1
    assert learner["curve"][-1][1] < idler["curve"][-1][1] == pytest.approx(np.log(2), abs=0.01)
    assert learner["final_return"] == swept.status("s-1")["mean_return"]
    assert "Did you mean 'entropy'?" in swept.refused("compare", "s-1", "--metric", "Entropi")


def test_a_label_leaves_out_settings_that_its_run_lacks(cli):
    profile = cli.profile(settings={"tensorboard": False}, job=SLEEP)
    cli.up(profile, name="plain")
    cli.up(profile, "--set", "vars.gain=2", name="tuned")
    assert [group["label"] for group in cli.json("compare", "plain", "tuned")["groups"]] == ["plain", "gain=2"]


@pytest.mark.parametrize("count", [1, 7, 40])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_any_number_of_curves_is_drawn(count, is_terminal):
    lines = {f"run-{number}": [(0, 0), (10, number)] for number in range(count)}
    picture = curves.draw(Console(force_terminal=is_terminal), lines, 80, 16).plain
    assert "└──" in picture and (count == 1 or all(name in picture for name in lines))


def test_compare_in_tensorboard(swept):
    board = swept.spawn("compare", "s-1", "s-2", "--tensorboard", stderr=subprocess.PIPE, text=True)
    url = next(line.split()[1] for line in board.stderr if line.startswith("TensorBoard: "))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    eventually(lambda: {"s-1/.", "s-2/."} <= set(json.load(opener.open(f"{url}data/runs"))))
    board.send_signal(signal.SIGINT)
    assert board.wait(30) == 0


def test_eval_repeats_exactly_and_works_on_a_copied_directory(swept, tmp_path):
    first = swept.json("eval", "s-1", "--episodes", 13, "--seed", 5)
    low, high = first["confidence_interval"]
    assert (
        first["episodes"] == len(first["returns"]) == 13
        and 40 < first["mean_return"] < high
        and low < first["mean_return"]
    )
    copy = shutil.copytree(swept.dir("s-1").path, tmp_path / "from elsewhere")
    for file in (copy / "run.json", copy / "profile.json"):
        file.write_text(file.read_text().replace('"/', '"/another/machine/'))
    elsewhere = {"RLAUNCH_HOME": str(tmp_path / "empty")}
    assert swept.json("eval", copy, "--episodes", 13, "--seed", 5, env=elsewhere)["returns"] == first["returns"]
    other = swept.json("eval", "s-1", "--episodes", 13, "--greedy", "--checkpoint", "best", "-e", "CartPole-v0")
    assert other["returns"] != first["returns"] and max(other["returns"]) <= 200
    assert "same shape" in swept.refused("eval", "s-1", "-e", "Acrobot-v1", "--checkpoint", first["checkpoint"])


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
    episodes = play_quotas(Player(make_agent(env.spaces, AgentSettings()), env, seed=0), 4)
    assert [episode.score for episode in episodes] == [1, 1, 20, 20]


def test_watch_writes_videos_with_no_display(swept):
    for name in ("a.mp4", "a.gif"):
        swept.run("watch", "s-1", "--video", name, "--max-steps", 12, env={"DISPLAY": None})
    assert imageio_ffmpeg.count_frames_and_secs(swept.folder / "a.mp4")[0] == 12
    assert Image.open(swept.folder / "a.gif").n_frames > 5


def test_top_fits_80_by_24_and_moves_between_runs(swept, pane):
    terminal = pane(swept, *RLAUNCH, "top")
    screen = terminal.shows("s-1 finished", "worker-0", "q: quit", "└──")
    assert screen.startswith("run ") and any("⠀" < character <= "⣿" for character in screen)
    terminal.type("Down")
    terminal.shows("s-2 finished")
    terminal.type("q")
    assert terminal.exit_status() == 0


def test_piped_and_no_color_output_is_plain(swept, pane):
    for command in (["top"], ["status"], ["status", "s-1"], ["compare", "s"], ["up", "--help"]):
        assert "\x1b" not in swept.run(*command).text
    for no_color, is_blue in (("1", False), (None, True)):
        terminal = pane(swept, *RLAUNCH, "status", env={"NO_COLOR": no_color})
        terminal.shows("s-4")
        assert ("\x1b[34m" in terminal.screen("-e", "-S", "-")) == is_blue


def test_completion_version_and_help(swept):
    def complete(words):
        env = {"_RLAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": "2"}
        return swept.run(env=env).stdout.split()

    assert complete("rlaunch eval s-") == ["s-1", "s-2", "s-3", "s-4"]
    assert complete("rlaunch up pong-f") == ["pong-feudal"]
    assert swept.run("--version").stdout.startswith("rlaunch 0.")
    assert "rlaunch up pong-feudal --workers 8" in swept.run("up", "--help").stdout


def test_visualise_plays_pong_in_colour_in_a_window(cli, pane):
    cli.up("pong-a3c", *LEAN, "-w", 1, "--visualise", mode="tmux")
    terminal = pane(cli, *RLAUNCH, "attach", "watch")
    terminal.shows("▀▀▀▀", "episode 1")
    assert "8;5;" in terminal.screen("-e") or "8;2;" in terminal.screen("-e")


def test_top_shows_a_live_runs_usage_and_latest_error(cli, pane):
    cli.up(cli.profile(job={"command": SLEEP, "count": 30, "restart": "on-failure"}))
    cli.until_restarted("job-27", cli.kill("job-27"))
    driver = cli.write("tools/nvidia-smi", "#!/bin/sh\necho '37 %, 512 MiB'")
    driver.chmod(0o755)
    terminal = pane(cli, f"PATH={driver.parent}", *RLAUNCH, "top")
    screen = terminal.shows("run running", "gpu0 37% 512MiB", "latest error: job-27 was killed", "more", "q: quit")
    assert next(line for line in screen.splitlines() if line.startswith("job-27")).split()[3:][::2] == ["0%", "1"]


def test_an_own_script_gets_progress_and_stall_detection_from_its_events(cli):
    cli.up(logger_profile(cli, 10_000, restart="on-failure", stall_timeout=5), "--set", "vars.gain=2")
    status = cli.until(lambda status: status["step"] > 3)
    assert status["mean_return"] == 2 * status["step"] and status["steps_per_second"] > 0
    cli.write("pause2", "")
    cli.until(lambda status: status["state"] == "stalled")
    cli.until(lambda status: status["by_name"]["job"]["restarts"])
    assert "most recent call first" in cli.run("logs", "job").stdout
    (cli.folder / "pause2").unlink()
    cli.until(lambda status: status["state"] == "running")


def test_a_sweep_keeps_to_its_cores_outlives_its_terminal_and_continues(cli, pane):
    command = ["sweep", logger_profile(cli, 15), "--grid", "vars.gain=1,-2,3", "--cpus", "0"]
    pause = cli.write("pause-2", "")
    terminal = pane(cli, *RLAUNCH, *command)
    terminal.shows("own-sweep has 3 runs")
    terminal.close()
    eventually(cli.dir("own-sweep-2").progress.read)
    cli.run("sweep", "own-sweep", "--stop")
    assert [run["state"] for run in cli.json("status")] == ["finished", "stopped"]
    pause.unlink()

    result = cli.json(*command)
    assert [run["final_return"] for run in result["runs"]] == [15, -30, 45]
    runs = [cli.dir(f"own-sweep-{number}") for number in (1, 2, 3)]
    assert [len(run.manifest().launches) for run in runs] == [1, 2, 1]
    assert runs[1].outcome.read().time < runs[2].manifest().launches[0].time
    assert [row.step for row in metrics.read_all(runs[1])] == list(range(1, 16))
    assert ",'-2" in cli.run("compare", "own-sweep", "--csv").stdout


def test_a_sweep_gives_each_run_a_gpu_of_its_own(cli):
    profile = cli.profile(job={"command": ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES >> masks; sleep 2"], "gpus": 1})
    cli.run("sweep", profile, "--seeds", 2, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert sorted(cli.read("masks").split()) == ["4", "6"]


def test_an_unmodified_stable_baselines3_script_is_swept_and_compared(cli):
    pytest.importorskip("stable_baselines3")
    result = cli.json("sweep", EXAMPLES / "sb3.yaml", "--steps", 1000, "--grid", "vars.lr=7e-4,0", cwd=EXAMPLES.parent)
    assert [(run["step"], run["settings"]) for run in result["runs"]] == [
        (1000, {"vars.lr": lr}) for lr in ("7e-4", "0")
    ]
    assert all(run["final_return"] > 8 for run in result["runs"])


def test_a_sampled_curve_spans_the_run_and_skips_a_torn_line(tmp_path):
    run = RunDir(tmp_path)
    metrics.append(run, (Progress(step=step) for step in range(20_000)))
    with run.metrics.open("a") as file:
        file.write('{"step": 7')
    steps = [row.step for row in metrics.read_sample(run, 50)]
    assert len(steps) == 50 and steps == sorted(steps) and steps[0] == 0 and steps[-1] > 19_000

"""Unchanged scripts on the real Stable-Baselines3 and wandb, against their own logs."""

import csv
import json
import re

import pytest
from script_runs import ScriptRun

from rlaunch.results.reading import Run

SB3 = """
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

envs = make_vec_env("CartPole-v1", n_envs=2, seed=1, monitor_dir="logs")
model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=1, device="cpu")
model.set_logger(configure("logs", ["csv", "stdout"]))
ends = []
model.learn(768, lambda own, _: ends.extend(model.num_timesteps for done in own["dones"] if done) or True)
open("ends", "w").write(str(ends))
"""
WANDB = """
import wandb

with wandb.init(project="p", mode="offline") as run:
    for number in range(1, 301):
        run.log({"episode": number, "return": number / 7, "train": {"loss": -number}}, step=10 * number)
        if number % 100 == 0:
            run.log({"long": "x" * 70_000, "spread": wandb.Histogram([1, 2])}, step=10 * number + 1)
"""


def column(rows, name):
    rows = [{key.rpartition("/")[2]: value for key, value in row.items()} for row in rows]
    return [(int(row["total_timesteps"]), float(row[name])) for row in rows if row.get(name)]


def test_stable_baselines3(cli):
    cli.write("t.py", SB3)
    cli.run("run", "-m", "child", "--", "python", "t.py")
    output = cli.dir("t").log("main").read_bytes()
    (printing := ScriptRun(cli.folder / "printing")).dir.log("main").write_bytes(output)
    tables = [dict(re.findall(r"\|    (\w+) *\| (\S+)", table)) for table in output.decode().split("| rollout/")[1:]]
    in_csv = list(csv.DictReader(cli.read("logs/progress.csv").splitlines()))
    for run, rows in ((Run(cli.dir("t")), in_csv), (Run(printing.finish()), tables)):
        assert len(rows) == 6 and run.curve() == column(rows, "ep_rew_mean")
        assert run.curve("train/value_loss") == column(rows[1:], "value_loss")
        assert (run.status["step"], run.status["mean_return"]) == column(rows, "ep_rew_mean")[-1]
    assert [step for step, _ in Run(cli.dir("t")).curve("monitor/r")] == json.loads(cli.read("ends"))


def test_wandb_offline(cli):
    cli.write("t.py", WANDB)
    private = {f"WANDB_{kind}_DIR": str(cli.folder / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    cli.run("run", "-m", "child", "--", "python", "t.py", env=private | {"WANDB_ERROR_REPORTING": "false"})
    run = Run(cli.dir("t"))
    assert run.metrics == ["return", "episode", "train/loss"]
    assert run.curve("train/loss") == [(10 * number, -number) for number in range(1, 301)]
    group = cli.json("compare", "t", "--plot", "t.png")["groups"][0]
    assert group["final_return"] == pytest.approx(290.5 / 7) == run.status["mean_return"] == group["curve"][-1][1]

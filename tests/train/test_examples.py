"""The example of an agent that owns its update learns, and gets all that the built-in agents get."""

import ast
import shutil

from harness import LEAN, REPOSITORY

from rlaunch.train import checkpoint

EXAMPLES = REPOSITORY / "examples"


def train(cli, name, target):
    """A run with one process repeats exactly, and the profile's steps are several times what it needs."""
    shutil.copy(EXAMPLES / f"{name}.py", cli.folder)
    arguments = ("--mode", "child", "--name", "run", "--seed", 0, "--set", f"target_return={target}")
    assert f"reached a mean return of {target}" in cli.run("up", EXAMPLES / f"{name}.yaml", *LEAN, *arguments).text


def test_the_example_uses_only_the_api():
    nodes = list(ast.walk(ast.parse((EXAMPLES / "dqn.py").read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module for module in imported if module.startswith("rlaunch")} == {"rlaunch.api"}


def test_dqn_learns_cartpole_and_its_optimizer_goes_on_after_a_resume_and_a_kill(cli):
    train(cli, "dqn", 120)
    assert cli.json("eval", "run", "--episodes", 30)["mean_return"] > 50  # random play gives 22
    first = checkpoint.load_latest(cli.dir(), print)

    changes = ("target_return=null", "optimizer.learning_rate=1e-4", "checkpoints.every_seconds=0.5")
    cli.run("resume", "run", "--mode", "nohup", *(word for change in changes for word in ("--set", change)))
    assert "Loaded the replay buffer" in cli.dir().log("worker-0").read_text()
    cli.until_restarted("worker-0", cli.kill("worker-0"))
    cli.until(lambda _: checkpoint.load_latest(cli.dir(), print).tally.updates > first.tally.updates)
    cli.run("down", "run")

    last = checkpoint.load_latest(cli.dir(), print)
    adam = last.optimizer["optimizer"]["state"]
    assert {int(state["step"]) for state in adam["state"].values()} == {last.tally.updates}
    assert last.tally.step > first.tally.step and adam["param_groups"][0]["lr"] == 1e-4

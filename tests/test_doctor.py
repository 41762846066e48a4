"""`doctor` on machines and runs that were really made sick."""

import os
import subprocess
import sys

import pytest
from harness import LEAN

from rlaunch.config.schema import Profile
from rlaunch.doctor.learning import learning_checks
from rlaunch.runs import metrics
from rlaunch.runs.records import Progress


def findings(cli, *arguments, code=0, **options):
    checks = cli.json("doctor", *arguments, code=code, **options)["checks"]
    assert all(check["fix"] for check in checks if check["status"] != "ok")
    return {check["name"]: check for check in checks}


def with_status(checks, status):
    return {name for name, check in checks.items() if check["status"] == status}


def test_a_healthy_machine(cli):
    checks = findings(cli, "pong-feudal", "--workers", 1)
    assert with_status(checks, "ok") >= {
        "python",
        "packages",
        "environment",
        "tmux",
        "ports",
        "cores",
        "memory",
        "disk",
    }
    assert "PongDeterministic-v4" in checks["environment"]["detail"]


def test_missing_packages_are_looked_for_in_the_interpreter_that_will_run(cli, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    active = {"VIRTUAL_ENV": str(tmp_path / "bare")}
    checks = findings(cli, "pong-a3c", "--workers", 1000, env=active, code=1)
    assert checks["package ale-py"]["fix"] == f"{tmp_path}/bare/bin/python -m pip install ale-py"
    assert checks["memory"]["status"] == "fail" and checks["cores"]["status"] == "warn"

    cli.write("helper.py", "raise SystemExit('doctor ran the code of the user')")
    cli.write("main.py", "import os, helper\nfrom yaml import safe_load\n")
    checks = findings(cli, cli.profile(a="python main.py", b="python gone.py"), env=active, code=1)
    assert with_status(checks, "fail") == {"package pyyaml", "command"}
    assert "No module named" in cli.run("up", "pong-a3c", "--workers", 1, env=active, code=1).stderr


@pytest.mark.parametrize(
    ("broken_torch", "detail", "fix"),
    [
        ("import ctypes; ctypes.CDLL('libcudnn.so.99')", "libcudnn.so.99", "--force-reinstall torch"),
        ("raise ImportError('compiled using NumPy 1.x')", "NumPy 1.x", "torch numpy"),
        ("import os; os.abort()", "crashed", "--force-reinstall torch"),
    ],
)
def test_a_package_that_does_not_import(cli, broken_torch, detail, fix):
    shadow = cli.write("shadow/torch.py", broken_torch).parent
    check = findings(cli, "pong-a3c", env={"PYTHONPATH": str(shadow)}, code=1)["package torch"]
    assert detail in check["detail"] and fix in check["fix"]


def test_a_gpu_that_the_driver_sees_and_torch_does_not_and_a_wrong_id(cli):
    driver = cli.write("tools/nvidia-smi", "#!/bin/sh\necho Mock A; echo Mock B")
    driver.chmod(0o755)
    env = {"PATH": f"{driver.parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "5"}
    checks = findings(cli, "pong-a3c", "--gpus", 0, "-e", "Pnog-v4", env=env, code=1)
    assert "driver sees 2" in checks["gpus"]["detail"] and "sees 0" in checks["gpus"]["detail"]
    assert checks["gpus"]["fix"] == "unset CUDA_VISIBLE_DEVICES"
    assert "Did you mean 'Pong-v4'?" in checks["environment"]["detail"]


def diagnose(cli, profile, *settings, options=()):
    assignments = [word for setting in settings for word in ("--set", setting)]
    cli.run("up", profile, *LEAN, "-w", 1, "--seed", 0, "-m", "child", "--name", "run", *assignments, *options)
    return with_status(findings(cli, "run"), "warn")


SHORT = ("steps=20000", "patience_steps=10000")


@pytest.mark.parametrize(
    ("symptom", "profile", "settings"),
    [
        ("return", "cartpole-a3c", ["optimizer.learning_rate=0", "return_window=100"]),
        ("entropy", "cartpole-a3c", ["optimizer.name=adam", "optimizer.learning_rate=1", "agent.entropy_weight=0"]),
        ("value loss", "cartpole-a3c", ["optimizer.name=adam", "optimizer.learning_rate=30"]),
        (
            "goals",
            "walk-feudal",
            ["agent.feudal.goal_size=1", "optimizer.learning_rate=0", "agent.dense=[1]", "agent.activation=relu"],
        ),
    ],
)
def test_a_sick_run_is_diagnosed(cli, symptom, profile, settings):
    assert symptom in diagnose(cli, profile, *SHORT, *settings)


# With a deviation of 10 and windows of 20, three errors of the difference are 9.5, 8.7 and 8.2.
@pytest.mark.parametrize(("episodes_a_row", "needed"), [(0, 9.5), (10, 8.7), (20, 8.2), (500, 8.2)])
def test_a_rise_must_exceed_the_noise_of_both_the_first_and_the_latest_episodes(episodes_a_row, needed):
    def status(lately):
        first = {"first_return": 0, "first_return_deviation": 10}
        rows = [Progress(10**6 + n, n, 1, 20 + n * episodes_a_row, lately, first) for n in range(4)]
        return next(learning_checks(rows, Profile(return_window=20), inherited=False)).status

    assert (status(needed - 0.1), status(needed + 0.1)) == ("warn", "ok")


def test_stale_gradients_and_starved_workers_are_diagnosed(cli):
    crowded = ("server.rollouts_in_flight=3", "server.max_gradient_age=1", "steps=40000")
    one_core = ("--workers", 3, "--cpus", max(os.sched_getaffinity(0)))
    assert {"gradient age", "worker cpu"} <= diagnose(cli, "cartpole-a3c", *crowded, options=one_core)


# A random policy scores 22 and 0.13.
@pytest.mark.parametrize(("profile", "target"), [("cartpole-a3c", 400), ("walk-feudal", 0.5)])
def test_a_healthy_run_learns_and_gets_no_warning(cli, profile, target):
    cli.write("random.py", "raise SystemExit('a file of the user shadowed a module')")
    warnings = diagnose(cli, profile, "patience_steps=20000", f"target_return={target}", "steps=1e6")
    assert cli.status()["state"] == "finished" and cli.status()["mean_return"] >= target
    share = min(row.scalars["cpu_share"] for row in metrics.read_all(cli.dir()))
    # Tests that run beside this one can really starve it.
    assert warnings <= ({"worker cpu"} if share < 0.6 else set())

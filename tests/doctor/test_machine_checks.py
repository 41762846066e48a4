"""`doctor`'s checks of the machine."""

import os
import subprocess
import sys

import pytest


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
    assert "ALE/Pong-v5" in checks["environment"]["detail"]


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
    lacking = cli.refused("up", "pong-a3c", "--workers", 1, env=active)
    assert "needs torch, numpy" in lacking and "ale-py, which" in lacking and not cli.dir("pong-a3c").path.exists()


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

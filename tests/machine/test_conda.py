"""`--python` on a conda environment. Where conda itself is installed, it is the judge."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import python

from rlaunch.common.errors import UserError
from rlaunch.machine.conda import with_conda
from rlaunch.machine.python import activated

CONDA = os.environ.get("CONDA_EXE") or shutil.which("conda")
CALLER = {"PATH": "/usr/bin:/bin", "LD_LIBRARY_PATH": "/caller", "KEPT": "a b\nc"}


def environment(prefix, files):
    for name, text in {"conda-meta/history": "", **files}.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text(text)
    (prefix / "bin").mkdir()
    (prefix / "bin/python").symlink_to(os.path.realpath(sys.executable))
    return str(prefix / "bin/python")


@pytest.fixture
def sim(tmp_path):
    files = {
        "etc/conda/activate.d/a.sh": 'export LD_LIBRARY_PATH="$CONDA_PREFIX/sim:$LD_LIBRARY_PATH" ORDER=a$LEVEL',
        "etc/conda/activate.d/b.sh": '[[ -n $ORDER ]] && export ORDER+=b PATH="/toolkit:$PATH"; echo hello; false',
        "etc/conda/activate.d/c.fish": "set -x ORDER fish",
        "etc/conda/deactivate.d/a.sh": "unset ORDER; export LD_LIBRARY_PATH=${LD_LIBRARY_PATH#*:}",
        "etc/conda/env_vars.d/package.json": json.dumps({"LEVEL": "package", "OF_PACKAGE": "1"}),
        "conda-meta/state": json.dumps({"env_vars": {"LEVEL": " $x", "GONE": "***unset***"}}),
    }
    return environment(tmp_path / "envs" / "my sim", files)


def test_variables_and_scripts_are_applied_in_order_and_once(sim, tmp_path):
    prefix, got = tmp_path / "envs" / "my sim", activated(sim, with_conda(sim, CALLER))
    assert got["LD_LIBRARY_PATH"] == f"{prefix}/sim:/caller" and got["PATH"] == f"/toolkit:{prefix}/bin:/usr/bin:/bin"
    assert (got["ORDER"], got["OF_PACKAGE"], got["CONDA_DEFAULT_ENV"]) == ("a $xb", "1", "my sim")
    assert got["KEPT"] == CALLER["KEPT"] and "GONE" not in got
    assert with_conda(sim, got) == got and with_conda("/usr/bin/python3", CALLER) == CALLER


def test_the_active_environment_is_left_first(sim, tmp_path):
    got = with_conda(environment(tmp_path / "other", {}), with_conda(sim, CALLER))
    assert (got["LD_LIBRARY_PATH"], got["PATH"]) == ("/caller", f"/toolkit:{tmp_path}/other/bin:/usr/bin:/bin")
    assert got["CONDA_SHLVL"] == "2" and "ORDER" not in got


@pytest.mark.skipif(not CONDA, reason="conda is not installed")
def test_the_variables_are_those_of_conda_activate(sim, tmp_path):
    def after(*interpreters):
        steps = "".join(f"conda activate '{os.path.dirname(os.path.dirname(path))}' >&2; " for path in interpreters)
        script = f"eval \"$('{CONDA}' shell.bash hook)\"; {steps}env -0"
        environ = CALLER | {"HOME": str(tmp_path), "CONDA_AUTO_ACTIVATE_BASE": "false"}
        printed = subprocess.run(["bash", "-c", script], env=environ, capture_output=True, text=True, check=True)
        return dict(line.split("=", 1) for line in printed.stdout.split("\0")[:-1])

    def comparable(environ):  # conda keeps notes to itself under names that begin with an underscore
        return {name: value for name, value in environ.items() if name[0] != "_" and name != "PS1"}

    other = environment(tmp_path / "other", {})
    none, first, second = after(), after(sim), after(sim, other)
    assert comparable(activated(sim, with_conda(sim, none))) == comparable(first)
    assert comparable(activated(other, with_conda(other, first))) == comparable(second)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("etc/conda/activate.d/a.sh", "echo no licence; exit 3", r"activate.d exited or hung \(no licence\)"),
        ("conda-meta/state", "{", "state does not hold conda's variables"),
    ],
)
def test_a_broken_environment_is_refused(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        with_conda(environment(tmp_path, {name: text}), CALLER)


def test_a_run_gets_the_environment_beneath_its_own_variables(cli, sim, tmp_path):
    report = python("import os; print('got', os.environ['LD_LIBRARY_PATH'])")
    profile = cli.profile(settings={"environ": {"LD_LIBRARY_PATH": ["/own", "$LD_LIBRARY_PATH"]}}, job=report)
    done = cli.run("up", profile, "-m", "child", "--python", sim, env={"LD_LIBRARY_PATH": "/caller"})
    assert f"got /own:{tmp_path}/envs/my sim/sim:/caller" in done.stdout

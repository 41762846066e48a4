"""Each run keeps its code, and a later run can use the code as it was."""

import os
import subprocess
import sys

import pytest

from rlaunch.launch.snapshot import record
from rlaunch.launch.snapshot.frozen import digest_now, frozen_environ, limits_of_freezing
from rlaunch.launch.snapshot.record import code_record, take

GIT = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
TRAIN = """
import multiprocessing, pathlib
import helper
from package import part

def in_child():
    print("old", helper.VALUE)

if __name__ == "__main__":
    data = (pathlib.Path(__file__).parent / "data.txt").read_text(), open("data.txt").read()
    print("old", helper.VALUE, part.VALUE, *data, flush=True)
    child = multiprocessing.get_context("spawn").Process(target=in_child)
    child.start()
    child.join()
"""


@pytest.fixture
def project(cli):
    files = {"train.py": TRAIN, "helper.py": "VALUE = 1", "package/__init__.py": "", "package/part.py": "VALUE = 2"}
    for name, text in (files | {"data.txt": "data", ".gitignore": "secret*\n"}).items():
        cli.write(name, text)
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "x"]):
        subprocess.run([*GIT, *arguments], cwd=cli.folder, check=True)
    return cli


def kept(folder):
    return sorted(str(path.relative_to(folder / "files")) for path in folder.glob("files/**/*") if path.is_file())


def test_a_run_keeps_the_commit_and_what_differs_from_it_but_nothing_ignored(project):
    for name in ("helper.py", "new.py", "configs/new.yaml", "secret.py", "out/result.json", "wandb/code/train.py"):
        project.write(name, "VALUE = 5")
    assert project.json("run", "-m", "child", "--label", "a b", "--", "python", "train.py")["name"] == "train"
    run = project.dir("train")
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.folder, text=True).strip()
    assert code_record(run.code).read().commit == head and run.labels.read() == ["a b"]
    assert kept(run.code) == ["configs/new.yaml", "helper.py", "new.py"]
    assert (run.code / "files/helper.py").read_text() == "VALUE = 5"


def test_the_digest_follows_the_code_and_not_its_outputs_or_commits(project):
    def digest():
        return take(str(project.folder), ["python", "train.py"]).code.digest

    first = digest()
    project.write("runs/1/config.yaml", "seed: 1")
    assert digest() == first
    project.write("helper.py", "VALUE = 3")
    edited = digest()
    subprocess.run([*GIT, "commit", "-qam", "y"], cwd=project.folder, check=True)
    assert digest() == edited != first


@pytest.mark.parametrize("command", ["{} train.py", "{} -u -m train", "cd . && {} ./train.py | cat"])
@pytest.mark.parametrize("change", ["edit", "delete"])
def test_frozen_code_runs_as_it_was_among_the_users_own_files(project, tmp_path, command, change):
    take(str(project.folder), [command]).write(tmp_path / "frozen", whole=True)
    for name in ("train.py", "helper.py", "package/part.py"):
        project.write(name, "raise SystemExit('the new code ran')") if change == "edit" else (
            project.folder / name
        ).unlink()
    project.write("data.txt", "fresh")
    env = os.environ | frozen_environ(str(tmp_path / "frozen"), os.environ)
    done = subprocess.run(
        command.format(sys.executable), shell=True, cwd=project.folder, env=env, capture_output=True, text=True
    )
    assert done.stdout == "old 1 2 fresh fresh\nold 1\n", done.stderr


def test_what_cannot_be_frozen_is_named_and_an_edit_of_it_counts_as_other_code(project, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "MAX_FILE_BYTES", 1000)
    for name, text in {"go.sh": "python secret.py", "secret.py": "", "large.py": "#" * 1001}.items():
        project.write(name, text)
    snapshot = take(str(project.folder), ["sh", "go.sh", "secret.py"])
    snapshot.write(tmp_path, whole=True)
    said = " ".join(limits_of_freezing(snapshot.code))
    assert all(name in said for name in ("go.sh", "secret.py", "large.py")) and "secret.py" not in kept(tmp_path)
    project.write("helper.py", "frozen, so this is no news")
    assert digest_now(snapshot.code, tmp_path, []) == snapshot.code.digest
    project.write("go.sh", "python secret.py --other")
    assert digest_now(snapshot.code, tmp_path, notices := []) != snapshot.code.digest and "go.sh" in notices[0]


@pytest.mark.parametrize(
    "line",
    [
        "PYTHONPATH=. {} helper.py",
        "export PYTHONPATH=$PYTHONPATH:.; {} helper.py",
        'PYTHONPATH="src:${{PYTHONPATH}}" {} -u helper.py -E',
        "{} -u -I helper.py",
        "# PYTHONPATH=.\n{} helper.py",
    ],
)
def test_a_shell_script_either_runs_frozen_code_or_is_said_not_to(project, tmp_path, line):
    project.write("go.sh", line.format(sys.executable))
    project.write("helper.py", "print('old')")
    (snapshot := take(str(project.folder), ["sh", "go.sh"])).write(tmp_path, whole=True)
    project.write("helper.py", "print('new')")
    env = os.environ | frozen_environ(str(tmp_path), os.environ)
    ran_new = subprocess.check_output(["sh", "go.sh"], cwd=project.folder, env=env) == b"new\n"
    assert ("The code cannot be frozen" in " ".join(limits_of_freezing(snapshot.code))) == ran_new
    assert (digest_now(snapshot.code, tmp_path, []) != snapshot.code.digest) == ran_new


def test_outside_git_the_source_is_kept_without_environments(cli):
    for name in ("train.py", "lib/util.py", "env/pyvenv.cfg", "env/lib/x.py", ".cache/y.py"):
        cli.write(name, "")
    assert take(str(cli.folder), ["python", "train.py"]).code.changed == ["lib/util.py", "train.py"]
    assert take(str(cli.folder), ["sleep", "1"]) is None

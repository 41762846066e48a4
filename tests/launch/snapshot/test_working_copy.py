"""Frozen code runs as it was, and what it reads and writes besides is in the user's folder."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlaunch.launch.snapshot import record, working_copy
from rlaunch.launch.snapshot.working_copy import WorkingCopy
from rlaunch.runs.records import Process
from rlaunch.runs.rundir import RunDir

TRAIN = """
import multiprocessing, pathlib
import helper
from package import part

def in_child():
    print("old", helper.VALUE)

if __name__ == "__main__":
    beside = pathlib.Path(__file__).parent
    texts = [path.read_text() for path in (beside / "conf.yaml", beside / "data.txt", pathlib.Path("data.txt"))]
    print("old", helper.VALUE, part.VALUE, *texts, flush=True)
    child = multiprocessing.get_context("spawn").Process(target=in_child)
    child.start()
    child.join()
"""
SOURCE = {
    "train.py": TRAIN, "helper.py": "VALUE = 1", "package/__init__.py": "", "package/part.py": "VALUE = 2",
    "conf.yaml": "lr", "go.sh": f"#!/bin/sh\nPYTHONPATH=. {sys.executable} -W ignore -E train.py",
}  # fmt: skip


class Project:
    def __init__(self, folder):
        self.folder, self._runs = folder / "project", folder / "runs"
        self.write(SOURCE | {"data.txt": "data"})
        (self.folder / "go.sh").chmod(0o755)

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def freeze(self, line="python train.py", importable=()):
        self.snapshot = record.take(str(self.folder), [record.Command(str(self.folder), [line])], importable)

    def enter(self, name="run"):
        run = RunDir(self._runs / name)
        run.keeper_log.parent.mkdir(parents=True, exist_ok=True)
        run.unended_mark.touch()
        base = working_copy.enter(run, self.snapshot)
        return run, WorkingCopy(base), Path(f"{base}{self.folder}")

    def shell(self, copy, line):
        process = Process("main", ["sh", "-c", line], dict(os.environ), str(self.folder))
        [process] = working_copy.into_copy([process], self.snapshot.code, copy.base)
        done = subprocess.run(process.argv, cwd=process.cwd, env=process.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def others(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {name: p.read_text() for p in paths if (name := str(p.relative_to(self.folder))) not in SOURCE}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path / "home"))
    return Project(tmp_path)


@pytest.fixture(params=["hard links", "another file system"])
def links(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if request.param != "hard links":
        monkeypatch.setattr(os, "link", refuse)


@pytest.mark.parametrize("change", ["edit", "delete"])
def test_frozen_code_runs_as_it_was_among_the_users_own_files(project, change):
    project.freeze()
    for name in SOURCE:
        project.write({name: "exit('the new code ran')"}) if change == "edit" else (project.folder / name).unlink()
    project.write({"data.txt": "fresh", "pathlib.py": "exit('a later module ran')", "helper/__init__.py": "exit(3)"})
    _, copy, _ = project.enter()
    for line in (
        "{} -u -m train",
        "cd . && {} ./train.py | cat",
        "./go.sh",
        f"cd /; cd {project.folder}; {{}} train.py",
    ):
        assert project.shell(copy, line.format(sys.executable)) == "old 1 2 lr fresh fresh\nold 1\n", line


@pytest.mark.parametrize(
    "line",
    [
        "PYTHONPATH=. {python} use.py",
        "export PYTHONPATH=$PYTHONPATH:.; {python} use.py",
        'PYTHONPATH="src:${{PYTHONPATH}}" {python} -u use.py -E',
        "{python} -W ignore -E use.py",
        "# PYTHONPATH=.\n{python} use.py",
        "{python} {folder}/helper.py && cut -d\\' -f2 {folder}/helper.py",
        "ls {folder}/data.txt > /dev/null; {python} use.py",
        "cd {folder}; {python} -c 'import helper; print(helper.VALUE)'",
    ],
)
def test_a_shell_script_either_runs_frozen_code_or_is_said_not_to(project, tmp_path, line):
    installed = f"import sys; getattr(sys, 'path').append({str(tmp_path / 'lib')!r})\nimport dep; print(dep.VALUE)"
    script = line.format(python=sys.executable, folder=project.folder)
    project.write({"go.sh": script, "use.py": installed, "../lib/dep.py": "VALUE = 1"})
    project.freeze("sh go.sh", [str(tmp_path / "lib")])
    project.write({"../lib/dep.py": "VALUE = 'new'", "helper.py": "VALUE = 'new'"})
    ran_new = project.shell(project.enter()[1], "sh go.sh") == "new\n"
    assert ("out of its copy" in " ".join(project.snapshot.limits_of_freezing())) == ran_new
    assert (project.snapshot.digest_now([]) != project.snapshot.code.digest) == ran_new


def test_output_appears_while_it_runs_and_stays_and_large_data_is_one_link(project, links):
    project.write({f"images/{n}.png": "" for n in range(250)} | {"logs/old": "old", "lock": "", "big/a": "a"})
    with (project.folder / "big/weights").open("w") as sparse:
        sparse.truncate(20 * 2**20)
    project.freeze()
    run, copy, inside = project.enter()
    assert (inside / "images").is_symlink() and (inside / "big/weights").is_symlink()
    (project.folder / "big/weights").unlink()
    shutil.rmtree(inside / "logs")
    project.shell(copy, "mkdir -p logs new/deep; echo 1 > logs/new; echo 2 > new/deep/x; echo 3 > ../up; rm lock")
    project.shell(copy, "mv images pictures; ln -s $PWD/new/deep latest")
    project.write({"go": "now"})
    copy.sync()
    assert (project.folder / "new/deep/x").read_text() == "2\n" and (inside / "go").read_text() == "now"
    assert not (inside / "lock").exists()
    copy.leave(run)
    assert not any(path.is_symlink() for path in project.folder.rglob("*") if path.name != "latest")
    assert os.readlink(project.folder / "latest") == str(project.folder / "new/deep")
    found = {name: text for name, text in project.others().items() if not name.startswith("pictures/")}
    theirs = {"data.txt": "data", "logs/old": "old", "lock": "", "big/a": "a", "go": "now"}
    assert found == theirs | {"logs/new": "1\n", "new/deep/x": "2\n"} and len(project.others()) == len(found) + 250
    assert (project.folder.parent / "up").read_text() == "3\n" and (inside / "logs/new").read_text() == "1\n"


def test_runs_of_one_code_share_their_files_and_a_clash_with_the_user_loses_neither(project, links):
    project.freeze()
    (first, copy, _), (second, same, _) = project.enter("a"), project.enter("b")
    project.shell(copy, "echo a >> results.csv; echo run > model.pt")
    project.shell(same, "echo b >> results.csv")
    project.write({"model.pt": "user"})
    copy.leave(first)
    project.shell(same, "echo later > draft; mv draft model.pt")
    same.leave(second)
    assert project.others() == {
        "data.txt": "data",
        "results.csv": "a\nb\n",
        "model.pt": "user",
        "model.2.pt": "later\n",
    }


def test_what_a_run_writes_into_its_code_reaches_no_other_run_and_overwrites_no_edit(project):
    project.freeze()
    run, copy, _ = project.enter("a")
    project.shell(copy, "echo run > conf.yaml; echo run > helper.py")
    project.write({"helper.py": "user"})
    assert (project.enter("b")[2] / "conf.yaml").read_text() == "lr"
    copy.leave(run)
    assert [(project.folder / name).read_text() for name in ("conf.yaml", "helper.py")] == ["run\n", "user"]
    assert (run.code / "written/helper.py").read_text() == "run\n" and "helper.py" in run.keeper_log.read_text()


def test_deleting_the_copy_under_a_run_deletes_nothing_of_the_users(project):
    project.freeze()
    run, copy, inside = project.enter()
    (inside / "result").write_text("kept")
    copy.sync()
    shutil.rmtree(copy.base)
    copy.sync()
    copy.sync()
    copy.leave(run)
    assert project.others() == {"data.txt": "data", "result": "kept"}


NAMES = st.sampled_from(["a", "b", "d/a", "d/b", "d/e/a"])
STEPS = st.tuples(st.sampled_from(["append", "replace", "rename", "remove", "clear", "sync", "sync"]), NAMES, NAMES)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.lists(STEPS, min_size=4, max_size=14))
def test_whatever_a_run_does_with_its_own_files_ends_as_if_it_had_been_typed(project, links, steps):
    def files(top):
        paths = (top / name for name in NAMES.elements)
        return {path.relative_to(top): (path.is_symlink(), path.read_text()) for path in paths if os.path.lexists(path)}

    project.freeze()
    run, copy, inside = project.enter()
    for number, (action, name, other) in enumerate(steps):
        path = inside / name
        for one in (path, inside / other) * (action not in ("sync", "clear")):
            one.parent.mkdir(parents=True, exist_ok=True)
        if action == "append":
            with path.open("a") as file:
                file.write(str(number))
        elif action == "replace":
            (inside / "draft").write_text(str(number))
            (inside / "draft").replace(path)
        elif action == "rename" and path.exists():
            path.replace(inside / other)
        elif action == "remove":
            path.unlink(missing_ok=True)
        elif action == "clear":
            shutil.rmtree(inside / "d", ignore_errors=True)
        elif action == "sync":
            copy.sync()
    expected = files(inside)
    copy.leave(run)
    found = files(project.folder)
    subprocess.run(["rm", "-rf", "a", "b", "d"], cwd=project.folder)
    assert found == expected and project.others() == {"data.txt": "data"}

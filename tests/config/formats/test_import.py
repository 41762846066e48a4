"""Importing tmuxp files and Procfiles: what is written, what is said, and what the run then does."""

import subprocess

import pytest
import yaml

from rlaunch.common.errors import UserError
from rlaunch.config.formats import shell
from rlaunch.config.formats.importing import convert


@pytest.fixture
def imported(tmp_path):
    def read(content, name="s.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        text, differences = convert(tmp_path / name)
        return yaml.safe_load(text), "\n".join(differences)

    return read


def workspace(*panes, **session):
    return yaml.safe_dump({"session_name": "s", **session, "windows": [{"window_name": "w", "panes": list(panes)}]})


def test_plain_lines_become_settings(imported, tmp_path):
    for name in ("src/main.py", "venv/pyvenv.cfg", "venv/bin/activate"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    lines = ["cd src", "export SEED=010", "CUDA_VISIBLE_DEVICES= python main.py --job-name 'p s'"]
    session = {"start_directory": ".", "shell_command_before": "source venv/bin/activate", "plugins": ["x"]}
    profile, said = imported(workspace(lines, "blank", "htop", **session))
    assert profile["python"] == f"{tmp_path}/venv/bin/python"
    assert profile["processes"] == {
        "w-0": {
            "command": ["python", "main.py", "--job-name", "p s"],
            "environ": {"SEED": "010", "CUDA_VISIBLE_DEVICES": ""},
            "cwd": f"{tmp_path}/src",
            "independent": True,
        },
        "w-2": {"command": ["htop"], "cwd": str(tmp_path), "optional": True},
    }
    assert "'w-1' is left out" in said and "keys are left out: plugins" in said and "'w-2' looks like a" in said


@pytest.mark.parametrize(
    "lines",
    [
        ["conda activate rl && python train.py"],
        ["source venv/bin/activate; python train.py"],
        ["tensorboard --logdir . &", "python train.py"],
        ["python train.py", "htop"],
        ["python train.py --note 'watch top' | tail -f"],
        ["source train.sh"],
        ["conda run -n rl python train.py"],
    ],
)
def test_a_trainer_is_neither_dropped_nor_optional(imported, lines):
    process = imported(workspace(lines, "python other.py"))[0]["processes"]["w-0"]
    assert all(line in process["command"][-1] for line in lines) and "optional" not in process


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        (["(exit 3)", "echo after"], 3),
        (["(exit 3); echo after"], 3),
        (["(exit 3) | cat", "echo after"], 3),
        (["(exit 3) && true", "echo after"], 3),
        (["(sleep 0.1; echo after; exit 3) &"], 3),
        (["false || true", "echo after"], 0),
        (["if false | true; then echo after; fi"], 0),
        (["[ -e nothing ] && false", "echo after"], 0),
        (["for n in 1 2; do", "echo after", "done"], 0),
        (["echo \\", "after"], 0),
    ],
)
def test_a_crash_in_any_line_shows_and_later_lines_still_run(lines, status):
    done = subprocess.run(["bash", "-c", shell.bash_script(lines)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, "") and "after" in done.stdout


def test_python_and_python3_stay_apart_where_they_differ(imported, tmp_path, monkeypatch):
    for name in ("python", "python3"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    profile = imported("a: python a.py\nb: python3 b.py", "Procfile")[0]
    assert [p["command"] for p in profile["processes"].values()] == [["python", "a.py"], ["env", "python3", "b.py"]]


@pytest.mark.parametrize(
    ("pane", "difference"),
    [
        ("train --name $TWO_WORDS", "tmuxp puts in $TWO_WORDS"),
        ({"start_directory": "/no/such", "shell_command": "train"}, "There is no folder /no/such"),
        (["train", "htop"], "will not finish until you close that"),
        (["echo hello", "tail -f log"], "so it is optional"),
        (["ssh lab2", "train"], "the lines after `ssh lab2` are its standard input"),
        ({"shell": "python3", "shell_command": "print(1)"}, "standard input of python3"),
        ("train 'unclosed", "bash cannot read the command"),
    ],
)
def test_a_difference_is_said(imported, monkeypatch, pane, difference):
    monkeypatch.setenv("TWO_WORDS", "a b")
    assert difference in imported(workspace(pane, "other"))[1]


def test_a_command_that_is_only_typed_is_left_out(imported):
    profile, said = imported(workspace("train", {"shell_command": [{"cmd": "rm -r results", "enter": False}]}))
    assert list(profile["processes"]) == ["w-0"] and "`rm -r results` in 'w-1' is left out" in said


def test_a_file_as_windows_saves_it_gives_the_same_profile(imported):
    for name, text in {"s.yaml": workspace("a 1", ["b", "c"]), "Procfile": "# jobs\n\na: b 1\nc: d | e\n"}.items():
        assert imported(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(), name) == imported(text, name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.yaml", "session_name: s", "has no `windows:`"),
        ("s.yaml", "windows: [3]", "window 1 must have"),
        ("s.yaml", "windows: [{panes: [[{echo a: b}]]}]", "Put it in quotes"),
        ("s.yaml", "windows: [{panes: [{shell_command: a, sleep_before: soon}]}]", "take seconds"),
        ("s.yaml", workspace("blank"), "holds no command to run"),
        ("Procfile", "a: b\na: c", "Procfile:2: 'a' is named twice"),
        ("Procfile", "python train.py", "Procfile:1: expected `name: command`"),
        ("Procfile", b"a: \xff", "not UTF-8"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(imported, name, content, message):
    with pytest.raises(UserError, match=message):
        imported(content, name)


def test_panes_keep_the_callers_port_and_outlive_a_crash_that_fails_the_run(cli):
    survivor = "until grep -qs failed $RLAUNCH_HOME/runs/p/state/w-0.process.json; do sleep 0.1; done; echo $PORT > out"
    cli.run("import", cli.write("s.yaml", workspace(["sh -c 'exit 3'", "echo over"], survivor)), "-o", "p.yaml")
    done = cli.run("up", "p.yaml", "--mode", "child", env={"PORT": "45123"}, code=1)
    assert "w-0 exited with status 3" in done.text and cli.read("out") == "45123\n"


def test_an_imported_procfile_runs(cli):
    cli.write("Procfile", "web: echo port $PORT $B > out\njob: A=1 printenv A\n")
    cli.write(".env", "B=2")
    assert ".env" in cli.run("import", "Procfile", "-o", "profiles/mine.yaml", env={"PORT": None}).stderr
    assert "job | 1" in cli.run("up", "mine", "--mode", "child").stdout
    assert cli.read("out") == "port 5000 2\n" and (cli.folder / "profiles/mine.yaml").stat().st_mode & 0o077 == 0
    assert "exists" in cli.refused("import", "Procfile", "-o", "profiles/mine.yaml")

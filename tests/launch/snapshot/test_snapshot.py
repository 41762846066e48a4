"""Which files a snapshot holds, and what it tells of them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import python

from rlaunch.common.errors import RunError
from rlaunch.config.command import command_profile
from rlaunch.launch import plan
from rlaunch.launch.snapshot import record, tracking
from rlaunch.launch.snapshot.record import Command, Snapshot, code_record

GIT = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder):
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "x"]):
        subprocess.run([*GIT, *arguments], cwd=folder, check=True, capture_output=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def take(folder, line="python train.py", importable=()):
    return record.take(str(folder), [Command(str(folder), line.split())], [*map(str, importable)])


def kept(folder):
    return sorted(str(path.relative_to(folder / "files")) for path in folder.glob("files/**/*") if path.is_file())


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path / "home"))
    files = {"train.py": "import helper", "helper.py": "VALUE = 1", "data.txt": "data", ".gitignore": "local*\n"}
    write(tmp_path / "project", files)
    commit(tmp_path / "project")
    return tmp_path / "project"


def test_a_run_keeps_the_commit_and_its_source_but_nothing_ignored_even_in_anothers_repository(cli):
    write(cli.folder, {"train.py": "import helper", "helper.py": "", "data.txt": "", ".gitignore": "local*\n"})
    head = commit(cli.folder)
    for name in ("helper.py", "new.py", "configs/new.yaml", "local.py", "out/result.json", "wandb/code/train.py"):
        cli.write(name, "VALUE = 5")
    refusing = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    cli.run("run", "-m", "child", "--label", "a b", "--", "python", "train.py", env=refusing)
    run = cli.dir("train")
    assert code_record(run.code).read().commit == head == run.manifest().launches[0].git_commit
    assert kept(run.code) == ["configs/new.yaml", "helper.py", "new.py", "train.py"] and run.labels.read() == ["a b"]
    assert (run.code / "files/helper.py").read_text() == "VALUE = 5"


def test_the_digest_follows_the_code_and_its_settings_and_not_its_outputs_or_commits(project):
    first = take(project).code.digest
    outputs = ("runs/1/config.yaml", "outputs/2031-01-02/.hydra/config.yaml", "result.json", "logs/a/train.py")
    write(project, dict.fromkeys((*outputs, "exp7/hparams.yaml", "exp7/model.pt", "notes.md"), "seed: 1"))
    assert take(project).code.digest == take(project, "python train.py --out result.json").code.digest == first
    seen = {first}
    for name in (
        "helper.py",
        "config.yaml",
        "run.yaml",
        "experiments/2031-01-02.yml",
        "params.json",
        "assets/ant.xml",
        "go",
    ):
        write(project, {name: "#!/bin/sh"})
        digest = take(project).code.digest
        assert digest not in seen, name
        seen.add(digest)
    (project / ".gitignore").write_text("runs\noutputs\nlogs\nexp7\n")
    commit(project)
    assert take(project).code.digest == digest


def test_a_file_of_settings_or_arguments_that_the_command_names_is_source(project):
    write(project, dict.fromkeys(("a.json", "args.txt", "hyper.txt", "b.json"), ""))
    named = take(project, "python train.py --run-config a.json @args.txt --params=hyper.txt --log b.json").code.named
    assert sorted(named) == ["a.json", "args.txt", "hyper.txt", "train.py"]


def test_outside_git_the_source_is_kept_without_environments_or_secrets(tmp_path):
    names = ("train.py", "lib/util.py", "env/pyvenv.cfg", "env/lib/x.py", ".cache/y.py", ".env", "secrets.yaml")
    write(tmp_path, dict.fromkeys(names, ""))
    assert list(take(tmp_path).code.hashes) == ["lib/util.py", "train.py"]
    assert take(tmp_path, "sleep 1") is None


def test_code_is_found_through_links_submodules_and_search_paths_and_can_be_sent(project, tmp_path):
    outside = ("shared/a.py", "sub/b.py", "used/dep.py", "deeper/more.py", "other/unused.py", "near/c.py", "set/x.xml")
    write(tmp_path, dict.fromkeys(outside, "") | {"used/dep.py": "from more import x"})
    commit(tmp_path / "sub")
    subprocess.run([*GIT, "submodule", "-q", "add", "../sub"], cwd=project, check=True)
    (project / "shared").symlink_to("../shared")
    (project / "set").symlink_to("../set")
    write(project, {"sub/new.py": "", "train.py": "import sys, dep\nsys.path.append('../near')"})
    snapshot = take(project, importable=[tmp_path / name for name in ("deeper", "other", "used")])
    reached = {"../shared/a.py", "../used/dep.py", "../deeper/more.py", "../near/c.py", "sub/b.py", "sub/new.py"}
    assert snapshot.code.hashes.keys() == reached | {"train.py", "helper.py"}
    there = tmp_path / "host" / snapshot.export(tmp_path / "host")
    sent = take(there).code
    assert (sent.digest, sent.commit, sent.libraries) == (
        snapshot.code.digest,
        snapshot.code.commit,
        ["../deeper", "../used"],
    )
    assert (there / "shared/a.py").resolve() == tmp_path / "host/shared/a.py"


def test_a_named_file_that_git_ignores_is_frozen_but_not_put_in_the_runs_folder(project, tmp_path):
    write(project, {"local.yaml": "key: 123"})
    take(project, "python train.py --config=local.yaml").write(tmp_path / "one")
    take(project).write(tmp_path / "two")
    write(project, {"local.yaml": "edited"})
    assert kept(tmp_path / "one") == ["helper.py", "train.py"]
    assert Snapshot.open(tmp_path / "one").read("local.yaml") == b"key: 123"
    assert (tmp_path / "one/files/train.py").samefile(tmp_path / "two/files/train.py")


def test_the_first_format_kept_only_changed_files_and_the_commit_gives_back_the_rest(project, tmp_path):
    write(project, {"helper.py": "changed"})
    code = take(project).code
    first = {"format": 1, "changed": ["helper.py"]} | {
        k: getattr(code, k) for k in ("root", "commit", "digest", "hashes")
    }
    write(tmp_path / "old", {"code.json": json.dumps(first), "files/helper.py": "changed"})
    write(project, {"helper.py": "later", "train.py": "later"})
    commit(project)
    assert list(Snapshot.open(tmp_path / "old").texts()) == [b"changed", b"import helper"]
    shutil.rmtree(project / ".git")
    with pytest.raises(RunError, match="--latest-code"):
        Snapshot.open(tmp_path / "old").read("train.py")


def test_what_cannot_be_frozen_is_named_and_an_edit_of_it_counts_as_other_code(project, monkeypatch):
    monkeypatch.setattr(record, "MAX_FILE_BYTES", 1000)
    write(project, {"large.py": "#" * 1001})
    snapshot = take(project)
    assert "large.py" in " ".join(snapshot.limits_of_freezing())
    write(project, {"helper.py": "frozen, so this is no news"})
    assert snapshot.digest_now([]) == snapshot.code.digest
    write(project, {"large.py": "#" * 1002})
    assert snapshot.digest_now(notices := []) != snapshot.code.digest and "large.py" in notices[0]


def test_an_editable_install_of_either_kind_is_part_of_the_code(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    write(tmp_path, {"a/src/by_path.py": "", "a/setup.py": "", "b/by_table/__init__.py": ""})
    finder = f"MAPPING = {{'by_table': {str(tmp_path / 'b/by_table')!r}}}"
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    write(site, {"a.pth": f"{tmp_path}/a/src", "b.pth": "import __editable___b", "__editable___b.py": finder})
    profile = command_profile([str(tmp_path / "venv/bin/python"), *python("import by_path, by_table")[1:]])
    code = plan.snapshot_of([profile], str(project), {}).code
    assert code.libraries == ["../a/src", "../b"] and "../b/by_table/__init__.py" in code.hashes


def test_the_variables_that_the_code_reads_tell_runs_apart_and_give_no_secret_away(project):
    code = "import os; os.environ['LR'], os.getenv('HP_' + key), os.getenv('gamma'.upper()), os.getenv('HOME')"
    write(project, {"helper.py": code, "go.sh": "echo $DB $OUT_DIR $MY_TOKEN"})
    shell = {"LR": "1e-3", "HP_CLIP": "true", "GAMMA": "0.9", "DB": "sql://me:pw@a", "OUT_DIR": "x", "IN_LINE": "2"}
    noise = {"HOME": "/a", "MY_TOKEN": "1234", "TMUX_PANE": "%1", "UNRELATED": "1"}
    assert tracking.variables_read(take(project), ["sh", "-c", "x $IN_LINE"], shell | noise) == shell
    shown = tracking.public_variables(shell | {"job.API_KEY": "1"})
    assert shown.pop("DB") == tracking.public_variables({"DB": "sql://you:other@a"})["DB"] != "sql://a"
    assert shown == {"LR": "1e-3", "HP_CLIP": "true", "GAMMA": "0.9", "IN_LINE": "2"}

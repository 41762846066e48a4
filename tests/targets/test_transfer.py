"""What is sent to a host and what comes back, through the real rsync."""

import os
import re
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.config import load
from rlaunch.config.command import command_profile
from rlaunch.runs import home
from rlaunch.runs.status import read_status
from rlaunch.targets import requests, transfer


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "First"]):
        subprocess.run(["git", *words], cwd=folder, check=True)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def sent(far, here, *command):
    """The folder in which the command would work on the host, and what was said."""
    said, parcels = [], here.parent / "parcels"
    into = parcels / str(len(list(parcels.glob("*"))))
    parcel = transfer.pack([command_profile(list(command), [], None)], os.getcwd(), into, said.append)
    (folder := far.home / "it's $here" / parcel.digest).mkdir(parents=True, exist_ok=True)
    far.answers(requests.Prepared(str(folder), str(folder / parcel.cwd), None, None))
    transfer.deliver(far.host, parcel)
    return folder / parcel.cwd, "\n".join(said)


def test_source_tracked_and_named_files_are_sent_but_no_secret_or_large_one(far, here, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_FILE_BYTES", 1000)
    write(here, {"train.py": "", "level.txt": "", ".env": "KEY=1", "certs/tls.key": "", "big.bin": "x" * 1001})
    commit(here)
    write(here, {"new.py": "", "named.csv": "", "notes.txt": "", "id_rsa": ""})
    folder, said = sent(far, here, "python", "train.py", "--data=named.csv", "id_rsa", str(here / "level.txt"))
    assert {name for name in files_in(folder) if "rlaunch" not in name} == {
        "train.py",
        "new.py",
        "level.txt",
        "named.csv",
    }
    assert "big.bin" in said and "id_rsa may hold secrets" in said and "level.txt is an absolute path" in said

    assert sent(far, here, "python", "train.py", "--data=named.csv")[0] == folder, "the same code has the same folder"
    write(here, {"level.txt": "edited"})
    assert sent(far, here, "python", "train.py", "--data=named.csv")[0] != folder
    assert (folder / "level.txt").read_text() == ""


def test_the_folder_of_sent_code_is_known_here(far, here, tmp_path, monkeypatch):
    write(tmp_path, {"project/train.py": "", "other/train.py": "other"})
    first = sent(far, here, "API_KEY=hush", "python", "train.py")[0].name
    assert not any("hush" in (home.home() / name).read_text() for name in files_in(home.home()))
    monkeypatch.chdir(tmp_path / "other")
    second = sent(far, here, "python", "train.py")[0].name
    assert transfer.source_of([first]).cwd == str(here) and not transfer.source_of([first]).is_edited()
    write(here, {"train.py": "edited"})
    assert transfer.source_of([first]).is_edited()
    for digests, problem in (([first, second], "one folder at a time"), (["unknown"], "not known")):
        with pytest.raises(UserError, match=problem):
            transfer.source_of(digests)


def test_links_lead_where_they_led(far, here, tmp_path):
    write(tmp_path, {"library/shared.py": "", "datasets/a.npz": "", "inputs/start.csv": "1"})
    write(here, {"train.py": "import common, lib.shared", "src/common/__init__.py": "", "maps/v2/a.txt": "map"})
    links = {"common": "src/common", "lib": "../library", "map": "maps/v2", "data": "../datasets", "one": "map/a.txt"}
    for name, target in links.items():
        (here / name).symlink_to(target)
    commit(here)
    folder, said = sent(far, here, "python", "train.py", "../inputs/start.csv")
    for name in ("common/__init__.py", "lib/shared.py", "map/a.txt", "one", "../inputs/start.csv"):
        assert (folder / name).resolve(strict=True).is_relative_to(far.home), name
    assert (folder / "data").readlink() == tmp_path / "datasets" and said.startswith("data is a link to")


def test_a_profile_finds_those_that_it_extends_on_the_host(here, tmp_path):
    write(tmp_path, {"shared/base.yaml": "extend: cartpole-a3c\nsteps: 77\n"})
    write(here, {"own.yaml": f"# Mine\r\nextend: {tmp_path}/shared/base.yaml  # absolute\r\nworkers: 3\r\n"})
    expected, files = load.load_profile(here / "own.yaml"), transfer.profile_files(here / "own.yaml")
    shutil.rmtree(tmp_path / "shared")
    write(tmp_path / "there", files)
    assert replace(load.load_profile(tmp_path / "there" / next(iter(files))), extend=expected.extend) == expected


@pytest.fixture
def remote(far, ended_run):
    run = ended_run(far.home / "runs/ppo")
    far.answers([read_status(run)])
    return run


def test_no_secret_and_no_link_is_fetched_and_weights_only_when_asked(far, remote):
    secrets = [".environ.json", "private/caller.json", ".notify/settings.json", "output/.env", "output/a/b.pem"]
    results, weights = {"logs/job.log", "output/scores.csv"}, {"checkpoints/best.pt", "output/model.zip"}
    write(remote.path, dict.fromkeys([*secrets, *results, *weights, "job.json", "state/keeper.json"], "x"))
    (remote.path / "output/link").symlink_to(far.home / "profile")
    (copy,) = transfer.fetch(far.host, "ppo", weights=False)
    assert copy.name == "far:ppo" and files_in(copy.path) == {"run.json", "outcome.json", *results}
    transfer.fetch(far.host, "ppo", weights=True)
    (remote.path / "logs/job.log").unlink()
    transfer.fetch(far.host, "ppo", weights=False)
    assert files_in(copy.path) == {"run.json", "outcome.json", "output/scores.csv", *weights}


def test_a_run_that_ends_during_the_copy_is_not_taken_for_whole(far, remote):
    far.answers([replace(read_status(remote), state="running")])
    (copy,) = transfer.fetch(far.host, "ppo", weights=False)
    assert (copy.outcome.read().state, copy.outcome.read().reason) == ("stopped", "it was fetched while running on far")
    far.answers([read_status(remote)])
    transfer.fetch(far.host, "ppo", weights=False)
    assert copy.outcome.read().state == "finished"


def test_a_copy_is_kept_when_its_name_has_gone_to_another_run(far, remote, ended_run):
    write(remote.path, {"output/result": "first"})
    transfer.fetch(far.host, "ppo", weights=False)
    shutil.rmtree(remote.path)
    far.answers([read_status(ended_run(remote.path, started=2.0))])
    (copy,) = transfer.fetch(far.host, "ppo", weights=False)
    assert not (copy.path / "output").exists() and (copy.path.with_name("ppo.1") / "output/result").exists()


def test_a_host_cannot_choose_where_its_copy_goes(far, remote):
    far.answers([replace(read_status(remote), name="../../../outside")])
    with pytest.raises(RunError):
        transfer.fetch(far.host, "ppo", weights=False)
    assert home.fetched_runs() == [] and not (home.home() / "outside").exists()


def test_only_options_of_the_rsync_that_macos_ships_are_used(far, here, remote):
    far.write("tools/rsync", f'#!/bin/sh\necho "$@" >> {far.home}/options\nexec {shutil.which("rsync")} "$@"')
    transfer.fetch(far.host, "ppo", weights=False)
    write(here, {"train.py": ""})
    sent(far, here, "python", "train.py")
    own = [line for line in (far.home / "options").read_text().splitlines() if "--server" not in line]
    of_2_6_9 = {"blocking-io", "timeout", "rsh", "checksum", "copy-dest", "exclude", "delete-after", "delay-updates"}
    assert len(own) == 2 and set(re.findall(r"(?:^| )--([\w-]+)", " ".join(own))) <= of_2_6_9

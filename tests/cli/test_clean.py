"""`clean` deletes what it was told to, and nothing else."""

import os
import shutil

from harness import TESTS


def test_filters_choose_the_runs_and_checkpoints_can_be_thinned_alone(cli):
    for name in ("kept", "labelled"):
        shutil.copytree(TESTS / "stored/format-1", cli.dir(name).path)
    cli.dir("labelled").labels.write(["draft"])
    run = cli.dir("kept")
    for step in (1, 2):
        shutil.copy(run.checkpoint(2560), run.checkpoint(step))
    run.checkpoint(9000).write_text("cut off")

    assert "no such ended run" in cli.run("clean", "--label", "draft", "--state", "failed", "--yes").stdout
    listed = cli.run("clean", "--label", "draft", stdin="n\n").stdout
    assert "labelled" in listed and "runs/kept" not in listed and "This would free" in listed
    assert "of 1 run(s)" in cli.run("clean", "--checkpoints", "--yes").stdout
    assert run.saved_steps() == [9000, 2560] and run.best_checkpoint.exists() and cli.dir("labelled").saved_steps()
    assert "Removed 1 run(s)" in cli.run("clean", "--label", "draft", "--yes").stdout
    assert os.listdir(cli.home / "runs") == ["kept"]


def test_what_a_waiting_run_needs_stays_and_the_secrets_of_a_folder_that_has_gone_go(cli):
    for name in ("first", "lost"):
        cli.run("run", "--name", name, "--mode", "child", "--set", "environ.KEY=s3cret", "--", "true")
    shutil.rmtree(cli.dir("lost").path)
    cli.run("queue", "--pause")
    cli.run("run", "--name", "second", "--after", "first", "--", "ls", "{after.run_dir}")
    assert "second is still to use the output of first" in cli.refused("clean", "first", "--yes", code=1)
    assert "lost, which has gone" in cli.run("clean", "--yes").stdout
    assert sorted(os.listdir(cli.home / "runs")) == ["first", "second"]
    assert list(cli.home.glob("private/*/environ.json")) == [cli.dir("first").profile_environ.path]

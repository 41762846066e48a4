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

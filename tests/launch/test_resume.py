"""`resume` loses no stored work, and its settings either all take effect or none do."""

import shutil

from harness import SLEEP, TESTS, python

from rlaunch.config.stored import stored_profile
from rlaunch.runs import checkpoints
from rlaunch.runs.rundir import RunDir


def stored_run(cli):
    return RunDir(shutil.copytree(TESTS / "stored/format-1", cli.folder / "old"))


def test_with_only_the_best_checkpoint_left_training_goes_on_from_it(cli):
    run = stored_run(cli)
    run.checkpoint(2560).unlink()
    assert checkpoints.step_of(run.best_checkpoint) == 2560
    assert "already at step 2,560" in cli.refused("resume", run.path, "--steps", 1000)
    assert "Resuming from step 2,560" in cli.run("resume", run.path, "--steps", 3072).stderr
    assert "Loaded the weights of step 2,560" in run.log("ps").read_text()


def test_with_no_checkpoint_left_the_curve_is_not_trained_over(cli):
    run = stored_run(cli)
    shutil.rmtree(run.checkpoints)
    curve = run.metrics.read_bytes()
    assert "holds no checkpoint" in cli.refused("resume", run.path, "--steps", 3072)
    assert run.metrics.read_bytes() == curve


def test_a_resume_that_fails_changes_nothing(cli):
    settings = {"vars": {"status": 0}, "environ": {"A": "1"}}
    cli.run("up", cli.profile(settings=settings, job="sh -c 'exit {vars.status}'"), "--name", "run", "--seed", 1)
    cli.run("wait")
    before, status = stored_profile(cli.dir(), with_environ=True), cli.status()
    changes = ("--set", "vars.status=3", "--set", "environ.A=2", "--set", "seed=2", "--steps", 9)
    assert "exited with status 3. The resume was undone" in cli.run("resume", "-m", "child", *changes, code=1).stderr
    assert stored_profile(cli.dir(), with_environ=True) == before
    keys = ("state", "reason", "seed", "steps", "mode")
    assert [cli.status()[key] for key in keys] == [status[key] for key in keys]
    cli.run("resume", "-m", "child")


def test_a_resume_that_works_changes_every_key(cli):
    cli.up(cli.profile(settings={"environ": {"A": "1"}, "tensorboard": False}, job=SLEEP), "--seed", 1)
    cli.run("down")
    changes = ("seed=2", "metrics.tag=score", "metrics.stall_timeout=1", "environ.A=2")
    assert cli.json("resume", *(f"--set={change}" for change in changes))["seed"] == 2
    cli.until(lambda status: status["state"] == "stalled")
    assert cli.dir().manifest().return_tag == "score" and cli.dir().spec("job").read().env["A"] == "2"
    assert stored_profile(cli.dir(), with_environ=True).environ == {"A": "2"}


def test_a_finished_result_is_not_replaced_and_a_script_may_clear_its_own_folder(cli):
    code = "import os, shutil, sys; shutil.rmtree(d := sys.argv[1]); os.mkdir(d)\n"
    code += "open(d + '/model', 'w').write(os.getenv('LR') + sys.argv[2])"
    cli.run(
        "run",
        "-m",
        "child",
        "--name",
        "run",
        "--steps",
        1,
        "--",
        *python(code, "{run_dir}", " {steps}"),
        env={"LR": "3"},
    )
    assert "rlaunch rerun run" in cli.refused("resume")
    cli.run("resume", "--steps", 2)
    run = cli.dir()
    assert [(folder / "model").read_text() for folder in (run.path / "output-before-resume-1", run.output)] == [
        "3 1",
        "3 2",
    ]


def test_a_run_from_another_home_is_not_started_without_its_variables(cli, tmp_path):
    cli.run("run", "-m", "child", "--name", "run", "--", "RATE=3", "true")
    copy, elsewhere = shutil.copytree(cli.dir().path, tmp_path / "copy"), {"RLAUNCH_HOME": str(tmp_path / "other")}
    shutil.rmtree(cli.home)
    for command in ("resume", "rerun"):
        assert "--set environ.RATE=" in cli.refused(command, copy, "--trust", env=elsewhere)
    cli.run("rerun", copy, "--trust", env=elsewhere | {"RATE": "3"})

"""Learning curves in the run directory."""

from harness import python

# Logs a return of `gain` times the step, and waits from step 4 on while a file `pause<gain>` exists.
LOGGER = """
import os, sys, time
from tensorboard.summary import Writer
writer = Writer(sys.argv[1])
for step in range(1, int(sys.argv[3]) + 1):
    while step > 3 and os.path.exists("pause" + sys.argv[2]):
        time.sleep(0.1)
    writer.add_scalar("score", float(sys.argv[2]) * step, step)
    writer.flush()
    time.sleep(0.1)
"""


def logger_profile(cli, steps, **process):
    command = python(LOGGER, "{run_dir}/events", "{vars.gain}", str(steps))
    settings = {"vars": {"gain": 1}, "metrics": {"tag": "score", "window": 1, "stall_timeout": 3}, "tensorboard": False}
    return cli.profile(settings=settings, job={"command": command, **process})


def test_an_own_script_gets_progress_and_stall_detection_from_its_events(cli):
    cli.up(logger_profile(cli, 10_000, restart="on-failure", stall_timeout=5), "--set", "vars.gain=2")
    status = cli.until(lambda status: status["step"] > 3)
    assert status["mean_return"] == 2 * status["step"] and status["steps_per_second"] > 0
    cli.write("pause2", "")
    cli.until(lambda status: status["state"] == "stalled")
    cli.until(lambda status: status["by_name"]["job"]["restarts"])
    assert "most recent call first" in cli.run("logs", "job").stdout
    (cli.folder / "pause2").unlink()
    cli.until(lambda status: status["state"] == "running")
